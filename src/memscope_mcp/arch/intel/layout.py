"""Assembles a whole text: gives its labels their places, and each jump the shortest form that reaches."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from memscope_mcp.address import hex_address
from memscope_mcp.arch.architecture import Architecture
from memscope_mcp.arch.intel import syntax
from memscope_mcp.arch.intel.encoding import Value, encode, fitted
from memscope_mcp.arch.intel.mnemonics import forms
from memscope_mcp.arch.intel.numbers import HERE, Numbers
from memscope_mcp.arch.intel.syntax import Immediate, Memory, Register, Statement
from memscope_mcp.errors import Code, MemscopeError, quoted

_MOST_CHARACTERS, _MOST_STATEMENTS, _MOST_PASSES = 1 << 16, 2000, 16
_DATA = {"db": 1, "dw": 2, "dd": 4, "dq": 8}


class Assembly(NamedTuple):
    code: bytes
    places: Mapping[int, str] = {}  # each address that a name stood for, with its expression
    labels: Collection[int] = ()
    constants: Collection[int] = ()  # the numbers that were written in decimal, as no address is
    decimals: Sequence[str] = ()  # the numbers that were taken for decimal, and would differ in hex


class _Line(NamedTuple):
    number: int
    text: str
    statement: Statement


def assemble(text: str, origin: int, arch: Architecture, resolve: Callable[[str], int]) -> Assembly:
    """Return the code for the address `origin`, or raise `INVALID_ARGUMENT` with the line and the cause.

    `resolve` gives the address of an expression with names in it.
    """
    lines, labels = _read(text)
    return _Layout(lines, labels, origin, arch, cache(resolve)).settle()


@contextmanager
def _blamed(number: int, text: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, MemscopeError) as error:
        if isinstance(error, MemscopeError) and error.error is Code.TARGET_EXITED:
            raise
        cause = str(error) if str(error).endswith((".", "?")) else f"{error}."
        raise MemscopeError(Code.INVALID_ARGUMENT, f"Line {number}, {quoted(text.strip())}: {cause}") from None


def _read(text: str) -> tuple[list[_Line], dict[str, int]]:
    """Return the statements, and for each label the index of the one after it."""
    if len(text) > _MOST_CHARACTERS:
        raise MemscopeError(Code.INVALID_ARGUMENT, f"The text has more than {_MOST_CHARACTERS} characters.")
    lines: list[_Line] = []
    labels: dict[str, int] = {}
    for number, line in enumerate(text.splitlines(), 1):
        with _blamed(number, line):
            for piece in syntax.pieces(line):
                if not piece.endswith(":"):
                    lines.append(_Line(number, piece, syntax.statement(piece)))
                elif piece[:-1] in labels or not syntax.LABEL.fullmatch(piece):
                    raise ValueError(f"the label {piece[:-1]} is defined twice, or is not a word")
                else:
                    labels[piece[:-1]] = len(lines)
    if not 0 < len(lines) <= _MOST_STATEMENTS:
        raise MemscopeError(Code.INVALID_ARGUMENT, f"The text must have 1 to {_MOST_STATEMENTS} instructions.")
    return lines, labels


class _Layout:
    """Encodes all lines again and again until no size changes. Sizes start at nothing, and grow."""

    def __init__(
        self, lines: list[_Line], labels: dict[str, int], origin: int, arch: Architecture, resolve: Callable[[str], int]
    ) -> None:
        self._lines, self._labels, self._arch = lines, labels, arch
        self._starts = [origin] * (len(lines) + 1)
        operands = [operand for line in lines for operand in line.statement.operands]
        self._numbers = Numbers(
            [each.expression for each in operands if not isinstance(each, Register)], labels, resolve
        )

    def settle(self) -> Assembly:
        codes = [b""] * len(self._lines)
        for _ in range(_MOST_PASSES):
            before, failures = self._starts.copy(), []
            for index, line in enumerate(self._lines):
                try:
                    with _blamed(line.number, line.text):
                        codes[index] = self._encode(index, before, len(codes[index]))
                except MemscopeError as error:  # it may come from a label that is not yet in its place
                    failures.append(error)
                self._starts[index + 1] = self._starts[index] + len(codes[index])
            if self._starts != before:
                continue
            if failures:
                raise failures[0]
            labels = [self._starts[index] for index in self._labels.values()]
            numbers = self._numbers
            return Assembly(b"".join(codes), numbers.places, labels, numbers.constants, list(numbers.decimals))
        raise MemscopeError(Code.INVALID_ARGUMENT, "The sizes of the jumps do not settle. Write `near` before targets.")

    def _encode(self, index: int, before: list[int], least: int) -> bytes:
        statement, here = self._lines[index].statement, self._starts[index]
        if here >= self._arch.address_limit:
            raise ValueError("it lies past the end of memory")

        def label_at(word: str) -> int | None:
            if (following := index if word == HERE else self._labels.get(word)) is None:
                return None
            return self._starts[following] if following <= index else here + before[following] - before[index]

        def value(operand: Immediate | Memory) -> Value:
            # Cheat Engine's `db 90` is hex, as its [rbx+10] is.
            is_offset = isinstance(operand, Memory) or statement.mnemonic == "db"
            return self._numbers.value(operand.expression, label_at, is_offset=is_offset)

        if statement.mnemonic in _DATA:
            return _data(statement, value)
        # The operands of the forms include the 1 that `cmpltss` stands for.
        operands = dict.fromkeys(each for _, listed in forms(statement, self._arch.bits) for each in listed)
        values = {
            each.expression: value(each) for each in operands if not isinstance(each, Register) and each.expression
        }
        return encode(statement, values, here, self._arch, least)


def _data(statement: Statement, value: Callable[[Immediate], Value]) -> bytes:
    """Return the bytes of `db` and its like. A text in quotation marks is UTF-8."""
    size, data = _DATA[statement.mnemonic], b""
    if not statement.operands or statement.prefixes or statement.distance or statement.decorators:
        raise ValueError(f"{statement.mnemonic} takes numbers, with commas between them")
    for operand in statement.operands:
        if not isinstance(operand, Immediate):
            raise ValueError(f"{statement.mnemonic} takes no register and no brackets")
        text = operand.expression
        if size == 1 and text[0] in "\"'" and text.find(text[0], 1) == len(text) - 1:
            if "\\" in text:
                raise ValueError("a text has no escapes. Write such a byte as a number after it")
            data += text[1:-1].encode()
        elif (number := fitted(value(operand).number, 8 * size)) is not None:
            data += number.to_bytes(size, "little", signed=True)
        else:
            raise ValueError(f"{hex_address(value(operand).number)} does not fit in {8 * size} bits")
    return data
