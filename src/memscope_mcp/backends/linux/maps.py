"""Turns `/proc/PID/maps` into regions and modules."""

import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypeVar

from memscope_mcp.errors import MemscopeError
from memscope_mcp.formats.elf import ElfImage
from memscope_mcp.formats.image import Image
from memscope_mcp.target import (
    PAGE_SIZE,
    USER_SPACE_END,
    MemoryType,
    Module,
    Protection,
    Region,
    Span,
    State,
    Target,
    reader_at,
)

VDSO = "[vdso]"
_PROTECTIONS = {
    b"---": Protection.PAGE_NOACCESS,
    b"r--": Protection.PAGE_READONLY,
    b"rw-": Protection.PAGE_READWRITE,
    b"-w-": Protection.PAGE_READWRITE,
    b"--x": Protection.PAGE_EXECUTE,
    b"r-x": Protection.PAGE_EXECUTE_READ,
    b"rwx": Protection.PAGE_EXECUTE_READWRITE,
    b"-wx": Protection.PAGE_EXECUTE_READWRITE,
}


class Mapping(NamedTuple):
    start: int
    end: int
    protection: Protection
    shared: bool
    file_offset: int
    inode: int
    path: bytes

    @property
    def anonymous(self) -> bool:
        return not self.inode and not self.shared and not self.path.startswith((b"/", b"[v"))


class Layout:
    """One reading of the map."""

    def __init__(self, text: bytes, target: Target) -> None:
        self.text = text
        self.mappings = list(_parse(text))
        self._code_files = {row.inode for row in self.mappings if row.protection >= Protection.PAGE_EXECUTE}
        self.modules: list[Module] = []
        for mapping in self.mappings:
            taken = self.modules and mapping.start < self.modules[-1].end_exclusive
            if not taken and (module := self._module_at(mapping, target)):
                self.modules.append(module)
        self.regions = list(self._regions())

    def _module_at(self, first: Mapping, target: Target) -> Module | None:
        from_file = first.inode and (first.path.startswith(b"/dev/shm/") or not first.path.startswith(b"/dev/"))
        if first.file_offset or first.shared or not (from_file or first.path == VDSO.encode()):
            return None
        path = os.fsdecode(first.path.replace(b"\\012", b"\n")).removesuffix(" (deleted)")
        module = Module("linux-vdso.so.1" if path == VDSO else path.rpartition("/")[2], first.start, 0, path)
        if not (elf := self._headers(first, module, target)):
            return None
        # A program may map an ELF file only to read it. A loaded one has its segments in place, and code.
        runs = False
        for load in elf.loads:
            address = first.start + load.address - elf.link_base
            for mapping in overlapping(self.mappings, Span(address, address + min(1, load.file_size))):
                if mapping.inode == first.inode and mapping.file_offset + address - mapping.start != load.file_offset:
                    return None
                runs |= mapping.protection >= Protection.PAGE_EXECUTE
        if not runs and any(load.executable for load in elf.loads):
            return None
        return replace(module, size=-(-elf.memory_size // PAGE_SIZE) * PAGE_SIZE)

    def _headers(self, first: Mapping, module: Module, target: Target) -> ElfImage | None:
        with suppress(MemscopeError):
            return ElfImage(Image(reader_at(target, first.start), first.end - first.start), first.start)
        # A program that has wiped its headers in memory is a module all the same.
        for file in target.module_files(module) if first.inode in self._code_files else ():
            with suppress(MemscopeError, OSError):
                if os.fstat(file.fileno()).st_ino == first.inode:
                    return ElfImage(Image.of_file(file), first.start)
        return None

    def _regions(self) -> Iterator[Region]:
        extents = [Span(module.base, module.end_exclusive) for module in self.modules]
        for mapping in self.mappings:
            start, end, protection = mapping[:3]
            state = State.RESERVE if protection is Protection.PAGE_NOACCESS else State.COMMIT
            # A module's .bss is anonymous memory, which the kernel may have joined to whatever follows it.
            for extent in overlapping(extents, Span(start, start + 1)):
                yield Region(start, min(end, extent.end), protection, MemoryType.IMAGE, state)
                start = extent.end
            if start < end:
                kind = MemoryType.PRIVATE if mapping.anonymous else MemoryType.MAPPED
                yield Region(start, end, protection, kind, state)


_Extent = TypeVar("_Extent", Mapping, Region, Span)


def overlapping(extents: Sequence[_Extent], span: Span) -> Iterator[_Extent]:
    for index in range(bisect_right(extents, span.start, key=lambda extent: extent.end), len(extents)):
        if max(extents[index].start, span.start) >= span.end:
            return
        yield extents[index]


def _parse(text: bytes) -> Iterator[Mapping]:
    reached = 0
    for line in text.split(b"\n")[:-1]:
        bounds, flags, offset, _, inode, *name = line.split(maxsplit=5)
        first, _, last = bounds.partition(b"-")
        # The file is produced a page at a time, so a mapping that grew meanwhile can appear twice.
        start, end = max(int(first, 16), reached), int(last, 16)
        if start >= min(end, USER_SPACE_END):
            continue
        reached = end
        path = name[0] if name else b""
        # The kernel's clock pages claim to be readable, but no other process can read them.
        protection = Protection.PAGE_NOACCESS if path.startswith(b"[vvar") else _PROTECTIONS[flags[:3]]
        yield Mapping(start, end, protection, flags.endswith(b"s"), int(offset, 16), int(inode), path)
