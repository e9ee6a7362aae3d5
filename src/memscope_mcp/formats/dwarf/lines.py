"""A unit's table in `.debug_line`, which is stored as a program that gives a file and a line for each address."""

import re
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from operator import length_hint
from typing import NamedTuple

from memscope_mcp.formats.dwarf import constants as dw
from memscope_mcp.formats.dwarf.cursor import LONGEST_NUMBER, Cursor
from memscope_mcp.formats.dwarf.forms import Value, fixed_sizes, read_value
from memscope_mcp.formats.dwarf.ranges import Range, RangeMap
from memscope_mcp.formats.dwarf.units import Unit
from memscope_mcp.formats.image import malformed

_ABSOLUTE = re.compile(r"[\\/]|[A-Za-z]:[\\/]")
_LAST_OPCODE = 255


class Line(NamedTuple):
    file: str
    line: int


class _Opcodes(NamedTuple):
    """What the header says about the program's instructions."""

    instruction_size: int
    line_base: int
    line_range: int
    first_special: int  # from here on, one byte advances both the address and the line, and adds a row
    argument_counts: bytes  # of the others, from opcode 1


@lru_cache(8)
def _advances(opcodes: _Opcodes) -> list[tuple[int, int]]:
    """Return what each special opcode adds to the address and to the line."""
    parts = (divmod(opcode - opcodes.first_special, opcodes.line_range) for opcode in range(_LAST_OPCODE + 1))
    return [(steps * opcodes.instruction_size, opcodes.line_base + lines) for steps, lines in parts]


class _Sequence(NamedTuple):
    """The rows for one stretch of code."""

    start: int
    end: int
    addresses: "array[int]"
    files: "array[int]"
    lines: "array[int]"


class LineTable:
    """`compiled_in` is the compiler's working folder, from which the paths of DWARF 2 to 4 count."""

    def __init__(self, unit: Unit, compiled_in: str, *, has_rows: bool = True) -> None:
        self._unit = unit
        self._has_rows = has_rows  # or else only its files are wanted
        self._folders = [compiled_in]
        self._files: list[tuple[int, str] | None] = []  # each name after the number of its folder
        self._sequences: list[_Sequence] = []
        if dw.AT_STMT_LIST in unit.root.values:
            self._read(Cursor(unit.sections["line"], unit.root.number(dw.AT_STMT_LIST)))
        self._map = RangeMap((row.start, row.end, index) for index, row in enumerate(self._sequences))

    def ranges(self) -> list[Range]:
        return [(row.start, row.end) for row in self._sequences]

    def at(self, address: int) -> Line | None:
        """Return the line of the code at an address.

        Where the linker has folded equal functions into one, this is the line of the first.
        """
        if not (indexes := self._map.at(address)):
            return None
        sequence = self._sequences[indexes[0]]
        row = bisect_right(sequence.addresses, address) - 1
        return Line(self.file(sequence.files[row]), sequence.lines[row])

    def file(self, number: int) -> str:
        """Return a file's path, which is empty for the number that means no file."""
        if number >= len(self._files):
            raise malformed(f"a line is in file {number}, which its table lacks")
        if not (row := self._files[number]):
            return ""
        folder, name = row
        path = _joined(self._folders[folder], name)
        return _joined(self._folders[0], path) if folder else path

    def _read(self, cursor: Cursor) -> None:
        end, offset_size = cursor.table_length()
        version = cursor.number(2)
        if not 2 <= version <= 5:
            raise malformed(f"a table of lines has version {version}, and only 2 to 5 are known")
        if version == 5:
            cursor.take(2)  # the sizes of an address and of a segment
        header_size = cursor.number(offset_size)
        program = cursor.position + header_size
        instruction_size = cursor.byte()
        cursor.take(2 if version >= 4 else 1)  # operations in an instruction, and whether rows start as statements
        line_base, line_range, first_special = int.from_bytes(cursor.take(1), signed=True), cursor.byte(), cursor.byte()
        if not line_range or not first_special or program > end:
            raise malformed("a table of lines has an impossible header")
        opcodes = _Opcodes(instruction_size, line_base, line_range, first_special, cursor.take(first_special - 1))
        if version == 5:
            sizes = fixed_sizes(self._unit.encoding._replace(offset_size=offset_size))
            self._folders = [name for _, name in self._read_paths(cursor, sizes)]
            self._files = [*self._read_paths(cursor, sizes)]
        else:
            self._read_old_paths(cursor)
        if self._has_rows:
            self._run(iter(cursor.data[program:end]), opcodes)

    def _read_paths(self, cursor: Cursor, sizes: dict[int, int]) -> list[tuple[int, str]]:
        columns = [(cursor.unsigned(), cursor.unsigned()) for _ in range(cursor.byte())]
        paths = []
        for _ in range(cursor.unsigned()):
            row = {content: read_value(cursor, form, sizes) for content, form in columns}
            if dw.LNCT_PATH not in row:
                raise malformed("a table of lines has a file without a name")
            folder = row.get(dw.LNCT_DIRECTORY_INDEX, Value(dw.FORM_UDATA, 0))
            paths.append((folder.number, self._unit.text(row[dw.LNCT_PATH])))
        return paths

    def _read_old_paths(self, cursor: Cursor) -> None:
        while folder := cursor.text():
            self._folders.append(folder)
        self._files.append(None)  # they count from 1, and 0 means none
        while name := cursor.text():
            self._add_old_file(cursor, name)

    def _add_old_file(self, cursor: Cursor, name: str) -> None:
        folder, _time, _size = cursor.unsigned(), cursor.unsigned(), cursor.unsigned()
        self._files.append((folder, name))

    def _run(self, program: Iterator[int], opcodes: _Opcodes) -> None:  # noqa: C901 (a branch an opcode)
        """Run the program, and keep its sequences. It takes its bytes from an iterator, which is faster than a cursor.

        The opcodes are tested for in the order of their frequency.
        """
        step, _, _, first_special, argument_counts = opcodes
        advances = _advances(opcodes)
        files: dict[int, int] = {}  # by address; of several rows for one, the last is that of its instruction
        lines: dict[int, int] = {}
        address, file, line = 0, 1, 1
        for opcode in program:
            if opcode >= first_special:
                address_advance, line_advance = advances[opcode]
                address += address_advance
                line += line_advance
                files[address], lines[address] = file, line
            elif opcode == dw.LNS_SET_COLUMN:
                while next(program, 0) >= 0x80:
                    pass
            elif opcode == dw.LNS_NEGATE_STMT:
                pass
            elif opcode == dw.LNS_COPY:
                files[address], lines[address] = file, line
            elif opcode == dw.LNS_ADVANCE_LINE:
                line += _number(program, is_signed=True)
            elif opcode == dw.LNS_SET_FILE:
                file = _number(program)
            elif opcode == dw.LNS_CONST_ADD_PC:
                address += advances[_LAST_OPCODE][0]
            elif opcode == dw.LNS_EXTENDED:
                size, kind = _number(program), next(program, 0)
                if kind == dw.LNE_SET_DISCRIMINATOR and size == 2:  # frequent, and unused
                    next(program, 0)
                    continue
                argument = _take(program, size - 1)
                if kind == dw.LNE_END_SEQUENCE:
                    self._keep(files, lines, address)
                    files, lines, address, file, line = {}, {}, 0, 1, 1
                elif kind == dw.LNE_SET_ADDRESS:
                    address = int.from_bytes(argument, "little")
                elif kind == dw.LNE_DEFINE_FILE:
                    definition = Cursor(argument)
                    self._add_old_file(definition, definition.text())
            elif opcode == dw.LNS_ADVANCE_PC:
                address += _number(program) * step
            elif opcode == dw.LNS_FIXED_ADVANCE_PC:
                address += int.from_bytes(_take(program, 2), "little")
            else:
                for _ in range(argument_counts[opcode - 1]):
                    _number(program)
        if lines:
            raise malformed("a table of lines ends in the middle of a sequence")

    def _keep(self, files: dict[int, int], lines: dict[int, int], end: int) -> None:
        """Keep a sequence's rows, unless its code was discarded."""
        if not lines or not self._unit.sections.is_code(next(iter(lines))):
            return
        addresses = sorted(lines)
        its_files = array("I", [files[address] for address in addresses])
        its_lines = array("I", [lines[address] & 0xFFFFFFFF for address in addresses])  # Clang lets them wrap round
        self._sequences.append(_Sequence(addresses[0], end, array("Q", addresses), its_files, its_lines))


def _number(program: Iterator[int], is_signed: bool = False) -> int:
    """Read a number in LEB128."""
    value, bits = next(program, 0x80), 7
    if value < 0x80:
        return value - 0x80 if is_signed and value & 0x40 else value
    value &= 0x7F
    for byte in program:
        value |= (byte & 0x7F) << bits
        bits += 7
        if byte < 0x80:
            return value - (1 << bits) if is_signed and byte & 0x40 else value
        if bits >= LONGEST_NUMBER:
            break
    raise malformed("a number has no end")


def _take(program: Iterator[int], size: int) -> bytes:
    if not 0 <= size <= length_hint(program):
        raise malformed("an instruction does not fit in its table of lines")
    return bytes(islice(program, size))


def _joined(folder: str, path: str) -> str:
    if not folder or _ABSOLUTE.match(path):
        return path
    separator = "\\" if "\\" in folder and "/" not in folder else "/"
    return folder.removesuffix(separator) + separator + path.removeprefix("./")
