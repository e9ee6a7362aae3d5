"""Works out the expressions in operands: numbers and labels here, and the program's names by a function."""

import math
import re
from collections.abc import Callable, Mapping

from memscope_mcp.address import parse_offset
from memscope_mcp.arch.intel.encoding import Value
from memscope_mcp.arch.intel.syntax import masked, register_named
from memscope_mcp.errors import quoted

HERE = "$"
_WORD = re.compile(r"[^\s+\-*]+")
_SUM = re.compile(r"[+-]?\s*[^\s+\-*]+(?:\s*[-+*]\s*[^\s+\-*]+)*")
_TERM = re.compile(r"([+-]?)([^+-]+)")
_BARE_HEX = re.compile(r"(?!\d+$)[0-9a-fA-F]+|0\d{7}|0\d{15}")  # 1C and 00000064, as Cheat Engine writes them
_LIKE_SOMETHING_ELSE = re.compile(r"[a-fA-F]\w{0,6}|0b[01]{2,}")  # a label that was never defined, or binary


class Numbers:
    """The expressions of one text.

    Digits alone are decimal, as in an address. As there, they are refused where they may well be hex: as an offset,
    and in a text with other hex numbers that lack 0x.
    """

    def __init__(self, expressions: list[str], labels: Mapping[str, int], resolve: Callable[[str], int]) -> None:
        self.decimals: dict[str, None] = {}  # the words that were taken for decimal, and would differ in hex
        self.places: dict[int, str] = {}  # what the program's names stood for
        self.constants: set[int] = set()  # the numbers that were written in decimal
        self._resolve = resolve
        words = [word for expression in expressions for word in _WORD.findall(masked(expression))]
        self._has_bare_hex = any(_BARE_HEX.fullmatch(word) for word in words if word not in labels)

    def value(self, expression: str, label_at: Callable[[str], int | None], *, is_offset: bool) -> Value:
        """Raises `ValueError`, or what `resolve` raises."""
        words = list(_WORD.finditer(masked(expression)))
        if misplaced := [word[0] for word in words if register_named(word[0])]:
            raise ValueError(f"the register {misplaced[0]} can only be added, and only in brackets")
        labels = {word[0]: place for word in words if (place := label_at(word[0])) is not None}
        if all(word[0] in labels or parse_offset(word[0]) is not None for word in words):
            return Value(self._sum(expression, labels, is_offset=is_offset), is_place=bool(labels))
        for word in reversed(words):
            if word[0] in labels:
                expression = f"{expression[: word.start()]}0n{labels[word[0]]}{expression[word.end() :]}"
        place = self._resolve(expression)
        if not labels:
            self.places[place] = expression
        return Value(place, is_place=True)

    def _sum(self, expression: str, labels: dict[str, int], *, is_offset: bool) -> int:
        if not _SUM.fullmatch(expression):
            raise ValueError(f"{quoted(expression)} is no sum of numbers; is a comma missing?")
        may_be_hex = self._has_bare_hex or (is_offset and "0x" not in expression.lower())
        total = 0
        for sign, term in _TERM.findall(expression):
            words = _WORD.findall(term)
            product = math.prod(labels[word] if word in labels else self._number(word, may_be_hex) for word in words)
            total += -product if sign == "-" else product
        return total

    def _number(self, word: str, may_be_hex: bool) -> int:
        number = parse_offset(word) or 0
        if _LIKE_SOMETHING_ELSE.fullmatch(word):
            raise ValueError(f"there is no label {word}. If it is a hex number, write {hex(number)}")
        if word.isdigit() and number != int(word, 16):
            if may_be_hex:
                raise ValueError(
                    f"the number {word} is ambiguous. Write 0x{word} if it is hex, as it is in Cheat Engine and "
                    f"x64dbg, or 0n{word} if it is decimal"
                )
            self.decimals[word] = None
        if word.lower().removeprefix("0n") == str(number):
            self.constants.add(number)
        return number
