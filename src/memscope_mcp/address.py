"""The one parser of address expressions, and the way addresses are printed."""

import re
from typing import NamedTuple, Protocol

from memscope_mcp.errors import Code, MemscopeError, quoted, suggestion

ADDRESS_LIMIT = 1 << 64
MAX_EXPRESSION_LENGTH = 4096
_MAX_DEPTH = 64
_MAX_NAME_LENGTH = 520

_PASTED_CHARACTERS = str.maketrans(
    {"\u201c": '"', "\u201d": '"', "\u2212": "-", "\u2013": "-", "\u200b": " ", "\ufeff": " "}
)
_BLANKS = re.compile(r"\s*")
_WORD = re.compile(r"[^\s+\-*()\[\]!\"]+")
_NAME_END = re.compile(r"(?<=\S)(?=\s*(?:[+\-*)\]!]|\Z))")
_OPERATOR_BEFORE_PATH = re.compile(r"\A[^/\\]*[+*][^/\\]*[/\\]|(?<!\+)[-+*]\s*(?:/|\w:[/\\])")
_SYMBOL = re.compile(r"[\w?@$.:~]+")
_BRACE = re.compile(r"[{}]")
_PREFIXED_HEX = re.compile(r"0[xX]([0-9a-fA-F]+(?:`[0-9a-fA-F]{8})?)")
_BARE_NUMBER = re.compile(r"([0-9a-fA-F]+(?:`[0-9a-fA-F]{8})?)([hH]?)")


def hex_address(value: int) -> str:
    return f"-0x{-value:X}" if value < 0 else f"0x{value:X}"


def in_pointer_range(value: int) -> bool:
    return 0x10000 <= value <= 0x7FFF_FFFF_FFFF


def spell_symbol(name: str) -> str | None:
    """As it can follow `module!`; None if it cannot."""
    if _SYMBOL.fullmatch(name):
        return name
    braced = f"{{{name}}}"
    is_whole = _closing_brace(braced, 0) == len(braced) - 1
    return braced if is_whole and name == name.translate(_PASTED_CHARACTERS) else None


def _closing_brace(text: str, opening: int) -> int | None:
    depth = 0
    for match in _BRACE.finditer(text, opening):
        if not (depth := depth + (1 if match[0] == "{" else -1)):
            return match.start()
    return None


class Names(Protocol):
    """What an expression can refer to."""

    def module_base(self, name: str) -> int | None: ...
    def module_names(self) -> list[str]: ...
    def symbol_address(self, module: str, symbol: str) -> int: ...
    def read_pointer(self, address: int) -> int: ...


class Resolved(NamedTuple):
    value: int
    note: str | None = None


def resolve(expression: str | int, names: Names) -> Resolved:
    """The address that `expression` stands for.

    Raises `INVALID_ADDRESS`, `MODULE_NOT_FOUND` or `AMBIGUOUS_MODULE`.
    """
    resolved = Resolved(expression) if isinstance(expression, int) else _Parser(expression, names).parse()
    _check_range(resolved.value)
    return resolved


def parse_offset(text: str, *, plain: bool = False) -> int | None:
    """One signed number, spelled in any way that an expression may spell it; if `plain`, as decimal or with 0x."""
    text = text.translate(_PASTED_CHARACTERS).strip()
    word = text[text[:1] in ("+", "-") :].lstrip()
    if plain and not _PREFIXED_HEX.fullmatch(word):
        return int(text) if re.fullmatch(r"[+-]?[0-9]{1,100}", text) else None
    number = _number(word, hex_by_default=False)
    if number is None:
        return None
    return -number[0] if text.startswith("-") else number[0]


def _check_range(value: int) -> None:
    if not 0 <= value < ADDRESS_LIMIT:
        side = "negative" if value < 0 else "wider than 64 bits"
        raise MemscopeError(Code.INVALID_ADDRESS, f"The address {quoted(hex_address(value))} is {side}.")


def _number(word: str, *, hex_by_default: bool) -> tuple[int, bool] | None:
    """The value of `word`, and whether it was read as decimal."""
    if len(word) > 100:
        return None
    if match := _PREFIXED_HEX.fullmatch(word):
        return int(match[1].replace("`", ""), 16), False
    if not (match := _BARE_NUMBER.fullmatch(word)):
        return None
    digits, suffix = match.groups()
    padded = digits.startswith("0") and len(digits) in (8, 16)
    if hex_by_default or suffix or padded or not digits.isdigit():
        return int(digits.replace("`", ""), 16), False
    return int(digits), True


class _Parser:
    """Recursive descent that evaluates as it goes: which text is a module's name depends on the target."""

    def __init__(self, text: str, names: Names) -> None:
        self._text = text.translate(_PASTED_CHARACTERS).strip()
        self._names = names
        self._position = 0
        self._hex_by_default = '"' in self._text
        self._saw_module = False
        self._decimal_offset: int | None = None

    def parse(self) -> Resolved:
        if len(self._text) > MAX_EXPRESSION_LENGTH:
            raise MemscopeError(Code.INVALID_ADDRESS, f"An address has at most {MAX_EXPRESSION_LENGTH} characters.")
        value = self._sum(depth=0)
        if self._peek():
            raise self._malformed(f"expected +, - or * but found {quoted(self._peek())}")
        if (offset := self._decimal_offset) is None:
            return Resolved(value)
        return Resolved(value, f"{offset} was read as decimal ({hex_address(offset)}); write 0x{offset} for hex.")

    def _sum(self, depth: int) -> int:
        value = self._product(depth)
        while (operator := self._peek()) in ("+", "-"):
            self._position += 1
            operand = self._product(depth)
            value += operand if operator == "+" else -operand
        return value

    def _product(self, depth: int) -> int:
        value = self._operand(depth)
        while self._peek() == "*":
            self._position += 1
            value *= self._operand(depth)
        return value

    def _operand(self, depth: int) -> int:
        if depth > _MAX_DEPTH:
            raise self._malformed(f"it nests more than {_MAX_DEPTH} deep")
        opening = self._peek()
        if opening == '"':
            return self._quoted_module()
        if opening not in ("-", "(", "["):
            return self._module_or_number()
        self._position += 1
        if opening == "-":
            return -self._operand(depth + 1)
        value = self._sum(depth + 1)
        closing = ")" if opening == "(" else "]"
        if self._peek() != closing:
            raise self._malformed(f"expected '{closing}'")
        self._position += 1
        if opening == "(":
            return value
        _check_range(value)
        return self._names.read_pointer(value)

    def _quoted_module(self) -> int:
        end = self._text.find('"', self._position + 1)
        if end < 0:
            raise self._malformed("the quotation mark is never closed")
        name = self._text[self._position + 1 : end]
        base = self._names.module_base(name)
        if base is None:
            raise self._unknown_module(name)
        self._position = end + 1
        return self._module_or_symbol(name, base)

    def _module_or_number(self) -> int:
        match = _WORD.match(self._text, self._position)
        if not match:
            raise self._malformed("expected a number or a module")
        word = match[0]
        number = _number(word, hex_by_default=self._hex_by_default)
        # `d3d11` is hex as well as a module: it is the module, unless it is an offset from another.
        only_a_number = number is not None and (word[0].isdigit() or self._saw_module)
        if found := self._longest_module(longer_than=len(word) if only_a_number else 0):
            self._position += len(found[0])
            return self._module_or_symbol(*found)
        if number is None:
            if word[0].isdigit() and not re.search(r"\.[a-zA-Z]", word):
                raise self._malformed(f"{quoted(word)} is not a number")
            raise self._unknown_module(re.split(r"[+*!\])]", self._text[self._position :])[0].strip())
        value, decimal = number
        _check_range(value)
        if decimal and value >= 10 and self._position > 0 and self._decimal_offset is None:
            self._decimal_offset = value
        self._position = match.end()
        return value

    def _longest_module(self, longer_than: int) -> tuple[str, int] | None:
        rest = self._text[self._position : self._position + _MAX_NAME_LENGTH]
        for end in reversed([match.start() for match in _NAME_END.finditer(rest) if match.start() > longer_than]):
            name = rest[:end]
            # A path counts by its last part, which must not swallow the `0x10+` of `0x10+C:\game.exe`.
            if _OPERATOR_BEFORE_PATH.search(name):
                continue
            if (base := self._names.module_base(name)) is not None:
                return name, base
        return None

    def _module_or_symbol(self, module: str, base: int) -> int:
        self._saw_module = True
        if self._peek() != "!":
            return base
        self._position += 1
        self._peek()
        if self._peek() == "{" and (end := _closing_brace(self._text, self._position)):
            name, self._position = self._text[self._position + 1 : end], end + 1
            return self._names.symbol_address(module, name)
        match = _SYMBOL.match(self._text, self._position)
        if not match or self._text.startswith(("<", "("), match.end()):
            raise self._malformed("expected a symbol's name after '!'; one with < >, ( ) or spaces goes in {braces}")
        self._position = match.end()
        return self._names.symbol_address(module, match[0])

    def _peek(self) -> str:
        """Step over blanks and return the next character, or "" at the end."""
        if blanks := _BLANKS.match(self._text, self._position):
            self._position = blanks.end()
        return self._text[self._position : self._position + 1]

    def _malformed(self, cause: str) -> MemscopeError:
        return MemscopeError(
            Code.INVALID_ADDRESS,
            f"Cannot read the address {quoted(self._text)} at character {self._position + 1}: {cause}. "
            "Valid forms: 0x7FF6A0001000, game.exe+0x10, module!export, [game.exe+0x10]+8.",
        )

    def _unknown_module(self, name: str) -> MemscopeError:
        advice = "A function is written module!name, and findSymbols searches." if name.isidentifier() else ""
        return unknown_module(name, self._names.module_names(), advice)


def unknown_module(name: str, known: list[str], advice: str = "") -> MemscopeError:
    return MemscopeError(
        Code.MODULE_NOT_FOUND,
        f"No module is named {quoted(name)}.{suggestion(name, known)} "
        f"A module loaded since attach appears after modules(refresh=true). {advice}".rstrip(),
    )
