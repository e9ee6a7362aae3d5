"""The indexes that make large tables quick must give what going through every row would."""

import random
import struct
from fnmatch import fnmatchcase
from itertools import accumulate

import pytest

from memscope_mcp.arch import flow
from memscope_mcp.arch.architecture import X64, X86
from memscope_mcp.formats.image import Export
from memscope_mcp.formats.pdb.symbols import symbols_in
from memscope_mcp.formats.pe import CodeView
from memscope_mcp.program.names import name_index, symbol_table
from memscope_mcp.program.names.bulk_search import BulkSearch
from memscope_mcp.program.names.name_index import NameIndex
from memscope_mcp.program.names.symbol import Symbol, SymbolKind
from memscope_mcp.program.names.symbol_table import SymbolTable
from tests.support import pdb_files
from tests.unit.test_symbol_table import NAMES, spellings

PLAIN = [f"{start}{word}{end}" for start in ("", "_") for word in ("exit", "hurt", "new", "x_Z") for end in ("", "2")]
FILLERS = [f"filler{number}" for number in range(300)]


def table_of(rows, stubs=()):
    sources = [
        NameIndex.of_rows(rows, lambda row: Symbol.of(row, SymbolKind.FILE)),
        NameIndex.of_rows(stubs, lambda row: Symbol.of(row, SymbolKind.STUB, "@plt"), "@plt"),
    ]
    return SymbolTable(sources, [], [])


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    if request.param == "large":
        for module in (name_index, symbol_table):
            monkeypatch.setattr(module, "MANY_ROWS", 10)


def test_names_globs_and_places_mean_the_same_by_any_index(size):
    rng = random.Random(2)
    rows = [Export(name, 16 * rng.randrange(1, 2000)) for name in (*FILLERS, *NAMES, *PLAIN, *PLAIN)]
    stubs = [Export(name, 16 * rng.randrange(1, 2000)) for name in NAMES]
    symbols = [Symbol.of(row, SymbolKind.FILE) for row in rows]
    symbols += [Symbol.of(row, SymbolKind.STUB, "@plt") for row in stubs]
    spelled = [(name, symbol) for symbol in symbols for name in sorted(spellings(symbol))]
    table = table_of(rows, stubs)
    for name, _ in spelled:
        assert table.offsets_named(name) == {symbol.offset for other, symbol in spelled if other == name}, name
    for name, _ in spelled[len(FILLERS) :]:
        start = rng.choice((0, rng.randrange(len(name))))
        glob = "*" * bool(start) + name[start : start + rng.randint(2, 20)].replace("[", "?").lower() + "*"
        found = list(table.candidates(glob))
        assert {symbol for other, symbol in spelled if fnmatchcase(other.lower(), glob)} <= set(found), glob
        assert found == sorted(found, key=lambda symbol: symbol.offset)
    for offset in rng.sample(range(33000), 200):
        before = max((symbol.offset for symbol in symbols if symbol.offset <= offset), default=None)
        assert before == ((symbol := table.preceding(offset)) and symbol.offset)


def test_a_mistyped_name_gets_a_suggestion(size):
    table = table_of([Export(name, 16 * number) for number, name in enumerate(NAMES, 1)])
    for name in ("thraed_read", "thread_raed"):
        assert table.suggestion(name) == " Did you mean 'thread_read'?"


def test_a_bulk_search_misses_no_row():
    rng = random.Random(3)
    names = ["".join(rng.choices("abAB_", k=rng.randrange(30))) for _ in range(1000)]
    text = "\0".join([*names, ""])
    starts = [0, *accumulate(len(name) + 1 for name in names)][:-1] + rng.sample(range(len(text)), 200)
    stored = [text[start : text.index("\0", start)].lower() for start in starts]
    search = BulkSearch(text.encode(), starts)
    for name in filter(None, [*stored[:300], stored[999]]):
        words = [name[: rng.randint(1, 12)], name[-rng.randint(1, 12) :]]
        fitting = [row for row in sorted(search.rows_with(words)) if all(word in stored[row] for word in words)]
        assert fitting == [row for row, other in enumerate(stored) if all(word in other for word in words)], words
    assert search.rows_with(["nothing_like_it"]) == []
    for name in (name for name in stored[:300] if len(name) > 9):
        for word in (name[2:9], name, name[1:8]):  # the first search serves the second, and must not serve the third
            fitting = [row for row in sorted(search.rows_with([word])) if word in stored[row]]
            assert fitting == [row for row, other in enumerate(stored) if word in other], word


@pytest.mark.parametrize("arch", [X64, X86], ids=["x64", "x86"])
def test_reaching_an_address_is_decoding_up_to_it(arch):
    rng = random.Random(4)
    whole = [b"\x90", b"\xe8\1\2\3\4", b"\x0f\x1f\x44\0\0", b"\x66" * 6 + b"\x0f\x1f\x84\0\0\0\0\0"]
    code = b"".join(rng.choices(whole, k=1500)) + rng.randbytes(500) + b"\xe8\0"

    def read(address, size):
        return code[address : address + size]

    for start in (0, *rng.sample(range(len(code) - 600, len(code)), 10)):
        valid = [each for each in flow.decode(read, start, arch) if not each.is_invalid]
        over = {place: each.ip for each in valid for place in range(each.ip, each.next_ip)}
        near_ends = [*range(3990, 4020), *range(len(code) - 520, len(code) + 2, 7)]
        for address in (place for place in (start, *near_ends) if place >= start):
            found = flow.reaching(read, start, address, arch)
            assert (found and found.ip) == over.get(address), (start, address)


def test_a_variable_inside_a_function_is_named_and_damage_is_survived(tmp_path):
    fields = struct.pack("<HIIH", 0x110C, 0, 0x500, 1) + b"calls\0"
    static, other = struct.pack("<H", len(fields)) + fields, struct.pack("<HH4x", 6, 0x1012)
    compiland = pdb_files.Compiland().function("plain", 0x10, 8, [], other)
    compiland.function("counting", 0x20, 9, [], other, static).function("last", 0x30, 7, [])
    path, wanted = tmp_path / "game.pdb", CodeView.of(pdb_files.code_view())
    path.write_bytes(pdb_files.pdb(compiland))
    found = [(row.name, row.offset - pdb_files.CODE, row.size) for row in symbols_in(path, wanted, X64)]
    assert found == [("plain", 0x10, 8), ("counting", 0x20, 9), ("calls", 0x500, 0), ("last", 0x30, 7)]

    rng, whole = random.Random(5), compiland.symbols
    for _ in range(100):
        place = rng.randrange(len(whole))
        compiland.symbols = whole[:place] + rng.randbytes(1) + whole[place + 1 :]
        path.write_bytes(pdb_files.pdb(compiland))
        assert len(symbols_in(path, wanted, X64)) <= len(found)
