"""Reads an ELF core, as Linux or gdb writes it."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from memscope_mcp.address import hex_address
from memscope_mcp.backends.dump.file import MOST_ROWS, DumpFile, damaged
from memscope_mcp.backends.dump.target import DumpTarget, Segment, refuse_overlaps, without
from memscope_mcp.backends.layout import VDSO, Layout, Mapping, overlapping
from memscope_mcp.backends.load_order import in_load_order
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.formats import elf
from memscope_mcp.formats.elf import ElfImage, Note
from memscope_mcp.formats.image import Image
from memscope_mcp.target import (
    PAGE_SIZE,
    USER_SPACE_END,
    Identity,
    Process,
    Protection,
    Span,
    Thread,
    merged,
    reader_at,
)

HEADER = "<4sBBB9xHHIQQQIHHHHHH"
SEGMENT = "<IIQQ8xQQQ"  # type, flags, place, address, size in the file, size in memory, alignment
STATUS = "<32xII72x27Q8x"  # NT_PRSTATUS: the thread's id, its parent's, and its registers
PROCESS = "<24xII8x16s80s"  # NT_PRPSINFO: pid, parent, name, arguments
ET_CORE, EM_X86_64, PT_LOAD, PT_NOTE, MANY_SEGMENTS = 4, 62, 1, 4, 0xFFFF
NT_STATUS, NT_FLOATS, NT_PROCESS, NT_AUXV, NT_FILE = 1, 2, 3, 6, 0x46494C45
_PROTECTIONS = (  # by a segment's flags: 4 is read, 2 write and 1 execute
    Protection.PAGE_NOACCESS,
    Protection.PAGE_EXECUTE,
    Protection.PAGE_READWRITE,
    Protection.PAGE_EXECUTE_READWRITE,
    Protection.PAGE_READONLY,
    Protection.PAGE_EXECUTE_READ,
    Protection.PAGE_READWRITE,
    Protection.PAGE_EXECUTE_READWRITE,
)
_AT_PHDR, _AT_SYSINFO_EHDR = 3, 33
_RIP, _RSP = 2 + 16, 2 + 19  # in STATUS
_FATAL_SIGNALS = {4: "SIGILL", 5: "SIGTRAP", 6: "SIGABRT", 7: "SIGBUS", 8: "SIGFPE", 11: "SIGSEGV", 31: "SIGSYS"}
_LARGEST_NOTES = 256 << 20
_MOST_MODULES, _MOST_NAMED = 4096, 5
_COMM_LENGTH = 15


class _Load(NamedTuple):
    start: int
    end: int
    flags: int
    stored: int
    offset: int


def load(file: DumpFile, target: DumpTarget) -> None:
    loads, notes = _segments(file)
    target.platform = "linux"
    target.add_segments(Segment(row.start, min(row.start + row.stored, row.end), file, row.offset) for row in loads)
    first = {note.kind: note.data for note in reversed(notes) if note.owner == b"CORE"}
    auxiliary = dict(struct.iter_unpack("<QQ", first.get(NT_AUXV, b"")[: len(first.get(NT_AUXV, b"")) // 16 * 16]))
    files = _mapped_files(first.get(NT_FILE, b""))
    stored = merged(Span(row.start, min(row.start + row.stored, row.end)) for row in loads)
    files = _with_contents(target, files, stored)
    mappings = sorted(_mappings(loads, files, auxiliary.get(_AT_SYSINFO_EHDR)))
    layout = Layout(mappings, target)
    refuse_overlaps([Span(module.base, module.end_exclusive) for module in layout.modules], "modules")
    target.describe_memory(layout.regions, rest_is_free=bool(notes) or not file.is_cut)
    _add_threads(target, [note.data for note in notes if note[:2] == (b"CORE", NT_STATUS)], mappings)
    target.identity = _identity(target, layout, first.get(NT_PROCESS, b""), auxiliary.get(_AT_PHDR, 0))
    target.module_list = in_load_order(target, layout)
    target.platform = "windows" if layout.windows_modules else "linux"
    if any(note.owner == b"GDB" for note in notes):
        target.dump.notes.append(
            "gdb wrote it, which hides memory that was marked not to be dumped, even from scans' gaps."
        )
    if not files:
        target.dump.notes.append("The dump does not list its files, so it has no modules.")


def _add_threads(target: DumpTarget, statuses: list[bytes], mappings: list[Mapping]) -> None:
    """The first is the one that had the signal, if any did."""
    threads = [struct.unpack_from(STATUS, data) for data in statuses if len(data) >= struct.calcsize(STATUS)]
    target.thread_list = [Thread(row[0], 0) for row in threads]
    target.stack_list = [
        Span(*stack[:2]) for row in threads for stack in overlapping(mappings, Span(row[_RSP], row[_RSP] + 1))
    ]
    if threads and (signal := _FATAL_SIGNALS.get(int.from_bytes(statuses[0][12:14], "little"))):
        target.dump.notes.append(f"Thread {threads[0][0]} had {signal} at {hex_address(threads[0][_RIP])}.")


def _identity(target: DumpTarget, layout: Layout, process_note: bytes, program_headers: int) -> Identity:
    pid, parent, comm, _ = struct.unpack_from(PROCESS, process_note.ljust(struct.calcsize(PROCESS), b"\0"))
    name = comm.partition(b"\0")[0].decode(errors="replace")
    with_headers = [module for module in layout.modules if module.base <= program_headers < module.end_exclusive]
    image_name = path = None
    for program in (layout.windows_modules or with_headers)[:1]:
        image_name, path = program.name, program.path
        was_cut = len(name.encode()) >= _COMM_LENGTH and program.name.startswith(name[:-1])
        if layout.windows_modules or was_cut:
            name = program.name
    return Identity(Process(pid, name or target.dump.path.stem, parent, len(target.thread_list), image_name), path, 0)


def _segments(file: DumpFile) -> tuple[list[_Load], list[Note]]:
    if (identification := file.read(0, 6))[4:] != b"\2\1" and len(identification) == 6:
        raise MemscopeError(Code.UNSUPPORTED_TARGET, "it is 32-bit or big-endian; x64 is supported")
    if not (header := file.record(HEADER, 0)):
        raise damaged("it ends inside its header")
    kind, machine, _, _, table, sections, _, _, row_size, count = header[4:14]
    if kind != ET_CORE:
        raise damaged("it is a program or a library, not a core")
    if machine != EM_X86_64:
        raise MemscopeError(
            Code.UNSUPPORTED_TARGET, f"it is from another processor (ELF machine {machine}); x64 is supported"
        )
    if row_size != struct.calcsize(SEGMENT):
        raise damaged(f"its segments are described in {row_size} bytes each")
    if count == MANY_SEGMENTS:
        (count,) = file.record("<44xI", sections) or (count,)
    loads: list[_Load] = []
    notes: list[Note] = []
    notes_size = 0
    for kind, flags, offset, start, stored, size, _ in file.rows(SEGMENT, table, count, "segments"):
        if kind == PT_LOAD and 0 < size <= USER_SPACE_END - start:
            loads.append(_Load(start, start + size, flags & 7, stored, offset))
        elif kind == PT_NOTE:
            if (notes_size := notes_size + stored) > _LARGEST_NOTES:
                raise damaged(f"it claims {notes_size} bytes of notes")
            notes += islice(elf.notes_in(file.read(offset, stored)), MOST_ROWS - len(notes))
    loads.sort()
    refuse_overlaps([Span(row.start, row.end) for row in loads], "ranges of memory")
    return loads, notes


def _mapped_files(note: bytes) -> list[Mapping]:
    """A number for each path stands in for its inode."""
    count, page_size = struct.unpack_from("<QQ", note.ljust(16, b"\0"))
    if count > MOST_ROWS or (count and 16 + 24 * count > len(note)):
        raise damaged(f"it claims {count} mapped files")
    rows, paths = struct.iter_unpack("<3Q", note[16 : 16 + 24 * count]), note[16 + 24 * count :].split(b"\0", count)
    numbers: dict[bytes, int] = {}
    files = sorted(
        Mapping(
            start,
            end,
            Protection.PAGE_READONLY,
            False,
            page * page_size,
            numbers.setdefault(path, len(numbers) + 1),
            path,
        )
        for (start, end, page), path in zip(rows, paths, strict=False)
        if start < end <= USER_SPACE_END
    )
    refuse_overlaps([Span(row.start, row.end) for row in files], "mapped files")
    return files


def _with_contents(target: DumpTarget, files: list[Mapping], stored: Sequence[Span]) -> list[Mapping]:
    """Takes from the very same files what the core leaves out and nothing writes to, and learns its protection."""
    by_start = {mapping.start: mapping for mapping in files}
    segments: list[Segment] = []
    unmatched, reached = [], 0
    for first in [mapping for mapping in files if not mapping.file_offset][:_MOST_MODULES]:
        with suppress(MemscopeError):
            image = ElfImage(Image(reader_at(target, first.start), first.end - first.start), first.start)
            own = [
                row
                for row in overlapping(files, Span(max(first.start, reached), first.start + image.memory_size))
                if row.inode == first.inode
            ]
            wanted = []
            for mapping in own:
                flags, reached = _flags_of(mapping, image, first.start), mapping.end
                by_start[mapping.start] = mapping._replace(protection=_PROTECTIONS[flags])
                if flags and not flags & 2:
                    wanted += [
                        (part, mapping.file_offset + part.start - mapping.start)
                        for part in without([Span(*mapping[:2])], stored)
                    ]
            if wanted and (source := _same_file(target, first.file_path, image)):
                segments += (Segment(*part, source, offset) for part, offset in wanted)
            elif wanted:
                unmatched.append(first.file_path.rpartition("/")[2])
    target.add_segments(segments)
    if unmatched:
        names = ", ".join(unmatched[:_MOST_NAMED] + ["..."] * (len(unmatched) > _MOST_NAMED))
        target.dump.notes.append(
            f"The dump leaves out the code of {names}; put the files with the same build id beside it."
        )
    return list(by_start.values())


def _flags_of(mapping: Mapping, image: ElfImage, base: int) -> int:
    """Those of the segment that it maps, or 0."""
    address = mapping.start - base + image.link_base
    aligned = (row for row in image.loads if row.address - row.file_offset == address - mapping.file_offset)
    covering = (row for row in aligned if row.address - PAGE_SIZE < address < row.address + row.file_size)
    return max((row.flags & 7 for row in covering), default=0)


def _same_file(target: DumpTarget, path: str, loaded: ElfImage) -> DumpFile | None:
    """A file of debug information has the same id, but other segments."""
    build_id = loaded.build_id()
    for place in target.places_of(path) if build_id else ():
        with suppress(OSError, ValueError):
            file = DumpFile(place)
            with suppress(MemscopeError):
                stored = ElfImage(Image(file.read, file.size), 0)
                if stored.build_id(in_file=True) == build_id and stored.loads == loaded.loads:
                    return file
            file.close()
    return None


def _mappings(loads: list[_Load], files: list[Mapping], vdso: int | None) -> Iterator[Mapping]:
    file_spans, load_spans = ([Span(row.start, row.end) for row in rows] for rows in (files, loads))
    for row in loads:
        span, protection = Span(row.start, row.end), _PROTECTIONS[row.flags]
        yield from (_part(mapping, span)._replace(protection=protection) for mapping in overlapping(files, span))
        path = VDSO.encode() if row.start == vdso else b""
        yield from (Mapping(*part, protection, False, 0, 0, path) for part in without([span], file_spans))
    for mapping, span in zip(files, file_spans, strict=True):  # gdb gives those that it leaves out no segment
        yield from (_part(mapping, part) for part in without([span], load_spans))


def _part(mapping: Mapping, span: Span) -> Mapping:
    start = max(mapping.start, span.start)
    return mapping._replace(
        start=start, end=min(mapping.end, span.end), file_offset=mapping.file_offset + start - mapping.start
    )
