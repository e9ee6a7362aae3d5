"""`hookFunction` and its ring buffer."""

import struct

import pytest

from tests.support.child import PAGE, WINDOWS
from tests.support.workloads import failure


def entries(server, *keys, limit=100, options="nil"):
    return [tuple(map(row.get, keys)) for row in server.lua(f"return readRingBuffer({limit}, {options})")]


def hook(server, function, spec="{}", ring="{}"):
    return server.lua(f"createRingBuffer({ring}) return hookFunction({function}, {spec})")


def test_an_entry(server, work):
    installed = hook(server, work["nine"], "{name = 'nine', stack_args = {9, 5}}")
    assert (installed["hook_id"], installed["jmp_size"]) == (1, 5)
    assert server.lua("return listHooks()") == [
        {"hook_id": 1, "name": "nine", "address": f"0x{work['nine']:X}", "type": "pre"}
        | {"buffer_arg": -1, "length_arg": -1, "stack_args": [9, 5]}
    ]
    assert work.run("drive_nine") == 987654321
    (entry,) = server.lua("return readRingBuffer()")
    assert int(entry.pop("timestamp")) > 0 < entry.pop("tid")
    assert 0 < int(entry.pop("return_addr"), 16) - work["drive_nine"] < 200
    assert entry == {
        "sequence": 0,
        "hook_id": 1,
        "hook_name": "nine",
        "arg0": 1,
        "arg1": 2,
        "arg2": 3,
        "arg3": 4,
        "extra_args": {"arg4": 9, "arg5": 5},
        "result": 987654321,
        "data_length": 0,
        "captured_length": 0,
        "is_marker": False,
    }


def test_bit_63_and_a_negative_result(server, work):
    hook(server, work["identity"])
    work.run("identity", (1 << 64) - 2)
    server.lua(f"unhookFunction({work['identity']})")
    assert entries(server, "arg0", "result", "hook_name", "hook_id") == [(-2, -2, None, 1)]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("buffer_arg = 1, length_arg = 2", (b"before\0\0", 8)),
        ("buffer_arg = 1, length_arg = 2, max_capture = 3", (b"bef", 8)),
        ("buffer_arg = 1, max_capture = 2", (b"be", 2)),
        ("type = 'post', buffer_arg = 1, length_arg = 0", (b"filled", 6)),
        ("type = 'post', buffer_arg = 1, length_arg = 2", (b"filled\0\0", 8)),
    ],
)
def test_buffers(server, work, child, spec, expected):
    hook(server, work["fill_buffer"], f"{{{spec}}}")
    server.lua(f"executeCode({work['fill_buffer']}, {child.place(b'before')}, 8)")
    data, length = expected
    assert entries(server, "data", "data_hex", "captured_length", "data_length") == [
        (list(data), data.hex(" ").upper(), len(data), length)
    ]


def test_indirect_arguments(server, work, child):
    spec = "type = 'post', buffer_deref = {arg = 1, offset = 8}, length_deref = {arg = 1, offset = 0}, deref_args = "
    hook(server, work["fill_slice"], f"{{{spec}{{[2] = 8}}}}")
    slice_, count = child.place(struct.pack("<IIQ", 99, 0xFFFFFFFF, child.map())), child.map()
    server.lua(f"executeCode({work['fill_slice']}, {slice_}, {count}) executeCode({work['fill_slice']}, {slice_}, 0)")
    assert entries(server, "data", "arg1") == [(list(b"filled"), 0x100000006), (list(b"filled"), 0)]


def test_bad_buffers(server, work, child):
    hook(server, work["take_buffer"], "{buffer_arg = 2, length_arg = 3, stack_args = {2048}}", "{max_data_size = 48}")
    closed = child.map()
    child.protect(closed, "guard")
    for pointer in (child.place_before_a_hole(b"short\0"), 0, 0x7000_0000, 1 << 63, closed, child.place(b"x" * 64)):
        assert work.run("drive_take_buffer", pointer) == 66
    server.lua(f"executeCode({work['take_buffer']}, 0, {child.map()}, -1)")
    assert entries(server, "captured_length", "data_length") == [(6, 64), *[(0, 64)] * 4, (40, 64), (0, 0)]
    assert not WINDOWS or child.do("protection", closed) == 0x104  # still a guard page


def test_a_buffer_of_many_pages(server, work, child):
    hook(server, work["take_buffer"], "{buffer_arg = 2, length_arg = 3}", "{entry_count = 4, max_data_size = 70001}")
    block = child.repeat(b"abcdefg", 20 * PAGE)
    check = f"""for i = 1, 100 do  -- several times round the ring
          executeCode({work["take_buffer"]}, 0, {block} + i, 70001 - i)
          if string.char(table.unpack(readRingBuffer()[1].data)) ~= readRaw({block} + i, 70001 - i) then return i end
        end"""
    assert server.lua(check) is None


def test_overflow(server, work):
    hook(server, work["mix"], ring="{entry_count = 16}")
    for lap in range(2):
        work.run("drive_mix", 100)
        assert server.lua("return ringBufferStats()") == {
            "total_captured": 16 * lap + 16,
            "total_dropped": 84 * lap + 84,
            "entries_pending": 16,
            "utilization_pct": 100.0,
        }
        assert failure(server, "ringBufferMarker('no room')")[0] == "INVALID_STATE"
        assert entries(server, "sequence", "arg0") == [(16 * lap + index, index) for index in range(16)]
        assert entries(server) == []


def test_markers_and_min_result(server, work):
    hook(server, work["identity"], ring="{max_data_size = 4}")
    for value in (1, 9, "marker", 2, 8, 7):
        server.lua("ringBufferMarker('é-cut')") if value == "marker" else work.run("identity", value)
    assert entries(server, "sequence", "result", "data_hex", "is_marker", limit=3, options="{min_result = 5}") == [
        *((1, 9, None, False), (2, 0, "C3 A9 2D 63", True), (4, 8, None, False))
    ]
    assert server.lua("return ringBufferStats().total_captured") == 5
    assert entries(server, "result") == [(7,)]


def test_a_blocked_call_hides_no_finished_one(server, work):
    hook(server, work["wait_if_zero"], ring="{entry_count = 4}")
    work.run("start_blocked_call")
    for value in range(1, 10):
        work.run("wait_if_zero", value)
        assert entries(server, "sequence", "result") == [(value, value + 5)]
    assert work.run("finish_blocked_calls") == 1
    assert entries(server, "sequence", "result") == [(0, 5)]


@pytest.mark.parametrize("entry_count", [64, 65536])
def test_four_writers_each_entry_once_and_drops_exact(server, work, entry_count):
    hook(server, work["busy"], ring=f"{{entry_count = {entry_count}, max_data_size = 0}}")
    read = """for _, entry in ipairs(readRingBuffer(100000)) do
          assert(not seen[entry.arg0] and not numbers[entry.sequence] and entry.arg1 == 3 and not entry.no_result)
          local a = entry.arg0
          local expected = (a * 31 + (3 ~ 0x5555)) ~ (93 + (a ~ 0x5555)) ~ (a * 101010101 + 30303030)
          assert((entry.result ~ expected) & 0xFFFFFFFF == 0)
          seen[a], numbers[entry.sequence], count = true, true, count + 1
        end """
    server.lua("seen, numbers, count = {}, {}, 0")
    work.run("start_four_callers", 500_000)
    server.lua(read * 3)
    assert work.run("join_callers") == 2_000_000
    count, stats = server.lua(f"{read} seen, numbers = nil return {{count, ringBufferStats()}}")
    assert count == stats["total_captured"] == 2_000_000 - stats["total_dropped"] >= entry_count


def test_the_ring_comes_first_and_goes_last(server, work):
    for call in (
        "hookFunction(F)",
        "readRingBuffer()",
        "ringBufferStats()",
        "ringBufferMarker('')",
        "destroyRingBuffer()",
    ):
        assert failure(server, call.replace("(F)", f"({work['mix']})"))[0] == "INVALID_STATE"
    for options, code in (("entry_count = 12", "INVALID_ARGUMENT"), ("max_data_size = 1 << 30", "LIMIT_EXCEEDED")):
        assert failure(server, f"createRingBuffer({{{options}}})")[0] == code
    address = server.lua(f"local ring = createRingBuffer() hookFunction({work['mix']}) return ring.address")
    assert failure(server, f"freeMemory('{address}')")[0] == "INVALID_ADDRESS"
    assert failure(server, "createRingBuffer()")[0] == failure(server, "destroyRingBuffer()")[0] == "INVALID_STATE"
    assert server.lua("return unhookFunction(1) and destroyRingBuffer()") is True
    assert server.lua(f"return getRegionInfo('{address}').state") == "FREE"
    assert failure(server, "unhookFunction(1)")[0] == "INVALID_ARGUMENT"
    assert hook(server, work["mix"])["hook_id"] == 2


@pytest.mark.parametrize(
    ("spec", "named"),
    [
        ("type = 'around'", "type"),
        ("buffer_arg = 5", "buffer_arg"),
        ("buffer_arg = 0", "buffer_arg"),
        ("length_arg = 2", "length_arg"),
        ("buffer_arg = 1, length_arg = 0", "length_arg"),
        ("stack_args = {4}", "stack_args"),
        ("stack_args = {5, 6, 7, 8, 9, 10, 11, 12}", "stack_args"),
        ("stack_args = {5, 6}", "stack_args"),
        ("deref_args = {4}", "deref_args"),
        ("type = 'post', deref_args = {[2] = 2}", "deref_args"),
        ("buffer_arg = 1, buffer_deref = {arg = 1, offset = 0}", "buffer_deref"),
        ("buffer_deref = {offset = 0}", "buffer_deref.arg"),
        ("buffer_arg = 1, length_deref = {arg = 1, offset = 0, size = 5}", "length_deref.size"),
        ("bufer_arg = 1", "'buffer_arg'"),
    ],
)
def test_a_bad_spec(server, work, child, spec, named):
    before = child.peek(work["mix"], 16)
    server.lua("createRingBuffer({max_data_size = 16})")
    code, cause = failure(server, f"hookFunction({work['mix']}, {{{spec}}})")
    assert (code, named in cause, child.peek(work["mix"], 16)) == ("INVALID_ARGUMENT", True, before), cause
