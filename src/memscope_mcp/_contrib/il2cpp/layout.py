"""Finds where IL2CPP keeps things, from its exported accessors, and checks that on `Object` and `String`."""

from typing import NamedTuple

from memscope_mcp._contrib.il2cpp.metadata import VERSIONS, Metadata, version_in
from memscope_mcp._contrib.il2cpp.tables import LibraryData, Registration
from memscope_mcp._contrib.managed.accessors import Slot, accessors_of
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.plugins.runtime import Module, TargetView

_WELL_KNOWN_CLASSES = 24  # `Object` and `String` are among the first that follow the core library in il2cpp_defaults
_CLASS_WORDS = 40  # an Il2CppClass has all its pointers among these


class Slots(NamedTuple):
    """The places in an Il2CppClass, and then in a FieldInfo."""

    name: Slot
    namespace: Slot
    image: Slot
    parent: Slot
    element_class: Slot
    instance_size: Slot
    static_data: Slot
    field_name: Slot
    field_type: Slot
    field_owner: Slot
    field_offset: Slot


_ACCESSORS = (
    "class_get_name",
    "class_get_namespace",
    "class_get_image",
    "class_get_parent",
    "class_get_element_class",
    "class_instance_size",
    "class_get_static_field_data",
    "field_get_name",
    "field_get_type",
    "field_get_parent",
    "field_get_offset",
)


class Build(NamedTuple):
    """All that has been found of one program's IL2CPP."""

    module: Module
    slots: Slots
    own_type: int  # the offset of a class's Il2CppType
    itself: int  # that of its pointer to itself
    fields: int  # that of its pointer to its FieldInfos
    metadata: Metadata
    registration: Registration
    class_table: int  # has the class of each definition, once that is made
    root: int  # the class `Object`
    string: int


class BuildFinder:
    def __init__(self, view: TargetView, module: Module) -> None:
        self._view = view
        self._module = module
        self._accessors = accessors_of(view, module, f"the IL2CPP in {module.name}")
        self._refusal = self._accessors.refusal
        self._slots = Slots(*(self._accessors.field(f"il2cpp_{name}") for name in _ACCESSORS))

    def find(self) -> Build:
        """Raises `INVALID_STATE` while the runtime is starting, and `UNSUPPORTED_TARGET` for an unknown layout."""
        own_type = self._accessors.part("il2cpp_class_get_type")
        root, string = self._well_known_classes()
        data = LibraryData(self._view, self._module)
        start = data.metadata_before(self._slots.name.at(self._view.read, root))
        if start is None:
            raise self._refusal("no header of global-metadata.dat lies before the names of its classes")
        version = self._accessors.found["metadata of version"] = version_in(self._view.read(start, 8))
        if version not in VERSIONS:
            raise self._refusal(f"only the metadata of versions {', '.join(map(str, VERSIONS))} is understood")
        try:
            metadata = Metadata(self._view, start)
            indices = {metadata.system_class("Object"): root, metadata.system_class("String"): string}
        except MemscopeError as error:
            raise self._refusal(error.detail.rstrip(".")) from None
        if not (registration := data.registration(len(metadata.definitions))):
            raise self._refusal(f"it has no table of the sizes of {len(metadata.definitions)} classes")
        if not (class_table := data.table_with(indices, start)):
            raise self._refusal("it has no table of classes with Object and String in their places")
        self._check_sizes(registration, indices)
        own = ({offset for offset, word in self._words_of(made) if word == made} for made in (root, string))
        itself = max(set.intersection(*own), default=self._slots.element_class.offset)
        if itself == self._slots.element_class.offset:
            raise self._refusal("its classes have no pointers to themselves")
        fields = self._fields_offset(string)
        return Build(
            self._module, self._slots, own_type, itself, fields, metadata, registration, class_table, root, string
        )

    def _well_known_classes(self) -> tuple[int, int]:
        view, slots = self._view, self._slots
        variable = self._accessors.formula("il2cpp_get_corlib").load
        if not variable or variable.address.terms:
            raise self._refusal("il2cpp_get_corlib reads no variable")
        corlib, *candidates = (word for _, word in self._words_of(variable.address.constant, _WELL_KNOWN_CLASSES))
        classes = {self._system_name(candidate): candidate for candidate in reversed(candidates)}
        if not corlib or not any(candidates) or ("Object" in classes and "String" not in classes):
            raise _starting()
        if "Object" not in classes:
            raise self._refusal("none of its well-known classes has the name System.Object there")
        root, string = classes["Object"], classes["String"]
        found = (slots.image.at(view.read, root), slots.parent.at(view.read, root), slots.parent.at(view.read, string))
        if found != (corlib, 0, root) or slots.element_class.at(view.read, root) != root:
            raise self._refusal("the assembly or the bases of Object and String are not there")
        return root, string

    def _system_name(self, candidate: int) -> str | None:
        try:
            namespace, name = (
                self._view.text(slot.at(self._view.read, candidate))
                for slot in (self._slots.namespace, self._slots.name)
            )
        except MemscopeError:
            return None
        return name if namespace == "System" else None

    def _check_sizes(self, registration: Registration, classes: dict[int, int]) -> None:
        view = self._view
        for index, address in classes.items():
            declared = view.number(view.pointer(registration.sizes + index * view.pointer_size), 4)
            if declared != self._slots.instance_size.at(view.read, address):
                raise self._refusal("the sizes of Object and String are not those in its tables")

    def _fields_offset(self, string: int) -> int:
        """No accessor simply returns a class's fields, so look for the pointer to the first field of `String`."""
        slots, header = self._slots, 2 * self._view.pointer_size
        for offset, word in self._words_of(string):
            field = self._view.read_some(word, 4 * self._view.pointer_size + 8)
            if slots.field_owner.within(field) == string and slots.field_offset.within(field) == header:
                return offset
        if not slots.static_data.at(self._view.read, string):
            raise _starting()
        raise self._refusal("String has no field that follows its header")

    def _words_of(self, address: int, count: int = _CLASS_WORDS) -> list[tuple[int, int]]:
        width = self._view.pointer_size
        data = self._view.read(address, count * width)
        return [(at, int.from_bytes(data[at : at + width], "little")) for at in range(0, len(data), width)]


def _starting() -> MemscopeError:
    detail = "IL2CPP is still starting: it has not made its first classes yet."
    return MemscopeError(Code.INVALID_STATE, detail, hint="Ask again in a moment.")
