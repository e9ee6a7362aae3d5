"""A template's arguments, which a PDB gives only in the name, as in `std::array<game::Item const *,4>`."""

import re
from collections.abc import Callable

from memscope_mcp.formats.pdb.simple_types import simple_type_named
from memscope_mcp.values.model import MAX_NESTING, Opaque, Type, pointer_to

_MARKS = re.compile(r"[<>(),]")
_INTEGER = re.compile(r"(-?\d{1,40})[uUlL]*")
_FLAGS = {"false": 0, "true": 1}
_SUFFIXES = ("*", "&&", "&", " const", "*const", " volatile", " __ptr64")


def template_arguments(name: str, pointer_size: int, named: Callable[[str], Type]) -> list[Type | int]:
    """`named` gives the structure or the enum of a name."""
    arguments: list[Type | int] = []
    for text in _split(name):
        if number := _INTEGER.fullmatch(text):
            arguments.append(int(number[1]))
        else:
            arguments.append(_FLAGS[text] if text in _FLAGS else _type_of(text, pointer_size, named))
    return arguments


def _split(name: str) -> list[str]:
    """Return the arguments with which a name ends. Those of the classes round it are not its own."""
    if not name.endswith(">"):
        return []
    texts, depth, end = [], 0, len(name) - 1
    for mark in reversed(list(_MARKS.finditer(name))):
        if mark[0] in ">)":
            depth += 1
        elif depth == 1:
            texts.append(name[mark.end() : end].strip())
            end = mark.start()
            if mark[0] != ",":
                is_template = end and name[end - 1] != ":"  # unlike `main::<lambda_1>`
                return [text for text in reversed(texts) if text and is_template]
        elif mark[0] != ",":
            depth -= 1
    return []


def _type_of(text: str, pointer_size: int, named: Callable[[str], Type]) -> Type:
    name, marks = text.removeprefix("const ").removeprefix("volatile "), []
    for _ in range(MAX_NESTING):
        if not (suffix := next(filter(name.endswith, _SUFFIXES), None)):
            break
        name = name.removesuffix(suffix).rstrip()
        marks.append(suffix)
    if name.startswith("&") or name.endswith((")", "]", ":")):
        return Opaque(text)  # an address, a function, an array or a pointer to a member
    found = simple_type_named(name) or named(name)
    for mark in reversed(marks):
        if "*" in mark or "&" in mark:
            found = pointer_to(found, pointer_size, is_reference="&" in mark)
    return found
