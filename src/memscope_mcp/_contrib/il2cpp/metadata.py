"""global-metadata.dat, in the program's memory. It names every class, field and method, and never changes."""

from functools import cached_property
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.plugins.runtime import I32, U16, U32, At, TargetView, layout_of

MAGIC = (0xFAB11BAF).to_bytes(4, "little")
VERSIONS = (24, 27, 29, 31)
CORE_LIBRARY = "mscorlib.dll"
NONE = -1  # in place of an index

_MAX_SECTION = 64 << 20
_MAX_NAME = 4096
_Record = TypeVar("_Record", bound=tuple[Any, ...])


class Section(NamedTuple):
    offset: U32
    size: U32


# The places of the sections in the header, which begins with the magic number and the version.
_SECTIONS = {
    "strings": 0x18,
    "methods": 0x30,
    "default values": 0x40,
    "default data": 0x48,
    "parameters": 0x58,
    "fields": 0x60,
    "generic parameters": 0x68,
    "generic containers": 0x78,
    "classes": 0xA0,
    "images": 0xA8,
}
_HEADER_SIZE = 0xB0


class Definition(NamedTuple):
    """Il2CppTypeDefinition. `type`, `outer`, `parent` and `element` are indices of the library's table of types."""

    name: I32
    namespace: I32
    type: I32
    outer: I32
    parent: I32
    element: I32
    generic_container: I32
    first_field: Annotated[I32, At(0x20)]
    first_method: I32
    method_count: Annotated[U16, At(0x40)]
    field_count: Annotated[U16, At(0x44)]
    bits: Annotated[U32, At(0x50)]
    token: U32


class Definition24(NamedTuple):
    """The same in version 24, which has one more index after `type`."""

    name: I32
    namespace: I32
    type: I32
    outer: Annotated[I32, At(0x10)]
    parent: I32
    element: I32
    generic_container: I32
    first_field: Annotated[I32, At(0x24)]
    first_method: I32
    method_count: Annotated[U16, At(0x44)]
    field_count: Annotated[U16, At(0x48)]
    bits: Annotated[U32, At(0x54)]
    token: U32


IS_VALUE_TYPE, IS_ENUM, HAS_STATIC_CONSTRUCTOR = 1, 2, 8  # a definition's `bits`


class Method(NamedTuple):
    name: I32
    owner: I32
    first_parameter: Annotated[I32, At(0x0C)]
    token: Annotated[U32, At(0x14)]
    parameter_count: Annotated[U16, At(0x1E)]


class Method31(NamedTuple):
    """The same in version 31, which has a token for the returned value."""

    name: I32
    owner: I32
    first_parameter: Annotated[I32, At(0x10)]
    token: Annotated[U32, At(0x18)]
    parameter_count: Annotated[U16, At(0x22)]


class Field(NamedTuple):
    name: I32
    type: I32
    token: U32


class Parameter(NamedTuple):
    name: I32
    token: U32
    type: I32


class DefaultValue(NamedTuple):
    field: I32
    type: I32
    data: I32


class GenericParameter(NamedTuple):
    container: I32
    name: I32
    number: Annotated[U16, At(0x0C)]
    flags: U16


class GenericContainer(NamedTuple):
    owner: I32
    parameter_count: I32
    is_method: I32
    first_parameter: I32


class Image(NamedTuple):
    name: I32
    first_class: Annotated[I32, At(0x08)]
    class_count: U32
    attribute_count: Annotated[U32, At(0x24)]


def damaged(what: str) -> MemscopeError:
    return MemscopeError(Code.INVALID_IMAGE, f"IL2CPP's metadata is damaged: {what}.")


class Table(Generic[_Record]):
    """The records of one section, which is read when the first is wanted."""

    def __init__(self, view: TargetView, noun: str, span: Section, record: type[_Record]) -> None:
        self._view = view
        self._noun = noun
        self._span = span
        self._layout = layout_of(record)
        self._count, rest = divmod(span.size, self._layout.size)
        if rest:
            raise damaged(f"its {noun} take {span.size} bytes, and each should take {self._layout.size}")

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> _Record:
        if not 0 <= index < self._count:
            raise damaged(f"it refers to number {index} of its {self._count} {self._noun}")
        return self._layout.unpack(self._data, index * self._layout.size)

    def all(self) -> list[_Record]:
        return list(self._layout.unpack_all(self._data))

    def index_at(self, address: int) -> int:
        """Return the index of the record that a handle points to."""
        index, rest = divmod(address - self._span.offset, self._layout.size)
        if rest or not 0 <= index < self._count:
            raise damaged(f"{address:#x} is not one of its {self._noun}")
        return index

    @cached_property
    def _data(self) -> bytes:
        return self._view.read(*self._span) if self._count else b""


class Metadata:
    def __init__(self, view: TargetView, address: int) -> None:
        header = view.read(address, _HEADER_SIZE)
        self._view = view
        self.version = version_in(header)
        self._spans: dict[str, Section] = {}
        for noun, place in _SECTIONS.items():
            offset, size = layout_of(Section).unpack(header, place)
            if size > _MAX_SECTION:
                raise damaged(f"its {noun} would take {size} bytes")
            self._spans[noun] = Section(address + offset, size)
        self.definitions: Table[Definition] = self._table("classes", Definition24 if self.version == 24 else Definition)
        self.methods: Table[Method] = self._table("methods", Method31 if self.version >= 31 else Method)
        self.fields: Table[Field] = self._table("fields", Field)
        self.parameters: Table[Parameter] = self._table("parameters", Parameter)
        self.generic_parameters: Table[GenericParameter] = self._table("generic parameters", GenericParameter)
        self.generic_containers: Table[GenericContainer] = self._table("generic containers", GenericContainer)
        self.images: Table[Image] = self._table("images", Image)

    def text(self, index: int) -> str:
        end = self._strings.find(b"\0", index, index + _MAX_NAME)
        if index < 0 or end < 0:
            raise damaged(f"no name is at {index} among its strings")
        return self._strings[index:end].decode(errors="replace")

    def image_of(self, definition: int) -> Image:
        for image in self._all_images:
            if 0 <= definition - image.first_class < image.class_count:
                return image
        raise damaged(f"no assembly has class number {definition}")

    def system_class(self, name: str) -> int:
        """Return the number of a class in the core library's namespace `System`."""
        if name not in self._system_classes:
            raise damaged(f"it has no System.{name}")
        return self._system_classes[name]

    def constant_bytes(self, field: int) -> bytes:
        """Return the first bytes of a constant's value, which are enough for a number, or none if it is null."""
        start = self._default_places.get(field, NONE)
        return self._default_data[start : start + 8] if start >= 0 else b""

    def _table(self, noun: str, record: Any) -> Table[Any]:
        return Table(self._view, noun, self._spans[noun], record)

    @cached_property
    def _strings(self) -> bytes:
        return self._view.read(*self._spans["strings"])

    @cached_property
    def _all_images(self) -> list[Image]:
        return self.images.all()

    @cached_property
    def _system_classes(self) -> dict[str, int]:
        classes = {}
        for image in self._all_images:
            if self.text(image.name) == CORE_LIBRARY:
                for index in range(image.first_class, image.first_class + image.class_count):
                    definition = self.definitions[index]
                    if self.text(definition.namespace) == "System":
                        classes[self.text(definition.name)] = index
                break
        return classes

    @cached_property
    def _default_places(self) -> dict[int, int]:
        return {value.field: value.data for value in self._table("default values", DefaultValue).all()}

    @cached_property
    def _default_data(self) -> bytes:
        return self._view.read(*self._spans["default data"])


def version_in(header: bytes) -> int:
    return int.from_bytes(header[4:8], "little")


def unpacked_integer(data: bytes, *, signed: bool) -> int:
    """Return a 32-bit constant as version 29 and later store it. Its first byte says how many it takes."""
    first = data[0]
    if first < 0x80:
        number = first
    elif first < 0xC0:
        number = int.from_bytes(data[:2], "big") & 0x3FFF
    elif first < 0xF0:
        number = int.from_bytes(data[:4], "big") & 0x1FFFFFFF
    elif first == 0xF0:
        number = int.from_bytes(data[1:5], "little")
    else:
        number = 0xFFFFFF00 | first
    if not signed:
        return number
    return -(number >> 1) - 1 if number & 1 else number >> 1
