"""Edges and failure values. The examples in `help` cover each function's ordinary use."""

import os
import struct
from pathlib import Path

import pytest

from tests.support.child import C_FUNCTION, C_LIBRARY, DATA_MARKER, LIBRARY, PAGE, WINDOWS, Child
from tests.support.client import Server, lua_scope
from tests.support.marks import both_widths, needs_x64
from tests.support.workloads import failure

CONTRACT = {
    "general": """addr parseHex toHex fmt print addResult setResult isNil orZero orEmpty isValidPointer clock sleep band
        bor bxor bnot lshift rshift bextract safeEq safeNe safeLt safeGt safeLe safeGe safeIsZero safeNotZero safeInt
        enableDebug disableDebug getLastError listLuaFunctions getLoadedExtensions getCapabilities help""",
    "memory": """readByte readSmallInteger readInteger readIntegerSafe readQword readUInt16 readUInt32 readUInt64
        readPointer readPointerRaw readFloat readDouble readBool readString readWideString readBytes readBytesHex
        readPointerArray readIntArray readFloatArray readVector3 readVector4 readQuaternion readMatrix4x4 readStruct
        backupMemory isWritableMemory writeByte writeSmallInteger writeInteger writeQword writeUInt16 writeUInt32
        writeUInt64 writePointer writeFloat writeDouble writeBool writeString writeBytes readRaw readValue writeValue
        snapshotMemory diffMemory freezeValue unfreezeValue listChanges undoChanges getClassName
        findInstances dissect""",
    "module_scan": """getAddress getModuleBase getModuleSize getModules getModuleFromAddress formatAddress resolveExport
        readPointerChain AOBScan scanString scanPointer AOBScanMany scanValue refineScan scanResults listScans dropScan
        scanPointerPaths filterPointerPaths findSymbols symbolAt disassemble getFunctionRange findXrefs
        makeSignature""",
    "execution": """executeCode call executeCodeEx callSequence callSequenceResults allowUnsafeCodeExecution alloc
        allocateMemory allocString freeMemory freeString free callFunction""",
    "hooking": """createRingBuffer hookFunction unhookFunction listHooks readRingBuffer ringBufferStats ringBufferMarker
        destroyRingBuffer traceFunction readEvents stopEvents patchBytes watchMemory""",
    "process": """attach openProcess detach isAttached getAttachedProcess getProcessList getProcessInfo isBeingDebugged
        getEnvironment getModulesRemote getThreads getServices getMemoryRegions getRegionInfo openDump saveDump""",
    "network": "getSocketInfo",
}


def check(server, cases, **names):
    """Each case is an expression, its value, and the kind of failure that it records, if any."""
    prelude = "".join(f"local {name} = {value} " for name, value in names.items())
    for expression, expected, *kind in cases:
        reply = server.ok("lua", script=f"{prelude} return ({expression})")
        reasons = reply.get("warnings", {}).get("reasons", [])
        assert (reply["results"].get("return"), [reason.split(": ")[1] for reason in reasons]) == (expected, kind), (
            expression
        )


def test_each_owner_has_its_functions(shared_server):
    assert shared_server.lua("return getLoadedExtensions()") == list(CONTRACT)
    for owner, names in CONTRACT.items():
        assert {row["name"] for row in shared_server.lua(f"return listLuaFunctions('{owner}')")} >= set(names.split())


def test_general(shared_server):
    bad = "INVALID_ARGUMENT"
    cases = [
        *(("addr(' 10 ')", 16), ("addr(16)", 16), ("addr(0)", 0), ("addr('0xFFFFFFFFFFFFFFFF')", -1)),
        *(("addr('1' .. ('0'):rep(16))", None, bad), ("addr(nil)", None, bad), ("addr('')", None, bad)),
        *(("toHex(-1)", "0x" + "F" * 16), ("toHex(nil)", "nil"), ("toHex('0x10')", "0x10"), ("toHex('z')", "0x0", bad)),
        (
            "fmt('%X|%5.1f|%-3d|%s|%s|%c|%%|%u|%o', -1, 2, nil, true, 1.5, 65, 3.9, 8)",
            f"{'F' * 16}|  2.0|0  |true|1.5|A|%|3|10",
        ),
        *(
            (f"fmt({arguments}):sub(1, 14)", "[format error:", bad)
            for arguments in ("'%d'", "'%d', 'z'", "'%q', 1", "'', 1")
        ),
        *(("orZero(false)", False), ("isValidPointer(nil)", False), ("pcall(isValidPointer, 'z')", False)),
        *(
            ("lshift(1, 64)", 0),
            ("lshift(1, 1 << 62)", 0),
            ("pcall(rshift, 1, -1)", False),
            ("pcall(sleep, nil)", False),
        ),
        *(("bextract(-1, 0, 64)", -1), ("bextract(2, 1)", 1), ("band(-1, 5.9)", 5), ("sleep(-5)", None)),
        *(
            ("safeEq(1.2, 1.9)", True),
            ("safeEq(0, nil)", False),
            ("safeLe(nil, 0)", False),
            ("safeIsZero(false)", True),
        ),
        *(("safeInt(-1)", None, "VALUE_OUT_OF_RANGE"), ("safeInt(nil)", None, bad), ("listLuaFunctions('nobody')", [])),
        ("fmt('%*d|%.*f', 3, 1, 1, 0.25)", "  1|0.2"),
        ("toHex(1e30)", "0x0", bad),
        ("getCapabilities().wrappers.tool_count", 11),
    ]
    check(shared_server, cases)


def test_reads(server, child):
    failed = "READ_ERROR"
    cases = [
        *(("readQword(high)", "-81985529216486895"), ("readPointer(high, false) == readUInt64(high)", True)),
        *(("readPointer(high, 0) < 0", True), ("readPointer(high)", None, "INVALID_POINTER")),
        *(("readByte(high + 0.9)", 0x11), ("readByte(tostring(high))", 0x11), ("readByte(toHex(high) .. '+1')", 0x32)),
        *(
            ("readInteger(nil)", None, "INVALID_ARGUMENT"),
            ("readInteger(-1)", None, failed),
            ("readBool(0)", None, failed),
        ),
        *(("readInteger(edge)", None, failed), ("readBytes(edge, 4)", [], failed), ("readBytes(edge, -1)", [], failed)),
        *(("readBytes(edge, 0)", []), ("readBytes(edge, 1 << 23)", [], "LIMIT_EXCEEDED")),
        *(
            ("select(2, readRaw(edge, 1 << 40)).error", "LIMIT_EXCEEDED", "LIMIT_EXCEEDED"),
            ("readRaw(edge, 3) == 'a\\xff\\0'", True),
        ),
        *(("readString(edge)", "a\ufffd"), ("readString(edge, 1)", "a"), ("readString(0)", None, failed)),
        *(("readWideString(wide)", "😀!"), ("readIntegerSafe(high + 4)", None, "VALUE_OUT_OF_RANGE")),
        ("readPointer(high, nil) < 0", True),
        ("readString(wide, true)", None, "INVALID_ARGUMENT"),
        ("readPointerArray(high, 2)", {"2": 0x10000}),
        (
            "readStruct(high + 8, {a = 'UINT64@-8', b = 'ptr@0x0', c = 'bool@1'})",
            {"a": "-81985529216486895", "b": 0x10000, "c": False},
        ),
        ("readStruct(edge, {a = 'byte@0', b = 'int32@0'})", {"a": 97}, failed),
        ("readStruct(edge, {a = 'byte'})", [], "INVALID_ARGUMENT"),
        ("readStruct(edge, {[0] = 'byte@0'})[0]", 97),
        ("readStruct(0, {})", None, "INVALID_POINTER"),
    ]
    high = child.place(struct.pack("<QQ", 0xFEDCBA9876543211, 0x10000))
    wide = child.place_before_a_hole("😀!\0".encode("utf-16-le"))
    check(server, cases, high=high, edge=child.place_before_a_hole(b"a\xff\0"), wide=wide)
    assert "nonsense" in server.ok("lua", script=f"readStruct({high}, {{a = 'nonsense@0'}})")["output"][0]


@pytest.mark.parametrize(
    "call",
    [
        "writeInteger(at, 8, 999)",
        "return readInteger(at, 8)",
        "readString(at, 10, true)",
        "band(1, 3, 7)",
        "detach(1234)",
        "assert(pcall(writeByte, at, 8, 9))",
        "writeByte(at, (function(a, b) repeat local c, d until (1) if (a) then return 1, 2 end end)(1), 9)",
        "writeByte(at, #'),(' --[[ ) ]], #[=[ ]] ) ]=])",
    ],
)
def test_an_argument_too_many_is_refused(server, child, call):
    block = child.map()
    assert "too many" in server.call("lua", script=f"local at = {block} {call}")["detail"]
    assert child.peek(block, 16) == bytes(16)


def test_results_that_lua_passes_on_are_not_too_many(server, child):
    cases = [
        ("writeInteger(at, string.unpack('<i4', string.pack('<i4', 7)))", True),
        ("readInteger(assert(at, 'a, b')) -- readInteger(at, 8)\n", 7),
        ("readInteger(table.unpack({at, 8}))", 7),
        ("readInteger(select(2, pcall(function() local a, b = at, 8 return a, b end)))", 7),
        ("(function(...) return toHex(...) end)(255, 2)", "0xFF"),
        (
            "{readInteger(at, nil), readInteger(at, true), readBytes(at, 1, true)[1], #readString(at, 9, false)}",
            [7, 7, 7, 1],
        ),
    ]
    check(server, cases, at=child.map())


@pytest.mark.parametrize("barrier", ["none", "guard"])
def test_a_hot_loop_stops_at_a_barrier(server, child, barrier):
    block = child.repeat(b"\x01", 2 * PAGE)
    child.protect(block + PAGE, barrier)
    reply = server.ok("lua", script=f"local at = {block} while readInteger(at) do at = at + 1 end return at - {block}")
    assert reply["results"]["return"] == PAGE - 3


def test_writes(server, child):
    block, locked = child.map(), child.map()
    child.protect(locked, "rx")
    refused = [
        *(("writeInteger(at, 1 << 32)", "VALUE_OUT_OF_RANGE"), ("writeSmallInteger(at, 0x8000)", "VALUE_OUT_OF_RANGE")),
        *(("writeInteger(at, nil)", "INVALID_ARGUMENT"), ("writeInteger(at, 0/0)", "INVALID_ARGUMENT")),
        *(("writeBytes(at, {})", "INVALID_BYTES_FORMAT"), ("writeBytes(at, 'ab')", "INVALID_ARGUMENT")),
        *(("writeBytes(at, {1, nil, 3})", "INVALID_ARGUMENT"), ("writeBytes(at, {[0] = 1, 2})", "INVALID_ARGUMENT")),
        *(("writeByte(locked, 1)", "MEMORY_NOT_WRITABLE"), ("writeByte(5, 1)", "INVALID_POINTER")),
    ]
    unfit = """writeByte(at,300) writeByte(at,-129) writeUInt16(at,0x10000) writeUInt32(at,1<<40) writeInteger(at,1.5)
        writeUInt32(at,-0x80000001) writeQword(at,0.5) writeUInt64(at,'0x10000000000000000') writeFloat(at,1e39)
        writeFloat(at,1e-50) writeBytes(at,{1,256}) writeBytes(at,{1,-129}) writeBytes(at,{1.5})"""
    refused += [(expression, "VALUE_OUT_OF_RANGE") for expression in unfit.split()]
    for call in (f"patchBytes({block}, {{256}})", f"freezeValue({block}, 'uint8', 256)"):
        server.lua_failure("VALUE_OUT_OF_RANGE", call)
    check(server, [(expression, False, kind) for expression, kind in refused], at=block, locked=locked)
    check(server, [("isWritableMemory(locked)", False)], locked=locked)
    assert child.peek(block, 8) == bytes(8)
    for expression, data in [
        ("writeFloat(at, math.huge)", struct.pack("<f", float("inf"))),
        ("writeBytes(at, {0xFF, 2.0, -1})", b"\xff\x02\xff"),
        ("writeUInt32(at, -1)", b"\xff" * 4),
        ("writeByte(at, -128)", b"\x80"),
        ("writeUInt64(at, 2^63)", struct.pack("<Q", 1 << 63)),
        ("writeString(at, ('x'):rep(300))", b"x" * 300 + b"\0"),
        ("writeQword(at, -2)", struct.pack("<q", -2)),
        ("writeString(at, 'aé€', 6)", "aé\0".encode() + b"\xff"),
        ("writeString(at, '\\xfe')", b"\xfe\0"),
    ]:
        check(server, [(expression, True)], at=block)
        assert child.peek(block, len(data)) == data


@pytest.mark.parametrize("function", ["unfreezeValue", "undoChanges"])
def test_a_mistyped_variable_does_not_stand_for_everything(server, child, function):
    server.lua(f"freezeValue({child.map()}, 'int32', 999)")
    code, cause = failure(server, f"{function}(mistyped)")
    assert (code, "nil" in cause) == ("INVALID_ARGUMENT", True)
    assert server.lua(f"local before = #listFreezes() {function}() return before, #listFreezes()") == [1, 0]


@needs_x64
def test_a_trace_with_false_for_its_arguments_has_none(server, child):
    script = f"""local id = traceFunction('{child.name}!add_numbers', {{args = false, ret = 'int32'}})
        executeCode('{child.name}!add_numbers', 40, 2) stopEvents(id)
        local row = readEvents(id).rows[1]
        return #(row.args or {{}}), row.result"""
    assert server.lua(script) == [0, 42]


@both_widths
def test_modules_and_chains(server, child):
    leaf = child.place(struct.pack("<QQ", 0x12340000, 0))
    root = child.place(child.pointer(leaf + 16))
    cases = [
        (f"resolveExport('{C_LIBRARY}', '{C_FUNCTION}')", child.symbol(C_LIBRARY, C_FUNCTION)),
        (f"resolveExport('{C_LIBRARY}', '{C_FUNCTION.upper()}')", None, "INVALID_ADDRESS"),
        *(
            ("getModuleBase('none')", None, "MODULE_NOT_FOUND"),
            ("getModuleFromAddress(root)", None, "MODULE_NOT_FOUND"),
        ),
        *(("formatAddress(26)", "0x1A"), ("formatAddress(nil)", "nil"), ("getModules('none')", [])),
        *(("readPointerChain(root)", root), ("readPointerChain(root, 0/1, '-0x10')", 0x12340000)),
        ("readPointerChain(root, 0, -8)", None, "INVALID_POINTER"),
    ]
    check(server, cases, root=root)
    assert "0n1234" in server.ok("lua", script=f"getAddress('{child.name}+1234')")["warnings"]["reasons"][0]


def test_scans(server, child):
    block = child.place(b"\x07" * 3000 + bytes(4) + struct.pack("<QQ", 0x1234567890, 0) + "é".encode())
    scope = f"{{kind = 'range', start = {block}, end_exclusive = '{block:#x}+0x1000'}}"
    status = {"termination": "scope_exhausted", "read_gaps_detected": False}
    marker = child.do("own_marker")
    at = server.lua(f"return formatAddress({marker})")
    cases = [
        *(("#AOBScan('07', {scope = scope})", 100), ("#AOBScan('07', {scope = scope, max_matches = 5000})", 3000)),
        (
            f"AOBScan('{DATA_MARKER.hex()}')",
            {"1": marker, "metadata": {"mode": "addresses", "returned_count": 1, "status": status, "at": [at]}},
        ),
        (
            "AOBScan('07', {scope = scope, mode = 'count'})",
            {"metadata": {"mode": "count", "count": 3000, "observation": "complete_traversal", "status": status}},
        ),
        ("AOBScan('07', {scope = scope, mode = 'first', diagnostics = true}).metadata.diagnostics.span_count", 1),
        *(
            ("#scanPointer(0x1234567890, {scope = scope})", 0),
            ("scanPointer('0x1234567890', {scope = scope, alignment = 4})[1]", block + 3004),
        ),
        (
            "#AOBScan('07 00', {scope = rawset(scope, 'filters', {})})",
            1,
        ),
        ("scanString('é', {scope = scope, encoding = 'utf-8'})[1]", block + 3020),
        (
            "AOBScanMany({{key = 'a', pattern = '07'}, {key = 'b', pattern = '08'}}, {scope = scope})",
            {
                "1": {"key": "a", "match": block, "status": {**status, "termination": "first_hit"}},
                "2": {"key": "b", "status": status},
                "metadata": {"mode": "first", "shared": status},
            },
        ),
    ]
    check(server, cases, scope=scope)
    for call, code, field in [
        ("AOBScan('0')", "INVALID_PATTERN", "pattern"),
        ("AOBScan(nil)", "INVALID_PATTERN", "pattern"),
        ("AOBScan('00', {mode = 'all'})", "INVALID_MODE", "options.mode"),
        ("AOBScan('00', {limit = 1})", "INVALID_ARGUMENT", "options.limit"),
        ("AOBScan('00', {max_matches = 100001})", "INVALID_ARGUMENT", "options.max_matches"),
        ("AOBScan('00', 5)", "INVALID_ARGUMENT", "options"),
        ("AOBScan('00', {}, 5)", "INVALID_ARGUMENT", "options"),
        ("AOBScan('00', {scope = {kind = 'modules', names = {'none'}}})", "MODULE_NOT_FOUND", "options.scope.names"),
        ("scanString('é')", "INVALID_ARGUMENT", "text"),
        ("scanString('')", "INVALID_ARGUMENT", "text"),
        ("scanPointer(0)", "INVALID_ARGUMENT", "target"),
        ("scanPointer('none.dll+1')", "INVALID_ARGUMENT", "target"),
        ("AOBScanMany({})", "INVALID_ARGUMENT", "patterns"),
    ]:
        hits, error = server.ok("lua", script=f"return {call}")["results"]["return"]
        assert (hits, error["error"], error["field"]) == (None, code, field), call


def test_a_scan_takes_as_many_hits_as_the_tool_and_says_where_it_stops(server, child):
    scope = lua_scope(child.repeat(b"\x07", 1 << 17), 1 << 17)
    for call, count in [
        (f"#AOBScan('07', {{{scope}, max_matches = 100000}})", 100_000),
        (f"#scanString('\\7', {{{scope}}})", 100),
        (f"AOBScan('07', {{{scope}, mode = 'count'}}).metadata.count", 5000),
        (f"AOBScanMany({{{{key = 'a', pattern = '07'}}}}, {{{scope}, mode = 'count'}})[1].count", 5000),
    ]:
        reply = server.ok("lua", script=f"return {call}")
        assert (reply["results"]["return"], f"stopped at its first {count} hits" in reply["note"]) == (count, True)


def test_a_script_s_timeout_bounds_its_scans(server, child):
    block = child.repeat(b"\xab\xcd", 64 << 20)
    scope = f"{{kind = 'range', start = {block}, end_exclusive = {block + (64 << 20)}}}"
    script = f"return AOBScan(('ABCD'):rep(500) .. 'CD', {{scope = {scope}}})"
    server.fails("TIMEOUT", "lua", script=script, timeout=0.2)


def test_inquiries_need_no_attachment(shared_server, monkeypatch, tmp_path):
    monkeypatch.setenv("MEMSCOPE_TEST", "a=é")
    monkeypatch.chdir(tmp_path)
    with Child() as child:
        child.do("load", text=str(LIBRARY))
        shared_server.call("lua", script="detach()")
        information = shared_server.lua(f"return getProcessInfo({child.pid})")
        assert Path(information.pop("current_directory")).samefile(tmp_path)
        assert (information["parent_pid"], information["being_debugged"]) == (os.getpid(), False)
        assert shared_server.lua(f"return getEnvironment({child.pid}).MEMSCOPE_TEST") == "a=é"
        names = [row["name"] for row in shared_server.lua(f"return getModulesRemote({child.pid})")]
        assert (names[0], names[-1]) == (child.name, LIBRARY.name)
        assert shared_server.lua(f"return #getThreads({child.pid})") == information["threads"]
    assert shared_server.lua("return #getServices() > 0") is WINDOWS


def test_failure_values_while_detached(shared_server):
    shared_server.call("lua", script="detach()")
    nil = "readInteger(0x10000) getModuleBase('a') getAddress('a.dll')"
    nil += " getProcessInfo() getAttachedProcess() getRegionInfo(0)"
    empty = "readBytes(0x10000,1) readIntArray(0x10000,1) getModules() getThreads() getEnvironment() getMemoryRegions()"
    groups = ((nil, None), (empty, []), ("writeByte(0x10000,1) isWritableMemory(0x10000) detach()", False))
    check(shared_server, [(call, value, "NOT_ATTACHED") for calls, value in groups for call in calls.split()])
    cases = [
        *(("select(2, AOBScan('00')).error", "PROCESS_NOT_ATTACHED", "PROCESS_NOT_ATTACHED"), ("isAttached()", False)),
        *(("getAddress('0x10+1')", 17), ("getProcessInfo(0x7FFFFFF0)", None, "PROCESS_NOT_FOUND")),
    ]
    check(shared_server, cases)


def test_attach_switches_the_whole_server_and_a_failure_keeps_it(server, child):
    with Child() as other:
        block = other.place(b"\x09")
        assert server.lua(f"return attach('label', {other.pid})")["name"] == "label"
        check(server, [("attach(0x7FFFFFF0)", None, "PROCESS_NOT_FOUND"), (f"readByte({block})", 9)])
        assert server.read(block, "byte") == 9
    check(server, [(f"readByte({block})", None, "TARGET_EXITED"), (f"openProcess('{child.pid}').pid", child.pid)])


def test_regions(server, child):
    block = child.map(3 * PAGE)
    child.protect(block + PAGE, "rx")
    row = {
        "base": block + PAGE,
        "size": PAGE,
        "protection": "PAGE_EXECUTE_READ",
        "type": "MEM_PRIVATE",
        "state": "COMMIT",
    }
    flags = {"is_readable": True, "is_writable": False, "is_executable": True}
    assert server.lua(f"return getRegionInfo({block + PAGE + 5})") == {**row, **flags}
    assert row in server.lua("return getMemoryRegions('xr')")
    assert row not in server.lua("return getMemoryRegions('W')")
    assert server.lua("return getRegionInfo(0).state, #getMemoryRegions(nil, 2)") == ["FREE", 2]


def test_guards(tmp_path, child, spawn, unique, monkeypatch):
    monkeypatch.setenv("MEMSCOPE_TEST", unique)
    outsider = spawn("outsider")
    with Server(tmp_path / "home", "--read-only", "--allow", child.name) as server, Child() as insider:
        log = Path(server.ok("attach", pid=child.pid)["log_file"])
        gone = "io, os.execute, os.remove, os.rename, os.getenv, require, package, debug, dofile, loadfile"
        assert (
            server.lua(f"return {{{gone}, (load(string.dump(function() end), 'x', 'b')), load('return io')()}}") == []
        )
        cases = [("writeByte(at, 1)", False, "READ_ONLY"), ("attach(pid)", None, "NOT_ALLOWED")]
        cases += [(f"{name}(pid)", [], "NOT_ALLOWED") for name in ("getEnvironment", "getModulesRemote")]
        check(server, [*cases, ("getProcessInfo(pid).command_line", None)], at=child.map(), pid=outsider.pid)
        assert server.lua(f"kept = getEnvironment({insider.pid}).MEMSCOPE_TEST print(kept) return kept") == unique
        server.fails("LUA_ERROR", "lua", script="error(kept)")
    assert unique not in log.read_text(encoding="utf-8")
