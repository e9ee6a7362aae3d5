"""The one parser of address expressions, and the way addresses are printed."""

import operator
import re
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Literal, NamedTuple, Protocol, TypeAlias

from memscope_mcp.errors import Code, MemscopeError, quoted, suggestion

ADDRESS_LIMIT = 1 << 64
MAX_EXPRESSION_LENGTH = 4096
_MAX_DEPTH = 64
_MAX_NAME_LENGTH = 520

_PASTED_CHARACTERS = str.maketrans(
    {"\u201c": '"', "\u201d": '"', "\u2212": "-", "\u2013": "-", "\u200b": " ", "\ufeff": " "}
)
_WORD = re.compile(r"[^\s+\-*()\[\]!\"]+")
_NAME_END = re.compile(r"(?<=\S)(?=\s*(?:[+\-*)\]!]|\Z))")
_OPERATOR_BEFORE_PATH = re.compile(r"\A[^/\\]*[+*][^/\\]*[/\\]|(?<!\+)[-+*]\s*(?:/|\w:[/\\])")
_SYMBOL = re.compile(r"[\w?@$.:~]+")
_REFERENCE = re.compile(r"\$([^\s+\-*()\[\].!\"]+)")
# A name with any fields after it, and not that of a module's file
_BARE_SYMBOL = re.compile(r"[A-Za-z_][\w:]*+(?=$|->|\[|\.(?!(?:exe|dll|so|pyd|sys|drv|x86|x86_64)\b))", re.IGNORECASE)
_BRACE = re.compile(r"[{}]")
_PREFIXED_HEX = re.compile(r"0[xX]([0-9a-fA-F]+(?:`[0-9a-fA-F]{8})?)")
_PREFIXED_DECIMAL = re.compile(r"0[nN]([0-9]+)")
_BARE_NUMBER = re.compile(r"([0-9a-fA-F]+(?:`[0-9a-fA-F]{8})?)([hH]?)")
_FIELD = re.compile(r"[\w$]+(?:(?:::|@)[\w$]+)*")
_INDEX = re.compile(r"\[\s*(-?)\s*(?:0[xX]([0-9a-fA-F]{1,16})|(?:0[nN])?([0-9]{1,19}))\s*\]")
# A type that ends in a star, or is a pointer to an array. No sum can end so, though a name in braces or quotes may.
_CAST = re.compile(r'\(((?:[^(){"]|\([^()]*\))*?(?:\*|\(\s*\*\s*\)(?:\s*\[\w*\])+))\s*\)')
# A pointer's typedef, as in `(PPLAYER)0x10`, is told from a module in parentheses by the operand after it.
_NAMED_CAST = re.compile(r"\(\s*([A-Za-z_][\w:.!]*)\s*\)(?=\s*(?:[\w$]|\[(?!\s*-?\w+\s*\])))")
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_TypedKind: TypeAlias = Literal[".", "->", "index", "cast", "*", "&"]


def rounded_up(number: int, multiple: int) -> int:
    return number + -number % multiple


def hex_address(value: int) -> str:
    return f"-0x{-value:X}" if value < 0 else f"0x{value:X}"


def in_pointer_range(value: int) -> bool:
    return 0x10000 <= value <= 0x7FFF_FFFF_FFFF


def spell_symbol(name: str) -> str | None:
    """Return a symbol's name as it must be written after `module!`, or None if no spelling would do."""
    if _SYMBOL.fullmatch(name):
        return name
    braced = f"{{{name}}}"
    is_whole = _closing_brace(braced, 0) == len(braced) - 1
    return braced if is_whole and name == name.translate(_PASTED_CHARACTERS) else None


def spell_module(name: str) -> str:
    """Return a module's name as it can stand in any expression."""
    return f'"{name}"' if re.search(r"[()\[\]!]", name) or _number(name) else name


def _closing_brace(text: str, opening: int) -> int | None:
    depth = 0
    for match in _BRACE.finditer(text, opening):
        if not (depth := depth + (1 if match[0] == "{" else -1)):
            return match.start()
    return None


class Symbol(NamedTuple):
    """A step that stands for `module!name`."""

    module: str
    name: str
    address: int | None  # None if no symbol has this name, which may then be a variable's, with fields after dots


class ModuleBase(int):
    """A step that stands for a module's base, where no symbol follows."""

    name: str  # as it was written

    def __new__(cls, base: int, name: str) -> "ModuleBase":
        step = super().__new__(cls, base)
        step.name = name
        return step


class Reference(NamedTuple):
    """A step that stands for `$name`."""

    name: str


class TypedStep(NamedTuple):
    """A step that needs its operand's type, or gives it one."""

    kind: _TypedKind
    operand: str  # as it was written, for messages
    name: str = ""  # of a field or a type
    number: int = 0  # of an element


# In postfix order. A number stands for itself, and a text is one of `OPERATORS`, "negate" or "read".
Step: TypeAlias = int | str | Symbol | Reference | TypedStep
ReadPointer: TypeAlias = Callable[[int], int]


class KnownNames(Protocol):
    """What an expression can refer to."""

    def module_base(self, name: str) -> int | None: ...
    def module_names(self) -> list[str]: ...
    def find_symbol(self, module: str, symbol: str) -> int | None: ...
    def has_added_source(self, label: str) -> bool: ...


class Names(KnownNames, Protocol):
    """The same, with the means to follow an expression."""

    def typed_address(self, steps: list[Step], read_pointer: ReadPointer) -> int: ...
    def read_pointer(self, address: int) -> int: ...


def resolve(expression: str | int, names: Names) -> int:
    """Return the address that `expression` stands for.

    Raises `INVALID_ADDRESS`, `MODULE_NOT_FOUND` or `AMBIGUOUS_MODULE`, and for a cast what naming a type raises.
    """
    if isinstance(expression, int):
        return checked(expression)
    parser = _Parser(expression, names)
    steps = parser.parse()
    return checked(names.typed_address(steps, names.read_pointer) if parser.needs_types else _evaluate(steps, names))


def parse(expression: str, names: KnownNames) -> list[Step]:
    """Return the steps of an expression, of which none has been taken."""
    return _Parser(expression, names).parse()


def with_numbers(expression: str, names: Names, sums: Mapping[int, str]) -> str:
    """Return the expression with each of these numbers replaced by a sum, and the others in hex with 0x."""
    return _Parser(expression, names).with_numbers(sums)


def _evaluate(steps: list[Step], names: Names) -> int:
    """Take steps that need no types."""
    stack: list[int] = []
    for step in steps:
        if isinstance(step, int):
            stack.append(step)
        elif isinstance(step, Symbol):
            stack.append(step.address or 0)
        elif step == "negate":
            stack.append(-stack.pop())
        elif step == "read":
            stack.append(names.read_pointer(checked(stack.pop())))
        elif isinstance(step, str):
            right, left = stack.pop(), stack.pop()
            stack.append(OPERATORS[step](left, right))
    return stack.pop()


def parse_offset(text: str, *, plain: bool = False) -> int | None:
    """Return the signed number that `text` spells as in an expression, or None.

    With `plain`, it is decimal unless it has 0x.
    """
    text = text.translate(_PASTED_CHARACTERS).strip()
    word = text[1:].lstrip() if text.startswith(("+", "-")) else text
    if plain and not _PREFIXED_HEX.fullmatch(word):
        return int(text) if re.fullmatch(r"[+-]?[0-9]{1,100}", text) else None
    if not (number := _number(word)):
        return None
    value = number.value(bare_base=10)
    return -value if text.startswith("-") else value


def checked(value: int) -> int:
    """Return an address, or raise `INVALID_ADDRESS` if no program could have it."""
    if not 0 <= value < ADDRESS_LIMIT:
        side = "negative" if value < 0 else "wider than 64 bits"
        raise MemscopeError(Code.INVALID_ADDRESS, f"The address {quoted(hex_address(value))} is {side}.")
    return value


class _Spelling(Enum):
    PREFIXED_HEX = auto()  # 0x1F00
    MARKED_HEX = auto()  # 1F00h
    MARKED_DECIMAL = auto()  # 0n7936
    LETTERS = auto()  # 1F00
    PADDED = auto()  # 00401000, or with a backtick
    BARE = auto()  # 7936, whose base depends on the rest of the expression


class _Number(NamedTuple):
    digits: str
    spelling: _Spelling
    position: int = 0  # in the expression

    def value(self, bare_base: int) -> int:
        bases = {_Spelling.BARE: bare_base, _Spelling.MARKED_DECIMAL: 10}
        return int(self.digits.replace("`", ""), bases.get(self.spelling, 16))


def _number(word: str) -> _Number | None:
    if len(word) > 100:
        return None
    if match := _PREFIXED_HEX.fullmatch(word):
        return _Number(match[1], _Spelling.PREFIXED_HEX)
    if match := _PREFIXED_DECIMAL.fullmatch(word):
        return _Number(match[1], _Spelling.MARKED_DECIMAL)
    if not (match := _BARE_NUMBER.fullmatch(word)):
        return None
    digits, suffix = match.groups()
    if suffix:
        return _Number(digits, _Spelling.MARKED_HEX)
    if not digits.replace("`", "").isdigit():
        return _Number(digits, _Spelling.LETTERS)
    is_padded = "`" in digits or (digits.startswith("0") and len(digits) in (8, 16))
    return _Number(digits, _Spelling.PADDED if is_padded else _Spelling.BARE)


class _Parser:
    """Recursive descent into steps in postfix order. Which text is a module's name depends on the target.

    Nothing is computed until the end, since a later number can decide the base of an earlier one.
    """

    def __init__(self, text: str, names: KnownNames) -> None:
        self._text = text.translate(_PASTED_CHARACTERS).strip()
        self._names = names
        self._position = 0
        self._saw_module = False
        self._steps: list[Step | _Number] = []
        self.needs_types = False

    def parse(self) -> list[Step]:
        if len(self._text) > MAX_EXPRESSION_LENGTH:
            raise MemscopeError(Code.INVALID_ADDRESS, f"An address has at most {MAX_EXPRESSION_LENGTH} characters.")
        self._sum(depth=0)
        if self._peek():
            raise self._malformed(f"expected +, - or * but found {quoted(self._peek())}")
        base = self._bare_base()
        return [checked(step.value(base)) if isinstance(step, _Number) else step for step in self._steps]

    def with_numbers(self, sums: Mapping[int, str]) -> str:
        self.parse()
        text, base = self._text, self._bare_base()
        for number in reversed([step for step in self._steps if isinstance(step, _Number)]):
            value = number.value(base)
            before, after = text[: number.position], _WORD.sub("", text[number.position :], count=1)
            spelled = sums.get(value, hex_address(value))
            is_a_term = before.rstrip()[-1:] in ("", "[", "(", "+") and not after.lstrip().startswith(("*", "->", "["))
            text = before + (spelled if is_a_term or value not in sums else f"({spelled})") + after
        return text

    def _bare_base(self) -> int:
        """Return the base of the numbers that are digits alone, or raise if it could be either."""
        numbers = [step for step in self._steps if isinstance(step, _Number)]
        open_ones = [number for number in numbers if number.value(10) != number.value(16)]
        spellings = {number.spelling for number in numbers}
        suggests_decimal, suggests_hex = _Spelling.PREFIXED_HEX in spellings, _Spelling.LETTERS in spellings
        if '"' in self._text or (suggests_hex and not suggests_decimal):
            return 16
        if not open_ones or (suggests_decimal and not suggests_hex):
            return 10
        if not self._saw_module and not suggests_hex and _Spelling.PADDED not in spellings:
            return 10
        as_hex, as_decimal = (quoted(self._with_prefix(prefix, open_ones), 200) for prefix in ("0x", "0n"))
        raise MemscopeError(
            Code.INVALID_ADDRESS,
            f"The number {open_ones[0].digits} is ambiguous. Write {as_hex} if it is hex, as it is in Cheat Engine "
            f"and x64dbg, or {as_decimal} if it is decimal.",
        )

    def _with_prefix(self, prefix: str, numbers: list[_Number]) -> str:
        text = self._text
        for number in reversed(numbers):
            text = text[: number.position] + prefix + text[number.position :]
        return text

    def _sum(self, depth: int) -> None:
        self._product(depth)
        while (sign := self._peek()) in ("+", "-"):
            self._position += 1
            self._product(depth)
            self._steps.append(sign)

    def _product(self, depth: int) -> None:
        self._operand(depth)
        while self._peek() == "*":
            self._position += 1
            self._operand(depth)
            self._steps.append("*")

    def _operand(self, depth: int) -> None:
        if depth > _MAX_DEPTH:
            raise self._malformed(f"it nests more than {_MAX_DEPTH} deep")
        opening = self._peek()
        start = self._position
        if opening == "-":
            self._position += 1
            self._operand(depth + 1)
            self._steps.append("negate")
        elif opening == "*" or (opening == "&" and not self._longest_module(longer_than=0)):
            self._position += 1
            self._operand(depth + 1)
            self._add_typed("*" if opening == "*" else "&", start + 1, self._position)
        elif opening == "(" and (cast := self._cast_at(start)):
            self._cast(cast, depth)
        else:
            self._primary(depth)
            self._fields_and_indices(start)

    def _cast_at(self, start: int) -> re.Match[str] | None:
        starred = _CAST.match(self._text, start) if "*" in self._text else None
        return starred or _NAMED_CAST.match(self._text, start)

    def _cast(self, match: re.Match[str], depth: int) -> None:
        """Read a cast, which binds as in C, except that it comes before any fields of a number or a `[...]`."""
        self._position = match.end()
        first = self._peek()
        start = self._position
        word = _WORD.match(self._text, start)
        if first == "[" or (word and _number(word[0]) and not self._text.startswith("!", word.end())):
            self._primary(depth + 1)
        else:
            self._operand(depth + 1)
        self._add_typed("cast", start, self._position, match[1].strip())
        self._fields_and_indices(match.start())

    def _primary(self, depth: int) -> None:
        opening = self._peek()
        if opening not in ("(", "["):
            self._steps.append(self._quoted_module() if opening == '"' else self._module_or_number())
            return
        self._position += 1
        self._sum(depth + 1)
        closing = ")" if opening == "(" else "]"
        if self._peek() != closing:
            raise self._malformed(f"expected '{closing}'")
        self._position += 1
        if opening == "[":
            self._steps.append("read")

    def _fields_and_indices(self, start: int) -> None:
        """Read what follows the operand that began at `start`."""
        while (mark := self._peek()) in (".", "[") or (mark == "-" and self._text.startswith("->", self._position)):
            end = self._position
            if mark == "[":
                self._add_typed("index", start, end, number=self._index())
            else:
                self._position += 1 if mark == "." else 2
                self._add_typed("." if mark == "." else "->", start, end, self._field_name())

    def _index(self) -> int:
        if not (match := _INDEX.match(self._text, self._position)):
            raise self._malformed("expected an index, which is one number, such as [12] or [0xC]")
        self._position = match.end()
        sign, hex_digits, digits = match.groups()
        return int(sign + hex_digits, 16) if hex_digits else int(sign + digits)

    def _field_name(self) -> str:
        if (name := self._in_braces()) is not None:
            return name
        if not (match := _FIELD.match(self._text, self._position)):
            raise self._malformed("expected a field's name; one with < > or spaces goes in {braces}")
        self._position = match.end()
        return match[0]

    def _add_typed(self, kind: _TypedKind, start: int, end: int, name: str = "", number: int = 0) -> None:
        self._steps.append(TypedStep(kind, self._text[start:end].strip(), name, number))
        self.needs_types = True

    def _quoted_module(self) -> int | Symbol:
        end = self._text.find('"', self._position + 1)
        if end < 0:
            raise self._malformed("the quotation mark is never closed")
        name = self._text[self._position + 1 : end]
        base = self._names.module_base(name)
        if base is None:
            raise self._unknown_module(name)
        self._position = end + 1
        return self._module_or_symbol(name, base)

    def _module_or_number(self) -> int | Symbol | Reference | _Number:
        match = _WORD.match(self._text, self._position)
        if not match:
            raise self._malformed("expected a number or a module")
        word = match[0]
        number = _number(word)
        # `d3d11` is hex as well as a module: it is the module, unless it is an offset from another.
        only_a_number = number is not None and (word[0].isdigit() or self._saw_module)
        if found := self._longest_module(longer_than=len(word) if only_a_number else 0):
            self._position += len(found[0])
            return self._module_or_symbol(*found)
        if reference := _REFERENCE.match(self._text, self._position):
            self._position, self._saw_module, self.needs_types = reference.end(), True, True
            return Reference(reference[1])
        if self._text.startswith("!", match.end()) and self._names.has_added_source(word):
            self._position = match.end()
            return self._symbol_of(word)
        if number is None:
            if word[0].isdigit() and not re.search(r"\.[a-zA-Z]", word):
                raise self._malformed(f"{quoted(word)} is not a number")
            raise self._unknown_module(re.split(r"[+*!\])]", self._text[self._position :])[0].strip())
        self._position = match.end()
        return number._replace(position=match.start())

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

    def _module_or_symbol(self, module: str, base: int) -> int | Symbol:
        self._saw_module = True
        return self._symbol_of(module) if self._peek() == "!" else ModuleBase(base, module)

    def _symbol_of(self, module: str) -> Symbol:
        name = self._symbol_name()
        if (address := self._names.find_symbol(module, name)) is None:
            self.needs_types = True
        return Symbol(module, name, address)

    def _symbol_name(self) -> str:
        """Read a `!` and the name after it."""
        self._position += 1
        self._saw_module = True
        if (name := self._in_braces()) is not None:
            return name
        match = _SYMBOL.match(self._text, self._position)
        if not match or self._text.startswith(("<", "("), match.end()):
            raise self._malformed("expected a symbol's name after '!'; one with < >, ( ) or spaces goes in {braces}")
        # The last dot of `config.{Base<int>::size}` is no part of the symbol.
        name = match[0].removesuffix(".") if self._text.startswith("{", match.end()) else match[0]
        self._position += len(name)
        return name

    def _in_braces(self) -> str | None:
        if self._peek() != "{" or not (end := _closing_brace(self._text, self._position)):
            return None
        name, self._position = self._text[self._position + 1 : end], end + 1
        return name

    def _peek(self) -> str:
        """Step over blanks and return the next character, or "" at the end."""
        while (character := self._text[self._position : self._position + 1]).isspace():
            self._position += 1
        return character

    def _malformed(self, cause: str) -> MemscopeError:
        return MemscopeError(
            Code.INVALID_ADDRESS,
            f"Cannot read the address {quoted(self._text)} at character {self._position + 1}: {cause}. "
            "Valid forms: 0x7FF6A0001000, game.exe+0x10, module!export, [game.exe+0x10]+8, $name, "
            "game!world->players[2].health, ((game!Player*)0x1A2B0)->health.",
        )

    def _unknown_module(self, name: str) -> MemscopeError:
        advice = ""
        if (symbol := _BARE_SYMBOL.match(name)) and f"{name}!" not in self._text:
            advice = f'A function or a variable is written module!{symbol[0]}; findSymbols("{symbol[0]}") finds it.'
        return unknown_module(name, self._names.module_names(), advice)


def unknown_module(name: str, known: list[str], advice: str = "") -> MemscopeError:
    detail = f"No module named {quoted(name)} is loaded.{suggestion(name, known)} {advice}"
    return MemscopeError(Code.MODULE_NOT_FOUND, detail.rstrip())
