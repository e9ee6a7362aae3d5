"""Finds a procedure's arguments and local variables, and where each is at an address."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, NamedTuple

from purepdb import codeview

from memscope_mcp.formats.image import malformed
from memscope_mcp.formats.locals import FrameState, Local, Piece, optimized_out, unknown
from memscope_mcp.formats.pdb.annotations import stretches_in
from memscope_mcp.formats.pdb.file import Address
from memscope_mcp.formats.pdb.places import RANGE_KINDS, Places, in_register, only_slot, relative_to
from memscope_mcp.formats.pdb.procedures import ANNOTATION_OFFSETS, records_in
from memscope_mcp.formats.records import I32, U16, U32, At, layout_of

_ENDS = {codeview.S_END, codeview.S_INLINESITE_END}
_OTHER_SCOPES = {codeview.S_SEPCODE, codeview.S_THUNK32}
_WITHOUT_RANGES = {codeview.S_REGREL32, codeview.S_BPREL32, codeview.S_REGISTER}
_VARIABLES = _WITHOUT_RANGES | {codeview.S_LOCAL, codeview.S_LDATA32, codeview.S_LTHREAD32, codeview.S_CONSTANT}
_KINDS = frozenset(_VARIABLES | _ENDS | _OTHER_SCOPES | RANGE_KINDS | codeview.INLINE_SITE_KINDS)
_KINDS |= {codeview.S_BLOCK32, codeview.S_FRAMEPROC, codeview.S_FILESTATIC}
_IS_PARAMETER, _IS_GLOBAL_IN_REGISTER = 0x1, 0x600  # of `CV_LVARFLAGS`; the second is two flags
_EBP = 22
_SHARED_SLOT = "Its place is shared with another block's variable, and the PDB lists no blocks."
_FIRST_NUMERIC_LEAF = 0x8000
_NUMERIC_LEAVES = {0x8000: (1, True), 0x8001: (2, True), 0x8002: (2, False), 0x8003: (4, True), 0x8004: (4, False)}
_NUMERIC_LEAVES |= {0x8009: (8, True), 0x800A: (8, False)}  # each one's size, and whether it is signed


class _Typed(NamedTuple):
    """`LOCALSYM`, `REGSYM` and `CONSTSYM`."""

    type: U32
    number: U16  # the flags, the register or the value


class _RegisterRelative(NamedTuple):
    offset: I32
    type: U32
    register: U16


class _FrameRelative(NamedTuple):
    offset: I32
    type: U32


class _Data(NamedTuple):
    type: U32
    offset: U32
    segment: U16


class _Block(NamedTuple):
    size: Annotated[U32, At(8)]
    offset: U32
    segment: U16


@dataclass
class _Scope:
    """The procedure, or an inlined call or a block in it."""

    opening: codeview.RawRecord | None = None
    variables: list[tuple[codeview.RawRecord, list[codeview.RawRecord]]] = field(default_factory=list)  # with ranges
    inner: list["_Scope"] = field(default_factory=list)


class ProcedureLocals:
    """`offset_of` gives the offset from the module's base for an address of the PDB's."""

    def __init__(self, records: bytes, offset_of: Callable[[Address], int | None]) -> None:
        self._offset_of = offset_of
        self._frame = b""
        self._top = self._read(records)

    def at(self, address: Address, chunk: int, offset: int) -> list[list[Local]]:
        """Return those of each inlined call, innermost first, and then the procedure's. `offset` is in the chunk."""
        calls: list[list[Local]] = [[]]
        scope: _Scope | None = self._top
        places, depth = Places(self._frame, address), 0
        while scope:
            if scope.opening and scope.opening.kind in ANNOTATION_OFFSETS:
                calls.append([])
            calls[-1] += self._locals(scope, places, depth, is_inlined=len(calls) > 1)
            scope, depth = _inner_at(scope, address, chunk, offset), depth + 1
        return calls[::-1]

    def _read(self, records: bytes) -> _Scope:
        open_scopes = [_Scope()]
        ranges: list[codeview.RawRecord] = []
        for record in records_in(records, _KINDS):
            if record.kind in RANGE_KINDS:
                ranges.append(record)
                continue
            ranges = []
            if record.kind in _VARIABLES:
                open_scopes[-1].variables.append((record, ranges))
            elif record.kind == codeview.S_FRAMEPROC:
                self._frame = record.payload
            elif record.kind in _ENDS:
                if len(open_scopes) == 1:
                    raise malformed("a block ends that never began")
                open_scopes.pop()
            elif record.kind != codeview.S_FILESTATIC:
                open_scopes[-1].inner.append(scope := _Scope(record))
                open_scopes.append(scope)
        return open_scopes[0]

    def _locals(self, scope: _Scope, places: Places, depth: int, *, is_inlined: bool) -> Iterator[Local]:
        """In optimised code, MSVC lists no blocks, and repeats each argument at a place where it is seldom stored.

        So a variable whose place is given for all of the function may be that of any block.
        """
        with_ranges = {_name(record, _Typed) for record, _ in scope.variables if record.kind == codeview.S_LOCAL}
        slots = Counter(only_slot(ranges) for _, ranges in scope.variables)
        for record, ranges in scope.variables:
            if record.kind == codeview.S_LOCAL:
                local = _with_ranges(record, ranges, places, slots, is_inlined=is_inlined)
            elif record.kind not in _WITHOUT_RANGES:
                local = self._without_ranges(record)
            else:
                local = self._without_ranges(record)._replace(may_be_stale=bool(with_ranges) and not depth)
                if local.name in with_ranges:
                    continue
            if local and local.name:
                yield local._replace(depth=depth)

    def _without_ranges(self, record: codeview.RawRecord) -> Local:
        """Nothing says which of those on the stack are arguments."""
        if record.kind == codeview.S_REGREL32:
            offset, type_index, register = layout_of(_RegisterRelative).unpack(record.payload)
            return _whole(_name(record, _RegisterRelative), type_index, partial(relative_to, register, offset), True)
        if record.kind == codeview.S_BPREL32:
            offset, type_index = layout_of(_FrameRelative).unpack(record.payload)
            return _whole(_name(record, _FrameRelative), type_index, partial(relative_to, _EBP, offset), True)
        if record.kind == codeview.S_REGISTER:
            type_index, register = layout_of(_Typed).unpack(record.payload)
            return _whole(_name(record, _Typed), type_index, partial(in_register, register))
        if record.kind == codeview.S_CONSTANT:
            return _constant(record)
        data = layout_of(_Data).unpack(record.payload)
        name = _name(record, _Data).rpartition("::")[2]  # clang puts the function's name before it
        return _whole(name, data.type, partial(self._static_address, record.kind, data))

    def _static_address(self, kind: int, data: _Data, state: FrameState) -> int:
        if kind == codeview.S_LTHREAD32:
            raise unknown("Thread-local, and such variables are not read.")
        if (offset := self._offset_of(Address(data.segment, data.offset))) is None:
            raise optimized_out()
        return state.static_address(offset)


def _with_ranges(
    record: codeview.RawRecord,
    ranges: list[codeview.RawRecord],
    places: Places,
    slots: Counter[bytes | None],
    *,
    is_inlined: bool,
) -> Local | None:
    """`slots` counts the variables of its scope that have each place for all of the function."""
    type_index, flags = layout_of(_Typed).unpack(record.payload)
    name = _name(record, _Typed)
    if name.startswith("$") or flags & _IS_GLOBAL_IN_REGISTER:  # `$T1` is the compiler's own
        return None
    if (slot := only_slot(ranges)) and slots[slot] > 1:
        return Local(name, type_index, lambda _: [Piece(unknown(_SHARED_SLOT))])
    if flags & _IS_PARAMETER:
        pieces = partial(places.pieces, ranges, is_parameter=not is_inlined)
        return Local(name, type_index, pieces, not is_inlined and places.is_fixed(ranges))
    ranges = places.home_or_ranges(ranges)
    pieces = partial(places.pieces, ranges, is_parameter=False)
    return Local(name, type_index, pieces, may_be_stale=bool(only_slot(ranges)))


def _inner_at(scope: _Scope, address: Address, chunk: int, offset: int) -> _Scope | None:
    for inner in scope.inner:
        assert inner.opening
        kind, payload = inner.opening.kind, inner.opening.payload
        if kind in ANNOTATION_OFFSETS:
            stretches = stretches_in(payload[ANNOTATION_OFFSETS[kind] :])
            if any(stretch.chunk == chunk and stretch.start <= offset < stretch.end for stretch in stretches):
                return inner
        elif kind == codeview.S_BLOCK32:
            block = layout_of(_Block).unpack(payload)
            if block.segment == address.segment and 0 <= address.offset - block.offset < block.size:
                return inner
    return None


def _whole(name: str, type_index: int, place: Callable[[FrameState], int | bytes], is_stored: bool = False) -> Local:
    return Local(name, type_index, lambda state: [Piece(place(state))], is_stored)


def _constant(record: codeview.RawRecord) -> Local:
    type_index, value = layout_of(_Typed).unpack(record.payload)
    rest = record.payload[layout_of(_Typed).size :]
    if value >= _FIRST_NUMERIC_LEAF:
        if value not in _NUMERIC_LEAVES:
            return Local("", type_index, lambda _: [])
        size, is_signed = _NUMERIC_LEAVES[value]
        value, rest = int.from_bytes(rest[:size], "little", signed=is_signed), rest[size:]
    return _whole(_text(rest), type_index, lambda _: (value % (1 << 64)).to_bytes(8, "little"))


def _name(record: codeview.RawRecord, fixed_part: type[NamedTuple]) -> str:
    return _text(record.payload[layout_of(fixed_part).size :])


def _text(data: bytes) -> str:
    return data.partition(b"\0")[0].decode(errors="replace")
