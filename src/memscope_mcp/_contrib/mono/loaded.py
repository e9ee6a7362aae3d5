"""Lists what Mono has loaded at this moment: images and their classes, domains and their vtables."""

import struct
from typing import NamedTuple

from memscope_mcp._contrib.managed.search import TimeLimit
from memscope_mcp._contrib.mono.layout import MonoLayout
from memscope_mcp._contrib.mono.pages import Pages
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.plugins.runtime import TargetView

_MAX_ENTRIES = 1 << 20  # of one table


class ImageState(NamedTuple):
    """While it stays the same, so do the image's classes. An image that takes another's place has its own guid."""

    guid: bytes
    entries: int
    buckets: bytes


class Census(NamedTuple):
    images: dict[int, ImageState]  # by address, in the order of loading
    domains: dict[int, bytes]  # by address, the array of its vtables


class Loaded:
    def __init__(self, view: TargetView, layout: MonoLayout) -> None:
        self._view = view
        self._layout = layout
        self._word = view.pointer_size

    def census(self) -> Census:
        images = reversed(list(self._layout.images(self._layout.assemblies)))
        return Census(
            {image: self._state_of(image) for image in images},
            {domain: self._vtables_in(domain) for domain in self.domains().values()},
        )

    def domains(self) -> dict[int, int]:
        """Return each domain's address by its id. Every one has strings."""
        vtables = self.vtables_of(self._layout.string_class)
        return {number: self._layout.vtable_domain.at(self._view.read, vtable) for number, vtable in vtables.items()}

    def vtables_of(self, address: int) -> dict[int, int]:
        """Return a class's vtables, each by the id of its domain."""
        if not (info := self._layout.class_vtables.at(self._view.read, address)):
            return {}
        highest = self._view.number(info, 2)
        vtables = self.pointers(self._view.read(info + self._word, (highest + 1) * self._word))
        return {number: vtable for number, vtable in enumerate(vtables) if vtable}

    def classes_in(self, state: ImageState, pages: Pages) -> list[int]:
        """Return the classes that an image defines and has loaded."""
        limit = TimeLimit(self._view, "the classes of an assembly")
        found: dict[int, None] = {}
        for address in self.pointers(state.buckets):
            while address:
                limit.check()
                if address in found or len(found) > _MAX_ENTRIES:
                    raise damaged("its links lead in a circle")
                found[address] = None
                address = self._layout.class_next.at(pages.read, address)
        if len(found) < state.entries:
            raise damaged(f"it counts {state.entries}, and its links lead to {len(found)}")
        return list(found)

    def pointers(self, data: bytes) -> tuple[int, ...]:
        return struct.unpack(f"<{len(data) // self._word}{'Q' if self._word == 8 else 'I'}", data)

    def _state_of(self, image: int) -> ImageState:
        table = self._view.read(image + self._layout.image_classes, 8 + self._word)
        size, count = struct.unpack_from("<II", table)
        guid = self._view.read_some(self._layout.image_guid.at(self._view.read, image), 36)
        return ImageState(guid, count, self._array(int.from_bytes(table[8:], "little"), size))

    def _vtables_in(self, domain: int) -> bytes:
        array = domain
        for slot in self._layout.domain_vtables or ():
            array = array and slot.at(self._view.read, array)
        if array in (0, domain):
            return b""
        header = self._view.read(array, self._word + 4)
        start, length = (int.from_bytes(part, "little") for part in (header[:-4], header[-4:]))
        return self._array(start, length)

    def _array(self, address: int, length: int) -> bytes:
        if length > _MAX_ENTRIES:
            raise damaged(f"it claims {length} entries")
        return self._view.read(address, length * self._word) if length else b""


def damaged(cause: str) -> MemscopeError:
    return MemscopeError(Code.INVALID_IMAGE, f"One of Mono's tables of classes is damaged: {cause}.")
