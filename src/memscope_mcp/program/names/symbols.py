"""Names and functions in the modules of one snapshot. Each module is read when it is first asked about."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from memscope_mcp.address import hex_address
from memscope_mcp.arch import flow
from memscope_mcp.arch.architecture import Architecture
from memscope_mcp.errors import Code, MemscopeError, quoted
from memscope_mcp.formats.demangle import demangle
from memscope_mcp.formats.pe import PeImage
from memscope_mcp.program.images import Images
from memscope_mcp.program.names.added import NameSource, added_code_at
from memscope_mcp.program.names.gathering import Gathering
from memscope_mcp.program.names.imports import Imports
from memscope_mcp.program.names.indirect import IndirectFunctions
from memscope_mcp.program.names.symbol import Symbol, SymbolKind
from memscope_mcp.program.names.symbol_table import SymbolTable, spelled
from memscope_mcp.program.names.thunks import THUNK_SIZE, Thunks, split_name
from memscope_mcp.settings import Settings
from memscope_mcp.target.memory import read_prefix
from memscope_mcp.target.process import Module

LONGEST_WALK = 64 << 10  # through code that no table describes
_CHOICES_SHOWN = 8
_MOST_UNKNOWN = 10_000
_FUNCTION_ALIGNMENT = 16
_BEFORE_A_FUNCTION = (b"\xcc\xcc", b"\xc3\xcc")  # int3 after int3, or after ret
_Labelling = Callable[[SymbolTable, Symbol], str]


class FunctionRange(NamedTuple):
    start: int
    end: int
    entry: int  # differs from `start` for a part that the compiler moved elsewhere
    source: str


class Symbols:
    """Turns addresses into names and back. `read_code` shows the code as it is without our hooks."""

    def __init__(
        self, images: Images, read_code: flow.ReadCode, settings: Settings, added: dict[str, NameSource]
    ) -> None:
        self.added = added
        self.images = images
        self.modules = images.snapshot
        self.imports = Imports(images)
        self.read_code = read_code
        self._settings = settings
        self._tables: dict[Module, SymbolTable] = images.facts.cache("symbols")
        self._thunks: dict[Module, Thunks] = images.facts.cache("thunks")
        # Each use of `config.width` asks first whether that is a symbol, which takes milliseconds to deny.
        self._unknown: dict[Module, set[str]] = images.facts.cache("unknown names")

    def table(self, module: Module) -> SymbolTable:
        if module not in self._tables:
            gathering = Gathering(self.images, self.imports, module, self._settings)
            self._tables[module] = gathering.table(self.thunks(module))
        return self._tables[module]

    def arch_at(self, address: int) -> Architecture:
        """Return the architecture of the module around an address, or else that of the program."""
        module = self.modules.find_by_address(address)
        return self.images.arch_of(module) if module else self.images.target.arch

    def describe(self, address: int) -> str:
        return self.symbol_at(address) or self.modules.describe(address)

    def describe_all(self, addresses: Iterable[int]) -> Iterator[str]:
        """Yield `describe` of each address. Neighbours in one function share the work of naming it."""
        alike, start, name = range(0), 0, ""
        for address in addresses:
            if address not in alike:
                alike, start, name = self._named_stretch(address)
            yield f"{name}+{hex_address(address - start)}" if address > start else name

    def _named_stretch(self, address: int) -> tuple[range, int, str]:
        """Return the addresses from this one on that are named after one place, with that place and its name."""
        module = self.modules.find_by_address(address)
        if module and not self.added and not self.thunks(module).destinations:
            with suppress(MemscopeError):
                table, offset = self.table(module), address - module.base
                symbol, code = table.preceding(offset), self.images.code_around(module, address)
                if symbol and code and offset < symbol.offset + symbol.size:
                    end = module.base + table.next_offset(offset, symbol.offset + symbol.size)
                    name = _place_text(module.name, table.code_label(symbol), 0)
                    return range(address, min(end, code.end)), module.base + symbol.offset, name
        return range(0), address, self.describe(address)

    def symbol_at(self, address: int) -> str | None:
        """Return `module!name` or `module!name+0x10`, or None unless a symbol is known to cover `address`."""
        return self._named(address, address, SymbolTable.code_label)

    def describe_frame(self, address: int, inside: int) -> str:
        """Like `describe`, but briefly, and by the function around `inside`. A return address can lie past its end."""
        return self._named(address, inside, SymbolTable.short_label) or self.modules.describe(address)

    def functions_sharing(self, address: int) -> list[str]:
        """Return the names of the functions whose code is at an address, if there are several."""
        with suppress(MemscopeError):
            if (module := self.modules.find_by_address(address)) and (symbol := self._covering(module, address)):
                names = self.table(module).names_at(symbol.offset)
                return names if len(names) > 1 else []
        return []

    def thunks(self, module: Module) -> Thunks:
        if module not in self._thunks:
            self._thunks[module] = Thunks({})
            with suppress(MemscopeError), self.images.parsed(module) as image:
                if isinstance(image, PeImage):
                    self._thunks[module] = Thunks.of(module, image, self.read_code)
        return self._thunks[module]

    def thunks_to(self, address: int) -> list[int]:
        """Return the incremental-link thunks that lead to a function."""
        if not (module := self.modules.find_by_address(address)):
            return []
        return [module.base + thunk for thunk in self.thunks(module).leading_to(address - module.base)]

    def address_of(self, module: Module, name: str) -> int:
        """Return the address of the export with this exact name, or else of any symbol, or else of an import.

        Raises `INVALID_ADDRESS` if the name fits nothing, or several places.
        """
        if (address := self.find(module, name)) is not None:
            return address
        table = self.table(module)
        is_imported = bool(self._slots_named(module, name))
        cause = " It is imported, but not yet bound to one function." if is_imported else table.suggestion(name)
        detail = f"{module.name} exports no {quoted(name)}, and has no such symbol.{cause}"
        raise MemscopeError(Code.INVALID_ADDRESS, " ".join([detail, *table.problems]))

    def find(self, module: Module, name: str) -> int | None:
        """Like `address_of`, but return None if the name fits nothing."""
        if name in self._unknown.get(module, ()):
            return None
        if self._is_exported(module, name):
            address = self._past_thunk(self.images.export_address(module, name))
            return self.imports.copied_variables(module).get(address - module.base, address)
        if thunk := self._thunk_named(module, name):
            return thunk
        table = self.table(module)
        if len(offsets := table.offsets_named(name)) == 1:
            return module.base + min(offsets)
        if offsets:
            labels = [table.label(table.all_at(offset)[-1]) for offset in sorted(offsets)[:_CHOICES_SHOWN]]
            choices = ", ".join(f"{module.name}!{spelled(label)}" for label in labels)
            raise MemscopeError(Code.INVALID_ADDRESS, f"{quoted(name)} fits {len(offsets)} symbols: {choices}.")
        for function in table.undecided:
            if name in (function.name, *(demangle(function.name) or ())):
                return module.base + IndirectFunctions(self.images, module).resolved(function).offset
        if self.images.target.dump and not read_prefix(self.images.target, module.base, 1):
            return None  # only its PDB describes the module, and that may know the name as a variable's field
        slots = self._slots_named(module, name)
        destinations = self.imports.destinations(module)
        bound = {destinations[slot] for slot in slots}
        if len(bound) == 1 and (address := bound.pop()):
            return self._past_thunk(address)
        if not slots and len(unknown := self._unknown.setdefault(module, set())) < _MOST_UNKNOWN:
            unknown.add(name)
        return None

    def function_at(self, address: int) -> FunctionRange | None:
        """Return the function around an address, by unwind data or a symbol's size, or else by decoding."""
        if added := added_code_at(self.added, address):
            label, code = added
            return FunctionRange(code.start, code.start + code.size, code.start, label)
        if not (module := self.modules.find_by_address(address)) or not self.images.code_around(module, address):
            return None
        base, offset = module.base, address - module.base
        if thunk := self.thunks(module).around(offset):
            return FunctionRange(base + thunk, base + thunk + THUNK_SIZE, base + thunk, "symbol")
        symbol = self.table(module).preceding(offset)
        is_in_symbol = symbol is not None and offset < symbol.offset + symbol.size
        if not (symbol and is_in_symbol and symbol.kind is SymbolKind.STUB):
            with suppress(MemscopeError):
                if whole := self.images.functions(module).whole(offset):
                    start, end, entry = (base + place for place in whole)
                    if symbol and base + symbol.offset == start and self.images.is_elf(module):
                        end = max(end, start + symbol.size)  # the unwind data of `clone` stops at its system call
                    return FunctionRange(start, end, entry, "unwind data")
        if symbol and is_in_symbol:
            return FunctionRange(start := base + symbol.offset, start + symbol.size, start, "symbol")
        return self._by_decoding(module, address)

    def end_of_function(self, start: int) -> int:
        """Return the end of a function whose start is known, or that start. No source of names is asked."""
        if module := self.modules.find_by_address(start):
            with suppress(MemscopeError):
                if whole := self.images.functions(module).whole(start - module.base):
                    return module.base + whole[1]
        guesses = flow.functions_from(self.read_code, start, start + LONGEST_WALK, self.arch_at(start))
        return next((end for _, end in guesses), start)

    def boundary_before(self, address: int) -> int | None:
        """Return the last place up to `address` that tables show to lie between two instructions, if it is near."""
        stretch = self.stretch_around(address)
        return stretch.start if stretch else None

    def stretch_around(self, address: int) -> range:
        """Return the addresses from `boundary_before` on that are known to have the same one; none if there is none."""
        if added := added_code_at(self.added, address):
            return range(added[1].start, address + 1)
        module = self.modules.find_by_address(address)
        if not module or not (code := self.images.code_around(module, address)):
            return range(0)
        offset = address - module.base
        if thunk := self.thunks(module).around(offset):
            return range(module.base + thunk, address + 1)
        try:
            function = self.images.functions(module).preceding(offset)
        except MemscopeError:
            function = None
        if function and offset < function.end:
            return range(module.base + function.start, module.base + function.end)
        symbol = self.table(module).preceding(offset)
        known = module.base + max(function.end if function else -1, symbol.offset if symbol else -1)
        return range(known, address + 1) if known >= max(code.start, address - LONGEST_WALK) else range(0)

    def _by_decoding(self, module: Module, address: int) -> FunctionRange | None:
        known = self._start_for_decoding(module, address)
        if known is None:
            return None
        guesses = flow.functions_from(self.read_code, known, address + LONGEST_WALK, self.images.arch_of(module))
        for number, (start, end) in enumerate(guesses):
            if address < end:
                symbol = self.table(module).exactly_at(known - module.base)
                if number == 0 and symbol and symbol.is_export:  # it may begin with what looks like padding
                    return FunctionRange(known, end, known, "decoding")
                return FunctionRange(start, end, start, "decoding") if start <= address else None
        return None

    def _start_for_decoding(self, module: Module, address: int) -> int | None:
        """Return a place at or before `address` at which a function is likely to start or end.

        Most 32-bit PE images have no table of functions, and their jump tables lie among the code, which throws a
        long walk out of step. But MSVC fills the room before a function with breakpoints.
        """
        known, code = self.boundary_before(address), self.images.code_around(module, address)
        if not code or self.images.is_elf(module) or self.images.arch_of(module).has_pdata:
            return known
        first = known or max(code.start, address - LONGEST_WALK)
        before = self.read_code(first, address - first)
        for start in range(address - address % _FUNCTION_ALIGNMENT, first, -_FUNCTION_ALIGNMENT):
            if before.endswith(_BEFORE_A_FUNCTION, 0, start - first) and start - first <= len(before):
                return start
        return first if known or first == code.start else None

    def _named(self, address: int, inside: int, code_label: _Labelling) -> str | None:
        if added := added_code_at(self.added, inside):
            holder, code = added
            return _place_text(holder, code.name, address - code.start)
        with suppress(MemscopeError):
            module = self.modules.find_by_address(inside)
            if module and (found := self._label_and_start(module, inside, code_label)):
                label, start = found
                return _place_text(module.name, label, address - start)
        return None

    def _label_and_start(self, module: Module, address: int, code_label: _Labelling) -> tuple[str, int] | None:
        table, thunks = self.table(module), self.thunks(module)
        if thunk := thunks.around(address - module.base):
            function = table.exactly_at(destination := thunks.destinations[thunk])
            label = code_label(table, function) if function else hex_address(destination)
            return label + thunks.suffix(thunk), module.base + thunk
        if not (symbol := self._covering(module, address)):
            return None
        is_code = self.images.code_around(module, address)
        return code_label(table, symbol) if is_code else table.label(symbol), module.base + symbol.offset

    def _slots_named(self, module: Module, name: str) -> list[int]:
        """Return the module's slots for the imports that can be spelled so."""
        slots = []
        for slot, imported in self.imports.names(module).items():
            plain = self.imports.plain_name(module, imported)
            if name in (imported, plain, *(demangle(plain) or ())):
                slots.append(slot)
        return slots

    def _past_thunk(self, address: int) -> int:
        """Return the function to which an incremental-link thunk leads, and any other address as it is."""
        if module := self.modules.find_by_address(address):
            offset = address - module.base
            return module.base + self.thunks(module).destinations.get(offset, offset)
        return address

    def _thunk_named(self, module: Module, name: str) -> int | None:
        if not (parts := split_name(name)) or split_name(parts[0]):
            return None
        function, number = parts
        is_offset = re.fullmatch(r"0x[0-9A-Fa-f]+", function)
        thunks = self.thunks_to(module.base + int(function, 16) if is_offset else self.address_of(module, function))
        return thunks[number - 1] if 1 <= number <= len(thunks) else None

    def _covering(self, module: Module, address: int) -> Symbol | None:
        table, offset = self.table(module), address - module.base
        if not (symbol := table.preceding(offset)) or offset < symbol.offset + max(symbol.size, 1):
            return symbol
        function = self.function_at(address)
        return table.exactly_at(function.entry - module.base) if function and function.entry <= address else None

    def _is_exported(self, module: Module, name: str) -> bool:
        try:
            return self.images.export_named(module, name) is not None
        except MemscopeError as error:
            if error.error is not Code.INVALID_IMAGE or not any(self.table(module).candidates()):
                raise
            return False


def _place_text(holder: str, label: str, offset: int) -> str:
    name = f"{holder}!{spelled(label)}"
    return f"{name}+{hex_address(offset)}" if offset > 0 else name
