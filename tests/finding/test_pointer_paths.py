import json
import random
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from memscope_mcp.cancel import Token
from memscope_mcp.errors import MemscopeError
from memscope_mcp.heaps.finder import BlockFinder
from memscope_mcp.scanning.engine import Workers
from memscope_mcp.scanning.pointers import saved
from memscope_mcp.scanning.pointers.paths import Reach
from memscope_mcp.scanning.pointers.scan import PathQuery, scan_paths
from memscope_mcp.scanning.reader import BufferPool
from tests.support.child import HEALTH, LIBRARY, LIBRARY_SUFFIX, MIB, TARGET, WINDOWS, Child, copy_as
from tests.support.client import in_heap
from tests.support.marks import both_widths, only_32_bits
from tests.support.tokens import Expiring

VERSION_1 = Path(__file__).parents[1] / "samples" / "health.paths.json"
VERSION_2 = VERSION_1.with_name("health-32.paths.json")


def true_path(server, child):
    root = server.lua(f"return formatAddress({child.own_symbol('the_world')})")
    return f"[[[{root}]+0x150]+0x18]+{HEALTH[child.bits]}"


@both_widths
@pytest.mark.parametrize("seed", range(1, 6))
def test_the_true_path_ranks_above_those_that_only_happen_to_fit(server, child, seed):
    health = child.do("world", b=seed)
    found = server.lua(f"return scanPointerPaths({health})")
    assert found["count"] > 20
    assert found["sample"][0] == {"path": true_path(server, child), **in_heap(health)}


@only_32_bits
def test_plain_numbers_that_look_like_pointers_rank_below_it(server, child):
    """Each of these globals would give a shorter path, with a smaller offset."""
    health = child.do("world", b=1)
    child.poke(child.own_symbol("zeroed_globals"), b"".join(child.pointer(health - gap) for gap in (1, 2, 3, 4, 6, 13)))
    assert first_paths(server, health)[0] == true_path(server, child)


@both_widths
def test_a_negative_offset_leads_from_a_link_to_its_owner(server, child):
    """The link is in the player's name, and the goal before it. A neighbour's pointer has a shorter way there."""
    player = child.do("world", b=1) - int(HEALTH[child.bits], 16)
    team_field = child.peek_pointer(child.peek_pointer(child.own_symbol("the_world")) + 0x150) + 0x18
    child.poke(team_field, child.pointer(player + 16))
    link = true_path(server, child).removesuffix(f"+{HEALTH[child.bits]}")
    rows = server.lua(f"return scanResults(scanPointerPaths({player}), {{limit = 10000}})")
    assert not any("-0x" in row["path"] for row in rows)
    found = server.lua(f"return scanPointerPaths({player}, {{min_offset = -0x40, save = 'back'}})")
    assert found["sample"][0] == {"path": f"{link}-0x10", **in_heap(player)}
    assert server.ok("read", address=f"{link}-0x10", type_name="uint8")["address"] == f"0x{player:X}"
    child.poke(team_field, child.pointer(player + 0x110))
    assert (
        server.lua(f"return filterPointerPaths('back', {{address = {player + 0x100}}}).sample[1].path")
        == f"{link}-0x10"
    )
    child.poke(team_field, child.pointer(8))
    assert server.lua(f"return scanResults({found['set']}, {{limit = 1}})") == [{"path": f"{link}-0x10"}]


@only_32_bits
def test_paths_of_another_width_are_refused(server, child):
    found = server.lua(f"return scanPointerPaths({child.do('world', b=1)}, {{max_depth = 3, save = 'narrow'}})")
    assert json.loads(Path(found["saved"]).read_text())["pointer_size"] == 4
    copy_as(VERSION_1, Path(found["saved"]).with_name("wide.paths.json"))
    assert "in a 64-bit program" in server.lua_failure("INVALID_ARGUMENT", "filterPointerPaths('wide')")["detail"]
    with Child(TARGET) as wide:
        server.ok("attach", pid=wide.pid)
        for call in ("filterPointerPaths('narrow')", f"scanResults({found['set']})"):
            assert "in a 32-bit program" in server.lua_failure("INVALID_ARGUMENT", call)["detail"]


@both_widths
def test_a_path_survives_a_restart(shared_server, spawn, unique):
    server, first = shared_server, spawn(unique)
    health = first.do("world", b=1)
    first.own_symbol("the_world")  # which overwrites that answer on its stack, where paths would find it in every run
    folder = Path(server.ok("attach", process_name=first.name)["scripts_dir"])
    found = server.lua(f"return scanPointerPaths({health}, {{save = 'Santé 1'}})")
    assert Path(found["saved"]) == folder / "Santé 1.paths.json"
    assert WINDOWS or Path(found["saved"]).stat().st_mode & 0o777 == 0o600
    rows = server.lua(f"return scanResults({found['set']}, {{limit = 10000}})")
    assert {row["address"] for row in rows} == {health}
    assert {server.read(row["path"], "int32") for row in rows[:: len(rows) // 20]} == {731}
    first.kill()
    for seed in (2, 3):
        again = spawn(unique)
        health = again.do("world", b=seed)
        server.ok("attach", process_name=unique)
        by_value = server.lua("return filterPointerPaths('santé 1', {value = 731, type = 'int32', save = 'Santé 1'})")
        by_address = server.lua(f"return filterPointerPaths({found['set']}, {{address = '{health:#x}'}})")
        assert by_value["sample"][0] == by_address["sample"][0] == {"path": true_path(server, again), **in_heap(health)}
        assert by_value["count"] <= by_address["count"] < found["count"] / 2
        kept = Path(found["saved"]).read_bytes()
        reply = server.ok("lua", script="return filterPointerPaths('Santé 1', {value = 5, save = 'Santé 1'}).count")
        assert (reply["results"]["return"], Path(found["saved"]).read_bytes()) == (0, kept)
        again.kill()
    assert {path.name for path in folder.iterdir()} == {f"Santé 1{part}.paths.json" for part in ("", ".1", ".2")}
    assert len(saved.load([folder], "Santé 1.1").paths) == found["count"]


def test_paths_saved_under_a_part_of_the_name_are_found_by_any_other(shared_server, spawn, unique):
    server, child = shared_server, spawn(unique)
    health = child.do("world", b=1)
    save = f"return scanPointerPaths({health}, {{max_results = 5, save = 'health'}}).saved"
    part = Path(server.ok("attach", process_name=unique[1:])["scripts_dir"])
    file = Path(server.lua(save))
    for way in ({"pid": child.pid}, {"process_name": unique[2:]}):
        assert server.ok("attach", **way)["project"]["saved_paths"] == ["health"]
        assert server.lua("return filterPointerPaths('health', {value = 731}).count") == 5
    # A file under that part is read first, so it is also the one to replace.
    part.mkdir()
    file.rename(part / file.name)
    server.ok("attach", process_name=unique[1:])
    assert Path(server.lua(save)).parent == part
    labelled = Path(server.ok("attach", pid=child.pid, process_name=f"other {unique}")["scripts_dir"])
    assert Path(server.lua(save)).parent == labelled


@both_widths
def test_paths_through_a_stack_come_last(server, child):
    goal, roots = child.map(), child.own_symbol("zeroed_globals")
    holder = child.place(bytes(0x800) + child.pointer(goal))
    child.poke(slot := child.do("thread_stack") - 0x600, child.pointer(goal))  # below all that the thread uses
    child.poke(roots, child.pointer(slot) + child.pointer(holder))
    script = f"return scanResults(scanPointerPaths({goal}, {{max_depth = 2, max_offset = 0x800}}), {{limit = 9999}})"
    paths = [row["path"] for row in server.lua(script)]
    by_stack, by_heap = (server.lua(f"return formatAddress({roots + offset})") for offset in (0, child.pointer_size))
    assert paths.index(f"[[{by_heap}]+0x800]+0x0") < paths.index(f"[[{by_stack}]+0x0]+0x0")


def short_string(child, place, text):
    return child.pointer(place + 2 * child.pointer_size) + child.pointer(len(text)) + text.ljust(16, b"\0")


def first_paths(server, goal):
    return [row["path"] for row in server.lua(f"return scanPointerPaths({goal}).sample")]


@both_widths
def test_short_strings_are_part_of_their_object(server, child):
    """As in a company of OpenTTD's. An object with other neighbours than strings must not win either."""
    company, roots = child.map() + 0x100, child.own_symbol("zeroed_globals")
    for place, text in ((company + 8, b""), (company + 40, b"A. Turing")):
        child.poke(place, short_string(child, place, text))
    child.poke(roots, child.pointer(company) + child.pointer(company - 0x40))
    root = server.lua(f"return formatAddress({roots})")
    paths = first_paths(server, company + 0x60)
    assert paths[0] == f"[{root}]+0x60"
    far, near, between = (f"0x{offset - 2 * child.pointer_size:X}" for offset in (0x58, 0x38, 0x20))
    detours = {f"[[{root}]+0x8]+{far}", f"[[{root}]+0x28]+{near}", f"[[[{root}]+0x8]+{between}]+{near}"}
    assert set(paths[1:4]) == detours


@both_widths
def test_a_pointer_within_a_block_is_a_detour_and_one_to_the_next_block_is_none(server, child):
    health = child.do("world", b=1)
    world = server.lua(f"return readPointer({child.own_symbol('the_world')})")
    root = server.lua(f"return formatAddress({child.own_symbol('the_world')})")
    child.poke(world + 0x10, child.pointer(world + 0x140))
    direct = true_path(server, child)
    assert first_paths(server, health)[:2] == [direct, f"[[[[{root}]+0x10]+0x10]+0x18]+{HEALTH[child.bits]}"]


def test_the_time_runs_out_while_memory_is_read(session, child):
    health = child.do("world", b=1)
    child.repeat(b"\x01", 16 * MIB)
    with session.attach(None, child.pid) as lease, ThreadPoolExecutor(1) as pool:
        query = PathQuery(health, 5, Reach(0, 0x1000), 100, list(lease.program.modules.ordered_by_base))
        workers, blocks = Workers(pool, 0, BufferPool(MIB // 16)), BlockFinder(lease.program)
        whole = scan_paths(lease.program, query, workers, Token(), blocks)
        cut = scan_paths(lease.program, query, workers, Expiring(looks=100), blocks)
        assert (cut.status.termination, cut.paths[0]) == ("timeout", whole.paths[0])
        # It ends by itself before its caller's time does.
        hurried = scan_paths(lease.program, query._replace(seconds_to_answer=0), workers, Token(), blocks)
        assert hurried.status.termination == "timeout"


def test_an_address_in_a_module_is_its_own_path(server, child):
    (row,) = server.lua(f"return scanPointerPaths('{child.name}!data_marker').sample")
    assert (row["path"].startswith(f"{child.name}+0x"), row["address"]) == (True, child.do("own_marker"))


def test_a_module_with_an_awkward_name(server, child, tmp_path):
    library = copy_as(LIBRARY, tmp_path / f"2nd [lib] é{LIBRARY_SUFFIX}")
    child.poke(child.symbol(library, "library_pointer"), child.pointer(goal := child.map()))
    assert library.name in server.lua(f"return scanPointerPaths({goal}, {{max_depth = 1}}).sample[1].path")
    (row,) = server.lua(
        f"return scanPointerPaths({goal + 4}, {{max_depth = 1, modules = {{'{library.name}'}}}}).sample"
    )
    assert server.ok("read", address=row["path"], type_name="int32")["address"] == f"0x{goal + 4:X}"


def test_a_hub_cannot_blow_the_search_up(server, child):
    hub = child.map(8 * MIB)
    child.poke(hub, struct.pack("<Q", hub))
    child.do("repeat", hub, 8 * MIB, "8")
    child.poke(child.own_symbol("current_player"), struct.pack("<Q", hub))
    reply = server.ok("lua", script=f"return scanPointerPaths({hub + 4}, {{max_depth = 8}})")
    found = reply["results"]["return"]
    assert (found["sample"][0]["path"].endswith("]+0x4"), found["status"]["termination"]) == (True, "search_limit")
    assert "not complete" in reply["note"]
    script = f"return scanPointerPaths({hub + 4}, {{max_depth = 12, timeout_ms = 20}}).status.termination"
    assert server.lua(script) == "timeout"


def test_bad_input(server, child):
    health = child.do("world", b=1)
    found = server.lua(f"return scanPointerPaths({health}, {{max_depth = 3, save = 'whole'}})")
    file = Path(found["saved"])
    file.with_name("cut.paths.json").write_bytes(file.read_bytes()[:-20])
    file.with_name("newer.paths.json").write_text(json.dumps({**json.loads(file.read_text()), "version": 3}))
    file.with_name("folder.paths.json").mkdir(exist_ok=True)
    for call, code, cause in [
        ("filterPointerPaths('cut')", "INVALID_FILE", "damaged"),
        ("filterPointerPaths('newer')", "UNSUPPORTED_FORMAT", "version 3"),
        ("filterPointerPaths('hwole')", "SET_NOT_FOUND", "'whole'"),
        ("filterPointerPaths('../whole')", "INVALID_ARGUMENT", "refused"),
        ("filterPointerPaths('whole', {value = 1.5})", "VALUE_OUT_OF_RANGE", "fraction"),
        ("filterPointerPaths('whole', {value = 1, address = 1})", "INVALID_ARGUMENT", "address"),
        ("filterPointerPaths('whole', {save = 'folder'})", "STORAGE_FAILED", "folder.paths.json"),
        (f"refineScan({found['set']}, 'changed')", "INVALID_ARGUMENT", "paths"),
        (f"scanPointerPaths({health}, {{save = 'NUL'}})", "INVALID_ARGUMENT", "device"),
        (f"scanPointerPaths({health}, {{max_depth = 99}})", "INVALID_ARGUMENT", "1 to 12"),
        (f"scanPointerPaths({health}, {{min_offset = 8}})", "INVALID_ARGUMENT", "to 0"),
        ("scanPointerPaths(16)", "INVALID_ADDRESS", "nothing is mapped"),
    ]:
        assert cause in server.lua_failure(code, call)["detail"], call
    assert not list(file.parent.glob("*.tmp"))
    assert server.lua("return filterPointerPaths('whole').count") == found["count"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_version_1(encoding):
    paths = saved.parse(VERSION_1.read_text().replace("\n", "\r\n").encode(encoding))
    assert list(map(str, paths.paths)) == ["[[[game.exe+0x16058]+0x150]+0x18]+0x1C", '"Thé Engine.dll"+0x10']
    assert (paths.status.termination, paths.module_sizes["game.exe"], paths.pointer_size) == ("max_results", 110592, 8)


def test_a_file_of_version_2():
    paths = saved.parse(VERSION_2.read_bytes())
    assert list(map(str, paths.paths)) == ["[[[game.exe+0x16058]+0x150]+0x18]+0x18", "[[game.exe+0x1605C]+0x4]-0x10"]
    assert paths.pointer_size == 4
    with pytest.raises(MemscopeError, match="pointer_size"):
        saved.parse(VERSION_2.read_bytes().replace(b'"pointer_size": 4,', b""))


@pytest.mark.parametrize("sample", [VERSION_1, VERSION_2], ids=["1", "2"])
def test_a_mutated_file_opens_or_is_refused(sample):
    rng, whole, codes = random.Random(1), sample.read_bytes(), set()
    for _ in range(3000):
        at = rng.randrange(len(whole))
        data = (
            whole[:at]
            + rng.choice([b"", b"-", b".5", b"[", b"null,", b'"', b"\xff", b"9" * 30])
            + whole[at + rng.randrange(4) :]
        )
        try:
            list(map(str, saved.parse(data).paths))
        except MemscopeError as error:
            codes.add(error.error)
    assert codes == {"INVALID_FILE", "UNSUPPORTED_FORMAT"}
