"""The prose and the recipes of `help` for the core extensions, addresses and scripts. Tests run every recipe."""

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
    functions: tuple[str, ...] = ()  # those of a job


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
        "object), and metadata.at has the first ten as text. A search was complete only if "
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
    "files": Topic(
        "Which files a program opens: trace the calls of a system function, with their arguments and results",
        "A trace lasts between calls, so start it, let the program run, and read it in a later call. On Linux, some "
        "programs use libc.so.6!openat, whose path is the second argument, and a Go program or a static one uses no "
        "libc.so.6. A result of -1 means that the file was not opened. Other functions are traced in the same way; "
        "findSymbols gives the module that has one. Related: help('callers'), help('hooking').",
        """\
local on_windows = package.config:sub(1, 1) ~= "/"
local open = on_windows and "kernelbase.dll!CreateFileW" or "libc.so.6!open"
local path_type = on_windows and "wstring" or "cstring"
local id = assert(traceFunction(open, {args = {path_type}, ret = "int32"}))
-- Let the program open its files. Then, in a later call:
local opened = {}
for i, row in ipairs(readEvents(id, 1000).rows) do
  opened[i] = {path = row.args[1], result = row.result, by = row.at}
end
stopEvents(id)
return opened""",
        ("traceFunction", "readEvents", "stopEvents"),
    ),
    "strings": Topic(
        "Which code references a string, such as a message on the screen",
        "Code refers to the start of a string, so the recipe goes back from the words that it has found. Search for a "
        "part without numbers or names, since the program fills those in. Windows programs often hold text as UTF-16: "
        "give scanString {encoding = 'utf-16le'}, and go back two bytes at a time. If no code refers to a string, it "
        "is usually in a table: scanPointer finds its entry there, and findXrefs the code that uses the table.",
        """\
local users = {}
for _, hit in ipairs(assert(scanString("has %d health"))) do
  local start = hit
  while (readRaw(start - 1, 1) or ""):find("[%g%s]") do start = start - 1 end
  for _, row in ipairs(assert(findXrefs(start, {size = hit - start + 1}))) do
    users[#users + 1] = {at = row.at, instruction = row.text, string = readValue(start, "cstring")}
  end
end
return users""",
        ("scanString", "findXrefs"),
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
