"""Assembling, and patches of code and of read-only memory."""

from typing import TYPE_CHECKING, Any, TypeAlias

from memscope_mcp.changes.boundaries import whole_instructions
from memscope_mcp.changes.patching import patch
from memscope_mcp.errors import Code, MemscopeError, quoted
from memscope_mcp.functions.checks import option_fields
from memscope_mcp.functions.parts import Functions
from memscope_mcp.lua.declaration import Fails, lua_function
from memscope_mcp.lua.parameters import Address, Bytes, Options, Place, Text, Value, Whole, argument
from memscope_mcp.lua.state import type_name
from memscope_mcp.program.program import Program
from memscope_mcp.project.projects import project_of
from memscope_mcp.session.lease import Lease
from memscope_mcp.values.options import Fields
from memscope_mcp.values.types import byte_string

if TYPE_CHECKING:
    from memscope_mcp.arch.intel.layout import Assembly
    from memscope_mcp.project.patches import NamedPatches

_Row: TypeAlias = dict[str, Any]
_ADD = '"game.exe!add_numbers"'
_DEFINE = f'definePatch("no_sum", {_ADD}, {{assembly = "ret"}})'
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

    @lua_function(
        "nopInstructions", fails=Fails.ERROR_TABLE, example=f"nopInstructions({_ADD})\nundoChanges().restored --> 1"
    )
    def nop_instructions(self, address: Address, count: Whole = 1) -> _Row:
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
    def patch_bytes(self, address: Address, bytes: Value, options: Options = None) -> bool:
        """Writes a table of bytes, hex text such as "90 90", or {assembly = text} as for assemble, to code or read-only
        memory. All threads are stopped meanwhile, none of them inside the bytes, and the protection stays as it was.
        Bytes that would leave half an instruction are refused, unless options.allow_partial is true."""
        fields = Fields(options or {}, "options", Code.INVALID_ARGUMENT, ("allow_partial",))
        allows_partial, given = fields.boolean("allow_partial"), self._bytes_or_assembly(bytes)
        with self.session.changing() as writer, self.parts.tracing.use() as instruments:
            code = self._assembled(writer.program, address, given).code if isinstance(given, str) else given
            instruments.installer.refuse_overlap(address, len(code))
            patch(writer, address, code, allows_partial=allows_partial)
        return True

    @lua_function("definePatch", fails=Fails.ERROR_TABLE, example=f'{_DEFINE}.state --> "off"')
    def define_patch(self, name: Text, address: Value, bytes: Value, options: Options = None) -> _Row:
        """Stores a patch in the program's project, with the original bytes that it is to replace, and writes nothing.
        address may be what makeSignature gave. bytes are as for patchBytes, so also {assembly = text}.
        Addresses in them are worked out anew in each run. options: description. Gives its row of listPatches."""
        from memscope_mcp.arch.intel.layout import Assembly

        scene, fields = self.engine.interpreter, option_fields(options, "description")
        description = fields.text("description", fields.get("description"), 4096) if "description" in fields else ""
        given = argument("address", Options if type_name(address) == "table" else Place, address, scene)
        new = self._bytes_or_assembly(bytes)
        with self.session.lease() as lease:
            project, patches = project_of(lease), _patches_of(lease)
            place = project.place_of(given)
            if isinstance(new, str):
                writes = self._assembled(lease.program, project.resolve(place), new)
            else:
                writes = Assembly(new)
            row = patches.row(patches.define(name, place, writes, description))
            if place.run:
                self.engine.run.note("That address is in no module, so the patch holds for this run only.")
            return row

    @lua_function(
        "setPatch",
        fails=Fails.ERROR_TABLE,
        example=f'{_DEFINE}\nsetPatch("no_sum", true)\nsetPatch("no_sum", false).changed --> true',
    )
    def set_patch(self, name: Text, on: Options) -> _Row:
        """Switches a named patch on (true) or off (false), as patchBytes writes, and only over the bytes that it
        expects. Gives its row of listPatches, with changed = false if it was so already."""
        if not isinstance(on, bool):
            raise MemscopeError(Code.INVALID_ARGUMENT, f"on must be true or false, not {quoted(on)}.")
        with self.session.lease() as lease:
            writer, patches = lease.attachment.writer, _patches_of(lease)
            entry = patches.entry(name)
            site = patches.site(entry)
            if changes := site.now != (site.writes if on else site.expects):
                with self.parts.tracing.use() as instruments:
                    instruments.installer.refuse_overlap(site.address, len(site.now))
                    patches.switch(writer, entry, site)
            return {**patches.row(entry), "changed": changes}

    @lua_function("listPatches", fails=Fails.ERROR_TABLE, example=f'{_DEFINE}\nlistPatches()[1].name --> "no_sum"')
    def list_patches(self) -> list[_Row]:
        """The project's patches: rows {name, state, expression, description, address, at, writes, expects}. state is
        read from the program's bytes: "on", "off", or "unusable", with the cause in problem."""
        with self.session.lease() as lease:
            patches, rows = _patches_of(lease), []
            for entry in project_of(lease).contents().patches.values():
                self.engine.run.check()
                rows.append(patches.row(entry))
            return rows

    @lua_function("removePatch", fails=Fails.ERROR_TABLE, example=f'{_DEFINE}\nremovePatch("no_sum") --> true')
    def remove_patch(self, name: Text) -> bool:
        """Takes a patch out of the project. It writes nothing, so one that is on stays so until undoChanges."""
        with self.session.lease() as lease:
            patches = _patches_of(lease)
            is_on = patches.site_if_on(patches.entry(name))
            with project_of(lease).changing() as contents:
                contents.patches.pop(name, None)
            if is_on:
                self.engine.run.note(f"{name} was on, and its bytes are still there. undoChanges takes them back.")
        return True

    def _bytes_or_assembly(self, given: Any) -> bytes | str:
        """Return the bytes, or the text of {assembly = text}. Plain text is never assembled: `db 90` is hex too."""
        scene = self.engine.interpreter
        if type_name(given) == "table" and given[b"assembly"] is not None:
            source = Fields(argument("bytes", Options, given, scene), "bytes", Code.INVALID_ARGUMENT, ("assembly",))
            return source.text("assembly", source.get("assembly"), 1 << 16)
        try:
            data: bytes = argument("bytes", Bytes, given, scene)
        except MemscopeError as error:
            error.extra.setdefault("hint", 'Give instructions as {assembly = "xor eax, eax; ret"}.')
            raise
        return data

    def _assembled(self, program: Program, address: int, text: str) -> "Assembly":
        from memscope_mcp.analysis.assembling import assemble_at

        assembly = assemble_at(program, address, text)
        if assembly.decimals:
            self.engine.run.note(f"Taken as decimal: {', '.join(assembly.decimals[:8])}. A hex number needs 0x.")
        return assembly


def _patches_of(lease: Lease) -> "NamedPatches":
    from memscope_mcp.project.patches import NamedPatches

    lease.program.check_alive()
    return NamedPatches(project_of(lease), lease.attachment.journal)
