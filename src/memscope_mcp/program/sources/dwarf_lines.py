"""Lines from DWARF, which ELF modules have, and the PE modules that MinGW builds."""

from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.formats.dwarf.locator import Location, Locator
from memscope_mcp.program.images import Images
from memscope_mcp.program.names.file_search import THEN_REFRESH
from memscope_mcp.program.sources.dwarf_files import DwarfFile, dwarf_of
from memscope_mcp.program.sources.places import SourcePlace
from memscope_mcp.settings import Settings
from memscope_mcp.target.process import Module

if TYPE_CHECKING:
    from memscope_mcp.formats.dwarf.locals import LocalFinder
    from memscope_mcp.formats.locals import Scopes

_SCOPES_KEPT = 1024  # threads and recursion repeat the same few places


class DwarfLines:
    """A `ModuleLines`."""

    def __init__(self, module: Module, file: DwarfFile) -> None:
        self._module = module
        self._file = file
        self._locator = Locator(file.units)
        self._known_scopes = lru_cache(_SCOPES_KEPT)(self._scopes_at)
        file.units.sections.unpack_in_background(("info", "abbrev", "line"))  # the large ones that any address needs

    def at(self, offset: int) -> list[SourcePlace]:
        try:
            location = self._locator.at(self._file.link_base + offset)
        except MemscopeError as error:
            detail = f"Cannot use the DWARF of {self._module.name} in {self._file.path or 'its file'}: {error}."
            hint = f"Install or build that file again. {THEN_REFRESH}"
            raise MemscopeError(Code.INVALID_IMAGE, detail, hint=hint) from None
        if not location:
            return []
        places, line, note = [], location.line, self._note(location)
        for name, call in location.calls:
            places.append(SourcePlace(line.file, line.line, name, note))
            line = call
        return [*places, SourcePlace(line.file, line.line, None, note)]

    def scopes_at(self, offset: int) -> "Scopes | None":
        return self._known_scopes(offset)

    def _scopes_at(self, offset: int) -> "Scopes | None":
        address = self._file.link_base + offset
        calls = self._locator.calls_at(address)
        return self._locals.at(calls, address) if calls else None

    @cached_property
    def _locals(self) -> "LocalFinder":
        from memscope_mcp.formats.dwarf.locals import LocalFinder  # a plain stack need not wait for it

        return LocalFinder(self._file.link_base)

    def _note(self, location: Location) -> str:
        name, notes = self._module.name, []
        if location.is_split:
            notes.append(f"Inlined calls are missing: {name} has them in .dwo files. Build it without -gsplit-dwarf.")
        if location.lacks_shared_file:
            notes.append(
                f"Inlined calls or folders are missing: {name} has them in {self._file.shared_name}, and no such file "
                f"of its build was found. Install it, or put it in MEMSCOPE_SYMBOL_PATH. {THEN_REFRESH}"
            )
        return " ".join(notes)


def open_dwarf(images: Images, module: Module, settings: Settings) -> DwarfLines | None:
    file = dwarf_of(images, module, settings)
    return DwarfLines(module, file) if file else None
