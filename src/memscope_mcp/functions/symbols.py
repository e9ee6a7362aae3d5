"""Symbols, and the bounds of functions."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import translate
from itertools import groupby, islice
from typing import Any

from memscope_mcp.address import hex_address, unknown_module
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.functions.checks import row_count
from memscope_mcp.functions.parts import Functions
from memscope_mcp.lua.declaration import Fails, lua_function
from memscope_mcp.lua.parameters import Address, Integer, Text
from memscope_mcp.program.names.added import added_code_at
from memscope_mcp.program.names.symbol import Symbol, SymbolKind
from memscope_mcp.program.names.symbol_table import spelled
from memscope_mcp.program.pages import describe_page
from memscope_mcp.program.program import Program
from memscope_mcp.target.process import Module

_ADD = '"game.exe!add_numbers"'
_NAMES_SHOWN = 16
_AFTER_A_METHOD = re.compile(r"(?<=\w)[<(@][^:]*$")
_NAMES_A_MODULE = re.compile(r"[^:<(]*?(?<!operator)!")  # and the `!` is no part of a C++ name


def module_of(program: Program, address: int) -> Module:
    """Return the module around an address, or raise `INVALID_ADDRESS`."""
    program.check_alive()
    if module := program.modules.find_by_address(address):
        return module
    detail = f"{hex_address(address)} is in no module."
    raise MemscopeError(Code.INVALID_ADDRESS, detail, hint="For the heap there are watchMemory and scanPointer.")


class SymbolLookups(Functions):
    @lua_function(
        "findSymbols",
        fails=Fails.ERROR_TABLE,
        example=f'findSymbols("game.exe!add_num*") --> {{{{name = "add_numbers", address = getAddress({_ADD})}}}}',
    )
    def find(self, glob: Text, limit: Integer = 100) -> list[dict[str, Any]]:
        """Searches exports, imports, symbol tables and local PDBs for "name" or "module!name", in any case, with * and
        ? as wildcards. Rows {module, name, address, at, kind}; C++ names are demangled, and add signature and mangled.
        A 32-bit `_name@8` is `name`. `at` is an address expression for exactly that symbol. Where several functions
        share the code, name_count says how many, and names has up to 16. Imports and their stubs come last."""
        holder, name = glob.strip().split("!", 1) if _NAMES_A_MODULE.match(glob) else ("*", glob)
        name = name.strip().removeprefix("{").removesuffix("}") or "*"
        fits, most = _matcher(name), row_count("limit", limit)
        rows: list[dict[str, Any]] = []
        with self.session.reading() as program:
            program.check_alive()
            labels = list(filter(_matcher(holder), program.name_sources))
            modules = _modules_named(program, holder, may_be_none=bool(labels))
            for label in labels:
                try:
                    rows += islice(_added_rows(program, label, name), most + 1 - len(rows))
                except MemscopeError as error:
                    if not modules:
                        raise
                    self.engine.run.note(error.detail)
            for module in modules:
                self.engine.run.check()
                table = program.symbols.table(module)
                for problem in table.problems:
                    self.engine.run.note(problem)
                if undecided := sorted({row.name for row in table.undecided if fits(row.name)}):
                    names = ", ".join(undecided[:_NAMES_SHOWN])
                    self.engine.run.note(f"{module.name} has indirect functions that are not bound yet: {names}.")
                rows += islice(_rows(program, module, name), most + 1 - len(rows))
                if len(rows) > most:
                    break
            rows.sort(key=lambda row: row["kind"] in (SymbolKind.IMPORT, SymbolKind.STUB))
            if len(rows) > most:
                self.engine.run.note(f"More than {most} symbols fit; raise the limit, or name a module.")
                return rows[:most]
            if not rows and "*" not in name:
                near = program.symbols.table(modules[0]).suggestion(name) if len(modules) == 1 else ""
                self.engine.run.note(f'No whole name fits.{near} "*{name[:80]}*" searches inside names.')
        return rows

    @lua_function(
        "symbolAt", fails=Fails.ERROR_TABLE, example=f'symbolAt(getAddress({_ADD}) + 1) --> "game.exe!add_numbers+0x1"'
    )
    def symbol_at(self, address: Address) -> str:
        """An address as module!name+offset where a symbol is known to cover it; otherwise as module+offset, or hex.
        Code that several functions share is module!{a | b}, and getFunctionRange lists them all."""
        with self.session.reading() as program:
            program.check_alive()
            symbol, module = program.symbols.symbol_at(address), program.modules.find_by_address(address)
            for source in [] if symbol else program.name_sources.values():
                try:
                    source.code_at(address)
                except MemscopeError as error:
                    self.engine.run.note(error.detail)
            if module and not symbol:
                for problem in program.symbols.table(module).problems:
                    self.engine.run.note(problem)
            return symbol or program.modules.describe(address)

    @lua_function(
        "getFunctionRange",
        fails=Fails.ERROR_TABLE,
        example=f'getFunctionRange("game.exe!add_numbers+1") --> {{start = getAddress({_ADD}), name = "add_numbers"}}',
    )
    def function_range(self, address: Address) -> dict[str, Any]:
        """The function around an address: {start, size, at, name, source}. source is "unwind data", "symbol", or
        "decoding", which is a guess. A part that MSVC moved away from its function also has that one's entry.
        Where several functions share the code, names lists them all."""
        with self.session.reading() as program:
            if added := added_code_at(program.name_sources, address):
                label, code = added
                at = program.symbols.describe(code.start)
                return {"start": code.start, "size": code.size, "at": at, "name": code.name, "source": label}
            module = module_of(program, address)
            table = program.symbols.table(module)
            if not (function := program.symbols.function_at(address)):
                is_code = program.images.code_around(module, address)
                cause = "no table describes it, or it is padding" if is_code else describe_page(program.memory, address)
                detail = f"{program.modules.describe(address)} is in no known function: {cause}."
                raise MemscopeError(Code.NOT_FOUND, " ".join([detail, *table.problems]))
            symbol = table.exactly_at(function.entry - module.base)
            return {
                "start": function.start,
                "size": function.end - function.start,
                "at": program.symbols.describe(function.start),
                "name": symbol and symbol.name,
                "names": _shared_names(program, module, function.entry - module.base),
                "source": function.source,
                "entry": function.entry if function.entry != function.start else None,
            }


def _added_rows(program: Program, label: str, glob: str) -> Iterator[dict[str, Any]]:
    """Yield a row for each of a plugin's names that fits, with or without its parameters and generic arguments."""
    fits = _matcher(glob)
    for name, start, _ in program.name_sources[label].matching(glob):
        if fits(name) or fits(name.partition("(")[0]) or fits(_AFTER_A_METHOD.sub("", name)):
            place = {"address": start} if start else {"not_compiled": True}
            yield {"module": label, "name": name, **place, "at": f"{label}!{spelled(name)}", "kind": "method"}


def _rows(program: Program, module: Module, glob: str) -> Iterator[dict[str, Any]]:
    """Yield one row for each symbol that fits, though several sources may give it, with and without its signature."""
    table, fits = program.symbols.table(module), _matcher(glob)
    fitting = (symbol for symbol in table.candidates(glob) if any(map(fits, _spellings(symbol))))
    for offset, symbols in groupby(fitting, key=lambda symbol: symbol.offset):
        by_name: dict[str, list[Symbol]] = {}
        for symbol in symbols:
            by_name.setdefault(symbol.name, []).append(symbol)
        shared = _shared_names(program, module, offset)
        for name, alike in by_name.items():
            overloads = {symbol.signature: symbol for symbol in alike if symbol.signature}
            for symbol in overloads.values() or alike[:1]:
                best = symbol if len(overloads) > 1 else alike[0]
                yield {
                    "module": module.name,
                    "name": name,
                    "address": module.base + offset,
                    "at": f"{module.name}!{spelled(table.label(best))}",
                    "kind": best.kind.value,
                    "signature": symbol.signature,
                    "mangled": symbol.raw if symbol.signature or symbol.unmarked else None,
                    "names": shared and shared[:_NAMES_SHOWN],
                    "name_count": shared and len(shared),
                }


def _spellings(symbol: Symbol) -> tuple[str, ...]:
    spellings = (symbol.name, symbol.raw, symbol.with_parameters, symbol.name.partition("@")[0])
    return (*spellings, symbol.unmarked) if symbol.unmarked else spellings


def _shared_names(program: Program, module: Module, offset: int) -> list[str] | None:
    """Return the names of the functions whose code this is, if there are several."""
    names = program.symbols.table(module).names_at(offset)
    return names if len(names) > 1 and program.images.code_around(module, module.base + offset) else None


def _modules_named(program: Program, glob: str, *, may_be_none: bool) -> Sequence[Module]:
    if "*" in glob or "?" in glob:
        fits = _matcher(glob)
        modules = [module for module in program.modules.ordered_by_base if fits(module.name)]
        if modules or may_be_none:
            return modules
        raise unknown_module(glob, program.modules.names())
    if may_be_none and not program.modules.find_all(glob) and not program.modules.find(glob):
        return []
    return program.modules.find_all(glob) or [program.modules.require(glob)]


def _matcher(glob: str) -> Any:
    return re.compile(translate(glob.replace("[", "[[]")), re.IGNORECASE).match
