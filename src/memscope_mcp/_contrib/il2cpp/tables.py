"""The tables that IL2CPP keeps in its library. None is exported, so each is found by what it must contain."""

from typing import NamedTuple

import numpy as np

from memscope_mcp._contrib.il2cpp.metadata import MAGIC
from memscope_mcp._contrib.managed.module_data import ModuleData
from memscope_mcp._contrib.managed.search import TimeLimit
from memscope_mcp.plugins.runtime import I32, U32, Module, TargetView, Word, layout_of

_MAX_METADATA = 1 << 28
_SEARCH_SECONDS = 5  # a game's library may have a hundred megabytes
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


class LibraryData(ModuleData):
    def __init__(self, view: TargetView, module: Module) -> None:
        super().__init__(view, module, TimeLimit(view, f"IL2CPP's tables in {module.name}", _SEARCH_SECONDS))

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

    def _is_named(self, module: int, name: bytes) -> bool:
        return self._view.read_some(self._word(module), len(name) + 1) == name + b"\0"

    def _word(self, address: int) -> int:
        return int.from_bytes(self._view.read_some(address, self._width), "little")
