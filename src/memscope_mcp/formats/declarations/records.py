"""Makes a structure of a record whose parts have their shapes."""

from dataclasses import replace

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.formats.declarations.abi import Abi
from memscope_mcp.formats.declarations.layouts import Layout, Plan, Shape, empties_of, lay_out
from memscope_mcp.formats.declarations.stated import contradiction, is_fully_stated
from memscope_mcp.formats.declarations.syntax import PointerTo, Record
from memscope_mcp.formats.declarations.tokens import refusal
from memscope_mcp.values.model import VOID, Base, Body, Member, Structure, name_of, pointer_to

MAX_SIZE = 1 << 32


def shape_of_record(record: Record, plan: Plan, abi: Abi) -> Shape:
    layout, most_aligned = _layouts_of(record, plan, abi)
    if layout.size > MAX_SIZE:
        raise refusal(record.line, "a type may have 4 GiB at most.", Code.LIMIT_EXCEEDED)
    members = []
    if layout.has_own_vtable:
        members.append(Member("__vftable", 0, pointer_to(pointer_to(VOID, abi.pointer_size), abi.pointer_size)))
    for field, slot, position in zip(record.fields, plan.slots, layout.fields, strict=True):
        if field.name or slot.bits is None:
            members.append(Member(field.name, position // 8, slot.shape.type, slot.bits or 0, position % 8))
    body = Body(members, [Base(base.type, layout.bases[index]) for index, base in enumerate(plan.bases)])
    structure = Structure(record.name, record.kind, layout.size, lambda: body)

    parts = [*plan.bases, *(slot.shape for slot in plan.slots)]
    has_vtable = plan.has_virtuals or any(base.has_vtable for base in plan.bases)
    has_reference = any(isinstance(field.type, PointerTo) and field.type.is_reference for field in record.fields)
    verdicts = {record.is_plain, not (plan.bases or has_vtable or has_reference), *(part.is_plain for part in parts)}
    is_plain = False if False in verdicts else None if None in verdicts else True
    keeps_padding = is_plain and layout.data_size and not abi.is_msvc
    return Shape(
        structure,
        layout.size,
        layout.align,
        required=layout.required,
        base_size=layout.size if keeps_padding else layout.data_size,
        has_vtable=has_vtable,
        is_plain=is_plain,
        empties=empties_of(record.name, not layout.data_size, parts),
        depth=1 + max((part.depth for part in parts), default=0),
        is_end_open=not abi.is_msvc
        and (is_plain is None or (not plan.slots and any(base.is_end_open for base in plan.bases))),
        most_align=most_aligned.align,
        most_required=most_aligned.required,
    )


def _layouts_of(record: Record, plan: Plan, abi: Abi) -> tuple[Layout, Layout]:
    """Return the layout with the least alignments that its parts may have, and that with the greatest.

    They differ in nothing else. ReClass and Ghidra pack without saying so, which only their comments show.
    """
    for base in plan.bases:
        if base.has_virtual_bases:
            raise refusal(plan.line, f"{name_of(base.type)} has a virtual base. Make it a field, and place it with @.")
    least = _certain_layout(plan, abi)
    is_open = any(shape.is_align_open for shape in (*plan.bases, *(slot.shape for slot in plan.slots)))
    most = _certain_layout(_most_aligned(plan), abi) if is_open else least
    fitting = [layout for layout in (least, most) if not contradiction(record, plan, layout, abi)]
    if not fitting:
        packed = _certain_layout(plan._replace(pack=1), abi)
        if error := contradiction(record, plan, packed, abi):
            offsets_only = replace(record, stated_size=None)
            is_packed = [not contradiction(offsets_only, plan, each, abi) for each in (least, packed)] == [False, True]
            raise error if is_packed else contradiction(record, plan, least, abi) or error
        return packed, packed
    # Where fields are placed by hand, the size is only that of the known ones anyway.
    has_size = all(slot.place is None for slot in plan.slots)
    if (least.bases, least.fields) != (most.bases, most.fields) or (has_size and least.size != most.size):
        if len(fitting) == 2 or not is_fully_stated(record):
            raise _open_alignment(record, plan)
        return fitting[0], fitting[0]
    return least, most


def _most_aligned(plan: Plan) -> Plan:
    slots = [slot._replace(shape=slot.shape.most_aligned()) for slot in plan.slots]
    return plan._replace(bases=[base.most_aligned() for base in plan.bases], slots=slots)


def _open_alignment(record: Record, plan: Plan) -> MemscopeError:
    parts = [(slot.shape, slot.line) for slot in plan.slots] + [(base, record.line) for base in plan.bases]
    shape, line = max((part for part in parts if part[0].is_align_open), key=lambda part: part[0].most_align)
    cause = (
        f"the layout depends on how {name_of(shape.type)} is packed or aligned, which debug information does not tell: "
        f"its alignment is from {shape.align} to {shape.most_align}. Put alignas(N) before such a field, where N is "
        "usually the size of its widest number or pointer, or place the fields with @."
    )
    return refusal(line, cause)


def _certain_layout(plan: Plan, abi: Abi) -> Layout:
    """Fields may go into the padding at the end of a base. Refuse if this matters and is not known."""
    layout = lay_out(plan, abi)
    if doubtful := [base for base in plan.bases if base.is_end_open and base.base_size]:
        bases = [base._replace(base_size=base.size) if base in doubtful else base for base in plan.bases]
        if lay_out(plan._replace(bases=bases), abi)[:3] != layout[:3]:
            cause = f"whether fields go into the padding at the end of {name_of(doubtful[0].type)} is not known."
            raise refusal(plan.line, f"{cause} Place the first field with @.")
    return layout
