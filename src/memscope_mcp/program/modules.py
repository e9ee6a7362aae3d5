"""The immutable list of a target's modules at one moment."""

import hashlib
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from types import MappingProxyType
from typing import Any

from memscope_mcp.address import hex_address, unknown_module
from memscope_mcp.errors import Code, MemscopeError, quoted
from memscope_mcp.target.process import Identity, Module

_BASE = attrgetter("base")


@dataclass(frozen=True)
class ModuleSnapshot:
    """The modules of a program at one moment, to be found by name or by address."""

    generation: int
    ordered_by_base: tuple[Module, ...]
    by_normalized_name: Mapping[str, tuple[Module, ...]]
    fingerprint: bytes
    in_load_order: tuple[Module, ...] = field(repr=False)
    _by_short_name: Mapping[str, tuple[Module, ...]] = field(repr=False)
    program: Module | None = field(default=None, repr=False)
    _process_name: str = field(default="", repr=False)  # that of a link or a script differs from the program's

    @classmethod
    def of(cls, generation: int, modules: Iterable[Module], identity: Identity | None = None) -> "ModuleSnapshot":
        loaded = tuple(modules)
        ordered = tuple(sorted(loaded, key=lambda module: module.base))
        return cls(
            generation,
            ordered,
            _grouped((module.normalized_name, module) for module in ordered),
            hashlib.sha256(ascii(ordered).encode()).digest(),
            loaded,
            _grouped((name, module) for module in ordered for name in _short_names(module.normalized_name)),
            program=loaded[0] if loaded and identity else None,
            _process_name=identity.process.name.casefold() if identity else "",
        )

    def names(self) -> list[str]:
        return [module.name for module in self.ordered_by_base]

    def matching(self, fragment: str | None) -> list[Module]:
        wanted = (fragment or "").casefold()
        program = self.program if wanted in self._process_name else None
        return [module for module in self.ordered_by_base if wanted in module.normalized_name or module is program]

    def find_all(self, name: str) -> tuple[Module, ...]:
        """Return the modules with this whole file name. A path counts by its last part.

        The name by which the process is listed means its program.
        """
        if found := self.by_normalized_name.get(_file_name(name)):
            return found
        return (self.program,) if self.program and name.strip().casefold() == self._process_name else ()

    def find(self, name: str) -> Module | None:
        """Return the module meant by a file name, a path, or a name without its extension or version.

        Raises `AMBIGUOUS_MODULE` if several fit.
        """
        found = self.find_all(name) or self._by_short_name.get(_file_name(name), ())
        # Under Wine, `ntdll` is ntdll.dll as on Windows, and not its other half ntdll.so.
        if any(module.normalized_name.endswith(".dll") for module in found):
            found = tuple(module for module in found if not module.name.endswith(".so"))
        if len(found) > 1:
            at_path = [module for module in found if _normal_path(module.path) == _normal_path(name)]
            if len(at_path) == 1:
                return at_path[0]
            places = ", ".join(f"{module.path} at {hex_address(module.base)}" for module in found)
            raise MemscopeError(
                Code.AMBIGUOUS_MODULE, f"{quoted(name)} fits several modules: {places}. Use the path or the address."
            )
        return found[0] if found else None

    def require(self, name: str) -> Module:
        if module := self.find(name):
            return module
        raise unknown_module(name, self.names())

    def find_by_address(self, address: int) -> Module | None:
        index = bisect_right(self.ordered_by_base, address, key=_BASE) - 1
        if index >= 0 and address < self.ordered_by_base[index].end_exclusive:
            return self.ordered_by_base[index]
        return None

    def describe(self, address: int) -> str:
        module = self.find_by_address(address)
        return f"{module.name}+{hex_address(address - module.base)}" if module else hex_address(address)

    def to_legacy_dict(self) -> dict[str, dict[str, Any]]:
        return {
            key: {"base": module.base, "size": module.size, "path": module.path}
            for key, module in keyed_by_name(self.ordered_by_base).items()
        }


def keyed_by_name(modules: Iterable[Module]) -> dict[str, Module]:
    """Return the modules by name. A second one of a name gets its base in its key, so that none is lost."""
    keyed: dict[str, Module] = {}
    for module in modules:
        keyed[f"{module.name}@{hex_address(module.base)}" if module.name in keyed else module.name] = module
    return keyed


def _normal_path(path: str) -> str:
    return path.strip().replace("\\", "/").casefold()


def _file_name(path: str) -> str:
    return _normal_path(path).rpartition("/")[2]


def _short_names(name: str) -> Iterator[str]:
    """Return the other names that a module answers to.

    `libz.so.1.2` is also `libz.so.1`, `libz.so` and `libz`; `a.b.dll` is `a.b`, but not `a`.
    """
    while match := re.fullmatch(r"(.+)\.([^.]+)", name):
        name = match[1]
        yield name
        if not match[2].isdigit():
            return


def _grouped(pairs: Iterable[tuple[str, Module]]) -> Mapping[str, tuple[Module, ...]]:
    groups: dict[str, tuple[Module, ...]] = {}
    for name, module in pairs:
        groups[name] = (*groups.get(name, ()), module)
    return MappingProxyType(groups)
