"""The calls that the compiler has inlined into a unit's functions."""

from functools import cached_property
from typing import NamedTuple

from memscope_mcp.formats.dwarf import constants as dw
from memscope_mcp.formats.dwarf.function_names import FunctionNames
from memscope_mcp.formats.dwarf.ranges import RangeMap, ranges_at
from memscope_mcp.formats.dwarf.units import Entry, Unit


class InlinedCall(NamedTuple):
    name: str  # of the function that was inlined
    file: int | None  # of the call, by its number in the unit's table of lines
    line: int


class _Function(NamedTuple):
    """The calls that were inlined into one function, each by the offset of its entry."""

    calls: RangeMap
    callers: dict[int, int]  # the inlined call that each lies in, or 0


class Inlining:
    """Lists a unit's functions, and reads each when an address in it is asked about."""

    def __init__(self, unit: Unit, names: FunctionNames) -> None:
        self._unit = unit
        self._names = names
        self._functions: dict[int, _Function] = {}
        self._calls: dict[int, InlinedCall] = {}

    def at(self, address: int) -> list[InlinedCall]:
        """Return the inlined calls that an address lies in, innermost first."""
        offsets = self.entries_at(address)[:-1]
        for offset in offsets:
            if offset not in self._calls:
                self._calls[offset] = self._call_of(self._unit.entry_at(offset))
        return [self._calls[offset] for offset in offsets]

    def entries_at(self, address: int) -> list[int]:
        """Return the offsets of those calls' entries, and then that of the function's; none outside functions."""
        if not (offsets := self._outer_functions.at(address) or self._all_functions.at(address)):
            return []
        if offsets[0] not in self._functions:
            self._functions[offsets[0]] = self._read_function(offsets[0])
        function, calls = self._functions[offsets[0]], []
        offset = max(function.calls.at(address), default=0)  # an entry comes after those that it lies in
        while offset:
            calls.append(offset)
            offset = function.callers[offset]
        return [*calls, offsets[0]]

    @cached_property
    def _outer_functions(self) -> RangeMap:
        """Those that are not declared in another, as lambdas are. They take a fraction of the time to find."""
        return self._function_map(is_shallow=True)

    @cached_property
    def _all_functions(self) -> RangeMap:
        return self._function_map(is_shallow=False)

    def _function_map(self, *, is_shallow: bool) -> RangeMap:
        unit, rows = self._unit, []
        for offset, _, abbreviation in unit.walk(unit.root_offset, {dw.TAG_SUBPROGRAM}, is_shallow=is_shallow):
            if abbreviation.has_code:
                rows += [(start, end, offset) for start, end in ranges_at(unit, offset)]
        return RangeMap(rows)

    def _read_function(self, top: int) -> _Function:
        ranges: list[tuple[int, int, int]] = []
        callers: dict[int, int] = {}
        for offset, parent, abbreviation in self._unit.walk(top, {dw.TAG_SUBPROGRAM, dw.TAG_INLINED_SUBROUTINE}):
            # A function that is only declared in this one, such as a lambda, has code and calls of its own.
            if abbreviation.tag == dw.TAG_INLINED_SUBROUTINE and (parent == top or parent in callers):
                callers[offset] = 0 if parent == top else parent
                ranges += [(start, end, offset) for start, end in ranges_at(self._unit, offset)]
        return _Function(RangeMap(ranges), callers)

    def _call_of(self, entry: Entry) -> InlinedCall:
        file = entry.number(dw.AT_CALL_FILE) if dw.AT_CALL_FILE in entry.values else None
        return InlinedCall(self._names.of(entry), file, entry.number(dw.AT_CALL_LINE))
