"""Scans a target for pointer paths, and filters them."""

import math
import re
from collections.abc import Collection
from contextlib import suppress
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from memscope_mcp.address import hex_address
from memscope_mcp.cancel import Token
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.pages import committed, describe_page
from memscope_mcp.program.program import Program
from memscope_mcp.scanning.engine import Workers
from memscope_mcp.scanning.pointers.detours import Blocks, Reranker, freed_ones_last
from memscope_mcp.scanning.pointers.paths import Path, PathSet, Reach, destinations
from memscope_mcp.scanning.pointers.pointer_map import PointerMap
from memscope_mcp.scanning.pointers.search import NO_ROOT, OBJECT_COST, Search
from memscope_mcp.scanning.pointers.space import SPACE_BY_WORD_SIZE
from memscope_mcp.scanning.sets import Status
from memscope_mcp.scanning.values.condition import Condition, dtype_of
from memscope_mcp.scanning.words import WritableWords
from memscope_mcp.target.process import Module
from memscope_mcp.target.spans import Span
from memscope_mcp.values.types import Scalar

_LIBRARY_COST, _SYSTEM_LIBRARY_COST = 256, 2 * OBJECT_COST  # the system's point to heap blocks only in passing
_SHARE_FOR_READING, _SECONDS_TO_FINISH = 0.4, 5.0
_SYSTEM_FOLDER = re.compile(r"(/usr)?/lib(32|64)?/|[a-z]:\\windows\\|.*/(wine|drive_c/windows)/", re.IGNORECASE)


class PathQuery(NamedTuple):
    goal: int
    max_depth: int
    reach: Reach
    max_results: int
    modules: list[Module]  # where paths may start
    uncached: bool = False
    seconds_to_answer: float = math.inf  # after that nobody waits for the paths, so the search ends earlier


def scan_paths(program: Program, query: PathQuery, workers: Workers, token: Token, blocks: Blocks) -> PathSet:
    """Find the likeliest paths. If the token's time runs out, give those that a moment's more work can find."""
    memory, goal = program.memory, query.goal
    if not committed(memory, [goal]):
        program.check_alive()
        raise MemscopeError(
            Code.INVALID_ADDRESS, f"No path can lead to {hex_address(goal)}: {describe_page(memory, goal)}."
        )
    names = {module: name for module in query.modules if (name := _name_in_expressions(program, module))}
    if program.modules.find_by_address(goal) in names:
        found: list[tuple[int, ...]] = [(goal,)]
        status = Status()
    else:
        found, status = _search(program, query, names.keys(), workers, token)
        found = Reranker(program, blocks, query.reach).reranked(found)[: query.max_results]
    paths, modules = [], program.modules
    for root, *offsets in found:
        if module := modules.find_by_address(root):
            paths.append(Path(names[module], (root - module.base, *offsets)))
    paths = freed_ones_last(program, paths, blocks)
    module_sizes = {name: module.size for module, name in names.items()}
    return PathSet(f"to {hex_address(goal)}", paths, module_sizes, status, program.arch.pointer_size)


def _search(
    program: Program, query: PathQuery, starts: Collection[Module], workers: Workers, token: Token
) -> tuple[list[tuple[int, ...]], Status]:
    """Map the pointers and search them. Returns each path as its root's address and its offsets, cheapest first."""
    # Sorting the pointers cannot be interrupted, and takes about as long as collecting them.
    reading = token.child(query.seconds_to_answer * _SHARE_FOR_READING)
    searching = token.child(max(query.seconds_to_answer - _SECONDS_TO_FINISH, query.seconds_to_answer * 2 / 3))
    modules = program.modules.ordered_by_base
    words = WritableWords(program, workers, reading, uncached=query.uncached)
    words.spans = _likeliest_first(program, words.spans, query.goal)
    space = SPACE_BY_WORD_SIZE[words.size]([Span(query.goal, query.goal + 1), *words.spans], query.reach)
    pointers = PointerMap(words, space, [Span(row.base, row.end_exclusive) for row in modules], program.stacks())
    program.check_alive()
    costs = np.array([_root_cost(program, module) if module in starts else NO_ROOT for module in modules], np.int64)
    owners = np.searchsorted([module.base for module in modules], space.addresses(pointers.roots.slots), "right") - 1
    search = Search(pointers, query.goal, query.reach, searching)
    found = search.run(costs[owners], query.max_depth, query.max_results)
    return found, words.status.after(Status(search.termination))


def filter_paths(
    program: Program, earlier: PathSet, wanted: int | tuple[list[Scalar], Condition] | None, blocks: Blocks
) -> PathSet:
    """Keep the paths that lead to the wanted address or value, or with None those that lead anywhere at all."""
    earlier.check_width(program)
    places = destinations(program, earlier.paths)
    if isinstance(wanted, int):
        right, description = {wanted}, f"to {hex_address(wanted)}"
    elif wanted:
        types, condition = wanted
        right, description = set(), f"to a value {condition}"
        for scalar in types:
            right |= _holding(program, places, scalar, condition)
    else:
        right, description = committed(program.memory, filter(None, places)), "to mapped memory"
    program.check_alive()
    paths = [path for path, place in zip(earlier.paths, places, strict=True) if place in right]
    paths = freed_ones_last(program, paths, blocks)
    description = f"{earlier.description[-200:]}; {description}"
    return PathSet(description, paths, earlier.module_sizes, earlier.status, earlier.pointer_size)


def _holding(program: Program, places: list[int | None], scalar: Scalar, condition: Condition) -> set[int]:
    """Return the places that hold a value of this type which meets the condition."""
    peek = program.memory.peeker(scalar.layout)
    held = {place: value for place in sorted(set(filter(None, places))) if (value := peek(place)) is not None}
    passed = condition.test(scalar).passes(np.array(list(held.values()), dtype_of(scalar)), None)
    return {place for place, passes in zip(held, passed.tolist(), strict=True) if passes}


def _likeliest_first(program: Program, spans: list[Span], goal: int) -> list[Span]:
    """Order the spans in case the time runs out: by turns a module's data, and what lies nearest to the goal."""
    owners = {span: module for span in spans if (module := program.modules.find_by_address(span.start))}
    roots = sorted(owners, key=lambda span: _root_cost(program, owners[span]))
    others = sorted((span for span in spans if span not in owners), key=lambda span: abs(span.start - goal))
    ordered: list[Span] = []
    for pair in zip_longest(roots, others):
        ordered += filter(None, pair)
    return ordered


def _root_cost(program: Program, module: Module) -> int:
    if module.path == program.identity.path:
        return 0
    return _SYSTEM_LIBRARY_COST if _SYSTEM_FOLDER.match(module.path) else _LIBRARY_COST


def _name_in_expressions(program: Program, module: Module) -> str | None:
    """Return the module's name, or its path where two have one name. None if an expression cannot refer to it."""
    for name in (module.name, module.path):
        with suppress(MemscopeError):
            if program.resolve(str(Path(name, (0,)))) == module.base:
                return name
    return None
