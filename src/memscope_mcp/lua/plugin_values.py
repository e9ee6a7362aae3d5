"""Values as plugins see them: text for strings, and tables and functions behind proxies that keep it so."""

from collections.abc import Callable, Iterator
from typing import Any

from memscope_mcp.lua.state import State, encode_text, integer_too_wide, is_lua_object, type_name


class PluginValues:
    """`wrap` makes a Python callable safe for Lua to call; `check_running` raises unless Lua may be entered."""

    def __init__(
        self,
        state: State,
        wrap: Callable[[Callable[..., Any]], Callable[..., Any]],
        check_running: Callable[[], object],
    ) -> None:
        self.state = state
        self.check_running = check_running
        self._wrap = wrap

    def from_lua(self, value: Any) -> Any:
        if isinstance(value, bytes):
            try:
                return value.decode()
            except UnicodeDecodeError:
                return value
        if isinstance(value, Foreign):
            return value.value
        proxy = {"table": Table, "function": Function}.get(type_name(value))
        return proxy(self, value) if proxy else value

    def to_lua(self, value: Any) -> Any:
        match value:
            case None | bool():
                return value
            case int():
                if not -(1 << 63) <= value < 1 << 63:
                    raise integer_too_wide()
                return int(value)
            case float():
                return float(value)
            case str():
                return encode_text(value)
            case bytes() | bytearray() | memoryview():
                return bytes(value)
            case _Proxy():
                value._values.state.check_usable()
                return value._lua
        if is_lua_object(value):
            return value
        return self.state.function(self._wrap(value)) if callable(value) else Foreign(self, value)

    def new_table(self, /, *items: Any, **fields: Any) -> "Table":
        entries = [*enumerate(items, 1), *fields.items()]
        return Table(self, self.state.table({self.to_lua(key): self.to_lua(item) for key, item in entries}))


class _Proxy:
    __slots__ = ("_lua", "_values")
    _lua: Any
    _values: PluginValues

    def __init__(self, values: PluginValues, lua_object: Any) -> None:
        object.__setattr__(self, "_values", values)
        object.__setattr__(self, "_lua", lua_object)

    def __repr__(self) -> str:
        return f"<Lua {type_name(self._lua)}>"

    def _call(self, helper: str, *arguments: Any) -> Any:
        return self._values.state.helper(helper, self._lua, *map(self._values.to_lua, arguments))


class Function(_Proxy):
    """A Lua function, which can be called while a script runs."""

    __slots__ = ()

    def __call__(self, *arguments: Any) -> Any:
        self._values.check_running()
        results = [
            self._values.from_lua(value) for value in self._values.state.unpacked(self._call("call", *arguments))
        ]
        return tuple(results) if len(results) > 1 else results[0] if results else None


class Table(_Proxy):
    """A Lua table. A missing key gives None, and attributes are keys too."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        return self._values.from_lua(self._call("get", key))

    def __setitem__(self, key: Any, value: Any) -> None:
        self._call("set", key, value)

    def __delitem__(self, key: Any) -> None:
        self[key] = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name.endswith("__"):
            raise AttributeError(name)
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __delattr__(self, name: str) -> None:
        self[name] = None

    def __len__(self) -> int:
        self._values.state.check_usable()
        return len(self._lua)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return self.keys()

    def keys(self) -> Iterator[Any]:
        return (key for key, _ in self.items())

    def values(self) -> Iterator[Any]:
        return (value for _, value in self.items())

    def items(self) -> Iterator[tuple[Any, Any]]:
        # A copy, because Lua raises, outside any protection, if a table gains keys while it is walked.
        entries = self._values.state.entries(self._lua)
        return ((self._values.from_lua(key), self._values.from_lua(value)) for key, value in entries)


class Foreign:
    """A plugin's own object as Lua sees it: userdata that can be indexed, if the object can, and nothing else."""

    __slots__ = ("_values", "value")

    def __init__(self, values: PluginValues, value: Any) -> None:
        self._values = values
        self.value = value

    def __getitem__(self, key: Any) -> Any:
        try:
            item = self.value[self._values.from_lua(key)]
        except (LookupError, TypeError):
            return None
        return self._values.state.outgoing((self._values.to_lua(item),))[0]

    def __setitem__(self, key: Any, item: Any) -> None:
        self.value[self._values.from_lua(key)] = self._values.from_lua(item)

    def __str__(self) -> str:
        text = str(self.value) if isinstance(self.value, list | dict | tuple) else f"<{type(self.value).__name__}>"
        self._values.state.reserve(4 * len(text))
        return text


def without_proxy(value: Any) -> Any:
    return value._lua if isinstance(value, _Proxy) else value.value if isinstance(value, Foreign) else value
