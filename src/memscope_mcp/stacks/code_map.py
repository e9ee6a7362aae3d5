"""Where a program has code, and what has been learned about it."""

from functools import cache, cached_property, partial
from typing import Any

from memscope_mcp.program.program import Program
from memscope_mcp.target.memory import EXECUTABLE, cached, read_prefix
from memscope_mcp.target.spans import Span, merged, overlapping


class CodeMap:
    """It keeps what it has read, so it serves only stacks that were copied at about one time."""

    def __init__(self, program: Program) -> None:
        self.symbols = program.symbols
        self.read = cached(self.symbols.read_code)
        self.read_with_hooks = cache(partial(read_prefix, program.memory))  # `read` gives the code as it was
        self.module_at = cache(self.symbols.modules.find_by_address)
        self.facts = cache(self._facts)
        self.has = cache(self._has)
        self._memory = program.memory
        self._images = self.symbols.images
        self._passing_facts: dict[str, dict[Any, Any]] = {}

    def _facts(self, name: str, address: int) -> dict[Any, Any]:
        """Return a cache for facts about the code at an address. In a module, it lasts as long as the module."""
        if module := self.module_at(address):
            facts: dict[Any, Any] = self._images.facts.cache(name).setdefault(module, {})
            return facts
        return self._passing_facts.setdefault(name, {})

    def _has(self, address: int) -> bool:
        """Return whether an address is in an executable page."""
        module = self.module_at(address)
        return bool((module and self._images.code_around(module, address)) or self.span_around(address))

    def span_around(self, address: int) -> Span | None:
        """Return the run of executable pages that an address lies in."""
        return next(overlapping(self._executable, Span(address, address + 1)), None)

    @cached_property
    def _executable(self) -> list[Span]:
        return merged(Span(row.start, row.end) for row in self._memory.regions() if row.protection & EXECUTABLE)
