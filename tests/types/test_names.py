"""Which type a name without a module means."""

import shutil
import subprocess
from io import BytesIO

import pytest

from memscope_mcp.formats import elf
from memscope_mcp.formats.dwarf.types.outline import Outliner
from memscope_mcp.formats.image import Image
from tests.support.child import EXE, LIBRARY_SUFFIX, PROGRAMS, WINDOWS, Child
from tests.support.marks import needs_x64

pytestmark = needs_x64
GAME = f"containers{EXE}"


@pytest.fixture
def game(shared_server):
    with Child(PROGRAMS / GAME) as program:
        shared_server.ok("attach", pid=program.pid)
        yield shared_server


def test_a_built_in_name_keeps_its_meaning_in_any_case(game):
    for name in ("color", "Color", "COLOR"):
        assert game.read(f"{GAME}!tint", name) == {"r": 1, "g": 0, "b": 0, "a": 0}
    assert game.read(f"{GAME}!tint", f"{GAME}!Color")["red"] == 0x3F800000
    assert game.lua_failure("AMBIGUOUS_TYPE", 'getType("Color *")')["choices"] == [f"{GAME}!Color", "color"]


def test_an_array_of_long_has_the_width_of_the_platform(game):
    sizes = game.lua('return {getType("LONG").size, getType("LONG[2]").size, getType("BOOL[2]").size}')
    assert sizes == ([8, 8, 8] if WINDOWS else [8, 16, 2])


def test_a_declared_type_takes_only_its_own_spelling_and_no_number_in_lower_case(game):
    game.lua('defineTypes("struct Color { char grey; }; typedef unsigned int ulong;")')
    sizes = {"Color": 1, "color": 16, "COLOR": 16, "ulong": 8, "user!ulong": 4}
    for name, size in sizes.items():
        assert game.lua(f'return getType("{name}").size') == size
        assert game.ok("read", address=f"{GAME}!tint", type_name=name)["size"] == size


def test_a_cast_takes_the_typedef_of_a_pointer(game):
    game.lua('defineTypes("typedef struct { int first; } *PHEAD;")')
    tint = game.lua(f'return getAddress("{GAME}!tint")')
    assert game.lua(f'return readValue("((PHEAD){tint:#x})->first")') == 0x3F800000
    assert game.lua(f'return getAddress("(user!PHEAD)[{GAME}!world]") == readPointer("{GAME}!world")')
    assert "no pointer" in game.lua_failure("INVALID_ADDRESS", f'readValue("(int32){tint:#x}")')["detail"]


def test_a_template_without_its_default_arguments_is_offered_in_full(game):
    error = game.lua_failure("UNKNOWN_TYPE", f'getType("{GAME}!std::vector<int>")')
    assert "Did you mean 'std::vector<int, std::allocator<int> >'?" in error["detail"]


def test_a_field_is_frozen_as_it_is_written(game):
    assert game.lua(f'return freezeValue("{GAME}!tint.green", 5)')
    assert game.read(f"{GAME}!tint", f"{GAME}!Color")["green"] == 5
    game.lua(f'unfreezeValue("{GAME}!tint.green")')


def test_a_variable_without_its_module_gets_the_way_out(game):
    for address in ("world", "world.tick", "world->players[2].health", "[world.leader]+8"):
        assert 'findSymbols("world")' in game.fails("INVALID_ADDRESS", "read", address=address)["detail"]
    for address in ("world.dll+8", "libworld.so.6", "world!tick"):
        assert "findSymbols" not in game.fails("INVALID_ADDRESS", "read", address=address)["detail"]


def test_a_bare_name_reads_only_the_modules_that_mention_it(session, child, monkeypatch):
    child.symbol(PROGRAMS / "typed" / f"typed_v5{LIBRARY_SUFFIX}", "typed")
    types, outlined, outline = session.attach(None, child.pid).program.types, [], Outliner.outline
    monkeypatch.setattr(Outliner, "outline", lambda self, unit: outlined.append(unit) or outline(self, unit))
    assert not types.catalog.types_anywhere("game::Absent") and not outlined
    assert types.named("game::Box<short, 3>::Lid").size == 2
    assert len({id(unit.sections) for unit in outlined}) == 1


if not WINDOWS:

    def damaged_copy(source, folder, offset):
        data = bytearray(source.read_bytes())
        start = dict(elf.named_sections(Image.of_file(BytesIO(data))))[".debug_info"].sh_offset + offset
        data[start : start + 8] = b"\x7f" * 8
        copy = folder / f"damaged_{source.name}"
        copy.write_bytes(data)
        return copy

    @pytest.mark.parametrize("offset", [0, 12])  # the first unit's header, and its first entry
    def test_a_name_that_a_damaged_module_may_have_is_refused(server, child, tmp_path, offset):
        whole = PROGRAMS / "typed" / "typed_v5.so"
        child.symbol(whole, "typed")
        child.symbol(damaged_copy(whole, tmp_path, offset), "typed")
        error = server.lua_failure("AMBIGUOUS_TYPE", 'getType("Record")')
        assert "damaged_typed_v5.so" in error["detail"] and error["choices"] == ["typed_v5.so!Record"]
        assert server.lua('return getType("typed_v5.so!Record").fields[1].name') == "low"

    def with_another_debug_file(folder):
        debug, library = shutil.copy(PROGRAMS / "typed" / "typed_v4.so", folder / "split.debug"), folder / "split.so"
        whole = PROGRAMS / "typed" / "typed_v2.so"
        subprocess.run(["objcopy", "--strip-debug", f"--add-gnu-debuglink={debug}", whole, library], check=True)
        return library

    def without_its_shared_file(folder):
        return shutil.copy(PROGRAMS / "typed" / "typed_dwz.so", folder / "split.so")

    @pytest.mark.parametrize("made", [with_another_debug_file, without_its_shared_file])
    def test_a_library_whose_debug_file_is_refused_is_not_passed_over(server, child, tmp_path, made):
        child.symbol(PROGRAMS / "typed" / "typed_v5.so", "typed")
        child.symbol(made(tmp_path), "typed")
        error = server.lua_failure("AMBIGUOUS_TYPE", 'getType("Record")')
        assert "split.so" in error["detail"] and error["choices"] == ["typed_v5.so!Record"]
        assert "split.so" in server.lua_failure("UNKNOWN_TYPE", 'getType("Absent")')["detail"]
