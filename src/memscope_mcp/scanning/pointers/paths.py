"""Sets of pointer paths, and where they lead now."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.program import Program
from memscope_mcp.scanning.sets import ResultSet, Status
from memscope_mcp.target.process import Module
from memscope_mcp.target.spans import USER_SPACE_END

MAX_DEPTH, MAX_OFFSET, MAX_PATHS = 12, 1 << 20, 100_000


class Reach(NamedTuple):
    """The offsets that a path may add to a pointer. `min_offset` is 0 or negative."""

    min_offset: int
    max_offset: int


class Path(NamedTuple):
    module: str
    offsets: tuple[int, ...]  # the first is from the module's base; a pointer is read between each two

    def __str__(self) -> str:
        name = self.module if re.fullmatch(r"[A-Za-z_][\w.+-]*", self.module) else f'"{self.module}"'
        steps = [f"-0x{-offset:X}" if offset < 0 else f"+0x{offset:X}" for offset in self.offsets]
        return "[" * (len(steps) - 1) + name + "]".join(steps)


class PathSet(ResultSet):
    kind = "paths"
    outlasts_attachment = True

    def __init__(
        self,
        description: str,
        paths: Sequence[Path],
        module_sizes: Mapping[str, int],
        status: Status,
        pointer_size: int,
    ) -> None:
        super().__init__(description, len(paths), status)
        self.paths = paths
        self.pointer_size = pointer_size
        self.module_sizes = {path.module: module_sizes[path.module] for path in paths}
        self.own_bytes = sum(sys.getsizeof(path) + sys.getsizeof(path.offsets) for path in paths)

    def rows(self, program: Program, offset: int, limit: int) -> list[dict[str, Any]]:
        self.check_width(program)
        paths = self.paths[offset : offset + limit]
        places, describe = destinations(program, paths), cache(program.symbols.describe)  # most lead to one place
        return [
            {"path": str(path), "address": place, "at": None if place is None else describe(place)}
            for path, place in zip(paths, places, strict=True)
        ]

    def check_width(self, program: Program) -> None:
        """Raise `INVALID_ARGUMENT` if the paths were found in a program with pointers of another size."""
        if self.pointer_size != program.arch.pointer_size:
            raise MemscopeError(
                Code.INVALID_ARGUMENT,
                f"These paths were found in a {8 * self.pointer_size}-bit program, and the target is a "
                f"{program.arch.bits}-bit one, whose objects are laid out differently.",
                hint="Attach to the build that they were found in, or use scanPointerPaths on this one.",
            )

    def doubts(self, program: Program) -> Iterator[str]:
        """Yield a note for each module of the paths that is missing, or is another build."""
        for name, size in self.module_sizes.items():
            if not (module := _module(program, name)):
                yield f"Paths from {name} lead nowhere: it is not loaded."
            elif module.size != size:
                yield f"{name} has another size than when the paths were found, so it is another build."


def destinations(program: Program, paths: Sequence[Path]) -> list[int | None]:
    """Return the address that each path leads to now, or None where it is broken."""
    modules = {name: _module(program, name) for name in {path.module for path in paths}}
    places: list[int | None] = []
    for path in paths:
        module = modules[path.module]
        places.append(module.base + path.offsets[0] if module else None)
    peek = program.memory.peeker(program.arch.pointer)
    limit = min(program.arch.address_limit, USER_SPACE_END)
    for depth in range(1, max((len(path.offsets) for path in paths), default=0)):
        going = [(index, place) for index, place in enumerate(places) if place and len(paths[index].offsets) > depth]
        # Each slot once, and in order, so that Windows is asked about each region once.
        held = {slot: peek(slot) for slot in sorted({slot for _, slot in going})}
        for index, slot in going:
            pointer = held[slot] or 0
            place = pointer + paths[index].offsets[depth]
            places[index] = place if pointer and 0 < place < limit else None
    program.check_alive()
    return places


def slots_of(program: Program, path: Path) -> list[int]:
    """Return the places past its root from which a path reads a pointer, as far as it is not broken."""
    beginnings = [Path(path.module, path.offsets[:length]) for length in range(2, len(path.offsets))]
    return [slot for slot in destinations(program, beginnings) if slot]


def _module(program: Program, name: str) -> Module | None:
    with suppress(MemscopeError):
        return program.modules.find(name)
    return None
