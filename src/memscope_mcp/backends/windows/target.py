"""One live Windows process."""

import ctypes
import os
import struct
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from time import perf_counter
from typing import Any, BinaryIO

from memscope_mcp.arch.architecture import Architecture
from memscope_mcp.arch.conventions import convention_of
from memscope_mcp.backends.windows import api, toolhelp
from memscope_mcp.backends.windows.api import Win32Error
from memscope_mcp.backends.windows.control import WindowsControl
from memscope_mcp.backends.windows.freeze import frozen
from memscope_mcp.backends.windows.guardian import SERVERS_GUARDIAN
from memscope_mcp.backends.windows.handle import EXIT_GRACE_MS, ProcessHandle
from memscope_mcp.backends.windows.modules import list_modules
from memscope_mcp.backends.windows.peb import PebReader
from memscope_mcp.backends.windows.sockets import check_socket
from memscope_mcp.backends.windows.threads import WindowsThreads, stack_of
from memscope_mcp.cancel import Token
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.formats.api_sets import MAX_SIZE, find_host
from memscope_mcp.formats.image import Image
from memscope_mcp.paths import keep_private
from memscope_mcp.target.control import Libraries
from memscope_mcp.target.handles import HandleOwner
from memscope_mcp.target.memory import (
    PAGE_SIZE,
    Judge,
    MemoryType,
    Protection,
    Region,
    State,
    Untouched,
    reader_at,
)
from memscope_mcp.target.process import Identity, Module, Socket, Thread, target_exited
from memscope_mcp.target.spans import ALL_MEMORY, USER_SPACE_END, Span
from memscope_mcp.target.target import ModuleFile
from memscope_mcp.target.threads import ThreadCopy

_MEM_COMMIT, _MEM_FREE = 0x1000, 0x10000
_TYPES = {0x1000000: MemoryType.IMAGE, api.MEM_MAPPED: MemoryType.MAPPED}
# A query costs by the size of its region. Trusting it for this multiple of its cost keeps queries to 5% of the time.
_TRUST_FACTOR = 20
_MAX_TRUST_SECONDS = 0.05


class WindowsTarget:
    """Reads only what a query has just shown to be readable.

    So guard pages are left alone, bar one armed within the last 50 ms of a running scan or script. And Wine, which
    reads no-access pages and stalls on unmapped ones, behaves.
    """

    platform = "windows"
    dump = root = None

    def __init__(self, handle: ProcessHandle, identity: Identity, arch: Architecture, *, writable: bool) -> None:
        self.identity = identity
        self.arch = arch
        self._handle = handle
        self._end = min(USER_SPACE_END, arch.address_limit)  # WOW64 has memory of its own above the program's
        self._readable = (0, 0, 0.0)  # start, end, and until when that is trusted
        self.control = WindowsControl(handle, self) if writable else None

    @property
    def process_handle(self) -> int | None:
        return self._handle.value

    def alive(self) -> bool:
        return self._handle.running()

    def read_into(self, address: int, buffer: memoryview) -> int:
        done, size = 0, len(buffer)
        step = size
        while done < size:
            count = min(self._readable_end(address + done) - address - done, size - done, step)
            if count <= 0:
                break
            if self._handle.read_into(address + done, buffer[done : done + count]):
                done += count
                continue
            # The pages changed since the query, or are committed and yet unreadable. Close in on the first bad one.
            self._check_alive()
            self.expect_changes()
            rest_of_page = PAGE_SIZE - (address + done) % PAGE_SIZE
            if count <= rest_of_page:
                break
            step = max(rest_of_page, count // 2)
        return done

    def regions(self, within: Sequence[Span] = ALL_MEMORY) -> Iterator[Region]:
        for span in within:
            position = span.start
            while position < min(span.end, self._end):
                position, region = self._region_at(position)
                if region:
                    yield region.clipped(span)

    def skim(self, spans: Sequence[Span], buffer: memoryview, judge: Judge) -> tuple[int, bool]:
        return 0, False

    def untouched(self, span: Span) -> Iterator[Untouched]:
        return iter(())  # Windows does not tell unused committed pages from paged-out ones

    def guard_pages(self, span: Span) -> list[Span]:
        return []  # each is a region of its own

    def peeker(self, layout: struct.Struct) -> Callable[[int], Any]:
        handle, size, unpack = self._handle, layout.size, layout.unpack
        read, buffer = handle.win32.ReadProcessMemory, ctypes.create_string_buffer(size)

        def peek(address: int) -> Any:
            try:
                readable = self._readable_end(address) >= address + size
            except MemscopeError:
                return None
            return unpack(buffer)[0] if readable and read(handle.value, address, buffer, size, None) else None

        return peek

    def expect_changes(self) -> None:
        self._readable = (0, 0, 0.0)

    def modules(self) -> list[Module]:
        try:
            modules = list_modules(self._handle, self.identity.process.pid, self.arch)
        except OSError as error:
            self._check_alive()
            raise MemscopeError(Code.READ_ERROR, f"Cannot list the modules: {error}.") from None
        self._check_alive()
        return modules

    def threads(self, *, with_names: bool = False) -> list[Thread]:
        self._check_alive()
        threads = toolhelp.threads(self._handle.win32, self.identity.process.pid)
        return toolhelp.described(self._handle.win32, threads) if with_names else threads

    def expect_stop(self) -> None:
        pass

    def locate_threads(self) -> list[ThreadCopy]:
        return self.copy_threads(None, lambda: None)

    def copy_threads(self, tids: Collection[int] | None, meanwhile: Callable[[], None]) -> list[ThreadCopy]:
        from memscope_mcp.backends.windows.thread_copies import copy_threads  # start-up need not wait for it

        with self.control.ready_for_a_stop() if self.control else nullcontext():
            return copy_threads(WindowsThreads(self._handle.win32), self, tids, meanwhile)

    def handle_owner(self, handle: int) -> HandleOwner | None:
        from memscope_mcp.backends.windows.handle_owners import handle_owner  # start-up need not wait for it

        return handle_owner(self._handle.win32, self.identity.process.pid, handle)

    def stacks(self) -> list[Span]:
        threads = WindowsThreads(self._handle.win32)
        stacks = []
        for thread in self.threads():
            if stack := stack_of(self, threads.environment_block(thread.tid, self.arch)):
                stacks.append(stack)
        return stacks

    def socket(self, descriptor: int) -> Socket | None:
        if not convention_of(self.platform, self.arch):
            raise MemscopeError(
                Code.UNSUPPORTED_TARGET,
                "Only the program's own Winsock can describe a socket, and calls do not work in a "
                f"{self.arch.bits}-bit program. `netstat -ano` lists the connections of each pid.",
            )
        if self.control:  # or there is no right to look at its handles, and no call will follow
            self._check_alive()
            check_socket(self._handle, descriptor)
        return None

    def module_files(self, module: Module) -> Iterator[BinaryIO]:
        with suppress(OSError), Path(module.path).open("rb") as file:
            yield file

    def api_set_host(self, api_set: str, importer: str) -> str | None:
        with suppress(OSError, MemscopeError):
            table = PebReader(self._handle, self.arch).api_set_map()
            return find_host(Image(reader_at(self, table), MAX_SIZE), api_set, importer)
        return None

    def reopen_module(self, module: Module, first_page: bytes) -> ModuleFile | None:
        from memscope_mcp.backends.gone_modules import open_module  # start-up need not wait for it

        return open_module(self, module, first_page)

    def write_dump(self, file: BinaryIO, libraries: Libraries, token: Token) -> int:
        from memscope_mcp.backends.windows.handle_owners import awaitable_handles
        from memscope_mcp.backends.windows.minidump_writer import MinidumpWriter  # start-up need not wait for it

        keep_private(file.name)
        threads = WindowsThreads(self._handle.win32)
        with SERVERS_GUARDIAN.deleting_if_killed(Path(file.name)):
            modules = self.modules()  # Toolhelp may need the loader to finish what it is doing
            with self.control.stop_threads(libraries) if self.control else frozen(threads, self) as stopped:
                handles = awaitable_handles(self._handle.win32, self.identity.process.pid)
                unreadable = MinidumpWriter(self, threads, handles).write(file, modules, stopped, token)
            file.flush()
            os.fsync(file.fileno())  # which takes long, and so belongs under the guardian's eye
        return unreadable

    def close(self) -> None:
        self._handle.close()

    def _check_alive(self, wait_ms: int = 0) -> None:
        if not self._handle.running(wait_ms):
            raise target_exited(self.identity.process)

    def _readable_end(self, address: int) -> int:
        """Return where the readable region around `address` ends, or `address` itself if there is none."""
        start, end, trusted_until = self._readable
        asked = perf_counter()
        if start <= address < end and asked < trusted_until:
            return end
        region = self._region_at(address)[1] if 0 <= address < self._end else None
        if not region or not region.readable:
            return address
        answered = perf_counter()
        trust = min(_TRUST_FACTOR * (answered - asked), _MAX_TRUST_SECONDS)
        self._readable = (region.start, region.end, answered + trust)
        return region.end

    def _region_at(self, address: int) -> tuple[int, Region | None]:
        """Return the end of the pages that are like the one at `address`, and their region unless they are free."""
        try:
            found = self._handle.query(address)
        except Win32Error as error:
            if error.code == api.ERROR_INVALID_PARAMETER:  # above the highest address that the process can use
                self._check_alive()
                return self._end, None
            self._check_alive(EXIT_GRACE_MS)
            unknown = Region(address, self._end, Protection.PAGE_NOACCESS, MemoryType.PRIVATE, State.UNKNOWN)
            return self._end, unknown
        end = min(found.base + found.size, self._end)
        if found.state == _MEM_FREE:
            return end, None
        committed = found.state == _MEM_COMMIT
        return end, Region(
            found.base,
            end,
            found.protection if committed else 0,  # undefined for reserved pages
            _TYPES.get(found.type, MemoryType.PRIVATE),
            State.COMMIT if committed else State.RESERVE,
        )
