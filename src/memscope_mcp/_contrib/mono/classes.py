"""Reads Mono's classes, types and fields. It keeps what it has read, so it is replaced when anything is unloaded."""

from typing import NamedTuple

from memscope_mcp._contrib.managed.classes import (
    KEYWORDS,
    LITERAL,
    STATIC,
    Element,
    Layout,
    ManagedClass,
    ManagedField,
    Signature,
    array_name,
    generic_name,
)
from memscope_mcp._contrib.mono.layout import MonoLayout
from memscope_mcp._contrib.mono.metadata import FIELD, METHOD_DEF, Metadata
from memscope_mcp._contrib.mono.pages import MAX_NAME, Pages
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.plugins.runtime import TargetView

_MAX_NESTING = 48  # of generic arguments, arrays and outer classes
_MAX_FIELDS = 1 << 16
_MAX_ARGUMENTS = 256
_OTHER_NAMES: dict[int, str] = {
    Element.VAR: "T",
    Element.MVAR: "T",
    Element.FNPTR: "void*",
    Element.TYPEDBYREF: "TypedReference",
}
_ENUM_SIZES = dict(enumerate((1, 2, 1, 1, 2, 2, 4, 4, 8, 8), Element.BOOLEAN))


class Origin(NamedTuple):
    """Where a class is defined. For a generic instance, this is about the class that it is made of."""

    definition: int
    image: int
    token: int


class Classes:
    def __init__(self, view: TargetView, layout: MonoLayout) -> None:
        self.by_name: dict[str, ManagedClass] = {}  # the generic instances and arrays that have been met
        self._view = view
        self._layout = layout
        self._word = view.pointer_size
        self._direct = Pages(view, keep=False)
        self._sizes: dict[int, int] = {}  # as they were when each class was read
        self._known: dict[int, ManagedClass] = {}
        self._origins: dict[int, Origin] = {}
        self._assemblies: dict[int, str] = {}
        self._metadata: dict[int, Metadata] = {}

    def at(self, address: int, nesting: int = 0, pages: Pages | None = None) -> ManagedClass:
        if address not in self._known:
            self._known.setdefault(address, self._read_class(address, nesting + 1, pages or self._direct))
        return self._known[address]

    def origin(self, found: ManagedClass) -> Origin:
        self.at(found.address)  # the record may be from before something was unloaded
        return self._origins[found.address]

    def assembly_name(self, image: int) -> str:
        if image not in self._assemblies:
            name = self._layout.image_name.at(self._view.read, image)
            self._assemblies[image] = self._view.text(name) if name else "unnamed"
        return self._assemblies[image]

    def metadata(self, image: int) -> Metadata:
        if image not in self._metadata:
            self._metadata[image] = Metadata(self._view, self._layout, image)
        return self._metadata[image]

    def signature(self, address: int, nesting: int = 0) -> Signature:
        """Return what the `MonoType` at an address stands for."""
        return self._signature(self._view.read(address, 2 * self._word), nesting + 1)

    def instance_size(self, found: ManagedClass) -> int | None:
        """Mono seldom lays out an enum, since it needs only the number in it."""
        if found.is_enum:
            return 2 * self._word + _ENUM_SIZES.get(self._number_in(found).element, self._word)
        if found.item:
            return 4 * self._word
        if found.address == self.origin(found).definition and "`" in found.name:
            return None
        size = self._sizes[found.address] or self._layout.class_instance_size.at(self._view.read, found.address)
        return size if size >= 2 * self._word else None

    def layout_of(self, found: ManagedClass) -> Layout | None:
        if not (size := self.instance_size(found)):
            return None
        fields = [] if found.item else self._enum_fields(found) if found.is_enum else self._fields(found)
        return None if fields is None else Layout(size, fields)

    def has_static_constructor(self, found: ManagedClass) -> bool:
        _, image, token = self.origin(found)
        metadata = self.metadata(image)
        names = (metadata.table(METHOD_DEF).cell(row, 3) for row in metadata.members(token, METHOD_DEF))
        return any(metadata.text(name) == ".cctor" for name in names)

    def _read_class(self, address: int, nesting: int, pages: Pages) -> ManagedClass:
        layout = self._layout
        _check_nesting(nesting)
        data = pages.read(address, layout.class_size)
        if not layout.class_element.within(data):  # Mono lists a class at once, and sets this after its bases and names
            raise MemscopeError(Code.INVALID_STATE, f"The class at 0x{address:X} is being loaded, or failed to.")
        own_type = data[layout.class_type : layout.class_type + 2 * self._word]
        element, parent = layout.type_element.within(own_type), layout.class_parent.within(data)
        is_enum = parent == layout.enum_class
        is_value = is_enum or (parent == layout.value_type_class and address != layout.enum_class)
        origin = Origin(address, layout.class_image.within(data), layout.class_token.within(data))
        item, rank = None, layout.class_rank.within(data)
        if rank:
            item = self.signature(layout.class_element.within(data) + layout.class_type, nesting)
            name = array_name(item.name, rank)
        elif element == Element.GENERICINST:
            definition, name, _ = self._generic(self._pointer(own_type), nesting)
            origin, element = self.origin(definition), Element.VALUETYPE if is_value else Element.CLASS
        else:
            outer, name = layout.class_nested_in.within(data), pages.text(layout.class_name.within(data))
            prefix = self.at(outer, nesting, pages).name if outer else pages.text(layout.class_namespace.within(data))
            name = f"{prefix}.{name}" if prefix else name
        self._origins[address], self._sizes[address] = origin, layout.class_instance_size.within(data)
        assembly = self.assembly_name(origin.image)
        found = ManagedClass(address, name, assembly, parent, element, is_value, is_enum, item, rank)
        if origin.definition != address:
            self.by_name[name] = found
        return found

    def _signature(self, data: bytes, nesting: int) -> Signature:
        layout, element, target = self._layout, self._layout.type_element.within(data), self._pointer(data)
        _check_nesting(nesting)
        if element in KEYWORDS:
            known: dict[int, int] = {Element.STRING: layout.string_class, Element.OBJECT: layout.object_class}
            return Signature(element, KEYWORDS[element], known.get(element, 0))
        if element in (Element.CLASS, Element.VALUETYPE):
            return Signature(element, self.at(target, nesting).name, target)
        if element == Element.GENERICINST:
            definition, name, address = self._generic(target, nesting)
            if address and definition.is_value:
                self.at(address, nesting)  # so that it can be asked for by name
            return Signature(Element.VALUETYPE if definition.is_value else Element.CLASS, name, address)
        if element in (Element.SZARRAY, Element.ARRAY):
            rank = 1
            if element == Element.ARRAY:
                target, rank = self._view.pointer(target), self._view.number(target + self._word, 1)
            return Signature(element, array_name(self.signature(target + layout.class_type, nesting).name, rank))
        if element == Element.PTR:
            return Signature(element, f"{self.signature(target, nesting).name}*")
        if element not in _OTHER_NAMES:
            raise _damaged(f"a type is of the unknown kind {element:#x}")
        return Signature(element, _OTHER_NAMES[element])

    def _generic(self, address: int, nesting: int) -> tuple[ManagedClass, str, int]:
        """Return the definition, the name and the class, if it is loaded, of a `MonoGenericClass`."""
        data = self._view.read(address, 5 * self._word)
        definition, arguments, instance = (self._pointer(data, index) for index in (0, 1, 4))
        if instance and self._view.pointer(instance + self._layout.class_type) != address:
            raise _damaged(f"the generic class at 0x{address:X} does not fit together")
        names, found = self.arguments(arguments, nesting), self.at(definition, nesting)
        return found, generic_name(found.name, names), instance

    def arguments(self, address: int, nesting: int = 0) -> list[str]:
        """Return the names of the types in a `MonoGenericInst`."""
        count = self._view.number(address + 4, 4) % (1 << 22)
        if not 0 < count <= _MAX_ARGUMENTS:
            raise _damaged(f"the generic arguments at 0x{address:X} do not fit together")
        types = self._view.read(address + 8, count * self._word)
        names = []
        for index in range(count):
            names.append(self.signature(self._pointer(types, index), nesting).name)
            if sum(map(len, names)) > MAX_NAME:
                raise _damaged(f"a generic class's name is longer than {MAX_NAME} characters")
        return names

    def _fields(self, found: ManagedClass) -> list[ManagedField] | None:
        """Mono makes a class's fields first, and gives them types and offsets only when it needs those."""
        layout, view, origin = self._layout, self._view, self.origin(found)
        count = layout.class_field_count.at(view.read, origin.definition)
        if count > _MAX_FIELDS:
            raise _damaged(f"{found.name} claims {count} fields")
        if not (first := layout.class_fields.at(view.read, found.address)):
            return None if count else []
        data, fields = view.read(first, count * layout.field_size), []
        for index in range(count):
            view.check()
            start = index * layout.field_size
            if not (type_address := layout.field_type.within(data, start)):
                return None
            if layout.field_parent.within(data, start) != found.address:
                raise _damaged(f"a field of {found.name} belongs to another class")
            type_data = view.read(type_address, 2 * self._word)
            attributes, offset = self._pointer(type_data, 1), layout.field_offset.within(data, start)
            offset = -1 if offset >> 31 else offset
            if not attributes & STATIC and offset < 2 * self._word:
                return None
            name, signature = self._direct.text(layout.field_name.within(data, start)), self._signature(type_data, 0)
            field = ManagedField(name, signature, offset, bool(attributes & STATIC), bool(attributes & LITERAL))
            fields.append(field._replace(constant=self._constant(origin, index)) if field.is_constant else field)
        return fields

    def _constant(self, origin: Origin, index: int) -> int | float | str | None:
        metadata = self.metadata(origin.image)
        rows = metadata.members(origin.token, FIELD)
        return metadata.constant(rows[index]) if index < len(rows) else None

    def _enum_fields(self, found: ManagedClass) -> list[ManagedField]:
        _, image, token = self.origin(found)
        metadata, own = self.metadata(image), Signature(Element.VALUETYPE, found.name, found.address)
        fields = [ManagedField("value__", self._number_in(found), 2 * self._word)]
        for row in metadata.members(token, FIELD):
            if (value := metadata.constant(row)) is not None:
                fields.append(
                    ManagedField(metadata.text(metadata.table(FIELD).cell(row, 1)), own, 0, True, True, value)
                )
        return fields

    def _number_in(self, enum: ManagedClass) -> Signature:
        number = self._layout.class_element.at(self._view.read, self.origin(enum).definition)
        return self.signature(number + self._layout.class_type)

    def _pointer(self, data: bytes, index: int = 0) -> int:
        return int.from_bytes(data[index * self._word : (index + 1) * self._word], "little")


def _check_nesting(nesting: int) -> None:
    if nesting > _MAX_NESTING:
        raise _damaged(f"a class contains itself, or is nested more than {_MAX_NESTING} deep")


def _damaged(cause: str) -> MemscopeError:
    return MemscopeError(Code.INVALID_IMAGE, f"Mono's metadata is damaged: {cause}.")
