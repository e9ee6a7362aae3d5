"""Reads an Il2CppType into a shape, which is equal for all the copies that the runtime has of one type."""

from typing import NamedTuple

from memscope_mcp._contrib.il2cpp.layout import Build
from memscope_mcp._contrib.il2cpp.metadata import IS_VALUE_TYPE, NONE, damaged
from memscope_mcp._contrib.managed.classes import KEYWORDS, Element, array_name, generic_name
from memscope_mcp.plugins.runtime import U8, U16, U32, TargetView, Word, cached, layout_of

_MAX_DEPTH = 32
_MAX_ARGUMENTS = 64
_MAX_NAME = 4096
_SYSTEM_NAMES = "Void Boolean Char SByte Byte Int16 UInt16 Int32 UInt32 Int64 UInt64 Single Double String"
_SYSTEM_CLASSES = {
    **dict(enumerate(_SYSTEM_NAMES.split(), Element.VOID)),
    Element.TYPEDBYREF: "TypedReference",
    Element.I: "IntPtr",
    Element.U: "UIntPtr",
    Element.OBJECT: "Object",
}
_ELEMENTS = {f"System.{name}": element for element, name in _SYSTEM_CLASSES.items() if element in KEYWORDS}


class TypeRecord(NamedTuple):
    data: Word  # by the element: a class's index or handle, or the address of another record
    attributes: U16
    element: U8
    bits: U8


class GenericClass(NamedTuple):
    definition: Word  # an index in version 24, and later the address of a type
    arguments: Word
    method_arguments: Word
    made: Word


class ArgumentList(NamedTuple):
    length: U32
    types: Word


class Shape(NamedTuple):
    """`element` is CLASS for whatever has a definition, also a number or a struct."""

    element: int
    number: int  # of the definition or of the generic parameter, or an array's rank
    parts: tuple["Shape", ...] = ()  # the generic arguments, or what an array holds or a pointer points to

    @property
    def is_array(self) -> bool:
        return self.element in (Element.SZARRAY, Element.ARRAY)

    @property
    def is_open(self) -> bool:
        return self.element in (Element.VAR, Element.MVAR) or any(part.is_open for part in self.parts)


class Shapes:
    def __init__(self, view: TargetView, build: Build) -> None:
        self.generic_classes: dict[Shape, set[int]] = {}  # the addresses of those that have been seen
        self._view = view
        self._metadata = build.metadata
        self._registration = build.registration
        self._module = build.module
        self._read_library = cached(view.read_some)  # its types no longer change once the runtime has started
        # `Object` is followed by its form as a reference, which differs in that bit alone.
        self._by_reference = self._type(build.root + build.own_type + 2 * view.pointer_size).bits
        self._shapes: dict[int, Shape] = {}
        self._definition_names: dict[int, str] = {}
        self._names: dict[Shape, str] = {}

    def of_index(self, index: int) -> Shape:
        return self.at(self._type_address(index))

    def attributes_of(self, index: int) -> int:
        return self._type(self._type_address(index)).attributes

    def is_by_reference(self, index: int) -> bool:
        return bool(self._type(self._type_address(index)).bits & self._by_reference)

    def at(self, address: int, depth: int = 0) -> Shape:
        if address not in self._shapes:
            if depth > _MAX_DEPTH:
                raise damaged(f"the type at {address:#x} contains itself")
            shape = self._parsed(self._type(address), depth + 1)
            self.name(shape)  # refuses one that is made of too many parts, before it becomes a part itself
            self._shapes[address] = shape
        return self._shapes[address]

    def generic(self, address: int, depth: int = 0) -> Shape:
        """Return the shape of an Il2CppGenericClass."""
        layout = layout_of(GenericClass, self._view.arch)
        record = layout.unpack(self.read(address, layout.size))
        if self._metadata.version == 24:
            definition = record.definition & 0xFFFFFFFF
        else:
            definition = self._definition_of(self._type(record.definition))
        shape = Shape(Element.CLASS, definition, self.arguments(record.arguments, depth))
        self.generic_classes.setdefault(shape, set()).add(address)
        return shape

    def arguments(self, address: int, depth: int = 0) -> tuple[Shape, ...]:
        layout = layout_of(ArgumentList, self._view.arch)
        count, types = layout.unpack(self.read(address, layout.size))
        if not 0 < count <= _MAX_ARGUMENTS:
            raise damaged(f"a generic class has {count} arguments")
        return tuple(self.at(self.entry(types, number), depth) for number in range(count))

    def filled(self, shape: Shape, arguments: tuple[Shape, ...]) -> Shape:
        """Return a shape with a class's generic arguments in place of its parameters."""
        if shape.element == Element.VAR:
            position = self._metadata.generic_parameters[shape.number].number
            return arguments[position] if position < len(arguments) else shape
        return shape._replace(parts=tuple(self.filled(part, arguments) for part in shape.parts))

    def entry(self, table: int, index: int) -> int:
        """Return a pointer from one of the library's tables."""
        width = self._view.pointer_size
        return int.from_bytes(self.read(table + index * width, width), "little")

    def read(self, address: int, size: int) -> bytes:
        """Read exactly `size` bytes, and remember those of the library."""
        if self._module.base <= address < self._module.end_exclusive:
            data = self._read_library(address, size)
            if len(data) == size:
                return data
        return self._view.read(address, size)

    def element_of(self, shape: Shape) -> int:
        """Return the element that stands for a shape in a `Signature`."""
        if shape.element != Element.CLASS:
            return shape.element
        name = self._definition_name(shape.number)
        if name in _ELEMENTS and shape.number == self._metadata.system_class(name.removeprefix("System.")):
            return _ELEMENTS[name]
        is_value = self._metadata.definitions[shape.number].bits & IS_VALUE_TYPE
        return Element.VALUETYPE if is_value else Element.CLASS

    def name(self, shape: Shape) -> str:
        """Return the name that a shape has as a part of another, such as `int`."""
        return KEYWORDS.get(self.element_of(shape)) or self.full_name(shape)

    def full_name(self, shape: Shape) -> str:
        if shape not in self._names:
            if len(name := self._spelled(shape)) > _MAX_NAME:
                raise damaged(f"the name {name[:80]}... has no end")
            self._names[shape] = name
        return self._names[shape]

    def _spelled(self, shape: Shape) -> str:
        parts = [self.name(part) for part in shape.parts]
        if shape.element == Element.CLASS:
            name = self._definition_name(shape.number)
            return generic_name(name, parts) if parts else name
        if shape.is_array:
            return array_name(parts[0], shape.number)
        if shape.element in (Element.VAR, Element.MVAR):
            return self._metadata.text(self._metadata.generic_parameters[shape.number].name)
        return f"{parts[0]}*" if parts else "void*"

    def _definition_name(self, number: int, depth: int = 0) -> str:
        if number not in self._definition_names:
            definition = self._metadata.definitions[number]
            name = self._metadata.text(definition.name)
            if depth > _MAX_DEPTH:
                raise damaged(f"the class {name} is nested in itself")
            if definition.outer == NONE:
                prefix = self._metadata.text(definition.namespace)
            else:
                outer = self._definition_of(self._type(self._type_address(definition.outer)))
                prefix = self._definition_name(outer, depth + 1)
            self._definition_names[number] = f"{prefix}.{name}" if prefix else name
        return self._definition_names[number]

    def _parsed(self, record: TypeRecord, depth: int) -> Shape:
        element, data = record.element, record.data
        if element == Element.GENERICINST:
            return self.generic(data, depth)
        if element == Element.SZARRAY:
            return Shape(element, 1, (self.at(data, depth),))
        if element == Element.ARRAY:
            rank = self.read(data + self._view.pointer_size, 1)[0]
            return Shape(element, rank, (self.at(self.entry(data, 0), depth),))
        if element == Element.PTR:
            return Shape(element, 0, (self.at(data, depth),))
        if element == Element.FNPTR:
            return Shape(element, 0)
        if element in (Element.VAR, Element.MVAR):
            is_index = self._metadata.version == 24
            return Shape(element, data & 0xFFFFFFFF if is_index else self._metadata.generic_parameters.index_at(data))
        return Shape(Element.CLASS, self._definition_of(record))

    def _definition_of(self, record: TypeRecord) -> int:
        if record.element in _SYSTEM_CLASSES:
            return self._metadata.system_class(_SYSTEM_CLASSES[record.element])
        if record.element not in (Element.CLASS, Element.VALUETYPE):
            raise damaged(f"a type is of the kind {record.element:#x}")
        if self._metadata.version == 24:
            return record.data & 0xFFFFFFFF
        return self._metadata.definitions.index_at(record.data)

    def _type_address(self, index: int) -> int:
        if not 0 <= index < self._registration.type_count:
            raise damaged(f"it refers to number {index} of its {self._registration.type_count} types")
        return self.entry(self._registration.types, index)

    def _type(self, address: int) -> TypeRecord:
        layout = layout_of(TypeRecord, self._view.arch)
        return layout.unpack(self.read(address, layout.size))
