"""A small labelled assembler for Intel syntax, over iced-x86's encoder.

One instruction or `label:` to a line; `;` starts a comment. Besides instructions there are `dq NUMBER`, `db HEX` and
`align N`. `[name]` is relative to RIP in 64-bit code, and absolute in 32-bit code. Branches always take 32 bits, so
that no size depends on a label.

One source can serve both widths: `xax` is rax or eax, and so on for the first eight registers, and `xword` is the size
of a pointer.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

from memscope_mcp.arch import iced
from memscope_mcp.arch.architecture import X64, Architecture

_SIZES = {"byte": 8, "word": 16, "dword": 32, "qword": 64}
_VECTORS = {128: ("XMM", "XMMM128"), 256: ("YMM", "YMMM256"), 512: ("ZMM", "ZMMM512")}
# What iced calls a mnemonic, by the code's width. It tries each in turn.
_IN_BOTH = {"nop": ("nopd",), "jz": ("je",), "jnz": ("jne",)}
_ICED_NAMES = {
    64: {**_IN_BOTH, "ret": ("retnq",), "leave": ("leaveq",), "push": ("pushq", "push")},
    32: {**_IN_BOTH, "ret": ("retnd",), "leave": ("leaved",), "push": ("pushd", "push")},
}
_MEMORY = re.compile(r"(?:(byte|word|dword|qword|xword) )?(?:(fs|gs):)?\[(.+)\]")
_NAME = re.compile(r"[a-z_]\w*")
_EITHER_WIDTH = ("xax", "xcx", "xdx", "xbx", "xsp", "xbp", "xsi", "xdi")  # in the order of `Architecture.registers`
_ANYWHERE = 1 << 62  # so far from both ends that no distance leads past them

_AddressOf = Callable[[str], int]


class Assembled(NamedTuple):
    code: bytes
    labels: dict[str, int]


class _Piece(NamedTuple):
    """A label; or a line that names labels, with its code while they are at zero; or else the code of many lines."""

    line: str = ""
    code: bytes = b""
    names: tuple[str, ...] = ()
    alignment: int = 1


class _Operand(NamedTuple):
    kind: str  # as in the names of iced's constructors
    value: Any
    spellings: tuple[str, ...]  # as in the names of its opcodes
    bits: int = 0


def assemble(source: str, origin: int, symbols: Mapping[str, int] | None = None, arch: Architecture = X64) -> Assembled:
    """Return the code for the address `origin`, and its labels. Raises `ValueError` for a line that it cannot encode.

    `symbols` are further labels. In 64-bit code they must lie within 2 GiB.
    """
    labels = dict(symbols or {})
    parts: list[bytes] = []
    open_lines: list[tuple[int, int, _Piece]] = []  # those that name labels, with their index and their address
    position = origin
    for piece in _pieces(source, arch):
        if piece.line.endswith(":"):
            if piece.line[:-1] in labels:
                raise ValueError(f"the label {piece.line} is defined twice")
            labels[piece.line[:-1]] = position
            continue
        if piece.names:
            open_lines.append((len(parts), position, piece))
        parts.append(b"\xcc" * (-position % piece.alignment) + piece.code)
        position += len(parts[-1])
    for index, address, piece in open_lines:
        # Where only distances count, a line's code serves at every origin.
        shift = _ANYWHERE - address if arch.has_relative_operands else 0
        shifted = tuple((name, labels[name] + shift) for name in piece.names)
        parts[index] = _placed(piece.line, address + shift, shifted, arch)
    return Assembled(b"".join(parts), labels)


@lru_cache(64)
def _pieces(source: str, arch: Architecture) -> tuple[_Piece, ...]:
    """Return what the source is made of, wherever it is to lie. Many hooks have the same one."""
    pieces = [_Piece()]
    for raw in source.splitlines():
        line = " ".join(raw.partition(";")[0].split())
        if line.endswith(":"):
            pieces += (_Piece(line), _Piece())
        elif line.startswith("align "):
            pieces.append(_Piece(alignment=int(line.removeprefix("align "))))
        elif line:
            code, names = _template(line, arch)
            if names:
                pieces += (_Piece(line, code, names), _Piece())
            else:
                pieces[-1] = pieces[-1]._replace(code=pieces[-1].code + code)
    return tuple(pieces)


@lru_cache(4096)
def _template(line: str, arch: Architecture) -> tuple[bytes, tuple[str, ...]]:
    """Return the line's bytes with every label at zero, and the labels that it names."""
    named: list[str] = []

    def at_zero(name: str) -> int:
        named.append(name)
        return 0

    return _encode(line, 0, at_zero, arch), tuple(named)


@lru_cache(1024)
def _placed(line: str, address: int, labels: tuple[tuple[str, int], ...], arch: Architecture) -> bytes:
    return _encode(line, address, dict(labels).__getitem__, arch)


def _encode(line: str, address: int, address_of: _AddressOf, arch: Architecture) -> bytes:
    mnemonic, _, rest = line.removeprefix("lock ").partition(" ")
    if mnemonic == "db":
        return bytes.fromhex(rest)
    if mnemonic == "dq":
        return (int(rest, 0) % (1 << 64)).to_bytes(8, "little")
    if line == "rep movsb":
        instruction = iced.Instruction.create_rep_movsb(arch.bits)
    else:
        operands = [_operand(text.strip(), address_of, arch) for text in rest.split(",") if text]
        instruction = _instruction(mnemonic, operands, arch)
        instruction.has_lock_prefix = line.startswith("lock ")
    encoder = iced.Encoder(arch.bits)
    encoder.encode(instruction, address)
    return bytes(encoder.take_buffer())


def _instruction(mnemonic: str, operands: list[_Operand], arch: Architecture) -> iced.Instruction:
    """Find the opcode by its name in iced, which spells out the operands, as in MOV_RM32_R32."""
    register_bits = next((operand.bits for operand in operands if operand.kind == "reg"), arch.bits)
    choices = [operand.spellings or _memory_spellings(operand, register_bits, arch) for operand in operands]
    prefix = "VEX_" if mnemonic.startswith("v") else ""
    if any(operand.bits == 512 for operand in operands):
        # The names of AVX-512 also say that the first operand can be masked, and that some can be broadcast.
        prefix = "EVEX_"
        choices = [tuple(name + end for name in names for end in ("", "_K1Z", "B32")) for names in choices]
    for name, *spellings in product(_ICED_NAMES[arch.bits].get(mnemonic, (mnemonic,)), *choices):
        opcode = getattr(iced.Code, "_".join((prefix + name.upper(), *spellings)), None)
        if opcode is not None and iced.OpCodeInfo(opcode).is_available_in_mode(arch.bits):
            kinds = [operand.kind for operand in operands]
            if "IMM64" in spellings:
                kinds[-1] = "i64"
            create = getattr(iced.Instruction, "_".join(("create", *kinds)))
            instruction: iced.Instruction = create(opcode, *(operand.value for operand in operands))
            return instruction
    raise ValueError(f"{mnemonic} takes no operands {choices} in {arch.bits}-bit code")


def _memory_spellings(memory: _Operand, register_bits: int, arch: Architecture) -> tuple[str, ...]:
    """Return the names that such an operand can have. Without a size of its own, it is as wide as the register."""
    if memory.bits:
        return (f"RM{memory.bits}", f"M{memory.bits}", f"M{memory.bits}FP")
    spellings = (f"RM{register_bits}", f"RM{arch.bits}", "M", "MEM", "M8")
    if register_bits in _VECTORS:
        _, vector_or_memory = _VECTORS[register_bits]
        return (*spellings, vector_or_memory, "XMMM64")
    return spellings


def _operand(text: str, address_of: _AddressOf, arch: Architecture) -> _Operand:
    if register := _register(text, arch):
        bits = 8 * iced.RegisterExt.size(register)
        spellings = _VECTORS.get(bits) or (f"R{bits}", f"RM{bits}", text.upper())
        return _Operand("reg", register, spellings, bits)
    if memory := _MEMORY.fullmatch(text):
        size, segment, terms = memory.groups()
        bits = arch.bits if size == "xword" else _SIZES.get(size, 0)
        return _Operand("mem", _memory(terms, _register(segment or "", arch), address_of, arch), (), bits)
    if _NAME.fullmatch(text):
        return _Operand("branch", address_of(text), (f"REL32_{arch.bits}",))
    value = int(text, 0)
    if arch.address_limit // 2 <= value < arch.address_limit:  # iced takes it as the negative number that it also is
        value -= arch.address_limit
    widths = [width for width in (8, 16, 32, 64) if -(2 ** (width - 1)) <= value < 2 ** (width - 1)]
    return _Operand("i32", value, tuple(f"IMM{width}" for width in widths))


def _memory(terms: str, segment: Any, address_of: _AddressOf, arch: Architecture) -> iced.MemoryOperand:
    base = index = iced.Register.NONE
    scale, displacement, has_label = 1, 0, False
    for sign, term in re.findall(r"(-?)\s*([\w*]+)", terms):
        factor, _, name = term.rpartition("*")
        if register := _register(name, arch):
            if factor or base:
                index, scale = register, int(factor or 1)
            else:
                base = register
        elif _NAME.fullmatch(term):
            has_label = True
            displacement += address_of(term)
        else:
            displacement += int(sign + term, 0)
    if has_label and (base or index):
        raise ValueError(f"[{terms}] has both a label and a register")
    if has_label and arch.has_relative_operands:
        base = iced.Register.RIP
    # To iced, a size of 1 asks for the shortest displacement that fits.
    shortest = 1 if displacement else 0
    return iced.MemoryOperand(base, index, scale, displacement, shortest if base else arch.pointer_size, False, segment)


@lru_cache(1024)
def _register(name: str, arch: Architecture) -> Any:
    """Return iced's number for a register, or its NONE for any other word."""
    if name in _EITHER_WIDTH:
        name = arch.registers[_EITHER_WIDTH.index(name)]
    name = re.sub(r"^(R\d+)B$", r"\1L", name.upper())  # iced calls r8b R8L
    return getattr(iced.Register, name, iced.Register.NONE) if name.isalnum() else iced.Register.NONE
