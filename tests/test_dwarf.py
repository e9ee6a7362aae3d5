"""`sourceAt` in libraries with each kind of DWARF, against addr2line."""

import json
import random
import struct
from collections import Counter
from io import BytesIO

import pytest

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.formats import coff, elf
from memscope_mcp.formats.dwarf.lines import LineTable
from memscope_mcp.formats.dwarf.locator import Locator
from memscope_mcp.formats.dwarf.sections import Sections
from memscope_mcp.formats.dwarf.units import Units
from memscope_mcp.formats.image import Image
from memscope_mcp.session.debug_session import DebugSession
from memscope_mcp.settings import MIB, Limit, Settings
from tests.support.child import LIBRARY_SUFFIX, PROGRAMS, WINDOWS, built_for, copy_as
from tests.support.marks import both_widths, needs_x64

pytestmark = needs_x64
KINDS = ["v5", "v4", "v2", "zdebug", "unlisted", "linked"]
KINDS += [] if WINDOWS else ["wide", "zlib", "zstd", "dwz", "sup"]
LIMIT = Limit("MEMSCOPE_MAX_SYMBOL_FILE", MIB)


def built(bits, name):
    return built_for(bits, PROGRAMS / "dwarf") / name


def library(bits, kind):
    return built(bits, kind + LIBRARY_SUFFIX)


def listing(bits):
    return json.loads(built(bits, "lines.json").read_text())


def as_source_at(places):
    """What `sourceAt` gives for addr2line's places."""
    names = [name.partition("(")[0] for name, _, _ in places]
    calls = [
        {"name": name, "file": file, "line": line} for name, (_, file, line) in zip(names, places[1:], strict=False)
    ]
    return {"file": places[0][1], "line": places[0][2], **({"inlined_calls": calls} if calls else {})}


def differences(server, bits, outer, step=1):
    rows, found = listing(bits)[::step], []
    for start in range(0, len(rows), 60):
        calls = ", ".join(f"(sourceAt({outer + distance}))" for distance, _ in rows[start : start + 60])
        found += server.lua(f"return {{{calls}}}")
    return [(row, ours) for row, ours in zip(rows, found, strict=True) if ours != as_source_at(row[1])]


def deepest(bits):
    return max(listing(bits), key=lambda row: len(row[1]))


@both_widths
def test_every_kind_agrees_with_addr2line(server, child, bits):
    assert [name.partition("(")[0] for name, _, _ in deepest(bits)[1][:2]] == ["game::Counter::add", "add_twice"]
    for kind in KINDS:
        outer = child.symbol(library(bits, kind), "outer")
        assert differences(server, bits, outer, step=1 if kind == "v5" else 7) == [], kind


@both_widths
def test_a_dump_has_the_lines_of_its_process(server, child, bits, tmp_path):
    outer = child.symbol(library(bits, "linked"), "outer")
    server.ok("lua", script=f"saveDump([[{tmp_path / 'a.dmp'}]])")
    server.ok("attach", dump=str(tmp_path / "a.dmp"))
    assert differences(server, bits, outer, step=5) == []
    server.ok("lua", script="detach()")


@both_widths
def test_what_has_no_line_says_why(server, child, bits):
    child.symbol(path := library(bits, "v5"), "outer")
    assert "is in no module" in server.lua_failure("INVALID_ADDRESS", f"sourceAt({child.map()})")["detail"]
    # The lines of the discarded function lie over the headers.
    assert "it is not code" in server.lua_failure("NOT_FOUND", f'sourceAt("{path.name}+0x10")')["detail"]
    assert "get_ammo | get_gold" in str(server.ok("lua", script=f'sourceAt("{path.name}!get_ammo")'))
    assert "share" not in str(server.ok("lua", script=f'sourceAt("{path.name}!outer")'))


@both_widths
def test_a_debug_file_that_is_missing_or_of_another_build(server, child, bits, tmp_path):
    path = library(bits, "linked")
    outer = child.symbol(copy_as(path, tmp_path / path.name), "outer")
    assert "put linked.debug beside it" in server.lua_failure("NOT_FOUND", f"sourceAt({outer})")["hint"]
    copy_as(built(bits, "rebuilt.debug"), tmp_path / "linked.debug")
    server.ok("modules", refresh=True)
    assert "belongs to another build" in server.lua_failure("NOT_FOUND", f"sourceAt({outer})")["detail"]
    copy_as(built(bits, "linked.debug"), tmp_path / "linked.debug")
    server.ok("modules", refresh=True)
    assert differences(server, bits, outer, step=20) == []


def places_in_file(data):
    """The start and size of each section of DWARF."""
    file = Image.of_file(BytesIO(data))
    if WINDOWS:
        places = {name: (row.pointer_to_raw_data, row.virtual_size) for name, row in coff.named_sections(file)}
    else:
        places = {name: (row.sh_offset, row.sh_size) for name, row in elf.named_sections(file)}
    return {name: place for name, place in places.items() if "debug_" in name}


def test_damage_is_an_error_with_its_cause(server, child, tmp_path):
    data = bytearray(library(64, "zdebug").read_bytes())
    start, _ = places_in_file(data)[".zdebug_info"]
    data[start + 100] ^= 0xFF
    (path := tmp_path / f"damaged{LIBRARY_SUFFIX}").write_bytes(data)
    error = server.lua_failure("INVALID_IMAGE", f"sourceAt({child.symbol(path, 'outer')})")
    assert f"Cannot use the DWARF of {path.name} in its file: .debug_info" in error["detail"]


@both_widths
def test_damaged_sections_give_lines_or_our_errors(bits):
    rng, outcomes = random.Random(1), Counter()
    for kind in ("v5", "v2", "unlisted", "zdebug"):
        whole = library(bits, kind).read_bytes()
        places = list(places_in_file(whole).values())
        for _ in range(8 if WINDOWS else 60):  # there the C runtime adds its own units
            data = bytearray(whole)
            for start, size in rng.choices(places, k=3):
                at = start + rng.randrange(min(size, rng.choice([40, size])))
                data[at : at + 4] = rng.choice([b"\xff" * 4, bytes(4), b"\x80" * 4, rng.randbytes(4)])
            try:
                sections = (Sections.of_pe if WINDOWS else Sections.of_elf)(Image.of_file(BytesIO(data)), LIMIT)
                locator, code = Locator(Units(sections)), max(sections.code, key=len)
                outcomes[any([locator.at(address) for address in code[:1600:23]])] += 1  # noqa: C419 (ask for all)
            except MemscopeError as error:
                outcomes[error.error] += 1
    assert outcomes[True] and outcomes[Code.INVALID_IMAGE]


class WrittenSections(dict):
    @staticmethod
    def is_code(address):
        return address >= 0x1000


def with_length(body):
    return struct.pack("<I", len(body)) + body


def rows_of(program):
    """The line that a program of DWARF 4, in hex, gives each address from 0x1000 on."""
    header = bytes.fromhex("01 01 01 FB 0E 0E 00 01 01 01 01 00 00 00 01 00 00 01 02") + b"\0a.c\0\0\0\0\0"
    sections = WrittenSections(
        abbrev=bytes.fromhex("01 11 00  10 17  00 00  00"),
        info=with_length(struct.pack("<HIBBI", 4, 0, 8, 1, 0)),
        line=with_length(struct.pack("<H", 4) + with_length(header) + bytes.fromhex(program)) + bytes(16),
    )
    table = LineTable(Units(sections).starting_at(0), "")
    return [table.at(address) for address in range(0x1000, 0x1005)]


def test_the_rare_instructions_of_a_table_of_lines():
    program = [
        "00 05 02 00 10 00 00  05 81 01  03 C7 01  01",  # a column of two bytes, and line 200
        "09 01 00  00 03 04 81 01  0D 81 01 05  03 B8 7F  01",  # a long discriminator, an unknown opcode, and line 128
        "00 08 03 62 2E 63 00 00 00 00  04 02  02 01  06  01  02 01  00 01 01",  # the file b.c is defined
        "00 05 02 03 10 00 00  01  02 01  00 01 01",  # each sequence starts afresh
    ]
    assert rows_of(" ".join(program)) == [("a.c", 200), ("a.c", 128), ("b.c", 128), ("a.c", 1), None]


@pytest.mark.parametrize("rest", ["", "03", "03 80", "05 80", "09 01", "00", "00 00 01", "00 09 02 00", "00 02 04"])
def test_a_table_of_lines_that_is_cut_short(rest):
    with pytest.raises(MemscopeError) as raised:
        rows_of(f"00 05 02 00 10 00 00  01 {rest}")
    assert raised.value.error is Code.INVALID_IMAGE


def test_the_indexes_and_line_0_that_only_clang_writes():
    abbreviations = [
        "01 11 01  1B 25  72 17  73 17  74 17  10 17  11 1B  12 06  00 00",  # the unit, with its folder and its bases
        "02 2E 00  03 25  00 00",  # a function that has only a name
        "03 2E 01  11 1B  12 06  00 00",  # a function with code
        "04 1D 00  31 13  55 23  58 0B  59 0B  00 00",  # an inlined call, with the index of its ranges
    ]
    start = struct.pack("<HBBI", 5, 1, 8, 0) + struct.pack("<BBIIIIBI", 1, 1, 8, 8, 12, 0, 0, 0x40)
    entries = struct.pack("<BB BBI BIBBB xx", 2, 0, 3, 0, 0x40, 4, 4 + len(start), 0, 0, 30)
    header = bytes.fromhex("01 01 01 FB 0E 0D 00 01 01 01 01 00 00 00 01 00 00 01") + b"\1\1\x08\1/src\0\1\1\x08\1a.c\0"
    # Line 7 from 0x1000, and line 0 from 0x1020 to 0x1040
    program = bytes.fromhex("04 00  00 09 02 00 10 00 00 00 00 00 00  03 06 01  02 20 03 79 01  02 20 00 01 01")
    sections = WrittenSections(
        abbrev=bytes.fromhex(" ".join(abbreviations) + "00"),
        info=with_length(start + entries),
        line=with_length(struct.pack("<HBB", 5, 8, 0) + with_length(header) + program),
        str=b"/src\0helper\0",
        str_offsets=struct.pack("<8xII", 5, 0),
        addr=struct.pack("<8xQQ", 0x1000, 0x1010),
        rnglists=struct.pack("<12xI", 4) + bytes.fromhex("03 01 04  01 01 04 18 20  00"),
        aranges=b"",
    )
    locator, call = Locator(Units(sections)), ("helper", ("/src/a.c", 30))
    found = [locator.at(address)[:2] for address in (0x100F, 0x1010, 0x1014, 0x1027, 0x1028)]
    seven, none = ("/src/a.c", 7), ("/src/a.c", 0)
    assert found == [(seven, []), (seven, [call]), (seven, []), (none, []), (none, [call])]
    assert locator.at(0x1040) is None


if not WINDOWS:

    @pytest.mark.parametrize(("kind", "missing"), [("split", ".dwo"), ("dwz", "dwz.shared"), ("sup", "sup.shared")])
    def test_lines_without_their_inlined_calls_say_so(server, child, tmp_path, kind, missing):
        outer = child.symbol(copy_as(library(64, kind), tmp_path / f"{kind}.so"), "outer")
        copy_as(built(64, "rebuilt.debug"), tmp_path / f"{kind}.shared")
        distance, places = deepest(64)
        reply = server.ok("lua", script=f"return sourceAt({outer + distance})")
        assert reply["results"]["return"] == as_source_at(places[:1])
        assert "Inlined calls" in reply["note"] and missing in reply["note"]

    def test_a_debug_file_by_its_build_id(host, child, tmp_path):
        outer = child.symbol(copy_as(library(64, "linked"), tmp_path / "linked.so"), "outer")
        build_id = elf.build_id_of_file(Image.of_file(BytesIO(library(64, "linked").read_bytes()))).hex()
        copy_as(built(64, "linked.debug"), tmp_path / "store/.build-id" / build_id[:2] / f"{build_id[2:]}.debug")
        distance, places = deepest(64)
        session = DebugSession(host, Settings(symbol_path=(tmp_path / "store",)))
        found = session.attach(None, child.pid).program.sources.at(outer + distance)
        session.detach()
        assert [(place.file, place.line) for place in found] == [(file, line) for _, file, line in places]
        assert [place.inlined for place in found] == ["game::Counter::add", "add_twice", None]
