"""Reads Intel syntax into statements. What is wrong with a text raises `ValueError`, in words for its author."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from memscope_mcp.arch import iced
from memscope_mcp.errors import quoted

SIZES = {"byte": 1, "word": 2, "dword": 4, "fword": 6, "qword": 8, "mmword": 8, "tbyte": 10, "tword": 10}
SIZES |= {"oword": 16, "xmmword": 16, "ymmword": 32, "zmmword": 64}
_PREFIXES = {"lock", "rep", "repe", "repz", "repne", "repnz", "bnd", "notrack", "xacquire", "xrelease", "data16"}
_PREFIXES |= {"hint-taken", "hint-not-taken"}

_COMMENT = re.compile(r"//|^\s*#|#(?!\S)")  # Cheat Engine's `#100` is a number, and must not vanish
LABEL = re.compile(r"\s*([A-Za-z_.@][\w.@]*):(?!:)")
_DISTANCE = re.compile(r"(short|near|long|far)(?:\s+|$)", re.I)
_DECORATOR = re.compile(r"\{([\w-]+)\}")
_SIZE = re.compile(rf"({'|'.join(SIZES)})(?:\s+ptr)?(?:\s+|(?=\[))", re.I)
_SEGMENT = re.compile(r"([c-gs]s)\s*:(?!:)\s*", re.I)
_REGISTER_TERM = re.compile(r"(?:^|\+)\s*(?:(\d)\s*\*\s*)?([a-zA-Z]\w*)\s*(?:\*\s*(\d)\s*)?(?=[+-]|$)")
_POINTER = re.compile(r"(?<![\w\]])\[")  # as opposed to an array's index


class Register(NamedTuple):
    number: int


class Immediate(NamedTuple):
    expression: str


class Memory(NamedTuple):
    size: int  # 0 if the text does not say
    segment: int
    base: int
    indexed_by: int
    scale: int
    expression: str


Operand = Register | Immediate | Memory


class Statement(NamedTuple):
    mnemonic: str
    operands: tuple[Operand, ...]
    prefixes: frozenset[str]
    distance: str  # "short", "near", "far" or ""
    decorators: frozenset[str]  # of AVX-512, such as "k1", "z" and "1to8"


def pieces(line: str) -> Iterator[str]:
    """Yield a line's labels, each with its colon, and the texts of its statements."""
    if comment := _COMMENT.search(masked(line)):
        line = line[: comment.start()]
    for text in _split(line, ";"):
        while label := LABEL.match(text):
            if register_named(label[1]):
                raise ValueError(f"{label[1]} is a register, and cannot be a label")
            yield f"{label[1]}:"
            text = text[label.end() :]
        if text.strip():
            yield text.strip()


def statement(text: str) -> Statement:
    """Read one instruction, or one row of data."""
    prefixes = set()
    mnemonic, text = _first_word(text)
    while mnemonic in _PREFIXES:
        prefixes.add(mnemonic)
        mnemonic, text = _first_word(text)
    if not mnemonic:
        raise ValueError("a prefix needs an instruction after it, with no `;` between them")
    distance = ""
    if match := _DISTANCE.match(text):
        distance, text = match[1].lower().replace("long", "near"), text[match.end() :]
    decorators = set()
    for match in reversed(list(_DECORATOR.finditer(masked(text)))):
        decorators.add(match[1].lower())
        text = text[: match.start()] + text[match.end() :]
    texts = [part.strip() for part in _split(text, ",")] if text else []
    if any(decorator.endswith("sae") for decorator in decorators):  # GNU as makes an operand of it
        texts = [part for part in texts if part]
    return Statement(mnemonic, tuple(map(_operand, texts)), frozenset(prefixes), distance, frozenset(decorators))


def masked(text: str) -> str:
    """Return the text with `_` for each character in quotation marks or in a name's braces, which mean nothing here."""
    characters, depth, quote = list(text), 0, ""
    for index, character in enumerate(text):
        if quote:
            quote = "" if character == quote else quote
        elif depth or (character == "{" and text[index - 1 : index] in ("!", ".", ">")):
            depth += {"{": 1, "}": -1}.get(character, 0)
        elif character in "\"'":
            quote = character
        else:
            continue
        characters[index] = "_"
    return "".join(characters)


def register_named(name: str) -> Any:
    """Return iced's number for a register, or 0 for any other text."""
    return _registers().get(name.lower(), 0)


@cache
def _registers() -> dict[str, int]:
    numbers = {name.lower(): number for name, number in vars(iced.Register).items() if name.isupper()}
    numbers |= {f"r{n}b": numbers[f"r{n}l"] for n in range(8, 16)}
    numbers |= {f"st({n})": numbers[f"st{n}"] for n in range(8)}
    return {name: number for name, number in numbers.items() if "dontuse" not in name} | {"st": numbers["st0"]}


def _first_word(text: str) -> tuple[str, str]:
    word, rest, *_ = *text.split(None, 1), "", ""
    return word.lower(), rest


def _split(text: str, separator: str) -> Iterator[str]:
    start = 0
    for part in masked(text).split(separator):
        yield text[start : start + len(part)]
        start += len(part) + 1


def _operand(text: str) -> Operand:
    if not text:
        raise ValueError("an operand is missing")
    if number := register_named(text):
        return Register(number)
    size = segment = 0
    if match := _SIZE.match(text):
        size, text = SIZES[match[1].lower()], text[match.end() :]
    if match := _SEGMENT.match(text):
        segment, text = register_named(match[1]), text[match.end() :]
    is_bracketed = text.startswith("[") and text.endswith("]")
    text = text[1:-1].strip() if is_bracketed else text
    if _POINTER.search(masked(text)):
        raise ValueError("an operand has one pair of brackets, around all of it. Load a pointer into a register first")
    if not text:
        raise ValueError("an operand is empty")
    if is_bracketed or segment:
        return _memory(text, size, segment)
    if size:
        raise ValueError(f"a size belongs before a memory operand, which has brackets: [{text}]")
    return Immediate(re.sub(r"(?i)^offset\s+", "", text))


def _memory(text: str, size: int, segment: int) -> Memory:
    """Take the registers out of a sum. What is left is the displacement."""
    plain: list[int] = []
    scaled: list[tuple[int, int]] = []
    rest, outline = text, masked(text)
    for term in reversed(list(_REGISTER_TERM.finditer(outline))):
        is_in_parentheses = outline.count("(", 0, term.start()) > outline.count(")", 0, term.start())
        if is_in_parentheses or (term[1] and term[3]) or not (number := register_named(term[2])):
            continue
        rest = rest[: term.start()] + rest[term.end() :]
        if term[1] or term[3] or iced.RegisterExt.is_vector_register(number):
            scaled.append((number, int(term[1] or term[3] or 1)))
        else:
            plain.insert(0, number)
    if len(plain) == 2:
        is_stack_pointer = plain[1] in (iced.Register.RSP, iced.Register.ESP)  # which cannot be an index
        scaled.append((plain.pop(0 if is_stack_pointer else 1), 1))
    index, scale = scaled[0] if scaled else (0, 1)
    if len(plain) > 1 or len(scaled) > 1 or scale not in (1, 2, 4, 8):
        raise ValueError(f"{quoted(text)} is not of the form base + index*scale + number, with a scale of 1, 2, 4 or 8")
    return Memory(size, segment, plain[0] if plain else 0, index, scale, rest.strip().removeprefix("+").strip())
