"""The file of a project."""

import random
from dataclasses import replace
from pathlib import Path

import pytest

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.project.reading import parse
from memscope_mcp.project.records import Name, Patch, Place, Signature
from memscope_mcp.project.store import Store
from tests.support.manual import examples

SAMPLE = (Path(__file__).parents[1] / "samples" / "project.toml").read_text(encoding="utf-8")


def store_of(folder, data):
    (path := folder / "project.toml").write_bytes(data)
    return Store(path)


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_file_of_version_1_opens_whole(tmp_path, encoding, line_end):
    contents = store_of(tmp_path, SAMPLE.replace("\n", line_end).encode(encoding)).read()
    assert list(contents.names.values()) == [
        Name("hero", Place("[[[game.exe+0x16058]+0x150]+0x18]"), "Hero", description="The local player"),
        Name("größe", Place("$hero+0x4"), "uint8", bit_offset=2, bits=3),
        Name("title", Place("engine.dll+0x2040", (("engine.dll", "77b0e4c1a9d3"),)), "wstring", count=16),
        Name("scratch", Place("0x1D4A0C7E01C", run="4242-133500000000000000-0")),
        Name("hurt", Place(Signature("game.exe", "8B 01 29 D0 ?? 01", 2))),
    ]
    assert contents.patches == {"no_damage": Patch("no_damage", Place("$hurt"), b"\x90\x90", b"\x29\xd0")}
    assert contents.types == ("struct Hero {\n    int health @ 0x1C;\n};",)
    assert contents.builds == {"game.exe": "3f9a0c51d2e7"}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("bits = 3", "bits = ", "not valid TOML"),
        ("bits = 3", "bitz = 3", "Did you mean 'bits'"),
        ("count = 16", 'count = "16"', "must be an integer"),
        ('type = "wstring"', "type = 4", "must be text"),
        ("[names.hurt]", "[name.hurt]", "Did you mean 'names'"),
        ("[names.hurt]", '[names."a b"]', "letters, digits"),
        ("[names.hurt]", "[names.hero]", "twice"),
        ('pattern = "8B', 'pattern = "8G', "pattern"),
        ('expects = "29 D0"', 'expects = "29"', "expects 1"),
        ("version = 1", "version = true", "version = 1"),
        ("The local", "The l\udcf6cal", "not UTF-8"),
    ],
)
def test_damage_is_told_with_its_line_and_never_overwritten(tmp_path, old, new, cause):
    store = store_of(tmp_path, data := SAMPLE.replace(old, new).encode(errors="surrogateescape"))
    with pytest.raises(MemscopeError, match=cause) as raised, store.changing() as contents:
        contents.names.clear()
    assert (raised.value.error, raised.value.extra["line"]) == (Code.INVALID_FILE, SAMPLE.split(old)[0].count("\n") + 1)
    assert store.path.read_bytes() == data


def test_a_later_version_is_refused_whatever_it_holds():
    with pytest.raises(MemscopeError, match="version 2") as raised:
        parse("version = 2\n[novelties]")
    assert raised.value.error is Code.UNSUPPORTED_FORMAT


def test_a_change_keeps_the_rest_as_it_was_written(tmp_path):
    text = examples("projects.md", "toml")[0].replace("\n", "\r\n")
    store = store_of(tmp_path, text.encode())
    with store.changing() as contents:
        contents.names["hero"] = replace(contents.names["hero"], description="Me")
    assert store.path.read_bytes() == text.replace("The local player", "Me").encode()


@pytest.mark.parametrize(
    "layout",
    [
        "",
        "# only a remark",
        'version = 1\ntypes = [{text = "int a;"}]',
        'version = 1\n[names]\na = {expression = "x"}\n[builds]',
        'version = 1\n[names.a]\nexpression = "x"\n[builds]\n[names.b]\nexpression = "y"',
    ],
)
def test_any_text_can_be_stored_in_any_layout(tmp_path, layout):
    store, chance = store_of(tmp_path, layout.encode()), random.Random(layout)
    for _ in range(8):
        text = "".join(chance.choices(['"', '"""', "'", "\\", "\n", "\r\n", "\0", "\x7f", "#", "é", "[a]", " "], k=6))
        with store.changing() as contents:
            name = chance.choice("abcé")
            if not contents.names.pop(chance.choice("abcdef"), None):
                contents.names[name] = Name(name, Place("x", (("a.dll", text),)), description=text)
            contents.types = (*contents.types[-1:], text)
            contents.builds["a.dll"] = text
        assert Store(store.path).read() == contents


def test_removing_an_entry_keeps_every_comment_around_it(tmp_path):
    entry = '[names.b]\nexpression = "y"\n\n'
    text = f'version = 1\n\n[names.a]\nexpression = "x"\n\n{entry}# Weapons\n[names.c]\nexpression = "z"\n'
    store = store_of(tmp_path, text.encode())
    with store.changing() as contents:
        del contents.names["b"]
    assert store.path.read_text() == text.replace(entry, "")


def test_names_patches_and_types_come_and_go_in_any_order(tmp_path):
    store, chance = store_of(tmp_path, b""), random.Random(21)
    for step in range(80):
        name, place = chance.choice("abcé"), Place(f"x+{step}")
        with store.changing() as contents:
            kinds = (contents.names, Name(name, place)), (contents.patches, Patch(name, place, b"1", b"2"))
            entries, entry = chance.choice(kinds)
            entries[name] = entry
            entries.pop(chance.choice("abcéde"), None)
            contents.types = (*contents.types, str(step))[chance.randrange(3) :]
        assert Store(store.path).read() == contents
    assert "removed" not in store.path.read_text(encoding="utf-8")


def test_a_layout_that_cannot_be_kept_is_left_alone(tmp_path):
    store = store_of(tmp_path, data := b'version = 1\nnames = {a = {expression = "x"}}')
    with pytest.raises(MemscopeError, match="a table of its own"), store.changing() as contents:
        contents.names["b"] = Name("b", Place("y"))
    assert store.path.read_bytes() == data


def test_fuzz():
    chance, lines = random.Random(21), SAMPLE.splitlines()
    values = ["-1", "1.5", "[]", "[1]", "{}", "{a = 1}", '""', "true", "1979-05-27", "9" * 5000, "[" * 2000]
    for _ in range(500):
        changed = lines.copy()
        at = chance.randrange(len(lines))
        changed[at] = chance.choice(["", chance.choice(lines), f"{lines[at].split('=')[0]}= {chance.choice(values)}"])
        try:
            assert parse("\n".join(changed)).names
        except MemscopeError as error:
            assert error.error is Code.INVALID_FILE
