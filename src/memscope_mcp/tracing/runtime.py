"""The routines that all hooks share. They go into a process once, and stay."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from memscope_mcp.address import rounded_up
from memscope_mcp.arch import iced
from memscope_mcp.arch.assembler import Assembled, assemble
from memscope_mcp.arch.faults import faulting
from memscope_mcp.arch.relocate import FAR_JUMP_SIZE, is_call, relocate, unsafe
from memscope_mcp.calls.caller import Caller
from memscope_mcp.calls.loading import load_library
from memscope_mcp.calls.sequence import Call
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.formats.unwind_codes import RUNTIME_FUNCTION, RuntimeFunction
from memscope_mcp.program.hook_marks import CODE_SIZE, HEADER_SIZE, RUNTIME_MAGIC
from memscope_mcp.session.attachment import Attachment
from memscope_mcp.target.memory import PAGE_SIZE, read_prefix
from memscope_mcp.tracing.arena import allocate_block, write_exactly
from memscope_mcp.tracing.plan import Plan
from memscope_mcp.tracing.stubs import (
    callers,
    common,
    conditions,
    counting,
    frame,
    library,
    linux,
    sandbox,
    sockets,
    stacks,
    windows,
)

_HEADER = struct.Struct("<16sQQ32x")  # then the two numbers from which the platform's routines are made


class Moved(NamedTuple):
    """A function's first instructions in their new place, with the unwind data that a fault in them needs."""

    code: bytes
    new_addresses: dict[int, int]  # by the old ones
    run_at: dict[int, int]  # Linux: the slots of those that may fault, by their old addresses
    table: tuple[int, int, int] | None = None  # Windows: the arguments for RtlAddFunctionTable


class Runtime(ABC):
    _numbers: list[int]  # the two in the header
    thread_id: str  # the code that puts it in eax
    limitation: str | None = None  # why no return can be intercepted in this process

    def __init__(self, attachment: Attachment, caller: Caller, blocks: Iterable[int]) -> None:
        """Use the one among `blocks` that already holds these routines, or else install them."""
        self._attachment = attachment
        self._target = attachment.target
        self._caller = caller
        self.unannounced: list[tuple[int, int, int]] = []  # each as `Moved.table`
        for block in blocks:
            magic, *self._numbers = _HEADER.unpack(read_prefix(self._target, block, HEADER_SIZE).ljust(HEADER_SIZE))
            if magic == RUNTIME_MAGIC:
                self.block = block
                code, self.labels = self._assemble()
                if read_prefix(self._target, block + HEADER_SIZE, len(code)) == code:
                    return
        self._install(caller)
        write_exactly(self._attachment, self.block, _HEADER.pack(RUNTIME_MAGIC, *self._numbers))

    @property
    @abstractmethod
    def clock(self) -> str:
        """The code that puts CPU ticks in edx and eax. It may change rcx."""

    @abstractmethod
    def has_ended(self, place: int, stamp: int, caller: int) -> bool:
        """Return whether the stack shows that a call is over. Its return is in the ring by then, if it has one."""

    @abstractmethod
    def learn_call_site(self, return_address: int) -> None: ...

    @abstractmethod
    def system_calls(self, plan: Plan) -> list[int]:
        """Return the numbers of the Linux system calls that a hook with this plan can make."""

    @abstractmethod
    def move(self, instructions: list["iced.Instruction"], origin: int) -> Moved:
        """Relocate instructions to `origin`. An exception that a fault in them becomes still finds its handler."""

    def announce(self) -> None:
        """Tell the system about the unwind data of all newly written code, on one thread of the target."""
        if self.unannounced:
            add_table = self._attachment.libraries.function("RtlAddFunctionTable")
            self._caller.run(self._attachment, [Call(add_table, table) for table in self.unannounced])
            self.unannounced.clear()

    @abstractmethod
    def _routines(self) -> str: ...

    @abstractmethod
    def _install(self, caller: Caller) -> None: ...

    def _assemble(self) -> Assembled:
        clock = f"clock:\n{self.clock}\nret"
        shared = (common.CLAIM, common.COPY, conditions.SHARED, counting.SHARED, callers.INTERCEPT_IF_COVERED)
        source = "\n".join((clock, *shared, self._routines()))
        return assemble(source, self.block + HEADER_SIZE, {"data": self.block + CODE_SIZE})

    def _write_routines(self, data_size: int) -> None:
        self.block = allocate_block(self._attachment, data_size)
        code, self.labels = self._assemble()
        write_exactly(self._attachment, self.block + HEADER_SIZE, code)

    def _word_at(self, address: int) -> int:
        return int.from_bytes(read_prefix(self._target, address, 8), "little")


class LinuxRuntime(Runtime):
    @property
    def _stubs(self) -> int:
        """The address of the stubs that hooked calls return to, or 0 if their library could not be loaded."""
        return self._numbers[0]

    @property
    def _thread_id_offset(self) -> int:
        """Where each thread finds its own id, from FS, or 0 if that is unknown."""
        return self._numbers[1]

    @property
    def clock(self) -> str:
        return sandbox.clock(self.block + CODE_SIZE)

    def has_ended(self, place: int, stamp: int, caller: int) -> bool:
        held = self._word_at(place & ~7)
        return held != caller and not 0 <= held - self._stubs < linux.STUBS_SIZE

    def learn_call_site(self, return_address: int) -> None:
        pass

    def system_calls(self, plan: Plan) -> list[int]:
        needs = {
            sandbox.SYS_GETSOCKOPT: plan.only_if_socket is not None,
            sandbox.SYS_GETTID: not self._thread_id_offset,
            sandbox.SYS_PROCESS_VM_READV: plan.reads_memory,
        }
        return [number for number, is_needed in needs.items() if is_needed] + sockets.system_calls(plan)

    def move(self, instructions: list["iced.Instruction"], origin: int) -> Moved:
        risky = [row for row in faulting(instructions) if self._stubs and not is_call(row)]
        places = relocate(instructions, origin, {row.ip: 0 for row in risky}).new_addresses
        slots = {row.ip: self._slot_for(row, places[row.ip] + FAR_JUMP_SIZE) for row in risky}
        return Moved(*relocate(instructions, origin, slots), slots)

    def _slot_for(self, instruction: "iced.Instruction", goes_on: int) -> int:
        """Return a slot that runs this instruction and then jumps to `goes_on`, filling a free one if need be."""
        encoder = iced.Encoder(64)
        encoder.encode(instruction, 0)
        code, data = linux.slot(bytes(encoder.take_buffer())), struct.pack("<QQ", instruction.ip, goes_on)
        for attempt in range(linux.SLOTS):
            slot: int = self._stubs + linux.FIRST_SLOT + (goes_on // 64 + attempt) % linux.SLOTS * linux.SLOT_SIZE
            held = read_prefix(self._target, slot + linux.SLOT_DATA, len(data))
            if not any(held):
                write_exactly(self._attachment, slot, code)
                write_exactly(self._attachment, slot + linux.SLOT_DATA, data)
                return slot
            if held == data and read_prefix(self._target, slot, len(code)) == code:
                return slot
        raise unsafe(f"`{instruction}` may fault, and all {linux.SLOTS} places with unwind data for that are taken")

    def _routines(self) -> str:
        stubs, offset = self._stubs, self._thread_id_offset
        self.thread_id = linux.thread_id(offset or None)
        self.limitation = None if stubs else "the target cannot load libraries, which exceptions need to pass a hook"
        for_stacks = stacks.linux_routines(stubs, has_thread_pointer=bool(offset))
        return linux.routines(stubs, offset or None) + sockets.linux_routines() + for_stacks

    def _install(self, caller: Caller) -> None:
        offset = self._attachment.control.thread_id_offset()
        self._numbers = [self._load_stubs(caller), offset or 0]
        self._write_routines(PAGE_SIZE)
        self._attachment.control.clear_on_fork(self.labels["data"], PAGE_SIZE)

    def _load_stubs(self, caller: Caller) -> int:
        base = load_library(self._attachment, partial(caller.run, self._attachment), "hooks", library.image())
        return base + library.STUBS_OFFSET if base else 0


class WindowsRuntime(Runtime):
    thread_id = windows.THREAD_ID
    clock = "rdtsc"

    def has_ended(self, place: int, stamp: int, caller: int) -> bool:
        return self._word_at(place - frame.RETURN_ADDRESS + frame.STAMP) != stamp

    def learn_call_site(self, return_address: int) -> None:
        """Note the size of the caller's frame, which holds the stack arguments and is all that need be copied."""
        libraries = self._attachment.libraries
        if module := libraries.modules.find_by_address(return_address):
            size = libraries.images.functions(module).frame_size(return_address - module.base)
            if size and size <= windows.MOST_COPIED:
                row = return_address << 16 | max(rounded_up(size, 16), windows.LEAST_COPIED)
                place = self.block + CODE_SIZE + windows.SITES + 8 * windows.site_index(return_address)
                if not self._word_at(place):  # a row never changes, so no thread can see half of two
                    self._attachment.control.write(place, struct.pack("<Q", row))

    def system_calls(self, plan: Plan) -> list[int]:
        return []

    def move(self, instructions: list["iced.Instruction"], origin: int) -> Moved:
        """Relocate instructions, with unwind data for those that may fault.

        Windows takes code without unwind data for a leaf, which is right only until the stack pointer moves.
        """
        code, new_addresses = relocate(instructions, origin, {})
        base = origin & ~3  # Windows gives a meaning to the low bit of an offset to unwind data
        functions = []
        for instruction in faulting(instructions):
            info = windows.frame_info([row for row in instructions if row.ip < instruction.ip])
            if info and not is_call(instruction):  # a call has pushed its return address by the time it faults
                code += bytes(-(origin + len(code)) % 4)
                start = new_addresses[instruction.ip] - base
                row = RuntimeFunction(start, start + instruction.len, unwind_data=origin + len(code) - base)
                functions.append(RUNTIME_FUNCTION.pack(row))
                code += info
        table = (origin + len(code), len(functions), base) if functions else None
        return Moved(code + b"".join(functions), new_addresses, {}, table)

    def _routines(self) -> str:
        return windows.routines(*self._numbers) + sockets.windows_routines() + stacks.windows_routines()

    def _install(self, caller: Caller) -> None:
        function = self._attachment.libraries.function
        self._numbers = [function("VirtualQuery"), function("VirtualProtect")]
        self._write_routines(sockets.WINDOWS_DATA_SIZE)
        table = self.block + CODE_SIZE - 64
        write_exactly(self._attachment, table, windows.unwind_data(self.labels, self.block, table))
        calls = [
            Call(function("RtlAddFunctionTable"), (table, 1, self.block)),
            Call(function("AddVectoredExceptionHandler"), (1, self.labels["on_exception"])),
        ]
        table_added, handler = caller.run(self._attachment, calls)
        if not table_added.integer & 0xFF or not handler.integer:
            raise MemscopeError(Code.EXECUTION_FAILED, "Windows refused the hooks' unwind data or exception handler.")
