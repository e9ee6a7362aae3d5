"""Reads an image's ECMA-335 tables, for what Mono's own structures lack: constants, and classes that are not loaded."""

import struct
from functools import cached_property
from itertools import accumulate

from memscope_mcp._contrib.managed.classes import Element
from memscope_mcp._contrib.managed.formulas import Formula
from memscope_mcp._contrib.mono.layout import MonoLayout
from memscope_mcp._contrib.mono.numbers import Numbers
from memscope_mcp._contrib.mono.pages import Pages
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.plugins.runtime import TargetView

TYPE_DEF, FIELD, METHOD_DEF, CONSTANT, NESTED_CLASS = 0x02, 0x04, 0x06, 0x0B, 0x29
_FIELD_LIST, _METHOD_LIST = 4, 5  # columns of TYPE_DEF
_CONSTANT_CODES = dict(enumerate("?HbBhHiIqQfd", Element.BOOLEAN))
_MAX_NESTING = 64
_MAX_TEXT = 1 << 17


class Table:
    """One table, read at once. Rows count from 1, as in a token."""

    def __init__(self, view: TargetView, info: int) -> None:
        """Mono's `MonoTableInfo` has a pointer, the rows and their size, and two bits for each column's size."""
        counts, columns = struct.unpack("<II", view.read(info + view.pointer_size, 8))
        self.rows, self._row_size = counts & 0xFFFFFF, counts >> 24
        sizes = [(columns >> 2 * index & 3) + 1 for index in range(min(columns >> 24, 12))]
        if self.rows and sum(sizes) != self._row_size:
            raise MemscopeError(Code.INVALID_IMAGE, "The columns of a metadata table do not fit its rows.")
        self._starts = [0, *accumulate(sizes)]
        self._data = view.read(view.pointer(info), self.rows * self._row_size) if self.rows else b""

    def cell(self, row: int, column: int) -> int:
        if not 1 <= row <= self.rows or column + 1 >= len(self._starts):
            raise MemscopeError(Code.INVALID_IMAGE, f"A metadata table has no row {row}. It is damaged.")
        start = (row - 1) * self._row_size
        return int.from_bytes(self._data[start + self._starts[column] : start + self._starts[column + 1]], "little")


class Metadata:
    """An image that the program has built as it ran has no rows."""

    def __init__(self, view: TargetView, layout: MonoLayout, image: int) -> None:
        self._view = view
        self._layout = layout
        self._image = image
        self._heaps = Pages(view)
        self._tables: dict[int, Table] = {}

    def table(self, number: int) -> Table:
        if number not in self._tables:
            self._tables[number] = Table(self._view, self._place("mono_image_get_table_info", number))
        return self._tables[number]

    def text(self, index: int) -> str:
        return self._heaps.text(self._strings + index)

    def members(self, token: int, table: int) -> range:
        """Return the rows of `FIELD` or `METHOD_DEF` that belong to the class of a token."""
        types, row = self.table(TYPE_DEF), token & 0xFFFFFF
        if not types.rows:
            return range(0)
        column, end = _FIELD_LIST if table == FIELD else _METHOD_LIST, self.table(table).rows + 1
        return range(types.cell(row, column), min(types.cell(row + 1, column), end) if row < types.rows else end)

    def constant(self, field: int) -> int | float | str | None:
        """Return the value of the constant in a row of `FIELD`."""
        if not (row := self._constant_rows.get(field)):
            return None
        constants = self.table(CONSTANT)
        element, data = constants.cell(row, 0), self.blob(constants.cell(row, 3))
        if element == Element.STRING:
            return data.decode("utf-16-le", errors="replace")
        code = _CONSTANT_CODES.get(element)
        return struct.unpack(f"<{code}", data)[0] if code and struct.calcsize(f"<{code}") == len(data) else None

    @cached_property
    def class_names(self) -> frozenset[str]:
        return frozenset(self.classes.values())

    @cached_property
    def classes(self) -> dict[int, str]:
        """The full names of all its classes, by row."""
        types, nested = self.table(TYPE_DEF), self.table(NESTED_CLASS)
        outer = {nested.cell(row, 0): nested.cell(row, 1) for row in range(1, nested.rows + 1)}
        names = {}
        for own in range(1, types.rows + 1):
            self._view.check()
            row, parts = own, [self.text(types.cell(own, 1))]
            while row in outer and len(parts) < _MAX_NESTING:
                row = outer[row]
                parts.insert(0, self.text(types.cell(row, 1)))
            names[own] = ".".join(filter(None, [self.text(types.cell(row, 2)), *parts]))
        return names

    @cached_property
    def _constant_rows(self) -> dict[int, int]:
        """The low two bits of a constant's owner are 0 for a field."""
        constants = self.table(CONSTANT)
        owners = ((constants.cell(row, 2), row) for row in range(1, constants.rows + 1))
        return {owner >> 2: row for owner, row in owners if not owner & 3}

    @cached_property
    def _strings(self) -> int:
        return self._place("mono_metadata_string_heap", 1) - 1

    @cached_property
    def _blobs(self) -> int:
        return self._place("mono_metadata_blob_heap", 1) - 1

    def blob(self, index: int) -> bytes:
        """A blob begins with its length, in one, two or four bytes."""
        start = self._blobs + index
        numbers = Numbers(self._heaps.read(start, 4))
        length = min(numbers.take(), _MAX_TEXT)
        return self._heaps.read(start + numbers.position, length)

    def _place(self, accessor: str, number: int) -> int:
        formula: Formula = self._layout.accessors.formula(accessor, None, number)
        return formula.value(self._view.read, [self._image])
