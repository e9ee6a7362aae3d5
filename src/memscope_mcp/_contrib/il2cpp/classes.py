"""The classes of one program. The metadata describes all, but only the runtime lays out those of generic classes."""

import struct
import threading
from collections.abc import Iterator
from contextlib import suppress

from memscope_mcp._contrib.il2cpp.layout import Build
from memscope_mcp._contrib.il2cpp.metadata import (
    HAS_STATIC_CONSTRUCTOR,
    IS_ENUM,
    IS_VALUE_TYPE,
    NONE,
    damaged,
    unpacked_integer,
)
from memscope_mcp._contrib.il2cpp.shapes import GenericClass, Shape, Shapes
from memscope_mcp._contrib.managed.classes import (
    LITERAL,
    STATIC,
    Element,
    Layout,
    ManagedClass,
    ManagedField,
    Signature,
)
from memscope_mcp.errors import MemscopeError
from memscope_mcp.plugins.runtime import TargetView, layout_of

_HAS_DATA_IN_METADATA = 0x100  # among a field's attributes
_MAX_GENERIC_CLASSES = 1 << 20
_MAX_OBJECT = 1 << 28
_MAX_RELATIVES = 256
_CONSTANT_CODES = dict(enumerate("?HbBhHiIqQfd", Element.BOOLEAN))  # for `struct`


class Classes:
    """A class's `address` is only its number here, since the runtime makes an Il2CppClass late, or never."""

    def __init__(self, view: TargetView, build: Build) -> None:
        self.build = build
        self.shapes = Shapes(view, build)
        self._view = view
        self._metadata = build.metadata
        self._lock = threading.RLock()
        self._numbers: dict[Shape, int] = {}
        self._shapes_by_number: dict[int, Shape] = {}
        self._records: dict[int, ManagedClass] = {}
        self._made: dict[Shape, int] = {}  # the address of each Il2CppClass that has been seen
        self._shapes_of_made: dict[int, Shape] = {}
        self._listed: list[ManagedClass] = []
        self._is_listed: set[Shape] = set()
        self._unlisted: list[Shape] = []

    def all(self) -> list[ManagedClass]:
        """Return the classes of the library's tables, and those that the runtime was seen to have added."""
        with self._lock:
            shapes = [*([] if self._listed else self._declared()), *self._unlisted]
            if new := [shape for shape in dict.fromkeys(shapes) if shape not in self._is_listed]:
                self._listed = [*self._listed, *map(self._record_of, new)]
                self._is_listed.update(new)
            self._unlisted.clear()
            return self._listed

    def numbered(self, number: int) -> ManagedClass:
        with self._lock:
            if number not in self._records:
                self._view.check()
                self._records[number] = self._described(number, self._shapes_by_number[number])
            return self._records[number]

    def shape_of(self, found: ManagedClass) -> Shape:
        return self._shapes_by_number[found.address]

    def of_made(self, address: int) -> ManagedClass | None:
        """Return the class whose Il2CppClass is at an address, or None if none is."""
        if address not in self._shapes_of_made:
            width = self._view.pointer_size
            if self._view.read_some(address + self.build.itself, width) != address.to_bytes(width, "little"):
                return None
            try:
                self._note_made(address)
            except MemscopeError:
                self._view.check()
                return None
        return self._record_of(self._shapes_of_made[address])

    def made(self, found: ManagedClass) -> int:
        """Return the address of a class's Il2CppClass, or 0 if the runtime is not known to have made it."""
        shape, view = self.shape_of(found), self._view
        if shape not in self._made:
            if shape.element == Element.CLASS and not shape.parts:
                places = [self.build.class_table + shape.number * view.pointer_size]
            else:
                offset = layout_of(GenericClass, view.arch).offsets["made"]
                places = [address + offset for address in list(self.shapes.generic_classes.get(shape, ()))]
            for address in filter(None, map(view.pointer, places)):
                self.of_made(address)
        return self._made.get(shape, 0)

    def static_data(self, found: ManagedClass) -> int:
        """Return the address of a class's static fields, or 0 until its static constructor has begun."""
        if not (made := self.made(found)):
            return 0
        slot, width = self.build.slots.static_data, self._view.pointer_size
        has_constructor = self._metadata.definitions[self.shape_of(found).number].bits & HAS_STATIC_CONSTRUCTOR
        # Three more pointers follow, and then the handle of an exception and the marks "started" and "finished".
        if has_constructor and not any(self._view.read(made + slot.offset + 4 * width, width + 8)):
            return 0
        return slot.at(self._view.read, made)

    def instance_size(self, found: ManagedClass) -> int | None:
        """Return None for a class without a layout. That of a plain class is known without reading its fields."""
        shape = self.shape_of(found)
        if not self._is_plain(shape):
            layout = self.layout(found)
            return layout.size if layout else None
        return self._declared_size(shape)

    def _declared_size(self, shape: Shape) -> int:
        place = self.shapes.entry(self.build.registration.sizes, shape.number)
        if (size := int.from_bytes(self.shapes.read(place, 4), "little")) > _MAX_OBJECT:
            raise damaged(f"{self.shapes.full_name(shape)} would have {size} bytes")
        return max(size, 2 * self._view.pointer_size)  # an interface has none

    def layout(self, found: ManagedClass) -> Layout | None:
        shape, header = self.shape_of(found), 2 * self._view.pointer_size
        if shape.is_array:
            return Layout(2 * header, ())
        if not self._is_plain(shape):
            return self._instance_layout(found, shape) if shape.element == Element.CLASS and shape.parts else None
        layout = Layout(self._declared_size(shape), self._declared_fields(shape))
        if not _is_sound(layout, header):
            raise damaged(f"the fields of {found.name} do not lie within its {layout.size} bytes")
        return layout

    def _is_plain(self, shape: Shape) -> bool:
        """Return whether it is a class or a struct that is not generic."""
        is_definition = shape.element == Element.CLASS and not shape.parts
        return is_definition and self._metadata.definitions[shape.number].generic_container == NONE

    def _declared_fields(self, shape: Shape) -> list[ManagedField]:
        definition = self._metadata.definitions[shape.number]
        offsets = self.shapes.entry(self.build.registration.offset_lists, shape.number)
        data = self.shapes.read(offsets, 4 * definition.field_count) if offsets else bytes(4 * definition.field_count)
        fields = []
        for index, offset in enumerate(memoryview(data).cast("i"), definition.first_field):
            fields.append(self._field(index, self.shapes.of_index(self._metadata.fields[index].type), offset))
        return fields

    def _instance_layout(self, found: ManagedClass, shape: Shape) -> Layout | None:
        """The runtime fills a generic class's FieldInfos bit by bit, so they count only once they all make sense."""
        view, slots = self._view, self.build.slots
        definition = self._metadata.definitions[shape.number]
        if not (made := self.made(found)):
            return None
        first, stride = view.pointer(made + self.build.fields), slots.field_offset.end + 4  # a token is the last
        if definition.field_count and not first:
            return None
        data = view.read(first, stride * definition.field_count) if definition.field_count else b""
        fields = []
        for index, start in enumerate(range(0, len(data), stride), definition.first_field):
            if slots.field_owner.within(data, start) != made or not (own_type := slots.field_type.within(data, start)):
                return None
            offset = slots.field_offset.within(data, start)
            fields.append(self._field(index, self.shapes.at(own_type), offset if offset < 1 << 31 else NONE))
        layout = Layout(slots.instance_size.at(view.read, made), fields)
        return layout if _is_sound(layout, 2 * view.pointer_size) else None

    def _field(self, index: int, shape: Shape, offset: int) -> ManagedField:
        field = self._metadata.fields[index]
        attributes = self.shapes.attributes_of(field.type)
        is_constant = bool(attributes & (LITERAL | _HAS_DATA_IN_METADATA))
        constant = self._constant(index, shape) if attributes & LITERAL else None
        name = self._metadata.text(field.name)
        return ManagedField(name, self._signature(shape), offset, bool(attributes & STATIC), is_constant, constant)

    def _constant(self, index: int, shape: Shape) -> int | float | None:
        """Return a constant's value if it is a number."""
        if shape.element == Element.CLASS and (definition := self._metadata.definitions[shape.number]).bits & IS_ENUM:
            shape = self.shapes.of_index(definition.element)
        element, data = self.shapes.element_of(shape), self._metadata.constant_bytes(index)
        if not data or element not in _CONSTANT_CODES:
            return None
        if self._metadata.version >= 29 and element in (Element.I4, Element.U4):
            return unpacked_integer(data, signed=element == Element.I4)
        number: int | float = struct.unpack_from(f"<{_CONSTANT_CODES[element]}", data.ljust(8, b"\0"))[0]
        return number

    def _declared(self) -> Iterator[Shape]:
        tables = self.build.registration
        for number in range(len(self._metadata.definitions)):
            yield Shape(Element.CLASS, number)
        if tables.generic_class_count > _MAX_GENERIC_CLASSES:
            raise damaged(f"it has {tables.generic_class_count} generic classes")
        for number in range(tables.generic_class_count):
            self._view.check()
            with suppress(MemscopeError):  # an entry may be left without a definition, for a class that was stripped
                if not (shape := self.shapes.generic(self.shapes.entry(tables.generic_classes, number))).is_open:
                    self.shapes.full_name(shape)
                    yield shape

    def _note_made(self, address: int) -> None:
        """Remember an Il2CppClass, and its bases and its element, which may be in none of the library's tables."""
        slots, waiting = self.build.slots, [address]
        with self._lock:
            for _ in range(_MAX_RELATIVES):
                if not waiting:
                    break
                if (made := waiting.pop()) and made not in self._shapes_of_made:
                    shape = self._shapes_of_made[made] = self.shapes.at(made + self.build.own_type)
                    self._made[shape] = made
                    self._unlisted.append(shape)
                    waiting += [slot.at(self._view.read, made) for slot in (slots.parent, slots.element_class)]

    def _described(self, number: int, shape: Shape) -> ManagedClass:
        name, element = self.shapes.full_name(shape), self.shapes.element_of(shape)
        if shape.is_array:
            parent = self._number_of(Shape(Element.CLASS, self._metadata.system_class("Array")))
            item = self._signature(shape.parts[0])
            return ManagedClass(number, name, "", parent, element, item=item, rank=shape.number)
        if shape.element != Element.CLASS:
            return ManagedClass(number, name, "", 0, element)
        definition, parent = self._metadata.definitions[shape.number], 0
        if definition.parent != NONE:
            parent = self._number_of(self.shapes.filled(self.shapes.of_index(definition.parent), shape.parts))
        assembly = self._metadata.text(self._metadata.image_of(shape.number).name).removesuffix(".dll")
        is_value, is_enum = bool(definition.bits & IS_VALUE_TYPE), bool(definition.bits & IS_ENUM)
        return ManagedClass(number, name, assembly, parent, element, is_value, is_enum)

    def _signature(self, shape: Shape) -> Signature:
        return Signature(self.shapes.element_of(shape), self.shapes.name(shape), self._number_of(shape))

    def _record_of(self, shape: Shape) -> ManagedClass:
        return self.numbered(self._number_of(shape))

    def _number_of(self, shape: Shape) -> int:
        with self._lock:
            number = self._numbers.setdefault(shape, len(self._numbers) + 1)
            self._shapes_by_number[number] = shape
            return number


def _is_sound(layout: Layout, header: int) -> bool:
    places = [field.offset for field in layout.fields if not field.is_static]
    return header <= layout.size <= _MAX_OBJECT and all(header <= place < layout.size for place in places)
