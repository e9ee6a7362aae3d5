"""Translates Cheat Engine's addresses into ours. There a number is hex unless it begins with `#`."""

import re
from collections.abc import Callable
from itertools import takewhile

from memscope_mcp.address import MAX_EXPRESSION_LENGTH, hex_address, spell_module
from memscope_mcp.errors import quoted
from memscope_mcp.project.cheat_tables.document import EntryError

# A name with such an ending is a module's, also while that is not loaded.
MODULE_FILE = re.compile(r'[^+*\[\]!"]+?\.(?:exe|dll|so(?:\.\d+)*|bin|asi|ocx|x86|x86_64)(?![\w.])', re.IGNORECASE)

_NUMBER = re.compile(r"(?:(?:0x|\$)?([0-9a-f]{1,16})|(?:#|\(int\))([0-9]{1,19}))(?=\s*(?:[-+*\]]|\Z))", re.IGNORECASE)
_QUOTED = re.compile(r"""["']([^"']+)["']""")
_WORD = re.compile(r"[\w.@?:$!]+")
_OPERAND_END = re.compile(r"\s*(?:[-+*\]]|\Z)")
_OPENINGS = re.compile(r"[\s\[+-]*")
_CLOSINGS = re.compile(r"[\s\]]*")
_SUM_OF_NUMBERS = re.compile(r"[-+*0-9A-Fx]+")
_SUMMAND = re.compile(r"([-+*])(0x[0-9A-F]+)")
_MAX_MODULE_NAME = 260


class Translator:
    """`is_loaded` knows the modules. `symbol` gives the expression for any other word, or raises `EntryError`."""

    def __init__(self, is_loaded: Callable[[str], bool], symbol: Callable[[str], str]) -> None:
        self._is_loaded = is_loaded
        self._symbol = symbol

    def address(self, text: str, offsets: list[str], parent: str) -> str:
        """Return the expression for an entry. One that begins with a sign counts from its parent's address.

        A table lists a pointer's offsets last step first.
        """
        expression = parent + self._term(text) if text.startswith(("+", "-")) else self.expression(text)
        for offset in reversed(offsets):
            expression = _within_limit(f"[{expression}]{self._offset(offset)}")
        return _within_limit(expression)

    def expression(self, text: str) -> str:
        """Return a sum of numbers, modules, symbols and `[pointers]` in our spelling."""
        result, rest = "", _within_limit(text)
        while True:
            openings, rest = _split(_OPENINGS, rest)
            operand, rest = self._operand(rest, text)
            closings, rest = _split(_CLOSINGS, rest)
            result = _within_limit(result + openings.replace("+", "") + operand + closings)
            depth = result.count("[") - result.count("]")
            if not rest and not depth:
                return result
            if depth < 0 or not rest.startswith(("+", "-", "*")):
                raise _not_understood(text)
            result, rest = result + rest[0], rest[1:]

    def _term(self, text: str) -> str:
        expression = self.expression(text)
        return expression if expression.startswith("-") else f"+{expression}"

    def _offset(self, text: str) -> str:
        """An offset has 32 bits and a sign, so FFFFFFF0 is -0x10, also in a sum."""
        term = self._term(text or "0")
        return _SUMMAND.sub(_with_its_sign, term) if _SUM_OF_NUMBERS.fullmatch(term) else term

    def _operand(self, rest: str, whole: str) -> tuple[str, str]:
        """Return the operand at the start of `rest`, and what follows it."""
        if match := _QUOTED.match(rest):
            return self._named(match[1]), rest[match.end() :]
        if name := self._module_at(rest):
            return spell_module(name), rest[len(name) :]
        if match := _NUMBER.match(rest):
            return hex_address(_value(match)), rest[match.end() :]
        if (match := _WORD.match(rest)) and _OPERAND_END.match(rest, match.end()):
            return self._named(match[0]), rest[match.end() :]
        raise _not_understood(whole)

    def _module_at(self, rest: str) -> str:
        """Return the module that a text begins with. Its name may have blanks and dashes, with no quotes round it."""
        for end in takewhile(lambda end: end.start() <= _MAX_MODULE_NAME, _OPERAND_END.finditer(rest)):
            name = rest[: end.start()]
            if not _NUMBER.fullmatch(name) and self._is_module(name):
                return name
        return ""

    def _is_module(self, name: str) -> bool:
        return bool(MODULE_FILE.fullmatch(name)) or (bool(name) and self._is_loaded(name))

    def _named(self, name: str) -> str:
        if self._is_module(name):
            return spell_module(name)
        if match := re.fullmatch(r"(.+)[.!]([\w@?$]+)", name):  # an export, as in kernel32.Sleep
            for module in (match[1], f"{match[1]}.dll", f"{match[1]}.exe", f"{match[1]}.so"):
                if self._is_loaded(module):
                    return f"{spell_module(module)}!{match[2]}"
        return self._symbol(name)


def _split(pattern: re.Pattern[str], text: str) -> tuple[str, str]:
    """Return what a pattern takes from the start of a text, without blanks, and the rest."""
    rest = pattern.sub("", text, count=1)
    return "".join(text[: len(text) - len(rest)].split()), rest


def _value(number: re.Match[str]) -> int:
    return int(number[1], 16) if number[1] else int(number[2])


def _with_its_sign(summand: re.Match[str]) -> str:
    operator, value = summand[1], (int(summand[2], 16) + (1 << 31)) % (1 << 32) - (1 << 31)
    if value < 0:
        operator = {"+": "-", "-": "+", "*": "*-"}[operator]
    return operator + hex_address(abs(value))


def _within_limit(expression: str) -> str:
    if len(expression) > MAX_EXPRESSION_LENGTH:
        raise EntryError(f"Its address has over {MAX_EXPRESSION_LENGTH} characters.")
    return expression


def _not_understood(text: str) -> EntryError:
    return EntryError(f"{quoted(text, 200)} is no sum of numbers, modules and [pointers]. Lua is never run.")
