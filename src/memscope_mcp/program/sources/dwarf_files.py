"""Finds the file that has a module's DWARF: its own, or one that GNU tools have moved it to."""

from itertools import chain
from pathlib import Path
from typing import NamedTuple

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.formats import coff, elf
from memscope_mcp.formats.dwarf.sections import Sections
from memscope_mcp.formats.dwarf.shared_files import SharedLink
from memscope_mcp.formats.dwarf.units import Units
from memscope_mcp.formats.elf import ElfImage
from memscope_mcp.formats.image import Image, malformed
from memscope_mcp.formats.pe import CodeView, PeImage
from memscope_mcp.program.images import Images
from memscope_mcp.program.names.debug_files import DEBUG_FOLDER, DebugLink, name_by_build_id
from memscope_mcp.program.names.file_search import ANOTHER_BUILD, THEN_REFRESH, FileSearch, opened
from memscope_mcp.settings import Settings
from memscope_mcp.target.process import Module


class DwarfFile(NamedTuple):
    path: Path | None  # None for the module's own file
    units: Units
    link_base: int  # the address that DWARF has for the module's base
    shared_name: str = ""  # of the file that dwz has moved a part to


class DwarfFiles(FileSearch):
    link: DebugLink | None = None  # the debug file that the module's own names, once `find` has looked

    def find(self, image: PeImage | ElfImage) -> DwarfFile | None:
        if isinstance(image, PeImage):
            own = self._through_own_file(image, self._of_own_pe)
            return own or self._by_link(self.link, b"", self._of_pe)

        def read(file: Image, path: Path | None) -> DwarfFile | None:
            return self._of_elf(file, path, image.link_base)

        def read_own(file: Image) -> DwarfFile | None:
            self.link = DebugLink.of(elf.section_named(file, ".gnu_debuglink"))
            return read(file, None)

        build_id = image.build_id()
        found = self._through_own_file(image, read_own) or self._by_build_id(build_id, read)
        return found or self._by_link(self.link, build_id, read)

    def _of_own_pe(self, file: Image) -> DwarfFile | None:
        self.link = DebugLink.of(coff.section_named(file, ".gnu_debuglink"))
        return self._of_pe(file, None)

    def _of_pe(self, file: Image, path: Path | None) -> DwarfFile | None:
        sections = Sections.of_pe(file, self._settings.max_symbol_file)
        if not sections.has_lines:
            return None
        # In memory, the loader has replaced this base with the real one.
        return DwarfFile(path, Units(sections), PeImage(file).optional_header.image_base)

    def _of_elf(self, file: Image, path: Path | None, link_base: int) -> DwarfFile | None:
        sections = Sections.of_elf(file, self._settings.max_symbol_file)
        if not sections.has_lines:
            return None
        if not (link := SharedLink.of(file)):
            return DwarfFile(path, Units(sections), link_base)
        return DwarfFile(path, Units(sections, self._shared(link, path or self._own_path())), link_base, link.name)

    def _shared(self, link: SharedLink, linking_file: Path | None) -> Units | None:
        def read(path: Path) -> Units:
            with opened(path) as file:
                if not link.leads_to(file):
                    raise malformed(ANOTHER_BUILD)
                return Units(Sections.of_elf(file, self._settings.max_symbol_file))

        paths = chain(self._places.by_build_id(link.identity), self._places.by_shared_link(link.name, linking_file))
        return self._from_first(paths, read)


def dwarf_of(images: Images, module: Module, settings: Settings) -> DwarfFile | None:
    """Return None for a PE module that shows no sign of DWARF. Raises `NOT_FOUND` if no file has it."""
    cache: dict[Module, DwarfFile | None] = images.facts.cache("dwarf")  # lines and types share one copy
    if module not in cache:
        images.facts.note_use(module)
        cache[module] = _search(images, module, settings)
    return cache[module]


def _search(images: Images, module: Module, settings: Settings) -> DwarfFile | None:
    dump = images.target.dump
    if dump and CodeView.of(dump.code_views.get(module.base, b"")) and not images.build_of(module):
        return None  # all that the dump has of the module is the name of its PDB
    files = DwarfFiles(images.target, module, images.arch_of(module), settings)
    with images.parsed(module) as image:
        if not isinstance(image, ElfImage) and not any(image.symbol_table()):
            return None  # the names of DWARF's sections would be in that table
        if file := files.find(image):
            return file
        build_id = image.build_id() if isinstance(image, ElfImage) else b""
    if not isinstance(image, ElfImage) and not files.link and not files.problems:
        return None
    problems = f": {'; '.join(files.problems)}" if files.problems else ""
    detail = f"No debug information was found for {module.name}{problems}."
    raise MemscopeError(Code.NOT_FOUND, detail, hint=_way_out(build_id, files.link.name if files.link else ""))


def _way_out(build_id: bytes, linked_name: str) -> str:
    ways = []
    if build_id:
        path = DEBUG_FOLDER / name_by_build_id(build_id)
        ways.append(f"install its debug package (-dbg, -dbgsym or -debuginfo), which has {path}")
    if linked_name:
        ways.append(f"put {linked_name} beside it or in MEMSCOPE_SYMBOL_PATH")
    return f"Build it with -g{''.join(f', or {way}' for way in ways)}. {THEN_REFRESH}"
