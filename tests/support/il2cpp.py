"""Drives tests/programs/il2cpp, the stand-in for a Unity game's library."""

from tests.support.child import LIBRARY_SUFFIX, PROGRAMS, TARGET, Child, built_for

VERSIONS = (24, 27, 29, 31)
LIBRARY_NAME = f"GameAssembly{LIBRARY_SUFFIX}"
LOCAL = "il2cpp!Game.Player.Local"
PLAYER = {
    "id": 1 << 40,
    "alive": True,
    "team": "Blue",
    "health": 731,
    "name": "Zoë",
    "mood": "Angry",
    "position": {"x": 1, "y": 2, "z": 3},
    "stats": {"level": 4, "speed": 0.25},
    "scores": [10, 20, 30],
    "grid": [[1, 2, 3], [4, 5, 6]],
    "levels": [5, -6, 7],
    "path": [{"x": 1, "y": 2, "z": 3}, {"x": 4, "y": 5, "z": 6}],
    "cooldowns": [{"key": 7, "value": 1.5}, {"key": 9, "value": 2.5}],
    "unmade": 0,
    "Gold": 55,
}


class Game(Child):
    """It has loaded the library, whose runtime waits for `start`."""

    def __init__(self, version, bits):
        super().__init__(built_for(bits, TARGET), bits=bits)
        self.library = built_for(bits, PROGRAMS / f"il2cpp_{version}").joinpath(LIBRARY_NAME)
        self.do("load", text=str(self.library))

    def start(self, folder):
        self.metadata_file = folder / "global-metadata.dat"
        self.player = self.play("start", self.place(bytes(self.metadata_file) + b"\0"))
        return self

    def play(self, command, number=0):
        return self.do("run", self.symbol(self.library, f"game_{command}"), number)

    def truth(self):
        """The offsets of fields by class, and the addresses of some methods as the class `code`."""
        classes = {}
        for line in self.peek(self.play("truth"), 8192).partition(b"\0")[0].decode().splitlines():
            owner, name, number = line.split()
            classes.setdefault(owner, {})[name] = int(number)
        return classes


def names_of_instances(server, name, options="{}"):
    rows = server.lua(f"return scanResults(findInstances('{name}', {options}).set)")
    return sorted(server.lua(f"return readValue({row['address']}).name") for row in rows)


def check_objects(server, game):
    player = server.lua(f"return readValue({game.player}, nil, {{depth = 1}})")
    assert {name: player[name] for name in PLAYER} == PLAYER
    assert (player["target"]["name"], player["target"]["rage"]) == ("Dragon", 0.5)
    assert player["items"] == [{"name": "Sword"}, {"name": "Key"}]
    assert player["worn"] == [{"key": "hand", "value": {"name": "Sword"}}]
    paths = (
        f"{LOCAL}->health",
        f"{LOCAL}->items[1]->name",
        "il2cpp!Game.Player.Count",
        "il2cpp!Game.Shop.Instance->coins",
    )
    assert [server.lua(f"return readValue('{path}')") for path in paths] == [731, "Key", 3, 12]
    assert server.lua(f"return getClassName('[{LOCAL}->target]')") == "Game.Boss"
    assert names_of_instances(server, "Player") == ["Bob", "Zoë"]
    assert names_of_instances(server, "il2cpp!Game.Entity", "{derived = true}") == ["Bob", "Dragon", "Zoë"]


def check_methods(server, code):
    names = ("Game.Player::Hurt", "Game.Boss::Hurt", "{Game.Player::Heal(float)}", "Game.Item::CanDrop")
    addresses = [server.lua(f"return getAddress('il2cpp!{name}')") for name in names]
    assert addresses == [code["Hurt"], code["Hurt"], code["Heal"], code["folded"]]
    assert [server.lua(f"return symbolAt({code[name] + 1})") for name in ("Hurt", "Heal", "Add")] == [
        "il2cpp!Game.Player::Hurt+0x1",
        "il2cpp!{Game.Player::Heal(float)}+0x1",
        "il2cpp!{System.Collections.Generic.List<int>::Add}+0x1",
    ]
    shared = server.lua(f"return symbolAt({code['folded']})")
    assert shared == "il2cpp!{Game.Player::IsHuman or 2 other methods}"
    assert server.lua(f"return listIL2CppMethodsAt('{shared}')") == [
        "Game.Player::IsHuman",
        "Game.Item::CanDrop",
        "System.Collections.Generic.List<int>::IsMutable",
    ]
