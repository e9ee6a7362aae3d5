"""Tells which bytes only the runtime may write: references, and an object's class, lock and length."""

from memscope_mcp._contrib.managed.classes import Element, ManagedClass
from memscope_mcp._contrib.managed.source import ManagedTypes
from memscope_mcp.plugins.types import Pointer, Structure, Type, size_of

_MOST_NESTING = 64  # damaged metadata can make a structure contain itself


def is_reserved_in_object(types: ManagedTypes, start: int, address: int, size: int) -> bool:
    """Return whether any of the `size` bytes at an address are reserved in the object that begins at `start`."""
    found, offset = types.runtime.class_of_object(start), address - start
    return found is not None and _is_reserved_in_class(types, found, range(offset, offset + size))


def _is_reserved_in_class(types: ManagedTypes, found: ManagedClass, offsets: range) -> bool:
    word = types.runtime.pointer_size
    if found.element == Element.STRING:
        return offsets.start < 2 * word + 4
    if found.item:
        if offsets.start < 4 * word:
            return True
        item = types.type_for(found.item)
        size = size_of(item) or 1
        first = offsets.start - (offsets.start - 4 * word) % size
        # The elements are alike, and the second is covered whole if a third is reached.
        return any(_has_reference(item, start, offsets) for start in range(first, offsets.stop, size)[:2])
    shown = types.object_type(found)
    return offsets.start < 2 * word or (shown is not None and _has_reference(shown, 0, offsets))


def is_reserved_in_statics(types: ManagedTypes, found: ManagedClass, offsets: range) -> bool:
    layout = types.runtime.layout_of(found)
    return any(
        _has_reference(types.type_for(field.type), field.offset, offsets)
        for field in (layout.fields if layout else ())
        if field.is_static and not field.is_constant and 0 <= field.offset < offsets.stop
    )


def _has_reference(found: Type, start: int, offsets: range, nesting: int = 0) -> bool:
    """Return whether a value that lies at the offset `start` has a reference at any of the offsets."""
    if not isinstance(found, Pointer | Structure) or not offsets.start - found.size < start < offsets.stop:
        return False
    if isinstance(found, Pointer):
        return found.is_managed
    parts = [(base.type, 0) for base in found.body.bases] + [(each.type, each.offset) for each in found.body.members]
    return nesting > _MOST_NESTING or any(_has_reference(part, start + at, offsets, nesting + 1) for part, at in parts)
