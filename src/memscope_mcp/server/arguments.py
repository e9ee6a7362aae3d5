"""One declaration of an argument gives both its schema and its lenient reading."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from memscope_mcp.errors import quoted
from memscope_mcp.values.encode import MAX_EXACT_DOUBLE, from_json_text

REQUIRED: Any = object()
_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}


class BadArgumentsError(Exception):
    """A missing or mistyped argument, which the client gets as plain text with `isError`."""


class Kind(NamedTuple):
    schema_type: str
    wanted: str
    read: Callable[[Any], Any]  # None if the value is not of this kind


def _integer(value: Any) -> int | None:
    if isinstance(value, str):
        if match := re.fullmatch(r"\s*(?:([+-]?[0-9]{1,30})(?:\.0*)?|([+-]?0[xX][0-9a-fA-F]{1,30}))\s*", value):
            return int(match[1]) if match[1] else int(match[2], 16)
        return None
    whole = isinstance(value, float) and value.is_integer() and abs(value) <= MAX_EXACT_DOUBLE
    return int(value) if whole or isinstance(value, int) else None


def _number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _boolean(value: Any) -> bool | None:
    if isinstance(value, str):
        return _BOOLEANS.get(value.strip().lower())
    return bool(value) if value in (0, 1) else None


def _address(value: Any) -> str | int | None:
    return value if isinstance(value, str) else None if isinstance(value, bool) else _integer(value)


def _only(kind: type, value: Any) -> Any:
    return value if isinstance(value, kind) else None


STRING = Kind("string", "a string", lambda value: _only(str, value))
INTEGER = Kind("integer", "an integer", _integer)
NUMBER = Kind("number", "a number", _number)
BOOLEAN = Kind("boolean", "true or false", _boolean)
ADDRESS = Kind("string", "an address expression or an integer", _address)
ARRAY = Kind("array", "an array", lambda value: _only(list, from_json_text(value)))
OBJECT = Kind("object", "an object", lambda value: _only(dict, from_json_text(value)))
ANY_VALUE = Kind("string", "a value", lambda value: value)


@dataclass(frozen=True)
class Argument:
    name: str
    kind: Kind
    description: str
    default: Any = None
    constraints: dict[str, Any] = field(default_factory=dict)  # more of its schema


def input_schema(arguments: Sequence[Argument]) -> dict[str, Any]:
    properties = {}
    for argument in arguments:
        schema = {"type": argument.kind.schema_type, "description": argument.description, **argument.constraints}
        if argument.default is not None and argument.default is not REQUIRED:
            schema["default"] = argument.default
        properties[argument.name] = schema
    required = [argument.name for argument in arguments if argument.default is REQUIRED]
    return {"type": "object", "properties": properties, **({"required": required} if required else {})}


def read_arguments(arguments: Sequence[Argument], given: dict[str, Any]) -> dict[str, Any]:
    """Every declared argument with its value or default. Unknown ones are ignored, and null counts as absent."""
    values = {}
    for argument in arguments:
        value = given.get(argument.name)
        if value is None or (value == "null" and argument.default is None and argument.kind is not STRING):
            if argument.default is REQUIRED:
                names = ", ".join(declared.name for declared in arguments)
                raise BadArgumentsError(f"The argument {argument.name} is missing. The arguments are {names}.")
            values[argument.name] = argument.default
        elif (read := argument.kind.read(value)) is not None:
            values[argument.name] = read
        else:
            raise BadArgumentsError(
                f"The argument {argument.name} must be {argument.kind.wanted}, not {quoted(value)}."
            )
    return values
