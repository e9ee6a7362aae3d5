"""What a value scan looks for: read from a user's words, and made into a test for each type."""

import math
import operator
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from memscope_mcp.errors import Code, MemscopeError, quoted, suggestion
from memscope_mcp.program.types.types import Types
from memscope_mcp.scanning.storage import Array
from memscope_mcp.values.encode import encode_scalar, exact_number
from memscope_mcp.values.options import Fields
from memscope_mcp.values.types import UINT64, Scalar
from memscope_mcp.values.types import scalar as scalar_named

ABSOLUTE = ("eq", "ne", "lt", "le", "gt", "ge", "between")
_STEPS = ("increased_by", "decreased_by")
_WITHOUT_VALUE = ("changed", "unchanged", "increased", "decreased")
ALL_OPS = (*ABSOLUTE, *_WITHOUT_VALUE, *_STEPS)
UNKNOWN = "unknown"
_TOLERANT = ("eq", "ne", *_STEPS)
_SYMBOLS = {"=": "eq", "==": "eq", "~=": "ne", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_BEYOND_INTEGERS = Decimal(1 << 65)
_MOST_EXPONENT = 400


class Test(NamedTuple):
    passes: Callable[[Array, Any], Array]  # given the values now and those before, a new array of booleans
    constant: np.generic | None = None  # the value of all that pass, where there is only one


class Condition(NamedTuple):
    op: str
    value: Decimal = Decimal(0)
    high: Decimal = Decimal(0)
    tolerance: Decimal | None = None

    def __str__(self) -> str:
        if self.op in (UNKNOWN, *_WITHOUT_VALUE):
            return self.op
        return f"{self.op} {self.value}" + (f" and {self.high}" if self.op == "between" else "")

    @property
    def looks_back(self) -> bool:
        return self.op in (*_WITHOUT_VALUE, *_STEPS)

    def test(self, scalar: Scalar) -> Test:
        """Return the test for arrays of this type, which may be big-endian."""
        if self.op == UNKNOWN or self.value.is_nan():
            return Test(lambda new, _: np.full(len(new), self.op in (UNKNOWN, "ne")))
        if self.op in ("changed", "unchanged"):  # by their bits, or a NaN would differ from itself
            compare = operator.ne if self.op == "changed" else operator.eq
            return Test(lambda new, old: compare(_bits(new, scalar), _bits(old, scalar)))
        if self.op in _WITHOUT_VALUE:
            return Test(operator.gt if self.op == "increased" else operator.lt)
        if self.op in _STEPS:
            return self._step_test(scalar)
        if self.op in ("eq", "ne", "between"):
            return self._interval_test(scalar)
        bound = _bound(scalar, self.value, math.ceil if self.op in ("lt", "ge") else math.floor)
        return Test(lambda new, _: getattr(operator, self.op)(new, bound))

    def _interval_test(self, scalar: Scalar) -> Test:
        if self.op == "between":
            low, high = self.value, self.high
        else:
            low, high = self._around(scalar, Decimal("0.5"))
        least, greatest = _bound(scalar, low, math.ceil), _bound(scalar, high, math.floor)
        if least == greatest and scalar.kind != "float" and scalar.bounds[0] <= least <= scalar.bounds[1]:
            wanted = _bits(least, scalar)
            if self.op == "ne":
                return Test(lambda new, _: _bits(new, scalar) != wanted)
            return Test(lambda new, _: _bits(new, scalar) == wanted, dtype_of(scalar).type(least))
        if self.op == "ne":
            return Test(lambda new, _: ~_within(new, least, greatest))
        return Test(lambda new, _: _within(new, least, greatest))

    def _step_test(self, scalar: Scalar) -> Test:
        low, high = self._around(scalar, Decimal(1))  # each of the two displayed values was rounded

        def passes(new: Array, old: Any) -> Array:
            greater, lesser = (new, old) if self.op == "increased_by" else (old, new)
            if scalar.kind == "float":
                is_near = _within(np.subtract(greater, lesser, dtype=np.float64), float(low), float(high))
            else:  # as unsigned, the difference is exact even where it overflows
                step = (greater - lesser).view(f"<u{scalar.size}")
                is_near = _within(step, _bound(scalar, low, math.ceil), _bound(scalar, high, math.floor))
            is_near &= greater > lesser
            return is_near

        return Test(passes)

    def _around(self, scalar: Scalar, last_digits: Decimal) -> tuple[Decimal, Decimal]:
        """Return the ends of what counts as the value: for floats, by default, `last_digits` of its last digit."""
        tolerance = self.tolerance or Decimal(0)
        if self.tolerance is None and scalar.kind == "float" and self.value.is_finite():
            tolerance = last_digits.scaleb(int(self.value.as_tuple().exponent))
        return self.value - tolerance, self.value + tolerance


def dtype_of(scalar: Scalar) -> "np.dtype[Any]":
    return np.dtype(scalar.dtype)


def _bits(values: Any, scalar: Scalar) -> Array:
    """Return values as their bytes lie in memory, so that big-endian ones are compared without being swapped."""
    return np.asarray(values, scalar.dtype).view(f"<u{scalar.size}")


def numeric_types(fields: Fields, known: Types) -> list[Scalar]:
    """Return the types that the option `type` names, which is one name or a list. The default is int32."""
    given = fields.get("type")
    if given is None:
        names = ["int32"]
    elif isinstance(given, str):
        names = [given]
    else:
        names = fields.array("type", 16)
    types = []
    for name in names:
        found = known.find(fields.text("type", name, 64))
        if not isinstance(found, Scalar) or found.kind == "bool":
            raise fields.refusal("type", f"must be a number's, such as int32, uint8, float or ptr, not {found.name}")
        types.append(found)
    return list(dict.fromkeys(types))


def parse_condition(op: Any, value: Any, fields: Fields, types: Sequence[Scalar], ops: Sequence[str]) -> Condition:
    """Read an op and its value, with `high` and `tolerance`. Raises `INVALID_ARGUMENT` or `VALUE_OUT_OF_RANGE`."""
    op = _operation(op, ops)
    if (value is None) != (op in _WITHOUT_VALUE):
        raise MemscopeError(Code.INVALID_ARGUMENT, f"{op} {'needs a' if value is None else 'takes no'} value.")
    if op != "between":
        fields.bar(["high"], "unless the op is between")
    if op not in _TOLERANT:
        fields.bar(["tolerance"], f"unless the op is one of {', '.join(_TOLERANT)}")
    if value is None:
        return Condition(op)
    tolerance = None if fields.get("tolerance") is None else _number(fields.get("tolerance"), types, "tolerance")
    if tolerance is not None and not (tolerance.is_finite() and tolerance >= 0):
        raise fields.refusal("tolerance", f"must be finite and not negative, but it is {tolerance}")
    condition = Condition(op, _fitting(value, types, "value", is_step=op in _STEPS), tolerance=tolerance)
    if op in _STEPS and not (condition.value.is_finite() and condition.value > 0):
        raise MemscopeError(Code.INVALID_ARGUMENT, f"{op} needs an amount above 0, not {condition.value}.")
    if op == "between":
        if fields.get("high") is None:
            raise fields.refusal("high", "is missing: between needs it")
        condition = condition._replace(high=_fitting(fields.get("high"), types, "high"))
        if condition.value.is_nan() or condition.high.is_nan() or condition.high < condition.value:
            raise fields.refusal("high", f"must be at least the value {condition.value}, not {condition.high}")
    return condition


def _operation(op: Any, ops: Sequence[str]) -> str:
    if isinstance(op, str) and (name := _SYMBOLS.get(op.strip(), op.strip().lower())) in ops:
        return name
    cause = " That one compares with an earlier scan: see refineScan." if op in ALL_OPS else suggestion(str(op), ops)
    raise MemscopeError(Code.INVALID_ARGUMENT, f"The op must be one of {', '.join(ops)}, not {quoted(op)}.{cause}")


def _number(value: Any, types: Sequence[Scalar], field: str) -> Decimal:
    if isinstance(value, bool):
        value = str(value).lower()
    elif isinstance(value, float):
        # 12.5 has one decimal, whatever its binary form. In 1e20 all digits count, as in 1000.
        value = int(Decimal(repr(value))) if value.is_integer() else repr(value)
    try:
        number = exact_number(next((scalar for scalar in types if scalar.kind != "float"), types[0]), value)
    except MemscopeError as error:
        raise error.recoded(Code.INVALID_ARGUMENT, field=field) from None
    if number.is_finite() and abs(number.adjusted()) > _MOST_EXPONENT:
        raise MemscopeError(Code.VALUE_OUT_OF_RANGE, f"{quoted(value)} is beyond every type.", field=field)
    return number


def _fitting(value: Any, types: Sequence[Scalar], field: str, *, is_step: bool = False) -> Decimal:
    """Return the value as a number, or raise `VALUE_OUT_OF_RANGE` if none of the types can hold it."""
    is_unsigned_word = all(scalar.bounds == UINT64.bounds for scalar in types)
    if type(value) is int and value < 0 and is_unsigned_word and not is_step:
        value += 1 << 64  # Lua has no other way to say it
    number = _number(value, types, field)
    failures = []
    for scalar in types:
        widened = scalar_named(f"uint{8 * scalar.size}") if is_step and scalar.kind != "float" else scalar
        try:
            encode_scalar(widened, str(number.copy_abs() if is_step else number))
        except MemscopeError as error:
            failures.append(error)
    if len(failures) == len(types):
        detail = " ".join(error.detail for error in failures)
        raise MemscopeError(Code.VALUE_OUT_OF_RANGE, detail, field=field, hint="options.type chooses the type.")
    return number


def _bound(scalar: Scalar, number: Decimal, to_integer: Callable[[Decimal], int]) -> Any:
    """Return a number in the form in which arrays of this type are compared with it."""
    if scalar.kind != "float":
        return to_integer(max(-_BEYOND_INTEGERS, min(number, _BEYOND_INTEGERS)))
    with np.errstate(all="ignore"):
        nearest = dtype_of(scalar).type(float(number))
    return nearest if 0 < abs(nearest) < math.inf else np.float64(number)


def _within(values: Array, least: Any, greatest: Any) -> Array:
    values = values.astype(values.dtype.type, copy=False)  # big-endian ones are swapped once, and not twice
    inside: Array = values >= least
    inside &= values <= greatest
    return inside
