"""The plugin on the stand-in for a Unity game, in each version and width."""

import re
from itertools import product

import pytest

from tests.support.child import WINDOWS
from tests.support.il2cpp import LIBRARY_NAME, LOCAL, PLAYER, VERSIONS, Game, check_methods, check_objects
from tests.support.manual import examples
from tests.support.marks import both_widths, needs_x64
from tests.support.workloads import failure

pytestmark = needs_x64
# Wine is slow, so there each version has one width.
BUILDS = list(zip(VERSIONS, (32, 64, 32, 64), strict=True) if WINDOWS else product(VERSIONS, (64, 32)))

GENERIC = "il2cpp!System.Collections.Generic"
FULL_NAMES = {
    "String": "il2cpp!System.String",
    "Vector3": "il2cpp!UnityEngine.Vector3",
    "Stats": "il2cpp!Game.Player.Stats",
    "List`1": f"{GENERIC}.List<int>",
    "Dictionary`2": f"{GENERIC}.Dictionary<int,float>",
}


@pytest.fixture
def game(bundled, bits, tmp_path, request):
    with Game(*getattr(request, "param", (31, bits))) as game:
        assert bundled.ok("attach", pid=game.start(tmp_path).pid)["runtime"] == "il2cpp"
        yield game


@pytest.mark.parametrize("game", BUILDS, indirect=True, ids=str)
def test_all_agrees_with_the_runtime(bundled, game):
    check_objects(bundled, game)
    truth = game.truth()
    check_methods(bundled, truth.pop("code"))
    for name, offsets in truth.items():
        described = bundled.lua(f"return getType('{FULL_NAMES.get(name, f'il2cpp!Game.{name}')}')")
        header = 2 * game.pointer_size if described["kind"] == "struct" else 0
        found = {field["name"]: field["offset"] + header for field in described["fields"] if "offset" in field}
        wanted = {re.sub("<(.*)>.*", r"\1", field): offset for field, offset in offsets.items()}
        assert wanted.items() <= found.items(), name
    assert bundled.lua("return getType('il2cpp!Game.Mood').values") == {
        "Sad": -3,
        "Calm": 0,
        "Angry": 300,
        "Wild": 70000,
    }
    assert len(bundled.lua("return findTypes('il2cpp!Addons.*', 1000)")) == 170


@both_widths
def test_what_has_no_answer_says_why(bundled, game):
    for path, cause in {
        "Game.Unused.Total": "not initialised",
        "Game.Lazy.Seed": "not initialised",
        "Game.Player.Scratch": "thread-static",
        "Game.Player.MaxHealth": "constant 1000",
        "Game.Player::Heal": "il2cpp!{Game.Player::Heal(int)}, il2cpp!{Game.Player::Heal(float)}",
        "Game.Player::Abstract": "has no code",
        "Game.Player::Fly": "no compiled method",
    }.items():
        assert cause in bundled.call("read", address=f"il2cpp!{path}", type_name="int32")["detail"]
    choices = bundled.lua_failure("AMBIGUOUS_TYPE", "getType('il2cpp!Util')")["choices"]
    assert choices == ["il2cpp!Util@Assembly_CSharp", "il2cpp!Util@Addons"]
    assert "not initialised" in bundled.lua_failure("UNKNOWN_TYPE", f"getType('{GENERIC}.List<double>')")["detail"]
    assert "weight" in [field["name"] for field in bundled.lua("return getType('il2cpp!Game.Unused').fields")]
    assert bundled.lua("return findInstances('Game.Unused', {derived = true}).count") == 0
    assert bundled.lua("return findInstances('il2cpp!Util@Addons', {derived = true}).count") == 0
    game.play("use_lazy", 5)
    game.play("use_unused", 6)
    assert bundled.lua("return {readValue('il2cpp!Game.Lazy.Seed'), readValue('il2cpp!Game.Unused.Total')}") == [5, 6]
    native = game.symbol(game.library, "game_hurt")
    assert bundled.lua(f"return symbolAt({native})") == f"{LIBRARY_NAME}!game_hurt"


@both_widths
def test_the_older_functions_take_the_real_sizes(bundled, game):
    def result(call, field):
        return bundled.lua("return " + call.replace("$", f"'[{LOCAL}->{field}]'"))

    assert result("readIL2CppList($)", "levels") == {"count": 3, "items": [5, -6, 7]}
    assert result("readListElement($, 1)", "levels") == -6
    assert result("readIL2CppArray($).elements", "scores") == [10, 20, 30]
    assert result("readIL2CppDict($, 'int32', 'float').entries", "cooldowns") == PLAYER["cooldowns"]
    assert result("readIL2CppDict($, 'string').entries[1].key", "worn") == "hand"
    assert "Vector3 has 12 bytes" in failure(bundled, f"readIL2CppList('[{LOCAL}->path]')")[1]


def test_the_session_of_the_manual(bundled, game):
    watch = bundled.lua(f"return watchMemory('{LOCAL}->health')")
    game.play("hurt", 1)
    (row,) = bundled.lua(f"return readEvents({watch}, 10, {{wait_ms = 20000}}).rows")
    assert row["at"].startswith("il2cpp!Game.Player::Hurt")
    bundled.lua(f"stopEvents({watch})")
    assert sorted(bundled.lua(examples("il2cpp.md")[0])) == ["Bob", "Zoë"]
    again = game.play("respawn", 5)
    bundled.lua(f"while readValue({again}).health ~= 999 do sleep(5) end")
    game.play("update")
    names = "for _, group in ipairs(backtraces().groups) do for _, frame in ipairs(group.frames) do"
    wanted = "if frame.at:find('il2cpp!Game.Player::Update+', 1, true) then return true end"
    assert bundled.lua(f"while true do {names} {wanted} end end sleep(5) end") is True


def test_a_freeze_ends_with_its_object(bundled, game):
    health = game.player + game.truth()["Player"]["health"]
    bundled.lua(f"freezeValue({health}, 'int32', 999)")
    game.play("collect", game.player)
    assert "collection" in bundled.lua(
        "while not listFreezes()[1].stopped do sleep(5) end return listFreezes()[1].stopped"
    )


def test_a_runtime_that_starts_after_the_attach(bundled, tmp_path):
    with Game(27, 64) as game:
        bundled.ok("attach", pid=game.pid)
        assert "still starting" in bundled.lua_failure("INVALID_STATE", "getType('il2cpp!Game.Player')")["detail"]
        game.start(tmp_path)
        assert bundled.lua(f"return readValue('{LOCAL}->health')") == 731


def test_an_unknown_layout_is_refused_with_what_was_found(bundled, game):
    metadata = game.play("metadata")
    with game.metadata_file.open("r+b") as file:
        file.seek(4)
        file.write(bytes([39]))
    assert game.peek(metadata + 4, 1) == bytes([39])
    detail = bundled.lua_failure("UNSUPPORTED_TARGET", "getType('il2cpp!Game.Player')")["detail"]
    assert f"il2cpp_class_get_name +0x{2 * game.pointer_size:X}" in detail
    assert "metadata of version 39" in detail
    assert (
        bundled.lua(f"return readIL2CppString({game.peek_pointer(game.player + game.truth()['Player']['name'])})")
        == "Zoë"
    )
