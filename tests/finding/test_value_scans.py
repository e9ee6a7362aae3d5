import math
import os
import signal
import struct
from pathlib import Path

import pytest

from tests.support.child import MIB, PAGE, WINDOWS
from tests.support.client import Server, in_heap, lua_scope
from tests.support.marks import both_widths, only_32_bits


def offsets(server, block, size, value, options=""):
    script = f"return scanResults(scanValue({value}, {{{lua_scope(block, size)}, {options}}}))"
    return [row["address"] - block for row in server.lua(script)]


@both_widths
def test_from_a_number_to_its_address(server, child):
    health = child.do("world", b=1)
    decoy = child.place(struct.pack("<i", 731))
    first = server.lua("return scanValue(731)")
    assert first["status"] == {"complete": True, "termination": "scope_exhausted", "read_gaps_detected": False}
    child.poke(health, struct.pack("<i", 700))
    for refinement in ("'eq', 700", "700", "'decreased'", "'decreased_by', 31", "'between', 690, {high = 710}"):
        refined = server.lua(f"return refineScan({first['set']}, {refinement})")
        row = {"address": health, "at": f"0x{health:X}", "type": "int32", "value": 700, "previous": 731}
        assert row in refined["sample"]
        assert decoy not in [row["address"] for row in refined["sample"]]
    child.poke(health, struct.pack("<i", 650))
    rows = server.lua(f"return scanResults({refined['set']})")
    assert [(row["value"], row["previous"]) for row in rows if row["address"] == health] == [(650, 700)]


def test_floats_match_as_a_display_would_round_them(server, child):
    block = child.place(struct.pack("<8f", 730.4, 730.6, 731.4, 12.46, 12.504, 0.1, math.nan, math.inf))
    for value, options, expected in [
        ("731", "", [4, 8]),
        ("731.0", "", [4, 8]),
        ("731", "tolerance = 1", [0, 4, 8]),
        ("12.5", "", [12, 16]),
        ("'12.50'", "", [16]),
        ("0.1", "tolerance = 0", [20]),
        ("0.1", "op = 'le'", [20]),
        ("0.1", "op = 'lt'", []),
        ("1/0", "", [28]),
        ("0/0", "", []),
    ]:
        assert offsets(server, block, 32, value, f"type = 'float', {options}") == expected, (value, options)
    counts = f"""local all = scanValue(nil, {{type = 'float', {lua_scope(block, 32)}}})
        return {{refineScan(all, 'changed').count, refineScan(all, 'unchanged').count}}"""
    assert server.lua(counts) == [0, 8]


def test_an_exponent_counts_in_the_displayed_precision(server, child):
    block = child.place(struct.pack("<6f", 123_456_792, 123_466_000, 1.23456e-8, 1e20, 1.2e20, -123_456_792))
    for value, options, expected in [
        ("'1.2346e8'", "", [0]),
        ("'1.2346E+08'", "", [0]),
        ("'123.46e6'", "", [0]),
        ("'1.235e8'", "", [0, 4]),
        ("'1.23460e8'", "", []),
        ("'-1.2346e8'", "", [20]),
        ("'1.2346e-8'", "", [8]),
        ("'1e20'", "", [12, 16]),
        ("1e20", "", [12]),
        ("'1.2346e8'", "op = 'ne'", [4, 8, 12, 16, 20]),
        ("'1.2346e8'", "tolerance = 0", []),
        ("'1.2346e8'", "high = '1.2347e8'", [4]),
    ]:
        assert offsets(server, block, 24, value, f"type = 'float', {options}") == expected, (value, options)
    assert "as text" in server.ok("lua", script=f"scanValue(1.2346e8, {{type = 'f32', {lua_scope(block, 8)}}})")["note"]
    assert offsets(server, child.place(struct.pack("<2i", 1000, 1001)), 8, "'1e3'", "") == [0]
    before = server.lua(f"return scanValue(nil, {{type = 'float', {lua_scope(block, 8)}}}).set")
    child.poke(block, struct.pack("<f", 125_801_000))
    for refinement in ("'eq', '1.258e8'", "'increased_by', '2.34e6'"):
        assert [row["address"] for row in server.lua(f"return refineScan({before}, {refinement}).sample")] == [block]


def test_several_types_unaligned_and_the_widest_integers(server, child):
    block = child.place(struct.pack("<hxxfdxiQ", 731, 731, 731, 731, 0xFEDCBA9876543211))
    script = f"return scanResults(scanValue(731, {{type = {{'i8', 'i16', 'f32', 'f64'}}, {lua_scope(block, 32)}}}))"
    assert [(row["address"] - block, row["type"]) for row in server.lua(script)] == [
        (0, "int16"),
        (4, "float"),
        (8, "double"),
    ]
    assert offsets(server, block, 32, 731, "alignment = 1") == [0, 17]
    for value in ("0xFEDCBA9876543211", "'0xFEDCBA9876543211'", f"'{0xFEDCBA9876543211}'"):
        assert offsets(server, block, 32, value, "type = 'uint64', alignment = 1") == [21]
    assert offsets(server, block, 32, "0xFEDCBA9876543210", "type = 'uint64', alignment = 1") == []


@both_widths
def test_wide_numbers_are_found_where_the_program_aligns_them(server, child):
    block = child.place(struct.pack("<dq4xdq", 731, 731, 731, 731))
    for name, aligned, at_4 in (("double", 0, 20), ("int64", 8, 28)):
        expected = [aligned, at_4] if child.bits == 32 else [aligned]
        assert offsets(server, block, 40, 731, f"type = '{name}'") == expected
        assert offsets(server, block, 40, 731, f"type = '{name}', alignment = 8") == [aligned]


@both_widths
def test_pointers_have_the_programs_width(server, child):
    goal, size = child.map(), child.pointer_size
    block = child.place(b"\xff" * size + child.pointer(goal) + b"\xff" * (size + 1) + child.pointer(goal))
    scope = lua_scope(block, 64)
    assert offsets(server, block, 64, f"'{goal:#x}'", "type = 'ptr'") == [size]
    for options, expected in (("", [size]), ("alignment = 1", [size, 3 * size + 1])):
        hits = server.lua(f"return {{table.unpack(scanPointer({goal}, {{{scope}, {options}}}))}}")
        assert [address - block for address in hits] == expected
    server.lua(f"before = snapshotMemory({block}, 64) freezeValue({block + size}, 'ptr', {goal + 1}) unfreezeValue()")
    changed = {**in_heap(block + size), "size": size, "old": goal, "new": goal + 1}
    assert server.lua("return diffMemory(before, {type = 'ptr'})") == [changed]


@only_32_bits
def test_addresses_from_4_gib_on_are_refused(server):
    for start, end, field in ((1 << 32, 1 << 33, "start"), (0x10000, (1 << 32) + 1, "end_exclusive")):
        scope = {"kind": "range", "start": start, "end_exclusive": end}
        reply = server.fails("INVALID_SCOPE", "scan", pattern="12 34", scope=scope)
        assert ("32-bit" in reply["detail"], reply["field"]) == (True, f"scope.{field}")
        call = f"scanValue(5, {{{lua_scope(start, end - start)}}})"
        assert "32-bit" in server.lua_failure("INVALID_SCOPE", call)["detail"]
    assert "32-bit" in server.lua_failure("INVALID_ARGUMENT", "scanPointer(1 << 32)")["detail"]
    assert "32-bit" in server.lua_failure("INVALID_ADDRESS", "scanPointerPaths(1 << 32)")["detail"]
    server.lua_failure("VALUE_OUT_OF_RANGE", "scanValue(1 << 32, {type = 'ptr'})")
    assert server.lua(f"return scanValue(0, {{{lua_scope(0, 1 << 32)}}}).count") > 0


def test_big_endian_numbers(server, child):
    block = child.place(struct.pack(">ifdQ", 731, 731.25, 730.75, 0xFEDCBA9876543211) + struct.pack("<i", 731))
    assert offsets(server, block, 28, 731, "type = {'int32_be', 'float_be', 'double_be'}") == [0, 4, 8]
    assert offsets(server, block, 28, "0xFEDCBA9876543211", "type = 'uint64_be'") == [16]
    server.lua(
        f"found = scanValue(731, {{type = 'i32_be', {lua_scope(block, 28)}}}) before = snapshotMemory({block}, 8)"
    )
    assert server.lua("return refineScan(found, 'unchanged').count") == 1
    server.lua(f"freezeValue({block}, 'int32_be', 700) unfreezeValue()")
    assert child.peek(block, 4) == struct.pack(">i", 700)
    (row,) = server.lua("return refineScan(found, 'decreased_by', 31).sample")
    assert (row["type"], row["value"], row["previous"]) == ("int32_be", 700, 731)
    (row,) = server.lua("return diffMemory(before, {type = 'int32_be'})")
    assert (row["old"], row["new"]) == (731, 700)


@pytest.mark.parametrize(
    ("codec", "text", "data"),
    [
        ("shift_jis", "勇者", "97 45 8E D2"),
        ("CP1251", "Герой", "C3 E5 F0 EE E9"),
        ("utf-16", "Aé", "41 00 E9 00"),
        ("utf-16-be", "A勇", "00 41 52 C7"),
        ("utf-32", "A😀", "41 00 00 00 00 F6 01 00"),
        ("utf-8-sig", "Aé", "41 C3 A9"),
        ("iso-2022-jp", "勇者", "4D 26 3C 54"),  # within a longer text, no escape comes before or after it
        ("iso-2022-jp", "勇A者", "4D 26 1B 28 42 41 1B 24 42 3C 54"),
        ("iso-2022-kr", "용사", "3F 6B 3B 67"),
    ],
)
def test_text_in_any_codec(server, child, codec, text, data):
    block = child.place(b"\1" * 5 + bytes.fromhex(data) + b"\1")
    assert server.lua(f"return scanString('{text}', {{encoding = '{codec}', {lua_scope(block, 64)}}})[1]") == block + 5


@pytest.mark.parametrize("codec", ["utf-7", "hz", "punycode"])
def test_text_whose_bytes_depend_on_its_neighbours_is_refused(server, codec):
    server.lua_failure("INVALID_ARGUMENT", f"scanString('勇者', {{encoding = '{codec}'}})")


def test_there_is_no_cap_on_hits(server, child):
    block = child.repeat(struct.pack("<ii", 0, 5), 20 * MIB)
    found = server.lua(f"return scanValue(0, {{{lua_scope(block, 20 * MIB)}}})")
    assert found["count"] == 20 * MIB // 8
    (last,) = server.lua(f"return scanResults({found['set']}, {{offset = {found['count'] - 1}}})")
    assert last["address"] == block + 20 * MIB - 8
    assert server.lua("return listScans()")[-1]["bytes"] <= MIB


@both_widths
def test_freed_memory_drops_out_and_is_counted(server, child):
    block = child.repeat(struct.pack("<i60x", 9), 3 * PAGE)
    sets = [server.lua(f"return scanValue({value}, {{{lua_scope(block, 3 * PAGE)}}}).set") for value in (9, "nil")]
    child.release(block + PAGE)
    for number, per_page in zip(sets, (64, 1024), strict=True):
        refined = server.lua(f"return refineScan({number}, 'unchanged')")
        assert (refined["count"], refined["status"]["lost"]) == (2 * per_page, per_page)
    assert "value" not in server.lua(f"return scanResults({sets[0]}, {{offset = 64, limit = 1}})")[0]


def test_memory_that_is_first_used_between_two_scans(server, child):
    block = child.map(size := 64 * MIB if WINDOWS else 1 << 40)
    server.lua(f"all = scanValue(nil, {{{lua_scope(block, size)}}})")
    child.poke(block + size // 2, b"\x07")
    changed, same = server.lua("return {refineScan(all, 'increased_by', 7), refineScan(all, 'unchanged')}")
    assert ([row["address"] for row in changed["sample"]], same["count"]) == ([block + size // 2], size // 4 - 1)
    assert sum(row["bytes"] for row in server.lua("return listScans()")) < 8 * MIB


@pytest.mark.parametrize(
    ("call", "code", "cause"),
    [
        ("scanValue(300, {type = 'uint8'})", "VALUE_OUT_OF_RANGE", "0 to 255"),
        ("scanValue(1.5)", "VALUE_OUT_OF_RANGE", "fraction"),
        ("scanValue(1e300, {type = 'float'})", "VALUE_OUT_OF_RANGE", "infinite"),
        ("scanValue(1, {tolerance = '1e9999999'})", "VALUE_OUT_OF_RANGE", "every type"),
        ("scanValue(1, {op = false})", "INVALID_ARGUMENT", "op must"),
        ("scanValue('lots')", "INVALID_ARGUMENT", "'lots'"),
        ("scanValue(true)", "INVALID_ARGUMENT", "number"),
        ("scanValue(1, {type = 'cstring'})", "INVALID_ARGUMENT", "cstring"),
        ("scanValue(1, {type = 'flaot'})", "UNKNOWN_TYPE", "'float'"),
        ("scanValue(1, 'float')", "INVALID_ARGUMENT", "table"),
        ("scanValue({type = 'float'})", "INVALID_ARGUMENT", "nil"),
        ("scanValue(1, {op = 'changed'})", "INVALID_ARGUMENT", "refineScan"),
        ("scanValue(5, {op = 'between'})", "INVALID_ARGUMENT", "high"),
        ("scanValue(5, {high = 4})", "INVALID_ARGUMENT", "at least"),
        ("scanValue(5, {tolerance = -1})", "INVALID_ARGUMENT", "negative"),
        ("scanValue(nil, {op = 'gt'})", "INVALID_ARGUMENT", "without a value"),
        ("refineScan(small, 'eq')", "INVALID_ARGUMENT", "needs a value"),
        ("refineScan(small, 'changed', 5)", "INVALID_ARGUMENT", "no value"),
        ("refineScan(small, 'decreased_by', -5)", "INVALID_ARGUMENT", "above 0"),
        ("refineScan(small, 'chagned')", "INVALID_ARGUMENT", "'changed'"),
        ("refineScan(small, 'eq', 1 << 40)", "VALUE_OUT_OF_RANGE", "int32"),
        ("refineScan(99999, 'changed')", "SET_NOT_FOUND", "99999"),
        ("scanString('a', {encoding = 'utf-99'})", "INVALID_ARGUMENT", "no codec 'utf-99'"),
        ("scanString('a', {encoding = 'base64'})", "INVALID_ARGUMENT", "for text"),
        ("scanString('a勇', {encoding = 'cp1251'})", "INVALID_ARGUMENT", "'勇', which is not cp1251"),
        ("scanString('\\x97E', {encoding = 'shift_jis'})", "INVALID_ARGUMENT", "UTF-8"),
        ("scanString('', {encoding = 'utf-16'})", "INVALID_ARGUMENT", "1 to"),
        ("dropScan(nil)", "INVALID_ARGUMENT", "nil"),
        ("diffMemory(small)", "INVALID_ARGUMENT", "snapshot"),
        ("snapshotMemory(16, 8)", "READ_ERROR", "0x10"),
        ("snapshotMemory(16, 1 << 40)", "LIMIT_EXCEEDED", "MEMSCOPE_MAX_READ"),
    ],
)
def test_bad_input(server, child, call, code, cause):
    server.lua(f"small = scanValue(0, {{{lua_scope(child.map(), 16)}}}).set")
    before = server.lua("return listScans()")
    assert cause in server.lua_failure(code, call)["detail"]
    assert server.lua("return listScans()") == before


def test_sets_end_with_their_attachment_but_not_with_a_refresh(server, child):
    server.lua(f"old = scanValue(0, {{{lua_scope(child.map(), 16)}}}) new = refineScan(old, 'unchanged') dropScan(old)")
    server.ok("modules", refresh=True)
    assert len(server.lua("return scanResults(new)")) == 4
    server.lua_failure("SET_NOT_FOUND", "scanResults(old)")
    server.ok("attach", pid=child.pid)
    server.lua_failure("SET_STALE", "refineScan(new, 'changed')")
    assert [row for row in server.lua("return listScans()") if row["kind"] == "values"] == []


def test_a_scan_that_runs_out_of_time_says_so_and_so_do_its_refinements(server, child):
    block = child.repeat(b"\x01", 128 * MIB)
    options = f"{lua_scope(block, 128 * MIB)}, type = {{'i16', 'f32', 'f64'}}, alignment = 1"
    reply = server.ok("lua", script=f"return refineScan(scanValue(5, {{{options}, timeout_ms = 1}}), 'changed').status")
    assert (reply["results"]["return"]["complete"], reply["results"]["return"]["termination"]) == (False, "timeout")
    assert "not complete" in reply["note"]
    before = server.lua("return listScans()")
    stopped = server.fails("TIMEOUT", "lua", script=f"scanValue(5, {{{options}}})", timeout=0.05)
    assert ("hint" in stopped, server.lua("return listScans()")) == (False, before)


def test_progress(server, child):
    block, messages = child.repeat(b"\x01", 64 * MIB), []

    async def note(_done, _total, message):
        messages.append(message)

    scan = f"dropScan(scanValue(5, {{{lua_scope(block, 64 * MIB)}}}))"
    script = f"local start = os.time() while os.time() < start + 2 do {scan} end"
    server.portal.call(lambda: server.client.call_tool("lua", {"script": script}, progress_callback=note))
    assert any(message.endswith("of 64 MiB") for message in messages), messages


@pytest.mark.parametrize("scan", ["scanValue(5, {type = {'i16', 'f64'}, alignment = 1})", "scanPointerPaths(BLOCK)"])
def test_cancellation(raw, child, scan):
    block = child.map(64 * MIB)
    child.do("heap", block, 64 * MIB)
    assert raw.call("attach", pid=child.pid)["success"]
    request = raw.start("lua", script=f"BLOCK = {block} while true do dropScan({scan}) end")
    raw.await_progress()
    raw.notify("cancelled", requestId=request)
    reply = raw.call("lua", script="return BLOCK")
    assert (reply["results"]["return"], "note" in reply) == (block, False)  # Lua did not have to be started afresh


def test_sets_spill_to_files_that_a_crash_does_not_leave(tmp_path, child):
    block = child.map(16 * MIB)
    child.do("heap", block, 16 * MIB)
    scan = f"scanValue(nil, {{{lua_scope(block, 16 * MIB)}}})"
    with Server(tmp_path, env={"MEMSCOPE_MAX_SETS": str(5 * MIB)}) as server:
        server.ok("attach", pid=child.pid)
        server.lua(f"small = scanValue(nil, {{{lua_scope(block, PAGE)}}})")
        (tmp_path / "spill").write_text("in the way")
        assert "spill" in server.lua_failure("STORAGE_FAILED", scan)["detail"]
        (tmp_path / "spill").unlink()
        server.lua(f"all = {scan}")
        row = server.lua("return listScans()")[-1]
        assert row["bytes"] - 5 * MIB <= row["bytes_on_disk"] < row["bytes"]
        if not WINDOWS:
            import resource

            (spill,) = [link for link in Path(f"/proc/{server.pid()}/fd").iterdir() if "spill" in str(link.readlink())]
            assert (spill.stat().st_mode & 0o777, spill.stat().st_nlink) == (0o600, 0)
            resource.prlimit(server.pid(), resource.RLIMIT_FSIZE, (6 * MIB, 6 * MIB))  # as when the disk fills up
            assert "too large" in server.lua_failure("STORAGE_FAILED", scan)["detail"]
        child.do("bump", block, 16 * MIB, f"{MIB:x}")
        assert server.lua("return {refineScan(all, 'changed').count, refineScan(small, 'changed').count}") == [16, 1]
        os.kill(server.pid(), signal.SIGTERM if WINDOWS else signal.SIGKILL)
    assert list((tmp_path / "spill").iterdir()) == []


@both_widths
def test_snapshots(server, child):
    block = child.place(bytes(3 * PAGE))
    server.lua(f"before = snapshotMemory({block + 8}, {3 * PAGE - 8})")
    assert server.lua("return diffMemory(before)") == []
    child.poke(block + 8, b"\x01\x02\x00\x00\x05")
    child.poke(block + 3 * PAGE - 1, b"\x09")
    child.release(block + PAGE)
    freed = {**in_heap(block + PAGE), "size": PAGE, "unreadable": True}
    assert server.lua("return diffMemory(before)") == [
        {**in_heap(block + 8), "size": 2, "old": "00 00", "new": "01 02"},
        {**in_heap(block + 12), "size": 1, "old": "00", "new": "05"},
        freed,
        {**in_heap(block + 3 * PAGE - 1), "size": 1, "old": "00", "new": "09"},
    ]
    reply = server.ok("lua", script="return diffMemory(before, {type = 'int32', offset = 1, limit = 2})")
    assert reply["results"]["return"] == [{**in_heap(block + 12), "size": 4, "old": 0, "new": 5}, freed]
    assert "4 differences" in reply["note"]
