"""The shapes of types that were not declared here.

Debug information records no packing, and a PDB no alignment either. So a structure gets the least and the greatest
alignment that its offsets and its size allow.
"""

from typing import NamedTuple

from memscope_mcp.address import rounded_up
from memscope_mcp.formats.declarations.abi import Abi
from memscope_mcp.formats.declarations.layouts import MAX_ALIGNMENT, Shape, empties_of
from memscope_mcp.values.model import (
    MAX_NESTING,
    Array,
    Body,
    Opaque,
    Pointer,
    Structure,
    Type,
    Typedef,
    VirtualPlace,
    nested_too_deeply,
    size_of,
    underlying,
)
from memscope_mcp.values.types import Bytes, Composite

_ALIGNMENT_OF_SSE = 16


class _Part(NamedTuple):
    """The bytes of a base or a field."""

    start: int
    end: int
    shape: Shape
    is_bit_field: bool = False
    is_end_open: bool = False  # what follows may be the base's own padding, or a bit-field without a name


class ForeignShapes:
    def __init__(self, abi: Abi) -> None:
        self._abi = abi
        self._known: dict[Structure, Shape] = {}
        self._nameless_in_library: set[Type] = set()

    def shape_of(self, found: Type, nesting: int = 0) -> Shape:
        if nesting > MAX_NESTING:
            raise nested_too_deeply(found.name)
        if isinstance(found, Typedef):
            shape = self.shape_of(found.target, nesting + 1)._replace(type=found)
            return shape._replace(align=found.align, most_align=0) if found.align else shape
        plain, size = underlying(found), size_of(found)
        if isinstance(plain, Structure):
            if plain not in self._known:
                self._known[plain] = self._of_structure(plain, nesting)
            return self._known[plain]._replace(type=found)
        if isinstance(plain, Array) and plain.is_vector:  # the processor that it was built for caps its alignment
            return Shape(found, size, min(size, _ALIGNMENT_OF_SSE) if size != 8 else 4, most_align=size)
        if isinstance(plain, Array | Composite):
            return self.shape_of(plain.element, nesting + 1)._replace(type=found, size=size)
        if isinstance(plain, Bytes) or not size:
            return Shape(found, size, 1)
        if isinstance(plain, Opaque):
            return Shape(found, size, 1, most_align=_divisor_of(size))
        return Shape(found, size, size if isinstance(plain, Pointer) else self._abi.alignment_of_number(size))

    def _is_from_library(self, structure: Structure) -> bool:
        return structure.name.startswith("std::") or structure in self._nameless_in_library

    def _of_structure(self, structure: Structure, nesting: int) -> Shape:
        body, word = structure.body, self._abi.pointer_size
        if self._is_from_library(structure):
            self._nameless_in_library |= {member.type for member in body.members if not member.name}
        bases = [self.shape_of(base.type, nesting + 1) for base in body.bases]
        parts = self._parts_of(body, bases, nesting)
        # Some debug information lists the pointer to the vtable as a field, and some leaves a gap for it.
        has_gap = parts[0].start >= word if parts else structure.size == word
        has_vtable = has_gap or any(base.has_vtable for base in bases)
        has_vtable |= any(member.name.startswith(("_vptr", "__vfptr")) for member in body.members)
        if has_gap:
            parts.insert(0, _Part(0, word, Shape(structure, word, word)))
        last = max(parts, key=lambda part: part.end, default=None)
        has_virtual_bases = any(isinstance(base.offset, VirtualPlace) for base in body.bases)
        shape = Shape(
            structure,
            structure.size,
            1,
            base_size=last.end if last else 0,
            has_vtable=has_vtable,
            is_plain=False if has_vtable or bases else None,
            empties=empties_of(structure.name, not (last and last.end), [part.shape for part in parts]),
            has_virtual_bases=has_virtual_bases or any(base.has_virtual_bases for base in bases),
            is_end_open=self._abi.is_msvc or not (has_vtable or bases) or bool(last and last.is_end_open),
        )
        return self._with_alignment(shape, structure, parts)

    def _parts_of(self, body: Body, bases: list[Shape], nesting: int) -> list[_Part]:
        parts = [
            _Part(base.offset, base.offset + shape.base_size, shape, is_end_open=shape.is_end_open)
            for base, shape in zip(body.bases, bases, strict=True)
            if isinstance(base.offset, int)
        ]
        has_bit_fields = any(member.bits for member in body.members)
        for member in body.members:
            shape = self.shape_of(member.type, nesting + 1)
            size = rounded_up(member.bit_offset + member.bits, 8) // 8 if member.bits else shape.size
            parts.append(_Part(member.offset, member.offset + size, shape, bool(member.bits), has_bit_fields))
        return sorted(parts, key=lambda part: part.start)

    def _with_alignment(self, shape: Shape, structure: Structure, parts: list[_Part]) -> Shape:
        body, most = structure.body, _divisor_of(structure.size)
        natural = max((_greatest_alignment_of(part) for part in parts), default=1)
        least = body.alignment or 1
        if not shape.has_virtual_bases:
            if body.alignment is not None:
                most = min(most, max(natural, body.alignment, body.member_alignment))
            least = max(least, _alignment_shown_by(parts, structure.size, most))
        if self._is_from_library(structure):  # its own headers see to it that it is not packed
            least = max([least, *(min(part.shape.align, most) for part in parts)])
            if body.alignment is None and "atomic" not in structure.name.lower():
                most = max(least, min(natural, most))
        shape = shape._replace(align=least, most_align=most)
        if not self._abi.is_msvc:
            return shape
        inner = max((part.shape.most_required for part in parts), default=0)
        return shape._replace(
            required=least if least > natural else 0,
            most_required=most if most > natural else min(inner, most),
            base_size=min(rounded_up(shape.base_size, natural), structure.size),
        )


def _divisor_of(number: int) -> int:
    """Return the greatest alignment that an offset or a size allows."""
    return min(number & -number or MAX_ALIGNMENT, MAX_ALIGNMENT)


def _greatest_alignment_of(part: _Part) -> int:
    align = part.shape.most_aligned().align
    return align if part.is_bit_field else min(align, _divisor_of(part.start))


def _alignment_shown_by(parts: list[_Part], size: int, most: int) -> int:
    """Return the least alignment that explains the padding."""
    least, end = 1, 0
    for part, start in zip(parts, [*(part.start for part in parts[1:]), size], strict=False):
        end = max(end, part.end)
        if part.is_end_open:
            end = max(end, start, part.start + part.shape.size)
        needed = 1 << (start - end).bit_length() if start > end else 1
        if needed <= min(most, _divisor_of(start)):
            least = max(least, needed)
    return least
