"""What can be trusted of one frame: its registers, its place on the stack, and the memory that it had."""

from collections.abc import Callable, Sequence
from functools import cached_property

from memscope_mcp.address import hex_address
from memscope_mcp.arch.architecture import X64, X86
from memscope_mcp.formats.frame_rules import PRESERVED
from memscope_mcp.formats.locals import Scopes, optimized_out, unknown
from memscope_mcp.formats.pdata import Pdata
from memscope_mcp.program.program import Program
from memscope_mcp.stacks.frames import Found, Frame
from memscope_mcp.stacks.locals.entry_values import entry_value
from memscope_mcp.stacks.locals.prologues import Opening, frame_size_of, opening_of
from memscope_mcp.stacks.locals.virtual_frames import virtual_frame
from memscope_mcp.stacks.symbolic.rules import WINDOWS_PRESERVED
from memscope_mcp.stacks.walk import Walk
from memscope_mcp.stacks.windows import tables
from memscope_mcp.target.memory import read_prefix
from memscope_mcp.target.process import Module
from memscope_mcp.target.threads import ThreadCopy

_RED_ZONE = {X64: 128, X86: 0}  # below the stack pointer, where a Linux function that calls none keeps its variables
_HOME_SLOTS = 32  # above the CFA, where a 64-bit Windows function may store the arguments that came in registers
_NEAR = 64 << 10  # what lies this close to a frame is taken for stack
_NOT_SET_UP = "The function is entering or leaving its frame."


class Instant:
    """Memory in which the threads' stacks are as they were copied. All else is read as it is now."""

    def __init__(self, program: Program, copies: Sequence[ThreadCopy]) -> None:
        self._memory = program.memory
        self._stretches = [stretch for copy in copies for stretch in copy.stretches]

    def read_prefix(self, address: int, size: int) -> bytes:
        for start, data, _ in self._stretches:
            if 0 <= address - start < len(data):
                return data[address - start : address - start + size]
        return read_prefix(self._memory, address, size)


class State:
    """A `FrameState`. `caller` gives that of the frame which made the call, if it is known."""

    def __init__(
        self,
        walk: Walk,
        instant: Instant,
        frame: Frame,
        module: Module,
        scopes: Scopes,
        caller: Callable[[], "State | None"],
    ) -> None:
        self.arch = walk.arch
        self.reads_argument = False  # whether the variable in hand is one that the prologue has to store
        self._walk = walk
        self._instant = instant
        self.frame = frame
        self.module = module
        self.scopes = scopes
        self.entry = module.base + scopes.entry  # of the frame's function
        self.caller = caller
        self._is_windows = not walk.images.is_elf(module)
        self._preserved = (WINDOWS_PRESERVED if self._is_windows else PRESERVED)[self.arch]
        self._stack_pointer = frame.registers[self.arch.stack_pointer]

    def register(self, name: str) -> int:
        frame, preserved = self.frame, self._preserved
        has_all = frame.is_interrupted and frame.found in (Found.CONTEXT, Found.TABLE)
        if name not in frame.registers or not (has_all or name in preserved or name == self.arch.stack_pointer):
            raise unknown(f"Needs {name}, which was not saved.")
        return frame.registers[name]

    def frame_register(self, name: str) -> int:
        value = self.register(name)
        if self._is_windows and self.arch.has_pdata:
            self._check_by_unwind_codes()
        elif name == self.arch.stack_pointer:
            return self._settled_stack_pointer()
        elif self.frame.is_interrupted and not self._stack_pointer <= value < self.cfa():
            raise unknown(_NOT_SET_UP)  # the register is the caller's
        return value

    def entry_value(self, name: str) -> int:
        return entry_value(self._walk, self, name)

    def virtual_frame(self) -> int:
        if (address := virtual_frame(self._walk, self.frame, self.module, self.cfa())) is None:
            raise unknown("The PDB does not say where the frame is.")
        return address

    def cfa(self) -> int:
        if self.frame.proven_cfa is None:
            raise unknown("Where the frame begins is not proven.")
        return self.frame.proven_cfa

    def static_address(self, offset: int) -> int:
        if not 1 < offset < self.module.size:  # a linker that discards a variable leaves it an address such as 0
            raise optimized_out()
        return self.module.base + offset

    def read(self, address: int, size: int) -> bytes:
        """Read a variable's own bytes. Those of the stack come from its copy alone."""
        frame, lowest = self.frame, self._stack_pointer
        if lowest - _NEAR <= address < (frame.proven_cfa or lowest) + _NEAR and not self._module_has(address):
            has_red_zone = frame.is_interrupted and not self._is_windows
            if address < lowest - (_RED_ZONE[self.arch] if has_red_zone else 0):
                raise unknown(_NOT_SET_UP)
            if self.reads_argument:
                self._check_stored(address, size)
            data = self._walk.copy.read(address, size)
        else:
            data = self._instant.read_prefix(address, size) if 0 <= address < self.arch.address_limit else b""
        if len(data) < size:
            raise unknown(f"Its memory at {hex_address(address + len(data))} cannot be read, or was not copied.")
        return data

    def _module_has(self, address: int) -> bool:
        return 0 <= address - self.module.base < self.module.size

    def _check_by_unwind_codes(self) -> None:
        """The frame is whole if the codes for the function's body lead to its true CFA."""
        table, offset = self._walk.images.functions(self.module), self.frame.instruction - self.module.base
        if not isinstance(table, Pdata) or not (parts := table.parts_at(offset)):
            return
        top = tables.rule_in_body(parts, parts[0].row.begin_address + parts[0].prologue_size).registers["rsp"]
        if not isinstance(top.base, str) or self.register(top.base) + top.offset != self.cfa():
            raise unknown(_NOT_SET_UP)

    def _settled_stack_pointer(self) -> int:
        walk, entry = self._walk, self.entry
        found = walk.remembered("frame sizes", entry, entry, lambda: frame_size_of(walk.read_code, entry, self.arch))
        pushed = self.cfa() - found.size - self._stack_pointer if found else None
        if pushed is not None and pushed < 0:
            raise unknown(_NOT_SET_UP)
        if not found or pushed is None or (pushed and not found.is_certain):
            raise unknown("The stack pointer has moved by an amount that is not known.")
        return self._stack_pointer + pushed

    def _check_stored(self, address: int, size: int) -> None:
        """Raise unless the argument at an address came on the stack, or the prologue has stored it by now."""
        opening, cfa = self._opening, self.frame.proven_cfa
        is_home = cfa is not None and self._is_windows and self.arch.has_pdata and 0 <= address - cfa < _HOME_SLOTS
        if not is_home and (self.frame.instruction not in opening.code or address >= self.cfa()):
            return
        first_stores: dict[int, int] = {}
        for store in opening.stores:
            if store.base.base == self.arch.stack_pointer:
                start = self.cfa() - self.arch.pointer_size + store.base.offset + store.offset
            elif store.register in self.frame.registers:  # as where the stack was aligned
                start = self.frame.registers[store.register] + store.offset
            else:
                continue
            for byte in range(max(start, address), min(start + store.size, address + size)):
                first_stores.setdefault(byte, store.instruction)
        if is_home and not first_stores:
            raise optimized_out()
        if self.frame.instruction in opening.code and max(first_stores.values(), default=0) >= self.frame.address:
            raise unknown("The prologue has yet to store it.")

    @cached_property
    def _opening(self) -> Opening:
        walk, entry = self._walk, self.entry

        def read() -> Opening:
            return opening_of(walk.read_code, entry, self.arch, self._preserved)

        if not walk.read_code(entry, 1):
            raise unknown("The dump lacks the code that tells whether it was stored.")
        return walk.remembered("openings", entry, entry, read)
