"""Turns addresses into lines of source. Each module's debug information is opened when it is first asked about."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from memscope_mcp.address import hex_address
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.images import Images
from memscope_mcp.program.loaded import LoadedModules
from memscope_mcp.program.sources.places import ModuleLines, SourcePlace
from memscope_mcp.settings import Settings
from memscope_mcp.target.process import Module

if TYPE_CHECKING:
    from memscope_mcp.formats.locals import Scopes

# Opens one kind of debug information. It returns None if the module shows no sign of that kind, and raises a
# `MemscopeError`, with the way out as its `hint`, if the module should have some and none can be used.
_Opener = Callable[[Images, Module, Settings], ModuleLines | None]


def _openers() -> list[_Opener]:
    """Import the readers, for which start-up need not wait."""
    from memscope_mcp.program.sources.dwarf_lines import open_dwarf
    from memscope_mcp.program.sources.pdb_lines import open_pdb

    return [open_dwarf, open_pdb]


class Sources:
    """Any thread may use it."""

    def __init__(self, loaded: LoadedModules, settings: Settings) -> None:
        self._loaded = loaded
        self._settings = settings
        self._lock = threading.Lock()

    def prepare(self, module: Module) -> None:
        """Open a module's debug information ahead of its use. What is compressed is unpacked in the background."""
        images = self._loaded.current().images
        with self._lock:
            if images.snapshot.find_by_address(module.base) == module:
                self._kinds_of(images, module)

    def at(self, address: int) -> list[SourcePlace]:
        """Return the line of an address, and then that of each inlined call that it lies in, innermost first.

        Raises `INVALID_ADDRESS` outside modules, `NOT_FOUND` if no debug information covers the address, and
        `INVALID_IMAGE` if it is damaged.
        """
        images = self._loaded.current().images
        if not (module := images.snapshot.find_by_address(address)):
            raise MemscopeError(Code.INVALID_ADDRESS, f"{hex_address(address)} is in no module, so it has no source.")
        with self._lock:
            kinds = self._kinds_of(images, module)
            for kind in kinds:
                if not isinstance(kind, MemscopeError) and (places := kind.at(address - module.base)):
                    return places
        raise _not_covered(images, module, address, kinds)

    def scopes_at(self, address: int) -> "Scopes | None":
        """Return the arguments and local variables at an address, or None. Raises `INVALID_IMAGE` for damaged data."""
        images = self._loaded.current().images
        if not (module := images.snapshot.find_by_address(address)):
            return None
        with self._lock:
            for kind in self._kinds_of(images, module):
                try:
                    if not isinstance(kind, MemscopeError) and (scopes := kind.scopes_at(address - module.base)):
                        return scopes
                except MemscopeError as error:
                    detail = f"Cannot use the debug information of {module.name}: {error}."
                    raise MemscopeError(Code.INVALID_IMAGE, detail) from None
        return None

    def _kinds_of(self, images: Images, module: Module) -> list[ModuleLines | MemscopeError]:
        """Return each kind of debug information that the module has, or why it cannot be used."""
        cache: dict[Module, list[ModuleLines | MemscopeError]] = images.facts.cache("sources")
        if module not in cache:
            images.facts.note_use(module)
            kinds: list[ModuleLines | MemscopeError] = []
            for opener in _openers():
                try:
                    if lines := opener(images, module, self._settings):
                        kinds.append(lines)
                except MemscopeError as error:
                    if error.error is Code.TARGET_EXITED:
                        raise
                    kinds.append(error.recoded(error.error))  # without its traceback, which holds on to files' bytes
            cache[module] = kinds
        return cache[module]


def _not_covered(
    images: Images, module: Module, address: int, kinds: list[ModuleLines | MemscopeError]
) -> MemscopeError:
    if failures := [kind for kind in kinds if isinstance(kind, MemscopeError)]:
        causes = dict.fromkeys(error.detail for error in failures)  # all kinds need the same headers
        return MemscopeError(failures[0].error, " ".join(causes), **failures[0].extra)
    if not kinds:
        hint = "Build it with debug information (-g, or /Zi and /DEBUG), and do not strip it."
        return MemscopeError(Code.NOT_FOUND, f"{module.name} has no debug information.", hint=hint)
    is_code = images.code_around(module, address)
    cause = "it is padding, or code that was built without any" if is_code else "it is not code"
    detail = f"The debug information has no line for {images.snapshot.describe(address)}: {cause}."
    return MemscopeError(Code.NOT_FOUND, detail)
