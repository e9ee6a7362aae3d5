"""Finds where one build of Mono keeps things.

Most places are read from its accessors. The others are searched for in classes whose contents are well known.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import count, islice
from typing import TypeVar

from memscope_mcp._contrib.managed.accessors import Slot, accessors_of, slot_of
from memscope_mcp._contrib.managed.classes import Element
from memscope_mcp._contrib.managed.search import TimeLimit
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.plugins.runtime import Module, TargetView, cached

_T = TypeVar("_T")
_CLASS_SIZE, _IMAGE_SIZE, _DOMAIN_SIZE = 0x200, 0x1000, 0x400  # no build's are larger
_MAX_ASSEMBLIES = 1 << 14
_MAX_FIELDS = 256  # of a well-known class


class MonoLayout:
    """A `Slot` or an offset is named after Mono's own field. Raises if Mono is starting, or is not understood."""

    def __init__(self, view: TargetView, module: Module) -> None:
        self.module = module
        self.accessors = accessors_of(view, module, module.name)
        self._limit = TimeLimit(view, f"the layout of {module.name}")
        self._view = view
        self._word = view.pointer_size
        self._read_some = cached(view.read_some)  # the searches read the same pages again and again
        self._read_accessors()
        self._read_globals()
        self._check_classes()
        self._find_vtables()
        self.vtable_initialised = self._find_initialised()
        self._find_class_cache()
        self._find_fields()
        self._find_assemblies()
        self._find_domains_vtables()
        self._read_some = view.read_some
        slots = [slot for name, slot in vars(self).items() if name.startswith("class_") and isinstance(slot, Slot)]
        self.class_size = max(
            self.class_type + 2 * self._word, *(slot.end for slot in slots if slot != self.class_next)
        )

    def _read_accessors(self) -> None:
        field, formula = self.accessors.field, self.accessors.formula
        self.class_name = field("mono_class_get_name")
        self.class_namespace = field("mono_class_get_namespace")
        self.class_parent = field("mono_class_get_parent")
        self.class_image = field("mono_class_get_image")
        self.class_nested_in = field("mono_class_get_nesting_type")
        self.class_element = field("mono_class_get_element_class")
        self.class_rank = field("mono_class_get_rank")
        self.class_token = field("mono_class_get_type_token")
        self.class_instance_size = field("mono_class_instance_size")
        self.class_type = self.accessors.part("mono_class_get_type")
        self.type_element = field("mono_type_get_type")
        self.field_name = field("mono_field_get_name")
        self.field_type = field("mono_field_get_type")
        self.field_parent = field("mono_field_get_parent")
        self.field_offset = field("mono_field_get_offset")
        self.assembly_image = field("mono_assembly_get_image")
        self.image_name = field("mono_image_get_name")
        self.image_guid = field("mono_image_get_guid")
        self.static_data = formula("mono_vtable_get_static_field_data")

    def _read_globals(self) -> None:
        def variable(name: str) -> int:
            if not (value := self.accessors.formula(f"mono_get_{name}").value(self._view.read)):
                raise self._starting()
            return value

        self.root_domain, self.corlib = variable("root_domain"), variable("corlib")
        self.object_class, self.string_class = variable("object_class"), variable("string_class")
        self.enum_class, self.int32_class = variable("enum_class"), variable("int32_class")
        self.exception_class, self.thread_class = variable("exception_class"), variable("thread_class")
        self.value_type_class = self._get(self.class_parent, self.enum_class)

    def _check_classes(self) -> None:
        if self._view.is_dump and not self._read_some(self._get(self.class_name, self.object_class), 1):
            detail = "This dump lacks the assemblies that Mono had mapped, and with them the names of all classes."
            hint = "Put those of the same build beside it, or in MEMSCOPE_SYMBOL_PATH, and attach again."
            raise MemscopeError(Code.UNSUPPORTED_TARGET, detail, hint=hint)
        expected = {
            self.object_class: ("Object", 0, Element.OBJECT),
            self.string_class: ("String", self.object_class, Element.STRING),
            self.int32_class: ("Int32", self.value_type_class, Element.I4),
        }
        for address, (name, parent, element) in expected.items():
            found = None
            with suppress(MemscopeError):
                found = (
                    self._view.text(self._get(self.class_namespace, address)),
                    self._view.text(self._get(self.class_name, address)),
                    self._get(self.class_parent, address),
                    self._get(self.type_element, address + self.class_type),
                    self._get(self.class_image, address),
                    self._get(self.class_element, address),
                    self._get(self.class_rank, address) or self._get(self.class_nested_in, address),
                )
            if found != ("System", name, parent, element, self.corlib, address, 0):
                seen = f"is named {found[0]}.{found[1]}, with other contents" if found else "cannot be read"
                raise self.accessors.refusal(f"with these places, the class System.{name} {seen}")

    def _find_vtables(self) -> None:
        """A class points to a count and a vtable for each domain. A vtable begins with its class."""

        def domain_offset(slot: Slot) -> tuple[Slot, Slot] | None:
            vtable = self._pointer(self._get(slot, self.string_class) + self._word)
            if self._pointer(vtable) != self.string_class:
                return None
            self._string_vtable = vtable
            domains = (each for each in self._slots(8 * self._word) if self._get(each, vtable) == self.root_domain)
            return next(((slot, domain) for domain in domains), None)

        # Strings are the first objects that a runtime makes.
        if not (found := self._first(domain_offset, self._slots(_CLASS_SIZE))):
            cause = "System.String has no vtable, so the runtime may also be still starting"
            raise self.accessors.refusal(cause)
        self.class_vtables, self.vtable_domain = found
        self.accessors.found["a class's vtables"] = self.class_vtables
        if self._get(self.class_instance_size, self.object_class) != 2 * self._word:
            raise self.accessors.refusal("with these places, a System.Object is not two pointers long")

    def _find_initialised(self) -> Slot | None:
        """The function that runs a static constructor first looks whether it has run. That is a byte or a bit."""
        with suppress(MemscopeError):
            slots = list(filter(None, map(slot_of, self.accessors.follow("mono_runtime_class_init").loads)))
            small = [slot for slot in slots if slot.bits <= 8]
            bits = [slot for slot in small[1:2] if slot.bits == 1 and slot.offset == small[0].offset]
            for slot in bits or small[:1]:
                if self._get(slot, self._string_vtable) == 1:
                    return slot
        return None

    def _find_class_cache(self) -> None:
        """An image's hash table of classes has three functions, two counts and the buckets. The third finds a link."""

        def link(slot: Slot) -> tuple[int, Slot] | None:
            table = self.corlib + slot.offset
            functions = [self._pointer(table + index * self._word) for index in range(3)]
            if not all(0 <= function - self.module.base < self.module.size for function in functions[1:]):
                return None
            link = Slot(self.accessors.part(functions[2]), 8 * self._word)
            size, buckets = self._get(Slot(3 * self._word, 32), table), self._pointer(table + 3 * self._word + 8)
            first = self._read(buckets, min(size, 64) * self._word)
            heads = filter(None, (each.within(first) for each in self._slots(len(first))))
            owners = {(self._get(self.class_image, head), self._get(self.class_token, head) >> 24) for head in heads}
            return (slot.offset + 3 * self._word, link) if owners == {(self.corlib, 2)} else None

        self.image_classes, self.class_next = self._search("an image's classes", link, self._slots(_IMAGE_SIZE))

    def _find_fields(self) -> None:
        """Each field names its class. System.String has several, and begins with its length."""
        word = self._word
        least = max(slot.end for slot in (self.field_name, self.field_type, self.field_parent, self.field_offset))

        def has_length(slot: Slot) -> Slot | None:
            first = self._get(slot, self.string_class)
            is_own = self._get(self.field_parent, first) == self.string_class
            return slot if is_own and self._view.text(self._get(self.field_name, first)).isidentifier() else None

        self.class_fields = self._search("a class's fields", has_length, self._slots(_CLASS_SIZE))
        first = self._get(self.class_fields, self.string_class)
        sizes = range(least + -least % word, 16 * word, word)
        self.field_size: int = self._search(
            "a field's size", lambda size: self._count_fields(self.string_class, size) > 1 and size, sizes
        )
        offsets = (self._get(self.field_offset, first + index * self.field_size) for index in count())
        if not {2 * word, 2 * word + 4} <= set(islice(offsets, self._count_fields(self.string_class, self.field_size))):
            raise self.accessors.refusal("with these places, a System.String lacks its length or its characters")
        known = (self.string_class, self.exception_class, self.thread_class, self.int32_class)
        counts = {each: number for each in known if (number := self._count_fields(each, self.field_size))}
        counts[self.object_class] = 0
        self.class_field_count: Slot = self._search(
            "a class's count of fields",
            lambda slot: (all(self._get(slot, each) == number for each, number in counts.items()) and slot) or None,
            (Slot(offset, 32) for offset in range(0, _CLASS_SIZE, 4)),
        )

    def _count_fields(self, owner: int, size: int) -> int:
        data = self._view.read_some(self._get(self.class_fields, owner), _MAX_FIELDS * size)
        number = 0
        while self.field_parent.within(data, number * size) == owner:
            name = self._view.read_some(self.field_name.within(data, number * size), 3).partition(b"\0")[0]
            if not re.fullmatch(rb"[\w<>]+", name):  # whatever follows the fields may point to the class too
                break
            number += 1
        return number

    def _find_assemblies(self) -> None:
        def has_corlib(variable: int) -> int | None:
            return variable if self.corlib in self.images(variable) else None

        self.assemblies = self._search("the assemblies", has_corlib, self.accessors.variables("mono_assembly_foreach"))

    def images(self, variable: int) -> Iterator[int]:
        """Yield the image of each assembly in the list that a variable points to, the newest first."""
        node = self._pointer(variable)
        seen: set[int] = set()
        while node:
            if node in seen or len(seen) > _MAX_ASSEMBLIES:
                raise MemscopeError(Code.INVALID_IMAGE, "Mono's list of assemblies leads in a circle. It is damaged.")
            seen.add(node)
            data = self._read(node, 2 * self._word)
            assembly, node = (slot.within(data) for slot in self._slots(len(data)))
            yield self._get(self.assembly_image, assembly)

    def _find_domains_vtables(self) -> None:
        """A domain, or from Mono 6.13 its memory manager, has an array of its vtables. Old versions have none."""

        def is_array(way: tuple[Slot, ...]) -> tuple[Slot, ...] | None:
            array = self.root_domain
            for slot in way:
                array = self._get(slot, array)
            length = min(self._get(Slot(self._word, 32), array), 64)
            data = self._read(self._pointer(array), length * self._word)
            vtables = [slot.within(data) for slot in self._slots(len(data))]
            if self._string_vtable not in vtables or len(vtables) < 2:
                return None
            return way if all(self._get(self.vtable_domain, each) == self.root_domain for each in vtables) else None

        direct = [(slot,) for slot in self._slots(_DOMAIN_SIZE)]
        indirect = ((*way, slot) for way in direct for slot in self._slots(32 * self._word))
        self.domain_vtables = self._first(is_array, direct) or self._first(is_array, indirect)

    def _get(self, slot: Slot, address: int) -> int:
        return slot.at(self._read, address)

    def _pointer(self, address: int) -> int:
        return int.from_bytes(self._read(address, self._word), "little")

    def _read(self, address: int, size: int) -> bytes:
        """A search tries many stray pointers, and the view takes long to explain each failure."""
        if len(data := self._read_some(address, size)) < size:
            raise MemscopeError(Code.READ_ERROR, f"Cannot read 0x{address:X}.")
        return data

    def _slots(self, size: int) -> list[Slot]:
        return [Slot(offset, 8 * self._word) for offset in range(0, size, self._word)]

    def _first(self, test: Callable[..., _T | None], candidates: Iterable[object]) -> _T | None:
        for candidate in self._limit.over(candidates):
            with suppress(MemscopeError):
                if found := test(candidate):
                    return found
        return None

    def _search(self, what: str, test: Callable[..., _T | None], candidates: Iterable[object]) -> _T:
        if not (found := self._first(test, candidates)):
            raise self.accessors.refusal(f"no place fits {what}")
        if isinstance(found, Slot):
            self.accessors.found[what] = found
        return found

    def _starting(self) -> MemscopeError:
        detail = f"{self.module.name} is loaded, but Mono is still starting, or has ended: it has no core classes."
        return MemscopeError(Code.INVALID_STATE, detail, hint="Ask again in a moment.")
