"""The prose and the worked recipes of `help`. Tests run every recipe."""

from typing import NamedTuple

EXAMPLE_SETTING = (
    "(In examples the target is game.exe, pid 1234, and `player` is the address of an object in its heap: "
    '+0 int32 health 731, +4 float speed 1.5, +8 a pointer to its name, +0x10 the name "Alice", '
    '+0x20 the UTF-16 title "Chief", +0x30 the floats 1 to 16, +0x70 the double 2.5. '
    "The exported global `current_player` points to it, and `server_socket` is a listening socket. "
    "engine.dll has C++ objects.)"
)


class Topic(NamedTuple):
    summary: str
    text: str
    recipe: str


TOPICS = {
    "general": Topic(
        "",
        "Scripts are Lua 5.4, and globals persist between them. Return a value, or use addResult and print. A function "
        "that fails usually returns nil, false or {}; getLastError() says why, and the reply's warnings hold the first "
        "five reasons. Integers are signed 64-bit: show addresses with toHex.",
        """\
local base = getModuleBase("game.exe")
if not base then error(getLastError()) end
print(fmt("game.exe is at 0x%X", base))
addResult("base", toHex(base))
return {magic = readBytesHex(base, 2), size = getModuleSize("game.exe")}""",
    ),
    "memory": Topic(
        "",
        "Every address may be a number or an expression (help('addresses')). Reads are all or nothing. Writes need "
        "writable pages and never change a protection; only writeValue also reaches code. readValue, writeValue and "
        "readStruct take the read tool's types, such as int32_be or u32string. Pointers have the target's width. For "
        "many fields, one readRaw with string.unpack is fastest.",
        """\
-- Follow a global pointer, read the object, and change one field
local player = readPointer("game.exe!current_player")
local before = readStruct(player, {health = "int32@0", speed = "float@4", name = "cstring@0x10"})
assert(writeInteger(player, before.health + 100), getLastError())
local health, speed = string.unpack("<i4f", readRaw(player, 8))
return {name = before.name, health = health, speed = speed}""",
    ),
    "module_scan": Topic(
        "",
        "Scans search modules only, unless options.scope says otherwise: {kind='process'} is all memory, heap too; "
        "{kind='modules', names={...}}; {kind='range', start=, end_exclusive=}. A scope may have filters={memory_types="
        "{'image','mapped','private'}, executable=, writable= ('required' or 'forbidden'), sections={'.text'}, "
        "uncached=true (GPU memory, which is otherwise skipped)}. Other options: mode ('addresses', 'first', 'count'), "
        "max_matches (100, or 5000 to count; up to 100000), "
        "timeout_ms, diagnostics. Hits are a sequence of addresses with a key metadata (so as a result they are an "
        "object; toHex makes them readable). A search was complete only if "
        "metadata.status.termination is 'scope_exhausted' and read_gaps_detected is false.",
        """\
-- From a name on the screen to a static pointer that leads to its object
local names = assert(scanString("Alice", {scope = {kind = "process", filters = {writable = "required"}}}))
local found = {}
for _, name in ipairs(names) do
  local object = name - 0x10
  for _, holder in ipairs(assert(scanPointer(object))) do
    found[#found + 1] = {pointer = formatAddress(holder), health = readInteger(object)}
  end
end
return found""",
    ),
    "execution": Topic(
        "",
        "Each call runs on a new thread of the target, by the platform's convention. Nothing checks a function's "
        "signature: wrong arguments, or a function that is not safe on another thread, can crash the target. A call "
        "that times out goes on, and keeps its memory. Prefer callFunction, which has types and floats.",
        """\
-- Have the target fill a buffer
local buffer = alloc(64)
local length, problem = callFunction("game.exe!describe_player", {
  args = {player, buffer, 64}, types = {"ptr", "ptr", "int32"}, ret = "int32"})
if not length then error(problem.detail) end
local text = readString(buffer)
freeMemory(buffer)
return text""",
    ),
    "hooking": Topic(
        "",
        "Hooks only observe. They outlast the script, so start a trace, let the program run, and read in a later call. "
        "That works after its end too. The calls of children that it forks only count as dropped. "
        "Prefer traceFunction. For a busy function, ask the question in its options: where = {arg = 2, equals = "
        "'key'} is tested in the target, and count_by = 'caller' or an argument's number gives counts. The type "
        "'cstring@[+8]' is the text that the pointer at argument + 8 leads to, and 'int32@0x10' the number at "
        "argument + 0x10. readEvents(id, 100, {wait_ms = 5000}) waits for the first row. "
        "To copy a buffer, createRingBuffer and then hookFunction(x, spec), whose arguments "
        "count from 1: name; type ('pre' copies before the call, 'post' after it); buffer_arg (1 to 4); length_arg "
        "(1 to 4, or 0 for the result); max_capture; stack_args={5, 6}; deref_args={[4]=4} (post: the 4 or 8 bytes "
        "that an argument points to); buffer_deref={arg=, offset=} and length_deref={arg=, offset=, size=} for a "
        "pointer or a length behind an argument. A function that looks at its own return address is recorded "
        "without results, and a note says so. So is a call from code without unwind data, such as a JIT's, and its "
        "no_result says so. intercept_return = true or false decides that yourself, and true can kill a runtime.",
        """\
-- Who calls this, with what, and what comes back?
local id, problem = traceFunction("game.exe!add_numbers", {args = {"int32", "int32"}, ret = "int32"})
if not id then error(problem.detail) end
executeCode("game.exe!add_numbers", 40, 2)  -- usually the program calls it, and the rest is a later script
local events = readEvents(id)
stopEvents(id)
return events""",
    ),
    "process": Topic(
        "",
        "attach switches the whole server, its other tools included. A function with an optional pid looks at the "
        "attached process without one, and needs no attachment with one.",
        """\
-- Attach, and add up the writable private memory
local found = getProcessList("game.exe")[1]
assert(attach(found.pid), getLastError())
local bytes = 0
for _, region in ipairs(getMemoryRegions("RW", 100000)) do
  if region.type == "MEM_PRIVATE" then bytes = bytes + region.size end
end
return {path = getProcessInfo().path, threads = #getThreads(), private_kib = bytes // 1024}""",
    ),
    "network": Topic(
        "",
        "A socket is a Winsock handle on Windows and a descriptor on Linux, such as the first argument of a traced "
        "send. On Windows the answer takes a native call.",
        """\
local info = assert(getSocketInfo(readQword("game.exe!server_socket")), getLastError())
return info.local_addr .. ":" .. info.local_port""",
    ),
    "values": Topic(
        "From a number on the screen to a pointer path that survives a restart; freezing it, and undoing that",
        "Each step is usually a call of its own, with the program changing the value in between; sets stay on the "
        "server under their numbers. If nothing is found, try type={'int16','int32','float','double'}. For a bar "
        "without a number, scanValue(nil, {type='float'}) and then refine with 'decreased', 'unchanged' and so on. "
        "After a restart, attach and filter the saved paths by the value shown, or by its new address; those that "
        "survive a few restarts are real. An emulator's values are often big-endian: type='int32_be' or 'float_be'. "
        "For an object in an intrusive list, give scanPointerPaths min_offset=-0x100. "
        "Related: scanResults, listScans, dropScan, snapshotMemory, diffMemory, "
        "unfreezeValue, listFreezes, listChanges.",
        """\
local found = assert(scanValue(731))                        -- health shows 731
writeInteger(player, 700)                                   -- usually the program changes it
found = assert(refineScan(found.set, "eq", 700))            -- repeat until one is left
scanPointerPaths(found.sample[1].address, {save = "health"})
-- restart the program, and attach again
local path = assert(filterPointerPaths("health", {value = 700, type = "int32"})).sample[1].path
freezeValue(path, "int32", 999)
return {path = path, frozen = readInteger(path), undone = undoChanges()}""",
    ),
    "code": Topic(
        "What writes a value, what that function does, who calls it, and a signature for it",
        "A watch stays armed between calls, so start it, let the program run, and read it in a later call. A row's "
        "registers are those after the instruction, and often hold the object's address. With {stack = 8}, "
        "watchMemory and traceFunction give each row its callers. Names come from exports, "
        "imports, symbol tables, debug files and a PDB beside the module; findSymbols searches them. {a | b} is code "
        "that several functions share, and f@ilt is a jump to f. With debug information, sourceAt gives an address's "
        "file, line and inlined calls. Related: symbolAt, getFunctionRange, traceFunction.",
        """\
local id = assert(watchMemory(player, 4, "write"))
executeCode("game.exe!hurt_player", player, 31)  -- usually the program does it, and the rest is a later script
local writer = readEvents(id).rows[1]
stopEvents(id)
local code, start = {}, getFunctionRange(writer.address).start
for i, row in ipairs(disassemble(start)) do code[i] = row.at .. "  " .. row.text end
return {writer = writer.at, code = code, callers = findXrefs(start), signature = makeSignature(writer.address)}""",
    ),
    "objects": Topic(
        "The class and the fields of the object around an address, and all others of its class",
        "Classes come from RTTI, so only C++ classes with virtual functions have names. dissect only guesses, "
        "unless it knows the type (help('types')).",
        """\
local health = readPointer("engine.dll!first_enemy") + 8
local object = assert(getObjectAt(health))
return {class = object.class, bases = object.bases, fields = dissect(object.address, 0x40),
  others = findInstances(object.class).count}""",
    ),
    "types": Topic(
        "Objects and addresses by field name, from debug information or from C declarations",
        "With DWARF or a PDB, findTypes('game!*Player*') and getType show the types, readValue('game!config') gives a "
        "global by field name, and game!world->players[2].health is an address in every tool and function. "
        "Otherwise paste declarations into defineTypes. An address without a type, such as a scan's hit, takes a cast: "
        "((Player*)0x1A2B0)->health. +0x10 always counts bytes. readValue(x, {depth = 1}) follows pointers, and RTTI "
        "chooses the real class. dump, dissect and watches name the fields that they know, and a trace's args may be "
        "an enum or 'Player *'.",
        """\
-- arena.dll has debug information, and a global `World *world`
local health = "arena.dll!world->players[2].health"
assert(writeValue(health, 900))
local hit = getAddress(health)  -- as a scan gives it, without a type
return {player = readValue(fmt("(arena.dll!Player*)0x%X", hit)), fields = getType("arena.dll!Player").fields,
  after_health = dissect(health, 8)[2].field}""",
    ),
    "hang": Topic(
        "Why a program hangs: all threads' stacks, what each waits for, and deadlocks",
        "It stops the threads only for a moment, and works on dumps and under --read-only. A deadlock lists threads of "
        "which each waits for the next, and the last for the first; their first frames in the program's own code show "
        "where each asked for its lock. Semaphores, condition variables, events, SRW locks and the locks of Python, "
        "Java, Go and Rust record no owner, so their waiters show only in the stacks. With no deadlock, call it again "
        "a little later: a thread whose stack has not changed is stuck, and one that getThreads() shows as running in "
        "the same function is looping. Large groups are usually idle workers. Related: backtrace, getRegisters, "
        "help('callers').",
        """\
local all = assert(backtraces({text = true}))
local running = {}
for _, thread in ipairs(getThreads()) do
  if thread.state == "running" then running[#running + 1] = {tid = thread.tid, at = thread.at} end
end
return {deadlocks = all.deadlocks, waiting_on = all.waiting_on, groups = all.groups, running = running}""",
    ),
    "crash": Topic(
        "Why a program crashed, from its dump: the cause, the instruction, the registers and the stacks",
        "The attach tool gives the crash and its top frames as it opens a dump. For names and lines, put the program, "
        "its libraries and their debug files beside the dump. After an abort or an uncaught C++ exception, read "
        "message, and look for the first frame in the program's own code. A fault_address near 0 is a null pointer "
        "plus a field's offset. A guessed frame was found without proof, and may be wrong. Memory can be read as it "
        "was then, and backtraces() shows the other threads. Related: disassemble, dissect, sourceAt.",
        """\
assert(openDump("crash.dmp"))
local crash, problem = getCrash({limit = 30})
if not crash then error(problem.detail) end
local registers = {}
for name, value in pairs(crash.registers) do registers[name] = toHex(value) end
return {summary = crash.summary, instruction = crash.text, registers = registers, frames = crash.frames}""",
    ),
    "callers": Topic(
        "Who calls a function, and who writes a value: the stacks at those instants",
        "With stack = N, each row of a trace or a watch has up to N callers as text, innermost first. For a busy "
        "function, add where = {arg = 2, equals = 'key'}, so that only the calls of interest are recorded; or give "
        "count_by = 'caller' in place of stack, for a count for each direct caller. wait_ms waits for the first row. "
        "Traces need a 64-bit program and a server that is not read-only. findXrefs lists the calls in the code, "
        "whether they run or not. Related: help('hooking'), help('code').",
        """\
local calls = assert(traceFunction("game.exe!hurt_player", {args = {"ptr", "int32"}, stack = 8}))
local writes = assert(watchMemory(player, 4, "write", {stack = 8}))
executeCode("game.exe!hurt_player", player, 31)  -- usually the program does it
local call = readEvents(calls, 1, {wait_ms = 5000}).rows[1]
local write = readEvents(writes, 1, {wait_ms = 5000}).rows[1]
stopEvents(writes)
stopEvents(calls)
return {damage = call.args[2], callers = call.stack, writer = write.at, writers_callers = write.stack}""",
    ),
    "dumps": Topic(
        "Crash dumps and saved runs; Windows programs under Wine or Proton",
        "A minidump or an ELF core is a target like any other, but only for reading; the attach tool opens one too. "
        "Memory that it lacks is a gap, never zeros. For code and names, put the program and its PDB beside it. "
        "Saved pointer paths can be narrowed on dumps. On "
        "Linux, attach to a program under Wine by its Windows name; everything but calls and hooks works on it.",
        """\
-- Keep this run, and look at it later without the program
local saved = assert(saveDump("game.dmp"))
scanPointerPaths(player, {max_depth = 2, save = "health"})
assert(openDump(saved.path))
return filterPointerPaths("health", {value = 731, type = "int32"}).sample[1]""",
    ),
    "projects": Topic(
        "Names that last: $health in every tool, tomorrow too",
        "defineName saves a finding in the program's project, a text file beside its saved scripts that also keeps "
        "declared types and patches. attach lists what is there. $name is then an address everywhere, with its type, "
        "in later runs and in dumps. Name a pointer path, a symbol or a signature: a bare heap address holds for one "
        "run only. After an update of the program, symbols and signatures find their new places, and a bare offset is "
        "refused until you define it anew or call confirmOffsets. importCheatTable takes a Cheat Engine table.",
        """\
-- Name an object, a field of it, and some code
defineTypes("struct Hero { int health; float speed; };")
assert(defineName("hero", "[game.exe!current_player]", {type = "Hero", description = "The local player"}))
assert(defineName("health", "$hero->health"))
assert(defineName("hurt", makeSignature("game.exe!hurt_player")))
-- In any later run:
assert(writeValue("$health", 1000))
return listNames()""",
    ),
    "patches": Topic(
        "Changing code, and keeping the change as a patch that can be switched",
        "nopInstructions takes out an instruction, such as the one that watchMemory has shown to write a value. "
        "assemble gives the bytes of other instructions, for patchBytes; it reads what disassemble writes. "
        "definePatch saves a patch in the project, also after you have tried it. Nothing is applied by itself: in each "
        "run, call setPatch(name, true). To outlast an update, give the place as a signature, and make that before "
        "you patch. undoChanges takes all of these back.",
        """\
-- Stop the code that lowers the health
local writer
for _, row in ipairs(disassemble("game.exe!hurt_player")) do
  if row.text:find("^%a+ %[") then writer = row.address end
end
local place = assert(makeSignature(writer))
local done = assert(nopInstructions(writer))
assert(definePatch("no_damage", place, done.new, {description = "Health is never lowered"}))
assert(undoChanges())
-- In any later run:
return setPatch("no_damage", true)""",
    ),
    "addresses": Topic(
        "The expressions that every tool and function takes for an address",
        "0x1F00 is hex and 4096 decimal; 7FF71C2D3E40, 1A2Bh and 00401000 are hex too. game.exe or game is a module's "
        "base, and game.exe!name one of its exports, symbols or imports; a name with brackets goes in braces, as in "
        "game.exe!{Player::hurt(int)}. There are +, -, * and parentheses, and [x] is the pointer stored "
        'at x. With a quoted module, as in Cheat Engine\'s "game.exe"+1000, all bare numbers are hex. '
        "Otherwise game.exe+1234 is refused as ambiguous: write 0x1234, or 0n1234 for decimal. Bare numbers are "
        "decimal beside a 0x number, and hex beside one like 1A2B. A name means what is loaded at that moment. "
        "With debug information or defineTypes, game!world->players[2].health and ((Player*)0x1A2B0)->health are "
        "addresses too (help('types')). $name is a name that defineName has saved (help('projects')).",
        """\
local health = getAddress("[game.exe!current_player]+0")
return {at = toHex(health), value = readInteger(health), name = readString("[[game.exe!current_player]+8]")}""",
    ),
    "scripts": Topic(
        "Saving a script to run again",
        "Write NAME.lua into the scripts_dir that attach returns (create it), starting with `-- what it does`. "
        "The scripts tool lists and runs such files; its args object arrives as the global table args.",
        """\
-- Sets the player's health to args.health
local player = assert(readPointer("game.exe!current_player"), "no player yet")
writeInteger(player, args.health or 1000)
return readInteger(player)""",
    ),
}
