"""The kinds of parameter that a declared function can have, and how each is read from a Lua value."""

import inspect
import math
from collections.abc import Callable
from itertools import chain, count, takewhile
from typing import Annotated, Any, NamedTuple, Protocol, TypeAlias, Union, get_args, get_origin

from memscope_mcp.address import parse_offset
from memscope_mcp.errors import Code, MemscopeError, quoted
from memscope_mcp.lua.plain import Flattener
from memscope_mcp.lua.plugin_values import without_proxy
from memscope_mcp.lua.state import State, type_name, weight
from memscope_mcp.values.encode import encode, integer_bytes
from memscope_mcp.values.types import BYTES, UINT64, Scalar, ValueType

WORD = (1 << 64) - 1
NOT_NIL = "not nil"  # as in `Annotated[Value, NOT_NIL]`, for a parameter whose absence means "all"
_RAW_ENTRIES, _RAW_DEPTH = 1 << 20, 4


class Scene(Protocol):
    """What reading an argument may need."""

    @property
    def state(self) -> State: ...

    def resolve(self, expression: str | int) -> int: ...


def wrong_type(wanted: str, value: Any) -> MemscopeError:
    given = quoted(value.decode(errors="replace")) if isinstance(value, bytes) else type_name(value)
    given = "table" if isinstance(value, dict) else given
    return MemscopeError(
        Code.INVALID_ARGUMENT, f"expected {wanted}, got {value if isinstance(value, float) else given}"
    )


def to_integer(value: Any, _scene: object = None) -> int:
    if isinstance(value, int) or (isinstance(value, float) and -(1 << 63) <= value <= WORD):
        return int(value)
    if isinstance(value, bytes) and (number := parse_offset(value.decode(errors="replace"), plain=True)) is not None:
        return number
    raise wrong_type("an integer", value)


def _whole(value: Any, _scene: object = None) -> int:
    number = to_integer(value)
    if isinstance(value, float) and number != value:
        raise MemscopeError(Code.VALUE_OUT_OF_RANGE, f"{value} has a fraction; math.floor or // drops it")
    return number


def _length(value: Any, _scene: Scene) -> int:
    if isinstance(value, bool):  # Cheat Engine has a flag for wide text in such places
        raise wrong_type("a length", value)
    return to_integer(value)


def _byte(value: Any) -> int:
    return value if type(value) is int and 0 <= value <= 0xFF else integer_bytes(_whole(value), 1)[0]


def to_address(value: Any, scene: Scene) -> int:
    """Return the address that a number or an expression stands for. Raises if it is too wide for the target."""
    if isinstance(value, bytes):
        return scene.resolve(value.decode(errors="replace"))
    if type(value) is int or (isinstance(value, float) and -(1 << 63) <= value <= WORD):
        return scene.resolve(int(value) & WORD)
    raise wrong_type("an address", value)


def to_place(value: Any, scene: Scene) -> int | str:
    """Return an address, or an expression that is still to be resolved, since it may also have a type."""
    return value.decode(errors="replace") if isinstance(value, bytes) else to_address(value, scene)


def located(name: str, place: int | str, scene: Scene) -> int:
    """Return the address of a `Place`, or fail as a parameter that is an `Address` does."""
    address: int = place if isinstance(place, int) else argument(name, Address, place.encode(), scene)
    return address


def argument(name: str, kind: Any, value: Any, scene: Scene) -> Any:
    """Read a `Value` as a parameter of another kind, for a function in which the kind depends on other arguments."""
    try:
        return kind.__metadata__[0](value, scene)
    except MemscopeError as error:
        raise MemscopeError(error.error, f"{name}: {error}", field=name) from None


def to_object_value(value: Any, scene: Scene) -> Any:
    """Return a Lua value as a client of the `write` tool would send it for an object."""
    if value is None:
        raise wrong_type("a value", value)
    try:
        return _spelling_infinities(_data(value, scene, "strict"))
    except UnicodeDecodeError:
        raise MemscopeError(Code.WRITE_ERROR, "A string is not UTF-8. Give other bytes as a list of numbers.") from None


def to_typed_value(value: Any, value_type: ValueType, scene: Scene) -> Any:
    """Return a Lua value as a client of the `write` tool would send it for this type."""
    if value is None:
        raise wrong_type(f"a value for {value_type.name}", value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            detail = "The string is not UTF-8. Write other bytes as the type bytes, from a table or as hex pairs."
            raise MemscopeError(Code.WRITE_ERROR, detail) from None
    if isinstance(value_type, Scalar) and type(value) is int and value < 0:
        # Lua holds an unsigned number from 2^63 up as the negative one with the same bits.
        if value_type.kind == "pointer":
            return to_address(value, scene)
        if value_type.bounds == UINT64.bounds:
            return value & WORD
    return _spelling_infinities(_data(value, scene))


def _spelling_infinities(value: Any) -> Any:
    """Return the value with `math.huge` as text. As a number, infinity counts as a JSON number that overflowed."""
    if isinstance(value, dict):
        return {key: _spelling_infinities(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_spelling_infinities(item) for item in value]
    return str(value) if value in (math.inf, -math.inf) else value


def to_number(value: Any, _scene: object = None) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise wrong_type("a number", value) from None


def _flag(value: Any, _scene: Scene) -> bool:
    return bool(value)


def _text(value: Any, _scene: Scene) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if type(value) in (int, float):
        return str(value)
    raise wrong_type("a string", value)


def _data(value: Any, scene: Scene, errors: str = "backslashreplace") -> Any:
    try:
        return Flattener(scene.state, errors=errors).convert(value, "it")
    except MemscopeError as error:
        raise error.recoded(Code.INVALID_ARGUMENT) from None


def _byte_list(value: Any, scene: Scene) -> bytes:
    if isinstance(items := without_proxy(value), list):
        return bytes(map(_byte, items))
    if type_name(value) != "table":
        raise wrong_type("a table of bytes", value)
    scene.state.settings.max_byte_table.check(len(value), "A byte table")
    data, filled = bytearray(len(value)), 0
    for index, item in value.items():
        if type(index) is int:
            if not 1 <= index <= len(data):
                break
            data[index - 1] = _byte(item)
            filled += 1
    else:
        if filled == len(data):
            return bytes(data)
    raise MemscopeError(Code.INVALID_ARGUMENT, "the bytes must have the indices 1 to n, with no holes")


def _bytes(value: Any, scene: Scene) -> bytes:
    data = encode(BYTES, value.decode(errors="replace"), int) if isinstance(value, bytes) else _byte_list(value, scene)
    if not data:
        raise MemscopeError(Code.INVALID_BYTES_FORMAT, "there are no bytes")
    return data


def _options(value: Any, scene: Scene) -> Any:
    return _with_integers(_data(value, scene))


def _exact_options(value: Any, scene: Scene) -> Any:
    return _with_integers(_data(value, scene, "surrogateescape"))


def _with_integers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_integers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _raw(value: Any, scene: Scene) -> Any:
    room = _RAW_ENTRIES

    def convert(value: Any, depth: int) -> Any:
        nonlocal room
        if isinstance(value := without_proxy(value), str):
            return value.encode()
        if isinstance(value, list | dict):
            entries = list(value.items() if isinstance(value, dict) else enumerate(value, 1))
        elif type_name(value) == "table":
            entries = scene.state.entries(value, scene.state.settings.max_result_values.value)
        else:
            return value
        if (room := room - sum(map(weight, chain(*entries)))) < 0 or depth > _RAW_DEPTH:
            raise MemscopeError(Code.INVALID_ARGUMENT, "the table is too large or too deep")
        return {_text(key, scene) if isinstance(key, bytes) else key: convert(item, depth + 1) for key, item in entries}

    return convert(value, 1)


def sequence_of(table: Any, most: int, what: str) -> list[Any]:
    """A `Raw` table's items, with None for its holes. nil is empty."""
    if table is None:
        return []
    if not isinstance(table, dict) or not all(type(key) is int and 1 <= key <= most for key in table):
        raise MemscopeError(Code.INVALID_ARGUMENT, f"{what} must be a list of at most {most} items.")
    return [table.get(index) for index in range(1, max(table, default=0) + 1)]


class Row:
    """A table's own fields by name. `table` is the table itself, to be handed back."""

    def __init__(self, table: Any, scene: Scene) -> None:
        if type_name(table) != "table":
            raise wrong_type("a table", table)
        self.table = table
        self._scene = scene
        self._fields = dict(scene.state.entries(table))

    def get(self, key: str) -> Any:
        value = self._fields.get(key.encode())
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def keys(self) -> set[str]:
        return {_text(key, self._scene) for key in self._fields}

    def rows(self, value: Any) -> "list[Row]":
        """Reads a value of the same script as `Rows`."""
        return _rows(value, self._scene)

    def bytes_of(self, key: str) -> bytes:
        """Empty if it is absent."""
        if type_name(value := self._fields.get(key.encode(), b"")) == "table":
            data = self._scene.state.helper("bytes_of", value)
            return _byte_list(value, self._scene) if data is None else bytes(data)
        return bytes(map(_byte, _integers(value, self._scene)))

    def items_of(self, key: str) -> list[int] | None:
        return None if (value := self._fields.get(key.encode())) is None else _integers(value, self._scene)


def _leading_items(value: Any, scene: Scene) -> list[Any]:
    if isinstance(items := without_proxy(value), list):
        return items
    if type_name(value) != "table":
        raise wrong_type("a table", value)
    entries = dict(scene.state.entries(value))
    return list(takewhile(lambda item: item is not None, map(entries.get, count(1))))


def _integers(value: Any, scene: Scene) -> list[int]:
    if isinstance(value, bytes):
        return list(value)
    if type_name(value) == "table" and (data := scene.state.helper("bytes_of", value)) is not None:
        return list(data)
    return [item if type(item) is int else to_integer(item) for item in _leading_items(value, scene)]


def _places(value: Any, scene: Scene) -> list[int | str]:
    items = _leading_items(value, scene)
    if len(items) < len(scene.state.entries(value)):
        detail = f"item {len(items) + 1} of the list is nil, or the table has other keys than 1 to n"
        raise MemscopeError(Code.INVALID_ARGUMENT, detail)
    return [to_place(item, scene) for item in items]


def _rows(value: Any, scene: Scene) -> list[Row]:
    scene.state.reserve(256 * len(items := _leading_items(value, scene)))  # each table that Python holds takes a slot
    return [Row(item, scene) for item in items]


def _refusing_nil(read: Callable[[Any, Scene], Any]) -> Callable[[Any, Scene], Any]:
    def read_unless_nil(value: Any, scene: Scene) -> Any:
        if value is None:
            raise MemscopeError(Code.INVALID_ARGUMENT, "got nil, as from a mistyped variable; for all, leave it out")
        return read(value, scene)

    return read_unless_nil


def _surplus(_value: Any, _scene: Scene) -> None:
    raise MemscopeError(Code.INVALID_ARGUMENT, "there are too many arguments; options go in one table")


Address: TypeAlias = Annotated[int, to_address]  # a number or an address expression
Place: TypeAlias = Annotated[int | str, to_place]
Places: TypeAlias = Annotated[list[int | str], _places]  # a list with no holes
Integer: TypeAlias = Annotated[int, to_integer]
Whole: TypeAlias = Annotated[int, _whole]  # refuses a fraction, which `Integer` cuts off
Length: TypeAlias = Annotated[int, _length]
Number: TypeAlias = Annotated[float, to_number]
Flag: TypeAlias = Annotated[bool, _flag]  # nil, 0 and "" are false
Text: TypeAlias = Annotated[str, _text]
Data: TypeAlias = Annotated[Any, _data]  # tables as lists and dicts
ByteList: TypeAlias = Annotated[bytes, _byte_list]
Bytes: TypeAlias = Annotated[bytes, _bytes]  # the same, or hex text; never empty
Integers: TypeAlias = Annotated[list[int], _integers]  # a sequence up to its first nil, or a string's bytes
Rows: TypeAlias = Annotated[list[Row], _rows]  # a sequence of tables up to its first nil
RowsOrText: TypeAlias = Annotated[
    list[Row] | str, lambda value, scene: (_text if isinstance(value, bytes) else _rows)(value, scene)
]
Fieldset: TypeAlias = Annotated[Row, Row]
Options: TypeAlias = Annotated[Any, _options]  # like `Data`, with whole floats as integers
ExactOptions: TypeAlias = Annotated[Any, _exact_options]  # like `Options`, but no byte of a string is lost
Raw: TypeAlias = Annotated[Any, _raw]  # tables as dicts, whose strings stay bytes
Value: TypeAlias = Annotated[Any, lambda value, _: value]  # as it is: strings are bytes
Surplus: TypeAlias = Annotated[None, _surplus]  # more arguments are then its failure, where others raise


class Parameter(NamedTuple):
    name: str
    read: Callable[[Any, Scene], Any]
    default: Any
    reads_nil: bool  # otherwise nil counts as absent
    nullable: bool
    variadic: bool

    @property
    def required(self) -> bool:
        return self.default is inspect.Parameter.empty and not self.variadic

    @property
    def field(self) -> str:
        """What an error table calls it."""
        return "options" if self.read is _surplus else self.name

    def __str__(self) -> str:
        if self.variadic or self.required:
            return "..." if self.variadic else self.name
        if self.default is None:
            return f"{self.name}?"
        if isinstance(self.default, str):
            return f'{self.name}="{self.default}"'
        return f"{self.name}={hex(self.default) if self.default > 0xFFFF else str(self.default).lower()}"


def parameters_of(method: Callable[..., Any]) -> tuple[Parameter, ...]:
    parameters = []
    for name, parameter in list(inspect.signature(method, eval_str=True).parameters.items())[1:]:
        nullable = get_origin(parameter.annotation) is Union
        kind = get_args(parameter.annotation)[0] if nullable else parameter.annotation
        variadic = parameter.kind is parameter.VAR_POSITIONAL
        read, *marks = kind.__metadata__
        reads_nil = read is _flag
        if NOT_NIL in marks:
            read, reads_nil = _refusing_nil(read), True
        parameters.append(Parameter(name, read, parameter.default, reads_nil, nullable, variadic))
    return tuple(parameters)
