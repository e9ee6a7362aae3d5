"""Assembling, and patches of code and of read-only memory."""

from typing import TYPE_CHECKING, Any

from memscope_mcp.changes.boundaries import whole_instructions
from memscope_mcp.changes.patching import patch
from memscope_mcp.errors import Code
from memscope_mcp.functions.parts import Functions
from memscope_mcp.lua.declaration import Fails, lua_function
from memscope_mcp.lua.parameters import Address, Bytes, Integer, Options, Text
from memscope_mcp.program.program import Program
from memscope_mcp.values.fields import Fields
from memscope_mcp.values.types import byte_string

if TYPE_CHECKING:
    from memscope_mcp.arch.intel.layout import Assembly

_ADD = '"game.exe!add_numbers"'
_NOP = b"\x90"


class Patches(Functions):
    @lua_function(
        "assemble", fails=Fails.ERROR_TABLE, example=f'assemble({_ADD}, "mov eax, 0x64; ret") --> "B8 64 00 00 00 C3"'
    )
    def assemble(self, address: Address, text: Text) -> str:
        """The bytes that instructions in Intel syntax would have at an address, as hex text for patchBytes. It writes
        nothing. Lines or ; separate instructions, and // begins a comment. There are labels, db, dw, dd and dq, and
        short or near before a jump's target. Operands are written as disassemble writes them, so game.exe+0x10,
        module!symbol and $name are addresses. Write hex numbers with 0x."""
        with self.session.reading() as program:
            return byte_string(self._assembled(program, address, text).code)

    @lua_function("nopInstructions", fails=Fails.ERROR_TABLE, example=f"nopInstructions({_ADD}).address --> getAddress({_ADD})")
    def nop_instructions(self, address: Address, count: Integer = 1) -> dict[str, Any]:
        """Replaces whole instructions with nop, as patchBytes would, so that undoChanges puts them back. Gives
        {address, at, size, old, new, replaced}: old and new are hex text, and replaced lists the instructions."""
        from memscope_mcp.analysis.listing import Listing
        from memscope_mcp.program.code import TargetCode

        with self.session.changing() as writer:
            program = writer.program
            code = TargetCode(program.symbols)
            instructions = whole_instructions(program, code, address, count)
            old = code.read(address, instructions[-1].next_ip - address)
            new, replaced = _NOP * len(old), list(map(Listing(code).text, instructions))
            with self.parts.tracing.use() as instruments:
                instruments.installer.refuse_overlap(address, len(new))
                patch(writer, address, new, expected=old)
            return {
                "address": address,
                "at": program.symbols.describe(address),
                "size": len(new),
                "old": byte_string(old),
                "new": byte_string(new),
                "replaced": replaced,
            }

    @lua_function(
        "patchBytes", fails=Fails.ERROR_TABLE, example='patchBytes("game.exe!data_marker", {0x90, 0x90}) --> true'
    )
    def patch_bytes(self, address: Address, bytes: Bytes, options: Options = None) -> bool:
        """Writes a table of bytes, or hex text such as "90 90", to code or read-only memory. All threads are stopped
        meanwhile, none of them inside the bytes, and the protection stays as it was. Bytes that would leave half an
        instruction are refused, unless options.allow_partial is true."""
        fields = Fields(options or {}, "options", Code.INVALID_ARGUMENT, ("allow_partial",))
        allows_partial = fields.boolean("allow_partial")
        with self.session.changing() as writer, self.parts.tracing.use() as instruments:
            instruments.installer.refuse_overlap(address, len(bytes))
            patch(writer, address, bytes, allows_partial=allows_partial)
        return True

    def _assembled(self, program: Program, address: int, text: str) -> "Assembly":
        from memscope_mcp.analysis.assembling import assemble_at

        assembly = assemble_at(program, address, text)
        if assembly.decimals:
            self.engine.run.note(f"Taken as decimal: {', '.join(assembly.decimals[:8])}. A hex number needs 0x.")
        return assembly
