"""Threads by their Win32 handles."""

import ctypes
import struct
from collections.abc import Iterable
from contextlib import suppress

from memscope_mcp.backends.windows.api import Win32
from memscope_mcp.target import SuspendedThread, Target

_ACCESS = 0x2 | 0x8 | 0x10 | 0x40  # SUSPEND_RESUME, GET_CONTEXT, SET_CONTEXT, QUERY_INFORMATION
_FAILED = 0xFFFFFFFF
_CONTEXT_SIZE, _FLAGS_OFFSET, _RIP_OFFSET, _CONTEXT_CONTROL = 1232, 0x30, 0xF8, 0x100001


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
        """Lists threads until no new one appears, since one may start another before it is stopped."""
        tried: set[int] = set()
        threads = []
        while fresh := [thread.tid for thread in target.threads() if thread.tid not in tried]:
            tried.update(fresh)
            threads += [thread for tid in fresh if (thread := self._suspend(tid, target.identity.process.pid))]
        return threads

    def resume(self, threads: Iterable[SuspendedThread]) -> None:
        for thread in threads:
            if thread in self._suspended:  # a handle that was closed may be another's by now
                self._suspended.remove(thread)
                self._win32.ResumeThread(thread.handle)
                self.close(thread.handle)

    def resume_all(self) -> None:
        self.resume(list(self._suspended))

    def instruction_pointer(self, handle: int) -> int:
        return int(*struct.unpack_from("<Q", self._context(handle), _RIP_OFFSET))

    def set_instruction_pointer(self, handle: int, address: int) -> None:
        context = self._context(handle)
        struct.pack_into("<Q", context, _RIP_OFFSET, address)
        if not self._win32.SetThreadContext(handle, context):
            raise self._win32.error("SetThreadContext")

    def _suspend(self, tid: int, pid: int) -> SuspendedThread | None:
        if not (handle := self._win32.OpenThread(_ACCESS, False, tid)):
            return None
        # The id may have passed to another process since it was listed.
        if self._win32.GetProcessIdOfThread(handle) != pid or self._win32.SuspendThread(handle) == _FAILED:
            self.close(handle)
            return None
        self._suspended.add(thread := SuspendedThread(tid, handle))
        with suppress(OSError):
            self._context(handle)  # SuspendThread only asks; this returns once the thread has stopped
        return thread

    def _context(self, handle: int) -> "ctypes.Array[ctypes.c_char]":
        storage = ctypes.create_string_buffer(_CONTEXT_SIZE + 16)
        context = (ctypes.c_char * _CONTEXT_SIZE).from_buffer(storage, -ctypes.addressof(storage) % 16)
        struct.pack_into("<I", context, _FLAGS_OFFSET, _CONTEXT_CONTROL)
        if not self._win32.GetThreadContext(handle, context):
            raise self._win32.error("GetThreadContext")
        return context
