"""Gives a runtime's classes to the core as types, and its static fields as variables."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from memscope_mcp._contrib.managed.classes import (
    KEYWORDS,
    Element,
    Layout,
    ManagedClass,
    ManagedField,
    Runtime,
    Signature,
)
from memscope_mcp._contrib.managed.names import ClassNames, as_in_csharp, fields_by_name
from memscope_mcp._contrib.managed.views import Views
from memscope_mcp.errors import Code, MemscopeError, quoted, suggestion
from memscope_mcp.plugins.types import (
    VOID,
    Base,
    Body,
    Encoding,
    Enum,
    Incomplete,
    Member,
    Opaque,
    Pointer,
    Scalar,
    Static,
    Structure,
    Type,
    TypeSource,
    Variable,
    base_type,
    pointer_to,
)

_MAX_BASES = 64
_NUMBERS: dict[int, tuple[Encoding, int]] = {  # a size of 0 is a pointer's
    Element.BOOLEAN: ("bool", 1),
    Element.CHAR: ("unsigned char", 2),
    Element.I1: ("signed", 1),
    Element.U1: ("unsigned", 1),
    Element.I2: ("signed", 2),
    Element.U2: ("unsigned", 2),
    Element.I4: ("signed", 4),
    Element.U4: ("unsigned", 4),
    Element.I8: ("signed", 8),
    Element.U8: ("unsigned", 8),
    Element.R4: ("float", 4),
    Element.R8: ("float", 8),
    Element.I: ("signed", 0),
    Element.U: ("unsigned", 0),
}
_REFERENCES = (Element.STRING, Element.CLASS, Element.ARRAY, Element.OBJECT, Element.SZARRAY)
_POINTERS = (Element.PTR, Element.BYREF, Element.FNPTR)


class ManagedTypes(TypeSource):
    """A class is a structure that begins with the object's header. A value type has none, unless it is boxed."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.views = Views(self)
        self._names = ClassNames(runtime.label, ())

    def names(self) -> Iterable[str]:
        return self.class_names().all()

    def types_named(self, name: str) -> Sequence[Type]:
        found = self.class_named(name)
        return [self.type_of(found)] if found else []

    def type_of_object(self, address: int) -> Type | None:
        found = self.runtime.class_of_object(address)
        return self.object_type(found) if found else None

    def variables_named(self, name: str) -> Sequence[Variable]:
        """Take `Class.field`, or `Class.field@N` for that in the domain N."""
        class_name, _, last = name.rpartition(".")
        if not class_name:
            return []
        if not (found := self.class_named(class_name)):
            self._refuse_short_name(class_name, last)
            return []
        field_name, _, domain = last.rpartition("@")
        if not field_name or not domain.isdecimal():
            field_name, domain = last, ""
        statics = {}
        for owner in self.lineage(found):
            for own_name, field in fields_by_name(self.layout(owner).fields).items():
                if field.is_static and field_name in (own_name, field.name):
                    address = self.static_address(owner, own_name, field, int(domain) if domain else None)
                    return [Variable(name, self.type_for(field.type), address)]
                statics[own_name] = field.is_static
        advice = " That is a field of each of its objects." if field_name in statics else ""
        advice = advice or suggestion(field_name, filter(statics.get, statics), 3)
        advice = advice or f" A method is written {found.name}::{field_name}."
        raise MemscopeError(Code.INVALID_ADDRESS, f"{found.name} has no static field {quoted(field_name)}.{advice}")

    def _refuse_short_name(self, class_name: str, field_name: str) -> None:
        """Raise for a class that lacks its namespace. A name with dots may yet be a field of a static field."""
        if "." not in class_name and (names := [name for name in self.names() if name.endswith(f".{class_name}")]):
            choices = [f"{self.runtime.label}!{name}.{field_name}" for name in sorted(names)[:20]]
            detail = f"A class's name has its namespace. Did you mean {' or '.join(choices)}?"
            raise MemscopeError(Code.INVALID_ADDRESS, detail, choices=choices)

    # Classes

    def class_names(self) -> ClassNames:
        classes, names = self.runtime.classes(), self._names
        if names.classes is not classes:
            names = self._names = ClassNames(self.runtime.label, classes)
        return names

    def class_named(self, name: str) -> ManagedClass | None:
        """Return the loaded class of a name. Raises if there are several, or if it is not loaded yet."""
        found = self.class_names().find(name) or self.runtime.unlisted_class(as_in_csharp(name))
        if not found and self.runtime.is_declared(as_in_csharp(name)):
            detail = f"The class {name} is not loaded yet: the runtime loads a class when the program first needs it."
            raise MemscopeError(Code.UNKNOWN_TYPE, detail, hint="Ask again once the program has used it.")
        return found

    def classes_fitting(self, fits: Callable[[str], bool], *, derived: bool) -> dict[ManagedClass, str]:
        """Return the classes whose names fit, and with `derived` their subclasses, each with its unique name."""
        names = self.class_names()
        wanted = {found for found in names.classes if fits(found.name) or fits(names.unique(found))}
        if wanted and derived:
            wanted |= {found for found in names.classes if not wanted.isdisjoint(self.lineage(found))}
        return {found: names.unique(found) for found in wanted}

    def lineage(self, found: ManagedClass) -> Iterator[ManagedClass]:
        """Yield a class and then each of its bases."""
        ancestor = found
        for _ in range(_MAX_BASES):
            yield ancestor
            if not ancestor.parent:
                return
            ancestor = self.runtime.class_at(ancestor.parent)
        raise MemscopeError(Code.INVALID_IMAGE, f"The bases of {found.name} lead in a circle. Its metadata is damaged.")

    def static_address(self, owner: ManagedClass, name: str, field: ManagedField, domain: int | None = None) -> int:
        """Return where a static field is now, or raise with the reason why it has no one place."""
        whole = f"{owner.name}.{name}"
        if field.is_constant:
            value = "" if field.constant is None else f" {quoted(field.constant)}"
            raise MemscopeError(Code.INVALID_ADDRESS, f"{whole} is the constant{value}, which has no address.")
        places = self.runtime.static_data(owner)
        if places and field.offset < 0:
            raise MemscopeError(Code.INVALID_ADDRESS, f"{whole} is thread-static, so it has no one address.")
        if not places or (domain is not None and domain not in places):
            where = "" if domain is None else f" in the domain {domain}"
            detail = f"The class {owner.name} is not initialised yet{where}, so its static fields have no values."
            raise MemscopeError(Code.INVALID_STATE, detail, hint="Ask again once the program has used it.")
        if domain is None and len(places) > 1:
            choices = [f"{self.runtime.label}!{self.class_names().unique(owner)}.{name}@{each}" for each in places]
            detail = f"{whole} exists once in each of {len(places)} domains: {', '.join(choices)}."
            raise MemscopeError(Code.INVALID_ADDRESS, detail, hint=f"Name one, such as {choices[0]}.", choices=choices)
        return places[min(places) if domain is None else domain] + field.offset

    # Types

    def type_of(self, found: ManagedClass) -> Type:
        """Return a class's type. It is `Incomplete`, and says why, until the runtime has laid the class out."""
        return self._built(found, boxed=False) or Incomplete(found.name, "class", lambda _: self._demand(found))

    def object_type(self, found: ManagedClass) -> Structure | Enum | None:
        """Return the type of a class's objects on the heap, where a value type is boxed."""
        return self._built(found, boxed=found.is_value)

    def type_for(self, signature: Signature) -> Type:
        """Return the type of a field or an element."""
        element, size = signature.element, self.runtime.pointer_size
        if element in _NUMBERS:
            encoding, width = _NUMBERS[element]
            return base_type(KEYWORDS[element], encoding, width or size)
        if element in _REFERENCES:
            return Pointer(
                partial(self._declared, signature), size, is_managed=True, view=partial(self.views.reference, signature)
            )
        if element in _POINTERS:
            return pointer_to(VOID, size)
        return self._declared(signature) if signature.class_address else Opaque(signature.name)

    def _declared(self, signature: Signature) -> Type:
        if not signature.class_address:
            return Incomplete(signature.name, "class")
        return self.type_of(self.runtime.class_at(signature.class_address))

    def _demand(self, found: ManagedClass) -> Structure | Enum | None:
        self.layout(found)
        return self._built(found, boxed=False)

    def layout(self, found: ManagedClass) -> Layout:
        """Return a class's size and fields, or raise `UNKNOWN_TYPE` with the reason why it has none."""
        layout: Layout | None = found.shown.get("layout") or self.runtime.layout_of(found)
        if layout:
            found.shown["layout"] = layout
            return layout
        if "`" in found.name.partition("<")[0]:
            detail = f"{found.name} is generic: only a class that is made of it, with its arguments, has a layout."
            hint = f'findTypes("{self.runtime.label}!{found.name.partition("`")[0]}<*") lists those.'
        else:
            detail = f"The class {found.name} is not initialised yet: the runtime has not laid out its fields."
            hint = "Ask again once the program has used it."
        raise MemscopeError(Code.UNKNOWN_TYPE, detail, hint=hint)

    def _built(self, found: ManagedClass, *, boxed: bool) -> Structure | Enum | None:
        key = "boxed" if boxed else "plain"
        if key not in found.shown:
            if not (size := self.runtime.instance_size(found)):
                return None
            is_enum = found.is_enum and not boxed
            found.shown[key] = self._enum(found) if is_enum else self._structure(found, size, boxed)
        built: Structure | Enum = found.shown[key]
        return built

    def _enum(self, found: ManagedClass) -> Enum:
        layout = self.layout(found)
        elements = [field.type.element for field in layout.fields if not field.is_static]
        base = self.type_for(Signature(elements[0], "")) if elements and elements[0] in _NUMBERS else None
        if not isinstance(base, Scalar):
            raise MemscopeError(Code.INVALID_IMAGE, f"The enum {found.name} holds no number. Its metadata is damaged.")
        values = {field.name: field.constant for field in layout.fields if isinstance(field.constant, int)}
        return Enum(found.name, base, values, found.assembly)

    def _structure(self, found: ManagedClass, size: int, boxed: bool) -> Structure:
        if found.is_value and not boxed:
            header = 2 * self.runtime.pointer_size
            body = partial(self._body, found, header)
            return Structure(found.name, "struct", size - header, body, found.assembly, self.views.view_of_value(found))
        body, elements = partial(self._body, found, 0), partial(self.views.elements, found)
        return Structure(found.name, "class", size, body, found.assembly, self.views.view_of(found), elements)

    def _body(self, found: ManagedClass, missing_header: int) -> Body:
        members, statics = [], []
        for name, field in fields_by_name(self.layout(found).fields).items():
            field_type = self.type_for(field.type)
            if field.is_constant:
                statics.append(Static(name, field_type, constant=field.constant))
            elif field.is_static:
                statics.append(Static(name, field_type, partial(self.static_address, found, name, field)))
            else:
                members.append(Member(name, field.offset - missing_header, field_type))
        parents = [] if found.is_value else list(self.lineage(found))[1:2]
        return Body(members, [Base(self.type_of(parent), 0) for parent in parents], statics)
