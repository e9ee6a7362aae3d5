"""One live Linux process."""

import errno
import os
import struct
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from io import BytesIO
from itertools import chain
from pathlib import Path
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any, BinaryIO

from memscope_mcp.arch.architecture import Architecture
from memscope_mcp.backends.layout import VDSO, Layout, Mapping
from memscope_mcp.backends.linux import pagemap, procfs, sockets, untouched
from memscope_mcp.backends.linux.control import LinuxControl
from memscope_mcp.backends.linux.freeze import frozen
from memscope_mcp.backends.linux.libc import Libc
from memscope_mcp.backends.linux.maps import parse_maps, write_only_spans
from memscope_mcp.backends.linux.skim import skim
from memscope_mcp.backends.linux.stacks import thread_stacks
from memscope_mcp.backends.linux.tracer.client import Tracer
from memscope_mcp.backends.load_order import in_load_order
from memscope_mcp.cancel import Token
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.target.control import Libraries
from memscope_mcp.target.handles import HandleOwner
from memscope_mcp.target.memory import Judge, Region, Untouched, read_prefix
from memscope_mcp.target.process import Identity, Module, Socket, Thread, target_exited
from memscope_mcp.target.spans import ALL_MEMORY, USER_SPACE_END, Span, overlapping
from memscope_mcp.target.target import ModuleFile
from memscope_mcp.target.threads import ThreadCopy

if TYPE_CHECKING:
    from memscope_mcp.backends.linux.thread_copies import LiveThreads

_EXIT_GRACE_SECONDS = 0.25
_TRUST_ALIVE_SECONDS = 0.0002  # less than it takes for a process to end and another to start


class LinuxTarget:
    """A running process, as a `Target`.

    `memory` is the open `/proc/PID/mem`, which belongs to one address space and not to the pid, and so reads as empty
    after an exit or an exec. Writes go through it. Reads go by pid, which is faster and respects page protection;
    they first check `memory` to see that the pid still means this program.
    """

    process_handle = dump = None

    def __init__(
        self, libc: Libc, tracer: Tracer, identity: Identity, arch: Architecture, memory: int, *, writable: bool
    ) -> None:
        self._is_under_wine = bool(procfs.windows_program(procfs.living_task(identity.process.pid)))
        self.identity = identity
        self.arch = arch
        self._memory_end = min(USER_SPACE_END, arch.address_limit)
        self._libc = libc
        self._tracer = tracer
        self._replacing = threading.Lock()
        self._memory = memory
        self._pid = self._task = identity.process.pid
        self._layout, self._maps = Layout([], self), b""
        self._write_only: list[Span] = []
        self.control = LinuxControl(libc, tracer, self, memory, self._mapping_at) if writable else None

    @property
    def platform(self) -> str:
        return "windows" if self._is_under_wine or self._layout.windows_modules else "linux"

    @property
    def root(self) -> Path:
        return Path(f"/proc/{self._task}/root")

    def alive(self) -> bool:
        try:
            return bool(os.pread(self._memory, 1, 0))
        except OSError as error:
            return error.errno == errno.EIO  # address 0 is unmapped in an address space that still exists

    def read_into(self, address: int, buffer: memoryview) -> int:
        self._check_alive()
        if not buffer or not 0 <= address < self._memory_end:
            return 0
        count = self._libc.read(self._task, address, buffer)
        if count == -errno.ESRCH:
            count = self._read_through_other_task(address, buffer)
        if count < len(buffer):
            self._check_alive()
        if count < 0 and -count != errno.EFAULT:
            raise MemscopeError(Code.READ_ERROR, f"Linux refuses to read the target: {os.strerror(-count)}.")
        count = max(count, 0)
        if count < len(buffer) and self._write_only:
            count += self._read_write_only(address + count, buffer[count:])
        return count

    def skim(self, spans: Sequence[Span], buffer: memoryview, judge: Judge) -> tuple[int, bool]:
        outcome = skim(self._task, spans, buffer, judge)
        self._check_alive()  # so all of it came from this program
        return outcome

    def regions(self, within: Sequence[Span] = ALL_MEMORY) -> Iterator[Region]:
        regions = self._current_layout().regions
        return (region.clipped(span) for span in within for region in overlapping(regions, span))

    def untouched(self, span: Span) -> Iterator[Untouched]:
        # The map that the caller's regions came from will do, and saves reading it again for every span.
        for mapping in overlapping(self._layout.mappings, span):
            part = Span(max(mapping.start, span.start), min(mapping.end, span.end))
            if part.end - part.start >= untouched.SMALLEST:
                yield from untouched.untouched_parts(self._libc, self._task, mapping, part)

    def guard_pages(self, span: Span) -> list[Span]:
        return pagemap.guard_pages(self._libc, self._task, span)

    def peeker(self, layout: struct.Struct) -> Callable[[int], Any]:
        size, unpack = layout.size, layout.unpack
        read, arguments, remote, buffer = self._libc.fixed_reader(size)
        alive_until = 0.0

        def peek(address: int) -> Any:
            nonlocal alive_until
            if (now := monotonic()) > alive_until:
                if not self.alive():
                    return None
                alive_until = now + _TRUST_ALIVE_SECONDS
            remote[0] = address if address > 0 else 0
            return unpack(buffer)[0] if read(self._task, *arguments) == size else None

        return peek

    def expect_changes(self) -> None:
        pass  # the map is read afresh each time

    def modules(self) -> list[Module]:
        if self.platform == "windows":
            self._maps = b""  # Wine's loader lists a module only some time after it has mapped it
        return in_load_order(self, self._current_layout())

    def threads(self, *, with_names: bool = False) -> list[Thread]:
        threads = procfs.threads(self._pid)
        self._check_alive()
        return threads

    def expect_stop(self) -> None:
        self._tracer.prepare()

    def copy_threads(self, tids: Collection[int] | None, meanwhile: Callable[[], None]) -> list[ThreadCopy]:
        return self._live_threads().copy(tids, meanwhile)

    def locate_threads(self) -> list[ThreadCopy]:
        return self._live_threads().locate()

    def handle_owner(self, handle: int) -> HandleOwner | None:
        return None  # under Wine, only its server knows

    def stacks(self) -> list[Span]:
        return thread_stacks(self._libc, self, self._current_layout().mappings)

    def socket(self, descriptor: int) -> Socket | None:
        self._check_alive()
        return sockets.describe(procfs.living_task(self._pid), descriptor)

    def module_files(self, module: Module) -> Iterator[BinaryIO]:
        if module.path == VDSO:
            yield BytesIO(read_prefix(self, module.base, 1 << 20))  # the kernel maps the whole file
            return
        folder = f"/proc/{self._task}"
        # map_files reaches a file that was deleted or replaced, but only root may follow it; exe is open to all.
        paths = [
            f"{folder}/map_files/{mapping.start:x}-{mapping.end:x}"
            for mapping in overlapping(self._layout.mappings, Span(module.base, module.base + 1))
        ]
        for path in [*paths, f"{folder}/root{module.path}", module.path, f"{folder}/exe"]:
            with suppress(OSError):
                if Path(path).is_file():
                    with Path(path).open("rb") as file:
                        yield file

    def api_set_host(self, api_set: str, importer: str) -> str | None:
        return None

    def reopen_module(self, module: Module, first_page: bytes) -> ModuleFile | None:
        from memscope_mcp.backends.gone_modules import open_module  # start-up need not wait for it

        return open_module(self, module, first_page)

    def write_dump(self, file: BinaryIO, libraries: Libraries, token: Token) -> int:
        from memscope_mcp.backends.linux.core_writer import write_core  # start-up need not wait for it

        with frozen(self._tracer, self) as threads:
            return write_core(file, self, self._current_layout().mappings, threads, token)

    def close(self) -> None:
        descriptor, self._memory = self._memory, -1
        if descriptor >= 0:
            os.close(descriptor)

    def _live_threads(self) -> "LiveThreads":
        from memscope_mcp.backends.linux.thread_copies import LiveThreads  # start-up need not wait for it

        return LiveThreads(self._libc, self._tracer, self, lambda: self._current_layout().mappings)

    def _mapping_at(self, address: int) -> Mapping | None:
        return next(iter(overlapping(self._layout.mappings, Span(address, address + 1))), None)

    def _check_alive(self) -> None:
        if not self.alive():
            raise target_exited(self.identity.process)

    def _other_tasks(self) -> Iterator[int]:
        """Yield threads to try when ours has ended. While a process ends, its memory outlasts them all by a moment."""
        give_up = monotonic() + _EXIT_GRACE_SECONDS
        while monotonic() < give_up:
            self._check_alive()
            self._task = procfs.living_task(self._pid)
            yield self._task
            sleep(0.001)

    def _read_through_other_task(self, address: int, buffer: memoryview) -> int:
        for task in self._other_tasks():
            if (count := self._libc.read(task, address, buffer)) != -errno.ESRCH:
                return count
        return -errno.ESRCH

    def _read_write_only(self, address: int, buffer: memoryview) -> int:
        """Read on in write-only pages, which the target can read but `process_vm_readv` refuses. Return the count."""
        place = Span(address, address + 1)
        if not any(overlapping(self._write_only, place)):
            return 0
        # Look again, since the descriptor would also read pages that have become inaccessible.
        for span in overlapping(write_only_spans(procfs.read_file(self._task, "maps") or b""), place):
            with suppress(OSError):
                if count := os.preadv(self._memory, [buffer[: span.end - address]], address):
                    return count + self.read_into(address + count, buffer[count:])
        return 0

    def _current_layout(self) -> Layout:
        """Read the map of memory again, and work out its regions and modules if it has changed."""
        tasks = chain([self._task], self._other_tasks())
        text = next(filter(None, (procfs.read_file(task, "maps") for task in tasks)), None)
        self._check_alive()
        if not text:
            raise MemscopeError(Code.READ_ERROR, f"Linux refuses to show /proc/{self._pid}/maps.")
        with self._replacing:
            layout, known = self._layout, self._maps
        if text != known:
            layout = Layout(list(parse_maps(text)), self)
            self._check_alive()
            with self._replacing:
                self._layout, self._maps, self._write_only = layout, text, write_only_spans(text)
        return layout
