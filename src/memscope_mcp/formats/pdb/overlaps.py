"""Finds the anonymous unions of a structure. A PDB lists their members as the structure's own."""

from itertools import groupby

from memscope_mcp.values.layout import span_of
from memscope_mcp.values.model import Body, Incomplete, Member, Structure


def known_size(member: Member) -> int:
    """Return how many bytes a member reaches over, or 0 if its type is only declared."""
    return 0 if isinstance(member.type, Incomplete) and not member.bits else span_of(member)


def with_unions(members: list[Member]) -> list[Member]:
    """Return the members, with each run of those that share bits with others in an anonymous union."""
    shared = _overlapping(members)
    grouped: list[Member] = []
    for is_shared, numbered in groupby(enumerate(members), key=lambda row: row[0] in shared):
        run = [member for _, member in numbered]
        grouped += [_union_of(run)] if is_shared else run
    return grouped


def _overlapping(members: list[Member]) -> set[int]:
    """Return the positions in the list of the members that share bits."""
    spans = []
    for position, member in enumerate(members):
        start = 8 * member.offset + member.bit_offset
        if bits := member.bits or 8 * known_size(member):
            spans.append((start, start + bits, position))
    shared: set[int] = set()
    furthest_end, furthest = 0, 0
    for start, end, position in sorted(spans):
        if start < furthest_end:
            shared |= {position, furthest}
        if end > furthest_end:
            furthest_end, furthest = end, position
    return shared


def _union_of(members: list[Member]) -> Member:
    start = min(member.offset for member in members)
    end = max(member.offset + known_size(member) for member in members)
    body = Body([member._replace(offset=member.offset - start) for member in members])
    return Member("", start, Structure("", "union", end - start, lambda: body))
