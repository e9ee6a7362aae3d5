"""Sees through our own hooks in a Linux program, so that a stack looks as it would without them.

It goes by the marks in the target's memory alone, and so also knows hooks in a dump, and those of another server.
"""

from memscope_mcp.arch import flow, iced
from memscope_mcp.arch.architecture import X64
from memscope_mcp.arch.faults import faulting
from memscope_mcp.arch.relocate import JUMP_SIZE, SHORT_JUMP_SIZE, displaced, is_call, relocate
from memscope_mcp.calls.loading import library_name
from memscope_mcp.program.hook_marks import CODE_SIZE, HEADER_SIZE, RUNTIME_MAGIC, Trampoline, trampolines_in
from memscope_mcp.stacks import by_code
from memscope_mcp.stacks.frames import Found, Frame
from memscope_mcp.stacks.symbolic.linux import Exit, nearest_exit
from memscope_mcp.stacks.walk import LOST_IN_HOOK, End, Walk

_FAR_JUMP = bytes.fromhex("FF 25 00 00 00 00")  # with which a moved instruction that may fault goes to its slot
_LIBRARY = library_name("hooks")


def step(walk: Walk, frame: Frame) -> Frame | End | None:
    """Step out of a hook's code, and hide that frame."""
    if walk.arch is not X64:  # only 64-bit programs can be hooked
        return None
    if module := walk.module_at(frame.instruction):
        frame.is_hidden = _LIBRARY in module.name  # the stubs that calls return to, which have unwind data
        trampoline = _jumped_to(walk, frame.address) if frame.is_interrupted else None
        if not trampoline or frame.address == trampoline.function:
            return None
        return _moved_to(frame, trampoline.function)  # it is at the jump in the padding
    if (block := _block_around(walk, frame.instruction)) is None:
        return None
    for trampoline in trampolines_in(walk.program.memory, block):
        if frame.instruction < trampoline.start + trampoline.size:
            return _out_of_trampoline(walk, frame, trampoline)
    if walk.read_code(block, len(RUNTIME_MAGIC)) != RUNTIME_MAGIC:
        return None
    frame.is_hidden = True
    way = _way_out(walk, frame.address, range(0))
    return (way and _following(walk, frame, way)) or LOST_IN_HOOK


def covers_call(walk: Walk, address: int) -> bool:
    """Return whether a hook's jump has replaced a part of the instruction that ends at `address`."""
    if walk.arch is not X64:
        return False
    starts = range(address - JUMP_SIZE - flow.LONGEST_INSTRUCTION, address)
    trampolines = filter(None, (_jumped_to(walk, start) for start in starts))
    return any(_displaced(walk, trampoline)[-1].next_ip == address for trampoline in trampolines)


def _out_of_trampoline(walk: Walk, frame: Frame, trampoline: Trampoline) -> Frame | End:
    """A trampoline opens a frame, records, restores all registers, leaves, and runs the moved instructions."""
    code = range(trampoline.entry, trampoline.start + trampoline.size)
    if not (whole := _way_out(walk, trampoline.entry, code)):
        return LOST_IN_HOOK
    if frame.address >= whole.instruction.next_ip:
        return _in_old_place(walk, frame, trampoline, range(whole.instruction.next_ip, code.stop))
    frame.is_hidden = True
    if not (way := _way_out(walk, frame.address, code)) or not (caller := _following(walk, frame, way)):
        return LOST_IN_HOOK
    return _moved_to(caller, trampoline.function) if way.instruction.mnemonic == iced.Mnemonic.LEAVE else caller


def _way_out(walk: Walk, address: int, trampoline: range) -> Exit | None:
    def is_exit(instruction: iced.Instruction) -> bool:
        if instruction.mnemonic == iced.Mnemonic.LEAVE:
            return instruction.ip in trampoline
        goes_to_stub = instruction.is_jmp_near_indirect and instruction.memory_base == iced.Register.RSP
        return goes_to_stub or instruction.mnemonic == iced.Mnemonic.RET

    return nearest_exit(walk.read_code, address, X64, is_exit)


def _following(walk: Walk, frame: Frame, way: Exit) -> Frame | None:
    if caller := by_code.caller_by(walk, frame, way.rule):
        caller.is_interrupted = way.instruction.mnemonic != iced.Mnemonic.RET
    return caller


def _in_old_place(walk: Walk, frame: Frame, trampoline: Trampoline, moved: range) -> Frame:
    instructions = _displaced(walk, trampoline)
    has_slots = _FAR_JUMP in walk.read_code(moved.start, len(moved))
    in_slots = {row.ip: 0 for row in faulting(instructions) if has_slots and not is_call(row)}
    new_addresses = relocate(instructions, moved.start, in_slots).new_addresses
    for old, new in new_addresses.items():
        if new == frame.address:
            return _moved_to(frame, old)
    if not is_call(last := instructions[-1]):
        return _moved_to(frame, last.next_ip)
    before_call = _moved_to(frame, last.ip)
    before_call.registers["rsp"] += X64.pointer_size  # a moved call first makes room for its return address
    return before_call


def _moved_to(frame: Frame, address: int) -> Frame:
    """Hide a frame, and return the one that takes its place."""
    frame.is_hidden = True
    return Frame(address, frame.registers | {"rip": address}, Found.CODE, is_interrupted=True)


def _displaced(walk: Walk, trampoline: Trampoline) -> list["iced.Instruction"]:
    function = trampoline.function
    code = trampoline.original + walk.read_code(function + JUMP_SIZE, 2 * flow.LONGEST_INSTRUCTION)
    size = SHORT_JUMP_SIZE if trampoline.pad else JUMP_SIZE
    return displaced(lambda address, _: code[address - function :], function, size)


def _jumped_to(walk: Walk, address: int) -> Trampoline | None:
    """Return the trampoline to which the code at an address jumps, straight or by way of padding."""
    memory, target = walk.program.memory, address
    for _ in range(2):
        jump = flow.decoder(walk.code.read_with_hooks(target, JUMP_SIZE), target, X64).decode()
        target = jump.near_branch_target
        if not jump.is_jmp_short:
            break
    trampoline = Trampoline.at(memory, target - HEADER_SIZE) if jump.is_jmp_near else None
    return trampoline if trampoline and any(patch.address == address for patch in trampoline.patches()) else None


def _block_around(walk: Walk, address: int) -> int | None:
    """Return the start of the block of hooks' code that an address may lie in. Its data begins where its code ends."""
    span = walk.code.span_around(address)
    return span.end - CODE_SIZE if span and span.start <= span.end - CODE_SIZE <= address else None
