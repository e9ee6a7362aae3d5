"""Threads by their Win32 handles."""

import ctypes
import struct
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from memscope_mcp.backends.windows.api import ERROR_INVALID_PARAMETER, STILL_ACTIVE, Win32
from memscope_mcp.backends.windows.handle import ShadowStack, shadow_stack_policy
from memscope_mcp.target import SuspendedThread, Target

_QUERY_INFORMATION = 0x40
_ACCESS = 0x2 | 0x8 | 0x10 | _QUERY_INFORMATION  # SUSPEND_RESUME, GET_CONTEXT, SET_CONTEXT
_FAILED = 0xFFFFFFFF
_CONTEXT_SIZE, _FLAGS_OFFSET, _RSP_OFFSET, RIP_OFFSET, _CONTEXT_CONTROL = 1232, 0x30, 0x98, 0xF8, 0x100001
_DEBUG_OFFSET, _CONTEXT_DEBUG_REGISTERS, _CONTEXT_ALL = 0x48, 0x100010, 0x10001F


class DebugRegisters(NamedTuple):
    addresses: tuple[int, ...]
    status: int  # Dr6
    control: int  # Dr7


def still_running(target: Target, stopped: Collection[int]) -> Iterator[int]:
    """The ids that are not in `stopped`, to which the caller adds as it goes.

    It lists threads until nothing changes, since one may start another before it is stopped. An id whose thread had
    ended comes again if it is listed again, since it may be a new thread's by then.
    """
    tried: set[int] = set()
    while True:
        count, running = len(stopped), [thread.tid for thread in target.threads() if thread.tid not in stopped]
        yield from running
        if len(stopped) == count and tried.issuperset(running):
            return
        tried.update(running)


class WindowsThreads:
    def __init__(self, win32: Win32) -> None:
        self._win32 = win32
        self._suspended: set[SuspendedThread] = set()

    def create(self, target: Target, start: int) -> int:
        handle: int | None = self._win32.CreateRemoteThread(target.process_handle, None, 0, start, None, 0, None)
        if not handle:
            raise self._win32.error("CreateRemoteThread")
        return handle

    def wait(self, handle: int, timeout_ms: int) -> bool:
        return bool(self._win32.WaitForSingleObject(handle, timeout_ms) == 0)

    def close(self, handle: int) -> bool:
        return bool(self._win32.CloseHandle(handle))

    def suspend_all(self, target: Target) -> list[SuspendedThread]:
        """Leaves out those that refuse, where `frozen` waits for them."""
        threads: dict[int, SuspendedThread] = {}
        for tid in still_running(target, threads):
            with suppress(OSError):
                if thread := self.suspend(tid, target.identity.process.pid):
                    threads[tid] = thread
                    self._context(thread.handle)  # SuspendThread only asks; this waits until it has stopped
        return list(threads.values())

    def resume(self, threads: Iterable[SuspendedThread]) -> None:
        for thread in threads:
            if thread in self._suspended:  # a handle that was closed may be another's by now
                self._suspended.remove(thread)
                self._win32.ResumeThread(thread.handle)
                self.close(thread.handle)

    def resume_all(self) -> None:
        self.resume(list(self._suspended))

    def environment_block(self, tid: int) -> int:
        """The address of a thread's TEB, or 0."""
        basic = ctypes.create_string_buffer(48)  # THREAD_BASIC_INFORMATION
        if handle := self._win32.OpenThread(_QUERY_INFORMATION, False, tid):
            self._win32.NtQueryInformationThread(handle, 0, basic, len(basic), None)
            self.close(handle)
        return int.from_bytes(basic.raw[8:16], "little")

    def instruction_pointer(self, handle: int) -> int:
        return self.position(handle)[0]

    def position(self, handle: int) -> tuple[int, int]:
        """The instruction pointer and the stack pointer."""
        context = self._context(handle)
        rip, rsp = (int(*struct.unpack_from("<Q", context, offset)) for offset in (RIP_OFFSET, _RSP_OFFSET))
        return rip, rsp

    def set_instruction_pointer(self, handle: int, address: int) -> None:
        context = self._context(handle)
        struct.pack_into("<Q", context, RIP_OFFSET, address)
        if not self._win32.SetThreadContext(handle, context):
            raise self._win32.error("SetThreadContext")

    def may_move(self, target: Target) -> bool:
        """Whether Windows lets a thread go on in our code when it was stopped elsewhere."""
        policy = shadow_stack_policy(self._win32, target.process_handle)
        is_lenient = policy & (ShadowStack.IP_VALIDATION_AUDITED | ShadowStack.IP_VALIDATION_RELAXED)
        return ShadowStack.IP_VALIDATION not in policy or bool(is_lenient)

    def whole_context(self, handle: int) -> bytes:
        return self._context(handle, _CONTEXT_ALL).raw

    def debug_registers(self, handle: int) -> DebugRegisters:
        context = self._context(handle, _CONTEXT_DEBUG_REGISTERS)
        *addresses, status, control = struct.unpack_from("<6Q", context, _DEBUG_OFFSET)
        return DebugRegisters(tuple(addresses), status, control)

    def set_debug_registers(self, handle: int, registers: DebugRegisters) -> None:
        context = self._context(handle, _CONTEXT_DEBUG_REGISTERS)
        struct.pack_into("<6Q", context, _DEBUG_OFFSET, *registers.addresses, *registers[1:])
        if not self._win32.SetThreadContext(handle, context):
            raise self._win32.error("SetThreadContext")

    def suspend(self, tid: int, pid: int) -> SuspendedThread | None:
        """None if the thread has ended."""
        if not (handle := self._win32.OpenThread(_ACCESS, False, tid)):
            if (error := self._win32.error("OpenThread")).code == ERROR_INVALID_PARAMETER:
                return None
            raise error
        try:
            # The id may have passed to another process since it was listed.
            if self._win32.GetProcessIdOfThread(handle) == pid and self._is_running(handle):
                if self._win32.SuspendThread(handle) == _FAILED:
                    raise self._win32.error("SuspendThread")
                self._suspended.add(thread := SuspendedThread(tid, handle))
                handle = None
                return thread
        finally:
            if handle:
                self.close(handle)
        return None

    def _is_running(self, handle: int) -> bool:
        code = ctypes.c_uint32(STILL_ACTIVE)
        self._win32.GetExitCodeThread(handle, ctypes.byref(code))
        return code.value == STILL_ACTIVE

    def _context(self, handle: int, parts: int = _CONTEXT_CONTROL) -> "ctypes.Array[ctypes.c_char]":
        storage = ctypes.create_string_buffer(_CONTEXT_SIZE + 16)
        context = (ctypes.c_char * _CONTEXT_SIZE).from_buffer(storage, -ctypes.addressof(storage) % 16)
        struct.pack_into("<I", context, _FLAGS_OFFSET, parts)
        if not self._win32.GetThreadContext(handle, context):
            raise self._win32.error("GetThreadContext")
        return context
