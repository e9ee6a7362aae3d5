"""Learns where a runtime keeps things from its exported accessors, such as `mono_class_get_name`."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from memscope_mcp._contrib.managed.follower import Findings, Follower
from memscope_mcp._contrib.managed.formulas import Argument, Formula, Load, Read
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.plugins.runtime import Module, TargetView, cached

_T = TypeVar("_T")
FIRST = Argument(0)


class Slot(NamedTuple):
    """Where a structure keeps a number, a pointer or a flag."""

    offset: int
    bits: int
    first_bit: int = 0  # below 8

    @property
    def end(self) -> int:
        return self.offset + (self.first_bit + self.bits + 7) // 8

    def within(self, data: bytes, start: int = 0) -> int:
        """Return its unsigned value in the structure that begins at `start` in `data`."""
        offset, bits, first_bit = self
        start += offset
        number = int.from_bytes(data[start : start + (first_bit + bits + 7) // 8], "little")
        return (number >> first_bit) % (1 << bits)

    def at(self, read: Read, address: int) -> int:
        """Return its unsigned value in the structure at an address."""
        return self.within(read(address + self.offset, self.end - self.offset), -self.offset)

    def __str__(self) -> str:
        return f"+0x{self.offset:X}" + (f" bit {self.first_bit}" if self.bits == 1 else "")


def slot_of(load: Load | None, base: Argument | Load = FIRST) -> Slot | None:
    """Return the slot that a load reads, if that is one of the structure at `base`."""
    if not load or (offset := load.address.offset_from(base)) is None:
        return None
    return Slot(offset + load.first_bit // 8, load.bits, load.first_bit % 8)


class Accessors:
    """A `function` is an export's name or an address. What cannot be learnt raises `refusal`."""

    def __init__(
        self, runtime: str, read: Read, export: Callable[[str], int | None], pointer_size: int, is_windows: bool
    ) -> None:
        self.found: dict[str, object] = {}  # what has been learnt, for a refusal; a caller may add to it
        self.export = export
        self._runtime = runtime
        self._read = read
        self._follower = Follower(read, pointer_size, is_windows)
        self._followed: dict[tuple[int | None, ...], Findings] = {}
        self._lock = threading.Lock()

    def follow(self, function: str | int, *arguments: int | None) -> Findings:
        """Return all that a function returns and reads. An argument that is None or left out stays a symbol."""
        address = self.export(function) if isinstance(function, str) else function
        if address is None:
            raise self.refusal(f"it does not export {function}")
        with self._lock:
            if (key := (address, *arguments)) not in self._followed:
                self._followed[key] = self._follower.follow(address, arguments)
            return self._followed[key]

    def field(self, function: str | int) -> Slot:
        """Return the slot of an accessor like `return klass->name`. It may be a bit-field."""
        return self._only(function, (slot_of(result.load) for result in self.follow(function).results))

    def part(self, function: str | int) -> int:
        """Return the offset of an accessor like `return &klass->type`."""
        return self._only(function, (result.offset_from(FIRST) for result in self.follow(function).results))

    def formula(self, function: str | int, *arguments: int | None) -> Formula:
        """Return the one result that is no constant, such as `defaults.corlib` or `vtable->slots[klass->size]`."""
        results = self.follow(function, *arguments).results
        return self._only(function, (result for result in results if result.terms))

    def variables(self, function: str | int) -> list[int]:
        """Return the addresses of the global variables that a function reads, also by way of a table of addresses."""
        addresses = []
        for load in self.follow(function).loads:
            slot = load.address.load
            if not load.address.terms or (slot and not slot.address.terms):
                with suppress(MemscopeError):
                    addresses.append(load.address.value(self._read))
        return addresses

    def refusal(self, cause: str) -> MemscopeError:
        found = ", ".join(f"{name} {place}" for name, place in self.found.items()) or "nothing"
        detail = f"The layout of {self._runtime} is unknown: {cause}. Found before that: {found}."
        return MemscopeError(Code.UNSUPPORTED_TARGET, detail)

    def _only(self, function: str | int, candidates: Iterable[_T | None]) -> _T:
        name = function if isinstance(function, str) else f"the function at 0x{function:X}"
        found = [candidate for candidate in dict.fromkeys(candidates) if candidate is not None]
        if len(found) != 1:
            raise self.refusal(f"the code of {name} shows {'several places' if found else 'no place'}")
        if not isinstance(found[0], Formula):
            self.found[name] = f"+0x{found[0]:X}" if isinstance(found[0], int) else found[0]
        return found[0]


def accessors_of(view: TargetView, module: Module, runtime: str) -> Accessors:
    """Return a module's accessors. `runtime` is what a refusal calls it."""
    export = partial(view.export, module)
    return Accessors(runtime, cached(view.read_code), export, view.pointer_size, view.platform == "windows")
