"""Follows a short function's instructions on formulas in place of numbers. Nothing runs.

Both ways of each branch are taken, so assertions and lazy set-up do not matter. What is not modelled is unknown.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from memscope_mcp._contrib.managed.formulas import Argument, Formula, Load, Read
from memscope_mcp.arch import iced
from memscope_mcp.errors import MemscopeError

_STEPS_BY_DEPTH = (600, 120, 40)  # for the function, each of its callees, and each of theirs
_STEPS_OF_HELPER = 32  # for a callee that is given nothing of the function's arguments
_STEPS_OF_CALLEES = 600  # for all together
_STACK = Argument(-1)  # the stack pointer on entry
_LONGEST_INSTRUCTION = 15
_MOVES = ("MOV", "MOVZX", "MOVSX", "MOVSXD")


class Convention(NamedTuple):
    arguments: tuple[str, ...]  # the registers; without any, arguments are on the stack
    volatile: tuple[str, ...]


_SYSTEM_V = Convention(("RDI", "RSI", "RDX", "RCX"), ("RAX", "RCX", "RDX", "RSI", "RDI", "R8", "R9", "R10", "R11"))
_MICROSOFT = Convention(("RCX", "RDX", "R8", "R9"), ("RAX", "RCX", "RDX", "R8", "R9", "R10", "R11"))
_CDECL = Convention((), ("RAX", "RCX", "RDX"))


class Findings(NamedTuple):
    """Both lists begin with what the shortest paths show."""

    results: list[Formula]
    loads: list[Load]  # all that it reads, but for its stack, and then any bits of that which it tests
    first_arguments: list[int]  # where they are constants, of the calls that could not be followed to one end


@dataclass
class _Path:
    address: int
    registers: dict[int, Formula | None]
    stack: dict[int, Formula | None]
    seen: frozenset[int] = frozenset()  # the targets of its jumps, so that loops end

    def fork(self, address: int) -> _Path:
        return _Path(address, dict(self.registers), dict(self.stack), self.seen | {address})


class Follower:
    def __init__(self, read: Read, pointer_size: int, is_windows: bool) -> None:
        self._read = read
        self._word = pointer_size
        self._convention = _CDECL if pointer_size == 4 else _MICROSOFT if is_windows else _SYSTEM_V
        self._mnemonics = {number: name for name, number in vars(iced.Mnemonic).items() if name.isupper()}
        self._instructions: dict[int, Any] = {}
        self._loads: dict[Load, None] = {}
        self._steps_left = 0
        self._first_arguments: list[int] = []

    def follow(self, address: int, arguments: Sequence[int | None] = ()) -> Findings:
        """Follow the function at an address. An argument that is None or left out stays a symbol."""
        path = _Path(address, {iced.Register.RSP: Formula.of(_STACK)}, {})
        for number, given in enumerate([*arguments, None, None, None, None][:4]):
            value = Formula.of(Argument(number)) if given is None else Formula(given)
            if self._convention.arguments:
                path.registers[getattr(iced.Register, self._convention.arguments[number])] = value
            else:
                path.stack[self._word * (1 + number)] = value
        self._loads, self._first_arguments, self._steps_left = {}, [], _STEPS_OF_CALLEES
        ends, _ = self._run(path, 0, _STEPS_BY_DEPTH[0])
        results = (end.registers.get(iced.Register.RAX) for end in ends)
        return Findings(
            [result for result in dict.fromkeys(results) if result], list(self._loads), self._first_arguments
        )

    def _run(self, start: _Path, depth: int, steps: int) -> tuple[list[_Path], bool]:
        """Return the paths that reach a `ret`, and whether all others have ended too."""
        flow, entry_stack = iced.FlowControl, start.registers[iced.Register.RSP]
        waiting, ends, is_whole = deque([start]), [], True
        for _ in range(steps):
            self._steps_left -= 1 if depth else 0
            if not waiting or (depth and self._steps_left < 0):
                break
            path = waiting.popleft()
            if not (instruction := self._decode(path.address)):
                continue
            path.address, kind = instruction.next_ip, instruction.flow_control
            if kind == flow.RETURN:
                # With another stack, the path has run on past a call that never returns.
                ends += [path] if path.registers.get(iced.Register.RSP) == entry_stack else []
            elif kind in (flow.UNCONDITIONAL_BRANCH, flow.CONDITIONAL_BRANCH, flow.INDIRECT_BRANCH):
                target = self._target(path, instruction)
                is_whole = is_whole and target is not None
                waiting += [path] if kind == flow.CONDITIONAL_BRANCH else []
                waiting += [path.fork(target)] if target and target not in path.seen else []
            elif kind in (flow.CALL, flow.INDIRECT_CALL):
                self._call(path, instruction, depth)
                waiting.append(path)
            elif kind == flow.NEXT:
                self._step(path, instruction)
                waiting.append(path)
        return ends, is_whole and not waiting

    def _decode(self, address: int) -> Any:
        if address not in self._instructions:
            try:
                code = self._read(address, _LONGEST_INSTRUCTION)
            except MemscopeError:
                return None
            self._instructions[address] = iced.Decoder(8 * self._word, code, ip=address).decode()
        return self._instructions[address]

    def _target(self, path: _Path, instruction: Any) -> int | None:
        """Return where a jump or a call leads, also through a slot as a thunk's does."""
        if instruction.near_branch_target:
            return int(instruction.near_branch_target)
        value = self._get(path, instruction, 0)
        if not value or not value.load or value.load.address.terms:
            return None
        try:
            return value.value(self._read)
        except MemscopeError:
            return None

    def _call(self, path: _Path, instruction: Any, depth: int) -> None:
        target = self._target(path, instruction)
        if target == instruction.next_ip:  # 32-bit code asks where it is
            self._push(path, Formula(instruction.next_ip))
            return
        ends: list[_Path] = []
        is_whole = False
        if target and depth + 1 < len(_STEPS_BY_DEPTH) and path.registers.get(iced.Register.RSP):
            steps = _STEPS_BY_DEPTH[depth + 1] if self._hands_on_argument(path) else _STEPS_OF_HELPER
            callee = path.fork(target)
            self._push(callee, Formula(instruction.next_ip))
            ends, is_whole = self._run(callee, depth + 1, steps)
        if len(ends) == 1 and is_whole:
            path.registers = ends[0].registers | {iced.Register.RSP: path.registers[iced.Register.RSP]}
            return
        if (argument := self._first_argument(path)) and not argument.terms:
            self._first_arguments.append(argument.constant)
        for name in self._convention.volatile:
            # A compiler that sees the callee keeps values in the registers that it leaves alone.
            values = {end.registers.get(getattr(iced.Register, name)) for end in ends}
            path.registers[getattr(iced.Register, name)] = values.pop() if is_whole and len(values) == 1 else None
        results = {result for end in ends if (result := end.registers.get(iced.Register.RAX)) and result.terms}
        if len(results) == 1:
            path.registers[iced.Register.RAX] = results.pop()

    def _hands_on_argument(self, path: _Path) -> bool:
        """Return whether the first argument of a call comes from memory or from the function's own."""
        if self._convention.arguments:
            values = [path.registers.get(getattr(iced.Register, self._convention.arguments[0]))]
        else:  # a static function may take it in a register
            top = path.registers[iced.Register.RSP] or Formula()
            values = [path.stack.get(top.constant), path.registers.get(iced.Register.RAX)]
        return any(value and value.terms and value.offset_from(_STACK) is None for value in values)

    def _first_argument(self, path: _Path) -> Formula | None:
        if self._convention.arguments:
            return path.registers.get(getattr(iced.Register, self._convention.arguments[0]))
        top = path.registers.get(iced.Register.RSP)
        return path.stack.get(top.constant) if top else None

    def _step(self, path: _Path, instruction: Any) -> None:
        name = self._mnemonics[instruction.mnemonic]
        operands = [self._get(path, instruction, number) for number in range(instruction.op_count)]
        if name in _MOVES:
            self._set(path, instruction, operands[1])
        elif name == "LEA":
            self._set(path, instruction, self._address(path, instruction))
        elif name == "PUSH":
            self._push(path, operands[0])
        elif name == "POP":
            self._set(path, instruction, self._pop(path))
        elif name == "LEAVE":
            path.registers[iced.Register.RSP] = path.registers.get(iced.Register.RBP)
            path.registers[iced.Register.RBP] = self._pop(path)
        elif name == "XOR" and instruction.op0_register == instruction.op1_register:
            self._set(path, instruction, Formula())
        elif name in ("ADD", "SUB", "SHL", "SHR", "SAR", "AND", "TEST", "IMUL") and len(operands) > 1:
            left, right = operands[-2:]
            result = _computed(name, left, right) if left and right else None
            if result and name in ("AND", "TEST"):
                self._loads |= {term: None for term, _ in result.terms if isinstance(term, Load)}
            if name != "TEST":
                self._set(path, instruction, result)
        elif name not in ("CDQE", "CWDE"):
            self._forget_outputs(path, instruction)

    def _forget_outputs(self, path: _Path, instruction: Any) -> None:
        info = iced.InstructionInfoFactory().info(instruction)
        reads = (iced.OpAccess.READ, iced.OpAccess.COND_READ, iced.OpAccess.NO_MEM_ACCESS, iced.OpAccess.NONE)
        if instruction.op_count and instruction.op0_kind == iced.OpKind.MEMORY and info.op0_access not in reads:
            self._set(path, instruction, None)
        for used in info.used_registers():
            if used.access not in reads:
                path.registers[iced.RegisterExt.full_register(used.register)] = None

    def _get(self, path: _Path, instruction: Any, number: int) -> Formula | None:
        kind = instruction.op_kind(number)
        if kind == iced.OpKind.REGISTER:
            register = instruction.op_register(number)
            value = path.registers.get(iced.RegisterExt.full_register(register))
            if value and iced.Register.AH <= register <= iced.Register.BH:
                value = _computed("SHR", value, Formula(8))
            if value and (load := value.load):
                return Formula.of(replace(load, bits=min(load.bits, 8 * iced.RegisterExt.size(register))))
            return value
        if kind == iced.OpKind.MEMORY:
            size = iced.MemorySizeExt.size(instruction.memory_size)
            if not (address := self._address(path, instruction)) or not size:
                return None
            if (slot := address.offset_from(_STACK)) is not None:
                return path.stack.get(slot)
            self._loads[load := Load(address, 8 * size)] = None
            return Formula.of(load)
        if iced.OpKind.IMMEDIATE8 <= kind <= iced.OpKind.IMMEDIATE32TO64:
            return Formula(self._signed(instruction.immediate(number)))
        return None

    def _set(self, path: _Path, instruction: Any, value: Formula | None) -> None:
        if instruction.op0_kind == iced.OpKind.REGISTER:
            path.registers[iced.RegisterExt.full_register(instruction.op0_register)] = value
        elif (address := self._address(path, instruction)) and (slot := address.offset_from(_STACK)) is not None:
            path.stack[slot] = value

    def _address(self, path: _Path, instruction: Any) -> Formula | None:
        if instruction.segment_prefix in (iced.Register.FS, iced.Register.GS):
            return None
        if instruction.is_ip_rel_memory_operand:
            return Formula(instruction.ip_rel_memory_address)
        address = Formula(self._signed(instruction.memory_displacement))
        parts = (instruction.memory_base, 1), (instruction.memory_index, instruction.memory_index_scale)
        for register, scale in parts:
            if register != iced.Register.NONE:
                if not (value := path.registers.get(iced.RegisterExt.full_register(register))):
                    return None
                address += value * scale
        return address if address.terms else Formula(address.constant % (1 << 8 * self._word))

    def _signed(self, number: int) -> int:
        half = 1 << 8 * self._word - 1
        return (number + half) % (2 * half) - half

    def _push(self, path: _Path, value: Formula | None) -> None:
        if top := path.registers.get(iced.Register.RSP):
            top = path.registers[iced.Register.RSP] = top + Formula(-self._word)
            path.stack[top.constant] = value

    def _pop(self, path: _Path) -> Formula | None:
        if not (top := path.registers.get(iced.Register.RSP)):
            return None
        path.registers[iced.Register.RSP] = top + Formula(self._word)
        return path.stack.get(top.constant)


def _computed(name: str, left: Formula, right: Formula) -> Formula | None:
    if name in ("ADD", "SUB"):
        return left + right * (1 if name == "ADD" else -1)
    if right.terms:
        return None
    number, load = right.constant, left.load
    if name in ("SHL", "IMUL"):
        return left * (1 << number % 64 if name == "SHL" else number)
    if name == "AND" and left.offset_from(_STACK) is not None:
        return left + Formula(-0x1000)  # an aligned frame, well below what has been stored so far
    if load and name in ("SHR", "SAR") and 0 <= number < load.bits:
        return Formula.of(Load(load.address, load.bits - number, load.first_bit + number))
    if load and name in ("AND", "TEST") and number > 0:
        lowest = (number & -number).bit_length() - 1
        count = (number >> lowest).bit_length()
        if number >> lowest == (1 << count) - 1 and lowest < load.bits:
            return Formula.of(Load(load.address, min(count, load.bits - lowest), load.first_bit + lowest)) * (
                1 << lowest
            )
    return None
