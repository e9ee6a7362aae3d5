"""The type of a saved name, which its count or its bit-field completes."""

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.program import Program
from memscope_mcp.program.saved_names import Definition
from memscope_mcp.values.model import Array, Type, as_builtin, base_type, name_of, size_of
from memscope_mcp.values.types import BYTES, UINT64, Bytes, Scalar, Text

_CHARACTERS = {1: "char", 2: "char16_t", 4: "char32_t"}


def type_of_definition(program: Program, definition: Definition) -> Type | None:
    """Return the type that a name gives its place, or None if it keeps that of its expression."""
    if not definition.type:
        return UINT64 if definition.bits else None
    found = program.types.named(definition.type)
    if definition.bits:
        _check_bit_field(program, found, definition.bits)
    if not definition.count:
        return found
    if isinstance(found, Text):
        return Array(base_type(_CHARACTERS[found.unit], "char", found.unit), definition.count)
    if found == BYTES:
        return Bytes(definition.count)
    return Array(found, definition.count) if definition.count > 1 else found


def _check_bit_field(program: Program, found: Type, bits: int) -> None:
    plain = as_builtin(found, program.types.pointer)
    is_integer = isinstance(plain, Scalar) and plain.kind in ("integer", "bool") and plain.byte_order == "little"
    if not is_integer or bits > 8 * size_of(found):
        detail = f"A bit-field of {bits} bits needs a little-endian integer of that many or more, not {name_of(found)}."
        raise MemscopeError(Code.UNKNOWN_TYPE, detail)
