"""Holds a layout to the offsets and the size that a text's comments state."""

from collections import deque
from collections.abc import Iterable, Iterator

from memscope_mcp.errors import MemscopeError
from memscope_mcp.formats.declarations.abi import Abi
from memscope_mcp.formats.declarations.layouts import Layout, Plan
from memscope_mcp.formats.declarations.syntax import Field, Record
from memscope_mcp.formats.declarations.tokens import refusal
from memscope_mcp.values.model import Structure, Type, size_of

_MOST_BITS = 64  # in the unit of a bit-field
_Row = tuple[Field, Type, int]  # with its offset in its own record


def contradiction(record: Record, plan: Plan, layout: Layout, abi: Abi) -> MemscopeError | None:
    """Return the refusal for the first comment that a layout does not fit."""
    program = f"in this {8 * abi.pointer_size}-bit program"
    rows = zip(
        record.fields, (slot.shape.type for slot in plan.slots), (bit // 8 for bit in layout.fields), strict=True
    )
    # The comments in a record without a name may count from the start of the one around it, which checks them.
    for field, offset, starts in _stated_fields(rows if record.name else (), (0,)):
        if field.stated_offset not in starts:
            cause = (
                f"{field.name} would be at {offset:#x} {program}, but its comment or name says "
                f"{field.stated_offset:#x}. Correct the fields before it, place it with @, or remove that comment."
            )
            return refusal(field.line, cause)
    sizes = (layout.size,) if layout.data_size else (layout.size, 0)
    if record.stated_size is not None and record.stated_size not in sizes:
        cause = (
            f"{record.name or 'this structure'} would have {layout.size:#x} bytes {program}, but its comment says "
            f"{record.stated_size:#x}. Correct its fields, or end them with char end[0] @ {record.stated_size:#x};"
        )
        return refusal(record.line, cause)
    return None


def is_fully_stated(record: Record) -> bool:
    return record.stated_size is not None and all(field.stated_offset is not None for field in record.fields)


def _stated_fields(rows: Iterable[_Row], origins: tuple[int, ...]) -> Iterator[tuple[Field, int, set[int]]]:
    """Yield each field that states its offset, with that offset and with the numbers that can stand for it.

    `origins` are the offsets of the records around the fields, from any of which a comment may count.
    """
    bit_fields: deque[int] = deque(maxlen=_MOST_BITS)
    for field, found, offset in rows:
        offset += origins[-1]
        starts = {offset}
        if field.bits:  # it may state where its unit begins
            size = size_of(found)
            starts |= {offset - offset % size, *(other for other in bit_fields if offset - other < size)}
            bit_fields.append(offset)
        if field.name and field.stated_offset is not None:
            yield field, offset, {start - origin for start in starts for origin in origins}
        if isinstance(field.type, Record) and not field.type.name and isinstance(found, Structure):
            fields = [inner for inner in field.type.fields if inner.name or not inner.bits]
            members = found.body.members[len(found.body.members) - len(fields) :]  # without a pointer to a vtable
            inner_rows = [(inner, each.type, each.offset) for inner, each in zip(fields, members, strict=True)]
            yield from _stated_fields(inner_rows, (*origins, offset))
