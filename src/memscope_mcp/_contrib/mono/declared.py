"""The methods that an image declares, from its ECMA-335 tables. They need not be loaded, let alone compiled."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from memscope_mcp._contrib.managed.classes import KEYWORDS, Element, array_name, generic_name
from memscope_mcp._contrib.mono.metadata import METHOD_DEF, TYPE_DEF, Metadata
from memscope_mcp._contrib.mono.numbers import Numbers
from memscope_mcp.errors import Code, MemscopeError

_TYPE_REF, _GENERIC_PARAM = 0x01, 0x2A
_BODY, _NAME, _SIGNATURE = 0, 3, 4  # columns of METHOD_DEF
_METHOD_LIST = 5  # a column of TYPE_DEF
_IS_GENERIC = 0x10  # in a signature's first byte
_MODIFIERS = (0x1F, 0x20)
_SIMPLE = {**KEYWORDS, Element.TYPEDBYREF: "TypedReference"}
_MAX_NESTING = 48


class Declared(NamedTuple):
    name: str
    arguments: str  # such as `<T>`, if it is generic
    parameters: str  # such as `(int,string)`; with the result, as in `(int):long`, if a rival differs only in that
    is_overloaded: bool
    has_body: bool


class DeclaredMethods:
    """A method is a row of `METHOD_DEF`, and its owner one of `TYPE_DEF`."""

    def __init__(self, metadata: Metadata) -> None:
        self.count = metadata.table(METHOD_DEF).rows
        self._metadata = metadata
        self._names: dict[int, dict[int, str]] = {}  # by owner and row
        self._known: dict[int, Declared] = {}

    @property
    def owners(self) -> dict[int, str]:
        """The full names of the classes."""
        return self._metadata.classes

    def owner_of(self, row: int) -> int:
        types = self._metadata.table(TYPE_DEF)
        return bisect_right(range(1, types.rows + 1), row, key=lambda owner: types.cell(owner, _METHOD_LIST))

    def names_in(self, owner: int) -> dict[int, str]:
        """Return the names of a class's methods, by row."""
        if owner not in self._names:
            metadata, methods = self._metadata, self._metadata.table(METHOD_DEF)
            rows = metadata.members(owner, METHOD_DEF)
            self._names[owner] = {row: metadata.text(methods.cell(row, _NAME)) for row in rows}
        return self._names[owner]

    def method(self, row: int) -> Declared:
        if row not in self._known:
            owner = self.owner_of(row)
            if row not in (names := self.names_in(owner)):
                raise _damaged(f"no class has the method {row}")
            self._known.update(self._overloads(owner, names[row]))
        return self._known[row]

    def _overloads(self, owner: int, name: str) -> Iterator[tuple[int, Declared]]:
        signatures = {row: self._signature(owner, row) for row, each in self.names_in(owner).items() if each == name}
        counts = Counter(signature[:2] for signature in signatures.values())
        for row, (arguments, parameters, result) in signatures.items():
            shown = f"{parameters}:{result}" if counts[arguments, parameters] > 1 else parameters
            has_body = bool(self._metadata.table(METHOD_DEF).cell(row, _BODY))
            yield row, Declared(name, arguments, shown, len(signatures) > 1, has_body)

    def _signature(self, owner: int, row: int) -> tuple[str, str, str]:
        """Return a method's generic arguments, its parameters and its result."""
        numbers = Numbers(self._metadata.blob(self._metadata.table(METHOD_DEF).cell(row, _SIGNATURE)))
        variables = {
            Element.VAR: self._variables.get(owner << 1, []),
            Element.MVAR: self._variables.get(row << 1 | 1, []),
        }
        arguments = ""
        if numbers.take() & _IS_GENERIC:
            numbers.take()
            arguments = f"<{','.join(variables[Element.MVAR])}>"
        result, *parameters = (self._type(numbers, variables, 0) for _ in range(numbers.take() + 1))
        return arguments, f"({','.join(parameters)})", result

    def _type(self, numbers: Numbers, variables: dict[Element, list[str]], nesting: int) -> str:
        """Return the next type of a signature as C# writes it, without namespaces."""

        def inner() -> str:
            return self._type(numbers, variables, nesting + 1)

        if nesting > _MAX_NESTING:
            raise _damaged(f"a signature is nested more than {_MAX_NESTING} deep")
        match element := numbers.take():
            case Element.CLASS | Element.VALUETYPE:
                row, table = divmod(numbers.take(), 4)
                return self._metadata.text(self._metadata.table(_TYPE_REF if table else TYPE_DEF).cell(row, 1))
            case Element.GENERICINST:
                return generic_name(inner(), [inner() for _ in range(numbers.take())])
            case Element.VAR | Element.MVAR:
                names, index = variables[Element(element)], numbers.take()
                return names[index] if index < len(names) else f"T{index}"
            case Element.SZARRAY:
                return array_name(inner(), 1)
            case Element.ARRAY:
                name = array_name(inner(), min(numbers.take(), _MAX_NESTING))
                for _ in ("sizes", "lower bounds"):
                    for _ in range(numbers.take()):
                        numbers.take()
                return name
            case Element.PTR | Element.BYREF:
                return inner() + ("*" if element == Element.PTR else "&")
            case Element.FNPTR:
                numbers.take()
                return f"delegate*<{','.join([inner() for _ in range(numbers.take() + 1)])}>"
        if element in _MODIFIERS:
            numbers.take()
            return inner()
        if element not in _SIMPLE:
            raise _damaged(f"a signature has a type of the unknown kind {element:#x}")
        return _SIMPLE[element]

    @cached_property
    def _variables(self) -> dict[int, list[str]]:
        """The names of generic parameters, by twice the row of their class, or of their method plus one."""
        table = self._metadata.table(_GENERIC_PARAM)
        names: dict[int, list[str]] = {}
        for row in range(1, table.rows + 1):
            names.setdefault(table.cell(row, 2), []).append(self._metadata.text(table.cell(row, 3)))
        return names


def _damaged(cause: str) -> MemscopeError:
    return MemscopeError(Code.INVALID_IMAGE, f"An image's metadata is damaged: {cause}.")
