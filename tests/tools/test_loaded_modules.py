"""Names, scans, cursors and sets while the program loads and unloads libraries."""

import struct
import sys

import pytest

from memscope_mcp.analysis.enclosing import vtable_field_around
from memscope_mcp.changes.freeze import Freeze
from tests.support.child import (
    DATA_MARKER,
    ENGINE,
    EXE,
    LIBRARY,
    LIBRARY_SUFFIX,
    REBUILT,
    TARGET,
    WINDOWS,
    WORKLOADS,
    Child,
    copy_as,
)
from tests.support.client import addresses
from tests.support.workloads import Workloads, failure

OLD, NEW = f"old{LIBRARY_SUFFIX}", f"new{LIBRARY_SUFFIX}"
VALUE = struct.pack("<i", 4242)


class Libraries:
    def __init__(self, child, folder):
        self._work, self._folder = Workloads(child), folder
        self.unload_function = self._work["unload"]

    def load(self, name, source=LIBRARY):
        return Workloads(self._work.child, copy_as(source, self._folder / name))

    def replace(self, library, name, source=LIBRARY):
        assert self._work.run("unload", library.handle)
        return self.load(name, source)


@pytest.fixture
def libraries(child, tmp_path):
    return Libraries(child, tmp_path)


def test_the_name_of_a_replaced_library_is_refused(server, child, libraries):
    old = libraries.load(OLD)
    value = old["library_value"]
    assert server.read(f"{OLD}!library_value", "int32") == 4242
    assert libraries.replace(old, NEW)["library_value"] == value
    assert OLD in server.fails("INVALID_ADDRESS", "read", address=f"{OLD}!library_value", type_name="int32")["detail"]
    server.fails("INVALID_ADDRESS", "write", address=f"{OLD}!library_value", type_name="int32", value=1)
    for call in (f"callFunction('{OLD}!library_function')", f"getModuleBase('{OLD}')", f"findSymbols('{OLD}!*')"):
        assert failure(server, call)[0] == "MODULE_NOT_FOUND"
    assert child.peek(value, 4) == VALUE
    assert server.lua(f"return symbolAt({value})") == f"{NEW}!library_value"


def test_a_script_sees_an_unloading_at_once(server, libraries):
    old = libraries.load(OLD)
    script = f"""local before = getAddress('{OLD}!library_value')
        executeCode({libraries.unload_function}, {old.handle})
        return {{before, getAddress('{OLD}!library_value') or false, #getModules('{OLD}')}}"""
    expected = [old["library_value"], False, 0]
    assert server.ok("lua", script=script)["results"]["return"] == expected


def test_a_name_is_checked_however_new_the_list_is(session, child, libraries, monkeypatch):
    monkeypatch.setattr("memscope_mcp.program.loaded.perf_counter", lambda: 1.0)  # so no listing ever grows old
    session.attach(None, child.pid)
    library = libraries.load(OLD, ENGINE)
    assert session.resolve(f"{OLD}!boss") == library["boss"]
    library = libraries.replace(library, OLD, REBUILT)
    assert session.resolve(f"{OLD}!boss") == library["boss"]
    libraries.replace(library, NEW, ENGINE)
    with pytest.raises(RuntimeError, match=OLD):
        session.resolve(f"{OLD}+0x10")


def test_symbols_are_read_once_while_other_modules_come_and_go(session, child, libraries):
    lease = session.attach(None, child.pid)
    table = lease.program.symbols.table(program := lease.program.modules.require(child.name))
    libraries.load(NEW)
    session.expect_changes()
    assert lease.program.modules.find(NEW)
    assert lease.program.symbols.table(program) is table


def test_a_default_scan_finds_a_library_that_was_loaded_after_attach(server, child, libraries):
    child.poke(value := libraries.load(NEW)["library_value"], marker := b"\xa7\x19\xe4\x5b")
    hits = server.ok("scan", pattern=marker.hex())["matches"]
    assert [hit["module"] for hit in hits if int(hit["address"], 16) == value] == [NEW]
    assert value in server.lua(f"return AOBScan('{marker.hex(' ')}')").values()


def test_a_cursor_outlives_a_change_that_does_not_touch_it(server, child, libraries):
    old = libraries.load(OLD)
    scope = {"kind": "modules", "names": [child.name]}
    whole = addresses(server.ok("scan", pattern="48 89", scope=scope, limit=4))
    first = server.ok("scan", pattern="48 89", scope=scope, limit=2)
    libraries.replace(old, NEW)
    assert addresses(first) + addresses(server.ok("scan", cursor=first["next_cursor"], limit=2)) == whole


def test_a_cursor_ends_with_its_module(server, libraries):
    old = libraries.load(OLD)
    cursor = server.ok("scan", pattern="00 00", scope={"kind": "modules", "names": ["old"]}, limit=1)["next_cursor"]
    libraries.replace(old, NEW)
    assert OLD in server.fails("CURSOR_STALE", "scan", cursor=cursor)["detail"]


def test_a_cursor_that_has_passed_the_hits_of_a_new_module(server, child, libraries):
    marker = DATA_MARKER[::-1][:4]
    low, high = sorted((libraries.load(name) for name in (OLD, NEW)), key=lambda library: library["library_value"])
    child.poke(high["library_value"], marker)
    child.poke(high["library_pointer"], marker)
    cursor = server.ok("scan", pattern=marker.hex(), limit=1)["next_cursor"]
    value = libraries.replace(low, f"third{LIBRARY_SUFFIX}")["library_value"]
    assert value < high["library_value"]
    assert len(server.ok("scan", cursor=cursor)["matches"]) == 1
    child.poke(value, marker)
    assert "third" in server.fails("CURSOR_STALE", "scan", cursor=cursor)["detail"]


def test_a_set_loses_only_its_hits_in_a_replaced_library(server, child, libraries):
    old, kept = libraries.load(OLD), child.place(VALUE)
    value = old["library_value"]
    found, snapshot = server.lua(f"return scanValue(4242).set, snapshotMemory({value}, 4)")
    assert libraries.replace(old, NEW)["library_value"] == value
    values = {row["address"]: row.get("value") for row in server.lua(f"return scanResults({found})")}
    assert (values[kept], values[value]) == (4242, None)
    refined = server.lua(f"return refineScan({found}, 'unchanged')")
    left = [row["address"] for row in server.lua(f"return scanResults({refined['set']})")]
    assert (kept in left, value in left, refined["status"]["lost"] > 0) == (True, False, True)
    (row,) = server.lua(f"return diffMemory({snapshot})")
    assert row == {"address": value, "at": server.lua(f"return symbolAt({value})"), "size": 4, "unreadable": True}
    assert value in [row["address"] for row in server.lua("return scanResults(scanValue(4242).set)") if "value" in row]


def test_an_undo_leaves_another_library_alone(server, child, libraries):
    old = libraries.load(OLD)
    server.lua(f"writeInteger('{OLD}!library_value', 7)")
    child.poke(value := libraries.replace(old, NEW)["library_value"], seven := struct.pack("<i", 7))
    server.ok("attach", pid=child.pid)
    (conflict,) = server.lua("return undoChanges().conflicts")
    assert (OLD in conflict["reason"], child.peek(value, 4)) == (True, seven)


def test_a_freeze_by_number_stops_with_its_library(session, child, libraries):
    old = libraries.load(OLD)
    lease = session.attach(None, child.pid)
    freeze = Freeze(value := old["library_value"], "int32", 7, struct.pack("<i", 7), vtable_field_around)
    freeze.apply(lease.attachment.writer)
    assert libraries.replace(old, NEW)["library_value"] == value
    session.expect_changes()  # only the name tells these two apart
    freeze.apply(lease.attachment.writer)
    assert (child.peek(value, 4), f"{OLD} has been unloaded" in freeze.stopped) == (VALUE, True)


def test_attach_lists_the_program_however_small(shared_server, child, libraries):
    for number in range(10):
        libraries.load(f"large{number}{LIBRARY_SUFFIX}", ENGINE if WINDOWS else WORKLOADS)
    assert child.name in shared_server.ok("attach", pid=child.pid)["key_modules"]


if sys.platform == "linux":  # Windows lists a process by its file's name

    def test_the_name_of_a_process_means_its_program(shared_server, tmp_path, unique):
        (link := tmp_path / f"{unique}{EXE}").symlink_to(TARGET)
        with Child(link):
            base = shared_server.ok("attach", process_name=unique)["key_modules"][TARGET.name]["base"]
            assert shared_server.lua(f"return getAddress('{unique}'), getModuleBase('{unique}')") == [int(base, 16)] * 2
            assert shared_server.lua(f"return getAddress('{unique}!main') == getAddress('{TARGET.name}!main')")
            assert [row["base"] for row in shared_server.ok("modules", filter=unique)["modules"]] == [base]
