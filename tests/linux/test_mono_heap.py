"""Instances, reads, writes, freezes and watches beside Mono's real collectors. The program knows what is right."""

import os
import time
from pathlib import Path

import pytest

from tests.support.freezing import wait_until
from tests.support.marks import needs_x64
from tests.support.mono import RUNTIMES, Managed

pytestmark = needs_x64

LEADER = "mono!Farm.Sheep.Leader"
HEALTH = f"{LEADER}->health"
SMALL_NURSERY = {**os.environ, "MONO_GC_PARAMS": "nursery-size=256k,evacuation-threshold=100"}
CENSUS = """local found, sum = findInstances("Farm.Sheep", {derived = true}), 0
    local id
    for _, field in ipairs(getType("mono!Farm.Sheep").fields) do id = field.name == "id" and field.offset or id end
    for offset = 0, found.count - 1, 500 do
        for _, row in ipairs(scanResults(found, {offset = offset, limit = 500})) do
            sum = sum + readInteger(row.address + id)
        end
    end
    return {found.count, sum}"""


@pytest.fixture
def server(mono):
    return mono


@pytest.fixture
def farm(request, server):
    with Managed("Herd", getattr(request, "param", "mono-sgen"), SMALL_NURSERY) as farm:
        reply = server.ok("attach", pid=farm.pid)
        assert (reply["runtime"], reply.get("note")) == ("mono", None)
        yield farm


both_collectors = pytest.mark.parametrize("farm", RUNTIMES, indirect=True)


def number(farm, *command):
    return int(farm.ask(*command))


def census(farm):
    return [number(farm, "count"), number(farm, "sum")]


def test_attach_names_the_plugin_that_is_not_active(shared_server):
    with Managed("Herd") as farm:
        assert "memscope-mcp install-plugin mono" in shared_server.ok("attach", pid=farm.pid)["note"]
        assert "install-plugin mono" in shared_server.ok("lua", script=f"attach({farm.pid})")["note"]


@both_collectors
def test_instances_are_those_that_the_program_knows_to_live(server, farm, tmp_path):
    # Young ones; their stale copies; dead ones in blocks that are not swept; and blocks that are freed or compacted.
    for steps in ("breed 100", "cull 2,collect 0", "breed 600,collect 1,cull 6,collect 1", "cull 600,collect 1"):
        for step in steps.split(","):
            farm.ask(step)
        wait_until(lambda: server.lua(CENSUS) == census(farm))  # a sweep may still be under way
    farm.ask("breed 50")
    lambs = server.lua("return {findInstances('mono!Lamb').count, findInstances('Farm.L*b').count}")
    assert lambs[0] == lambs[1] >= 10
    assert "Farm.Sheep" in server.lua_failure("NOT_FOUND", "findInstances('mono!Farm.Shep')")["detail"]
    assert "not loaded yet" in server.lua_failure("UNKNOWN_TYPE", "findInstances('mono!System.Tuple`7')")["detail"]
    before = census(farm)  # counting allocates, so a collection may free a sheep that a stale pointer had kept
    server.ok("attach", dump=server.lua(f"return saveDump('{tmp_path}/core').path"))
    assert server.lua(CENSUS) in (before, census(farm))


def test_large_objects_that_have_died_are_left_out(server, farm):
    for step in ("barns 2000", "barns 200000", "burn", "collect 1"):
        farm.ask(step)
    assert server.lua("return findInstances('Farm.Bale[]').count") == 6


@both_collectors
def test_an_object_is_told_from_any_of_its_bytes(server, farm):
    farm.ask("leader")
    start, found, name, rows = server.lua(
        f"local at = getAddress('[{LEADER}]') return at, getObjectAt('{HEALTH}'), getClassName(at), dissect(at, 56)"
    )
    assert (found["address"], found["class"], found["bases"], name) == (
        start,
        "Farm.Sheep",
        ["System.Object"],
        "Farm.Sheep",
    )
    fields = {row["field"]: row for row in rows if "field" in row}
    assert (fields["Farm.Sheep.health"]["value"], fields["Farm.Sheep.name"]["note"]) == (100, "-> System.String")


@both_collectors
def test_references_are_not_written(server, farm):
    farm.ask("leader")
    other = f"getAddress('[{LEADER}]')"
    for call in (
        f"writeValue('{LEADER}->friend', {other})",
        f"writeValue('{LEADER}->friend', 'ptr', {other})",
        f"writeValue('{LEADER}->name', 'uint64', 0)",
        f"writeValue('{LEADER}', {other})",
        f"freezeValue('{LEADER}')",
        f"freezeValue('{LEADER}->name', 'ptr')",
    ):
        assert "collector must see" in server.lua_failure("WRITE_ERROR", call)["detail"]
    assert "past the end" in server.lua_failure("WRITE_ERROR", f"writeValue('{LEADER}->wool[1]', 'int64', 1)")["detail"]
    assert server.lua(f"writeValue('{HEALTH}', 5) return readValue('{LEADER}->friend')") == 0
    assert number(farm, "health") == 5


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_references_and_headers_are_known_by_their_plain_addresses(server, runtime):
    local = "mono!Game.Player.Local"
    with Managed(runtime=runtime) as game:
        server.ok("attach", pid=game.pid)
        references = (local, "mono!{Game.Single<Game.Item>.Instance}", f"{local}->friend->friend")
        within = (f"{local}->slots[1].label", f"{local}->boxes[4]", f"{local}->pair.value")
        headers = (f"[{local}]", f"[{local}]+8", f"[{local}->scores]+0x18", f"[{local}->name]+0x10")
        for place in references + within + headers:
            for function in ("writeValue", "freezeValue"):
                call = f"{function}(getAddress('{place}'), 'int32', 5)"
                assert "collector must see" in server.lua_failure("WRITE_ERROR", call)["detail"], call
        for place in ("mono!Game.Player.Spawn.y", f"{local}->slots[1].count", f"{local}->scores[0]", f"{local}->id"):
            assert (
                server.lua(f"writeValue(getAddress('{place}'), 'int16', 5) return readValue('{place}', 'int16')") == 5
            )


def test_an_undo_leaves_alone_what_has_taken_an_objects_place(server, farm):
    farm.ask("leader")
    farm.ask("collect 0")
    assert server.lua(f"writeValue('{HEALTH}', 5) return undoChanges().restored") == 1
    assert number(farm, "health") == 100
    farm.ask("leader")
    server.lua(f"writeValue('{HEALTH}', 0)")
    farm.ask("collect 0")
    farm.ask("blanks 1000")  # whose bytes are those that were written
    (conflict,) = server.lua("return undoChanges()")["conflicts"]
    assert "moved or freed" in conflict["reason"]
    assert number(farm, "damaged") == 0


def test_an_address_that_its_object_has_left_is_not_written(server, farm):
    farm.ask("leader")
    address = server.lua(f"local at = getAddress('{HEALTH}') freezeValue(at, 'int32', 999) return at")
    watch = server.lua(f"return watchMemory({address})")
    farm.ask("collect 0")
    wait_until(lambda: "static field" in server.lua("return listFreezes()[1]").get("stopped", ""))
    wait_until(lambda: "static field" in server.lua(f"return readEvents({watch})").get("stopped", ""))
    assert (
        "moved or freed"
        in server.fails("INVALID_ADDRESS", "write", address=address, type_name="int32", value=1)["detail"]
    )


@both_collectors
def test_a_static_path_holds_through_collections(server, farm):
    farm.ask("leader")
    farm.ask("breed 200")
    server.lua(f"freezeValue('{HEALTH}', 999)")
    farm.ask("churn 5")
    script = f"""for _ = 1, 3 do
            local sheep = readValue('*{LEADER}')
            assert(sheep.id == 7 and sheep.name == 'sheep 7' and sheep.wool[2] == 8, 'torn')
            assert(readInteger('{LEADER}->twice') == 14 and writeValue('{LEADER}->id', 7))
        end"""
    while number(farm, "restored") < 5 or number(farm, "collections") < 50:
        assert "note" not in server.ok("lua", script=script)
        # Until the server has seen that collections come quickly, a freeze writes without stopping the threads.
        farm.ask("hurting", int(number(farm, "collections") > 20))
    farm.ask("churn 0")
    wait_until(lambda: number(farm, "health") == 999)
    assert number(farm, "damaged") == 0
    assert "stopped" not in server.lua("return listFreezes()[1]")


def test_a_freeze_of_an_object_that_stays_does_not_stop_the_threads(server, farm):
    farm.ask("pin")
    server.lua(f"freezeValue('{HEALTH}', 999)")
    (idle,) = (task for task in Path(f"/proc/{farm.pid}/task").iterdir() if "SGen" in (task / "comm").read_text())

    def wakings():
        return (idle / "status").read_text().partition("voluntary_ctxt_switches")[2]

    def is_left_alone():
        before = wakings()
        for _ in range(4):
            time.sleep(0.1)  # the pace of a game's collections, or a slower one
            farm.ask("collect 0")
            farm.ask("hurt")
            wait_until(lambda: number(farm, "health") == 999)
        return wakings() == before

    wait_until(is_left_alone)
    farm.ask("collect 0")
    assert server.lua("return undoChanges()") == {"restored": 1, "conflicts": [], "dropped": 0}
    assert number(farm, "health") == 100


def test_a_watch_goes_with_its_object(server, farm):
    farm.ask("leader")
    watch = server.lua(f"return watchMemory('{HEALTH}')")
    farm.ask("collect 0")
    farm.ask("breed 3000")  # which takes the old place
    wait_until(lambda: server.lua(f"local events = readEvents({watch}) assert(#events.rows == 0) return events.moves"))
    farm.ask("hurt")
    (row,) = server.lua(f"return readEvents({watch})")["rows"]
    assert (row["count"], row["value"], row["field"]) == (1, 99, "Farm.Sheep.health")
    farm.ask("collect 0")  # so that none is due
    moves = server.lua(f"return readEvents({watch}).moves")
    farm.ask("leader")
    wait_until(lambda: server.lua(f"return readEvents({watch}).moves") > moves)
    farm.ask("hurt")
    assert [row["value"] for row in server.lua(f"return readEvents({watch})")["rows"]] == [99]


@pytest.mark.parametrize("farm", ["mono-boehm"], indirect=True)
def test_a_watch_follows_its_path_where_objects_do_not_move(server, farm):
    farm.ask("leader")
    watch = server.lua(f"return watchMemory('{HEALTH}')")
    farm.ask("leader")
    wait_until(lambda: server.lua(f"return readEvents({watch}).moves"))
    farm.ask("hurt")
    assert [row["value"] for row in server.lua(f"return readEvents({watch})")["rows"]] == [99]
