"""Pages that `MADV_GUARD_INSTALL` has emptied, as glibc 2.42 has under each thread's stack. No mapping shows them."""

import struct

import pytest

from tests.support.child import DATA_MARKER, MIB, PAGE
from tests.support.client import in_heap, lua_scope
from tests.support.freezing import stop_of
from tests.support.marks import needs_linux

pytestmark = needs_linux(6, 15)

SIZE = 8 * MIB
GUARDS = ((0, PAGE), (3 * PAGE, PAGE), (MIB, 3 * MIB), (SIZE - PAGE, PAGE))
MARKED = [PAGE, 3 * PAGE - len(DATA_MARKER), 4 * PAGE, 4 * MIB]


@pytest.fixture
def block(child):
    block = child.map(SIZE)
    for offset, size in GUARDS:
        child.do("guard", block + offset, size)
    for offset in MARKED:
        child.poke(block + offset, DATA_MARKER)
    return block


def check_scans(server, block):
    assert server.hits(DATA_MARKER.hex(" "), block, SIZE) == MARKED
    first_word = int.from_bytes(DATA_MARKER[:4], "little")
    found = server.lua(f"return scanValue({first_word}, {{type = 'uint32', {lua_scope(block, SIZE)}}})")
    assert ([row["address"] - block for row in found["sample"]], found["status"]["complete"]) == (MARKED, True)
    every = server.lua(f"return scanValue(nil, {{type = 'int8', {lua_scope(block, SIZE)}}})")
    assert (every["count"], every["status"]["complete"]) == (SIZE - sum(size for _, size in GUARDS), True)
    assert server.lua(f"return refineScan({every['set']}, 'unchanged').status.lost") == 0


def test_they_are_no_gap_in_a_scan(server, block):
    check_scans(server, block)


def test_they_are_no_gap_in_a_dump(server, block, tmp_path):
    saved = server.lua(f"return saveDump([[{tmp_path / 'core'}]])")
    assert saved["unreadable"] == 0
    server.ok("attach", dump=saved["path"])
    check_scans(server, block)


def test_they_are_no_gap_in_a_pointer_map(server, child, block):
    child.poke(child.own_symbol("zeroed_globals"), struct.pack("<Q", block + 4 * PAGE))
    found = server.lua(f"return scanPointerPaths({block + 4 * PAGE + 8}, {{max_depth = 1, max_offset = 8}})")
    assert (found["count"], found["status"]["complete"]) == (1, True)


def test_they_are_no_gap_in_a_snapshot(server, child, block):
    snapshot = server.lua(f"return snapshotMemory({block}, {SIZE})")
    child.poke(block + 5 * PAGE, b"\x07")
    child.do("guard", block + 6 * PAGE, PAGE)
    assert server.lua(f"return diffMemory({snapshot})") == [
        {**in_heap(block + 5 * PAGE), "size": 1, "old": "00", "new": "07"},
        {**in_heap(block + 6 * PAGE), "size": PAGE, "unreadable": True},
    ]


def test_a_read_and_a_freeze_name_the_cause(server, child, block):
    assert "guard page" in server.fails("READ_ERROR", "read", address=block, type_name="int32")["detail"]
    server.lua(f"freezeValue({block + PAGE}, 'int32', 5)")
    child.do("guard", block + PAGE, PAGE)
    assert "unmapped" in stop_of(server)
