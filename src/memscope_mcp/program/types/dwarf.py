"""Types and global variables from a module's DWARF."""

import struct
import threading
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.formats.dwarf.types.builder import TypeBuilder
from memscope_mcp.formats.dwarf.types.copies import Copies
from memscope_mcp.formats.dwarf.types.index import Index, Names
from memscope_mcp.formats.dwarf.types.variables import is_thread_local, linked_address
from memscope_mcp.formats.dwarf.units import Entry
from memscope_mcp.program.images import Images
from memscope_mcp.program.names.file_search import THEN_REFRESH
from memscope_mcp.program.names.imports import Imports
from memscope_mcp.program.sources.dwarf_files import DwarfFile, dwarf_of
from memscope_mcp.settings import Settings
from memscope_mcp.target.process import Module
from memscope_mcp.values.model import Completer, Type, size_of
from memscope_mcp.values.source import TypeSource, Variable

_OUT_OF_BOUNDS = (IndexError, KeyError, OverflowError, struct.error)


class DwarfTypes(TypeSource):
    """`copied` has the new addresses of the variables that the loader has moved into the program, by their offsets.

    Any thread may use it.
    """

    def __init__(self, module: Module, file: DwarfFile, complete: Completer, copied: Mapping[int, int]) -> None:
        self.file = file
        self._copied = copied
        self._module = module
        self._lock = threading.RLock()
        self._names = Names()
        self._index = Index(file.units, self._names)
        self._copies = Copies(self._names.outliner)
        self._builder = TypeBuilder(self._names, self.reading, complete, self._address_of)

    def type_of(self, user: Entry) -> Type:
        """Return the type of any entry that has one, such as a function's variable. Only its own unit is read."""
        with self.reading():
            return self._builder.type_of(user)

    def type_of_local(self, key: object) -> Type | None:
        return self.type_of(key) if isinstance(key, Entry) else None

    def may_have(self, name: str) -> bool:
        """Return False if it is quick to see that there is no type of this name."""
        with self.reading():
            if self.file.shared_name:
                _ = self.file.units.shared  # raises if it is missing
            return self._index.may_have(name)

    def types_named(self, name: str) -> Sequence[Type]:
        with self.reading():
            places = self._copies.without_copies(self._index.types_named(name))
            entries = [unit.entry_at(offset) for unit, offset in places]
            for entry in entries if len(entries) > 1 else ():
                self._builder.note_place(entry)
            return [self._builder.build(entry) for entry in entries]

    def names(self) -> list[str]:
        with self.reading():
            return self._index.type_names()

    def variables_named(self, name: str) -> Sequence[Variable]:
        with self.reading():
            entries = [unit.entry_at(offset) for unit, offset in self._index.variables_named(name)]
            placed = {address: entry for entry in entries if (address := self._place_of(entry))}
            if placed or not any(map(is_thread_local, entries)):
                return [Variable(name, self._builder.type_of(entry), address) for address, entry in placed.items()]
        detail = f"{self._module.name}!{name} is thread-local: each thread has its own, so it has no one address."
        raise MemscopeError(Code.INVALID_ADDRESS, detail)

    def variable_at(self, address: int) -> Variable | None:
        addresses, names = self._by_address
        if not (count := bisect_right(addresses, address)):
            return None
        for variable in self.variables_named(names[count - 1]):
            with suppress(MemscopeError):  # its type may only be declared
                if variable.address <= address < variable.address + max(1, size_of(variable.type)):
                    return variable
        return None

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turn what damaged DWARF raises into an error that names the file."""
        with self._lock:
            try:
                yield
            except _OUT_OF_BOUNDS:
                raise self._unusable(Code.INVALID_IMAGE, "an offset or a size leads out of its section") from None
            except MemscopeError as error:
                if error.error not in (Code.INVALID_IMAGE, Code.NOT_FOUND) or "hint" in error.extra:
                    raise
                raise self._unusable(error.error, error.detail) from None

    def _unusable(self, code: Code, cause: str) -> MemscopeError:
        detail = f"Cannot use the DWARF of {self._module.name} in {self.file.path or 'its file'}: {cause}."
        way_out = "Install or build that file again."
        if code is Code.NOT_FOUND:
            way_out = f"Install the {self.file.shared_name} of its build, or put it in MEMSCOPE_SYMBOL_PATH."
        return MemscopeError(code, detail, hint=f"{way_out} {THEN_REFRESH}")

    @cached_property
    def _by_address(self) -> tuple[list[int], list[str]]:
        names: dict[int, str] = {}
        with self.reading():
            for name in self._index.variable_names():
                for unit, offset in self._index.variables_named(name):
                    if address := self._place_of(unit.entry_at(offset)):
                        names.setdefault(address, name)
        addresses = sorted(names)
        return addresses, [names[address] for address in addresses]

    def _place_of(self, variable: Entry) -> int | None:
        """A linker that discards a variable leaves its DWARF, with an address such as 0 or -1."""
        offset = (linked_address(variable) or 0) - self.file.link_base
        return self._copied.get(offset, self._module.base + offset) if 1 < offset < self._module.size else None

    def _address_of(self, name: str) -> int | None:
        found = self.variables_named(name)
        return found[0].address if len(found) == 1 else None


def open_dwarf_types(images: Images, module: Module, settings: Settings, complete: Completer) -> DwarfTypes | None:
    file = dwarf_of(images, module, settings)
    return DwarfTypes(module, file, complete, Imports(images).copied_variables(module)) if file else None


def refuse_split_dwarf(images: Images, module: Module, settings: Settings, _: Completer) -> None:
    """Raise if some of a module's types are in .dwo files. Those of its other units can still be used."""
    count = 0
    with suppress(MemscopeError, *_OUT_OF_BOUNDS):  # which `open_dwarf_types` and its source report
        file = dwarf_of(images, module, settings)
        if file and file.units.sections["addr"]:  # all split units have their addresses there
            count = sum(unit.is_split for unit in file.units)
    if count:
        detail = f"{module.name} has the types of {count} of its source files in .dwo files, which are not read."
        raise MemscopeError(Code.NOT_FOUND, detail, hint="Build it without -gsplit-dwarf, or use defineTypes.")
