"""Symbols, disassembly, references and signatures. What needs NumPy or iced-x86 is imported on first use."""

import re
from fnmatch import translate
from itertools import islice, takewhile
from typing import Any

from memscope_mcp.address import hex_address
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.extensions.core.options import MOST_ROWS, option_fields, page_of
from memscope_mcp.extensions.core.parts import Functions
from memscope_mcp.lua.declaration import Fails, lua_function
from memscope_mcp.lua.parameters import Address, Integer, Options, Text
from memscope_mcp.session.lease import Lease
from memscope_mcp.session.pages import describe_page
from memscope_mcp.target import Module, read_prefix

_INSTRUCTIONS_SHOWN, _WITHOUT_A_FUNCTION = 100, 20
_ADD = '"game.exe!add_numbers"'


def _counted(name: str, count: int) -> int:
    if not 0 <= count <= MOST_ROWS:
        raise MemscopeError(Code.INVALID_ARGUMENT, f"The {name} must be from 0 to {MOST_ROWS}, not {count}.")
    return count


def _module_of(lease: Lease, address: int) -> Module:
    lease.check_alive()
    if module := lease.modules.find_by_address(address):
        return module
    detail = f"{hex_address(address)} is in no module. One that was loaded since attach needs modules(refresh=true)."
    raise MemscopeError(Code.INVALID_ADDRESS, detail, hint="For the heap there are watchMemory and scanPointer.")


class Names(Functions):
    @lua_function(
        "findSymbols",
        fails=Fails.ERROR_TABLE,
        example=f'findSymbols("game.exe!add_num*") --> {{{{name = "add_numbers", address = getAddress({_ADD})}}}}',
        yields_to_plugins=True,
    )
    def find(self, glob: Text, limit: Integer = 100) -> list[dict[str, Any]]:
        """Searches exports, imports, ELF symbol tables and local PDBs for "name" or "module!name", in any case, with *
        and ? as wildcards. Rows {module, name, address, at, kind}; C++ names are demangled, and add signature and
        mangled. `at` is an address expression for exactly that symbol."""
        rows: dict[tuple[int, str], dict[str, Any]] = {}
        holder, _, name = glob.strip().partition("!") if re.match(r"[^:<(]*?(?<!operator)!", glob) else ("*", "", glob)
        fits, most = _matcher(name.strip().removeprefix("{").removesuffix("}") or "*"), _counted("limit", limit)
        with self.session.lease() as lease:
            lease.check_alive()
            has_wildcards = "*" in holder or "?" in holder
            modules = [row for row in lease.modules.ordered_by_base if _matcher(holder)(row.name)]
            for module in (
                modules if has_wildcards else lease.modules.find_all(holder) or [lease.modules.require(holder)]
            ):
                self.engine.run.check()
                table = lease.symbols.table(module)
                for problem in table.problems:
                    self.engine.run.note(problem)
                for symbol in table.symbols:
                    if any(map(fits, (symbol.name, symbol.raw, symbol.with_parameters, symbol.name.partition("@")[0]))):
                        row = rows.setdefault((address := module.base + symbol.offset, symbol.name), {})
                        if not row:
                            row |= {"module": module.name, "name": symbol.name, "address": address}
                            row |= {"at": f"{module.name}!{table.spelling(symbol)}", "kind": symbol.origin.value}
                        row |= {"signature": symbol.signature, "mangled": symbol.raw} if symbol.signature else {}
                    if len(rows) > most:
                        self.engine.run.note(f"More than {most} symbols fit; raise the limit, or name a module.")
                        return list(rows.values())[:most]
        if not rows and "*" not in name:
            self.engine.run.note(f'No whole name fits; "*{name[:80]}*" searches inside names.')
        return list(rows.values())

    @lua_function(
        "symbolAt",
        fails=Fails.ERROR_TABLE,
        example=f'symbolAt(getAddress({_ADD}) + 1) --> "game.exe!add_numbers+0x1"',
        yields_to_plugins=True,
    )
    def symbol_at(self, address: Address) -> str:
        """An address as module!name+offset where a symbol is known to cover it; otherwise as module+offset, or hex."""
        with self.session.lease() as lease:
            lease.check_alive()
            if not (symbol := lease.symbols.symbol_at(address)) and (module := lease.modules.find_by_address(address)):
                for problem in lease.symbols.table(module).problems:
                    self.engine.run.note(problem)
            return symbol or lease.modules.describe(address)

    @lua_function(
        "getFunctionRange",
        fails=Fails.ERROR_TABLE,
        example=f'getFunctionRange("game.exe!add_numbers+1") --> {{start = getAddress({_ADD}), name = "add_numbers"}}',
        yields_to_plugins=True,
    )
    def function_range(self, address: Address) -> dict[str, Any]:
        """The function around an address: {start, size, at, name, source}. source is "unwind data", "symbol", or
        "decoding", which is a guess. A part that MSVC moved away from its function also has that one's entry."""
        with self.session.lease() as lease:
            module = _module_of(lease, address)
            table = lease.symbols.table(module)
            if not (function := lease.symbols.function_at(address)):
                is_code = lease.images.code_around(module, address)
                cause = "no table describes it, or it is padding" if is_code else describe_page(lease.target, address)
                detail = f"{lease.modules.describe(address)} is in no known function: {cause}."
                raise MemscopeError(Code.NOT_FOUND, " ".join([detail, *table.problems]))
            symbol = table.exactly_at(function.entry - module.base)
            return {
                "start": function.start,
                "size": function.end - function.start,
                "at": lease.symbols.describe(function.start),
                "name": symbol and symbol.name,
                "source": function.source,
                "entry": function.entry if function.entry != function.start else None,
            }


def _matcher(glob: str) -> Any:
    return re.compile(translate(glob.replace("[", "[[]")), re.IGNORECASE).match


class Instructions(Functions):
    @lua_function(
        "disassemble",
        fails=Fails.ERROR_TABLE,
        example=f'local rows = disassemble({_ADD})\nrows[#rows].text --> "ret"',
        yields_to_plugins=True,
    )
    def disassemble(self, address: Address, count: Integer | None = None) -> list[dict[str, Any]]:
        """Instructions in Intel syntax, without our hooks: rows {address, at, bytes, text}, and target and string for
        what one refers to. Without a count, the rest of the function, up to 100."""
        from memscope_mcp.analysis.code import Code as TargetCode
        from memscope_mcp.analysis.listing import Listing

        with self.session.lease() as lease:
            lease.read(address, 1)
            listing = Listing(code := TargetCode(lease.symbols))
            stream, function = listing.instructions(address), lease.symbols.function_at(address)
            if function and (over := code.instruction_over(address)) and over.ip != address:
                self.engine.run.note(f"That address is inside the instruction at {lease.symbols.describe(over.ip)}.")
            if count is None and function:
                stream = takewhile(lambda instruction: instruction.ip < function.end, stream)
            usual = _INSTRUCTIONS_SHOWN if function else _WITHOUT_A_FUNCTION
            rows = []
            for instruction in islice(stream, usual if count is None else _counted("count", count)):
                self.engine.run.check()
                rows.append(listing.row(instruction))
            if count is None and function and (following := next(stream, None)):
                self.engine.run.note(f"The function goes on at {lease.symbols.describe(following.ip)}.")
            elif count and len(rows) < count:
                self.engine.run.note(f"Readable memory ends after {len(rows)} instructions.")
            return rows

    @lua_function(
        "findXrefs",
        fails=Fails.ERROR_TABLE,
        example='findXrefs("game.exe!the_world")[1].kind --> "data"',
        yields_to_plugins=True,
    )
    def xrefs(self, address: Address, options: Options = None) -> list[dict[str, Any]]:
        """The instructions that call, jump to or use an address, in its module and in those that import it: rows
        {address, at, kind, text}, with via for an import slot or a stub. kind is "call", "jump" or "data". options:
        modules (a list), kind, size (to include that many bytes), offset, limit (1000). For pointers in data, such as a
        vtable's, use scanPointer."""
        from memscope_mcp.analysis.code import Code as TargetCode
        from memscope_mcp.analysis.listing import Listing
        from memscope_mcp.analysis.xrefs import Xrefs

        fields = option_fields(options, "modules", "kind", "size", "offset", "limit")
        goal, (offset, limit) = range(address, address + fields.integer("size", 1, 1, 1 << 20)), page_of(fields, 1000)
        kind = fields.choice("kind", ("call", "jump", "data"), None) if "kind" in fields else None
        with self.session.lease() as lease:
            for problem in lease.symbols.table(_module_of(lease, address)).problems:
                self.engine.run.note(problem)
            modules = lease.modules.ordered_by_base
            if "modules" in fields:
                modules = tuple({lease.modules.require(name) for name in fields.names("modules", 64, 260)})
            listing, describe = Listing(code := TargetCode(lease.symbols)), lease.symbols.describe
            found = [row for row in Xrefs(code, self.engine.run.check).to(goal, modules) if kind in (None, row.kind)]
            lease.check_alive()
            if offset + limit < len(found):
                self.engine.run.note(f"There are {len(found)} references; options.offset and limit give the others.")
            elif not found:
                self.engine.run.note("Calls through a register or a vtable cannot be seen; traceFunction shows those.")
            return [
                {
                    "address": row.ip,
                    "at": describe(row.ip),
                    "kind": kind,
                    "text": listing.text(row),
                    "via": via and describe(via),
                }
                for row, kind, via in found[offset : offset + limit]
            ]

    @lua_function(
        "makeSignature",
        fails=Fails.ERROR_TABLE,
        example=f"local signature = makeSignature({_ADD})\n"
        'local hits = AOBScan(signature.pattern, {scope = {kind = "modules", names = {"game.exe"}}})\n'
        f"hits[1] + signature.offset --> getAddress({_ADD})",
        yields_to_plugins=True,
    )
    def signature(self, address: Address, options: Options = None) -> dict[str, Any]:
        """The shortest pattern that matches only this code in its module, with addresses and branch distances masked so
        that it survives a rebuild. Gives {pattern, offset, module, portable}: the address is the hit plus offset, and
        portable is false if the function alone was not enough. A greater options.min_length makes a second hit in a
        later build less likely."""
        from memscope_mcp.analysis.code import Code as TargetCode
        from memscope_mcp.analysis.signature import sign

        least_size = option_fields(options, "min_length").integer("min_length", 1, 1, 256)
        with self.session.lease() as lease:
            module, code = _module_of(lease, address), TargetCode(lease.symbols)
            if not lease.images.code_around(module, address) or not (instruction := code.instruction_over(address)):
                detail = f"There is no instruction at {lease.symbols.describe(address)}."
                raise MemscopeError(Code.INVALID_ADDRESS, detail, hint="For data, sign an instruction from findXrefs.")
            pattern, start, end, leaves, is_masked = sign(code, module, instruction, least_size, self.engine.run.check)
            if not is_masked:
                self.engine.run.note(
                    "Other code differs from this only in its displacements, so the pattern keeps them and will not "
                    "survive a rebuild. Sign a caller instead."
                )
            elif leaves:
                self.engine.run.note("The pattern reaches beyond its function, which a rebuild may move elsewhere.")
            if read_prefix(lease.target, start, end - start) != code.read(start, end - start):
                self.engine.run.note("The pattern is of the original code, and matches once the hook there is removed.")
            return {
                "pattern": pattern,
                "offset": address - start,
                "module": module.name,
                "portable": is_masked and not leaves,
            }
