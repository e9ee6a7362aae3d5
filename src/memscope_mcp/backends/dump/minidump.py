"""Reads the streams of a minidump, which Windows writes, and Breakpad or Crashpad on Linux too."""

from bisect import bisect_right, insort
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from memscope_mcp.arch.architecture import X64, Architecture
from memscope_mcp.backends.dump.file import MOST_ROWS, DumpFile, Record, damaged
from memscope_mcp.backends.dump.module_files import file_name
from memscope_mcp.backends.dump.processors import arch_of_minidump
from memscope_mcp.backends.dump.target import DumpTarget, Segment, memory_end, refuse_overlaps
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.formats import minidump as records
from memscope_mcp.formats.minidump import Stream
from memscope_mcp.formats.records import layout_of
from memscope_mcp.formats.thread_context import CONTEXT_FORMATS, registers_and_flags
from memscope_mcp.target.memory import MemoryType, Region, State
from memscope_mcp.target.process import Module, Thread
from memscope_mcp.target.spans import Span

_MEMORY_TYPES = {
    records.MEM_IMAGE: MemoryType.IMAGE,
    records.MEM_MAPPED: MemoryType.MAPPED,
    records.MEM_PRIVATE: MemoryType.PRIVATE,
}
UNDESCRIBED = "The dump does not describe its memory, so all of it outside modules counts as writable."
_MOST_STREAMS, _MOST_MODULES, _MOST_THREADS, _MOST_DOUBTS = 4096, 8192, 1 << 16, 3
_LONGEST_PATH, _LARGEST_REPEAT, _LONGEST_TEXT, _LARGEST_ENTRY = 2048, 16 << 20, 64 << 20, 256
_LONGEST_THREAD_NAME = 256
_FIRST_OTHER_SYSTEM = 0x8000
_SIGN_EXTENDED = 0xFFFF_FFFF_8000_0000  # and all above it
_COUNT_SIZE, _PADDED_COUNT_SIZE = 4, 8


class ListedModule(NamedTuple):
    """A module, and what tells its build."""

    module: Module
    checksum: int
    link_time: int
    code_view: bytes  # on Linux it holds the build id


class ListedThread(NamedTuple):
    thread: Thread
    teb: int
    stack: Span
    read_context: Callable[[], bytes]


class ExceptionRecord(NamedTuple):
    """On Linux `code` is the signal, `flags` its `si_code`, and `address` its `si_addr`."""

    tid: int
    code: int
    flags: int
    address: int
    parameters: list[int]  # the first four at most, as they are stored
    context: bytes  # a CONTEXT, or nothing

    def registers(self, arch: Architecture) -> dict[str, int]:
        """Return the registers by name, or none if the dump lacks them."""
        return registers_and_flags(self.context, arch)


class Minidump:
    """Raises `UNSUPPORTED_TARGET` unless it is from Windows or Linux on x86 or x64, and `INVALID_FILE` if damaged.

    Its methods give addresses as a program of `arch` has them, and leave out what lies beyond that one's reach.
    """

    def __init__(self, file: DumpFile) -> None:
        if not (header := file.record(records.Header, 0)):
            raise damaged("it ends inside its header")
        self.file = file
        self.has_full_memory = bool(header.flags & records.WITH_FULL_MEMORY)
        self.lacks_regions = False
        count, place = header.number_of_streams, header.stream_directory_rva
        directory = file.rows(records.Directory, place, count, "streams", most=_MOST_STREAMS)
        self.streams = {entry.stream_type: entry for entry in directory if entry.data_size}
        if not (system := self._record(Stream.SYSTEM, records.SystemInfo)):
            cause = ", since it is cut short" if file.is_cut else ""
            raise damaged(f"it does not say which processor it is from{cause}")
        self.arch = arch_of_minidump(system.processor_architecture)
        self.is_from_linux = system.platform_id == records.PLATFORM_LINUX
        if system.platform_id >= _FIRST_OTHER_SYSTEM and not self.is_from_linux:
            raise MemscopeError(Code.UNSUPPORTED_TARGET, "it is from another system than Windows or Linux")

    def add_memory_and_threads(self, target: DumpTarget) -> None:
        target.arch = self.arch
        target.add_segments(self._whole_ranges() if Stream.MEMORY_64 in self.streams else self._small_ranges())
        names = self._thread_names()
        for listed in self.threads():
            target.first_teb = target.first_teb or listed.teb
            target.thread_list.append(listed.thread._replace(name=names.get(listed.thread.tid, "")))
            if listed.stack.end <= memory_end(self.arch):
                target.stack_list.append(listed.stack)

    def pid(self) -> int:
        """Return the id of the process, or 0 if the dump does not say."""
        info = self._record(Stream.MISCELLANY, records.MiscInfo)
        return info.process_id if info and info.flags1 & records.MISC1_PROCESS_ID else 0

    def started(self) -> int:
        """Return the FILETIME of the second in which the process started, or 0 if the dump does not say."""
        info = self._record(Stream.MISCELLANY, records.MiscInfo)
        if not info or not info.flags1 & records.MISC1_PROCESS_TIMES:
            return 0
        return info.process_create_time * records.TICKS_A_SECOND + records.TICKS_TO_1970

    def exception(self) -> ExceptionRecord | None:
        if not (record := self._record(Stream.EXCEPTION, records.ExceptionStream)):
            return None
        parameters = [record.information_0, record.information_1, record.information_2, record.information_3]
        return ExceptionRecord(
            record.thread_id,
            record.exception_code,
            record.exception_flags,
            self._address(record.exception_address),
            parameters[: record.number_parameters],
            self._context(record),
        )

    def text(self, stream: Stream) -> bytes:
        """Return the bytes of a stream, or none if there is no such stream."""
        entry = self.streams.get(stream)
        return self.file.read(entry.rva, min(entry.data_size, _LONGEST_TEXT)) if entry else b""

    def threads(self) -> Iterator[ListedThread]:
        for entry in self._counted(Stream.THREADS, records.ThreadEntry, "threads", _MOST_THREADS):
            start = self._address(entry.stack_start)
            stack = Span(start, start + entry.stack_size)
            thread = Thread(entry.thread_id, entry.priority)
            yield ListedThread(thread, self._address(entry.teb), stack, partial(self._context, entry))

    def modules(self) -> Iterator[ListedModule]:
        """Yield the modules, the program first. They may repeat and overlap."""
        for entry in self._counted(Stream.MODULES, records.ModuleEntry, "modules", _MOST_MODULES):
            base, path = self._address(entry.base_of_image), self._string(entry.module_name_rva)
            if 0 < entry.size_of_image <= memory_end(self.arch) - base:
                module = Module(file_name(path) or f"module_{base:X}", base, entry.size_of_image, path)
                code_view = self.file.read(entry.cv_record_rva, min(entry.cv_record_size, _LONGEST_PATH))
                yield ListedModule(module, entry.check_sum, entry.time_date_stamp, code_view)

    def regions(self) -> list[Region]:
        """Return the committed and the reserved regions, rising. Sets `lacks_regions` if their list is cut short."""
        regions = []
        for entry in self._memory_infos():
            start, kind = self._address(entry.base_address), _MEMORY_TYPES.get(entry.type, MemoryType.PRIVATE)
            end = min(start + entry.region_size, memory_end(self.arch))
            if start < end and entry.state == records.MEM_COMMIT:
                regions.append(Region(start, end, entry.protect, kind, State.COMMIT))
            elif start < end and entry.state == records.MEM_RESERVE:
                regions.append(Region(start, end, 0, kind, State.RESERVE))
        regions.sort()
        refuse_overlaps(regions, "regions")
        return regions

    def _thread_names(self) -> dict[int, str]:
        """Return the names by thread id. A damaged list of them is no reason to refuse the dump."""
        with suppress(MemscopeError):
            rows = self._counted(Stream.THREAD_NAMES, records.ThreadName, "names of threads", _MOST_THREADS)
            placed = (row for row in rows if 0 < row.rva_of_thread_name < self.file.size)
            return {row.thread_id: self._string(row.rva_of_thread_name)[:_LONGEST_THREAD_NAME] for row in placed}
        return {}

    def _address(self, stored: int) -> int:
        """Return the address that a stored number means.

        Windows widens a 32-bit address as a signed number, so that 0x80000000 becomes 0xFFFFFFFF80000000.
        """
        return stored % self.arch.address_limit if stored >= _SIGN_EXTENDED else stored

    def _context(self, owner: records.ThreadEntry | records.ExceptionStream) -> bytes:
        return self.file.read(owner.context_rva, min(owner.context_size, CONTEXT_FORMATS[X64].size))

    def _string(self, place: int) -> str:
        size = self.file.record(records.Count, place)
        data = self.file.read(place + _COUNT_SIZE, min(size.number, 2 * _LONGEST_PATH)) if size else b""
        return data.decode("utf-16-le", errors="replace")

    def _record(self, stream: Stream, record: type[Record]) -> Record | None:
        return self.file.record(record, self.streams[stream].rva) if stream in self.streams else None

    def _counted(self, stream: Stream, record: type[Record], what: str, most: int) -> Iterable[Record]:
        """Return the rows of a stream that begins with their count, which some writers pad."""
        if not (count := self._record(stream, records.Count)):
            return ()
        entry = self.streams[stream]
        is_padded = entry.data_size == _PADDED_COUNT_SIZE + count.number * layout_of(record).size
        place = entry.rva + (_PADDED_COUNT_SIZE if is_padded else _COUNT_SIZE)
        return self.file.rows(record, place, count.number, what, most=most)

    def _memory_infos(self) -> list[records.MemoryInfo]:
        if not (head := self._record(Stream.MEMORY_INFO, records.MemoryInfoList)):
            self.lacks_regions = True
            return []
        layout, count, stride = layout_of(records.MemoryInfo), head.number_of_entries, head.size_of_entry
        if not layout.size <= stride <= _LARGEST_ENTRY:
            raise damaged(f"its regions are described in {stride} bytes each")
        table = self.file.table(self.streams[Stream.MEMORY_INFO].rva + head.size_of_header, count, stride, "regions")
        self.lacks_regions = len(table) < count * stride
        return [layout.unpack(table, offset) for offset in range(0, len(table), stride)]

    def _whole_ranges(self) -> Iterator[Segment]:
        if not (head := self._record(Stream.MEMORY_64, records.Memory64List)):
            return
        place, offset = self.streams[Stream.MEMORY_64].rva + layout_of(records.Memory64List).size, head.base_rva
        for row in self.file.rows(records.MemoryDescriptor64, place, head.number_of_memory_ranges, "ranges of memory"):
            start = self._address(row.start_of_memory_range)
            yield Segment(start, start + row.data_size, self.file, offset)
            offset += row.data_size

    def _small_ranges(self) -> Iterator[Segment]:
        """Yield the pieces of memory that a small dump holds.

        Writers repeat memory that they want for two reasons, which is harmless as long as the copies agree.
        """
        rows = self._counted(Stream.MEMORY, records.MemoryDescriptor, "ranges of memory", MOST_ROWS)
        ranges = sorted((self._address(row.start_of_memory_range), row.data_size, row.rva) for row in rows)
        last, compared = Segment(0, 0, self.file, 0), 0
        for start, size, offset in ranges:
            repeated = max(min(last.end - start, size), 0)
            compared += repeated
            if repeated and (compared > _LARGEST_REPEAT or not self._repeats(last, start, repeated, offset)):
                raise damaged(f"two of its ranges of memory overlap at {start:#x}")
            if repeated < size:
                last = Segment(start, start + size, self.file, offset)
                yield Segment(start + repeated, start + size, self.file, offset + repeated)

    def _repeats(self, earlier: Segment, start: int, size: int, offset: int) -> bool:
        """Return whether the `size` bytes at `offset` are those that `earlier` has for the address `start`."""
        earlier_offset = earlier.offset + start - earlier.start
        return start >= earlier.start and self.file.read(offset, size) == self.file.read(earlier_offset, size)


def without_repeats(listed: Iterable[ListedModule], notes: list[str]) -> list[ListedModule]:
    """Keep the first of any modules that overlap. If a later one has a different name, `notes` is told."""
    kept: list[ListedModule] = []
    by_base: list[Module] = []
    doubts = []
    for row in listed:
        module = row.module
        index = bisect_right(by_base, module.base, key=lambda other: other.end_exclusive)
        if index == len(by_base) or module.end_exclusive <= by_base[index].base:
            kept.append(row)
            insort(by_base, module, key=lambda other: other.base)
        elif module.normalized_name != by_base[index].normalized_name:
            doubts.append(f"The dump also lists {module.name} where {by_base[index].name} is; that was left out.")
    notes += doubts[:_MOST_DOUBTS]
    return kept
