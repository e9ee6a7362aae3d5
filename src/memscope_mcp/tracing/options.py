"""Reads the options of a trace: what it records, of which calls, and whether it only counts them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from memscope_mcp.errors import Code, MemscopeError, quoted, shortened
from memscope_mcp.tracing.arguments import Describe, TracedType, traced_result, traced_type
from memscope_mcp.tracing.event_stacks.sizes import MOST_CALLERS
from memscope_mcp.values.encode import encode
from memscope_mcp.values.options import Fields
from memscope_mcp.values.types import CSTRING, Scalar, Text, scalar

MAX_ARGUMENTS = 32
MAX_TEXT = 16384
MAX_CONDITIONS = 8
MAX_WANTED_BYTES = 1024

_KEYS = ("args", "ret", "max_text", "intercept_return", "where", "count_by", "stack")
_TESTS = ("equals", "not_equals", "starts_with", "min", "max")
_INT64 = TracedType(scalar("int64"))

_Resolve = Callable[[str], int]
_Names = Mapping[str, int] | None  # of an enum's values


class Wanted(NamedTuple):
    """One test of `where`. A number must lie from `least` to `greatest`, and a text must begin with `least`."""

    position: int  # of the argument, from 0
    type: TracedType
    least: bytes
    greatest: bytes
    is_negated: bool


@dataclass(frozen=True)
class TraceOptions:
    arguments: list[TracedType]
    result: TracedType | None
    max_text: int
    intercept_return: bool | None
    where: list[Wanted]
    count_by: int | Literal["caller"] | None  # an argument's index
    callers: int  # how many each row's stack is to have


def trace_options(options: Any, resolve: _Resolve, describe: Describe) -> TraceOptions:
    """Return what `traceFunction`'s options ask for, or raise with the field that is wrong."""
    fields = Fields(options or {}, "options", Code.INVALID_ARGUMENT, _KEYS)
    conditions = _conditions(fields)
    count_by = _count_by(fields)
    if count_by is not None and fields.get("stack"):
        raise fields.refusal(
            "stack",
            "needs a row for each call, which count_by does not keep. Count first, and then trace with where and stack",
        )
    if fields.get("args") is None:
        arguments = _implied_arguments(conditions, count_by)
    else:
        arguments = [traced_type(name, describe) for name in fields.optional_array("args", MAX_ARGUMENTS, [])]
    if isinstance(count_by, int) and count_by >= len(arguments):
        raise _undeclared(fields, "count_by", arguments)
    if isinstance(count_by, int):
        _check_is_single(fields, "count_by", arguments[count_by])
    return TraceOptions(
        arguments,
        traced_result(fields.get("ret"), describe),
        fields.integer("max_text", 1024, 1, MAX_TEXT),
        fields.optional_boolean("intercept_return"),
        [wanted for condition in conditions for wanted in _tests_of(condition, arguments, resolve, describe)],
        count_by,
        fields.integer("stack", 0, 0, MOST_CALLERS),
    )


def _conditions(fields: Fields) -> list[Fields]:
    keys, where = ("arg", "type", *_TESTS), fields.get("where")
    if isinstance(where, list):
        listed = fields.optional_array("where", MAX_CONDITIONS, [])
        by_path = {f"where[{number}]": condition for number, condition in enumerate(listed, 1)}
    else:
        by_path = {} if where is None else {"where": where}
    conditions = [Fields(given, fields.path(path), Code.INVALID_ARGUMENT, keys) for path, given in by_path.items()]
    for condition in conditions:
        if not condition.integer("arg", 0, 1, MAX_ARGUMENTS):
            raise condition.refusal("arg", 'is missing. A condition looks like {arg = 2, equals = "key"}')
        if not any(test in condition for test in _TESTS):
            raise condition.refusal("arg", f"needs a test beside it: {', '.join(_TESTS)}")
    return conditions


def _count_by(fields: Fields) -> int | Literal["caller"] | None:
    given = fields.get("count_by")
    if given is None:
        return None
    if given == "caller":
        return "caller"
    if type(given) is not int or not 1 <= given <= MAX_ARGUMENTS:
        cause = f'must be "caller" or an argument\'s number from 1 to {MAX_ARGUMENTS}, not {quoted(given)}'
        raise fields.refusal("count_by", cause)
    return given - 1


def _implied_arguments(conditions: list[Fields], count_by: int | str | None) -> list[TracedType]:
    """Return the types without `args`: integers as far as any is named, but text for one that is compared with text."""
    named = [condition.get("arg") for condition in conditions]
    if isinstance(count_by, int):
        named.append(count_by + 1)
    arguments = [_INT64] * max([4, *named])
    for condition in conditions:
        if "type" not in condition and any(isinstance(condition.get(test), str) for test in _TESTS):
            arguments[condition.get("arg") - 1] = TracedType(CSTRING)
    return arguments


def _undeclared(fields: Fields, key: str, arguments: list[TracedType]) -> MemscopeError:
    cause = f"is {fields.get(key)}, but args has {len(arguments)} types. Give the types of all arguments up to that one"
    return fields.refusal(key, cause)


def _check_is_single(fields: Fields, key: str, traced: TracedType) -> None:
    if traced.shown and not traced.shown.has_pointer:
        raise fields.refusal(key, 'names a whole structure. Give the type of one field, as in "int32@0x10"')


def _tests_of(condition: Fields, arguments: list[TracedType], resolve: _Resolve, describe: Describe) -> list[Wanted]:
    index = condition.get("arg") - 1
    if index >= len(arguments):
        raise _undeclared(condition, "arg", arguments)
    traced = traced_type(condition.get("type"), describe) if "type" in condition else arguments[index]
    if traced.is_floating != arguments[index].is_floating:
        raise condition.refusal("type", "and the argument's type in args must both be floats, or neither")
    _check_is_single(condition, "arg", traced)
    kind = traced.kind
    if isinstance(kind, Text):
        condition.bar(("min", "max"), "for text, which has equals, not_equals and starts_with")
        given = [test for test in _TESTS if test in condition]
        return [Wanted(index, traced, _text(condition, test, kind), b"", test == "not_equals") for test in given]
    condition.bar(("starts_with",), f"for {kind.name}. If the argument is text, give it a type such as cstring")
    tests = []
    for test in ("equals", "not_equals"):
        if test in condition:
            number = _number(condition, test, kind, resolve, traced.names)
            is_negated = test == "not_equals"
            if kind.kind == "bool" and any(number):  # true is whatever is not 0
                number, is_negated = bytes(kind.size), not is_negated
            tests.append(Wanted(index, traced, number, number, is_negated))
    if "min" in condition or "max" in condition:
        tests.append(Wanted(index, traced, *_range(condition, kind, resolve, traced.names), is_negated=False))
    return tests


def _text(condition: Fields, test: str, kind: Text) -> bytes:
    """Return the bytes with which the argument must begin. Those of a whole text end with its terminator."""
    value = condition.get(test)
    if not isinstance(value, str):
        cause = f'must be text for a {kind.name}, not {quoted(value)}. To test the pointer itself, add type = "ptr"'
        raise condition.refusal(test, cause)
    if "\0" in value:
        raise condition.refusal(test, "holds a zero, at which the program's text would end")
    try:
        data = value.encode(kind.encoding, "surrogateescape" if kind.unit == 1 else "strict")
    except UnicodeEncodeError:
        raise condition.refusal(test, f"must be valid UTF-8 for a {kind.name}") from None
    if len(data) > MAX_WANTED_BYTES:
        raise condition.refusal(test, f"has {len(data)} bytes, and the most is {MAX_WANTED_BYTES}. Use starts_with")
    if test != "starts_with":
        return data + bytes(kind.unit)
    if not data:
        raise condition.refusal(test, "is empty")
    return data


def _range(condition: Fields, kind: Scalar, resolve: _Resolve, names: _Names) -> tuple[bytes, bytes]:
    if kind.kind == "bool":
        condition.bar(("min", "max"), "for a bool")
    least, greatest = map(kind.layout.pack, (-math.inf, math.inf) if kind.kind == "float" else kind.bounds)
    if "min" in condition:
        least = _number(condition, "min", kind, resolve, names)
    if "max" in condition:
        greatest = _number(condition, "max", kind, resolve, names)
    if kind.unpack(least) > kind.unpack(greatest):
        raise condition.refusal("min", f"is above max for {kind.name}, so no call could match")
    return least, greatest


def _number(condition: Fields, test: str, kind: Scalar, resolve: _Resolve, names: _Names) -> bytes:
    """Return a number's bytes. A pointer may be an address expression, and an enum a name."""
    value = condition.get(test)
    if names and isinstance(value, str) and value.isidentifier():
        if value not in names:
            raise condition.refusal(test, f"is none of the enum's names: {shortened(', '.join(names), 400)}")
        value = names[value]
    if kind.size == 8 and kind.kind != "float" and type(value) is int and -(1 << 63) <= value < 0:
        return value.to_bytes(8, "little", signed=True)  # Lua has the upper half of uint64 as negative numbers
    if kind.kind == "float" and value in (math.inf, -math.inf):
        return kind.layout.pack(value)
    try:
        data = encode(kind, value, resolve)
    except MemscopeError as error:
        advice = ". If the argument is text, give it a type such as cstring" if isinstance(value, str) else ""
        raise condition.refusal(test, f"is no {kind.name}: {error.detail.rstrip('.')}{advice}") from None
    if math.isnan(kind.unpack(data)):
        raise condition.refusal(test, "is NaN, which no number equals or exceeds")
    return data
