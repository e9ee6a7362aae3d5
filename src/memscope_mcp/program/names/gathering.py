"""Collects one module's names from all their sources: exports, symbol files, imports and the stubs for those."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeVar

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.formats.decoration import IMPORT_POINTER
from memscope_mcp.formats.elf import ElfImage
from memscope_mcp.formats.elf_symbols import PackedSymbols
from memscope_mcp.formats.image import Export
from memscope_mcp.formats.pe import CodeView, PeImage
from memscope_mcp.program.images import Images
from memscope_mcp.program.names.imports import Imports
from memscope_mcp.program.names.indirect import IndirectFunctions
from memscope_mcp.program.names.name_index import NameIndex
from memscope_mcp.program.names.stubs import JUMP_SIZE, StubFinder
from memscope_mcp.program.names.symbol import Symbol, SymbolKind
from memscope_mcp.program.names.symbol_table import SymbolTable
from memscope_mcp.program.names.thunks import Thunks
from memscope_mcp.settings import Settings
from memscope_mcp.target.process import Module

if TYPE_CHECKING:
    from memscope_mcp.program.names.symbol_files import SymbolFiles

_Row = TypeVar("_Row")


class Gathering:
    """Makes one table. A source that is damaged becomes one of the table's problems, and the others still count."""

    def __init__(self, images: Images, imports: Imports, module: Module, settings: Settings) -> None:
        self._images = images
        self._imports = imports
        self._module = module
        self._settings = settings
        self._code = [range(span.start - module.base, span.end - module.base) for span in images.code_spans(module)]
        self._sources: list[NameIndex] = []
        self._problems: list[str] = []
        self._undecided: list[Export] = []

    def table(self, thunks: Thunks) -> SymbolTable:
        if self._images.is_elf(self._module):
            self._add_elf()
        else:
            self._add_pe(thunks)
        return SymbolTable(self._sources, self._problems, self._undecided)

    def _add_elf(self) -> None:
        indirect = IndirectFunctions(self._images, self._module)
        for kind, read in ((SymbolKind.EXPORT, self._elf_exports), (SymbolKind.FILE, self._elf_stored)):
            for symbols in self._attempt(read):
                self._add_packed(symbols, kind)
                self._add(indirect.all_resolved(self._sound(symbols.unusual), self._undecided), kind)
        slots = {row.offset: row for row in self._attempt(self._slots)}
        self._add(self._sound(slots.values()), SymbolKind.IMPORT, "@got")
        self._add(self._sound(self._attempt(lambda: self._stubs(slots))), SymbolKind.STUB, "@plt")

    def _add_pe(self, thunks: Thunks) -> None:
        """Add a PE module's names.

        A linker gives a stub the import's name, which must go on meaning the function.
        """
        exports, bodies = self._attempt(lambda: self._images.own_exports(self._module)), thunks.destinations
        exports = [row._replace(offset=bodies[row.offset]) if row.offset in bodies else row for row in exports]
        stored = self._attempt(self._pe_stored)
        slots = {row.offset: row for row in self._attempt(self._slots)}
        imported_names = {slot.plain_name for slot in slots.values()}
        stubs_by_offset = {stub.offset: stub for stub in self._attempt(lambda: self._stubs(slots))}
        own, pointers = [], []
        for row in stored:
            if row.offset in slots:
                if row.name.startswith(IMPORT_POINTER):
                    pointers.append(row)
            elif row.plain_name in imported_names and (stub := self._stub_named_by(row, slots)):
                stubs_by_offset[stub.offset] = stub
            else:
                own.append(row)
        self._add(self._sound(pointers), SymbolKind.IMPORT)
        self._add(self._sound(exports), SymbolKind.EXPORT)
        self._add(self._sound(own), SymbolKind.FILE)
        self._add(self._sound(slots.values()), SymbolKind.IMPORT, "@iat")
        self._add(self._sound(stubs_by_offset.values()), SymbolKind.STUB, "@thunk")

    @cached_property
    def _finder(self) -> StubFinder:
        return StubFinder(self._images, self._module, self._imports.names(self._module))

    def _stub_named_by(self, symbol: Export, slots: dict[int, Export]) -> Export | None:
        """Return the stub, if the symbol's code is a jump to the import of the same name."""
        base = self._module.base
        slot = self._finder.slot_of_jump_at(base + symbol.offset)
        if slot is None or slots[slot - base].plain_name != symbol.plain_name:
            return None
        return slots[slot - base]._replace(offset=symbol.offset, size=JUMP_SIZE)

    def _add(self, rows: Iterable[Export], kind: SymbolKind, suffix: str = "") -> None:
        if listed := list(rows):
            self._sources.append(NameIndex.of_rows(listed, partial(self._symbol, kind, suffix), suffix))

    def _add_packed(self, symbols: PackedSymbols, kind: SymbolKind) -> None:
        def decode(number: int) -> Symbol | None:
            row = symbols.row(number)
            return self._symbol(kind, "", row) if row and self._is_sound(row) else None

        index = NameIndex(symbols.names, symbols.name_starts, symbols.addresses, symbols.link_base, decode)
        self._sources.append(index)

    def _symbol(self, kind: SymbolKind, suffix: str, row: Export) -> Symbol | None:
        """Return None for a library's variable that the program has a copy of, since the copy bears the name."""
        is_code = any(row.offset in span for span in self._code)
        if not is_code and row.offset in self._imports.copied_variables(self._module):
            return None
        return Symbol.of(row, kind, suffix)

    def _sound(self, rows: Iterable[Export]) -> list[Export]:
        return list(filter(self._is_sound, rows))

    def _is_sound(self, row: Export) -> bool:
        """Return whether a row has a printable name and a place in the module. A damaged table gives others."""
        is_name = bool(row.name) and row.name.isprintable() and "\ufffd" not in row.name
        return is_name and 0 <= row.offset <= self._module.size - (row.size or 1)

    def _attempt(self, read: Callable[[], list[_Row]]) -> list[_Row]:
        try:
            return read()
        except MemscopeError as error:
            if error.error is not Code.INVALID_IMAGE:
                raise
            if error.detail not in self._problems:
                self._problems.append(error.detail)
            return []

    def _elf_exports(self) -> list[PackedSymbols]:
        with self._images.parsed(self._module) as image:
            return image.dynamic_symbols() if isinstance(image, ElfImage) else []

    def _slots(self) -> list[Export]:
        module, size = self._module, self._images.arch_of(self._module).pointer_size
        return [
            Export.marked(name, self._imports.plain_name(module, name), slot - module.base, size)
            for slot, name in self._imports.names(module).items()
        ]

    def _stubs(self, slots: dict[int, Export]) -> list[Export]:
        base, stubs = self._module.base, self._imports.stubs(self._module) if slots else []
        return [slots[stub.slot - base]._replace(offset=stub.start - base, size=stub.size) for stub in stubs]

    def _elf_stored(self) -> list[PackedSymbols]:
        files = self._files()
        with self._images.parsed(self._module, "the symbols") as image:
            symbols = files.elf_symbols(image) if isinstance(image, ElfImage) else []
        self._note(files.problems, has_some=bool(symbols))
        return symbols

    def _pe_stored(self) -> list[Export]:
        files, dump = self._files(), self._images.target.dump
        if dump and (record := CodeView.of(dump.code_views.get(self._module.base, b""))):
            symbols = files.from_pdb(record)
        else:
            with self._images.parsed(self._module, "the symbols") as image:
                symbols = files.pe_symbols(image) if isinstance(image, PeImage) else []
        self._note(files.problems, has_some=bool(symbols))
        return symbols

    def _files(self) -> "SymbolFiles":
        from memscope_mcp.program.names.symbol_files import SymbolFiles  # start-up need not wait for it

        return SymbolFiles(self._images.target, self._module, self._images.arch_of(self._module), self._settings)

    def _note(self, problems: list[str], *, has_some: bool) -> None:
        if problems:
            part = "all the symbols" if has_some else "the symbols"
            self._problems.append(f"Cannot use {part} of {self._module.name}: {'; '.join(problems)}.")
