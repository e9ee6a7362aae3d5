"""The readers of variables' places, on records that no compiler of the tests writes, and on damaged ones."""

import random
import struct
from contextlib import suppress

import pytest

from memscope_mcp.arch.architecture import X64
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.formats.dwarf.locals import LocalFinder
from memscope_mcp.formats.dwarf.locator import Locator
from memscope_mcp.formats.dwarf.sections import Sections
from memscope_mcp.formats.dwarf.units import Units
from memscope_mcp.formats.pdb.file import Address, reading
from memscope_mcp.formats.pdb.locals import ProcedureLocals
from memscope_mcp.program.names.file_search import opened
from memscope_mcp.settings import Settings
from tests.support.child import PROGRAMS, WINDOWS
from tests.support.marks import needs_x64
from tests.support.pdb_files import inlined

RCX, RBX, RSP, XMM0, INT = 330, 329, 335, 154, 0x74
START, STACK = 0x100, 0x5000


class State:
    """Each register holds its own number, and the frame is at `STACK`."""

    arch = X64

    def register(self, name):
        return X64.registers.index(name)

    entry_value = register

    def frame_register(self, name):
        return STACK

    def cfa(self):
        return STACK

    virtual_frame = cfa

    def static_address(self, offset):
        return offset

    def read(self, address, size):
        return bytes(size)


def record(kind, layout, *values, name=None):
    payload = struct.pack(f"<{layout}", *values) + (name.encode() + b"\0" if name else b"")
    return struct.pack("<HH", len(payload) + 2, kind) + payload


def local(name, *ranges, flags=0):
    return record(0x113E, "IH", INT, flags, name=name) + b"".join(ranges)


def in_register(register, start, size, *gaps, attributes=0):
    return record(0x1141, f"HHIHH{len(gaps)}H", register, attributes, START + start, 1, size, *gaps)


def whole_scope(offset):
    return record(0x1144, "i", offset)


FRAME = record(0x1012, "22xI", 1 << 14 | 1 << 16)
PROCEDURE = b"".join(
    [
        local("moved", in_register(RCX, 0, 4), in_register(RBX, 4, 20, 6, 2), whole_scope(64), flags=1),
        local("doubtful", in_register(RBX, 0, 30, attributes=1)),
        local("buffer", whole_scope(32)),
        local("first", whole_scope(48)),
        local("second", whole_scope(48)),
        local("$T1", whole_scope(56)),
        local("real", in_register(XMM0, 0, 30)),
        record(0x1103, "IIIIH", 0, 0, 4, START + 4, 1),
        record(0x1111, "iIH", 40, INT, RSP, name="inner"),
        record(0x0006, ""),
        inlined(0x1000, "0C0410", local("own", in_register(RBX, 16, 4))),
        FRAME,
        record(0x1111, "iIH", 64, INT, RSP, name="moved"),
        record(0x1107, "IHh", INT, 0x8001, -12, name="limit"),
        record(0x110C, "IIH", INT, 0x900, 1, name="f::calls"),
    ]
)


def places_at(offset, records=PROCEDURE):
    def shown(content):
        if isinstance(content, MemscopeError):
            return content.error
        return content if isinstance(content, int) else int.from_bytes(content, "little", signed=True)

    with reading():
        calls = ProcedureLocals(records, lambda address: address.offset).at(Address(1, START + offset), 0, offset)
    return [[(each.name, *(shown(piece.content) for piece in each.pieces(State()))) for each in call] for call in calls]


def test_a_pdb_gives_each_variable_its_place():
    assert places_at(0) == [
        [
            ("moved", 1),
            ("doubtful", Code.OPTIMIZED_OUT),
            ("buffer", STACK + 32),
            ("first", Code.VALUE_UNKNOWN),
            ("second", Code.VALUE_UNKNOWN),
            ("real", Code.VALUE_UNKNOWN),
            ("limit", -12),
            ("calls", 0x900),
        ]
    ]
    assert places_at(4)[0][-1] == ("inner", STACK + 40)
    assert places_at(16)[0] == [("own", 3)]


@pytest.mark.parametrize(
    ("offset", "place"), [(3, 1), (4, 3), (10, Code.OPTIMIZED_OUT), (12, 3), (24, Code.OPTIMIZED_OUT)]
)
def test_an_argument_is_never_taken_from_a_home_slot_that_msvc_only_lists(offset, place):
    assert [row for row in places_at(offset)[-1] if row[0] == "moved"] == [("moved", place)]


def test_a_place_for_the_whole_function_may_be_that_of_any_block():
    (variables,) = ProcedureLocals(PROCEDURE, lambda address: address.offset).at(Address(1, START + 4), 0, 4)
    assert [each.name for each in variables if each.may_be_stale] == ["buffer"]


def test_a_structure_is_at_its_home_while_no_field_is_in_a_register():
    field = record(0x1143, "HHIIHH", RBX, 0, 8, START, 1, 4)
    assert [places_at(offset, local("map", field, whole_scope(32)) + FRAME) for offset in (0, 4)] == [
        [[("map", 3)]],
        [[("map", STACK + 32)]],
    ]


def damaged(data, chance, count):
    data = bytearray(data)
    for _ in range(count):
        data[chance.randrange(len(data))] = chance.randrange(256)
    return bytes(data)


def test_damaged_pdb_records_raise_only_our_error():
    chance, survivors = random.Random(1), 0
    for _ in range(1500):
        with suppress(MemscopeError):
            survivors += bool(places_at(chance.randrange(24), damaged(PROCEDURE, chance, 3)))
    assert 0 < survivors < 1500


@needs_x64
@pytest.mark.parametrize("kind", ["v4", "v5"])
def test_damaged_dwarf_raises_only_our_error(kind):
    chance, read = random.Random(2), Sections.of_pe if WINDOWS else Sections.of_elf
    with opened(PROGRAMS / "dwarf" / f"{kind}{'.dll' if WINDOWS else '.so'}") as file:
        sections = read(file, Settings().max_symbol_file)
    locator, pieces = Locator(Units(sections)), []
    code = max(sections.code, key=len)[:1500]
    addresses = [address for address in code[::5] if len(locator.calls_at(address)) > 1]
    whole = {name: sections[name] for name in ("info", "loc" if kind == "v4" else "loclists")}
    for _ in range(150):
        name, address = chance.choice(list(whole)), chance.choice(addresses)
        calls = locator.calls_at(address)
        with pytest.MonkeyPatch.context() as patch, suppress(MemscopeError):
            own = whole[name][:4000]  # the library's unit comes first
            patch.setitem(sections._unpacked, name, damaged(own, chance, len(own) // 100) + whole[name][4000:])
            scopes = LocalFinder(0).at(calls, address)
            scopes.call_sites.tail_calls()
            scopes.call_sites.passed(State(), "rdi")
            for variable in (each for call in scopes.calls for each in call):
                pieces += variable.pieces(State())
                variable.counts(State())
    assert pieces
