"""The mono plugin's classes, fields and values, on Debian's Mono."""

import pytest

from tests.support.marks import needs_x64
from tests.support.mono import MANAGED, RUNTIMES, Managed, compare_with_reflection, server_with_mono

pytestmark = needs_x64
LOCAL = "mono!Game.Player.Local"
ITEM, SWORD = {"weight": 3}, {"weight": 3, "damage": 12}
VALUES = {
    "id": 7,
    "Game.Entity::level": 1,
    "level": 9,
    "health": 731,
    "name": "Zoë",
    "alive": True,
    "team": "Blue",
    "position": {"x": 1.5, "y": -2},
    "scores": [10, 20, 30],
    "grid": [[1, 2, 3], [4, 5, 6]],
    "slots": [{"count": 2, "label": "potion"}, {"count": 1, "label": 0}],
    "path": [{"x": 1, "y": 0}, {"x": 0, "y": 2}],
    "ammo": [{"key": "bolt", "value": 4}, {"key": "arrow", "value": 9}],
    "marks": [{"key": 3, "value": {"x": 8, "y": 9}}],
    "boxes": [5, 2.5, "Red", "text", 0],
    "pair": {"key": 1, "value": "one"},
    "Gold": 250,
    "seen": ["cave", "inn"],
    "prices": ["-1234.50", "79228162514264337593543950335", "0.0000001"],
    "debt": "2.5",
}


@pytest.fixture(scope="module")
def unchanged_game():
    with Managed() as game:
        yield game


@pytest.fixture
def reading(mono, unchanged_game):
    """The server, attached to a game that no test changes."""
    mono.ok("attach", pid=unchanged_game.pid)
    return mono


@pytest.fixture
def game(mono):
    with Managed() as game:
        mono.ok("attach", pid=game.pid)
        yield game


def value(server, address):
    return server.lua(f'return readValue("{address}")')


def refusal(server, code, address):
    return server.lua_failure(code, f'readValue("{address}")')


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_an_object_shows_what_its_fields_hold(mono, runtime):
    with Managed(runtime=runtime) as game:
        mono.ok("attach", pid=game.pid)
        assert value(mono, f"*{LOCAL}").items() >= VALUES.items()


def test_every_class_of_mscorlib_agrees_with_reflection_and_the_api(mono, game, tmp_path):
    assert compare_with_reflection(mono, game, tmp_path) > 2000


def test_classes_are_listed_and_described(reading):
    names = [row["name"] for row in reading.lua('return findTypes("mono!Game.*Player*")')]
    assert names == ["mono!Game.Player", "mono!Game.Player.Stats"]
    player = reading.lua('return getType("Game.Player")')
    fields = {row["name"]: row for row in player["fields"]}
    assert player["bases"] == [{"name": "Game.Entity", "offset": 0}]
    assert (fields["Local"]["static"], fields["Local"]["type"]) == (True, "Game.Player *")
    assert reading.read(fields["Count"]["at"], "int32") == 2
    assert (fields["MaxHealth"]["value"], fields["Title"]["value"]) == (1000, "hero")
    assert "thread-static" in fields["Turn"]["problem"]
    assert reading.lua('return getType("mono!Game.Team").values') == {"Red": 0, "Blue": 200}
    assert reading.lua('return getType("mono!Game.Player+Stats").size') == 20
    assert reading.lua('return getType("mono!System.Collections.Generic.KeyValuePair<int, string>").size') == 16


def test_addresses_lead_through_fields_and_elements(reading):
    expected = {
        f"{LOCAL}->friend->name": "Bob",
        f"{LOCAL}->held->damage": 12,
        f"{LOCAL}->position.y": -2,
        f"{LOCAL}->scores[2]": 30,
        f"{LOCAL}->grid[4]": 5,
        f"{LOCAL}->slots[0].label": "potion",
        f"{LOCAL}->bag[1]->damage": 12,
        f"{LOCAL}->path[1].y": 2,
        f"{LOCAL}->name[2]": ord("ë"),
        f"{LOCAL}->Gold": 250,
        f"{LOCAL}->{{Game.Entity::level}}": 1,
        f"{LOCAL}->Count": 2,
        f"((mono!Game.Entity*){LOCAL})->level": 1,
        "mono!Game.Player.Count": 2,
        "mono!Game.Player.Spawn.x": 4,
        "mono!Game.Player.Stats.Best": 41,
        "mono!{Game.Single<Game.Item>.Instance}->damage": 99,
    }
    assert {address: value(reading, address) for address in expected} == expected


def test_an_object_is_read_by_its_own_class(reading):
    assert reading.lua(f'return readValue(readValue("{LOCAL}->held"))') == SWORD
    assert reading.ok("read", address=f"{LOCAL}->bag", depth=1)["value"] == [ITEM, SWORD]
    assert reading.lua(f'return readValue(readPointer("{LOCAL}->name"))') == "Zoë"
    assert reading.lua(f'return readValue("*{LOCAL}->scores", "mono!int[]")') == [10, 20, 30]


@pytest.mark.parametrize(
    ("address", "code", "words"),
    [
        (f"{LOCAL}->scores[3]", "INVALID_ADDRESS", "has 3 elements"),
        (f"{LOCAL}->bag[2]", "INVALID_ADDRESS", "has 2 elements"),
        (f"{LOCAL}->friend[1]", "INVALID_ADDRESS", "has no index"),
        (f"{LOCAL}->friend->friend->health", "READ_ERROR", "null pointer"),
        (f"{LOCAL}->helth", "INVALID_ADDRESS", "'health'"),
        ("mono!Game.Player.Locl", "INVALID_ADDRESS", "'Local'"),
        ("mono!Game.Player.health", "INVALID_ADDRESS", "each of its objects"),
        ("mono!Game.Player.Hurt", "INVALID_ADDRESS", "Game.Player::Hurt"),
        ("mono!Game.Player.Turn", "INVALID_ADDRESS", "thread-static"),
        ("mono!Game.Player.MaxHealth", "INVALID_ADDRESS", "constant 1000"),
        ("mono!Player.Local", "INVALID_ADDRESS", "Game.Player"),
        ("mono!{Game.Single`1.Instance}", "UNKNOWN_TYPE", "is generic"),
    ],
)
def test_an_address_that_leads_nowhere_says_why(reading, address, code, words):
    assert words in refusal(reading, code, address)["detail"]


def test_a_class_without_its_namespace_is_offered_whole(reading):
    assert "Did you mean 'Game.Player'" in reading.lua_failure("UNKNOWN_TYPE", 'getType("mono!Player")')["detail"]


def test_a_class_says_how_far_the_runtime_has_come(mono, game):
    assert "not loaded yet" in refusal(mono, "UNKNOWN_TYPE", "mono!Game.Slow.Value")["detail"]
    assert "not loaded yet" in mono.lua_failure("UNKNOWN_TYPE", 'getType("Game.Slow")')["detail"]
    game.ask("Load", "Game.Slow")
    assert mono.lua('return findTypes("mono!Game.Slow")[1].name') == "mono!Game.Slow"
    _, error = mono.ok("lua", script='return readValue("mono!Game.Slow.Value")')["results"]["return"]
    assert "not initialised yet" in error["detail"]
    game.ask("Prepare", "Game.Slow")  # it now has static data, but its static constructor has not run
    assert "not initialised yet" in refusal(mono, "INVALID_STATE", "mono!Game.Slow.Value")["detail"]
    game.ask("Initialise", "Game.Slow")
    assert value(mono, "mono!Game.Slow.Value") == 5


def test_a_name_in_two_assemblies_or_two_domains_lists_the_choices(mono, game):
    assert value(mono, "mono!Game.Twin.Value") == 2
    domain = game.ask("EnterDomain")
    choices = refusal(mono, "INVALID_ADDRESS", "mono!Game.Twin.Value")["choices"]
    assert choices == ["mono!Game.Twin.Value@0", f"mono!Game.Twin.Value@{domain}"]
    assert [value(mono, choice) for choice in choices] == [2, 30]
    game.ask("Unload")
    assert value(mono, "mono!Game.Twin.Value") == 2
    game.ask("Run", MANAGED / "Mod-One.exe")
    choices = refusal(mono, "AMBIGUOUS_TYPE", "mono!Game.Twin.Value")["choices"]
    assert choices == ["mono!Game.Twin@Game", "mono!Game.Twin@Mod_One"]
    assert [value(mono, f"{choice}.Value") for choice in choices] == [2, 600]
    assert [row["name"] for row in mono.lua('return findTypes("mono!Game.Twin")')] == choices
    assert mono.lua_failure("AMBIGUOUS_TYPE", 'getType("Game.Twin")')["choices"] == choices


def test_the_classes_of_an_unloaded_domain_are_forgotten(mono, game):
    for _ in range(2):
        game.ask("RunInDomain", MANAGED / "Mod-One.exe")
        assert value(mono, "*mono!Mod.Instance") == {"first": 1, "second": 2}
        game.ask("Unload")
        mono.lua_failure("UNKNOWN_TYPE", 'getType("mono!Mod")')


def test_a_write_reaches_the_object_that_the_static_field_has_now(mono, game):
    before = value(mono, LOCAL)
    game.ask("Replace")
    assert value(mono, LOCAL) != before
    mono.lua(f'writeValue("{LOCAL}->health", 5)')
    assert game.ask("Health") == "5"


def test_a_read_only_server_reads_the_program_and_its_dump(unchanged_game, tmp_path):
    with server_with_mono(tmp_path / "home", "--read-only") as server:
        server.ok("attach", pid=unchanged_game.pid)
        live = value(server, f"*{LOCAL}")
        path = server.lua(f'return saveDump("{tmp_path / "game.core"}").path')
        server.ok("attach", dump=path)
        assert value(server, f"*{LOCAL}") == live
        assert live.items() >= VALUES.items()
