"""Turns what a trace has recorded or counted into rows."""

from array import array
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from memscope_mcp.address import ADDRESS_LIMIT, hex_address
from memscope_mcp.tracing.arguments import TracedType
from memscope_mcp.tracing.options import TraceOptions
from memscope_mcp.tracing.plan import BROKEN_CHAIN, Plan, String
from memscope_mcp.tracing.records import (
    CALLER_WORD,
    ENTRY,
    FIRST_VALUE_WORD,
    RETURN,
    SANDBOXED,
    THREAD_WORD,
    Recorded,
    copied_columns,
    entry_words,
    is_sandboxed,
    result_words,
    return_values,
)
from memscope_mcp.tracing.tally import Count
from memscope_mcp.values.columns import Column, Columns
from memscope_mcp.values.types import TYPES, UINT64, Scalar, Text, ValueType

if TYPE_CHECKING:
    import numpy as np

_UNREAD = f"text and stack arguments may be missing: {SANDBOXED}"

_Problems = dict[int, list[str]]  # what is wrong with the values of some rows, by their index


def call_rows(calls: list[Recorded], options: TraceOptions, plan: Plan, describe: Callable[[int], str]) -> Columns:
    """Return one row for each call. Values are taken a column at a time, since there may be very many."""
    entries = entry_words([call.entered for call in calls], len(options.arguments))
    callers = _column(entries[:, CALLER_WORD], UINT64)
    places = {caller: describe(caller % ADDRESS_LIMIT) for caller in set(callers)}
    values: dict[str, Column] = {
        "sequence": array("q", [call.sequence for call in calls]),
        "tid": _column(entries[:, THREAD_WORD], TYPES["uint32"]),
        "caller": callers,
        "at": list(map(places.get, callers)),
        "result": _results(calls, options.result),
        "no_result": [call.no_result for call in calls],
        "incomplete": [None] * len(calls),
    }
    arguments: list[Column] = [
        [None] * len(calls) if traced.is_copied else _column(entries[:, FIRST_VALUE_WORD + position], traced.kind)
        for position, traced in enumerate(options.arguments)
    ]
    if plan.reads_memory:
        problems: _Problems = {}
        _add_copied_arguments(arguments, calls, entries, options, plan, problems)
        if options.result and options.result.is_copied:
            values["result"] = _copied_results(calls, options, plan, problems)
        values["incomplete"] = _incomplete(calls, problems)
    arguments = [_named(column, traced) for column, traced in zip(arguments, options.arguments, strict=True)]
    if options.result:
        values["result"] = _named(values["result"], options.result)
    return Columns(len(calls), values, {"args": arguments})


def _named(column: Column, traced: TracedType) -> Column:
    """Put an enum's names in place of their numbers. Of several names for one, the first counts."""
    if not traced.names:
        return column
    # A column has the upper half of uint64 as negative numbers.
    names = {number % ADDRESS_LIMIT: name for name, number in reversed(list(traced.names.items()))}
    return [names.get(value % ADDRESS_LIMIT, value) if type(value) is int else value for value in column]


def _column(words: "np.ndarray", kind: ValueType) -> Column:
    """Return the numbers of this type in the low bits of 64-bit words."""
    assert isinstance(kind, Scalar)
    bits = words.astype(f"u{kind.size}")
    if kind.kind == "bool":
        return list(map(bool, bits.tolist()))
    if kind.kind == "float":
        return list(bits.view(kind.dtype).tolist())
    return array("q", bits.view(kind.dtype).astype("i8").tobytes())


def _results(calls: list[Recorded], result: TracedType | None) -> Column:
    if not result or result.is_copied:
        return [None] * len(calls)
    returns = [call.returned for call in calls if call.returned]
    column = _column(result_words(returns, is_floating=result.is_floating), result.kind)
    if len(returns) == len(calls):
        return column
    remaining = iter(column)
    return [next(remaining) if call.returned else None for call in calls]


def _add_copied_arguments(
    arguments: list[Column],
    calls: list[Recorded],
    entries: "np.ndarray",
    options: TraceOptions,
    plan: Plan,
    problems: _Problems,
) -> None:
    """Fill in the columns of the arguments that were copied."""
    positions = [position for position, traced in enumerate(options.arguments) if traced.is_copied]
    columns = copied_columns([call.entered for call in calls], ENTRY.size + 8 * len(plan.values), plan.before)
    for position, copies in zip(positions, columns, strict=True):
        addresses = entries[:, FIRST_VALUE_WORD + position]
        arguments[position], wrong = _decoded(options.arguments[position], addresses, copies, options.max_text)
        for index, problem in wrong.items():
            problems.setdefault(index, []).append(f"argument {position + 1} {problem}")


def _copied_results(calls: list[Recorded], options: TraceOptions, plan: Plan, problems: _Problems) -> Column:
    assert options.result
    returns = {index: call.returned for index, call in enumerate(calls) if call.returned}
    indices, records = list(returns), list(returns.values())
    (copies,) = copied_columns(records, RETURN.size + 8 * len(plan.values_after), plan.after)
    results, wrong = _decoded(options.result, return_values(records), copies, options.max_text)
    for number, problem in wrong.items():
        problems.setdefault(indices[number], []).append(f"the result {problem}")
    return list(map(dict(zip(indices, results, strict=True)).get, range(len(calls))))


def _incomplete(calls: list[Recorded], problems: _Problems) -> Column:
    return [
        [_UNREAD] if is_sandboxed(call.entered) or is_sandboxed(call.returned) else problems.get(index)
        for index, call in enumerate(calls)
    ]


def _decoded(
    traced: TracedType, addresses: "np.ndarray", copies: list[bytes], max_text: int
) -> tuple[list[Any], dict[int, str]]:
    """Return the values that were copied from these addresses, and what is wrong with some, by their index."""
    values, problems = [], {}
    for index, (address, data) in enumerate(zip(addresses.tolist(), copies, strict=True)):
        value, problem = _value(traced, address, data, max_text)
        values.append(value)
        if problem:
            problems[index] = problem
    return values, problems


def _value(traced: TracedType, address: int, data: bytes, max_text: int) -> tuple[Any, str | None]:
    """Return the value that was copied from an address, and what is wrong with it. A missing number is False."""
    kind = traced.kind
    value: Any = False
    if traced.shown:
        if len(data) == traced.shown.size:
            return traced.shown.decode(data), None
    elif isinstance(kind, Text):
        data = data[: len(data) // kind.unit * kind.unit]
        if (end := kind.find_terminator(data)) >= 0:
            return kind.decode(data[:end]), None
        value = kind.decode(data[: max_text * kind.unit])
        if len(data) // kind.unit > max_text:
            return value, "is longer than max_text"
    elif len(data) == kind.size:
        return kind.unpack(data), None
    if not address:
        return value, "is behind a NULL pointer" if traced.offsets else "is NULL"
    if address == BROKEN_CHAIN and traced.offsets:
        return value, "is behind a pointer that is unreadable"
    return value, f"is unreadable at {hex_address(address + len(data))}"


def count_rows(counts: list[Count], options: TraceOptions, plan: Plan, describe: Callable[[int], str]) -> Columns:
    values: dict[str, Column] = {"count": [count.calls for count in counts]}
    if isinstance(options.count_by, int):
        keys = [_key(options.arguments[options.count_by], count.key, plan) for count in counts]
        values["key"] = _named([key for key, _ in keys], options.arguments[options.count_by])
        values["incomplete"] = [problem and [f"argument {options.count_by + 1} {problem}"] for _, problem in keys]
    else:
        callers = [int.from_bytes(count.key, "little") for count in counts]
        values |= {"caller": callers, "key": list(map(describe, callers))}
    return Columns(len(counts), values)


def _key(traced: TracedType, data: bytes, plan: Plan) -> tuple[Any, str | None]:
    """Return a key, and what is wrong with it."""
    kind = traced.kind
    if not isinstance(kind, Text):
        return (kind.unpack(data), None) if data else (False, "is behind a NULL pointer, or unreadable")
    assert isinstance(plan.count_by, String)
    if (end := kind.find_terminator(data)) >= 0:
        return kind.decode(data[:end]), None
    if len(data) == plan.count_by.limit:
        characters = len(data) // kind.unit - 1
        return kind.decode(data[: -kind.unit]), f"is longer than {characters} characters, and counted by those alone"
    return kind.decode(data), "is unreadable after this part" if data else "is NULL or unreadable"
