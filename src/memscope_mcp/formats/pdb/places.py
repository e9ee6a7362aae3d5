"""The `S_DEFRANGE_*` records, which say where a variable is over some of the code."""

import struct
from contextlib import suppress
from typing import Annotated, NamedTuple

from purepdb import codeview

from memscope_mcp.arch.architecture import X64, X86
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.formats.image import malformed
from memscope_mcp.formats.locals import FrameState, Piece, in_vector_register, optimized_out, unknown
from memscope_mcp.formats.pdb.file import Address
from memscope_mcp.formats.records import I32, U16, U32, At, layout_of


class _InRegister(NamedTuple):
    register: U16
    attributes: U16


class _FieldInRegister(NamedTuple):
    register: U16
    attributes: U16
    field_offset: U32  # in its lowest 12 bits


class _InFrame(NamedTuple):
    offset: I32


class _RegisterRelative(NamedTuple):
    register: U16
    flags: U16  # spilledUdtMember:1, padding:3, offsetParent:12
    offset: I32


class _Range(NamedTuple):
    offset: U32
    segment: U16
    size: U16


class _Gap(NamedTuple):
    start: U16  # in its range
    size: U16


class _FrameProcedure(NamedTuple):
    flags: Annotated[bytes, "4s", At(22)]


_HEADS: dict[int, type[NamedTuple]] = {
    codeview.S_DEFRANGE_REGISTER: _InRegister,
    codeview.S_DEFRANGE_SUBFIELD_REGISTER: _FieldInRegister,
    codeview.S_DEFRANGE_FRAMEPOINTER_REL: _InFrame,
    codeview.S_DEFRANGE_REGISTER_REL: _RegisterRelative,
}
_WHOLE_SCOPE = codeview.S_DEFRANGE_FRAMEPOINTER_REL_FULL_SCOPE
RANGE_KINDS = {*_HEADS, _WHOLE_SCOPE}
_ON_SOME_PATHS = 0x1  # of `attributes`: on other ways to this code, the register has something else
_FIELD_OFFSET_MASK = 0xFFF
_BASE_OF_LOCALS, _BASE_OF_PARAMETERS = 14, 16  # the shifts of two bits each in the frame's flags

# The numbers of registers are those of cvconst.h.
_VFRAME = 30006
_FRAME_BASES = {X64: (None, 335, 334, 341), X86: (None, _VFRAME, 22, 20)}  # rsp, rbp and r13; ebp and ebx


def _parts_of_registers() -> dict[int, tuple[int, slice]]:
    """Return each general register's place in `Architecture.registers`, and which of its bytes a number means."""
    low_eight, high_eight = range(8), range(8, 16)
    runs = [
        (1, range(4), slice(1)),
        (5, range(4), slice(1, 2)),
        (9, low_eight, slice(2)),
        (17, low_eight, slice(4)),
        (324, (6, 7, 5, 4), slice(1)),
        (328, (0, 3, 1, 2, 6, 7, 5, 4, *high_eight), slice(8)),
        (344, high_eight, slice(1)),
        (352, high_eight, slice(2)),
        (360, high_eight, slice(4)),
    ]
    return {first + step: (index, part) for first, indexes, part in runs for step, index in enumerate(indexes)}


_REGISTERS = _parts_of_registers()


class Places:
    """Places at one address. `frame` is the payload of the procedure's `S_FRAMEPROC`."""

    def __init__(self, frame: bytes, address: Address) -> None:
        self._frame = frame
        self._address = address

    @staticmethod
    def is_fixed(ranges: list[codeview.RawRecord]) -> bool:
        """Return whether a variable has one place in the frame, and no other."""
        in_frame = (_WHOLE_SCOPE, codeview.S_DEFRANGE_FRAMEPOINTER_REL, codeview.S_DEFRANGE_REGISTER_REL)
        return len(ranges) == 1 and ranges[0].kind in in_frame

    def home_or_ranges(self, ranges: list[codeview.RawRecord]) -> list[codeview.RawRecord]:
        """Return only a structure's place in the frame, if its other ranges are those of fields, and none is here."""
        homes = [record for record in ranges if record.kind == _WHOLE_SCOPE]
        fields = [record for record in ranges if record.kind == codeview.S_DEFRANGE_SUBFIELD_REGISTER]
        if len(homes) != 1 or len(fields) != len(ranges) - 1:
            return ranges
        with suppress(struct.error):  # `pieces` reports it
            if not any(map(self._holds, fields)):
                return homes
        return ranges

    def pieces(self, ranges: list[codeview.RawRecord], state: FrameState, *, is_parameter: bool) -> list[Piece]:
        """Return every place that the variable, or a field of it, is in. They may overlap.

        MSVC also gives a place for the whole scope to a variable that lives in registers, and may never store it there.
        """
        try:
            if slot := only_slot(ranges):
                offset = layout_of(_InFrame).unpack(slot).offset
                return [Piece(relative_to(self._base(state, is_parameter), offset, state))]
            pieces = [self._piece(record, state, is_parameter) for record in ranges if self._holds(record)]
        except struct.error:
            raise malformed("a record is cut short") from None
        return pieces or [Piece(optimized_out())]

    def _holds(self, record: codeview.RawRecord) -> bool:
        if record.kind == _WHOLE_SCOPE:
            return False
        start = layout_of(_HEADS[record.kind]).size
        span = layout_of(_Range).unpack(record.payload, start)
        distance = self._address.offset - span.offset
        if span.segment != self._address.segment or not 0 <= distance < span.size:
            return False
        is_in_register = record.kind in (codeview.S_DEFRANGE_REGISTER, codeview.S_DEFRANGE_SUBFIELD_REGISTER)
        if is_in_register and layout_of(_InRegister).unpack(record.payload).attributes & _ON_SOME_PATHS:
            return False
        gaps = layout_of(_Gap).unpack_all(record.payload[start + layout_of(_Range).size :])
        return not any(0 <= distance - gap.start < gap.size for gap in gaps)

    def _piece(self, record: codeview.RawRecord, state: FrameState, is_parameter: bool) -> Piece:
        piece = Piece(b"")
        try:
            match layout_of(_HEADS[record.kind]).unpack(record.payload):
                case _InRegister(register, _):
                    return Piece(in_register(register, state))
                case _FieldInRegister(register, _, field_offset):
                    piece = Piece(b"", field_offset & _FIELD_OFFSET_MASK, is_one_field=True)
                    return piece._replace(content=in_register(register, state))
                case _InFrame(offset):
                    return Piece(relative_to(self._base(state, is_parameter), offset, state))
                case _RegisterRelative(register, flags, offset):
                    if flags & 1:
                        piece = Piece(b"", flags >> 4, state.arch.pointer_size, is_one_field=True)
                    return piece._replace(content=relative_to(register, offset, state))
        except MemscopeError as error:
            if error.error is not Code.VALUE_UNKNOWN:
                raise
            return piece._replace(content=error)
        return piece

    def _base(self, state: FrameState, is_parameter: bool) -> int:
        flags = int.from_bytes(layout_of(_FrameProcedure).unpack(self._frame).flags, "little") if self._frame else 0
        register = _FRAME_BASES[state.arch][flags >> (_BASE_OF_PARAMETERS if is_parameter else _BASE_OF_LOCALS) & 3]
        if register is None:
            raise unknown("The PDB does not say where the frame is.")
        return register


def only_slot(ranges: list[codeview.RawRecord]) -> bytes | None:
    """Return the record of a variable's place, if all that is known is one place for the whole function."""
    return ranges[0].payload if len(ranges) == 1 and ranges[0].kind == _WHOLE_SCOPE else None


def in_register(register: int, state: FrameState) -> bytes:
    name, part = _register(register, state)
    return state.register(name).to_bytes(state.arch.pointer_size, "little")[part]


def relative_to(register: int, offset: int, state: FrameState) -> int:
    """Return the address at an offset from a register."""
    if register == _VFRAME:
        return state.virtual_frame() + offset
    name, _ = _register(register, state)
    is_frame_base = register in _FRAME_BASES[state.arch][1:3]
    return (state.frame_register(name) if is_frame_base else state.register(name)) + offset


def _register(register: int, state: FrameState) -> tuple[str, slice]:
    general = state.arch.registers[:-1]
    if register not in _REGISTERS or _REGISTERS[register][0] >= len(general):
        raise in_vector_register()
    index, part = _REGISTERS[register]
    return general[index], part
