"""Types and variables from a PDB, for a dump that has nothing of the module but its data and the name of that file."""

import random
import struct
from collections import Counter

import pytest

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.formats.pdb.type_source import PdbTypes
from memscope_mcp.formats.pe import CodeView
from memscope_mcp.values.layout import fields_of
from memscope_mcp.values.model import Structure, underlying
from tests.support.dump_files import minidump, module
from tests.support.pdb_files import CODE, Compiland, code_view
from tests.support.pdb_types import (
    CHAR,
    DOUBLE,
    FILE_STATIC,
    INT,
    INT64,
    THREAD_LOCAL,
    UCHAR,
    UINT,
    VOID,
    Types,
    base,
    continued,
    member,
    static,
    typedef_record,
    virtual_base,
    virtual_method,
)

BASE = 0x400000
DATA = BASE + CODE
RECORD = CodeView.of(code_view())
PLAYER, TABLE, COUNT = 0x100, 0x200, 0x300  # offsets in the data
BOX = "Box<game::Item const *,Box<int,-2>,unsigned __int64,void (int, char)>"


def game(bits=64):
    types = Types(bits)
    item, team = types.forward("game::Item"), types.enum("Team", INT, red=1, none=0xFFFFFFFF)
    named = types.struct("Named", 4, member("name", types.array(types.const(CHAR), 4), 0))
    living = types.struct("Living", 4, member("health", INT, 0), newer=True)
    rest = types.fields(
        member("level", types.bits(INT, 3, 0), 28),
        member("gold", types.bits(UINT, 9, 3), 28),
        member("whole", UINT, 32),
        member("low", UCHAR, 32),
        member("items", types.array(types.array(item, 4), 8), 36),
        static("count", INT),
        static("LIMIT", INT),
    )
    own = (member("best", types.pointer(item), 16), member("team", team, 24), virtual_method("hurt"), continued(rest))
    player = types.struct("Player", 56, base(named, 0), virtual_base(living, 8, 1), *own)
    types.struct("game::Item", 2, member("kind", UCHAR, 0), member("uses", UCHAR, 1))
    callback = types.pointer(types.function(VOID, INT, 0))
    far = (member("field", types.member_pointer(INT, player, 4), 0), member("call", callback, 70000))
    types.struct("Large", 70008, *far)
    types.struct(BOX, 1)
    types.typedef("Hero", player)
    types.typedef("Player", player)
    types.variable("player", player, PLAYER)
    types.variable("Player::count", INT, COUNT)
    types.variable("game::`anonymous namespace'::hidden", INT, COUNT + 4, FILE_STATIC)
    types.variable("scores", types.array(INT, 0), COUNT + 8)
    types.variable("scores", types.array(INT, 8), COUNT + 8)
    types.variable("dropped", INT, 0, segment=0)
    types.variable("errors", INT, COUNT + 16, THREAD_LOCAL)
    types.public("?errors@@3HA", COUNT + 16)
    types.constant("Player::LIMIT", INT, 0xFFFFFFFE)
    return types


def data():
    memory = bytearray(0x1000)
    fields = (b"Ada", DATA + TABLE, DATA + PLAYER + 38, -1, 300 << 3 | 0b110, 0x1234, bytes(range(1, 9)), 75)
    struct.pack_into("<4s4xQQiII8s4xi", memory, PLAYER, *fields)
    struct.pack_into("<ii", memory, TABLE, -8, 40)
    struct.pack_into("<4i", memory, COUNT, 2, 5, 10, 20)
    return bytes(memory)


@pytest.fixture
def attach_with(attach, tmp_path):
    def attach_with(content, bits=64):
        (tmp_path / "game.pdb").write_bytes(content)
        listed = module("Q:\\theirs\\game.exe", BASE, 0x40000, code_view=code_view())
        attach(minidump([(DATA, data())], bits=bits, full=False, modules=[listed]))

    return attach_with


def failure(server, call):
    return server.ok("lua", script=f"return select(2, {call})")["results"]["return"]


@pytest.mark.parametrize("width", [64, 32])
def test_objects_and_variables(shared_server, attach_with, width):
    attach_with(game(width).pdb(), width)
    items = [{"kind": kind, "uses": kind + 1} for kind in (1, 3, 5, 7)]
    assert shared_server.lua('return readValue("game.exe!player")') == {
        "name": "Ada",
        "health": 75,
        "best": DATA + PLAYER + 38,
        "team": "none",
        "level": -2,
        "gold": 300,
        "whole": 0x1234,
        "low": 0x34,
        "items": [items[:2], items[2:]],
    }
    values = {"player.best->uses": 4, "Player::count": 2, "game::hidden": 5, "scores": [10, 20]}
    assert {name: shared_server.lua(f'return readValue("game.exe!{name}")') for name in values} == values
    assert shared_server.lua(f'return readValue({DATA + PLAYER}, "Hero").health') == 75
    statics = [row for row in shared_server.lua('return getType("Player").fields') if row.get("static")]
    assert [(row.get("address"), row.get("value")) for row in statics] == [(DATA + COUNT, None), (None, -2)]
    large = [(row["type"], row["offset"], row["size"]) for row in shared_server.lua('return getType("Large").fields')]
    assert large == [("int Player::*", 0, 4), ("void (int, ...) *", 70000, width // 8)]
    assert "thread-local" in failure(shared_server, 'readValue("game.exe!errors", "int32")')["detail"]


def test_what_the_model_is_told_beyond_offsets():
    source = PdbTypes(game().pdb(), RECORD, BASE)
    fields = fields_of(source.types_named("Player")[0])
    assert [name for name, field in fields.items() if field.in_union] == ["whole", "low"]
    arguments = source.types_named(BOX)[0].body.template_arguments
    assert [each.name for each in arguments] == [
        "game::Item *",
        "Box<int,-2>",
        "unsigned long long",
        "void (int, char)",
    ]
    found = [source.variable_at(DATA + offset) for offset in (PLAYER - 1, PLAYER + 55, PLAYER + 56, COUNT + 15)]
    assert [variable and variable.name for variable in found] == [None, "player", None, "scores"]
    assert source.variables_named("dropped") == []


def test_a_virtual_base_of_clangs_mingw_target_is_found_through_the_vtable():
    types = Types()
    types.struct("Derived", 16, virtual_base(types.struct("Base", 4, member("a", INT, 0)), 0, 6), unique="_ZTS7Derived")
    (derived,) = PdbTypes(types.pdb(), RECORD, BASE).types_named("Derived")
    assert derived.body.bases[0].offset == (0, 8, -24, 8)


def test_different_types_of_one_name(shared_server, attach_with):
    types, hidden = Types(), "`anonymous namespace'::State"
    for unique, index in (("first", INT), ("second", UCHAR)):
        types.variable(unique, types.forward(hidden, unique), COUNT + 8)
        types.struct(hidden, 4, member(unique, index, 0), unique=unique)
    types.variable("third", types.forward(hidden, "third"), COUNT)
    types.variable("node", types.forward("node"), COUNT)
    types.struct("node", 4, member("a", INT, 0))
    types.struct("node", 8, member("a", DOUBLE, 0))
    types.typedef("handle", INT)
    other = Compiland().function("f", 0, 8, [], typedef_record("handle", CHAR))  # which is the function's alone
    other.symbols += typedef_record("handle", INT64)
    attach_with(types.pdb(other))
    values = shared_server.lua('return {readValue("game.exe!first"), (readValue("game.exe!second"))}')
    assert values == [{"first": 10}, {"second": 10}]
    assert failure(shared_server, 'readValue("game.exe!third")')["error"] == "UNKNOWN_TYPE"
    assert failure(shared_server, 'readValue("game.exe!node")')["error"] == "AMBIGUOUS_TYPE"
    for name in ("State", "node", "handle"):
        choices = failure(shared_server, f'getType("game.exe!{name}")')["choices"]
        assert choices == [f"game.exe!{name}#1", f"game.exe!{name}#2"]


def with_player(entries, **options):
    types = Types()
    types.struct("Player", 8, *entries(types), **options)
    return types.pdb()


def many_dimensions(types):
    arrays = [INT]
    for _ in range(2000):
        arrays.append(types.array(arrays[-1], 4))
    return [member("a", index, 0) for index in arrays]


def test_a_pdb_that_cannot_be_used_is_an_error_with_the_cause(shared_server, attach_with):
    for content, cause in [
        (game().pdb(age=4), "another build"),
        (game().pdb(fastlink=True), "/DEBUG:FASTLINK"),
        (Types().pdb(), "it has no types"),
        (game().pdb()[:3000], "cut short"),
        (game().pdb().replace(member("team", 0x1002, 24), member("team", 0x1002, 20)), "checksum"),
        (with_player(lambda types: [member("a", INT, 6)]), "lies outside"),
        (with_player(lambda types: [member("a", INT, 0)], count=2), "should have 2 fields"),
        (with_player(lambda types: [continued(types.next_index)]), "leads back"),
        (with_player(lambda types: [member("a", types.const(types.next_index), 0)]), "contains itself"),
        (with_player(lambda types: [base(types.forward("Player"), 0)]), "contains itself"),
        (with_player(lambda types: [member("a", types.function(types.pointer(0x1002)), 0)]), "contains itself"),
        (with_player(many_dimensions), "dimensions"),
    ]:
        attach_with(content)
        assert cause in failure(shared_server, 'getType("game.exe!Player")')["detail"]


def test_a_file_that_is_replaced_is_not_mixed_with_the_old_one(tmp_path):
    (path := tmp_path / "game.pdb").write_bytes(game().pdb(Compiland().function("f", 0, 8, [])))
    source = PdbTypes(path, RECORD, BASE)
    path.write_bytes(bytes(1 << 16))
    assert source.types_named("Player")[0].size == 56
    with pytest.raises(MemscopeError, match="has changed"):
        source.types_named("Hero")


def read_everything(source):
    for name in sorted(source.names()):
        for found in map(underlying, source.types_named(name)):
            if isinstance(found, Structure):
                assert all(isinstance(field.type.name, str) for field in fields_of(found).values())
    source.variables_named("player")
    source.variable_at(DATA + COUNT)


def test_damage_gives_only_our_own_error():
    whole = game().pdb(Compiland().function("f", 0, 8, []), checksums=False)
    used = [at for at in range(len(whole) - 4) if any(whole[at : at + 4])]
    rng, outcomes = random.Random(1), Counter()
    for _ in range(300):
        damaged = bytearray(whole)
        for at in rng.sample(used, rng.choice([1, 3])):
            index = struct.pack("<I", rng.randrange(0x1000, 0x1020))
            noise = rng.choice([b"\xff" * 4, bytes(4), rng.randbytes(4), rng.randbytes(1), index])
            damaged[at : at + len(noise)] = noise
        try:
            read_everything(PdbTypes(bytes(damaged), RECORD, BASE))
            outcomes["read"] += 1
        except MemscopeError as error:
            outcomes[error.error] += 1
    assert set(outcomes) == {"read", Code.INVALID_IMAGE}


def test_a_bare_name_passes_over_a_pdb_without_types_but_not_one_of_another_build(shared_server, attach, tmp_path):
    (tmp_path / "game.pdb").write_bytes(game().pdb())
    modules = [
        module("Q:\\game.exe", BASE, 0x40000, code_view=code_view()),
        module("Q:\\engine.dll", BASE + 0x40000, 0x40000, code_view=code_view("engine.pdb")),
    ]
    for content, error in [(Types().pdb(), None), (game().pdb(age=4), "AMBIGUOUS_TYPE")]:
        (tmp_path / "engine.pdb").write_bytes(content)
        attach(minidump([(DATA, data())], full=False, modules=modules))
        script = 'local _, failure = getType("Player") return failure and failure.error'
        assert shared_server.ok("lua", script=script)["results"].get("return") == error
