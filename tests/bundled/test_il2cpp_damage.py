"""Damages what the plugin reads of a real child, and expects nothing but its own errors."""

import random
from contextlib import suppress
from functools import lru_cache

import pytest

from memscope_mcp._contrib.il2cpp.runtime import Il2Cpp
from memscope_mcp._contrib.il2cpp.sources import Instances, MethodNames
from memscope_mcp._contrib.managed.source import ManagedTypes
from memscope_mcp.errors import MemscopeError
from memscope_mcp.plugins.types import Structure
from memscope_mcp.program.view import TargetView
from tests.support.child import WINDOWS
from tests.support.il2cpp import Game
from tests.support.marks import needs_x64

pytestmark = needs_x64
ROUNDS = 4 if WINDOWS else 15


@lru_cache(10_000)
def remembered(program, read, address, size):
    """The child does not change, and Wine's reads are slow."""
    return read(TargetView(program), address, size)


class DamagedView(TargetView):
    def __init__(self, program, damage):
        super().__init__(program)
        self.damage = damage
        self.reads = set()

    def read(self, address, size):
        return self._damaged(address, remembered(self._program, TargetView.read, address, size))

    def read_some(self, address, size):
        return self._damaged(address, remembered(self._program, TargetView.read_some, address, size))

    def read_each(self, addresses, size):
        return [self.read_some(address, size) for address in addresses]

    def _damaged(self, address, data):
        self.reads.add((address, len(data)))
        data = bytearray(data)
        for place, value in self.damage.items():
            if address <= place <= address + len(data) - len(value):
                data[place - address : place - address + len(value)] = value
        return bytes(data)


def ask_everything(view, player):
    """Return the errors."""
    runtime = Il2Cpp(view)
    types, errors = ManagedTypes(runtime), []
    names, instances = MethodNames(runtime, types), Instances(runtime, types)

    def describe():
        for name in types.names():
            if "Filler" not in name:
                with suppress(MemscopeError):
                    [found.body for found in types.types_named(name) if isinstance(found, Structure)]

    for question in (
        describe,
        lambda: types.type_of_object(player),
        lambda: types.variables_named("Game.Shop.Instance"),
        lambda: names.code_at(names.address_of("Game.Player::Hurt") or 0),
        lambda: list(names.matching("*")),
        lambda: instances.first_words("Game.Entity".__eq__, derived=True),
    ):
        try:
            question()
        except MemscopeError as error:
            errors.append(error.detail)
    return errors


@pytest.fixture
def attached(session, tmp_path, request):
    with Game(*request.param) as game:
        session.attach(None, game.start(tmp_path).pid)
        with session.reading() as program:
            yield game, program


@pytest.mark.parametrize("attached", [(24, 32), (31, 64)], indirect=True, ids=str)
def test_random_damage(attached):
    game, program = attached
    clean, chance = DamagedView(program, {}), random.Random(1)
    assert ask_everything(clean, game.player) == []
    reads = [read for read in sorted(clean.reads) if read[1] >= 4]
    metadata = game.play("metadata")
    for _ in range(ROUNDS):
        damage = {}
        for address, size in chance.choices(reads, k=chance.choice((2, 20))):
            place = address + chance.randrange(min(size, 3000) // 4) * 4
            numbers = (0, 1, 19, 20, 0x7FFFFFFF, 0xFFFFFFFF, chance.randrange(1000), chance.getrandbits(32))
            choices = [
                game.pointer(place),
                game.pointer(metadata),
                *(number.to_bytes(4, "little") for number in numbers),
            ]
            damage[place] = chance.choice(choices)
        assert all(ask_everything(DamagedView(program, damage), game.player))
    assert "is unknown" in ask_everything(DamagedView(program, {metadata: b"none"}), game.player)[0]


@pytest.mark.parametrize("attached", [(31, 64)], indirect=True, ids=str)
def test_a_class_that_is_its_own_outer_class_or_base(attached):
    game, program = attached
    metadata, player = game.play("metadata"), 20
    definition = metadata + int.from_bytes(game.peek(metadata + 0xA0, 4), "little") + 88 * player
    for offset, cause in ((12, "nested in itself"), (16, "in a circle")):
        view = DamagedView(program, {definition + offset: player.to_bytes(4, "little")})
        assert any(cause in error for error in ask_everything(view, game.player))
