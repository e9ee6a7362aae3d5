"""The jobs that `help` and the reference lead with. Each has the few functions that it needs, and a recipe."""

from memscope_mcp.extensions.topics import Topic

FAILING = (
    "Each of these functions fails in the same way: it returns nil and a table {error, detail, hint}. "
    "So assert(f(...)) ends the script with the cause."
)

JOBS = {
    "reading": Topic(
        "Read and change a value, and undo the change",
        "An address is a number or an expression (help('addresses')). A type is one such as int32, float, ptr, cstring "
        "or vector3, or one of the program's own (help('types')). Every write is recorded, so that undoChanges can put "
        "the old bytes back.",
        """\
local health = "[game.exe!current_player]+0"
local before = assert(readValue(health, "int32"))
assert(writeValue(health, "int32", before + 100))
local _, speed = string.unpack("<i4f", assert(readRaw(health, 8)))  -- many fields in one read
return {health = readValue(health, "int32"), speed = speed, undone = undoChanges()}""",
        ("readValue", "writeValue", "readRaw", "listChanges", "undoChanges"),
    ),
    "values": Topic(
        "From a number on the screen to a pointer path that survives a restart; freezing it, and undoing that",
        "Each step is usually a call of its own, with the program changing the value in between; sets stay on the "
        "server under their numbers. If nothing is found, try type={'int16','int32','float','double'}. For a bar "
        "without a number, scanValue(nil, {type='float'}) and then refine with 'decreased', 'unchanged' and so on. "
        "After a restart, attach and filter the saved paths by the value shown, or by its new address; those that "
        "survive a few restarts are real. An emulator's values are often big-endian: type='int32_be' or 'float_be'. "
        "For an object in an intrusive list, give scanPointerPaths min_offset=-0x100. "
        "Related: listScans, dropScan, snapshotMemory, diffMemory, listFreezes.",
        """\
local found = assert(scanValue(731))                        -- health shows 731
writeValue(player, "int32", 700)                            -- usually the program changes it
found = assert(refineScan(found.set, "eq", 700))            -- repeat until one is left
scanPointerPaths(found.sample[1].address, {save = "health"})
-- restart the program, and attach again
local path = assert(filterPointerPaths("health", {value = 700, type = "int32"})).sample[1].path
freezeValue(path, "int32", 999)
return {path = path, frozen = readValue(path, "int32"), undone = undoChanges()}""",
        (
            "scanValue",
            "refineScan",
            "scanResults",
            "scanPointerPaths",
            "filterPointerPaths",
            "freezeValue",
            "unfreezeValue",
        ),
    ),
    "searching": Topic(
        "Find text, a pattern of bytes, the pointers to an address, or a symbol",
        "A scan searches only the program's modules. To search the heap too, give it the option scope = {kind = "
        "'process'}. Its result is a list of addresses, which toHex makes readable. help('module_scan') has the other "
        "options. To find a number that changes, see help('values').",
        """\
-- From a name on the screen to the global variable that points to its object
local names = assert(scanString("Alice", {scope = {kind = "process"}}))
local globals = {}
for _, name in ipairs(names) do
  for _, holder in ipairs(assert(scanPointer(name - 0x10))) do globals[#globals + 1] = symbolAt(holder) end
end
return globals""",
        ("scanString", "AOBScan", "scanPointer", "findSymbols", "symbolAt"),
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
        ("findTypes", "getType", "defineTypes", "removeTypes"),
    ),
    "objects": Topic(
        "The class and the fields of the object around an address, and all others of its class",
        "Classes come from RTTI, so only C++ classes with virtual functions have names. dissect only guesses, "
        "unless it knows the type (help('types')).",
        """\
local object = assert(getObjectAt("[engine.dll!first_enemy]+8"))  -- as from a scan for its health
return {class = object.class, bases = object.bases, fields = dissect(object.address, 0x40),
  others = findInstances(object.class).count}""",
        ("getClassName", "getObjectAt", "findInstances", "dissect"),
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
        ("getCrash",),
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
        ("backtraces", "backtrace"),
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
callFunction("game.exe!hurt_player", {args = {player, 31}})  -- usually the program does it, between two scripts
local writer = readEvents(id).rows[1]
stopEvents(id)
local code, start = {}, getFunctionRange(writer.address).start
for i, row in ipairs(disassemble(start)) do code[i] = row.at .. "  " .. row.text end
return {writer = writer.at, code = code, callers = findXrefs(start), signature = makeSignature(writer.address)}""",
        ("watchMemory", "readEvents", "stopEvents", "disassemble", "findXrefs", "makeSignature"),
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
callFunction("game.exe!hurt_player", {args = {player, 31}})  -- usually the program does it
local call = readEvents(calls, 1, {wait_ms = 5000}).rows[1]
local write = readEvents(writes, 1, {wait_ms = 5000}).rows[1]
stopEvents(writes)
stopEvents(calls)
return {damage = call.args[2], callers = call.stack, writer = write.at, writers_callers = write.stack}""",
        ("traceFunction",),
    ),
    "calling": Topic(
        "Call one of the program's functions",
        "The call runs on a new thread of the target, which must be a 64-bit program. Nothing checks the arguments, "
        "and wrong ones can crash it. help('execution') shows how to pass a buffer.",
        """\
return assert(callFunction("game.exe!add_numbers", {args = {40, 2}, types = {"int32", "int32"}, ret = "int32"}))""",
        ("callFunction",),
    ),
    "patches": Topic(
        "Changing code, and keeping the change as a patch that can be switched",
        "nopInstructions takes out an instruction, such as the one that watchMemory has shown to write a value. "
        'patchBytes(x, {assembly = "..."}) writes others, as disassemble spells them; assemble only gives their bytes. '
        "definePatch saves a patch in the project, also after you have tried it. Nothing is applied by itself: in each "
        "run, call setPatch(name, true). To outlast an update, give the place as a signature. "
        "undoChanges takes all of these back.",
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
        ("assemble", "nopInstructions", "patchBytes", "definePatch", "setPatch"),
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
        ("defineName", "listNames", "removeName", "importCheatTable", "exportCheatTable"),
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
        ("saveDump", "openDump"),
    ),
}
