"""Disassembly, references and signatures. What needs NumPy or iced-x86 is imported on first use."""

from itertools import islice, takewhile
from typing import Any

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.functions.checks import option_fields, page_of, row_count
from memscope_mcp.functions.parts import Functions
from memscope_mcp.functions.symbols import module_of
from memscope_mcp.lua.declaration import Fails, lua_function
from memscope_mcp.lua.parameters import Address, Integer, Options
from memscope_mcp.program.pages import lacks, region_at
from memscope_mcp.program.program import Program
from memscope_mcp.target.memory import EXECUTABLE, read_prefix
from memscope_mcp.target.process import Module
from memscope_mcp.values.columns import Columns

_INSTRUCTIONS_SHOWN, _WITHOUT_A_FUNCTION = 100, 20
_UNPROVEN_SHOWN = 5
_UNSEEN_CALLS = "Calls through a register or a vtable cannot be seen; traceFunction shows those."
_UNSEEN_USES = (
    "Code usually refers to the start of a string or of a structure, so try that. "
    "Uses through a pointer cannot be seen; watchMemory shows those."
)
_ADD = '"game.exe!add_numbers"'


def _require_code(program: Program, module: Module) -> None:
    """Raise `READ_ERROR` if a dump holds only pieces of the module's code, since the answer would be wrong."""
    if lacks(program.memory, module, EXECUTABLE):
        raise MemscopeError(
            Code.READ_ERROR,
            f"That takes all the code of {module.name}, and the dump does not have it.",
            hint="Put the file of the same build beside the dump, or in MEMSCOPE_SYMBOL_PATH, and attach again.",
        )


class Instructions(Functions):
    @lua_function(
        "disassemble", fails=Fails.ERROR_TABLE, example=f'local rows = disassemble({_ADD})\nrows[#rows].text --> "ret"'
    )
    def disassemble(self, address: Address, count: Integer | None = None) -> list[dict[str, Any]]:
        """Instructions in Intel syntax, without our hooks: rows {address, at, bytes, text}, and target and string for
        what one refers to. Without a count, the rest of the function, up to 100."""
        from memscope_mcp.analysis.listing import Listing
        from memscope_mcp.program.code import TargetCode

        with self.session.reading() as program:
            program.read(address, 1)
            code = TargetCode(program.symbols)
            listing = Listing(code)
            stream, function = listing.instructions(address), program.symbols.function_at(address)
            if function and (over := code.instruction_over(address)) and over.ip != address:
                self.engine.run.note(f"That address is inside the instruction at {program.symbols.describe(over.ip)}.")
            if count is None and function:
                stream = takewhile(lambda instruction: instruction.ip < function.end, stream)
            usual = _INSTRUCTIONS_SHOWN if function else _WITHOUT_A_FUNCTION
            wanted = usual if count is None else row_count("count", count)
            rows, reached = [], address
            for instruction in islice(stream, wanted):
                self.engine.run.check()
                rows.append(listing.row(instruction))
                reached = instruction.next_ip
            is_short = reached < function.end if count is None and function else len(rows) < wanted
            if count is None and function and (following := next(stream, None)):
                self.engine.run.note(f"The function goes on at {program.symbols.describe(following.ip)}.")
            elif is_short:
                self.engine.run.note(f"Readable memory ends after {len(rows)} instructions.")
            return rows

    @lua_function("findXrefs", fails=Fails.ERROR_TABLE, example='findXrefs("game.exe!the_world")[1].kind --> "data"')
    def xrefs(self, address: Address, options: Options = None) -> Columns:
        """The instructions that call, jump to or use an address, in its module and in those that import it: rows
        {address, at, kind, text}, with via for an import slot or a stub. kind is "call", "jump" or "data". options:
        modules (a list), kind, size (to include that many bytes), offset, limit (1000). For pointers in data, such as a
        vtable's, use scanPointer."""
        from memscope_mcp.analysis.listing import Listing
        from memscope_mcp.analysis.xrefs import Xrefs
        from memscope_mcp.program.code import TargetCode

        fields = option_fields(options, "modules", "kind", "size", "offset", "limit")
        goal, (offset, limit) = range(address, address + fields.integer("size", 1, 1, 1 << 20)), page_of(fields, 1000)
        kind = fields.choice("kind", ("call", "jump", "data"), None) if "kind" in fields else None
        with self.session.reading() as program:
            for problem in program.symbols.table(module_of(program, address)).problems:
                self.engine.run.note(problem)
            modules = program.modules.ordered_by_base
            if "modules" in fields:
                modules = tuple({program.modules.require(name) for name in fields.names("modules", 64, 260)})
            for module in modules if "modules" in fields else [module_of(program, address)]:
                _require_code(program, module)
            if lacking := sum(lacks(program.memory, module, EXECUTABLE) for module in modules):
                self.engine.run.note(f"The dump lacks code of {lacking} other modules, so references there are missed.")
            code, describe = TargetCode(program.symbols), program.symbols.describe
            listing = Listing(code)
            search = Xrefs(code, listing.operands, self.engine.run.check)
            found = [row for row in search.to(goal, modules) if kind in (None, row.kind)]
            program.check_alive()
            if search.unproven:
                places = ", ".join(map(describe, search.unproven[:_UNPROVEN_SHOWN]))
                self.engine.run.note(
                    f"Left out: {len(search.unproven)} with the right offset from the GOT, but from a register that "
                    f"is not known to hold it, as at {places}."
                )
            if offset + limit < len(found):
                self.engine.run.note(f"There are {len(found)} references; options.offset and limit give the others.")
            elif not found:
                region = region_at(program.memory, address)
                self.engine.run.note(_UNSEEN_CALLS if region and region.protection & EXECUTABLE else _UNSEEN_USES)
            page = found[offset : offset + limit]
            addresses = [row.instruction.ip for row in page]
            ways_in = {via: describe(via) for via in {row.via for row in page} if via}
            columns = {
                "address": addresses,
                "at": list(program.symbols.describe_all(addresses)),
                "kind": [row.kind for row in page],
                "text": [listing.text(row.instruction, row.references) for row in page],
                "via": [ways_in[row.via] if row.via else None for row in page],
            }
            return Columns(len(page), columns)

    @lua_function(
        "makeSignature",
        fails=Fails.ERROR_TABLE,
        example=f"local signature = makeSignature({_ADD})\n"
        'local hits = AOBScan(signature.pattern, {scope = {kind = "modules", names = {"game.exe"}}})\n'
        f"hits[1] + signature.offset --> getAddress({_ADD})",
    )
    def signature(self, address: Address, options: Options = None) -> dict[str, Any]:
        """A short pattern that matches only this code in its module, with addresses and branch distances masked so
        that it survives a rebuild. Gives {pattern, offset, module, portable}: the address is the hit plus offset, and
        portable is false if the function alone was not enough. options.min_length is 12 where the function has room,
        since fewer bytes may match by chance; 1 gives the shortest."""
        from memscope_mcp.analysis.signature import sign
        from memscope_mcp.changes.originals import Originals

        fields = option_fields(options, "min_length")
        least_size = fields.integer("min_length", 1, 1, 256) if "min_length" in fields else None
        with self.session.lease() as lease:
            program = lease.program
            module, code = module_of(program, address), Originals(program, lease.attachment.journal).code()
            _require_code(program, module)
            if not program.images.code_around(module, address) or not (instruction := code.instruction_over(address)):
                detail = f"There is no instruction at {program.symbols.describe(address)}."
                raise MemscopeError(Code.INVALID_ADDRESS, detail, hint="For data, sign an instruction from findXrefs.")
            pattern, start, end, leaves, is_masked = sign(code, module, instruction, least_size, self.engine.run.check)
            if not is_masked:
                self.engine.run.note(
                    "Other code differs from this only in its displacements, so the pattern keeps them and will not "
                    "survive a rebuild. Sign a caller instead."
                )
            elif leaves:
                self.engine.run.note("The pattern reaches beyond its function, which a rebuild may move elsewhere.")
            if read_prefix(program.memory, start, end - start) != code.read(start, end - start):
                self.engine.run.note("The pattern is of the original code, so a scan misses it under a hook or patch.")
            return {
                "pattern": pattern,
                "offset": address - start,
                "module": module.name,
                "portable": is_masked and not leaves,
            }
