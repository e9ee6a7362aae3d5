"""No script can hang or end the server. Globals that survive show that a script really stopped."""

import pytest

from tests.support.client import Server
from tests.support.plugins import write_file, write_plugin
from tests.support.raw import RawServer

LOOP = "while true do end"
SPIN = f"function() {LOOP} end"
CLOSING = f"local x <close> = setmetatable({{}}, {{__close = {SPIN}}})"
RUNAWAYS = {
    "plain": LOOP,
    "goto": "::again:: goto again",
    "pcall": f"while true do pcall({SPIN}) end",
    "xpcall": f"while true do xpcall({SPIN}, {SPIN}) end",
    "message handler": f"xpcall(error, {SPIN})",
    "coroutine": f"while true do coroutine.resume(coroutine.create({SPIN})) end",
    "nested coroutines": "local function f() while true do pcall(coroutine.wrap(f)) end end f()",
    "short coroutines": "local function f(n) if n > 0 then for _ = 1, 2 do coroutine.wrap(f)(n - 1) end end end f(60)",
    "old coroutine": "earlier()",
    "__gc": f"setmetatable({{}}, {{__gc = {SPIN}}}) collectgarbage() collectgarbage()",
    "__gc by debug": f"debug.setmetatable({{}}, {{__gc = {SPIN}}}) collectgarbage() collectgarbage()",
    "__gc replaced": f"local m = {{__gc = true}} setmetatable({{}}, m) m.__gc = {SPIN} collectgarbage()",
    "__close": f"do {CLOSING} end",
    "__close after a stop": f"{CLOSING} {LOOP}",
    "__close in a coroutine": f"coroutine.wrap(function() {CLOSING} {LOOP} end)()",
    "__tostring of an error": f"error(setmetatable({{}}, {{__tostring = {SPIN}}}))",
    "__tostring in print": f"print(setmetatable({{}}, {{__tostring = {SPIN}}}))",
    "sethook": f"debug.sethook() {LOOP}",
    "sethook again and again": "while true do debug.sethook(function() end, '', 1e9) end",
    "sleep": "while true do pcall(sleep, 1e9) end",
    "failing functions": "while true do readInteger(0) end",
    "find": "string.find(('a'):rep(5000), ('a*'):rep(20) .. 'b')",
    "optional items": "string.match(('a'):rep(60), ('a?'):rep(60) .. ('a'):rep(60) .. 'b')",
    "gsub": "(' '):rep(1e6):gsub('%s+x', '')",
    "gmatch": "for _ in ('a'):rep(9000):gmatch('.-.-.-.-b') do end",
    "plain find": "('a'):rep(1 << 22):find(('a'):rep(1e5) .. 'x', 1, true)",
    "lazy": "('a'):rep(1e6):match('(.-)b')",
    "conversion of the result": "local seen = {} for _ = 1, 60 do seen = {seen, seen} end return seen",
    "balanced": "('('):rep(1e6):find('%b()')",
    "many middling patterns": "local s = ('a'):rep(2000) while true do s:find('a*b') end",
    "large copies": "local s = ('x'):rep(2e7) while true do local _ = s .. 'y' end",
    "table.move": "table.move({}, 1, 1e18, 2)",
    "empty rep": "while true do string.rep('', 1e18) end",
    "sort": f"table.sort({{1, 2, 3}}, {SPIN})",
    "printing": "local line = ('x'):rep(1e4) while true do print(line) io.write(line) end",
    "plugin's callback": f"while true do pcall(callBack, {SPIN}) end",
    "plugin that checks": "while true do pcall(busy) end",
}
PLUGIN = """
def busy():
    assert ctx.engine.execution_interrupt.deadline_ns > time.monotonic_ns() - 10**9
    while True:
        ctx.engine.execution_interrupt.check()

return {"callBack": lambda callback: callback(), "busy": busy, "block": time.sleep,
        "cached": lambda table=ctx.table_factory(n=1): table["n"]}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    write_plugin(home, "helper", PLUGIN, top="import time")
    with Server(home, env={"MEMSCOPE_MAX_LUA_HEAP": str(128 << 20)}) as server:
        yield server


@pytest.mark.parametrize("script", RUNAWAYS.values(), ids=RUNAWAYS)
def test_a_runaway_is_stopped_and_the_next_call_works(server, script):
    server.lua(f"kept = 7 earlier = coroutine.wrap(function() coroutine.yield() {LOOP} end) earlier()")
    reply = server.fails("TIMEOUT", "lua", script=f"print('begun'); {script}", timeout=0.4)
    assert reply["output"][0] == "begun"
    assert server.lua("return coroutine.wrap(function() for i = 1, 1e4 do end return kept end)()") == 7


def test_a_coroutine_that_was_stopped_cannot_run_on_when_it_is_closed(server):
    script = f"victim = coroutine.create(function() {CLOSING} {LOOP} end) coroutine.resume(victim)"
    server.fails("TIMEOUT", "lua", script=script, timeout=0.5)
    assert server.lua("return (coroutine.close(victim))", timeout=5) is False


def test_a_call_that_returns_late_is_answered_for_and_costs_nothing(server):
    assert "hint" in server.fails("TIMEOUT", "lua", script="kept = 7 block(2) kept = 8", timeout=0.5)
    assert server.lua("return kept") in (7, 8)


def test_a_call_that_never_returns_costs_the_globals_and_says_so(server, child):
    server.ok("attach", pid=child.pid)
    server.fails("TIMEOUT", "lua", script="kept = 7 block(3600)", timeout=0.5)
    reply = server.ok("lua", script=f"return kept, callBack(readInteger and isAttached), readByte({child.map()})")
    assert (reply["results"]["return"], "globals" in reply["note"]) == ([None, True, 0], True)
    assert "afresh" in server.fails("EXECUTION_ERROR", "lua", script="cached()", timeout=5)["detail"]


def test_a_stop_before_the_script_begins(server):
    server.lua("hoard = {} for i = 1, 1e6 do hoard[i] = {i} end")
    for timeout in (0.001, 0.005, 0.02):
        server.fails("TIMEOUT", "lua", script=LOOP, timeout=timeout)
    assert server.lua("hoard = nil return 1") == 1


def test_a_script_cannot_make_the_binding_raise_where_nothing_catches_it(server, tmp_path):
    path = write_file(
        tmp_path / "m.lua", "debug.traceback = nil setmetatable(debug, {__index = error}) return _ENV == _G"
    )
    assert server.lua(f"return {{dofile([[{path}]]), loadfile([[{path}]])()}}") == [True, True]
    assert server.lua("setmetatable(debug, nil) return {}") == []


@pytest.mark.parametrize(
    "script",
    [
        "local t = {} while true do t[#t + 1] = {} end",
        "local s = 'x' while true do s = s .. s end",
        "local s = ('x'):rep(1e10)",
        "local s, t = ('x'):rep(1e6), {} for i = 1, 1000 do t[i] = s end print(table.unpack(t))",
        "local t = {} while true do t[#t + 1] = fmt('%9999d', #t) end",
        "local t = {} while true do t[#t + 1] = {listLuaFunctions(), ('x'):rep(1e5)} end",
        "local t = {} while true do t[#t + 1] = callBack(function() return ('x'):rep(1e6) .. #t end) end",
    ],
)
def test_unbounded_allocation(server, script):
    assert "MEMSCOPE_MAX_LUA_HEAP" in server.fails("LIMIT_EXCEEDED", "lua", script=script)["detail"]
    assert server.lua("return #('x'):rep(1e7)") == 10_000_000


def test_a_heap_that_globals_have_filled_can_be_freed(server):
    script = (
        "local function fill(n) while true do hoard = {hoard, ('x'):rep(n)} end end pcall(fill, 1e5) pcall(fill, 1)"
    )
    server.call("lua", script=f"{script} for i = 1, 1000 do pcall(toHex, i) pcall(orZero, {{}}) end")
    server.lua("hoard = nil")
    assert server.lua("return #('x'):rep(1e7)") == 10_000_000


def test_recursion_through_a_plugin(server):
    reply = server.call("lua", script="local function f() return callBack(f) + 1 end f()")
    assert reply["error"] in ("LUA_ERROR", "EXECUTION_ERROR")
    assert "overflow" in reply["detail"] or "recursion" in reply["detail"]


def test_unbounded_output_is_counted(server):
    reply = server.ok("lua", script="local line = ('x'):rep(1e5) for i = 1, 1000 do print(line) end")
    assert "MEMSCOPE_MAX_OUTPUT" in reply["note"]
    assert "truncated" in reply


def test_progress_ping_and_cancellation(tmp_path):
    with RawServer(tmp_path, "--read-only") as raw:
        # Strict globals and no `debug` would make the Lua binding itself raise, where nothing catches it.
        assert raw.call("lua", script="setmetatable(_G, {__index = function(_, name) error(name) end})")["success"]
        for script in (LOOP, "sleep(1e9)", RUNAWAYS["find"]):
            number = raw.start("lua", script=script)
            assert raw.await_progress()["progress"] > 0
            assert raw.reply_to(raw.request("ping")) == {}
            raw.notify("cancelled", requestId=number)
            assert raw.call("lua", script="return 1")["results"] == {"return": 1}
        assert raw.await_log_record(lambda record: record.get("error") == "CANCELLED")["args"]["script"]["lines"] == 1
