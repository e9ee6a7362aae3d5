"""Which addresses a unit or an entry covers."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from struct import Struct

from memscope_mcp.formats.dwarf import constants as dw
from memscope_mcp.formats.dwarf.cursor import Cursor
from memscope_mcp.formats.dwarf.forms import ADDRESS_INDEXES
from memscope_mcp.formats.dwarf.sections import Sections
from memscope_mcp.formats.dwarf.units import Entry, Unit
from memscope_mcp.formats.image import malformed

Range = tuple[int, int]  # a start and an end
_PAIRS = {4: Struct("<II"), 8: Struct("<QQ")}  # by the size of an address
_HEADERS = {4: Struct("<HIBB"), 8: Struct("<HQBB")}  # of a unit's part of `.debug_aranges`, by the size of an offset
_ATTRIBUTES = {dw.AT_RANGES, dw.AT_LOW_PC, dw.AT_HIGH_PC}


class RangeMap:
    """Finds the numbers that were given to the ranges around an address. Ranges may overlap."""

    def __init__(self, rows: Iterable[tuple[int, int, int]]) -> None:
        """Each row is a start, an end and a number."""
        self._rows = sorted(rows)
        self._starts = [start for start, _, _ in self._rows]
        self._furthest_ends = list(accumulate((end for _, end, _ in self._rows), max))

    def at(self, address: int) -> list[int]:
        """Return the numbers, the lowest first."""
        index, found = bisect_right(self._starts, address) - 1, []
        while index >= 0 and self._furthest_ends[index] > address:
            _, end, number = self._rows[index]
            if end > address:
                found.append(number)
            index -= 1
        return sorted(found)


def ranges_of(entry: Entry) -> list[Range]:
    """Return where an entry has code, without what the linker has discarded."""
    return _kept(entry.unit.sections, _recorded(entry))


def ranges_at(unit: Unit, offset: int) -> list[Range]:
    """Return `ranges_of` the entry at an offset, and read no more of it than that takes."""
    return ranges_of(unit.entry_at(offset, only=_ATTRIBUTES))


def ranges_by_unit(sections: Sections) -> dict[int, list[Range]]:
    """Return what `.debug_aranges` lists, by the offsets of units. Clang adds nothing to it."""
    cursor = Cursor(sections["aranges"])
    found: dict[int, list[Range]] = {}
    while cursor.position < len(cursor.data):
        start = cursor.position
        end, offset_size = cursor.table_length()
        header = _HEADERS[offset_size]
        version, unit, size, segment_size = header.unpack(cursor.take(header.size))
        if version != 2 or size not in (4, 8) or segment_size:
            raise malformed(".debug_aranges has an unknown header")
        cursor.position += (start - cursor.position) % (2 * size)
        room = max(end - cursor.position, 0)
        pairs = _PAIRS[size].iter_unpack(cursor.take(room - room % (2 * size)))
        found.setdefault(unit, []).extend(_kept(sections, [(low, low + length) for low, length in pairs]))
        cursor.position = end
    return found


def _kept(sections: Sections, ranges: Iterable[Range]) -> list[Range]:
    return [(start, end) for start, end in ranges if start < end and sections.is_code(start)]


def _recorded(entry: Entry) -> Iterable[Range]:
    unit, values = entry.unit, entry.values
    if listed := values.get(dw.AT_RANGES):
        base = base_address(unit)
        if unit.encoding.version < 5:
            return address_pairs(unit, Cursor(unit.sections["ranges"], listed.number), base)
        if listed.form != dw.FORM_RNGLISTX:
            return _range_list(unit, listed.number, base)
        table = unit.root.number(dw.AT_RNGLISTS_BASE)
        return _range_list(unit, table + unit.indexed_offset("rnglists", table, listed.number), base)
    if dw.AT_LOW_PC not in values or dw.AT_HIGH_PC not in values:
        return []
    low, high = unit.address(values[dw.AT_LOW_PC]), values[dw.AT_HIGH_PC]
    is_address = high.form == dw.FORM_ADDR or high.form in ADDRESS_INDEXES
    return [(low, unit.address(high) if is_address else low + high.number)]


def base_address(unit: Unit) -> int:
    """Return the address from which a unit's lists of ranges and of locations count at first."""
    values = unit.root.values
    return unit.address(values[dw.AT_LOW_PC]) if dw.AT_LOW_PC in values else 0


def address_pairs(unit: Unit, cursor: Cursor, base: int) -> Iterator[Range]:
    """Yield a list of DWARF 2 to 4. In `.debug_loc`, the caller reads the expression that follows each pair."""
    size = unit.encoding.address_size
    sets_base = (1 << 8 * size) - 1
    while True:
        start, end = cursor.number(size), cursor.number(size)
        if not start and not end:
            return
        if start == sets_base:
            base = end
        else:
            yield base + start, base + end


def _range_list(unit: Unit, offset: int, base: int) -> Iterator[Range]:
    """Yield a list in `.debug_rnglists`, which DWARF 5 uses."""
    cursor, size = Cursor(unit.sections["rnglists"], offset), unit.encoding.address_size
    while (kind := cursor.byte()) != dw.RLE_END_OF_LIST:
        if kind == dw.RLE_OFFSET_PAIR:
            yield base + cursor.unsigned(), base + cursor.unsigned()
        elif kind == dw.RLE_BASE_ADDRESS:
            base = cursor.number(size)
        elif kind == dw.RLE_BASE_ADDRESSX:
            base = unit.indexed_address(cursor.unsigned())
        elif kind == dw.RLE_START_END:
            yield cursor.number(size), cursor.number(size)
        elif kind == dw.RLE_STARTX_ENDX:
            yield unit.indexed_address(cursor.unsigned()), unit.indexed_address(cursor.unsigned())
        elif kind == dw.RLE_START_LENGTH:
            start = cursor.number(size)
            yield start, start + cursor.unsigned()
        elif kind == dw.RLE_STARTX_LENGTH:
            start = unit.indexed_address(cursor.unsigned())
            yield start, start + cursor.unsigned()
        else:
            raise malformed(f"a list of ranges has an item of the unknown kind {kind}")
