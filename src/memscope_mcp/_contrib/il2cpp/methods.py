"""The code of every method. It is all compiled ahead of time, and the library has a table for each assembly."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from memscope_mcp._contrib.il2cpp.classes import Classes
from memscope_mcp._contrib.il2cpp.metadata import CORE_LIBRARY, NONE, damaged
from memscope_mcp._contrib.il2cpp.shapes import Shape
from memscope_mcp._contrib.il2cpp.tables import CodeRegistration, LibraryData
from memscope_mcp._contrib.managed.classes import Element
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.plugins.runtime import I32, U32, NamedCode, TargetView, Word, layout_of

_ROW = 0xFFFFFF  # of a token: the method's number in its assembly, from 1
_MAX_METHODS = 1 << 22
_SHARED = re.compile(r" or \d+ other methods?$")


class CodeModule(NamedTuple):
    """The start of Il2CppCodeGenModule."""

    name: Word
    method_count: U32
    methods: Word


class Method(NamedTuple):
    """Il2CppMethodSpec: a definition, and the numbers of its class's and its own lists of generic arguments."""

    definition: I32
    class_arguments: I32 = NONE
    own_arguments: I32 = NONE


class Methods:
    def __init__(self, view: TargetView, classes: Classes) -> None:
        self._view = view
        self._shapes = classes.shapes
        self._metadata = classes.build.metadata
        self._tables = classes.build.registration
        self._module = classes.build.module
        data = LibraryData(view, self._module)
        if not (found := data.code_registration(len(self._metadata.images), CORE_LIBRARY.encode())):
            detail = f"{self._module.name} has no table of its assemblies' code, so its methods cannot be named."
            raise MemscopeError(Code.UNSUPPORTED_TARGET, detail)
        self._code = dict([*self._plain_code(found[1]), *self._generic_code(found[0])])
        self._by_start: dict[int, list[Method]] = {}
        for method, start in self._code.items():
            if data.holds(start):
                self._by_start.setdefault(start, []).append(method)
        self._starts = sorted(self._by_start)
        self._named: dict[int, NamedCode] = {}
        self._overloads: dict[int, Counter[str]] = {}

    def code_at(self, address: int) -> NamedCode | None:
        """Return the method around an address. Its name says so if the linker has given others the same code."""
        if not (position := bisect_right(self._starts, address)):
            return None
        start = self._starts[position - 1]
        if start not in self._named:
            end = min([self._view.function_end(start), *self._starts[position : position + 1]])
            first, *others = self._by_start[start]
            note = f" or {len(others)} other method{'s' if others[1:] else ''}" if others else ""
            self._named[start] = NamedCode(self.name_of(first) + note, start, max(1, end - start))
        return self._named[start] if address < start + self._named[start].size else None

    def names_at(self, address: int) -> list[str]:
        code = self.code_at(address)
        return [self.name_of(method) for method in self._by_start[code.start]] if code else []

    def named(self, owner: Shape, name: str) -> dict[str, int]:
        """Return the code, or 0, of each method of a class that a name can mean. It may lack the parameters."""
        wanted, found = _SHARED.sub("", name).replace(" ", ""), {}
        definition = self._metadata.definitions[owner.number]
        for index in range(definition.first_method, definition.first_method + definition.method_count):
            if wanted.startswith(self._metadata.text(self._metadata.methods[index].name).replace(" ", "")):
                for method in self._instances.get(index) or [Method(index)]:
                    plain = self._own_name(method).replace(" ", "")
                    forms = (plain, plain + self._parameters(method), plain.partition("<")[0])
                    if wanted in forms and self._owner(method) == owner:
                        found[self.name_of(method)] = self._code.get(method, 0)
        return found

    def all(self) -> Iterator[NamedCode]:
        for start, methods in self._by_start.items():
            self._view.check()
            for method in methods:
                yield NamedCode(self.name_of(method), start, 0)

    def name_of(self, method: Method) -> str:
        """Return `Class::Method`, with the types of its parameters if it is overloaded."""
        record = self._metadata.methods[method.definition]
        if record.owner not in self._overloads:
            owner = self._metadata.definitions[record.owner]
            siblings = range(owner.first_method, owner.first_method + owner.method_count)
            self._overloads[record.owner] = Counter(self._text_of(index) for index in siblings)
        is_overloaded = self._overloads[record.owner][self._text_of(method.definition)] > 1
        name = f"{self._shapes.full_name(self._owner(method))}::{self._own_name(method)}"
        return name + self._parameters(method) if is_overloaded else name

    def _text_of(self, definition: int) -> str:
        return self._metadata.text(self._metadata.methods[definition].name)

    def _owner(self, method: Method) -> Shape:
        owner = self._metadata.methods[method.definition].owner
        return Shape(Element.CLASS, owner, self._arguments(method.class_arguments))

    def _own_name(self, method: Method) -> str:
        arguments = ",".join(map(self._shapes.name, self._arguments(method.own_arguments)))
        return self._text_of(method.definition) + (f"<{arguments}>" if arguments else "")

    def _parameters(self, method: Method) -> str:
        record, names = self._metadata.methods[method.definition], []
        for index in range(record.first_parameter, record.first_parameter + record.parameter_count):
            own_type = self._metadata.parameters[index].type
            shape = self._shapes.filled(self._shapes.of_index(own_type), self._arguments(method.class_arguments))
            names.append(self._shapes.name(shape) + ("&" if self._shapes.is_by_reference(own_type) else ""))
        return f"({','.join(names)})"

    def _arguments(self, number: int) -> tuple[Shape, ...]:
        if number == NONE:
            return ()
        if not 0 <= number < self._tables.argument_list_count:
            raise damaged(f"a method has the list of arguments number {number}")
        return self._shapes.arguments(self._shapes.entry(self._tables.argument_lists, number))

    @cached_property
    def _instances(self) -> dict[int, list[Method]]:
        """The compiled forms of each generic method, and of each method of a generic class."""
        instances: dict[int, list[Method]] = {}
        for method in self._code:
            if method != Method(method.definition):
                instances.setdefault(method.definition, []).append(method)
        return instances

    def _plain_code(self, modules: list[int]) -> Iterator[tuple[Method, int]]:
        layout, code_by_name = layout_of(CodeModule, self._view.arch), {}
        for address in modules:
            module = layout.unpack(self._view.read(address, layout.size))
            code_by_name[self._view.text(module.name)] = self._pointers(module.methods, module.method_count)
        methods = self._metadata.methods.all()
        for image in self._metadata.images.all():
            code = code_by_name.get(self._metadata.text(image.name), [])
            for number in range(image.first_class, image.first_class + image.class_count):
                self._view.check()
                owner = self._metadata.definitions[number]
                own = methods[owner.first_method : owner.first_method + owner.method_count]
                for index, method in enumerate(own, owner.first_method):
                    if method.owner != number or not 0 < method.token & _ROW <= len(code):
                        raise damaged(f"method number {index} is not in the table of its class or its assembly")
                    yield Method(index), code[(method.token & _ROW) - 1]

    def _generic_code(self, registration: CodeRegistration) -> Iterator[tuple[Method, int]]:
        """A row of the table begins with the numbers of a `Method` and of its code. Some versions add two, some one."""
        tables, layout = self._tables, layout_of(Method)
        code = self._pointers(registration.generic_code, registration.generic_code_count)
        count, spec_count = _checked(tables.generic_method_count), _checked(tables.method_spec_count)
        if not count:
            return
        specs = list(layout.unpack_all(self._view.read(tables.method_specs, spec_count * layout.size)))
        for row_size in (4, 3):
            data = self._view.read_some(tables.generic_methods, 4 * row_size * count)
            numbers = memoryview(data[: len(data) // 4 * 4]).cast("i")
            rows = dict(zip(numbers[::row_size], numbers[1::row_size], strict=False))
            if len(rows) == count and all(
                0 <= spec < spec_count and NONE <= at < len(code) for spec, at in rows.items()
            ):
                yield from ((specs[spec], code[at]) for spec, at in rows.items() if at != NONE)
                return
        raise damaged("its table of generic methods fits no known form")

    def _pointers(self, table: int, count: int) -> list[int]:
        data = self._view.read(table, _checked(count) * self._view.pointer_size) if count else b""
        return [pointer for (pointer,) in self._view.arch.pointer.iter_unpack(data)]


def _checked(count: int) -> int:
    if count > _MAX_METHODS:
        raise damaged(f"a table would have {count} methods")
    return count
