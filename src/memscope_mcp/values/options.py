"""Strict reading of an object of options, so that every refusal names its field."""

from collections.abc import Collection, Sequence
from typing import Any

from memscope_mcp.errors import Code, MemscopeError, quoted, suggestion
from memscope_mcp.values.encode import from_json_text


class Fields:
    """One JSON object of a request. A null counts as absent only where a getter says so."""

    def __init__(self, value: Any, path: str, code: Code, allowed: Collection[str]) -> None:
        self._path = path
        self._code = code
        value = from_json_text(value)
        if not isinstance(value, dict):
            raise MemscopeError(code, f"{path} must be an object, not {quoted(value)}.", field=path)
        self._values: dict[str, Any] = value
        for key in value:
            if key not in allowed:
                choices = f"{suggestion(str(key), allowed)} Valid here: {', '.join(allowed)}."
                raise MemscopeError(code, f"Unknown key {quoted(key)}.{choices}", field=self.path(str(key)[:80]))

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def path(self, key: str) -> str:
        return f"{self._path}.{key}" if self._path else key

    def refusal(self, key: str, cause: str, code: Code | None = None) -> MemscopeError:
        return MemscopeError(code or self._code, f"{self.path(key)} {cause}.", field=self.path(key))

    def bar(self, keys: Collection[str], reason: str) -> None:
        for key in keys:
            if key in self:
                raise self.refusal(key, f"is not allowed {reason}")

    def integer(self, key: str, default: int, least: int, greatest: int) -> int:
        if (value := self.get(key)) is None:
            return default
        if type(value) is not int or not least <= value <= greatest:
            raise self.refusal(key, f"must be an integer from {least} to {greatest}, not {quoted(value)}")
        return value

    def boolean(self, key: str) -> bool:
        if not isinstance(value := self._values.get(key, False), bool):
            raise self.refusal(key, f"must be true or false, not {quoted(value)}")
        return value

    def optional_boolean(self, key: str) -> bool | None:
        return None if self.get(key) is None else self.boolean(key)

    def choice(self, key: str, choices: Collection[str], default: str | None, code: Code | None = None) -> str:
        value = self._values.get(key, default)
        if not isinstance(value, str) or value not in choices:
            given = f"not {quoted(value)}" if key in self else "and is missing"
            raise self.refusal(key, f"must be one of {', '.join(choices)}, {given}", code)
        return value

    def array(self, key: str, most: int) -> list[Any]:
        value = from_json_text(self.get(key))
        if not isinstance(value, list) or not 1 <= len(value) <= most:
            given = f"{len(value)} items" if isinstance(value, list) else quoted(value)
            raise self.refusal(key, f"must be an array of 1 to {most} items, not {given}")
        return value

    def optional_array(self, key: str, most: int, default: Sequence[Any]) -> list[Any]:
        """Return an array's items, or `default` if it is absent. An empty table, or false, has no items."""
        if (given := self.get(key)) is None:
            return list(default)
        return self.array(key, most) if given else []

    def text(self, key: str, value: Any, most_bytes: int) -> str:
        if not isinstance(value, str) or not 1 <= len(value.encode(errors="surrogatepass")) <= most_bytes:
            raise self.refusal(key, f"must be a string of 1 to {most_bytes} bytes, not {quoted(value)}")
        return value

    def names(self, key: str, most: int, most_bytes: int) -> tuple[str, ...]:
        """Return an array of strings, which must not be blank and must differ by more than case."""
        names: dict[str, str] = {}
        for index, item in enumerate(self.array(key, most)):
            name = self.text(f"{key}[{index}]", item, most_bytes).strip()
            if not name or name.casefold() in names:
                raise self.refusal(f"{key}[{index}]", f"repeats {quoted(name)}" if name else "is blank")
            names[name.casefold()] = name
        return tuple(names.values())
