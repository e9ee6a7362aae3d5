"""The mono plugin on a runtime that is absent, starting, not understood or damaged."""

import random

import pytest

from tests.support.child import PROGRAMS
from tests.support.marks import needs_x64
from tests.support.mono_imitations import LIST, NEW, PLAYER, READ_PLAYER

pytestmark = needs_x64


@pytest.fixture
def imitation(mono, child):
    """The server, attached to a child that has the newer runtime."""
    child.do("load", text=str(PROGRAMS / NEW))
    mono.ok("attach", pid=child.pid)
    return mono


def write(server, field, value):
    """Change a structure of the imitation, by its own debug information."""
    server.lua(f"writeValue('\"{NEW}\"!{field}', {value})")


def held_by(field):
    return f"readValue('\"{NEW}\"!{field}')"


def test_a_program_without_mono_is_as_it_was(mono, child):
    mono.ok("attach", pid=child.pid)
    assert "Mono" not in str(mono.ok("lua", script='return findTypes("*NoSuchType*"), getType("NoSuchType")'))


def test_a_runtime_that_is_starting_says_so_until_it_has(imitation, child):
    root = imitation.lua(f"return {held_by('root')}")
    write(imitation, "root", 0)
    imitation.ok("attach", pid=child.pid)  # the write has let the plugin see the runtime at work
    assert "still starting" in imitation.lua_failure("INVALID_STATE", LIST)["detail"]
    write(imitation, "root", root)
    assert imitation.lua(f"return {READ_PLAYER}") == PLAYER


def test_a_layout_that_fails_its_check_is_refused_with_what_was_found(imitation, child):
    write(imitation, "defaults.string->name", f"readPointer('\"{NEW}\"!player->name')")
    imitation.ok("attach", pid=child.pid)
    detail = imitation.lua_failure("UNSUPPORTED_TARGET", LIST)["detail"]
    assert "System.String is named System.Player" in detail
    assert "mono_class_get_name +0x20" in detail


def test_a_class_that_is_being_loaded_is_listed_once_it_is_whole(imitation, child):
    write(imitation, "entity->element", 0)
    imitation.ok("attach", pid=child.pid)
    assert not imitation.lua('return findTypes("mono!Game.Entity")')
    write(imitation, "entity->element", held_by("entity"))
    assert imitation.lua('return findTypes("mono!Game.Entity")[1].size') == 24


@pytest.mark.parametrize(
    ("field", "value", "call", "words"),
    [
        ("player->next", held_by("player"), LIST, "circle"),
        ("player->next", 8, LIST, "damaged"),
        ("player->nested_in", held_by("player"), LIST, "contains itself"),
        ("entity->parent", held_by("player"), READ_PLAYER, "circle"),
        ("player->field_count", 1 << 30, READ_PLAYER, "claims"),
        ("player->fields[1].parent", held_by("entity"), READ_PLAYER, "another class"),
        ("player->fields[0].offset", 4096, READ_PLAYER, "outside"),
        ("player->image->classes.size", 1 << 30, LIST, "claims"),
    ],
)
def test_damaged_metadata_is_an_error(imitation, child, field, value, call, words):
    write(imitation, field, value)
    imitation.ok("attach", pid=child.pid)  # the plugin has read the classes on the way there
    assert words in imitation.lua_failure("INVALID_IMAGE", call)["detail"]


def test_random_damage_never_ends_in_an_exception(imitation, child):
    chance = random.Random(1)
    parts = ("player", "list", "player->fields", "list->type.data", "player->info", "player->image", "assemblies")
    starts = imitation.lua(f"return {{{', '.join(map(held_by, parts))}}}")
    for _ in range(8):
        place = chance.choice(starts) + 8 * chance.randrange(2 if chance.random() < 0.3 else 17)
        before = child.peek(place, 8)
        child.poke(place, chance.choice([0, 1, (1 << 64) - 1, *starts]).to_bytes(8, "little"))
        imitation.ok("attach", pid=child.pid)
        reply = str(imitation.ok("lua", script=f"return {{{LIST}}}, {{{READ_PLAYER}}}"))
        assert "EXECUTION_ERROR" not in reply, reply
        assert "INTERNAL_ERROR" not in reply, reply
        child.poke(place, before)
