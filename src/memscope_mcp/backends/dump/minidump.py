"""Reads a Windows minidump."""

from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from pathlib import PureWindowsPath
from struct import calcsize

from memscope_mcp.address import hex_address
from memscope_mcp.backends.dump.file import MOST_ROWS, DumpFile, damaged
from memscope_mcp.backends.dump.target import DumpTarget, Segment, refuse_overlaps
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.formats.image import Image
from memscope_mcp.formats.pe import PeImage
from memscope_mcp.target import (
    PAGE_SIZE,
    USER_SPACE_END,
    Identity,
    MemoryType,
    Module,
    Process,
    Protection,
    Region,
    Span,
    State,
    Thread,
    reader_at,
)

MAGIC = b"MDMP"
HEADER = "<4sIIIIIQ"  # magic, version, count of streams, their directory, checksum, time, flags
THREAD = "<IIIIQQIIII"  # id, suspend count, priority class, priority, TEB, stack (start, size, place), context
MODULE = "<QIIII52xII24x"  # base, size, checksum, time, name, CodeView record (size, place)
MEMORY_INFO = "<QQI4xQIII4x"  # start, allocation's start and protection, size, state, protection, type
ARCHITECTURE_X64, WITH_FULL_MEMORY, HAS_PROCESS_ID = 9, 0x2, 0x1
MEM_COMMIT, MEM_RESERVE = 0x1000, 0x2000
MEMORY_TYPES = {0x1000000: MemoryType.IMAGE, 0x40000: MemoryType.MAPPED, 0x20000: MemoryType.PRIVATE}
_MOST_STREAMS, _MOST_MODULES, _MOST_THREADS, _MOST_SECTIONS = 4096, 8192, 1 << 16, 96
_LONGEST_PATH, _LARGEST_REPEAT = 2048, 16 << 20
_FIRST_OTHER_SYSTEM = 0x8000
_SECTION_PROTECTIONS = {  # by whether it is executable, and writable
    (False, False): Protection.PAGE_READONLY,
    (False, True): Protection.PAGE_READWRITE,
    (True, False): Protection.PAGE_EXECUTE_READ,
    (True, True): Protection.PAGE_EXECUTE_READWRITE,
}


class Stream(IntEnum):
    THREADS, MODULES, MEMORY, EXCEPTION, SYSTEM, MEMORY_64, MISCELLANY, MEMORY_INFO = 3, 4, 5, 6, 7, 9, 15, 16


def load(file: DumpFile, target: DumpTarget) -> None:
    if not (header := file.record(HEADER, 0)):
        raise damaged("it ends inside its header")
    _, _, count, directory, _, _, flags = header
    streams = {
        kind: (place, size)
        for kind, size, place in file.rows("<III", directory, count, "streams", _MOST_STREAMS)
        if size
    }
    if Stream.SYSTEM not in streams or not (system := file.record("<H18xI", streams[Stream.SYSTEM][0])):
        raise damaged("it does not say which processor it is from" + (", since it is cut short" if file.is_cut else ""))
    if system[0] != ARCHITECTURE_X64:
        kind = "a 32-bit process" if system[0] == 0 else f"a process on another processor (architecture {system[0]})"
        raise MemscopeError(Code.UNSUPPORTED_TARGET, f"it is of {kind}; x64 is supported")
    if system[1] >= _FIRST_OTHER_SYSTEM:
        raise MemscopeError(Code.UNSUPPORTED_TARGET, "it is Breakpad's or Crashpad's, from another system than Windows")
    if Stream.EXCEPTION in streams and (exception := file.record("<I4xI12xQ", streams[Stream.EXCEPTION][0])):
        tid, code, address = exception
        target.dump.notes.append(f"Thread {tid} had exception {hex_address(code)} at {hex_address(address)}.")
    reader = _Reader(file, streams)
    target.platform = "windows"
    target.add_segments(reader.whole_ranges() if Stream.MEMORY_64 in streams else reader.small_ranges())
    target.module_list = reader.modules()
    threads = list(reader.counted(Stream.THREADS, THREAD, "threads", _MOST_THREADS))
    target.thread_list = [Thread(row[0], row[3]) for row in threads]
    target.stack_list = [Span(row[5], row[5] + row[6]) for row in threads if row[5] + row[6] <= USER_SPACE_END]
    target.first_teb = threads[0][4] if threads else 0
    has_id, pid = (Stream.MISCELLANY in streams and file.record("<4xII", streams[Stream.MISCELLANY][0])) or (0, 0)
    for program in target.module_list[:1]:
        target.identity = Identity(
            Process(pid * (has_id & HAS_PROCESS_ID), program.name, 0, len(threads)), program.path, 0
        )
        if (image := _image(target, program)) and not image.is_64_bit:
            raise MemscopeError(Code.UNSUPPORTED_TARGET, "it is of a 32-bit process; x64 is supported")
    if Stream.MEMORY_INFO in streams:
        regions = reader.regions()
        target.describe_memory(regions, rest_is_free=not reader.lacks_regions)
        return
    modules = sorted(target.module_list, key=lambda module: module.base)
    regions = [region for module in modules for region in _module_regions(target, module)]
    target.describe_memory(regions, rest_is_free=bool(flags & WITH_FULL_MEMORY) and not file.is_cut)
    target.dump.notes.append("The dump does not describe its memory, so all of it outside modules counts as writable.")


class _Reader:
    def __init__(self, file: DumpFile, streams: dict[int, tuple[int, int]]) -> None:
        self.lacks_regions = False
        self._file = file
        self._streams = streams

    def counted(self, stream: Stream, layout: str, what: str, most: int) -> Iterator[tuple[int, ...]]:
        """Some writers put four bytes of padding after the count."""
        place, size = self._streams.get(stream, (0, 0))
        (count,) = (size and self._file.record("<I", place)) or (0,)
        return self._file.rows(layout, place + 4 + 4 * (size == 8 + count * calcsize(layout)), count, what, most)

    def whole_ranges(self) -> Iterator[Segment]:
        place, _ = self._streams[Stream.MEMORY_64]
        count, offset = self._file.record("<QQ", place) or (0, 0)
        for start, size in self._file.rows("<QQ", place + 16, count, "ranges of memory"):
            yield Segment(start, start + size, self._file, offset)
            offset += size

    def small_ranges(self) -> Iterator[Segment]:
        """Writers repeat memory that they want for two reasons, which is harmless as long as the copies agree."""
        last, compared = Segment(0, 0, self._file, 0), 0
        for start, size, offset in sorted(self.counted(Stream.MEMORY, "<QII", "ranges of memory", MOST_ROWS)):
            if repeated := max(min(last.end - start, size), 0):
                places = (offset, last.offset + start - last.start)
                if (
                    (compared := compared + repeated) > _LARGEST_REPEAT
                    or start < last.start
                    or len({self._file.read(at, repeated) for at in places}) > 1
                ):
                    raise damaged(f"two of its ranges of memory overlap at {start:#x}")
            if repeated < size:
                last = Segment(start, start + size, self._file, offset)
                yield last._replace(start=start + repeated, offset=offset + repeated)

    def modules(self) -> list[Module]:
        modules = []
        for base, size, _, _, name, *_ in self.counted(Stream.MODULES, MODULE, "modules", _MOST_MODULES):
            (length,) = self._file.record("<I", name) or (0,)
            path = self._file.read(name + 4, min(length, 2 * _LONGEST_PATH)).decode("utf-16-le", errors="replace")
            if 0 < size <= USER_SPACE_END - base:
                modules.append(Module(PureWindowsPath(path).name or f"module_{base:X}", base, size, path))
        refuse_overlaps(sorted(Span(module.base, module.end_exclusive) for module in modules), "modules")
        return modules

    def regions(self) -> list[Region]:
        place, _ = self._streams[Stream.MEMORY_INFO]
        header_size, row_size, count = self._file.record("<IIQ", place) or (0, calcsize(MEMORY_INFO), 1)
        if not calcsize(MEMORY_INFO) <= row_size <= 256:
            raise damaged(f"its regions are described in {row_size} bytes each")
        layout = f"{MEMORY_INFO}{row_size - calcsize(MEMORY_INFO)}x"
        rows = list(self._file.rows(layout, place + header_size, count, "regions"))
        self.lacks_regions = len(rows) < count
        regions = sorted(
            Region(
                start,
                start + size,
                protection * (state == MEM_COMMIT),
                MEMORY_TYPES.get(kind, MemoryType.PRIVATE),
                State.COMMIT if state == MEM_COMMIT else State.RESERVE,
            )
            for start, _, _, size, state, protection, kind in rows
            if state in (MEM_COMMIT, MEM_RESERVE) and 0 < size <= USER_SPACE_END - start
        )
        refuse_overlaps(regions, "regions")
        return regions


def _image(target: DumpTarget, module: Module) -> PeImage | None:
    with suppress(MemscopeError):
        return PeImage(Image(reader_at(target, module.base), module.size))
    return None


def _module_regions(target: DumpTarget, module: Module) -> Iterator[Region]:
    """As the loader first protects them. If the headers are missing, any part may be code or data."""
    changes = {0: Protection.PAGE_EXECUTE_READWRITE}
    with suppress(MemscopeError):
        if (image := _image(target, module)) and len(sections := image.section_access()) <= _MOST_SECTIONS:
            changes = {offset: _SECTION_PROTECTIONS[access] for offset, access in sections.items()}
            changes[0] = Protection.PAGE_READONLY
    starts = sorted(offset for offset in changes if offset < module.size and offset % PAGE_SIZE == 0)
    for start, end in zip(starts, [*starts[1:], module.size], strict=True):
        yield Region(module.base + start, module.base + end, changes[start], MemoryType.IMAGE, State.COMMIT)
