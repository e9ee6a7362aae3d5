"""Writes some fields of an object. All of them are checked first, and the bytes between them are never written."""

from contextlib import suppress
from typing import Any, NamedTuple

from memscope_mcp.changes.boundaries import check_plain_write
from memscope_mcp.changes.writer import Writer
from memscope_mcp.changes.writing import Written, write_verified
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.program import Program
from memscope_mcp.program.types.reader import ObjectReader
from memscope_mcp.values.model import Object, Type, as_builtin, name_of
from memscope_mcp.values.pieces import ObjectEncoder, Piece
from memscope_mcp.values.types import Scalar


def write_object(writer: Writer, found: Object, value: Any, *, verify: bool = False, from_lua: bool = False) -> Written:
    """Write all of a value or none of it, as `write_typed` does. Each run of bytes is one change in the journal."""
    program = writer.program
    try:
        pieces = ObjectEncoder(program.read, program.resolve, from_lua=from_lua).pieces(found, value)
    except MemscopeError as error:
        # These would blame the place, or a read that the user did not ask for.
        is_misleading = error.error in (Code.INVALID_ADDRESS, Code.READ_ERROR)
        raise error.recoded(Code.WRITE_ERROR) if is_misleading else error from None
    new = b"".join(piece.data for piece in pieces)
    try:
        for address, data in pieces:
            check_plain_write(program, address, data, code_too=not verify)
            writer.check_writable(address, len(data), code_too=not verify)
        old = _write_all(writer, pieces, verify=verify)
    except MemscopeError as error:
        code = Code.WRITE_ERROR if error.error is Code.MEMORY_NOT_WRITABLE and not verify else error.error
        raise error.recoded(code, size=len(new)) from None
    return Written(new, old if verify else None)


class Frozen(NamedTuple):
    offset: int
    data: bytes
    value: Any
    type: Type  # `ptr` for any pointer, which a freeze watches in its own way
    mask: bytes = b""  # of a bit-field, the bits of `data` that count


def frozen_bytes(program: Program, found: Object, value: Any) -> Frozen:
    """Return what a freeze keeps in an object. A value of None means the present one."""
    builtin = as_builtin(found.type, program.types.pointer)
    if builtin is program.types.pointer:
        found = found._replace(type=builtin)
    address = found.address or 0
    if value is None:
        if not isinstance(builtin, Scalar):
            raise MemscopeError(Code.INVALID_ARGUMENT, f"Freezing a {name_of(found.type)} needs a value.")
        reader = ObjectReader(program, as_json=True)
        data = reader.bytes_of(found)
        value = reader.value(found._replace(data=data))
        if not found.bits:
            return Frozen(0, data, value, found.type)
    encoder = ObjectEncoder(program.read, program.resolve, from_lua=True)
    first, *others = encoder.pieces(found, value)
    if others or (encoder.shares_bytes and not found.bits):
        detail = "A freeze keeps adjacent whole bytes. Freeze bit-fields, and fields that lie apart, one by one."
        raise MemscopeError(Code.INVALID_ARGUMENT, detail)
    return Frozen(first.address - address, first.data, value, found.type, encoder.mask if found.bits else b"")


def _write_all(writer: Writer, pieces: list[Piece], *, verify: bool) -> bytes:
    """Return the old bytes. If a piece fails, those before it are put back."""
    undo: list[Piece] = []
    try:
        for address, data in pieces:
            if verify:
                old = write_verified(writer, address, data)
            else:
                old = writer.program.read(address, len(data))
                writer.write(address, data, code_too=True)
            undo.append(Piece(address, old))
    except MemscopeError:
        for address, old in reversed(undo):
            with suppress(MemscopeError):  # its page has gone too
                writer.write(address, old, code_too=True)
        raise
    return b"".join(piece.data for piece in undo)
