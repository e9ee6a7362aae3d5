"""The options of a hook that writes to the shared ring, and what they make it capture."""

from dataclasses import dataclass
from typing import Any

from memscope_mcp.arch.conventions import Convention
from memscope_mcp.errors import Code, quoted
from memscope_mcp.tracing.plan import Argument, Buffer, Load, Plan, Result, Source
from memscope_mcp.values.options import Fields

KEYS = (
    *("name", "type", "buffer_arg", "length_arg", "max_capture", "stack_args", "deref_args"),
    *("buffer_deref", "length_deref", "intercept_return"),
)
_DEFAULT_CAPTURE = 4096
_MOST_STACK_ARGS, _LAST_ARGUMENT = 7, 2048
_INT32 = (-(1 << 31), (1 << 31) - 1)


@dataclass(frozen=True)
class RingSpec:
    """Its plan has the four arguments and the stack arguments as values, and the buffer as its last copy."""

    name: str
    hook_type: str
    buffer_arg: int
    length_arg: int
    max_capture: int
    stack_args: list[int]
    deref_args: dict[int, int]
    buffer_deref: dict[str, int] | None
    length_deref: dict[str, int] | None
    intercept_return: bool | None
    plan: Plan
    is_own_plan: bool


def parse_spec(options: Any, convention: Convention, max_data_size: int) -> RingSpec:
    fields = Fields({} if options in (None, []) else options, "spec", Code.INVALID_ARGUMENT, KEYS)
    name = fields.text("name", fields.get("name") or "hook", 1024)
    kind = fields.choice("type", ("pre", "post"), "pre")
    buffer_arg, length_arg = fields.integer("buffer_arg", -1, -1, 4), fields.integer("length_arg", -1, -1, 4)
    buffer_deref, length_deref = _indirect(fields, "buffer_deref"), _indirect(fields, "length_deref", "size")
    stack_args, deref_args = _stack_args(fields), _deref_args(fields)
    room = max_data_size - 8 * len(stack_args)
    has_buffer, has_length = buffer_arg > 0 or buffer_deref, length_arg >= 0 or length_deref
    for key, is_wrong, cause in (
        ("buffer_arg", buffer_arg == 0, "must be 1 to 4, or -1 for none"),
        ("buffer_deref", buffer_deref and buffer_arg > 0, "excludes buffer_arg"),
        ("length_deref", length_deref and length_arg >= 0, "excludes length_arg"),
        ("length_arg", length_arg == 0 and kind == "pre", "may be 0, the result, only in a post hook"),
        ("deref_args", deref_args and kind == "pre", "is for post hooks only"),
        ("length_deref" if length_deref else "length_arg", has_length and not has_buffer, "needs a buffer to measure"),
        ("stack_args", stack_args and room <= 0, f"take 8 bytes each, and leave none of the ring's {max_data_size}"),
        ("intercept_return", fields.get("intercept_return") is False and kind == "post", "is needed by a post hook"),
    ):
        if is_wrong:
            raise fields.refusal(key, cause)
    max_capture = fields.integer("max_capture", _DEFAULT_CAPTURE, 0, _INT32[1])
    limit = room if has_length and fields.get("max_capture") is None else min(max_capture, room)

    def source(number: int, indirect: dict[str, int] | None) -> Source:
        if indirect:
            return Load(source(indirect["arg"], None), indirect["offset"], indirect.get("size", 8))
        return Argument(convention.integer_place(number)) if number > 0 else Result() if number == 0 else limit

    copies = [Buffer(source(number, None), size, size) for number, size in deref_args.items()]
    if has_buffer:
        copies.append(Buffer(source(buffer_arg, buffer_deref), source(length_arg, length_deref), limit))
    values = tuple(source(number, None) for number in (1, 2, 3, 4, *stack_args))
    plan = Plan(values, before=tuple(copies)) if kind == "pre" else Plan(values, after=tuple(copies))
    given = (name, kind, buffer_arg, length_arg, min(max_capture, max_data_size), stack_args, deref_args)
    return RingSpec(
        *given, buffer_deref, length_deref, fields.optional_boolean("intercept_return"), plan, is_own_plan=False
    )


def _indirect(fields: Fields, key: str, *more_keys: str) -> dict[str, int] | None:
    if fields.get(key) is None:
        return None
    inner = Fields(fields.get(key), fields.path(key), Code.INVALID_ARGUMENT, ("arg", "offset", *more_keys))
    if inner.get("arg") is None:
        raise inner.refusal("arg", "is missing")
    indirect = {"arg": inner.integer("arg", 0, 1, 4), "offset": inner.integer("offset", 0, *_INT32)}
    if more_keys:
        indirect["size"] = inner.integer("size", 4, 4, 8)
        if indirect["size"] not in (4, 8):
            raise inner.refusal("size", "must be 4 or 8")
    return indirect


def _stack_args(fields: Fields) -> list[int]:
    numbers = fields.array("stack_args", _MOST_STACK_ARGS) if fields.get("stack_args") not in (None, []) else []
    for number in numbers:
        if type(number) is not int or not 5 <= number <= _LAST_ARGUMENT:
            raise fields.refusal(
                "stack_args", f"holds argument numbers from 5 to {_LAST_ARGUMENT}, not {quoted(number)}"
            )
    return numbers


def _deref_args(fields: Fields) -> dict[int, int]:
    given = fields.get("deref_args") or {}
    sizes = dict(enumerate(given, 1)) if isinstance(given, list) else given  # Lua's {[1] = 4} is a sequence
    if not isinstance(sizes, dict) or any(
        str(number) not in ("1", "2", "3", "4") or size not in (4, 8) for number, size in sizes.items()
    ):
        raise fields.refusal("deref_args", f"must map argument numbers 1 to 4 to 4 or 8, not {quoted(given)}")
    return {int(number): int(size) for number, size in sizes.items()}
