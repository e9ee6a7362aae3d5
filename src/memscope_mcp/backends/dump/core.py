"""Reads an ELF core, as Linux or gdb writes it."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

from memscope_mcp.arch.architecture import Architecture
from memscope_mcp.backends.dump import thread_copies
from memscope_mcp.backends.dump.assemblies import add_assemblies
from memscope_mcp.backends.dump.elf_file import ElfFile, flags_of, lacking_parts, part_of, protection_of
from memscope_mcp.backends.dump.file import MOST_ROWS, DumpFile, Record, damaged
from memscope_mcp.backends.dump.processors import arch_of_core
from memscope_mcp.backends.dump.target import DumpTarget, Segment, memory_end, refuse_overlaps
from memscope_mcp.backends.dump.wine_files import with_windows_contents
from memscope_mcp.backends.layout import VDSO, Layout, Mapping
from memscope_mcp.backends.load_order import in_load_order
from memscope_mcp.errors import MemscopeError
from memscope_mcp.formats import core_notes, elf_records
from memscope_mcp.formats.core_notes import Prpsinfo, Prstatus, Siginfo
from memscope_mcp.formats.elf import ElfImage, Note, notes_in
from memscope_mcp.formats.image import Image
from memscope_mcp.formats.records import layout_of
from memscope_mcp.target.crash import Incident, Signal
from memscope_mcp.target.memory import Protection, read_prefix, reader_at
from memscope_mcp.target.process import Identity, Module, Process, Thread
from memscope_mcp.target.spans import Span, overlapping, without

_LARGEST_NOTES = 256 << 20
_MOST_MODULES = 4096
_COMM_LENGTH = 15


class _Load(NamedTuple):
    """A `PT_LOAD` segment. The file holds its first `stored` bytes, at `offset`."""

    start: int
    end: int
    flags: int
    stored: int
    offset: int


class _Thread(NamedTuple):
    status: Prstatus
    registers: dict[str, int]


class _Notes:
    """What a core's notes say of the process. A note that is too short counts as absent."""

    def __init__(self, notes: list[Note], arch: Architecture) -> None:
        self.arch = arch
        self.are_from_gdb = any(note.owner == b"GDB" for note in notes)
        self._by_kind: dict[int, list[bytes]] = {}
        self._segment_tables: dict[bytes, bytes] = {}  # by the `NT_PRSTATUS` that each follows
        for note in notes:
            if note.owner == core_notes.OWNER:
                self._by_kind.setdefault(note.kind, []).append(note.data)
            elif note.kind == core_notes.NT_386_TLS and (statuses := self._by_kind.get(core_notes.NT_PRSTATUS)):
                self._segment_tables[statuses[-1]] = note.data

    def record(self, kind: int, record: type[Record]) -> Record | None:
        """Return the record with which the first note of a kind begins."""
        layout, data = layout_of(record, self.arch), self._first(kind)
        return layout.unpack(data) if len(data) >= layout.size else None

    def threads(self) -> list[_Thread]:
        """Return the threads. The first is the one that had the signal, if any did."""
        layout = layout_of(Prstatus, self.arch)
        whole = [data for data in self._by_kind.get(core_notes.NT_PRSTATUS, []) if len(data) >= layout.size]
        return [_Thread(layout.unpack(data), self._registers(data)) for data in whole]

    def name_of(self, tid: int) -> str:
        """Return a thread's name. A core has a place only for that of the first."""
        info = self.record(core_notes.NT_PRPSINFO, Prpsinfo)
        return info.pr_fname.partition(b"\0")[0].decode(errors="replace") if info and info.pr_pid == tid else ""

    def auxiliary_vector(self) -> bytes:
        return bytes(self._first(core_notes.NT_AUXV))

    def auxiliary_values(self) -> dict[int, int]:
        layout, data = layout_of(core_notes.AuxvEntry, self.arch), self.auxiliary_vector()
        return dict(layout.unpack_all(data[: len(data) - len(data) % layout.size]))

    def mapped_files(self) -> list[Mapping]:
        """Return the mappings of files, rising. A number for each path stands in for its inode."""
        if not (head := self.record(core_notes.NT_FILE, core_notes.FileList)):
            return []
        data, layout = self._first(core_notes.NT_FILE), layout_of(core_notes.FileEntry, self.arch)
        table_start = layout_of(core_notes.FileList, self.arch).size
        table_end = table_start + head.file_count * layout.size
        if head.file_count > MOST_ROWS or table_end > len(data):
            raise damaged(f"it claims {head.file_count} mapped files")
        entries, paths = layout.unpack_all(data[table_start:table_end]), data[table_end:].split(b"\0", head.file_count)
        inodes: dict[bytes, int] = {}
        files = []
        for entry, path in zip(entries, paths, strict=False):
            if entry.start < entry.end <= memory_end(self.arch):
                inode, offset = inodes.setdefault(path, len(inodes) + 1), entry.file_ofs * head.page_size
                files.append(Mapping(entry.start, entry.end, Protection.PAGE_READONLY, False, offset, inode, path))
        files.sort()
        refuse_overlaps([Span(row.start, row.end) for row in files], "mapped files")
        return files

    def _registers(self, status: bytes) -> dict[str, int]:
        registers = core_notes.registers_in(status, self.arch)
        return core_notes.segment_bases(self._segment_tables.get(status, b""), registers) | registers

    def _first(self, kind: int) -> bytes:
        return self._by_kind.get(kind, [b""])[0]


def load(file: DumpFile, target: DumpTarget) -> None:
    """Fill in the target. Raises `INVALID_FILE`, or `UNSUPPORTED_TARGET` for a core from another processor."""
    target.arch, target.platform = arch_of_core(file), "linux"
    loads, all_notes = _segments(file, target.arch)
    notes = _Notes(all_notes, target.arch)
    target.add_segments(Segment(row.start, min(row.start + row.stored, row.end), file, row.offset) for row in loads)
    auxiliary, threads = notes.auxiliary_values(), notes.threads()
    files, vdso = _with_contents(target, notes.mapped_files()), auxiliary.get(core_notes.AT_SYSINFO_EHDR)
    layout = Layout(sorted(_mappings(loads, files, vdso)), target)
    if layout.windows_modules:  # only now is it known which files are theirs
        files = with_windows_contents(target, layout, files)
        layout = Layout(sorted(_mappings(loads, files, vdso)), target)
    else:
        add_assemblies(target, file, files)
    refuse_overlaps([Span(module.base, module.end_exclusive) for module in layout.modules], "modules")
    target.describe_memory(layout.regions, rest_is_free=bool(all_notes) or not file.is_cut)
    for thread in threads:
        target.thread_list.append(Thread(thread.status.pr_pid, 0, notes.name_of(thread.status.pr_pid)))
        top = thread.registers[notes.arch.stack_pointer]
        for stack in overlapping(layout.mappings, Span(top, top + 1)):
            target.stack_list.append(Span(stack.start, stack.end))
    registers, in_main_stack = (
        {row.status.pr_pid: row.registers for row in threads},
        auxiliary.get(core_notes.AT_RANDOM, 0),
    )
    target.thread_copier = partial(thread_copies.of_core, target, layout.mappings, in_main_stack, registers)
    image = core_notes.image_of(notes.auxiliary_vector(), read_prefix(target, in_main_stack, 16))
    target.identity = _identity(target, layout, notes, auxiliary.get(core_notes.AT_PHDR, 0))._replace(image=image)
    target.module_list = in_load_order(target, layout)
    if layout.windows_modules:
        target.platform = "windows"
    if threads:
        target.record(_incident(notes, threads[0]))
    if notes.are_from_gdb:
        target.dump.notes.append(
            "gdb wrote it, which hides memory that was marked not to be dumped, even from scans' gaps."
        )
    if not files:
        target.dump.notes.append("The dump does not list its files, so it has no modules.")


def _incident(notes: _Notes, thread: _Thread) -> Incident:
    signal = Signal(thread.status.pr_cursig, None, None)
    info = notes.record(core_notes.NT_SIGINFO, Siginfo)
    if info and info.si_signo == signal.number:
        signal = Signal(info.si_signo, info.si_code, info.si_addr)
    registers = {name: thread.registers[name] for name in (*notes.arch.registers, "eflags")}
    return Incident(thread.status.pr_pid, signal, notes.arch, registers)


def _identity(target: DumpTarget, layout: Layout, notes: _Notes, program_headers: int) -> Identity:
    info = notes.record(core_notes.NT_PRPSINFO, Prpsinfo) or Prpsinfo(0, 0, b"", b"")
    name = info.pr_fname.partition(b"\0")[0].decode(errors="replace")
    process = Process(info.pr_pid, name or target.dump.path.stem, info.pr_ppid, len(target.thread_list))
    if not (program := _program(layout, program_headers)):
        return Identity(process, None, 0)
    was_cut = len(name.encode()) >= _COMM_LENGTH and program.name.startswith(name[:-1])
    if layout.windows_modules or was_cut:
        process = process._replace(name=program.name or process.name)
    return Identity(process._replace(image_name=program.name), program.path, 0)


def _program(layout: Layout, program_headers: int) -> Module | None:
    """Return the main module, which under Wine is the EXE."""
    if layout.windows_modules:
        return layout.windows_modules[0]
    return next((module for module in layout.modules if module.base <= program_headers < module.end_exclusive), None)


def _segments(file: DumpFile, arch: Architecture) -> tuple[list[_Load], list[Note]]:
    """Return the ranges of memory, rising, and the notes."""
    loads: list[_Load] = []
    notes: list[Note] = []
    notes_size = 0
    for row in _program_headers(file, arch):
        if row.p_type == elf_records.PT_LOAD and 0 < row.p_memsz <= memory_end(arch) - row.p_vaddr:
            loads.append(_Load(row.p_vaddr, row.p_vaddr + row.p_memsz, row.p_flags, row.p_filesz, row.p_offset))
        elif row.p_type == elf_records.PT_NOTE:
            notes_size += row.p_filesz
            if notes_size > _LARGEST_NOTES:
                raise damaged(f"it claims {notes_size} bytes of notes")
            notes += islice(notes_in(file.read(row.p_offset, row.p_filesz)), MOST_ROWS - len(notes))
    loads.sort()
    refuse_overlaps([Span(row.start, row.end) for row in loads], "ranges of memory")
    return loads, notes


def _program_headers(file: DumpFile, arch: Architecture) -> Iterator[elf_records.Phdr]:
    if not (header := file.record(elf_records.Ehdr, 0, arch)):
        raise damaged("it ends inside its header")
    if header.e_type != elf_records.ET_CORE:
        raise damaged("it is a program or a library, not a core")
    record = elf_records.CLASSES[arch].phdr
    if header.e_phentsize != layout_of(record).size:
        raise damaged(f"its segments are described in {header.e_phentsize} bytes each")
    count = header.e_phnum
    if count == elf_records.PN_XNUM and (first_section := file.record(elf_records.Shdr, header.e_shoff, arch)):
        count = first_section.sh_info
    rows: Iterator[elf_records.Phdr] = file.rows(record, header.e_phoff, count, "segments")
    return rows


def _with_contents(target: DumpTarget, files: list[Mapping]) -> list[Mapping]:
    """Add to the target the read-only parts of modules that the core leaves out, from files of the same build.

    Returns the mappings with the protections that their modules' headers give them.
    """
    by_start = {mapping.start: mapping for mapping in files}
    heads = [mapping for mapping in files if not mapping.file_offset]
    segments: list[Segment] = []
    stored, reached = target.stored(), 0
    for head in heads[:_MOST_MODULES]:
        with suppress(MemscopeError):
            image = ElfImage(Image(reader_at(target, head.start), head.end - head.start), head.start)
            extent = Span(max(head.start, reached), head.start + image.memory_size)
            own = [row for row in overlapping(files, extent) if row.inode == head.inode]
            for mapping in own:
                protection = protection_of(flags_of(mapping, image, head.start))
                by_start[mapping.start] = mapping._replace(protection=protection)
                reached = mapping.end
            if not (lacking := lacking_parts(own, image, head.start, stored)):
                continue
            if found := target.files.find(head.file_path, image.build_id().hex(), partial(_same_file, image)):
                segments += found.segments(lacking)
    target.add_segments(segments)
    return list(by_start.values())


def _same_file(loaded: ElfImage, file: DumpFile) -> ElfFile | None:
    found = ElfFile.of_build(file, loaded.build_id())
    return found if found and found.image.loads == loaded.loads else None


def _mappings(loads: list[_Load], files: list[Mapping], vdso: int | None) -> Iterator[Mapping]:
    """Yield the process's mappings as `/proc/PID/maps` had them, in no order."""
    file_spans = [Span(row.start, row.end) for row in files]
    load_spans = [Span(row.start, row.end) for row in loads]
    for row, span in zip(loads, load_spans, strict=True):
        protection = protection_of(row.flags)
        for mapping in overlapping(files, span):
            yield part_of(mapping, span)._replace(protection=protection)
        path = VDSO.encode() if row.start == vdso else b""
        for start, end in without([span], file_spans):
            yield Mapping(start, end, protection, False, 0, 0, path)
    for mapping, span in zip(files, file_spans, strict=True):  # gdb gives those that it leaves out no segment
        for part in without([span], load_spans):
            yield part_of(mapping, part)
