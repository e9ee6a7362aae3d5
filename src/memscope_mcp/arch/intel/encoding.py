"""Encodes one statement. Each opcode of its mnemonic is tried, and counts if its bytes decode to what was asked for."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from memscope_mcp.address import hex_address
from memscope_mcp.arch import flow, iced
from memscope_mcp.arch.architecture import Architecture
from memscope_mcp.arch.intel.mnemonics import forms
from memscope_mcp.arch.intel.syntax import SIZES, Immediate, Memory, Operand, Register, Statement, register_named

# For each kind of immediate: iced's name for it in an instruction, its bits, and the bits that it is extended to.
_IMMEDIATES = {
    "IMM8": ("IMMEDIATE8", 8, 8),
    "IMM8_CONST_1": ("IMMEDIATE8", 8, 8),
    "IMM4_M2Z": ("IMMEDIATE8", 8, 8),
    "IMM16": ("IMMEDIATE16", 16, 16),
    "IMM32": ("IMMEDIATE32", 32, 32),
    "IMM64": ("IMMEDIATE64", 64, 64),
    "IMM8SEX16": ("IMMEDIATE8TO16", 8, 16),
    "IMM8SEX32": ("IMMEDIATE8TO32", 8, 32),
    "IMM8SEX64": ("IMMEDIATE8TO64", 8, 64),
    "IMM32SEX64": ("IMMEDIATE32TO64", 32, 64),
}
_BRANCHES = {"BR32_1": "short", "BR64_1": "short", "BR32_4": "near", "BR64_4": "near", "XBEGIN_4": "near"}
_STRINGS = {"SEG_RSI": ("MEMORY_SEG_", "si"), "SEG_RDI": ("MEMORY_SEG_", "di"), "ES_RDI": ("MEMORY_ES", "di")}
_REPEATS = ("rep", "repe", "repz", "xrelease")
_OTHER_REPEATS = ("repne", "repnz", "bnd", "xacquire")
_SEGMENT_PREFIXES = {"notrack": "ds", "hint-taken": "ds", "hint-not-taken": "cs"}
_ROUNDINGS = {"rn-sae": 1, "rne-sae": 1, "rd-sae": 2, "ru-sae": 3, "rz-sae": 4}  # as in iced's RoundingControl
_LOWEST_ADDRESS = 0x10000


class Value(NamedTuple):
    number: int
    is_place: bool  # it comes from a name or a label, and is not a mere number


class _Encoded(NamedTuple):
    code: bytes
    opcode: iced.OpCodeInfo
    memory_size: int


class _MisfitError(Exception):
    """The operands do not suit this opcode. It has a message if they would but for a number."""


def encode(statement: Statement, values: Mapping[str, Value], address: int, arch: Architecture, least: int) -> bytes:
    """Return the shortest code of at least `least` bytes, or raise `ValueError`. `values` has each expression."""
    fitting, causes = [], []
    for opcode, operands in forms(statement, arch.bits):
        try:
            fitting.append(_Attempt(statement, opcode, values, address, arch).encode(operands))
        except _MisfitError as misfit:
            causes += [(_room(opcode), cause) for cause in misfit.args]
    fitting = _meant(statement, fitting, arch)
    if not fitting:
        raise ValueError(max(causes, key=lambda cause: cause[0])[1] if causes else _no_such_form(statement, arch))
    if len(sizes := {each.memory_size for each in fitting}) > 1:
        words = {size: word for word, size in reversed(SIZES.items()) if size in sizes}
        choices = " or ".join(f"{words[size]} ptr" for size in sorted(words))
        raise ValueError(f"the size of the memory operand is ambiguous. Write {choices} before it")
    return min(fitting, key=lambda each: (len(each.code) < least, len(each.code), not _is_extended(each.opcode))).code


def fitted(number: int, bits: int) -> int | None:
    """Return a signed or unsigned number as a signed one of that many bits, or None if it has more."""
    return flow.signed(number % (1 << bits), bits) if -(1 << bits - 1) <= number < 1 << bits else None


def _meant(statement: Statement, fitting: list[_Encoded], arch: Architecture) -> list[_Encoded]:
    """Leave out what fits but must be asked for: 16 bits, as in `push 0x1234`, and AVX-512, which not all can run."""
    if "data16" in statement.prefixes:
        return [each for each in fitting if each.opcode.operand_size == 16]
    kinds = {type(operand) for operand in statement.operands}
    if statement.mnemonic == "push" and kinds == {Immediate}:
        return [each for each in fitting if each.opcode.operand_size == arch.bits]
    if kinds != {Memory, Immediate}:  # there, a number's size is no evidence of the operand's
        fitting = [each for each in fitting if each.opcode.operand_size != 16] or fitting
    return [each for each in fitting if each.opcode.encoding != iced.EncodingKind.EVEX] or fitting


def _no_such_form(statement: Statement, arch: Architecture) -> str:
    known = dict.fromkeys(opcode.instruction_string.lower() for opcode, _ in forms(statement, arch.bits))
    listed = "; ".join(list(known)[:24]) + ("; ..." if len(known) > 24 else "")
    return f"in {arch.bits}-bit code it has no form with these operands and prefixes. Its forms are: {listed}"


def _room(opcode: iced.OpCodeInfo) -> int:
    """Return the bits of an opcode's immediate or distance. The form with most says best why a number does not fit."""
    kinds = _kinds(opcode.code)
    if kinds and _BRANCHES.get(kinds[0]) == "near":
        return 32
    return sum(_IMMEDIATES[kind][1] for kind in kinds if kind in _IMMEDIATES)


def _is_extended(opcode: iced.OpCodeInfo) -> bool:
    return any(kind.startswith("IMM8SEX") for kind in _kinds(opcode.code))


@cache
def _kinds(code: Any) -> tuple[str, ...]:
    """Return iced's names for what each operand of an opcode can be, such as R32_OR_MEM."""
    names = {number: name for name, number in vars(iced.OpCodeOperandKind).items() if name.isupper()}
    return tuple(names[kind] for kind in iced.OpCodeInfo(code).op_kinds())


@cache
def _formatter() -> iced.Formatter:
    return iced.Formatter(iced.FormatterSyntax.INTEL)


class _Attempt:
    """Builds a statement's instruction with one opcode."""

    def __init__(
        self, statement: Statement, opcode: iced.OpCodeInfo, values: Mapping[str, Value], at: int, arch: Architecture
    ) -> None:
        self._statement, self._opcode, self._values, self._at, self._arch = statement, opcode, values, at, arch
        self._kinds = _kinds(opcode.code)
        self._built: Any = iced.Instruction()
        self._built.code = opcode.code
        self._built.code_size = getattr(iced.CodeSize, f"CODE{arch.bits}")
        self._cause = ""  # a number that does not fit, which is the cause only if all else does
        self._from_next: int | None = None  # the 0x10 of [rip+0x10]

    def encode(self, operands: tuple[Operand, ...]) -> _Encoded:
        built, statement = self._built, self._statement
        if any(kind in _STRINGS for kind in self._kinds):
            operands = self._with_implied(operands)
        if len(operands) != len(self._kinds) or not self._has_wanted_form():
            raise _MisfitError
        self._decorate()
        for index, operand in enumerate(operands):
            self._set_operand(index, operand)
        self._add_prefixes()
        code = self._bytes()
        if self._from_next is not None:
            built.memory_displacement = (self._at + len(code) + self._from_next) % (1 << 64)
            code = self._bytes()
        decoded = flow.decoder(code, self._at, self._arch).decode()
        text = _formatter().format(decoded)
        broadcasts = [decorator for decorator in statement.decorators if decorator.startswith("1to")]
        is_same = decoded.len == len(code) and text == _formatter().format(built)
        if not (is_same or self._opcode.fwait) or not all(f"{{{each}}}" in text for each in broadcasts):
            raise _MisfitError
        if self._cause:
            raise _MisfitError(self._cause)
        has_memory = any(isinstance(operand, Memory) for operand in operands)
        return _Encoded(code, self._opcode, iced.MemorySizeExt.size(built.memory_size) if has_memory else 0)

    def _bytes(self) -> bytes:
        encoder = iced.Encoder(self._arch.bits)
        try:
            encoder.encode(self._built, self._at)
        except ValueError as error:
            if "too far away" in str(error):
                target = flow.branch_target(self._built) or self._built.memory_displacement
                raise _MisfitError(self._out_of_reach(target)) from None
            raise _MisfitError from None
        return bytes(encoder.take_buffer())

    def _out_of_reach(self, target: int) -> str:
        is_short = any(_BRANCHES.get(kind) == "short" for kind in self._kinds)
        reach = "a short jump reaches 128 bytes" if is_short else "it reaches 2 GiB, so go through a register"
        return f"{hex_address(target)} is out of reach from {hex_address(self._at)}: {reach}"

    def _has_wanted_form(self) -> bool:
        distance, built = self._statement.distance, self._built
        if self._statement.mnemonic == "movabs":
            return not distance and bool({"IMM64", "MEM_OFFS"} & set(self._kinds))
        if built.is_call_far_indirect or built.is_jmp_far_indirect:
            return distance == "far"
        if self._kinds and self._kinds[0] in _BRANCHES:
            return distance in ("", _BRANCHES[self._kinds[0]])
        return not distance or (distance == "far" and built.mnemonic == iced.Mnemonic.RETF)

    def _with_implied(self, operands: tuple[Operand, ...]) -> tuple[Operand, ...]:
        """Fill in what a string instruction leaves out, as `stosb` does both [rdi] and al."""
        given, whole = list(operands), []
        for kind in self._kinds:
            implied: Operand = Register(register_named(kind))
            if kind in _STRINGS:
                pointer = self._arch.stack_pointer[0] + _STRINGS[kind][1]
                implied = Memory(0, 0, register_named(pointer), 0, 1, "")
            whole.append(given.pop(0) if given and type(given[0]) is type(implied) else implied)
        return (*whole, *given)

    def _decorate(self) -> None:
        for decorator in self._statement.decorators:
            if re.fullmatch("k[1-7]", decorator):
                self._built.op_mask = register_named(decorator)
            elif decorator == "z":
                self._built.zeroing_masking = True
            elif decorator == "sae":
                self._built.suppress_all_exceptions = True
            elif decorator in _ROUNDINGS:
                self._built.rounding_control = _ROUNDINGS[decorator]
            elif decorator.startswith("1to"):
                self._built.is_broadcast = True
            else:
                raise ValueError(f"{{{decorator}}} is no mask, broadcast or rounding")
        if self._statement.decorators and self._opcode.encoding != iced.EncodingKind.EVEX:
            raise _MisfitError

    def _add_prefixes(self) -> None:
        prefixes = self._statement.prefixes
        if prefixes - {"data16"} and self._opcode.encoding != iced.EncodingKind.LEGACY:
            raise _MisfitError
        self._built.has_lock_prefix = "lock" in prefixes
        self._built.has_repe_prefix = not prefixes.isdisjoint(_REPEATS)
        self._built.has_repne_prefix = not prefixes.isdisjoint(_OTHER_REPEATS)
        for prefix in prefixes & _SEGMENT_PREFIXES.keys():
            if self._built.segment_prefix:
                raise _MisfitError
            self._built.segment_prefix = register_named(_SEGMENT_PREFIXES[prefix])

    def _set_operand(self, index: int, operand: Operand) -> None:
        kind = self._kinds[index]
        if isinstance(operand, Register):
            self._built.set_op_kind(index, iced.OpKind.REGISTER)
            self._built.set_op_register(index, operand.number)
        elif isinstance(operand, Memory):
            self._set_memory(index, operand)
        elif kind in _BRANCHES:
            self._set_target(self._values[operand.expression].number)
        elif kind in _IMMEDIATES:
            self._set_immediate(index, self._values[operand.expression].number)
        else:
            raise _MisfitError

    def _set_target(self, target: int) -> None:
        if not 0 <= target < self._arch.address_limit:
            raise _MisfitError(f"{hex_address(target)} is no address in {self._arch.bits}-bit code")
        self._built.op0_kind = getattr(iced.OpKind, f"NEAR_BRANCH{self._arch.bits}")
        setattr(self._built, f"near_branch{self._arch.bits}", target)

    def _set_immediate(self, index: int, number: int) -> None:
        kind, bits, extended = _IMMEDIATES[self._kinds[index]]
        if index and self._kinds[index - 1] in _IMMEDIATES:
            kind = "IMMEDIATE8_2ND"
        value = fitted(number, extended)
        if value is None or fitted(value, bits) != value:
            how = f", which are extended to {extended} with their sign" if extended > bits else ""
            self._cause, value = f"{hex_address(number)} does not fit in {bits} bits{how}", 0
        self._built.set_op_kind(index, getattr(iced.OpKind, kind))
        self._built.set_immediate_i64(index, value)

    def _set_memory(self, index: int, memory: Memory) -> None:
        built, kind = self._built, self._kinds[index]
        size = iced.MemorySizeExt.size(built.memory_size)
        if memory.size and size and memory.size != size:
            raise _MisfitError
        if kind in _STRINGS:
            self._set_string(index, memory)
            return
        built.set_op_kind(index, iced.OpKind.MEMORY)
        built.memory_base, built.memory_index, built.memory_index_scale = memory.base, memory.indexed_by, memory.scale
        if kind == "SEG_RBX_AL" and not memory.indexed_by:
            built.memory_index = iced.Register.AL
        value = self._values[memory.expression] if memory.expression else Value(0, is_place=False)
        if memory.base == iced.Register.RIP and not value.is_place:
            self._from_next = self._displacement(value.number, self._arch.bits)
            built.memory_displacement, built.memory_displ_size = self._at, self._arch.pointer_size
        elif memory.base == iced.Register.RIP or self._goes_by_distance(kind, memory, value.number):
            built.memory_base = iced.Register.RIP
            built.memory_displacement, built.memory_displ_size = value.number % (1 << 64), self._arch.pointer_size
        else:
            self._set_displacement(kind, memory, value)
        if memory.segment and memory.segment != built.memory_segment:
            built.segment_prefix = memory.segment

    def _goes_by_distance(self, kind: str, memory: Memory, address: int) -> bool:
        """Return whether `[address]` is to be relative to RIP, as it is where `disassemble` writes it so."""
        if memory.base or memory.indexed_by or kind == "MEM_OFFS" or not self._arch.has_relative_operands:
            return False
        if memory.segment in (iced.Register.FS, iced.Register.GS) or not _LOWEST_ADDRESS <= address < 1 << 63:
            return False
        return address >= 1 << 31 or abs(address - self._at) < (1 << 31) - flow.LONGEST_INSTRUCTION

    def _set_displacement(self, kind: str, memory: Memory, value: Value) -> None:
        register: Any = memory.base or memory.indexed_by
        bits = 8 * iced.RegisterExt.size(register) if iced.RegisterExt.is_gpr(register) else self._arch.bits
        if bits < 32:
            raise _MisfitError(f"an address is made of {self._arch.bits}-bit registers")
        number = self._displacement(value.number, bits, is_whole=kind == "MEM_OFFS")
        self._built.memory_displacement = number % (1 << bits)
        # To iced, a size of 1 asks for the shortest that fits. A label's must not change with the label.
        self._built.memory_displ_size = bits // 8 if value.is_place or not memory.base else min(abs(number), 1)

    def _displacement(self, number: int, bits: int, *, is_whole: bool = False) -> int:
        value = fitted(number, bits)
        if value is None or not (is_whole or fitted(value, 32) == value):
            self._cause = f"{hex_address(number)} does not fit in a displacement, which has 32 bits with their sign"
            return 0
        return value

    def _set_string(self, index: int, memory: Memory) -> None:
        stem, pointer = _STRINGS[self._kinds[index]]
        name = next((size + pointer for size in "re" if register_named(size + pointer) == memory.base), None)
        usual = iced.Register.ES if stem == "MEMORY_ES" else iced.Register.DS
        is_overridden = memory.segment not in (0, usual)
        if not name or memory.indexed_by or memory.expression or (is_overridden and usual == iced.Register.ES):
            raise _MisfitError
        self._built.set_op_kind(index, getattr(iced.OpKind, stem + name.upper()))
        if is_overridden:
            self._built.segment_prefix = memory.segment
