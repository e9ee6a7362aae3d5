"""Decides whether a function's entry can be patched, and whether its return may be intercepted."""

from __future__ import annotations

from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

from memscope_mcp.address import hex_address
from memscope_mcp.arch import flow, iced
from memscope_mcp.arch.architecture import X64
from memscope_mcp.arch.faults import faulting
from memscope_mcp.arch.flow import ReadCode
from memscope_mcp.arch.relocate import JUMP_SIZE, SHORT_JUMP_SIZE, displaced, unsafe
from memscope_mcp.program.hook_marks import Pad
from memscope_mcp.program.images import Images
from memscope_mcp.program.libraries import LoadedLibraries
from memscope_mcp.target.memory import cached, read_prefix
from memscope_mcp.target.process import Module
from memscope_mcp.target.spans import Span
from memscope_mcp.target.target import Target
from memscope_mcp.tracing import managed

if TYPE_CHECKING:
    import numpy as np

_UNLISTED_SIZE = 0x1000  # how far code without unwind data is followed
_HOT_PATCH_ROOM = 32  # the padding before a function
_PAD_REACH = 126  # of a short jump, either way
_LONG_JUMPS = (b"\xe9", b"\xff\x25")
_LOADER = ("dlopen", "dlmopen", "dlsym", "dlvsym", "dl_iterate_phdr")
_NEED_THEIR_CALLER = (
    *(*_LOADER, "backtrace", "mcount", "__fentry__"),
    *("setjmp", "_setjmp", "__sigsetjmp", "_setjmpex", "__intrinsic_setjmp", "__intrinsic_setjmpex"),
    *("vfork", "getcontext", "swapcontext", "RtlCaptureContext", "RtlCaptureStackBackTrace", "RtlWalkFrameChain"),
    *("KiUserExceptionDispatcher", "KiUserApcDispatcher", "KiUserCallbackDispatcher", "LdrInitializeThunk"),
)


class Site(NamedTuple):
    """A function's entry that can be patched, and what speaks against it."""

    address: int
    moved: list[iced.Instruction]
    code: bytes  # of those instructions, and any padding that the jump covers
    hazard: str | None = None  # why the patch itself may do harm; a user may overrule that
    entry_only: str | None = None  # why the return must be left alone
    is_certain: bool = True  # otherwise that is a precaution, which a user may overrule
    pad: Pad | None = None


class _Traits(NamedTuple):
    """What a module means for hooks on all of its functions."""

    is_go: bool
    may_be_managed: bool
    needing_their_caller: set[int]  # its functions that work with their caller's address or frame


class Sites:
    """Examines the entries of functions. `read` must show the code as it is without hooks."""

    def __init__(self, target: Target, libraries: LoadedLibraries, read: ReadCode) -> None:
        self._target = target
        self._libraries = libraries
        self._read_afresh = read
        self._read = cached(read)
        self._traits: dict[Module, _Traits] = {}
        self._branches: WeakKeyDictionary[Images, dict[Module, tuple[np.ndarray, np.ndarray]]] = WeakKeyDictionary()

    def refresh(self) -> None:
        """Forget the code that was read, which serves all the functions that are examined together."""
        self._read = cached(self._read_afresh)
        self._traits.clear()

    def examine(self, address: int) -> Site:
        """Return what a hook on this function must know, or raise `UNSAFE_PATCH`. Call `refresh` first."""
        module = self._libraries.modules.find_by_address(address)
        body = self._body(module, address) if module else range(address, address + _UNLISTED_SIZE)
        self._refuse_foreign_patch(module, address)
        moved = displaced(self._read, address)
        if _checks_a_go_stack(moved) or (module and self._traits_of(module).is_go):
            raise unsafe("it is Go code, whose runtime moves stacks and must know every frame on them")
        patched = range(address + 1, address + JUMP_SIZE)
        for instruction in flow.reachable(self._read, address, body, X64):
            target = flow.branch_target(instruction)
            if target in patched or (target == address and not instruction.is_call_near):
                raise unsafe(f"the jump at +{instruction.ip - address} leads back into the bytes to be replaced")
        pad = None
        if module and (source := self._foreign_branch(module, patched)):
            if not (pad := self._pad_for(module, address)):
                place = self._libraries.modules.describe(source)
                raise unsafe(f"the jump at {place} leads into the bytes to be replaced")
            moved = displaced(self._read, address, SHORT_JUMP_SIZE)
        code = self._read(address, max(JUMP_SIZE, moved[-1].next_ip - address))
        site = Site(address, moved, code, self._hazard(module, moved), pad=pad)
        if module and address in self._traits_of(module).needing_their_caller:
            return site._replace(entry_only="it works with its caller's address or frame")
        if precaution := self._precaution(module, address):
            return site._replace(entry_only=precaution, is_certain=False)
        return site

    def _traits_of(self, module: Module) -> _Traits:
        if module not in self._traits:
            images = self._libraries.images
            exports = (images.export_named(module, name) for name in _NEED_THEIR_CALLER)
            needing = {module.base + export.offset for export in exports if export}
            self._traits[module] = _Traits(self._is_go(module), managed.may_be_managed(images, module), needing)
        return self._traits[module]

    def _pad_for(self, module: Module, address: int) -> Pad | None:
        """Return padding that nothing runs, for a function that has room for a short jump only.

        glibc's mempcpy enters memcpy after three bytes. Other modules' padding may be in use by other tools.
        """
        is_c_library = self._libraries.images.is_elf(module) and module in self._libraries.system_modules()
        if not is_c_library or self._foreign_branch(module, range(address + 1, address + SHORT_JUMP_SIZE)):
            return None
        for instruction in flow.decode(self._read, self._known_start(module, address - _PAD_REACH), X64):
            start = instruction.next_ip
            if start > address + _PAD_REACH:
                break
            is_last = instruction.mnemonic in (iced.Mnemonic.RET, iced.Mnemonic.JMP)
            if is_last and start >= address - _PAD_REACH and self._is_free_padding(module, start):
                return Pad(start, self._read(start, JUMP_SIZE))
        return None

    def _is_free_padding(self, module: Module, start: int) -> bool:
        room = range(start, start + JUMP_SIZE)
        fillers = takewhile(lambda instruction: instruction.ip in room, flow.decode(self._read, start, X64))
        return (
            all(filler.mnemonic in (iced.Mnemonic.NOP, iced.Mnemonic.INT3) for filler in fillers)
            and read_prefix(self._target, start, JUMP_SIZE) == self._read(start, JUMP_SIZE)  # no other hook has it
            and self._known_start(module, room[-1]) < start
            and not self._foreign_branch(module, room)
        )

    def _precaution(self, module: Module | None, address: int) -> str | None:
        """Return why the function may need its true return address, if it may."""
        if module and (name := self._tail_called_loader(module, address)):
            return f"it may end in a jump to {name}, which needs its true caller"
        if flow.reads_return_address(self._read, address):
            return "it reads its own return address"
        if self._may_be_managed(module):
            return "it may be compiled by a runtime that walks its stacks"
        return None

    def _may_be_managed(self, module: Module | None) -> bool:
        if module:
            return self._traits_of(module).may_be_managed
        return managed.may_be_managed(self._libraries.images, None)

    def _hazard(self, module: Module | None, moved: list[iced.Instruction]) -> str | None:
        """Return why moving these instructions may harm the program, if it may."""
        images, address = self._libraries.images, moved[0].ip
        function = images.functions(module).preceding(address - module.base) if module else None
        if module and function and address - module.base >= function.end:
            function = None
        is_generated = not module or (not function and images.is_elf(module))  # PE does not list leaf functions
        if is_generated and (runtime := managed.rewriting_runtime(images, module)):
            return f"it may be code of {runtime}, which moves, copies and rewrites its code"
        for instruction in faulting(moved):
            has_handler = (
                module
                and function
                and function.handles_from is not None
                and instruction.ip - module.base >= function.handles_from
            )
            if has_handler or managed.may_expect_faults(images, module, has_unwind_data=not is_generated):
                return f"`{instruction}` may fault, and the program could not tell where once that has been moved"
        return None

    def _refuse_foreign_patch(self, module: Module | None, address: int) -> None:
        """Raise `UNSAFE_PATCH` if another tool's patch overlaps ours in part.

        A jump at the very entry is no obstacle, since it can be moved like any other.
        """
        for instruction in flow.decode(self._read, address, X64):
            if instruction.ip >= address + JUMP_SIZE:
                return
            target = flow.branch_target(instruction) or 0
            leads_back = instruction.is_jmp_short and JUMP_SIZE <= address - target <= _HOT_PATCH_ROOM
            if leads_back and self._is_hot_patch(module, target):
                raise unsafe(f"it is hot-patched: it begins with a jump back to another at {hex_address(target)}")
            leaves_module = instruction.is_jmp_near and module and not module.base <= target < module.end_exclusive
            holds_its_target = (
                instruction.is_jmp_near_indirect and instruction.ip_rel_memory_address == instruction.next_ip
            )
            if instruction.ip > address and (leaves_module or holds_its_target):
                raise unsafe(f"another tool has put a jump at +{instruction.ip - address}, and may take it out again")
            if flow.ends_flow(instruction):
                return

    def _is_hot_patch(self, module: Module | None, address: int) -> bool:
        """Return whether a long jump stands here that does not begin a function, as in a hot patch's padding."""
        is_function = module is not None and self._known_start(module, address) == address
        return not is_function and self._read(address, 2).startswith(_LONG_JUMPS)

    def _body(self, module: Module, address: int) -> range:
        """Return the function's addresses, or raise `UNSAFE_PATCH` if the module's tables show that it is no entry."""
        images, offset = self._libraries.images, address - module.base
        function = images.functions(module).preceding(offset)
        export = images.export_before(module, offset)
        is_exported = export is not None and export.offset == offset
        if (start := self._known_start(module, address + JUMP_SIZE - 1)) > address:
            raise unsafe(f"another function starts {start - address} bytes after it")
        if function and offset < function.end:
            if offset == function.start and not function.is_entry:
                raise unsafe("it is a part that the compiler split off from a function, not an entry")
            if offset > function.start and not is_exported and not self._is_import_stub(address):
                place = self._libraries.modules.describe(module.base + function.start)
                raise unsafe(
                    f"it lies {offset - function.start} bytes into the code at {place}; hook a function's entry"
                )
            return range(address, module.base + function.end)
        if not is_exported and address - start < _UNLISTED_SIZE:
            before = self._instruction_before(start, address)
            if before and not (before.next_ip == address and _may_precede_an_entry(before)):
                raise unsafe(f"it lies inside the code at {self._libraries.modules.describe(start)}, not at an entry")
        end = address + _UNLISTED_SIZE
        while (start := self._known_start(module, end - 1)) > address:
            end = start
        return range(address, end)

    def _known_start(self, module: Module, address: int) -> int:
        """Return the last place at or before `address` where a function is known to start."""
        images, offset = self._libraries.images, address - module.base
        function, export = images.functions(module).preceding(offset), images.export_before(module, offset)
        return module.base + max(function.start if function else 0, export.offset if export else 0)

    def _instruction_before(self, start: int, address: int) -> iced.Instruction | None:
        """Return the instruction that ends at `address` or covers it, if decoding from `start` gets that far."""
        for instruction in flow.decode(self._read, start, X64) if start < address else ():
            if instruction.next_ip >= address:
                return instruction
        return None

    def _is_import_stub(self, address: int) -> bool:
        first = next(row for row in flow.decode(self._read, address, X64) if row.mnemonic != iced.Mnemonic.ENDBR64)
        return first.is_jmp_near_indirect and first.is_ip_rel_memory_operand

    def _tail_called_loader(self, module: Module, address: int) -> str | None:
        if not self._libraries.images.is_elf(module):
            return None
        for instruction in flow.reachable(self._read, address, range(module.base, module.end_exclusive), X64):
            if instruction.is_jmp_near_indirect and instruction.is_ip_rel_memory_operand:
                name = self._libraries.symbols.imports.names(module).get(instruction.ip_rel_memory_address)
                if name in _LOADER:
                    return name
        return None

    def _is_go(self, module: Module) -> bool:
        start = self._read(module.base, 0x2000)
        return b"\x04\0\0\0Go\0\0" in start or b"\xff Go build ID: " in start

    def _foreign_branch(self, module: Module, patched: range) -> int | None:
        """Return the address of a jump into the `patched` bytes, if the module has one.

        Hand-written code, such as libc's mempcpy, enters other functions just past their start.
        """
        targets, sources = self._possible_branches(module)
        first, last = targets.searchsorted([patched.start, patched.stop])
        for source in (*sources[first:last].tolist(), *flow.possible_short_branches(self._read, patched)):
            start = self._known_start(module, source)
            found = self._instruction_before(start, source + 1) if 0 <= source - start < 1 << 20 else None
            if found and flow.branch_target(found) in patched:
                return found.ip
        return None

    def _possible_branches(self, module: Module) -> tuple[np.ndarray, np.ndarray]:
        """Return the targets of all that looks like a branch, in rising order, and their sources."""
        import numpy as np

        known = self._branches.setdefault(self._libraries.images, {})
        if module not in known:
            step, parts = 4 << 20, [np.zeros((2, 0), np.int64)]
            for region in self._target.regions([Span(module.base, module.end_exclusive)]):
                for start in range(region.start, region.end, step) if region.executable else ():
                    code = self._read_afresh(start, min(step + JUMP_SIZE, region.end - start))
                    pairs = np.stack(flow.possible_branches(code, start))
                    parts.append(pairs[:, (pairs[1] >= module.base) & (pairs[1] < module.end_exclusive)])
            sources, targets = np.concatenate(parts, axis=1)
            order = targets.argsort()
            known[module] = (targets[order], sources[order])
        return known[module]


def _may_precede_an_entry(instruction: iced.Instruction) -> bool:
    return flow.ends_flow(instruction) or instruction.mnemonic in (iced.Mnemonic.NOP, iced.Mnemonic.CALL)


def _checks_a_go_stack(moved: list[iced.Instruction]) -> bool:
    first = moved[0]
    return (
        first.mnemonic == iced.Mnemonic.CMP
        and first.op0_register == iced.Register.RSP
        and first.memory_base == iced.Register.R14
    )
