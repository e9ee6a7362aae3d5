"""Writes a stopped process as a minidump with full memory.

dbghelp could, but it suspends threads where no guardian would resume them, and touches guard pages.
"""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, BinaryIO

from memscope_mcp.backends.dump.copying import SPARE_PIECES, Copier
from memscope_mcp.backends.windows.freeze import FrozenThread
from memscope_mcp.backends.windows.threads import WindowsThreads, stack_of
from memscope_mcp.cancel import Token
from memscope_mcp.errors import MemscopeError
from memscope_mcp.formats import minidump
from memscope_mcp.formats.image import Image
from memscope_mcp.formats.minidump import Stream
from memscope_mcp.formats.pe import PeImage
from memscope_mcp.formats.process_blocks import ClientId, ThreadBasicInformation
from memscope_mcp.formats.records import layout_of
from memscope_mcp.target.handles import HandleOwner
from memscope_mcp.target.memory import PAGE_SIZE, MemoryType, Region, State, reader_at
from memscope_mcp.target.process import Module
from memscope_mcp.target.target import Target

_WORKSTATION = 1
_STREAM_COUNT = 8
_HEADER_SIZE = layout_of(minidump.Header).size
_TYPE_CODES = {
    MemoryType.PRIVATE: minidump.MEM_PRIVATE,
    MemoryType.MAPPED: minidump.MEM_MAPPED,
    MemoryType.IMAGE: minidump.MEM_IMAGE,
}


class MinidumpWriter:
    """Writes one dump. That of a 32-bit program is an x86 dump, with the contexts and TEBs that the program uses."""

    def __init__(self, target: Target, threads: WindowsThreads, handles: dict[int, HandleOwner]) -> None:
        self._handles = handles
        self._target = target
        self._threads = threads
        # All that comes before the memory's bytes. It is written last.
        self._front = bytearray(_HEADER_SIZE + _STREAM_COUNT * layout_of(minidump.Directory).size)
        self._directory: list[minidump.Directory] = []

    def write(self, file: BinaryIO, modules: Sequence[Module], stopped: Sequence[FrozenThread], token: Token) -> int:
        """Return the number of bytes that could not be read."""
        self._target.expect_changes()
        regions = [region for region in self._target.regions() if region.state is not State.UNKNOWN]
        listed = self._target.threads(with_names=True)
        priorities = {thread.tid: thread.priority for thread in listed}
        names = [minidump.ThreadName(row.tid, self._place_text(row.name)) for row in listed if row.name]
        threads = [self._thread_entry(thread, priorities.get(thread.tid, 0)) for thread in stopped]
        self._stream(Stream.SYSTEM, self._system_info())
        self._stream(Stream.MISCELLANY, self._miscellany())
        self._stream(Stream.THREADS, minidump.Count(len(threads)), *threads)
        self._stream(Stream.THREAD_NAMES, minidump.Count(len(names)), *names)
        self._stream(Stream.MODULES, minidump.Count(len(modules)), *map(self._module_entry, modules))
        self._list_handles()
        sizes = (layout_of(minidump.MemoryInfoList).size, layout_of(minidump.MemoryInfo).size)
        self._stream(Stream.MEMORY_INFO, minidump.MemoryInfoList(*sizes, len(regions)), *map(_memory_info, regions))
        unreadable = self._copy_memory(file, regions, token)
        start = _packed(_header(), *self._directory)
        self._front[: len(start)] = start
        file.seek(0)
        file.write(self._front)
        return unreadable

    def _copy_memory(self, file: BinaryIO, regions: list[Region], token: Token) -> int:
        """Write the bytes after room for their list, and add that list. Returns how many could not be read."""
        most_rows = 2 + len(regions) + SPARE_PIECES  # two more for the list's head and its alignment
        offset = len(self._front) + most_rows * layout_of(minidump.MemoryDescriptor64).size
        offset += -offset % PAGE_SIZE
        copier = Copier(self._target, file, token)
        cached = [region for region in regions if not region.uncached]
        rows = []
        for pieces in copier.copy(cached, offset):
            rows += [minidump.MemoryDescriptor64(piece.start, piece.end - piece.start) for piece in pieces]
        self._stream(Stream.MEMORY_64, minidump.Memory64List(len(rows), offset), *rows)
        skipped = sum(region.end - region.start for region in regions if region.readable and region.uncached)
        return copier.unreadable + skipped

    def _place(self, data: bytes) -> int:
        """Add data to the front, aligned, and return its offset in the file."""
        self._front += bytes(-len(self._front) % 8)
        offset = len(self._front)
        self._front += data
        return offset

    def _place_text(self, text: str) -> int:
        data = text.encode("utf-16-le", errors="surrogatepass")
        return self._place(_packed(minidump.Count(len(data))) + data + b"\0\0")

    def _stream(self, kind: Stream, *records: tuple[Any, ...]) -> None:
        data = _packed(*records)
        self._directory.append(minidump.Directory(kind, len(data), self._place(data)))

    def _system_info(self) -> minidump.SystemInfo:
        major = minor = build = 0
        if sys.platform == "win32":
            major, minor, build = sys.getwindowsversion()[:3]
        return minidump.SystemInfo(
            processor_architecture=minidump.PROCESSOR_ARCHITECTURES[self._target.arch],
            number_of_processors=min(os.cpu_count() or 1, 255),
            product_type=_WORKSTATION,
            major_version=major,
            minor_version=minor,
            build_number=build,
            platform_id=minidump.PLATFORM_WINDOWS_NT,
            csd_version_rva=self._place_text(""),
        )

    def _miscellany(self) -> minidump.MiscInfo:
        size = layout_of(minidump.MiscInfo).size
        identity, flags = self._target.identity, minidump.MISC1_PROCESS_ID | minidump.MISC1_PROCESS_TIMES
        created = max(identity.started - minidump.TICKS_TO_1970, 0) // minidump.TICKS_A_SECOND
        return minidump.MiscInfo(size, flags, identity.process.pid, created)

    def _thread_entry(self, thread: FrozenThread, priority: int) -> minidump.ThreadEntry:
        teb = self._threads.environment_block(thread.tid, self._target.arch)
        stack = stack_of(self._target, teb)
        stack_size = stack.end - thread.stack_pointer if stack else 0
        context = thread.context()
        return minidump.ThreadEntry(
            thread_id=thread.tid,
            suspend_count=0,
            priority_class=0,
            priority=max(priority, 0),
            teb=teb,
            stack_start=thread.stack_pointer,
            stack_size=stack_size if 0 < stack_size < 1 << 32 else 0,
            stack_rva=0,  # its bytes are with the rest of the memory
            context_size=len(context),
            context_rva=self._place(context),
        )

    def _list_handles(self) -> None:
        """List those of threads and of held mutexes, which tell whom a thread waits for."""
        rows, names = [], {False: self._place_text("Thread"), True: self._place_text("Mutant")}
        for handle, (is_mutex, pid, tid) in self._handles.items():
            thread = ThreadBasicInformation(minidump.STILL_RUNNING, 0, pid, tid, 0, 0, 0)
            record: Any = ClientId(pid, tid) if is_mutex else thread
            data = layout_of(type(record), self._target.arch).pack(record)
            kind = minidump.MUTANT_OWNER_INFORMATION if is_mutex else minidump.THREAD_INFORMATION
            place = self._place(_packed(minidump.HandleObjectInformation(0, kind, len(data))) + data)
            rows.append(minidump.HandleDescriptor(handle, names[is_mutex], object_info_rva=place))
        sizes = (layout_of(minidump.HandleDataStream).size, layout_of(minidump.HandleDescriptor).size)
        self._stream(Stream.HANDLES, minidump.HandleDataStream(*sizes, len(rows)), *rows)

    def _module_entry(self, module: Module) -> minidump.ModuleEntry:
        """Describe a module with all that a debugger needs to find its file and its PDB."""
        checksum = linked = 0
        code_view = b""
        with suppress(MemscopeError):
            image = PeImage(Image(reader_at(self._target, module.base), module.size))
            checksum, linked = image.checksum_and_time()
            if view := image.code_view():
                code_view = b"RSDS" + view.guid + view.age.to_bytes(4, "little") + view.path.encode() + b"\0"
        return minidump.ModuleEntry(
            base_of_image=module.base,
            size_of_image=module.size,
            check_sum=checksum,
            time_date_stamp=linked,
            module_name_rva=self._place_text(module.path),
            cv_record_size=len(code_view),
            cv_record_rva=self._place(code_view) if code_view else 0,
        )


def _packed(*records: tuple[Any, ...]) -> bytes:
    return b"".join(layout_of(type(record)).pack(record) for record in records)


def _header() -> minidump.Header:
    return minidump.Header(
        signature=minidump.MAGIC,
        version=minidump.VERSION,
        number_of_streams=_STREAM_COUNT,
        stream_directory_rva=_HEADER_SIZE,
        check_sum=0,
        time_date_stamp=int(time.time()),
        flags=minidump.WITH_FULL_MEMORY | minidump.WITH_FULL_MEMORY_INFO,
    )


def _memory_info(region: Region) -> minidump.MemoryInfo:
    return minidump.MemoryInfo(
        base_address=region.start,
        allocation_base=region.start,
        allocation_protect=region.protection,
        region_size=region.end - region.start,
        state=minidump.MEM_COMMIT if region.state is State.COMMIT else minidump.MEM_RESERVE,
        protect=region.protection,
        type=_TYPE_CODES[region.type],
    )
