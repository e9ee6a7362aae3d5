"""The whole tables of abbreviations, which types need for all units. Most abbreviations recur, and are parsed once."""

from memscope_mcp.formats.dwarf.abbreviations import Abbreviation, declarations
from memscope_mcp.formats.dwarf.cursor import Cursor
from memscope_mcp.formats.dwarf.forms import Encoding
from memscope_mcp.formats.dwarf.units import Unit
from memscope_mcp.formats.image import malformed


class Tables:
    """The tables of abbreviations of one module."""

    def __init__(self) -> None:
        self._prepared: dict[Encoding, dict[bytes, Abbreviation]] = {}
        self._tables: dict[tuple[int, int, Encoding], dict[int, Abbreviation]] = {}
        self._by_unit: dict[Unit, dict[int, Abbreviation]] = {}
        self._bytes_read: dict[int, int] = {}

    def of(self, unit: Unit) -> dict[int, Abbreviation]:
        """Return a unit's abbreviations by their codes."""
        if unit not in self._by_unit:
            key = id(unit.sections), unit.abbreviations_at, unit.encoding
            if key not in self._tables:
                self._tables[key] = self._read(unit)
            self._by_unit[unit] = self._tables[key]
        return self._by_unit[unit]

    def children(self, unit: Unit, parent: int) -> list[tuple[int, int, Abbreviation]]:
        """Return each entry directly in another: its offset, where its attributes begin, and its abbreviation."""
        data, table, position, depth, found = unit.data, self.of(unit), parent, 0, []
        while position < unit.end:
            offset, code = position, data[position]
            position += 1
            if code >= 0x80:
                cursor = Cursor(data, offset)
                code, position = cursor.unsigned(), cursor.position
            if code:
                abbreviation = table[code]
                if depth == 1:
                    found.append((offset, position, abbreviation))
                if abbreviation.varying:
                    position = abbreviation.skip_varying(data, position)
                position += abbreviation.last_bytes
                if abbreviation.has_children and depth and abbreviation.ends_with_sibling:
                    position = unit.sibling_before(position)
                elif abbreviation.has_children:
                    depth += 1
            else:
                depth -= 1
            if depth <= 0:
                return found
        raise malformed("an entry runs past the end of its unit")

    def _read(self, unit: Unit) -> dict[int, Abbreviation]:
        section, position = unit.sections["abbrev"], unit.abbreviations_at
        prepared, table = self._prepared.setdefault(unit.encoding, {}), {}
        for code, declaration, position in declarations(section, unit.abbreviations_at):  # noqa: B007
            if declaration not in prepared:
                parsed = Abbreviation(declaration, unit.encoding)
                if len(parsed.forms) < len(parsed.attributes):
                    raise malformed("an abbreviation has the same attribute twice")
                prepared[declaration] = parsed
            table[code] = prepared[declaration]
        total = self._bytes_read.get(id(section), 0) + position - unit.abbreviations_at
        self._bytes_read[id(section)] = total
        if total > 4 * len(section):  # one table can serve units of several encodings
            raise malformed("the tables of abbreviations overlap")
        return table
