"""Finds the arguments and local variables that can be seen at an address."""

from collections.abc import Iterator
from functools import cache, lru_cache, partial

from memscope_mcp.errors import MemscopeError
from memscope_mcp.formats.dwarf import constants as dw
from memscope_mcp.formats.dwarf.call_sites import DwarfCallSites, FunctionCalls
from memscope_mcp.formats.dwarf.forms import UNIT_REFERENCES, Value
from memscope_mcp.formats.dwarf.location_lists import expression_at
from memscope_mcp.formats.dwarf.locations import Locations, reading
from memscope_mcp.formats.dwarf.ranges import ranges_of
from memscope_mcp.formats.dwarf.units import Entry, Unit
from memscope_mcp.formats.locals import FrameState, Local, Piece, Scopes, optimized_out, unknown

_VARIABLES = {dw.TAG_VARIABLE, dw.TAG_FORMAL_PARAMETER}
# These have variables or parameters that are not those of the scope around them.
_OTHER_OWNERS = {dw.TAG_SUBPROGRAM, dw.TAG_INLINED_SUBROUTINE, dw.TAG_SUBROUTINE_TYPE}
_OTHER_OWNERS |= {dw.TAG_STRUCTURE_TYPE, dw.TAG_CLASS_TYPE, dw.TAG_UNION_TYPE}
_WALKED = _VARIABLES | _OTHER_OWNERS | {dw.TAG_LEXICAL_BLOCK}
_ALIASES = {dw.TAG_TYPEDEF, dw.TAG_CONST_TYPE, dw.TAG_VOLATILE_TYPE}
_NUMBER_FORMS = {dw.FORM_DATA1, dw.FORM_DATA2, dw.FORM_DATA4, dw.FORM_DATA8, dw.FORM_DATA16}
_NUMBER_FORMS |= {dw.FORM_SDATA, dw.FORM_UDATA, dw.FORM_IMPLICIT_CONST}
_DEEPEST = 200  # of blocks, and of types
_WIDEST_CONSTANT = 16
_TREES_KEPT = 512

_Tree = dict[int, list[tuple[int, int]]]  # the offset and the tag of each child, by the offset of its parent


class LocalFinder:
    """`link_base` is the address that DWARF has for the module's base."""

    def __init__(self, link_base: int) -> None:
        self._link_base = link_base
        self._tree = lru_cache(_TREES_KEPT)(_tree)
        self._calls = lru_cache(_TREES_KEPT)(lambda unit, offset: FunctionCalls(unit.entry_at(offset), link_base))

    def at(self, calls: list[Entry], address: int) -> Scopes:
        """`calls` has the inlined calls that the address lies in, innermost first, and then their function."""
        with reading():
            function = calls[-1]
            place = _Place(function, address, self._link_base)
            scopes = []
            for call in calls:
                variables = list(self._variables(call, address))
                place.variables += [entry for _, entry in variables]
                scopes.append([local for depth, entry in variables if (local := place.local(entry, depth, call))])
            call_sites = DwarfCallSites(self._calls(function.unit, function.offset), address, place.locations)
            return Scopes(ranges_of(function)[0][0] - self._link_base, scopes, call_sites)

    def _variables(self, call: Entry, address: int) -> Iterator[tuple[int, Entry]]:
        """Yield those of a function or an inlined call, and of its blocks around the address, each with its depth."""
        unit, tree, scope = call.unit, self._tree(call.unit, call.offset), call
        for depth in range(_DEEPEST):
            children = tree.get(scope.offset, [])
            own = [unit.entry_at(offset) for offset, tag in children if tag in _VARIABLES]
            yield from ((depth, entry) for entry in (*own, *self._left_in_origin(scope, own)))
            blocks = (unit.entry_at(offset) for offset, tag in children if tag == dw.TAG_LEXICAL_BLOCK)
            if not (inner := next((block for block in blocks if _covers(block, address)), None)):
                return
            scope = inner

    def _left_in_origin(self, scope: Entry, own: list[Entry]) -> list[Entry]:
        """Return the variables that only a scope's abstract origin lists: static ones, and those that were dropped."""
        if not (reference := scope.values.get(dw.AT_ABSTRACT_ORIGIN)):
            return []
        origin, names = scope.unit.referenced(reference), {_name(entry) for entry in own}
        children = self._tree(origin.unit, origin.offset).get(origin.offset, [])
        listed = (origin.unit.entry_at(offset) for offset, tag in children if tag in _VARIABLES)
        return [entry for entry in listed if _name(entry) not in names]


class _Place:
    """One address in one function."""

    def __init__(self, function: Entry, address: int, link_base: int) -> None:
        self.variables: list[Entry] = []
        self._function = function
        self._expression = cache(partial(expression_at, address=address))
        self._link_base = link_base

    def local(self, entry: Entry, depth: int, call: Entry) -> Local | None:
        """Return None for what has no name, and for an `extern` declaration."""
        if not (name := _name(entry)) or _with(entry, dw.AT_DECLARATION):
            return None
        location = entry.values.get(dw.AT_LOCATION)
        is_fixed = location is not None and isinstance(location.stored, bytes)
        is_stored = is_fixed and entry.tag == dw.TAG_FORMAL_PARAMETER and call is self._function
        typed = _with(entry, dw.AT_TYPE) or entry
        return Local(name, typed, partial(self._pieces, entry), is_stored, partial(self._counts, typed), depth)

    def _pieces(self, variable: Entry, state: FrameState) -> list[Piece]:
        with reading():
            for entry in variable.with_origins():
                if location := entry.values.get(dw.AT_LOCATION):
                    expression = self._expression(entry.unit, location)
                    return self.locations(entry.unit, state).pieces(expression)
                if constant := entry.values.get(dw.AT_CONST_VALUE):
                    return [Piece(_constant(constant))]
        return [Piece(optimized_out())]

    def locations(self, unit: Unit, state: FrameState) -> Locations:
        base = self._function.values.get(dw.AT_FRAME_BASE)
        frame_base = self._expression(self._function.unit, base) if base else b""
        return Locations(state, unit, frame_base, self._link_base)

    def _counts(self, typed: Entry, state: FrameState) -> list[int | None]:
        """Return the count of each dimension of an array, or None where it is not worked out as the program runs."""
        counts: list[int | None] = []
        with reading():
            for _ in range(_DEEPEST):
                if dw.AT_TYPE not in typed.values or typed.values[dw.AT_TYPE].form == dw.FORM_REF_SIG8:
                    break
                typed = typed.unit.referenced(typed.values[dw.AT_TYPE])
                if typed.tag == dw.TAG_ARRAY_TYPE:
                    dimensions = typed.unit.walk(typed.offset, {dw.TAG_SUBRANGE_TYPE})
                    counts += [self._count(typed.unit.entry_at(offset), state) for offset, _, _ in dimensions]
                elif typed.tag not in _ALIASES:
                    break
        return counts

    def _count(self, dimension: Entry, state: FrameState) -> int | None:
        is_count = dw.AT_COUNT in dimension.values
        bound = dimension.values.get(dw.AT_COUNT if is_count else dw.AT_UPPER_BOUND)
        if bound and isinstance(bound.stored, bytes):
            number = self.locations(dimension.unit, state).run(bound.stored, [])
        elif bound and bound.form in UNIT_REFERENCES:
            number = self._word_in(dimension.unit.referenced(bound), state)
        else:
            return None
        return number if is_count else (number + 1) % state.arch.address_limit

    def _word_in(self, variable: Entry, state: FrameState) -> int:
        """Return the value of a variable that the compiler has made for an array's size."""
        instances = (entry for entry in self.variables if variable in entry.with_origins())
        pieces, size = self._pieces(next(instances, variable), state), state.arch.pointer_size
        if len(pieces) != 1 or isinstance(content := pieces[0].content, MemscopeError):
            raise unknown("The array's length is not known here.")
        return int.from_bytes(content[:size] if isinstance(content, bytes) else state.read(content, size), "little")


def _tree(unit: Unit, top: int) -> _Tree:
    tree: _Tree = {}
    for offset, parent, abbreviation in unit.walk(top, _WALKED):
        if offset != top:
            tree.setdefault(parent, []).append((offset, abbreviation.tag))
    return tree


def _covers(block: Entry, address: int) -> bool:
    return any(start <= address < end for start, end in ranges_of(block))


def _with(entry: Entry, attribute: int) -> Entry | None:
    """Return the entry, or the first of its origins, that has an attribute."""
    return next((origin for origin in entry.with_origins() if attribute in origin.values), None)


def _name(entry: Entry) -> str:
    named = _with(entry, dw.AT_NAME)
    return named.text(dw.AT_NAME) if named else ""


def _constant(value: Value) -> bytes | MemscopeError:
    if isinstance(value.stored, bytes):
        return value.stored
    if isinstance(value.stored, str) or value.form not in _NUMBER_FORMS:
        return unknown("A constant text that is not in memory.")
    return (value.stored % (1 << 8 * _WIDEST_CONSTANT)).to_bytes(_WIDEST_CONSTANT, "little")
