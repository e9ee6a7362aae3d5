"""Adds a plugin's sources to a program, so that a fault in one fails only what needed it."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from memscope_mcp.errors import Code, MemscopeError, quoted
from memscope_mcp.program.types.catalog import DECLARED

_Source = TypeVar("_Source")


def add_source(sources: dict[str, _Source], name: str, source: _Source, kind: type[_Source], noun: str) -> None:
    """Add a source, in place of any earlier one of its name. Raises `ValueError` for a name that cannot be used."""
    if not isinstance(source, kind):
        module = "types" if noun == "types" else "runtime"
        raise TypeError(f"A source of {noun} derives from memscope_mcp.plugins.{module}.{kind.__name__}.")
    if not re.fullmatch(r"[A-Za-z_]\w*", name) or name.casefold() == DECLARED:
        raise ValueError(f"{quoted(name)} cannot name a source of {noun}. Use a word other than {DECLARED}.")
    sources[name.casefold()] = cast(_Source, _Guarded(source, f"A plugin's source of {noun}, {name},"))


class _Guarded:
    """Has the methods of a source, and turns whatever they raise into a `MemscopeError`."""

    def __init__(self, source: object, title: str) -> None:
        self._source = source
        self._title = title

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._source, name)

        def guarded(*arguments: Any, **options: Any) -> Any:
            with self._translating():
                answer = method(*arguments, **options)
                if not isinstance(answer, Iterator):
                    return answer
                # A generator fails only as it runs. A search for names stops at its limit, so that one runs as needed.
                return self._each(answer) if name == "matching" else list(answer)

        setattr(self, name, guarded)
        return guarded

    def _each(self, answers: Iterator[Any]) -> Iterator[Any]:
        with self._translating():
            yield from answers

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except MemscopeError:
            raise
        except Exception as error:  # noqa: BLE001 - a plugin may raise anything
            detail = f"{self._title} has raised {type(error).__name__}: {error}."
            raise MemscopeError(Code.EXECUTION_ERROR, detail) from None
