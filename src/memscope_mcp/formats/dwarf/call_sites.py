"""Reads what a function passes in its calls, from which the callee's lost arguments can be worked out again."""

from collections.abc import Callable
from functools import cached_property

from memscope_mcp.formats.dwarf import constants as dw
from memscope_mcp.formats.dwarf.locations import Locations, reading, register_in
from memscope_mcp.formats.dwarf.units import Entry, Unit
from memscope_mcp.formats.frame_rules import DWARF_REGISTERS
from memscope_mcp.formats.locals import FrameState

# Each pair is DWARF 5's number, and that of GCC's earlier extension.
_TAG_SITE, _TAG_PARAMETER = (0x48, 0x4109), (0x49, 0x410A)
_AT_RETURN_PC, _AT_VALUE, _AT_TARGET = (0x7D, dw.AT_LOW_PC), (0x7E, 0x2111), (0x83, 0x2113)
_AT_TAIL_CALL, _AT_ALL_CALLS, _AT_ALL_TAIL_CALLS = (0x82, 0x2115), (0x7A, 0x2117), (0x7C, 0x2116)


class FunctionCalls:
    """The calls of one function."""

    def __init__(self, function: Entry, link_base: int) -> None:
        self._function = function
        self._link_base = link_base

    @cached_property
    def _sites(self) -> list[Entry]:
        unit = self._function.unit
        return [unit.entry_at(offset) for offset, _, _ in unit.walk(self._function.offset, set(_TAG_SITE))]

    @cached_property
    def tail_calls(self) -> list[int] | None:
        ends = [
            end - self._link_base for end, site in self.by_return_address.items() if _attribute(site, _AT_TAIL_CALL)
        ]
        count = sum(bool(_attribute(site, _AT_TAIL_CALL)) for site in self._sites)  # Clang gives them no return address
        lists_all = _attribute(self._function, (*_AT_ALL_CALLS, *_AT_ALL_TAIL_CALLS))
        return ends if lists_all and len(ends) == count else None

    @cached_property
    def by_return_address(self) -> dict[int, Entry]:
        sites = ((site, _attribute(site, _AT_RETURN_PC)) for site in self._sites)
        return {site.unit.address(site.values[attribute]): site for site, attribute in sites if attribute}


class DwarfCallSites:
    """A `CallSites`. `locations` gives the evaluator for a frame that is at `address`, the last byte of its call."""

    def __init__(self, calls: FunctionCalls, address: int, locations: Callable[[Unit, FrameState], Locations]) -> None:
        self._calls = calls
        self._return_address = address + 1
        self._locations = locations

    def tail_calls(self) -> list[int] | None:
        with reading():
            return self._calls.tail_calls

    def target(self, state: FrameState) -> int | None:
        with reading():
            site = self._calls.by_return_address.get(self._return_address)
            return self._evaluated(site, _AT_TARGET, state) if site else None

    def passed(self, state: FrameState, register: str) -> int | None:
        with reading():
            if not (site := self._calls.by_return_address.get(self._return_address)):
                return None
            number = DWARF_REGISTERS[state.arch].index(register)
            for offset, _, _ in site.unit.walk(site.offset, set(_TAG_PARAMETER)):
                parameter = site.unit.entry_at(offset)
                place = parameter.values.get(dw.AT_LOCATION)
                if place and isinstance(place.stored, bytes) and register_in(place.stored) == number:
                    return self._evaluated(parameter, _AT_VALUE, state)
        return None

    def _evaluated(self, entry: Entry, attributes: tuple[int, ...], state: FrameState) -> int | None:
        attribute = _attribute(entry, attributes)
        if not attribute or not isinstance(expression := entry.values[attribute].stored, bytes):
            return None
        return self._locations(entry.unit, state).value(expression)


def _attribute(entry: Entry, attributes: tuple[int, ...]) -> int | None:
    return next((attribute for attribute in attributes if attribute in entry.values), None)
