"""`ctx.session`: the server's session as plugins see it. It is the same object across attaches."""

import struct
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from memscope_mcp.errors import Code, MemoryReadError, MemoryWriteError, MemscopeError
from memscope_mcp.extensions.thread_members import ThreadMembers
from memscope_mcp.functions.checks import could_be_pointer
from memscope_mcp.program.frame_source import FrameSource
from memscope_mcp.program.instance_source import InstanceSource
from memscope_mcp.program.modules import ModuleSnapshot
from memscope_mcp.program.names.added import NameSource
from memscope_mcp.program.view import TargetView
from memscope_mcp.session.debug_session import AttachmentState, DebugSession
from memscope_mcp.target.memory import PAGE_SIZE, Memory, read_prefix
from memscope_mcp.target.process import Module
from memscope_mcp.values.encode import float_bytes, integer_bytes

if TYPE_CHECKING:
    from memscope_mcp.values.source import TypeSource


class ProcessAccess(NamedTuple):
    process_id: int
    process_handle: int | None  # a Win32 handle; None on Linux


class ScanLease(NamedTuple):
    generation: int
    pid: int
    process_handle: int | None
    target_process: str
    modules: ModuleSnapshot
    lifecycle_cancel: threading.Event


if sys.platform == "win32":
    _PlatformMembers = ThreadMembers
else:
    _PlatformMembers = object


class Session(_PlatformMembers):
    """What needs a target raises `MemscopeError`, a `RuntimeError`, without one. Nothing reconnects unasked."""

    def __init__(self, session: DebugSession, check_callback_name: Callable[[str], None]) -> None:
        self._session = session
        self._check_callback_name = check_callback_name

    # State

    @property
    def pid(self) -> int:
        return lease.program.pid if (lease := self._session.current) else 0

    @property
    def target_process(self) -> str:
        return self._session.label

    @property
    def pm(self) -> ProcessAccess | None:
        lease = self._session.current
        return (
            ProcessAccess(lease.program.pid, lease.attachment.target.process_handle)
            if lease and not lease.program.dump
            else None
        )

    @property
    def attachment_state(self) -> AttachmentState:
        return self._session.state

    @property
    def attachment_generation(self) -> int:
        return lease.generation if (lease := self._session.current) else 0

    @property
    def active_scan_leases(self) -> int:
        return lease.holder_count if (lease := self._session.current) else 0

    @property
    def module_snapshot(self) -> ModuleSnapshot | None:
        return lease.program.modules if (lease := self._session.current) else None

    @property
    def modules(self) -> dict[str, dict[str, Any]]:
        return snapshot.to_legacy_dict() if (snapshot := self.module_snapshot) else {}

    def get_module_base(self, module_name: str) -> int | None:
        return module.base if (module := self._sole_module(module_name)) else None

    def get_module_size(self, module_name: str) -> int | None:
        return module.size if (module := self._sole_module(module_name)) else None

    def resolve_export(self, module_name: str, function_name: str) -> int | None:
        """Return the address of an export of a module that is loaded now, following forwarders, or None."""
        with self._session.lease() as lease:
            libraries = lease.attachment.libraries
            libraries.refresh()
            with suppress(MemscopeError):
                return libraries.images.export_address(libraries.modules.require(module_name), function_name)
        return None

    def cpu_ticks(self) -> int | None:
        """Return the clock of a hook's `timestamp`, or None where the server cannot read it. It needs no target."""
        return self._session.host.cpu_ticks()

    def add_types(self, name: str, source: "TypeSource") -> None:
        """Give the target a source of types and variables, which users reach as `name!Type`, until it is detached."""
        from memscope_mcp.extensions.plugin_sources import add_source
        from memscope_mcp.values.source import TypeSource

        add_source(self._session.lease().program.types.catalog.added, name, source, TypeSource, "types")

    def add_names(self, name: str, source: NameSource) -> None:
        """Give the target a source of names for code, which users see as `name!Code`, until it is detached."""
        from memscope_mcp.extensions.plugin_sources import add_source

        add_source(self._session.lease().program.name_sources, name, source, NameSource, "names")

    def add_frames(self, name: str, source: FrameSource) -> None:
        """Let stacks pass through a runtime's own code, until the target is detached."""
        from memscope_mcp.extensions.plugin_sources import add_source

        add_source(self._session.lease().program.frame_sources, name, source, FrameSource, "frames")

    def add_instances(self, name: str, source: InstanceSource) -> None:
        """Give `findInstances` a runtime's classes and objects, until the target is detached."""
        from memscope_mcp.extensions.plugin_sources import add_source

        add_source(self._session.lease().program.instance_sources, name, source, InstanceSource, "instances")

    def view(self) -> TargetView:
        """Return a view of the present target, which a source may keep and use from any thread."""
        return TargetView(self._session.lease().program)

    # Reading

    @property
    def pointer_size(self) -> int:
        """The size of the target's pointers: 8, or 4 in a 32-bit program."""
        return self._session.lease().program.arch.pointer_size

    def read_bytes(self, address: int, size: int) -> bytes:
        with self._session.reading() as program, _failing_with(MemoryReadError):
            return program.read(int(address), int(size))

    def read_string(self, address: int, max_length: int | None = None) -> str:
        """Return the text before the first NUL, as far as it is readable, or at most `max_length` bytes of it."""
        with self._session.reading() as program, _failing_with(MemoryReadError):
            limit = program.max_read.value if max_length is None else int(max_length)
            program.max_read.check(limit, "A string")
            text = _readable_text(program.memory, program.check_address(int(address)), limit)
            if max_length is None and len(text) == limit:
                raise program.max_read.exceeded("A string")
        return text.decode(errors="replace")

    def read_ptr(self, address: int) -> int:
        with self._session.reading() as program, _failing_with(MemoryReadError):
            return program.read_pointer(int(address))

    def read_int32(self, address: int) -> int:
        return int.from_bytes(self.read_bytes(address, 4), "little", signed=True)

    def read_uint32(self, address: int) -> int:
        return int.from_bytes(self.read_bytes(address, 4), "little")

    def read_float(self, address: int) -> float:
        return float(*struct.unpack("<f", self.read_bytes(address, 4)))

    def read_double(self, address: int) -> float:
        return float(*struct.unpack("<d", self.read_bytes(address, 8)))

    # Writing: a value that does not fit is refused

    def write_bytes(self, address: int, data: bytes) -> None:
        with self._session.lease() as lease, _failing_with(MemoryWriteError):
            # bytes() alone would take a table's keys
            lease.attachment.writer.write(int(address), bytes(memoryview(data)), code_too=True)

    def write_byte(self, address: int, value: int) -> None:
        self._write_integer(address, value, 1)

    def write_int32(self, address: int, value: int) -> None:
        self._write_integer(address, value, 4)

    def write_int64(self, address: int, value: int) -> None:
        self._write_integer(address, value, 8)

    write_uint32 = write_int32
    write_uint64 = write_int64

    def write_ptr(self, address: int, value: int) -> None:
        self._write_integer(address, value, self.pointer_size)

    def write_float(self, address: int, value: float) -> None:
        with _failing_with(MemoryWriteError):
            data = float_bytes(value)
        self.write_bytes(address, data)

    def write_double(self, address: int, value: float) -> None:
        self.write_bytes(address, struct.pack("<d", value))

    def _write_integer(self, address: int, value: int, size: int) -> None:
        with _failing_with(MemoryWriteError):
            data = integer_bytes(value, size)
        self.write_bytes(address, data)

    # Pages

    def is_valid_pointer(self, value: int) -> bool:
        return could_be_pointer(self._session, value)

    def is_memory_writable(self, address: int) -> bool:
        return self.is_memory_range_writable(address, 1)

    def is_memory_range_writable(self, address: int, size: int) -> bool:
        try:
            with self._session.reading() as program:
                return size > 0 and program.is_writable(address, size)
        except MemscopeError:
            return False

    def virtual_protect(self, address: int, size: int, new_protection: int) -> int:
        """Change the protection of pages, and return what the first had before."""
        with self._session.changing() as writer:
            return writer.protect(address, size, new_protection)

    def allocate(self, size: int, executable: bool = False) -> int:
        """Allocate zeroed memory that lasts until `free` or detach. Raises `MemoryError` if there is none."""
        with self._session.lease() as lease:
            try:
                return lease.attachment.allocations.allocate(size, executable=executable)
            except MemscopeError as error:
                if error.error is Code.ALLOCATION_FAILED:
                    raise MemoryError(error.detail) from None
                raise

    def allocate_near(self, target: int, size: int, executable: bool = True) -> int | None:
        """Like `allocate`, within reach of a 32-bit displacement from `target`. Returns None if there is no room."""
        with self._session.lease() as lease:
            return lease.attachment.allocations.allocate_near(target, size, executable=executable)

    def free(self, address: int) -> bool:
        return _succeeds(self._free, address)

    # Lifecycle

    def switch_process(self, process_name: str, pid: int = 0) -> bool:
        return _succeeds(self._session.attach, process_name, pid)

    def ensure_attached(self) -> bool:
        return _succeeds(self._session.reconnect_if_exited) and self._session.current is not None

    def refresh_modules(self) -> bool:
        return _succeeds(self._session.refresh)

    def detach(self) -> None:
        self._session.detach()

    def register_on_attach(self, name: str, callback: Callable[["Session"], object]) -> None:
        self._check_callback_name(name)
        self._session.on_attach[callback_key(name)] = lambda: callback(self)

    def register_on_detach(self, name: str, callback: Callable[["Session", bool], object]) -> None:
        self._check_callback_name(name)
        self._session.on_detach[callback_key(name)] = lambda alive: callback(self, alive)

    @contextmanager
    def acquire_scan_lease(self) -> Iterator[ScanLease]:
        """Keeps the generation from ending. Leave soon after `lifecycle_cancel` is set."""
        try:
            lease = self._session.lease()
        except MemscopeError as error:
            exited = error.error is Code.TARGET_EXITED
            raise error.recoded(Code.TARGET_CHANGED if exited else Code.PROCESS_NOT_ATTACHED) from None
        with lease:
            attachment, handle = lease.attachment, lease.attachment.target.process_handle
            yield ScanLease(
                lease.generation, attachment.program.pid, handle, attachment.label, lease.program.modules, lease.retired
            )

    def _sole_module(self, name: str) -> Module | None:
        self._session.expect_changes()
        found = snapshot.find_all(name) if (snapshot := self.module_snapshot) else ()
        return found[0] if len(found) == 1 else None

    def _free(self, address: int) -> None:
        with self._session.lease() as lease:
            lease.attachment.allocations.free(address)


def callback_key(name: str) -> str:
    """Keeps extensions' callbacks apart from the server's own."""
    return f"extension {name}"


def _readable_text(memory: Memory, address: int, limit: int) -> bytes:
    """Return the bytes before the first NUL, the end of readable memory or `limit`, whichever comes first."""
    data = b""
    with suppress(MemscopeError):
        while len(data) < limit and b"\0" not in data:
            size = min(limit - len(data), max(PAGE_SIZE, len(data)))
            part = read_prefix(memory, address + len(data), size)
            data += part
            if len(part) < size:
                break
    return data.partition(b"\0")[0]


@contextmanager
def _failing_with(kind: type[MemscopeError]) -> Iterator[None]:
    try:
        yield
    except MemscopeError as error:
        raise kind(error.error, error.detail) from None


def _succeeds(action: Callable[..., object], *arguments: Any) -> bool:
    try:
        action(*arguments)
    except MemscopeError:
        return False
    return True
