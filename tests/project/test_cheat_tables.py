"""Cheat Engine's tables, imported into a real run and exported again."""

import random
import struct
from xml.etree import ElementTree
from xml.sax.saxutils import escape

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memscope_mcp.project.cheat_tables.addresses import Translator
from memscope_mcp.project.cheat_tables.document import MAX_DEPTH, MAX_SIZE, EntryError
from memscope_mcp.project.cheat_tables.importing import name_for
from tests.support.marks import both_widths


def entry(description, address="", kind="4 Bytes", offsets=(), children="", **tags):
    tags = {"Description": f'"{description}"', "VariableType": kind, "Address": address, **tags}
    text = "".join(f"<{tag}>{escape(str(value))}</{tag}>\n" for tag, value in tags.items() if value != "")
    if offsets:
        text += f"<Offsets>{''.join(f'<Offset>{offset}</Offset>' for offset in offsets)}</Offsets>\n"
    return f"<CheatEntry>\n{text}<CheatEntries>{children}</CheatEntries></CheatEntry>\n"


def table(*entries, rest=""):
    head = '<?xml version="1.0" encoding="utf-8"?>\n<CheatTable CheatEngineTableVersion="45">\n'
    return f"{head}<CheatEntries>{''.join(entries)}</CheatEntries>{rest}</CheatTable>\n"


def symbols(**addresses):
    rows = "".join(f"<SymbolEntry><Name>{n}</Name><Address>{a}</Address></SymbolEntry>" for n, a in addresses.items())
    return f"<UserdefinedSymbols>{rows}</UserdefinedSymbols>"


class Game:
    """A program of its own name, and so with a project of its own. A global of it leads to a block."""

    def __init__(self, server, child, folder):
        self.server, self.child, self.folder = server, child, folder
        server.ok("attach", pid=child.pid)
        self.block = child.map()
        self.root = child.own_symbol("zeroed_globals")
        child.poke(self.root, child.pointer(self.block))
        self.offset = self.root - server.lua(f"return getModuleBase('{child.name}')")
        self.start = f'"{child.name}"+{self.offset:x}'

    def file(self, content):
        path = self.folder / "table.CT"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return f"[[{path}]]"

    def take(self, content, options=""):
        result = self.server.lua(f"return importCheatTable({self.file(content)}, {{{options}}})")
        return list(result["names"]), {row["description"]: row["reason"] for row in result["skipped"]}

    def refusal(self, content):
        return self.server.lua_failure("INVALID_FILE", f"importCheatTable({self.file(content)})")["detail"]

    def rows(self):
        return {row["name"]: row for row in self.server.lua("return listNames()")}

    def column(self, key):
        return {name: row.get(key) for name, row in self.rows().items()}


@pytest.fixture
def game(shared_server, spawn, unique, tmp_path):
    return Game(shared_server, spawn(f"My Game-{unique}"), tmp_path)


@both_widths
def test_offsets_are_hex_and_come_last_step_first(game):
    child, block = game.child, game.block
    child.poke(block + 0x10, child.pointer(block + 0x200))
    child.poke(block + 0x1E0, child.pointer(block + 0x300))
    group = entry("Armour", "+14") + entry("Ammo", "-30", offsets=["10"]) + entry("Own", game.start)
    plain_group = entry("Stats", kind="", GroupHeader=1, children=entry("Speed", "+4*2+#10"))
    names, skipped = game.take(
        table(
            entry("Deep", game.start, offsets=["24", "-20", "10"]),
            entry("Wrapped", game.start, offsets=["10+4*5", "FFFFFFE0", "0x10"]),
            entry("Wrapped sums", game.start, offsets=["20-FFFFFFFC", "FFFFFFF0+2*FFFFFFF8", "FFFFFFF0+20"]),
            entry("Unquoted", f"{child.name} + {game.offset:X}", offsets=["$18"]),
            entry("Brackets", f"[[{game.start}]+10]+20"),
            entry("By symbol", "WORLD", offsets=["stride*2"]),
            entry("By export", f'"{child.name}.zeroed_globals"', offsets=["0"]),
            entry("Player", game.start, "", ["10", "10"], group + plain_group, GroupHeader=1),
            rest=symbols(world=game.start, stride="8+8"),
        )
    )
    assert not skipped
    addresses = game.column("address")
    assert names == list(addresses)
    offsets = {"deep": 0x324, "wrapped": 0x324, "unquoted": 0x18, "brackets": 0x220, "by_symbol": 0x20, "by_export": 0}
    offsets |= {"player": 0x210, "armour": 0x224, "ammo": 0x310, "speed": 0x222}
    assert {name: addresses[name] - block for name in offsets} == offsets
    assert addresses["wrapped_sums"] == addresses["deep"]
    assert addresses["own"] == addresses["world"] == game.root


def test_each_value_type(game):
    data = struct.pack("<qfd", -2, 1.5, 2.5) + b"Bobby" + "Zoë".encode("utf-16-le") + b"\0\0\1\2"
    game.child.poke(game.block, data)
    shapes = {
        "a": (0, "Byte", {}, 254),
        "b": (0, "2 Bytes", {"ShowAsSigned": 0}, 65534),
        "c": (0, "4 bytes", {"ShowAsSigned": 1}, -2),
        "d": (0, "8 Bytes", {"ShowAsSigned": 1}, -2),
        "e": (8, "Float", {"ShowAsSigned": 1}, 1.5),
        "f": (12, "Double", {}, 2.5),
        "g": (20, "String", {"Length": 3, "Unicode": 0}, "Bob"),
        "h": (25, "String", {"Length": 3, "Unicode": 1}, "Zoë"),
        "i": (20, "Array of byte", {"ByteLength": 2}, "42 6F"),
        "j": (20, "Binary", {"BitStart": 6, "BitLength": 5}, 0x6F42 >> 6 & 31),
        "k": (31, "Custom", {"CustomType": "4 Byte Big Endian"}, 0x102),
    }
    game.take(table(*(entry(n, game.start, kind, [f"{at:X}"], **tags) for n, (at, kind, tags, _) in shapes.items())))
    values = {name: game.server.ok("read", address=f"${name}")["value"] for name in shapes}
    assert values == {name: shape[3] for name, shape in shapes.items()}


def test_what_needs_a_script_is_listed_and_never_run(game):
    marker = game.folder / "ran"
    script = f"{{$lua}}io.open([[{marker}]], 'w')"
    below = entry("Health", "pPlayer", offsets=["8"], children=entry("Most", "+4")) + entry("Fine", game.start)
    content = table(
        entry("God mode", kind="Auto Assembler Script", AssemblerScript=script, children=below),
        entry("Scaled", game.start, "Custom", CustomType="Flash"),
        entry("By Lua", game.start, offsets=["readInteger(address)"]),
        entry("Orphan", "+10"),
        entry("Looping", "left"),
        rest=f"{symbols(left='right+1', right='left')}<LuaScript>{escape(script)}</LuaScript>",
    )
    names, skipped = game.take(content)
    causes = {"God mode": "assembler script", "Health": "'pPlayer'", "Most": "not understood", "Scaled": "'Flash'"}
    causes |= {"By Lua": "never run", "Orphan": "no entry above", "LuaScript": "never run"}
    causes |= dict.fromkeys(["Looping", "left", "right"], "circle")
    assert names == ["fine"]
    assert {description: causes[description] in reason for description, reason in skipped.items()} == dict.fromkeys(
        causes, True
    )
    assert not marker.exists()
    game.server.lua(f"defineName('pplayer', {game.root})")
    assert game.take(content)[0] == ["health", "most", "fine"]
    assert game.column("address")["most"] == game.block + 12


def test_no_name_is_replaced_in_silence(game):
    same = [entry(text, game.start, offsets=[number]) for number, text in enumerate(["HP", "hp", "hp 2", "Gold"])]
    game.server.lua(f"defineName('gold', {game.root})")
    for _ in range(2):
        names, skipped = game.take(table(*same))
        assert (names, list(skipped)) == (["hp", "hp_3", "hp_2"], ["Gold"])
    assert game.column("address") == {
        "gold": game.root,
        "hp": game.block,
        "hp_3": game.block + 1,
        "hp_2": game.block + 2,
    }
    assert game.take(table(*same), "replace = true")[1] == {}
    assert game.column("address")["gold"] == game.block + 3


def test_a_bare_address_is_of_another_run(game):
    game.take(table(entry("Old", f"{game.block:08X}")))
    assert "bare address" in game.rows()["old"]["problem"]
    game.server.lua("confirmOffsets('old')")
    assert game.rows()["old"]["address"] == game.block


@both_widths
def test_a_bare_address_in_a_module_is_trusted_unless_it_may_be_there_by_chance(game, bits):
    # Linux moves the test program, and so does Windows. Wine leaves it where it was linked for.
    is_in_doubt = bits == 32 and game.root - game.offset != 0x400000
    game.take(table(entry("Fixed", f"{game.root:08X}", offsets=["8"])))
    assert ("bare address" in game.rows()["fixed"].get("problem", "")) == is_in_doubt
    if is_in_doubt:
        game.server.lua("confirmOffsets('fixed')")
    row = game.rows()["fixed"]
    assert (row["address"], game.child.name in row["expression"]) == (game.block + 8, True)


@both_widths
def test_an_exported_table_imports_to_the_same_names(game):
    server, path = game.server, game.folder / "out.CT"
    game.take(table(entry("Not loaded", "client-x.dll+1C", "Float", ["-4", "A0"]), entry("Absolute", "00EDA644")))
    root = f"[{game.child.name}!zeroed_globals]"
    description = '"A" <b> & </Description>]]> \\r\\n\\tZoë'
    server.ok(
        "lua",
        script=f"""defineTypes("struct Unit {{ int id; short hp; }};")
        defineName("Unit", "{root}+0x10", {{type = "Unit", description = '{description}'}})
        defineName("hp", "$Unit->hp")
        defineName("next", "[$Unit+8]-4", {{type = "int32", count = 3}})
        defineName("label", "{root}", {{type = "wstring", count = 8}})
        defineName("flags", "{root}", {{bits = 3, bit_offset = 9}})
        defineName("place", "{root}", {{type = "vector3"}})
        defineName("score", "{root}", {{type = "int32_be", description = "Score"}})
        defineName("code", makeSignature("{game.child.name}!hurt_player"))""",
    )
    before = game.rows()
    reply = server.ok("lua", script=f"return exportCheatTable([[{path}]])")
    assert reply["results"]["return"] == {"path": str(path), "count": len(before)}
    assert "cannot follow 1 of the names" in str(reply)
    entries = dict(zip(before, ElementTree.parse(path).iter("CheatEntry"), strict=True))
    assert entries["Unit"].findtext("Description") == '""A" <b> & </Description>]]> \r\n\tZoë"'

    for name in before:
        server.ok("lua", script=f"removeName('{name}')")
    assert game.take(path.read_bytes()) == (list(before), {})
    assert game.rows() == before

    # As Cheat Engine saves it again, without our attributes.
    stripped = ElementTree.parse(path).getroot()
    for number, row in enumerate(stripped.iter("CheatEntry")):
        row.find("Description").text = f"again {number}"
        for element in row:
            element.attrib.clear()
    names, _ = game.take(ElementTree.tostring(stripped))
    rows = game.rows()
    again = dict(zip(before, map(rows.get, names), strict=True))
    del again["hp"]
    assert {name: row.get("address") for name, row in again.items()} == {n: before[n].get("address") for n in again}
    assert again["not_loaded"]["expression"] == "[[client-x.dll+0x1C]+0xA0]-0x4"
    assert [again[name]["type"] for name in ("label", "place", "score")] == ["wstring", "bytes", "int32_be"]

    assert "never replaced" in server.lua_failure("STORAGE_FAILED", f"exportCheatTable([[{path}]])")["detail"]


def test_a_table_as_editors_save_it(game):
    text = table(entry("Zoë’s HP", game.start, offsets=["8"]))
    crlf = text.replace("\n", "\r\n")
    for content in (crlf.encode("utf-8-sig"), crlf.encode("utf-16"), text.encode("cp1252"), f"\n  \n{text}".encode()):
        assert game.take(content) == (["zoë_s_hp"], {})


def test_a_bad_file_is_refused_with_its_cause_and_changes_nothing(game):
    good = entry("Fine", game.start)
    for content, cause in [
        ('<!DOCTYPE a [<!ENTITY b "c">]><CheatTable>&b;</CheatTable>', "entities"),
        ("\n" + table(good, "&b;"), "line 9"),
        (table(good)[:-20], "damaged"),
        (table(good, "<a>" * MAX_DEPTH + "</a>" * MAX_DEPTH), f"more than {MAX_DEPTH} deep"),
        (table(good, " " * MAX_SIZE), "over 32 MiB"),
        ("CHEATENGINE\7\0\0\0", "not XML"),
        ("<html/>", "'html'"),
    ]:
        assert cause in game.refusal(content)
    assert not game.rows()


def test_damaged_tables_import_or_are_refused(game):
    text = table(
        entry("A", game.start, "Binary", ["-8", "1+2"], entry("B", "+4", "String", Length=4), BitStart=1, BitLength=2),
        rest=symbols(a="[b]+1", b="2"),
    )
    chance, outcomes = random.Random(3), set()
    places = [index for index in range(len(text)) if text.rfind(">", 0, index) > text.rfind("<", 0, index)]
    for _ in range(60):
        place = chance.choice(places)
        damaged = text[:place] + chance.choice(["", "-", "[", "]", "*", "9" * 30, '"', "$", "é", "<"]) + text[place:]
        reply = game.server.ok("lua", script=f"return {{importCheatTable({game.file(damaged)}, {{replace = true}})}}")
        result = reply["results"]["return"]
        outcomes.add("imported" if isinstance(result, list) and result[0] else "refused")
    assert outcomes == {"imported", "refused"}
    assert "a" in game.rows()


@given(st.text('[]+-*"#$ .!0189afxgexe', max_size=20), st.lists(st.text("[]+-*#01F ", max_size=6), max_size=3))
def test_any_text_is_translated_or_refused(text, offsets):
    try:
        expression = Translator(lambda name: name == "g", lambda _: "$a").address(text, offsets, "g")
    except EntryError:
        return
    assert expression.startswith("[" * len(offsets))
    assert expression.count("[") == expression.count("]")


@pytest.mark.parametrize(
    ("description", "name"),
    [
        ("Rifle Ammo", "rifle_ammo"),
        (" HP (max) ", "hp_max_"),
        ("a _-b", "a_b"),
        ("金钱 2", "金钱_2"),
        ("Zoe\u0308", "zo\u00eb"),
        ("", "no_description"),
    ],
)
def test_names_from_descriptions(description, name):
    assert name_for(description) == name
