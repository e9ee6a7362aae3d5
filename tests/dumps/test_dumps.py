import json
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from itertools import pairwise
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from tests.support.child import (
    C_FUNCTION,
    C_LIBRARY,
    ENGINE,
    MIB,
    PAGE,
    REBUILT,
    TARGET,
    WINDOWS,
    Child,
    built_for,
    copy_as,
)
from tests.support.client import Server, in_heap, lua_scope, span
from tests.support.marks import both_widths

SURVEY = """local enemy = readPointer("{engine}!first_enemy")
local modules, threads = {{}}, {{}}
for i, row in ipairs(getModules()) do modules[i] = row.name:lower() .. row.base .. " " .. row.size end
for i, row in ipairs(getThreads()) do threads[i] = row.tid end
table.sort(threads)
return {{
  modules, threads, getProcessInfo().pid, getProcessInfo().name, getAddress("{library}!{function}"),
  readBytesHex({block} + 4090, 12), readBytesHex({block} + (3 << 20) - 8, 8),
  {{table.unpack(AOBScan("01 02 03 04 05", {{{scope}, max_matches = 60}}))}},
  scanValue(0x04030201, {{{scope}}}).count,
  scanPointerPaths({health}, {{max_depth = 3}}).sample[1], getClassName(enemy), dissect(enemy, 0x40),
  findInstances("game::Boss").sample[1], disassemble("{engine}!fight"), findXrefs("{engine}!game::reward"),
  makeSignature("{engine}!fight"), getRegionInfo("{engine}!fight").is_executable,
}}"""


def survey(server, game):
    names = {"engine": ENGINE.name, "library": C_LIBRARY, "function": C_FUNCTION}
    script = SURVEY.format(**names, block=game.block, health=game.health, scope=lua_scope(game.block, 3 * MIB))
    reply = server.ok("lua", script=script)
    assert "warnings" not in reply, reply
    return reply["results"]["return"]


def save(server, path):
    return Path(server.lua(f"return saveDump([[{path}]])")["path"])


@pytest.fixture(scope="module")
def surveyed_and_saved(shared_server, tmp_path_factory):
    @cache
    def once(game):
        shared_server.ok("attach", pid=game.pid)
        return survey(shared_server, game), save(shared_server, tmp_path_factory.mktemp("dumps") / "my dump é 测试.dmp")

    return once


@pytest.fixture
def live(surveyed_and_saved, game):
    return surveyed_and_saved(game)[0]


@pytest.fixture
def ours(surveyed_and_saved, game):
    return surveyed_and_saved(game)[1]


@both_widths
def test_our_dump_answers_as_the_process_did(shared_server, game, live, ours):
    reply = shared_server.ok("attach", dump=str(ours))
    assert (reply["pid"], reply["process"], reply["bits"], "note" in reply) == (game.pid, game.name, game.bits, False)
    assert survey(shared_server, game) == live
    assert shared_server.lua(f"return getRegionInfo({game.block + PAGE}).protection") == "PAGE_READONLY"
    assert WINDOWS or ours.stat().st_mode & 0o777 == 0o600
    assert game.peek(game.health, 2) == b"\xdb\x02"  # it goes on


@both_widths
def test_another_programs_dump_answers_as_the_process_did(shared_server, game, live, foreign_dump, tmp_path):
    shared_server.ok("attach", dump=f'"{foreign_dump(game.pid, tmp_path / "theirs")}"')
    assert survey(shared_server, game) == live


@both_widths
def test_another_program_reads_our_dump(game, live, ours):
    threads = live[1]
    if WINDOWS:
        from minidump.minidumpfile import MinidumpFile

        dump = MinidumpFile.parse(str(ours))
        reader = dump.get_reader()
        assert sorted(thread.ThreadId for thread in dump.threads.threads) == threads
        assert sorted(
            f"{Path(row.name).name.lower()}{row.baseaddress} {row.size}" for row in dump.modules.modules
        ) == sorted(live[0])
        processor, stack_pointer = {64: ("AMD64", "Rsp"), 32: ("INTEL", "Esp")}[game.bits]
        assert (reader.read(game.health, 2), dump.sysinfo.ProcessorArchitecture.name) == (b"\xdb\x02", processor)
        tops = [getattr(thread.ContextObject, stack_pointer) for thread in dump.threads.threads]
        assert any(0 < game.idle_stack - top < 0x4000 for top in tops)
        dump.file_handle.close()
        return
    commands = ("thread apply all bt", f"print *(int *){game.health}", f"x/x {game.block + 2 * PAGE}")
    arguments = [word for command in commands for word in ("-ex", command)]
    done = subprocess.run(["gdb", "-nx", "-batch", *arguments, game.path, ours], capture_output=True, text=True)
    assert sorted(set(map(int, re.findall(r"Thread \d+ .*LWP (\d+)", done.stdout)))) == threads
    functions = re.findall(r"^#\d+ +(?:0x\w+ in )?(\w+) \(", done.stdout, re.MULTILINE)
    assert {"idle", "main"} <= set(functions) and "= 731" in done.stdout, done
    assert "Cannot access memory" in done.stderr
    with ours.open("rb") as file:
        loads = [segment.header for segment in ELFFile(file).iter_segments("PT_LOAD")]
    # elfutils needs this order even of the segments that store nothing, or it loses modules.
    assert any(not load.p_filesz for load in loads)
    assert all(one.p_offset + one.p_filesz == after.p_offset for one, after in pairwise(loads))


def test_a_dump_can_only_be_read_and_is_not_its_pid(shared_server, game, ours, tmp_path):
    server, function = shared_server, f"'{ENGINE.name}!fight'"
    server.ok("attach", dump=str(ours))
    assert "dump" in server.fails("READ_ONLY", "write", address=game.health, value=1, type_name="int32")["detail"]
    for call in (
        "callFunction(F)",
        "traceFunction(F)",
        "watchMemory(F, 1)",
        "freezeValue(F, 'u8', 1)",
        "patchBytes(F, '90')",
    ):
        server.lua_failure("READ_ONLY", call.replace("(F", f"({function}"))
    server.lua_failure("READ_ONLY", f"saveDump([[{tmp_path / 'again'}]])")
    reply = server.ok("lua", script=f"return getEnvironment(), getProcessInfo({game.pid}).command_line")
    assert (reply["results"]["return"], list(tmp_path.iterdir())) == ([[], None], [])


def test_saving_never_replaces_and_leaves_nothing_half_done(server, child, tmp_path):
    (taken := tmp_path / "taken").write_text("mine")
    assert "exists" in server.lua_failure("STORAGE_FAILED", f"saveDump([[{taken}]])")["detail"]
    server.lua_failure("STORAGE_FAILED", f"saveDump([[{tmp_path / 'typo' / 'below'}]])")
    child.repeat(b"\1", 512 * MIB)
    server.fails("TIMEOUT", "lua", script=f"saveDump([[{tmp_path / 'late'}]])", timeout=0.1)
    assert child.map()
    server.lua("return")  # on a busy machine the timeout is answered before the save has ended
    assert ([path.name for path in tmp_path.iterdir()], taken.read_text()) == (["taken"], "mine")


def test_the_guards(game, ours, spawn, unique, tmp_path):
    allowed = spawn(unique)
    with Server(tmp_path, "--read-only", "--allow", f"{unique}*") as server:
        server.ok("attach", pid=allowed.pid)
        own = save(server, tmp_path / "own.dmp")
        assert game.name in server.fails("NOT_ALLOWED", "attach", dump=str(ours))["detail"]
        assert server.lua("return getAttachedProcess().pid") == allowed.pid
        server.ok("attach", dump=str(own))


@both_widths
def test_paths_are_narrowed_on_dumps_alone(shared_server, spawn, unique, tmp_path):
    runs = []
    for seed in (1, 2):
        child = spawn(unique)
        health = child.do("world", b=seed)
        shared_server.ok("attach", pid=child.pid)
        runs.append((save(shared_server, tmp_path / f"{seed}.dmp"), health))
        child.kill()
    first = shared_server.lua(f"openDump([[{runs[0][0]}]]) return scanPointerPaths({runs[0][1]}, {{save = 'hp'}})")
    second = shared_server.lua(
        f"openDump([[{runs[1][0]}]]) return filterPointerPaths('hp', {{address = {runs[1][1]}}})"
    )
    health = (third := spawn(unique)).do("world", b=3)
    shared_server.ok("attach", pid=third.pid)
    last = shared_server.lua(f"return filterPointerPaths({second['set']}, {{value = 731}})")
    assert last["sample"][0] == {"path": first["sample"][0]["path"], **in_heap(health)}
    assert 0 < last["count"] <= second["count"] < first["count"]


def test_a_cut_dump_opens_as_far_as_it_goes(shared_server, game, ours, tmp_path):
    whole = ours.read_bytes()
    offset = whole.index(game.peek(game.block, 2 * PAGE))
    (cut := tmp_path / "cut.dmp").write_bytes(whole[: offset + 1000])
    assert "cut short" in shared_server.ok("attach", dump=str(cut))["note"]
    assert shared_server.read(game.block + 999, "uint8") == 999 % 251 + 1
    assert (
        "dump does not have"
        in shared_server.fails("READ_ERROR", "read", address=game.block + 1000, type_name="u8")["detail"]
    )
    reply = shared_server.ok("scan", pattern="00", scope=span(game.block, 3 * MIB))
    assert (reply["matches"], reply["status"]["read_gaps_detected"]) == ([], True)
    for call in (
        f"scanValue(0, {{{lua_scope(game.block, 3 * MIB)}}})",
        f"scanPointerPaths({game.block})",
        "findInstances('*')",
    ):
        assert shared_server.lua(f"return {call}.status.complete") is False
    shared_server.lua("detach()")


@both_widths
def test_what_a_partial_dump_lacks_is_a_gap(shared_server, foreign_dump, tmp_path, bits):
    """On Windows it lacks the heap. On Linux it lacks a library's code, and that file has become another build."""
    engine, rebuilt = built_for(bits, ENGINE), built_for(bits, REBUILT)
    with Child(built_for(bits, TARGET), bits=bits) as child:
        library = copy_as(engine, tmp_path / ENGINE.name)
        function, health, stack = child.symbol(library, "fight"), child.do("world", b=1), child.do("thread_stack")
        code, frame = child.peek(function, 16), child.peek(stack, 8)
        dump = foreign_dump(child.pid, tmp_path / "partial", full=False)
    shutil.copy(rebuilt, library)
    reply = shared_server.ok("attach", dump=str(dump))
    assert reply["bits"] == bits
    assert shared_server.lua(f'return #disassemble("{C_LIBRARY}!{C_FUNCTION}", 2)') == 2
    if not WINDOWS or bits == 64:  # of a 32-bit program's thread, Wine's 64-bit dbghelp saves the wrong stack
        assert bytes.fromhex(shared_server.read(stack, "bytes[8]")) == frame
    lacking = health if WINDOWS else function
    assert "dump does not have" in shared_server.fails("READ_ERROR", "read", address=lacking, type_name="u8")["detail"]
    found = shared_server.ok("scan", pattern=code.hex(), scope={"kind": "process"}, mode="count")
    assert (found["count"], found["observation"]) == (0, "partial_traversal")
    if not WINDOWS:
        assert ENGINE.name in reply["note"]
        subprocess.run(["objcopy", "--only-keep-debug", engine, library], check=True)  # the same id, and no code
        assert ENGINE.name in shared_server.ok("attach", dump=str(dump))["note"]
        shutil.copy(engine, library)
        assert ENGINE.name not in shared_server.ok("attach", dump=str(dump))["note"]
        assert bytes.fromhex(shared_server.read(function, "bytes[16]")) == code
        shutil.copy(rebuilt, library)
        assert "has changed" in shared_server.fails("TARGET_EXITED", "read", address=function, type_name="u8")["detail"]


def test_wrong_files_are_refused_and_the_old_target_stays(server, child, ours, tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "packed").write_bytes(b"\x1f\x8b" + bytes(99))
    for path, code, cause in [
        (tmp_path / "absent", "READ_FAILED", "no such file"),
        (tmp_path, "READ_FAILED", "not a regular file"),
        (tmp_path / "empty", "INVALID_FILE", "no minidump"),
        (tmp_path / "packed", "INVALID_FILE", "compressed"),
        (child.path, "INVALID_FILE", "no minidump" if WINDOWS else "not a core"),
    ]:
        assert cause in server.fails(code, "attach", dump=str(path))["detail"]
    assert server.result("attach", dump=str(ours), pid=child.pid).is_error
    assert server.lua("return getAttachedProcess().pid") == child.pid


def test_the_run_command(game, ours, tmp_path):
    (script := tmp_path / "a.lua").write_text(f"return readInteger({game.health})")
    command = [sys.executable, "-m", "memscope_mcp", "run", "--dump", ours.name, script]
    done = subprocess.run(
        command, cwd=ours.parent, env={**os.environ, "MEMSCOPE_HOME": str(tmp_path)}, capture_output=True, input=b""
    )
    assert json.loads(done.stdout)["results"] == {"return": 731}
