"""The Mono runtime of one target. It is looked for when it is first asked about, since it may load after the attach."""

import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from memscope_mcp._contrib.managed.classes import Layout, ManagedClass, Runtime
from memscope_mcp._contrib.mono.classes import Classes
from memscope_mcp._contrib.mono.layout import MonoLayout
from memscope_mcp._contrib.mono.loaded import Census, Loaded, damaged
from memscope_mcp._contrib.mono.pages import Pages
from memscope_mcp._contrib.mono.statics import StaticPlaces
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.plugins.runtime import Module, TargetView

_SIGN = "mono_get_root_domain"  # what every build exports
_TRIES = 3  # the program may be changing a table while it is read
_LONGEST_TRUST = 0.005  # seconds for which a look at what is loaded counts, so that a listing need not repeat it
_RETRY_AFTER = 0.5  # seconds for which a failure answers those who only ask in passing
_MOST_UNREADABLE = 1000  # among the classes that are new at one look
_COLLECTORS_MARKS = 6  # in an object's first word, while SGen has pinned it


class MonoRuntime(Runtime):
    label = "mono"

    def __init__(self, view: TargetView) -> None:
        self.view = view
        self.pointer_size = view.pointer_size
        self._lock = threading.RLock()
        self._modules: tuple[Module, ...] | None = None
        self._module: Module | None = None
        self._current: Known | None = None
        self._failed_until = 0.0

    @property
    def layout(self) -> MonoLayout:
        """Raises `NOT_FOUND` without a runtime, and other errors for one that is starting or not understood."""
        return self.current().layout

    def is_ready(self) -> bool:
        """Return whether there is a runtime that can be read. This is quick, and never raises."""
        if time.monotonic() < self._failed_until or not self.module():
            return False
        try:
            self.current()
        except MemscopeError:
            self._failed_until = time.monotonic() + _RETRY_AFTER
            return False
        return True

    def module(self) -> Module | None:
        """Return the program or the library that is the runtime."""
        with self._lock:
            if (modules := self.view.modules()) is not self._modules and self._module not in modules:
                # A program that has the runtime linked in may have any name.
                likely = [each for each in modules if "mono" in each.name.casefold()] + list(modules[:1])
                self._module = next((each for each in likely if self.view.export(each, _SIGN)), None)
                self._current = None
            self._modules = modules
            return self._module

    def current(self) -> "Known":
        """Return what is loaded now. It is another object once anything has been unloaded."""
        with self._lock:
            if self._current and time.monotonic() < self._current.good_until:
                return self._current
            if not (module := self.module()):
                raise MemscopeError(Code.NOT_FOUND, f"This program has no Mono runtime: no module exports {_SIGN}.")
            known = self._current = self._current or Known(self.view, MonoLayout(self.view, module))
            for tries_left in reversed(range(_TRIES)):
                try:
                    if known.update():
                        break
                except MemscopeError as error:
                    if not tries_left and error.error is Code.READ_ERROR:
                        detail = f"Mono's metadata is damaged, or is not in this dump. {error.detail}"
                        raise MemscopeError(Code.INVALID_IMAGE, detail) from None
                    if not tries_left or error.error not in (Code.READ_ERROR, Code.INVALID_IMAGE):
                        raise
                known = self._current = Known(self.view, known.layout)
            else:
                known.update()
            self._failed_until = 0.0
            return known

    def classes(self) -> Sequence[ManagedClass]:
        with self._lock:
            return self.current().listed

    def class_at(self, address: int) -> ManagedClass:
        return self.current().classes.at(address)

    def class_of_object(self, address: int) -> ManagedClass | None:
        if not self.is_ready():
            return None
        word = self.view.read_some(address, self.pointer_size) if address % 4 == 0 else b""
        return self.class_of_vtable(int.from_bytes(word, "little") & ~_COLLECTORS_MARKS)

    def class_of_vtable(self, vtable: int) -> ManagedClass | None:
        """Return the class whose vtable is at an address, if one is."""
        known = self.current()
        if found := known.by_vtable.get(vtable):
            return found
        if known.layout.vtable_domain.at(self.view.read_some, vtable) in known.census.domains:
            with suppress(MemscopeError):
                address = self.view.pointer(vtable)
                if vtable in known.loaded.vtables_of(address).values():
                    return known.classes.at(address)
        return None

    def vtables_of(self, found: ManagedClass) -> dict[int, int]:
        """Return a class's vtables by the ids of their domains. Each of its objects begins with one."""
        return self.current().loaded.vtables_of(found.address)

    def instance_size(self, found: ManagedClass) -> int | None:
        return self.current().classes.instance_size(found)

    def layout_of(self, found: ManagedClass) -> Layout | None:
        return self.current().classes.layout_of(found)

    def static_data(self, found: ManagedClass) -> Mapping[int, int]:
        known, read, places = self.current(), self.view.read, {}
        has_run = known.layout.vtable_initialised
        for number, vtable in known.loaded.vtables_of(found.address).items():
            if not has_run or has_run.at(read, vtable) or not known.classes.has_static_constructor(found):
                places[number] = known.layout.static_data.value(read, [vtable])
        return places

    def statics_near(self, addresses: range) -> list[tuple[int, ManagedClass]]:
        with self._lock:
            return self.current().statics.near(addresses) if self.is_ready() else []

    def unlisted_class(self, name: str) -> ManagedClass | None:
        return self.current().classes.by_name.get(name)

    def is_declared(self, name: str) -> bool:
        known = self.current()
        return any(name in known.classes.metadata(image).class_names for image in known.census.images)


class Known:
    """The classes that have been seen. It can take in new ones, but not forget any."""

    def __init__(self, view: TargetView, layout: MonoLayout) -> None:
        self.layout = layout
        self.loaded = Loaded(view, layout)
        self.classes = Classes(view, layout)
        self.census = Census({}, {})
        self.listed: list[ManagedClass] = []
        self.by_vtable: dict[int, ManagedClass] = {}
        self.statics = StaticPlaces(view, layout, self.by_vtable)
        self.good_until = 0.0
        self._view = view
        self._defined: dict[int, list[int]] = {}  # by image
        self._unfinished: list[int] = []  # classes that were still being loaded, or never will be

    def update(self) -> bool:
        """Take in what has been loaded since the last time. Return False if anything has been unloaded."""
        start = time.monotonic()
        census = self.loaded.census()
        if census != self.census or any(map(self._finished, self._unfinished)):
            pages = Pages(self._view)  # younger than the census, so they have all that it lists
            if not self._take_images(census, pages) or not self._take_vtables(census):
                return False
            defined = {each: self._finished(each, pages) for image in census.images for each in self._defined[image]}
            self._unfinished = [address for address, found in defined.items() if not found]
            self.listed = list(dict.fromkeys([*filter(None, defined.values()), *self.by_vtable.values()]))
            self.census = census
        now = time.monotonic()
        self.good_until = now + min(10 * (now - start), _LONGEST_TRUST)
        return True

    def _finished(self, address: int, pages: Pages | None = None) -> ManagedClass | None:
        try:
            return self.classes.at(address, pages=pages)
        except MemscopeError as error:
            if error.error is not Code.INVALID_STATE:
                raise
            return None

    def _take_images(self, census: Census, pages: Pages) -> bool:
        for image, earlier in self.census.images.items():
            if image not in census.images or census.images[image].guid != earlier.guid:
                return False
        for image, state in census.images.items():
            if state != self.census.images.get(image):
                addresses = self.loaded.classes_in(state, pages)
                if not set(self._defined.get(image, ())) <= set(addresses):
                    return False
                self._defined[image] = addresses
        return True

    def _take_vtables(self, census: Census) -> bool:
        """Generic instances and arrays belong to no image, so they are found by their vtables."""
        if not all(domain in census.domains for domain in self.census.domains):
            return False
        unreadable = 0
        for domain, vtables in census.domains.items():
            earlier = self.census.domains.get(domain, b"")
            if not vtables.startswith(earlier):
                return False
            for vtable in self.loaded.pointers(vtables[len(earlier) :]):
                self._view.check()
                address = self._view.pointer(vtable)
                try:
                    self.by_vtable[vtable] = self.classes.at(address)
                except MemscopeError:  # one that is nested too deeply to be named must not hide all others
                    unreadable += 1
                    if unreadable > _MOST_UNREADABLE:
                        raise damaged(f"more than {_MOST_UNREADABLE} vtables lead to no class") from None
        return True
