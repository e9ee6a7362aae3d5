"""The opcodes that a mnemonic can stand for, and the operands that assemblers let one leave out."""

from __future__ import annotations

import re
from functools import cache

from memscope_mcp.arch import iced
from memscope_mcp.arch.intel.syntax import Immediate, Memory, Operand, Register, Statement
from memscope_mcp.errors import quoted, suggestion

_SYNONYMS = {"sal": "shl", "fwait": "wait", "xlat": "xlatb", "retn": "ret", "movabs": "mov"}
_SYNONYMS |= {"loopz": "loope", "loopnz": "loopne"}
_CONDITIONS = {"z": "e", "nz": "ne", "c": "b", "nae": "b", "nc": "ae", "nb": "ae", "na": "be", "nbe": "a"}
_CONDITIONS |= {"nge": "l", "nl": "ge", "ng": "le", "nle": "g", "pe": "p", "po": "np"}
_SYNONYMS |= {stem + other: stem + own for stem in ("j", "set", "cmov") for other, own in _CONDITIONS.items()}
# These are the 16-bit forms in Intel's manual, and the full ones in most assemblers.
_OF_UNCLEAR_WIDTH = ("pushf", "popf", "pusha", "popa", "iret")
_WITH_PREDICATE = re.compile(r"v?cmp[ps][sdh]|vpc(mp|om)u?[bwdq]|v?pclmulqdq")


def forms(statement: Statement, bits: int) -> list[tuple[iced.OpCodeInfo, tuple[Operand, ...]]]:
    """Return each opcode that the statement may mean, with all its operands. Raises `ValueError` if there is none."""
    mnemonic, operands = _SYNONYMS.get(statement.mnemonic, statement.mnemonic), statement.operands
    if mnemonic in _OF_UNCLEAR_WIDTH and "data16" not in statement.prefixes:
        full = mnemonic + ("q" if bits == 64 else "d")
        raise ValueError(f"assemblers differ on its size. Write {full}, or data16 {mnemonic} for 16 bits")
    if mnemonic == "ret" and statement.distance == "far":
        mnemonic = "retf"
    spellings = [(mnemonic, listed) for listed in _operand_lists(mnemonic, operands, bits)]
    if ("cmp" in mnemonic or "com" in mnemonic or "clmul" in mnemonic) and mnemonic in _predicates():
        general, predicate = _predicates()[mnemonic]
        spellings.append((general, (*operands, Immediate(hex(predicate)))))
    known = [(opcode, listed) for name, listed in spellings for opcode in _opcodes().get(name, ())]
    if not known:
        advice = "A comment begins with //, since `;` separates instructions"
        raise ValueError(f"{quoted(mnemonic)} is no instruction.{suggestion(mnemonic, _opcodes())} {advice}")
    if not (available := [form for form in known if form[0].is_available_in_mode(bits)]):
        raise ValueError(f"{bits}-bit code has no {mnemonic}")
    return available


def _operand_lists(mnemonic: str, operands: tuple[Operand, ...], bits: int) -> list[tuple[Operand, ...]]:
    if mnemonic == "xchg" or (mnemonic == "test" and not all(isinstance(each, Register) for each in operands)):
        is_symmetric = not any(isinstance(each, Immediate) for each in operands)
        return [operands, operands[::-1]] if is_symmetric else [operands]
    if mnemonic == "imul" and len(operands) == 2 and isinstance(operands[1], Immediate):
        return [(operands[0], *operands)]
    if mnemonic == "nop":  # its operand is never read, so `disassemble` gives it no size
        return [tuple(each._replace(size=each.size or 4) if isinstance(each, Memory) else each for each in operands)]
    if mnemonic == "xlatb" and not operands:
        return [(Memory(0, 0, iced.Register.RBX if bits == 64 else iced.Register.EBX, 0, 1, ""),)]
    if mnemonic.startswith("f"):
        return [operands, _other_x87_spelling(mnemonic, operands)]
    return [operands]


def _other_x87_spelling(mnemonic: str, operands: tuple[Operand, ...]) -> tuple[Operand, ...]:
    """Add the top of the stack where it is left out, or drop it where the opcode does not list it."""
    top, second = Register(iced.Register.ST0), Register(iced.Register.ST1)
    pops_result = re.fullmatch(r"f(add|mul|subr?|divr?)p", mnemonic)
    if not operands and (pops_result or re.fullmatch(r"fxch|fu?comi?p?", mnemonic)):
        operands = (second,)
    if len(operands) == 1:
        return (*operands, top) if pops_result else (top, *operands)
    if re.match(r"f[ib]?st", mnemonic):
        return operands[:1] if operands[1:] == (top,) else operands
    return operands[1:] if len(operands) == 2 and operands[0] == top else operands


@cache
def _opcodes() -> dict[str, list[iced.OpCodeInfo]]:
    """Return the opcodes of today's processors by their mnemonics."""
    names = {number: name.lower() for name, number in vars(iced.Mnemonic).items() if name.isupper()}
    found: dict[str, list[iced.OpCodeInfo]] = {}
    for code in sorted(number for name, number in vars(iced.Code).items() if name.isupper()):
        opcode = iced.OpCodeInfo(code)
        if opcode.is_instruction and not opcode.decoder_option:
            found.setdefault(names[opcode.mnemonic], []).append(opcode)
    return found


@cache
def _predicates() -> dict[str, tuple[str, int]]:
    """Return what names such as cmpltss stand for: cmpss with 1. The disassembler is asked how it writes each."""
    formatter = iced.Formatter(iced.FormatterSyntax.INTEL)
    found: dict[str, tuple[str, int]] = {}
    for name in filter(_WITH_PREDICATE.fullmatch, _opcodes()):
        opcode = _opcodes()[name][-1]
        for predicate in range(32):
            instruction = iced.Instruction()
            instruction.code, instruction.immediate8 = opcode.code, predicate
            instruction.set_op_kind(opcode.op_count - 1, iced.OpKind.IMMEDIATE8)
            if (spelled := formatter.format_mnemonic(instruction)) != name:
                found.setdefault(spelled, (name, predicate))
    return found
