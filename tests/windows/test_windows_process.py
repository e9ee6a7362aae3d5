import sys
from pathlib import Path

import pefile

from memscope_mcp.errors import MemscopeError
from memscope_mcp.target import PAGE_GUARD
from tests.support.child import PAGE
from tests.support.client import span
from tests.support.foreign_code import ForeignCode
from tests.support.workloads import Workloads


def test_sections_agree_with_pefile(session, child):
    lease = session.attach(None, child.pid)
    module = lease.modules.require("kernel32")
    with pefile.PE(module.path, fast_load=True) as file:
        expected = [
            (row.Name.rstrip(b"\0").decode(), row.VirtualAddress, max(row.Misc_VirtualSize, row.SizeOfRawData))
            for row in file.sections
        ]
    assert lease.images.sections(module) == expected


def test_every_export_of_kernel32_is_where_the_loader_says(session, child):
    lease = session.attach(None, child.pid)
    module = lease.modules.require("kernel32")
    with pefile.PE(module.path) as file:
        exports = [row for row in file.DIRECTORY_ENTRY_EXPORT.symbols if row.name]
    forwarded = 0
    for export in exports:
        try:
            address = lease.images.export_address(module, export.name.decode())
        except MemscopeError as error:
            assert export.forwarder and "not loaded" in error.detail
            continue
        assert address == child.do("symbol", module.base, text=export.name.decode()), export.name
        forwarded += bool(export.forwarder)
    assert forwarded > 50


def test_api_sets_lead_to_their_host(session, child):
    target = session.attach(None, child.pid).target
    assert target.api_set_host("api-ms-win-core-synch-l1-2-0", "game.exe") == "kernelbase.dll"
    assert target.api_set_host("api-ms-win-none-l1-1-0", "game.exe") is None


def test_no_tool_spends_a_guard_page(server, child):
    block = child.map(2 * PAGE)
    child.poke(block, (block + PAGE).to_bytes(8, "little"))
    child.protect(block + PAGE, "guard")
    server.ok("scan", pattern="D3 9A", scope=span(block, 2 * PAGE))
    server.ok("dump", address=block)
    server.fails("READ_ERROR", "read", address=block + PAGE, type_name="byte")
    server.fails("WRITE_ERROR", "write", address=block + PAGE, value=1, type_name="byte")
    assert child.do("protection", block + PAGE) & PAGE_GUARD


def test_services(shared_server, host):
    services = host.services()
    running = next(service for service in services if service.state == "RUNNING" and service.pid)
    stopped = next(service for service in services if service.state == "STOPPED")
    assert [row["pid"] for row in shared_server.ok("processes", service=running.name.upper())["processes"]] == [
        running.pid
    ]
    assert shared_server.ok("processes", service=stopped.name)["processes"] == []
    hosts = shared_server.ok("processes", filter="svchost", limit=20)["processes"]
    assert {"name", "state"} == {key for row in hosts for service in row.get("services", []) for key in service}


def test_hooking_leaves_no_thread_that_keeps_the_process_alive(server, child):
    work = Workloads(child)
    server.lua(f"traceFunction({work['mix']})")
    child.send("run", work["end_thread"])
    assert child.process.wait(60) == 0


def test_a_pdb_that_msvc_wrote(shared_server, child):
    """Python's installers leave the PDBs out unless asked, and then only the exports may have names."""
    foreign = ForeignCode(shared_server, child)
    rows = shared_server.ok("lua", script=f"return findSymbols('{foreign.name}!builtin_len')")["results"]["return"]
    assert len(rows) == Path(sys.base_prefix, foreign.name).with_suffix(".pdb").exists()
    for row in rows:
        code = shared_server.lua(f"return disassemble({row['address']})")
        method = shared_server.lua(f"return scanPointer({row['address']})[1]")
        assert shared_server.read(f"[{method - 8}]", "cstring") == "len"  # its entry in Python's table of built-ins
        assert code[-1]["at"].startswith(f"{foreign.name}!builtin_len+")
