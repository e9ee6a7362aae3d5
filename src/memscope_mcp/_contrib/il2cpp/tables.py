"""The tables that IL2CPP keeps in its library. None is exported, so each is found by what it must contain."""

import time
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from memscope_mcp._contrib.il2cpp.metadata import MAGIC
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.plugins.runtime import I32, U32, Module, TargetView, Word, layout_of

_PIECE = 1 << 20
_MAX_METADATA = 1 << 28
SEARCH_SECONDS = 5
_CODE_REGISTRATION_WORDS = 24  # more than it has in any version


class Registration(NamedTuple):
    """Il2CppMetadataRegistration. The last two tables have a pointer for each definition of a class."""

    generic_class_count: U32
    generic_classes: Word
    argument_list_count: U32
    argument_lists: Word
    generic_method_count: U32
    generic_methods: Word
    type_count: U32
    types: Word
    method_spec_count: U32
    method_specs: Word
    offset_list_count: I32
    offset_lists: Word
    size_count: I32
    sizes: Word


class CodeRegistration(NamedTuple):
    """The start of Il2CppCodeRegistration. It ends with the count and the list of the assemblies' code."""

    wrapper_count: U32
    wrappers: Word
    generic_code_count: U32
    generic_code: Word


class LibraryData:
    """A copy of the library's data, as words. It serves one search."""

    def __init__(self, view: TargetView, module: Module) -> None:
        self._view = view
        self._module = module
        self._width = view.pointer_size
        self._deadline = time.monotonic() + SEARCH_SECONDS

    def metadata_before(self, name: int) -> int | None:
        """Return the start of the metadata in which a class's name lies. A variable points there."""
        values = np.unique(self._variables[1])
        near = values[(values < name) & (values > max(0, name - _MAX_METADATA))]
        for address in self._tried(near[::-1]):
            if self._view.read_some(address, len(MAGIC)) == MAGIC:
                return address
        return None

    def registration(self, class_count: int) -> Registration | None:
        layout = layout_of(Registration, self._view.arch)
        for place in self._places_of(class_count):
            data = self._view.read_some(place - layout.offsets["offset_list_count"], layout.size)
            if len(data) == layout.size and (found := layout.unpack(data)).size_count == class_count:
                tables = (found.types, found.offset_lists, found.sizes)
                if all(map(self.holds, tables)) and class_count <= found.type_count < 1 << 23:
                    return found
        return None

    def table_with(self, entries: dict[int, int], near: int) -> int | None:
        """Return the table on the heap that has these pointers at these indices.

        The variable that points to it is likely to lie near one that has the value `near`, so those are tried first.
        """
        places, values = self._variables
        anchor = int(places[values == near][0])
        by_distance = values[np.argsort(np.abs(places - anchor))]
        outside = (by_distance < self._module.base) | (by_distance >= self._module.end_exclusive)
        for table in self._tried(by_distance[outside & (by_distance % self._width == 0)]):
            if all(self._word(table + index * self._width) == entry for index, entry in entries.items()):
                return table
        return None

    def code_registration(self, assembly_count: int, first_name: bytes) -> tuple[CodeRegistration, list[int]] | None:
        """Return it with the address of each assembly's Il2CppCodeGenModule, which begins with that one's name."""
        for place in self._places_of(assembly_count):
            table = self._word(place + self._width)
            if not self.holds(table) or not self.holds(self._word(table)):
                continue
            modules = [self._word(table + self._width * number) for number in range(assembly_count)]
            if all(map(self.holds, modules)) and any(self._is_named(module, first_name) for module in modules):
                values = self._variables[1]
                starts = values[(values < place) & (values >= place - _CODE_REGISTRATION_WORDS * self._width)]
                if len(starts):
                    layout = layout_of(CodeRegistration, self._view.arch)
                    return layout.unpack(self._view.read(int(starts.max()), layout.size)), modules
        return None

    def middles_of_repeats(self, least: int) -> Iterator[int]:
        """Yield the middle one of the variables that hold one pointer, for each pointer that so many hold."""
        places, values = self._variables
        different, counts = np.unique(values, return_counts=True)
        for value in self._tried(different[counts >= least]):
            if not self.holds(value) and self._view.read_some(value, 1):
                own = places[values == value]
                yield int(own[len(own) // 2])

    def holds(self, address: int) -> bool:
        return self._module.base <= address < self._module.end_exclusive

    def _is_named(self, module: int, name: bytes) -> bool:
        return self._view.read_some(self._word(module), len(name) + 1) == name + b"\0"

    def _word(self, address: int) -> int:
        return int.from_bytes(self._view.read_some(address, self._width), "little")

    def _tried(self, candidates: Any) -> Iterator[int]:
        for candidate in candidates.tolist():
            self._view.check()
            if time.monotonic() > self._deadline:
                detail = f"IL2CPP's tables were not found in {self._module.name} within {SEARCH_SECONDS} seconds."
                raise MemscopeError(Code.TIMEOUT, detail)
            yield candidate

    def _places_of(self, value: int) -> Iterator[int]:
        for start, words, _ in self._pieces:
            yield from self._tried(start + self._width * np.flatnonzero(words == value))

    @cached_property
    def _variables(self) -> tuple[Any, Any]:
        """The places and the values of the writable words that are not zero."""
        places, values = [np.empty(0, np.int64)], [np.empty(0, f"<u{self._width}")]
        for start, words, is_writable in self._pieces:
            if is_writable:
                indices = np.flatnonzero(words)
                places.append(start + self._width * indices)
                values.append(words[indices])
        return np.concatenate(places), np.concatenate(values).astype(np.int64)

    @cached_property
    def _pieces(self) -> list[tuple[int, Any, bool]]:
        pieces = []
        for region in self._view.regions(self._module.base, self._module.end_exclusive):
            if region.readable and (region.writable or not region.executable):
                for start in range(region.start, region.end, _PIECE):
                    self._view.check()
                    data = self._view.read_some(start, min(_PIECE, region.end - start))
                    words = np.frombuffer(data, f"<u{self._width}", len(data) // self._width)
                    pieces.append((start, words, region.writable))
        return pieces
