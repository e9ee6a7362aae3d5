"""A PDB as the source of one module's types and global variables."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.formats.image import malformed
from memscope_mcp.formats.pdb import STRIPPED
from memscope_mcp.formats.pdb.definitions import is_unnamed
from memscope_mcp.formats.pdb.file import PdbFile, reading
from memscope_mcp.formats.pdb.global_symbols import (
    CONSTANTS,
    THREAD_LOCALS,
    TYPEDEFS,
    VARIABLES,
    GlobalSymbols,
    Symbol,
    typedefs_of_compilands,
)
from memscope_mcp.formats.pdb.types import TypeTable, wrapped
from memscope_mcp.formats.pe import CodeView
from memscope_mcp.values.model import Completer, Enum, Incomplete, Static, Structure, Type, Typedef, size_of
from memscope_mcp.values.source import TypeSource, Variable
from memscope_mcp.values.types import Scalar


class PdbTypes(TypeSource):
    """Raises `INVALID_IMAGE` for another build's file, one without types, and damage.

    `damaged` words the error for damage that is found later. `type_at` turns any type index of the file into a type.
    """

    def __init__(
        self,
        source: bytes | Path,
        wanted: CodeView,
        base: int,
        complete: Completer = lambda _: None,
        damaged: Callable[[MemscopeError], MemscopeError] = lambda error: error,
    ) -> None:
        self._base = base
        self._damaged = damaged
        with reading():
            self.file = PdbFile(source, wanted)
            if self.file.is_fastlink():
                raise malformed("it has no types, since /DEBUG:FASTLINK leaves them in the object files")
            self._table = TypeTable(self.file, complete, self._reading, self._static_member)
            if not self._table.records.count and not self.file.has_private_symbols():
                raise malformed(STRIPPED)
            self._symbols = GlobalSymbols(self.file)
        self.type_at = self._table.type_at

    def type_of_local(self, key: object) -> Type | None:
        return self.type_at(key) if isinstance(key, int) else None

    def types_named(self, name: str) -> list[Type]:
        if is_unnamed(name):
            return []
        with self._reading():
            found = [self.type_at(index) for index in self._table.definitions.named(name)]
            indexes = [symbol.type for symbol in self._symbols.named(name, TYPEDEFS)]
            if indexes and not found:  # the definitions of a structure show its rivals already
                indexes += self._rival_typedefs.get(name, ())
            for target in map(self.type_at, indexes):
                if target.name != name:  # a structure has such a symbol too
                    found.append(Typedef(name, target))
                elif not isinstance(target, Structure | Enum | Incomplete):
                    found.append(target)
            return found

    def names(self) -> set[str]:
        with self._reading():
            typedefs = {symbol.name for symbol in self._symbols.all_of(TYPEDEFS) if not is_unnamed(symbol.name)}
            return typedefs.union(self._table.definitions.names())

    def variables_named(self, name: str) -> list[Variable]:
        with self._reading():
            found = self._variables(self._symbols.named(name, VARIABLES))
            if not found and self._symbols.named(name, THREAD_LOCALS):
                detail = f"{name} is thread-local: each thread has its own, so it has no one address."
                raise MemscopeError(Code.INVALID_ADDRESS, detail)
            return found

    def variable_at(self, address: int) -> Variable | None:
        with self._reading():
            place = self.file.address_of(address - self._base)
            for variable in self._variables(self._symbols.variables_before(place) if place else []):
                if 0 <= address - variable.address < max(_size_if_known(variable.type), 1):
                    return variable
            return None

    def _variables(self, symbols: list[Symbol]) -> list[Variable]:
        """Return one for each address. A file that only declares a variable may not know its size, as in `int a[]`."""
        found: dict[int, Variable] = {}
        for symbol in symbols:
            if (address := self._address_of(symbol)) is None:
                continue
            variable = Variable(symbol.name, self.type_at(symbol.type), address)
            if address not in found or _size_if_known(variable.type) > _size_if_known(found[address].type):
                found[address] = variable
        return list(found.values())

    def _address_of(self, symbol: Symbol) -> int | None:
        """Return None for a variable that the linker has dropped, and for an assembler's, which has no type."""
        offset = self.file.offset_of(symbol.address)
        return self._base + offset if offset and symbol.type else None

    @cached_property
    def _rival_typedefs(self) -> dict[str, list[int]]:
        return typedefs_of_compilands(self.file)

    def _static_member(self, owner: str, name: str, its_type: Type) -> Static:
        full_name = f"{owner}::{name}"
        addresses = {self._address_of(symbol) for symbol in self._symbols.exactly(full_name, VARIABLES)} - {None}
        address = addresses.pop() if len(addresses) == 1 else None
        values = {symbol.value for symbol in self._symbols.exactly(full_name, CONSTANTS)}
        base, constant = its_type.base if isinstance(its_type, Enum) else its_type, None
        if len(values) == 1 and (value := values.pop()) is not None and isinstance(base, Scalar):
            constant = wrapped(value, base) if base.kind != "float" else None
        return Static(name, its_type, lambda: address, constant)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with reading():
                yield
        except MemscopeError as error:
            is_worded = error.error is not Code.INVALID_IMAGE or "hint" in error.extra
            raise error if is_worded else self._damaged(error) from None


def _size_if_known(found: Type) -> int:
    with suppress(MemscopeError):
        return size_of(found)
    return 0
