"""Runs the instructions of call frame information, which describe how the rules change along a function."""

from collections.abc import Sequence
from typing import NamedTuple

from memscope_mcp.arch.architecture import Architecture
from memscope_mcp.formats.dwarf.cursor import Cursor
from memscope_mcp.formats.frame_rules import DWARF_REGISTERS, Rule
from memscope_mcp.formats.image import malformed


class _Op:
    """`DW_CFA_*`. Those that end in `_SF` take a signed number, which is multiplied by the data factor."""

    NOP = 0x00
    ADVANCE_LOC1 = 0x02
    ADVANCE_LOC2 = 0x03
    ADVANCE_LOC4 = 0x04
    OFFSET_EXTENDED = 0x05
    RESTORE_EXTENDED = 0x06
    UNDEFINED = 0x07
    SAME_VALUE = 0x08
    REGISTER = 0x09
    REMEMBER_STATE = 0x0A
    RESTORE_STATE = 0x0B
    DEF_CFA = 0x0C
    DEF_CFA_REGISTER = 0x0D
    DEF_CFA_OFFSET = 0x0E
    DEF_CFA_EXPRESSION = 0x0F
    EXPRESSION = 0x10
    OFFSET_EXTENDED_SF = 0x11
    DEF_CFA_SF = 0x12
    DEF_CFA_OFFSET_SF = 0x13
    VAL_OFFSET = 0x14
    VAL_OFFSET_SF = 0x15
    VAL_EXPRESSION = 0x16
    GNU_ARGS_SIZE = 0x2E
    GNU_NEGATIVE_OFFSET_EXTENDED = 0x2F
    # These have their first operand in their low six bits.
    ADVANCE_LOC = 0x40
    OFFSET = 0x80
    RESTORE = 0xC0


_OPERAND_BITS = 0x3F
_ADVANCE_SIZES = {_Op.ADVANCE_LOC1: 1, _Op.ADVANCE_LOC2: 2, _Op.ADVANCE_LOC4: 4}
_DEFINE_CFA = (_Op.DEF_CFA, _Op.DEF_CFA_REGISTER, _Op.DEF_CFA_OFFSET, _Op.DEF_CFA_EXPRESSION)
_DEFINE_CFA_SF = (_Op.DEF_CFA_SF, _Op.DEF_CFA_OFFSET_SF)


class Factors(NamedTuple):
    """What a CIE says that distances in the code, and on the stack, are multiplied by."""

    code: int
    data: int


def describes_frame(opcode: int) -> bool:
    """Return whether an opcode describes a frame. For a part that the compiler split off, the very first does."""
    return opcode in _DEFINE_CFA or opcode & ~_OPERAND_BITS == _Op.OFFSET


class RuleTable:
    """The rules as far as the instructions have run. Damaged ones raise `LookupError` or `INVALID_IMAGE`."""

    def __init__(
        self, arch: Architecture, factors: Factors, initial_instructions: bytes, names: Sequence[str] = ()
    ) -> None:
        """`names` has the registers by number, if those are not the usual ones."""
        self.cfa = Rule()
        self.saved: dict[str, Rule | None] = {}
        self.cfa_changes: dict[int, Rule] = {}  # by the distance from which each holds
        self._names = names or DWARF_REGISTERS[arch]
        self._factors = factors
        self._remembered: list[tuple[Rule, dict[str, Rule | None]]] = []
        self._initial: dict[str, Rule | None] = {}
        self.run(initial_instructions, 0)
        self._initial = dict(self.saved)

    def run(self, instructions: bytes, distance: int) -> None:
        """Run those that apply up to `distance` bytes into the function."""
        cursor, position = Cursor(instructions), 0
        while cursor.position < len(instructions) and position <= distance:
            opcode = cursor.byte()
            short_opcode, operand = opcode & ~_OPERAND_BITS, opcode & _OPERAND_BITS
            if short_opcode == _Op.ADVANCE_LOC:
                position += operand * self._factors.code
            elif short_opcode:
                self._change_register(short_opcode, operand, cursor)
            elif opcode in _DEFINE_CFA or opcode in _DEFINE_CFA_SF:
                self.cfa = self.cfa_changes[position] = self._new_cfa(opcode, cursor)
            elif opcode in _ADVANCE_SIZES:
                position += cursor.number(_ADVANCE_SIZES[opcode]) * self._factors.code
            elif opcode == _Op.REMEMBER_STATE:
                self._remembered.append((self.cfa, dict(self.saved)))
            elif opcode == _Op.RESTORE_STATE:
                self.cfa, self.saved = self._remembered.pop()
                self.cfa_changes[position] = self.cfa
            elif opcode == _Op.GNU_ARGS_SIZE:
                cursor.unsigned()
            elif opcode != _Op.NOP:
                self._change_register(opcode, cursor.unsigned(), cursor)

    def _new_cfa(self, opcode: int, cursor: Cursor) -> Rule:
        match opcode:
            case _Op.DEF_CFA:
                return Rule(self._names[cursor.unsigned()], cursor.unsigned())
            case _Op.DEF_CFA_SF:
                return Rule(self._names[cursor.unsigned()], cursor.signed() * self._factors.data)
            case _Op.DEF_CFA_REGISTER:
                return Rule(self._names[cursor.unsigned()], self.cfa.offset)
            case _Op.DEF_CFA_OFFSET:
                return self.cfa._replace(offset=cursor.unsigned())
            case _Op.DEF_CFA_OFFSET_SF:
                return self.cfa._replace(offset=cursor.signed() * self._factors.data)
        # Hand-written code goes back from an expression by naming a register alone, so the offset must last.
        return Rule(offset=self.cfa.offset, expression=cursor.take(cursor.unsigned()))

    def _change_register(self, opcode: int, number: int, cursor: Cursor) -> None:
        name = self._names[number] if number < len(self._names) else ""
        if opcode not in (_Op.RESTORE, _Op.RESTORE_EXTENDED):
            self.saved[name] = self._new_rule(opcode, name, cursor)
        elif name in self._initial:
            self.saved[name] = self._initial[name]
        else:
            self.saved.pop(name, None)
        self.saved.pop("", None)  # only the general registers are followed

    def _new_rule(self, opcode: int, name: str, cursor: Cursor) -> Rule | None:
        factor = self._factors.data
        match opcode:
            case _Op.OFFSET | _Op.OFFSET_EXTENDED:
                return Rule(offset=cursor.unsigned() * factor, is_address=True)
            case _Op.OFFSET_EXTENDED_SF:
                return Rule(offset=cursor.signed() * factor, is_address=True)
            case _Op.GNU_NEGATIVE_OFFSET_EXTENDED:
                return Rule(offset=-cursor.unsigned() * factor, is_address=True)
            case _Op.VAL_OFFSET:
                return Rule(offset=cursor.unsigned() * factor)
            case _Op.VAL_OFFSET_SF:
                return Rule(offset=cursor.signed() * factor)
            case _Op.EXPRESSION | _Op.VAL_EXPRESSION:
                return Rule(expression=cursor.take(cursor.unsigned()), is_address=opcode == _Op.EXPRESSION)
            case _Op.REGISTER:
                number = cursor.unsigned()
                return Rule(self._names[number]) if number < len(self._names) else None
            case _Op.SAME_VALUE:
                return Rule(name)
            case _Op.UNDEFINED:
                return None
        raise malformed(f"it has the unknown instruction {opcode:#x}")
