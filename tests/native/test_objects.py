import os
import struct
import sys
from pathlib import Path

import pytest

from memscope_mcp.analysis.enclosing import vtable_field_around
from tests.support.child import ENGINE, WINDOWS, copy_as
from tests.support.client import in_heap
from tests.support.marks import both_widths, only_32_bits


def enemy_size(child):
    return 0x40 if child.bits == 64 else 0x38 if WINDOWS else 0x34


def addresses(server, script):
    return {row["address"] for row in server.lua(f"return scanResults({script})") if "on_stack" not in row}


@both_widths
def test_classes_with_several_and_with_virtual_bases(server, child, engine):
    boss, named = engine.held_by("boss"), enemy_size(child)
    assert server.lua(f"return {{getClassName({boss}), getClassName({boss + named})}}") == ["game::Boss"] * 2
    found = server.lua(f"return getObjectAt({boss + named + 8})")
    assert (found["address"], found["offset"]) == (boss, named + 8)
    assert found["bases"] == ["game::Enemy", "game::Actor", "game::Named"]
    actor = engine.held_by("chest_as_actor")
    found = server.lua(f"return getObjectAt({actor})")
    assert (found["class"], found["address"]) == ("game::Chest<game::Named*>", actor - 2 * child.pointer_size)


@both_widths
def test_an_object_inside_another(server, child, engine):
    outer, inner = (child.peek(engine.held_by(name), 8) for name in ("boss", "first_enemy"))
    block = child.place(outer + bytes(8) + inner)
    found = server.lua(f"return getObjectAt({block + 0x20}, 0x20)")
    assert (found["class"], found["others"]) == (
        "game::Enemy",
        [{**in_heap(block), "offset": 0x20, "class": "game::Boss"}],
    )


@both_widths
def test_the_standard_librarys_streams(server, child, engine):
    stream = engine.held_by("stream")
    found = server.lua(f"return getObjectAt({stream + 2 * child.pointer_size})")  # its ostream
    assert (found["address"], found["class"].partition("<")[0]) == (stream, "std::__cxx11::basic_stringstream")
    assert [name.partition("<")[0].replace("basic_", "") for name in found["bases"]] == [
        f"std::{name}" for name in ("iostream", "istream", "ios", "ios_base", "ostream")
    ]
    assert addresses(server, "findInstances('basic_stringstream<char, *>')") == {stream}


@both_widths
def test_instances(server, child, engine):
    enemies = {child.peek_pointer(engine["enemies"] + index * child.pointer_size) for index in range(3)}
    boss = engine.held_by("boss")
    assert addresses(server, "findInstances('game::Enemy')") == enemies
    assert addresses(server, "findInstances('Enemy', {derived = true})") == {*enemies, boss}
    assert addresses(server, "findInstances('Named', {derived = true})") == {boss}
    server.lua("bosses = findInstances('Boss')")
    child.poke(boss, bytes(8))
    assert [row["gone"] for row in server.lua("return scanResults(bosses)") if row["address"] == boss] == [True]


@both_widths
def test_a_class_that_does_not_exist_is_an_error_and_one_without_objects_is_not(server, engine):
    for arguments, nearest in [("'Gost'", "'Ghost'"), ("'Chest', {derived = true}", "'Chest<*>'")]:
        assert nearest in server.lua_failure("NOT_FOUND", f"findInstances({arguments})")["detail"]
    assert [server.lua(f"return findInstances('{name}').count") for name in ("Gho*", "game::Named")] == [0, 0]
    ghost = engine.run("haunt")
    assert addresses(server, "findInstances('Ghost')") == {ghost}


@pytest.mark.parametrize("bits", [64] if WINDOWS else [64, 32])  # no 32-bit library of MSVC's is at hand
def test_every_exported_vtable_of_the_real_cpp_library_has_its_class(server, child, engine, tmp_path):
    """MSVC's own output on Windows, and libstdc++ on Linux."""
    word = child.pointer_size
    if WINDOWS:
        child.load_from_python("vcruntime140.dll", "vcruntime140_1.dll")
        found = (folder / "msvcp140.dll" for folder in (Path(sys.base_prefix), Path(os.environ["WINDIR"], "System32")))
        # Under its own name, Wine would load its imitation instead.
        child.do("load", text=str(copy_as(next(filter(Path.exists, found)), tmp_path / "real.dll")))
        server.ok("modules", refresh=True)
    rows = server.lua(f"""local rows = findSymbols("{"real!??_7*" if WINDOWS else "libstdc++!_ZTV*"}", 999)
        local found, slot = {{}}, {child.map()}
        for _, row in ipairs(rows) do
          if row.kind == "export" and not row.name:find("thunk") then
            local table = row.address + {0 if WINDOWS else 2 * word}
            while {"false" if WINDOWS else "true"} and (readPointerRaw(table - {word}) or 0) < 0x10000 do
              table = table + {word}
            end
            writePointer(slot, table)
            found[#found + 1] = {{row.name, (getClassName(slot))}}
          end
        end
        return found""")

    def plain(name):
        name = name.removeprefix("vtable for ").partition("::`vftable'")[0]
        return name.replace("struct ", "").replace("class ", "")

    assert len(rows) > 20
    assert [name for _, name in rows] == [plain(symbol) for symbol, _ in rows]
    unused = "std::bad_function_call" if WINDOWS else "std::bad_weak_ptr"  # no other module has it
    assert server.lua(f"return findInstances('{unused}').count") == 0
    cout = server.lua(f"return getAddress('{'real' if WINDOWS else 'libstdc++'}!std::cout')")
    assert cout in addresses(server, f"findInstances('{'basic_ostream<char,*' if WINDOWS else 'std::ostream'}')")
    bases = server.lua(f"return getObjectAt({cout + 2 * word}).bases")
    assert [name.partition("<")[0] for name in bases[:2]] == ["std::basic_ios", "std::ios_base"]


@both_widths
def test_what_is_no_object_and_type_information_that_loops(server, child, engine):
    enemy, word = engine.held_by("first_enemy"), child.pointer_size
    for address in (enemy + 8, engine["first_enemy"], child.place(child.pointer(engine["fight"]))):
        server.lua_failure("NOT_FOUND", f"getClassName({address})")
    server.lua_failure("NOT_FOUND", f"getObjectAt({child.map() + 64}, 64)")
    info = server.lua(f"return getAddress('[[{enemy}]-{word}]')")
    server.lua(f"patchBytes({info + 2 * word}, '{child.pointer(info).hex()}')")  # it is its own base
    assert server.lua(f"return getObjectAt({enemy}).bases") == []
    server.lua(f"patchBytes('[{info + word}]', 'FF')")
    server.lua_failure("NOT_FOUND", f"getClassName({enemy})")


@only_32_bits
def test_msvcs_32_bit_records(server, child, engine):
    """They are laid out here as MSVC does, in a module's memory."""
    start = server.lua(f"return getAddress('{ENGINE.name}!join_adders')")
    start += -start % 4
    locator, hierarchy, array, own, base, own_name, base_name, table = (
        start + offset for offset in (0, 20, 36, 44, 48, 52, 72, 96)
    )
    records = struct.pack("<5I", 0, 0, 0, own_name, hierarchy) + struct.pack("<4I", 0, 0, 2, array)
    records += struct.pack("<4I", own, base, own_name, base_name)
    records += struct.pack("<8x12s8x12s2I", b".?AVOrc@@", b".?AUMob@@", locator, start)
    server.lua(f"patchBytes({start}, '{records.hex()}', {{allow_partial = true}})")
    orc = child.place(child.pointer(table) + bytes(8))
    found = server.lua(f"return getObjectAt({orc + 8})")
    assert (found["address"], found["class"], found["bases"]) == (orc, "Orc", ["Mob"])
    assert orc in addresses(server, "findInstances('Mob', {derived = true})")
    # Other records point to a type descriptor too, but only a locator's hierarchy begins with the same class.
    server.lua(f"patchBytes({array}, '{child.pointer(base).hex()}', {{allow_partial = true}})")
    server.lua_failure("NOT_FOUND", f"getClassName({orc})")


@both_widths
def test_the_destructor_tells_where_an_object_ends(session, child, engine):
    enemy = child.place(child.peek(engine.held_by("first_enemy"), enemy_size(child)))
    program = session.attach(None, child.pid).program
    last = enemy + enemy_size(child) - 1
    assert [vtable_field_around(program, address, None) for address in (last, last + 1)] == [enemy, None]


@both_widths
def test_dissect(server, child, engine):
    engine.run("fight", 31)
    offsets = {
        64: [0, 8, 12, 16, 24, 32, 40, 56],
        32: [0, 4, 8, 16, 24, 28, 32, 48] if WINDOWS else [0, 4, 8, 12, 20, 24, 28, 44],  # Windows aligns doubles
    }[child.bits]
    enemy = engine.held_by("first_enemy")
    if offsets[2:4] == [8, 16]:
        child.poke(enemy + 12, bytes(4))  # padding holds whatever the heap had
    rows = [row for row in server.lua(f"return dissect({enemy}, {offsets[-1] + 8})") if row["value"]]
    assert [row["offset"] for row in rows] == offsets
    assert [(row["type"], row.get("note", row["value"])) for row in rows] == [
        ("ptr", "vtable of game::Enemy"),
        ("int32", 700),
        ("float", 1.5),
        ("double", 1234.5678),
        ("ptr", rows[4]["note"]),
        ("ptr", "-> game::Boss"),
        ("cstring", "Goblin"),
        ("int64", -5),
    ]
    assert rows[4]["note"].startswith(f'-> "Who goes there?" ({ENGINE.name}')
    assert server.ok("dump", address=enemy)["entries"][0]["annotation"].endswith("(vtable of game::Enemy)")
    unmapped = {64: 0x7FFF_0BAD_F00D, 32: 0xFFFF_F00D}[child.bits]
    end = child.place_before_a_hole(b"\x07" + child.pointer(engine["fight"]) + child.pointer(unmapped))
    reply = server.ok("lua", script=f"return dissect({end})")
    assert [row["type"] for row in reply["results"]["return"]][:2] == ["bytes", "ptr"]
    assert "ptr" not in [row["type"] for row in reply["results"]["return"]][2:]
    assert (reply["results"]["return"][1]["note"], "ends" in reply["note"]) == (f"-> code at {ENGINE.name}!fight", True)


@both_widths
def test_rtti_chooses_a_declared_class(server, child, engine):
    declarations = """namespace game {
        struct Actor { int health; virtual ~Actor(); };
        struct Enemy : Actor {
            float speed; double range; const char *greeting; Actor *target; char name[16]; long long debt;
        };
        struct Named { virtual const char *title(); };
        struct Boss : Enemy, Named { int rage; };
    }"""
    server.lua(f"assert(defineTypes([[{declarations}]]))")
    boss = engine.held_by("boss")
    whole = server.lua(f"return readValue({boss})")
    assert [whole[name] for name in ("health", "speed", "name", "debt", "rage")] == [731, 1.5, "Goblin", -5, 3]
    pointer = child.place((boss + enemy_size(child)).to_bytes(8, "little"))
    assert server.lua(f"return readValue('((game::Named**){pointer:#x})[0]->rage')") == 3
