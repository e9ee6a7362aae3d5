"""Evaluates the DWARF expressions that say where a variable is."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.formats.dwarf import constants as dw
from memscope_mcp.formats.dwarf.cursor import Cursor
from memscope_mcp.formats.dwarf.expressions import Evaluator, Op
from memscope_mcp.formats.dwarf.units import Unit
from memscope_mcp.formats.frame_rules import DWARF_REGISTERS
from memscope_mcp.formats.image import malformed
from memscope_mcp.formats.locals import FrameState, Piece, in_vector_register, lost_since_entry, optimized_out, unknown


class _Op(IntEnum):
    """The `DW_OP_*` that unwind data does not use."""

    ADDR = 0x03
    REG0 = 0x50
    REG31 = 0x6F
    REGX = 0x90
    FBREG = 0x91
    PIECE = 0x93
    FORM_TLS_ADDRESS = 0x9B
    CALL_FRAME_CFA = 0x9C
    BIT_PIECE = 0x9D
    IMPLICIT_VALUE = 0x9E
    STACK_VALUE = 0x9F
    IMPLICIT_POINTER = 0xA0
    ADDRX = 0xA1
    CONSTX = 0xA2
    ENTRY_VALUE = 0xA3
    CONST_TYPE = 0xA4
    REGVAL_TYPE = 0xA5
    DEREF_TYPE = 0xA6
    CONVERT = 0xA8
    REINTERPRET = 0xA9
    GNU_PUSH_TLS_ADDRESS = 0xE0
    GNU_UNINIT = 0xF0
    GNU_IMPLICIT_POINTER = 0xF2
    GNU_ENTRY_VALUE = 0xF3
    GNU_CONST_TYPE = 0xF4
    GNU_REGVAL_TYPE = 0xF5
    GNU_DEREF_TYPE = 0xF6
    GNU_CONVERT = 0xF7
    GNU_REINTERPRET = 0xF9
    GNU_PARAMETER_REF = 0xFA
    GNU_VARIABLE_VALUE = 0xFD


# An operand is a size in bytes, or a LEB128 `n`umber, a `b`lock, a `s`hort block, an `a`ddress or an `o`ffset.
_OPERANDS: dict[int, str] = {
    **{Op.CONST1U + index: size for index, size in enumerate("11224488")},
    **dict.fromkeys(range(Op.BREG0, Op.BREG31 + 1), "n"),
    **dict.fromkeys((Op.CONSTU, Op.CONSTS, Op.PLUS_UCONST, _Op.REGX, _Op.FBREG, _Op.PIECE, _Op.ADDRX, _Op.CONSTX), "n"),
    **dict.fromkeys((_Op.CONVERT, _Op.REINTERPRET, _Op.GNU_CONVERT, _Op.GNU_REINTERPRET), "n"),
    **dict.fromkeys((Op.BREGX, _Op.BIT_PIECE, _Op.REGVAL_TYPE, _Op.GNU_REGVAL_TYPE), "nn"),
    **dict.fromkeys((Op.PICK, Op.DEREF_SIZE), "1"),
    **dict.fromkeys((Op.BRA, Op.SKIP), "2"),
    **dict.fromkeys((_Op.IMPLICIT_VALUE, _Op.ENTRY_VALUE, _Op.GNU_ENTRY_VALUE), "b"),
    **dict.fromkeys((_Op.IMPLICIT_POINTER, _Op.GNU_IMPLICIT_POINTER), "on"),
    **dict.fromkeys((_Op.CONST_TYPE, _Op.GNU_CONST_TYPE), "ns"),
    **dict.fromkeys((_Op.DEREF_TYPE, _Op.GNU_DEREF_TYPE), "1n"),
    _Op.ADDR: "a",
    _Op.GNU_PARAMETER_REF: "4",
    _Op.GNU_VARIABLE_VALUE: "o",
}
_POINTS_TO_NO_MEMORY = (_Op.IMPLICIT_POINTER, _Op.GNU_IMPLICIT_POINTER)
_THREAD_LOCAL = (_Op.FORM_TLS_ADDRESS, _Op.GNU_PUSH_TLS_ADDRESS)
_LAST_PLAIN_OPERATION = Op.NOP


class Locations(Evaluator):
    """Evaluates one unit's expressions in one frame. `link_base` is DWARF's address for the module's base."""

    def __init__(self, state: FrameState, unit: Unit, frame_base: bytes, link_base: int) -> None:
        super().__init__(
            state.arch, self._base_register, lambda address: self._number(address, state.arch.pointer_size)
        )
        self._state = state
        self._unit = unit
        self._frame_base = frame_base
        self._link_base = link_base

    def pieces(self, expression: bytes) -> list[Piece]:
        """Return where the variable's bytes are. Raises `INVALID_IMAGE`, or `IndexError` for what is cut short."""
        pieces, start, bit = [], 0, 0
        for opcode, position, end in self._operations(expression):
            if opcode not in (_Op.PIECE, _Op.BIT_PIECE):
                continue
            operands = Cursor(expression, position + 1)
            bits, shift = (
                (8 * operands.unsigned(), 0) if opcode == _Op.PIECE else (operands.unsigned(), operands.unsigned())
            )
            if not (bit % 8 or bits % 8 or shift):
                pieces.append(Piece(self._content(expression[start:position]), bit // 8, bits // 8))
            start, bit = end, bit + bits
        return pieces if start else [Piece(self._content(expression))]

    def value(self, expression: bytes) -> int:
        """Return the number that an expression computes, or that the register which it names holds."""
        if (number := register_in(expression)) is not None:
            return self._state.register(self._name(number))
        return self.run(expression, [])

    def _content(self, expression: bytes) -> int | bytes | MemscopeError:
        try:
            return self._place(expression)
        except MemscopeError as error:
            if error.error not in (Code.OPTIMIZED_OUT, Code.VALUE_UNKNOWN):
                raise
            return error

    def _place(self, expression: bytes) -> int | bytes:
        """Return the address that an expression without pieces gives, or the bytes."""
        opcodes, size = [opcode for opcode, _, _ in self._operations(expression)], self._arch.pointer_size
        if not opcodes or _Op.GNU_UNINIT in opcodes:
            raise optimized_out()
        if any(opcode in _THREAD_LOCAL for opcode in opcodes):
            raise unknown("Thread-local, and such variables are not read.")
        if (number := register_in(expression)) is not None:
            return self._state.register(self._name(number)).to_bytes(size, "little")
        if opcodes == [_Op.IMPLICIT_VALUE]:
            cursor = Cursor(expression, 1)
            return cursor.take(cursor.unsigned())
        if opcodes[-1] == _Op.STACK_VALUE:
            return self.run(expression[:-1], []).to_bytes(size, "little")
        return self.run(expression, [])

    def _operations(self, expression: bytes) -> Iterator[tuple[int, int, int]]:
        """Yield each operation with its start and its end."""
        cursor, encoding = Cursor(expression), self._unit.encoding
        offset_size = encoding.address_size if encoding.version == 2 else encoding.offset_size
        while (start := cursor.position) < len(expression):
            opcode = cursor.byte()
            for operand in _OPERANDS.get(opcode, ""):
                match operand:
                    case "n":
                        cursor.unsigned()
                    case "b":
                        cursor.take(cursor.unsigned())
                    case "s":
                        cursor.take(cursor.byte())
                    case "a":
                        cursor.take(encoding.address_size)
                    case "o":
                        cursor.take(offset_size)
                    case _:
                        cursor.take(int(operand))
            yield opcode, start, cursor.position

    def _operate_otherwise(self, opcode: int, cursor: Cursor, stack: list[int]) -> int | None:
        match opcode:
            case _Op.FBREG:
                return self._base_of_frame() + cursor.signed()
            case _Op.CALL_FRAME_CFA:
                return self._state.cfa()
            case _Op.ADDR:
                return self._state.static_address(cursor.number(self._unit.encoding.address_size) - self._link_base)
            case _Op.ADDRX:
                return self._state.static_address(self._unit.indexed_address(cursor.unsigned()) - self._link_base)
            case Op.DEREF_SIZE:
                return self._number(stack.pop(), min(cursor.byte(), self._arch.pointer_size))
            case _Op.ENTRY_VALUE | _Op.GNU_ENTRY_VALUE:
                number = register_in(cursor.take(cursor.unsigned()))
                if number is None or number >= len(DWARF_REGISTERS[self._arch]):
                    raise lost_since_entry()
                return self._state.entry_value(self._name(number))
            case _Op.GNU_PARAMETER_REF:
                raise lost_since_entry()
        if opcode in _POINTS_TO_NO_MEMORY:
            raise MemscopeError(Code.OPTIMIZED_OUT, "Optimised out: what it points to is not in memory.")
        if opcode > _LAST_PLAIN_OPERATION:
            raise unknown(f"Not stored, and DWARF's operation {opcode:#x} to compute it is not supported.")
        return super()._operate_otherwise(opcode, cursor, stack)

    def _base_of_frame(self) -> int:
        expression, self._frame_base = self._frame_base, b""  # so that a frame base cannot refer to itself
        try:
            if not expression:
                raise malformed("a function has no frame base")
            if (number := register_in(expression)) is not None:
                return self._state.frame_register(self._name(number))
            return self.run(expression, [])
        finally:
            self._frame_base = expression

    def _base_register(self, number: int) -> int:
        """Clang counts from where the stack pointer is in the function's body, whatever has been pushed since."""
        name = self._name(number)
        if name == self._arch.stack_pointer and not self._unit.root.text(dw.AT_PRODUCER).startswith("GNU"):
            return self._state.frame_register(name)
        return self._state.register(name)

    def _name(self, number: int) -> str:
        names = DWARF_REGISTERS[self._arch]
        if number >= len(names):
            raise in_vector_register()
        return names[number]

    def _number(self, address: int, size: int) -> int:
        return int.from_bytes(self._state.read(address, size), "little")


def register_in(expression: bytes) -> int | None:
    """Return the number of the register, if an expression only names one."""
    if len(expression) == 1 and _Op.REG0 <= expression[0] <= _Op.REG31:
        return expression[0] - _Op.REG0
    return Cursor(expression, 1).unsigned() if expression[0] == _Op.REGX else None


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except (IndexError, OverflowError):
        raise malformed("an offset or a size leads out of its section") from None
