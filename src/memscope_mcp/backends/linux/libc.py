"""The system calls that Python does not wrap, or wraps only if it was built on a recent Linux, which conda's is not."""

import ctypes
import os
import struct
from array import array
from collections.abc import Callable, Sequence
from typing import Any

_IOVEC_PAIR = struct.Struct("PNPN")
_SYS_PERF_EVENT_OPEN, _PERF_CLOSE_ON_EXEC = 298, 8
_SYS_PIDFD_OPEN, _SYS_PIDFD_GETFD = 434, 438
_GET_ROBUST_LIST = {"x86_64": 274, "aarch64": 100}


class Libc:
    def __init__(self) -> None:
        library = ctypes.CDLL(None, use_errno=True)
        word, pointer, integer = ctypes.c_ulong, ctypes.c_void_p, ctypes.c_int

        def bind(name: str, result: Any, *arguments: Any) -> Any:
            return ctypes.CFUNCTYPE(result, *arguments, use_errno=True)((name, library))

        self._readv = bind("process_vm_readv", ctypes.c_ssize_t, integer, pointer, word, pointer, word, word)
        self._writev = bind("process_vm_writev", ctypes.c_ssize_t, integer, pointer, word, pointer, word, word)
        self._unchecked_readv = library.process_vm_readv
        self._ptrace = bind("ptrace", ctypes.c_long, integer, integer, pointer, pointer)
        self._syscall = bind("syscall", ctypes.c_long, *[ctypes.c_long] * 6)
        self._ioctl = bind("ioctl", integer, integer, word, pointer)

    def read(self, pid: int, address: int, buffer: memoryview) -> int:
        """Read another process's memory. Return the count of leading bytes read, or a negated errno."""
        size = len(buffer)
        local = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        vectors = _IOVEC_PAIR.pack(local, size, address, size)
        count: int = self._readv(pid, vectors, 1, vectors[16:], 1, 0)
        return count if count >= 0 else -ctypes.get_errno()

    def write(self, pid: int, address: int, data: bytes) -> int:
        """Write where the pages' protection allows it. Return the count of leading bytes written, or -1."""
        copy = array("B", data)
        vectors = _IOVEC_PAIR.pack(copy.buffer_info()[0], len(data), address, len(data))
        return int(self._writev(pid, vectors, 1, vectors[16:], 1, 0))

    def fixed_reader(self, size: int) -> tuple[Callable[..., int], tuple[Any, ...], "array[int]", "array[int]"]:
        """Prepare many reads of one size.

        Returns `process_vm_readv`, its arguments after the pid, the remote iovec to set the address in, and the buffer.
        """
        buffer = array("B", bytes(size))
        local, remote = array("Q", (buffer.buffer_info()[0], size)), array("Q", (0, size))
        local_vector, remote_vector = (ctypes.byref(ctypes.c_char.from_buffer(vector)) for vector in (local, remote))
        one = ctypes.c_ulong(1)
        return self._unchecked_readv, (local_vector, one, remote_vector, one, None), remote, buffer

    def ptrace(self, request: int, tid: int, data: "int | array[int]" = 0, address: int = 0) -> int:
        return _check(self._ptrace(request, tid, address, data if isinstance(data, int) else data.buffer_info()[0]))

    def copy_descriptor(self, pid: int, descriptor: int) -> int:
        """Return a descriptor of our own for what another process has open."""
        process = _check(self._syscall(_SYS_PIDFD_OPEN, pid, 0, 0, 0, 0))
        try:
            return _check(self._syscall(_SYS_PIDFD_GETFD, process, descriptor, 0, 0, 0))
        finally:
            os.close(process)

    def robust_list(self, tid: int) -> int:
        """Return the head of a 64-bit thread's robust list, which lies in the C library's record of it, or 0."""
        answer = array("Q", (0, 0))
        if number := _GET_ROBUST_LIST.get(os.uname().machine):
            self._syscall(number, tid, answer.buffer_info()[0], answer.buffer_info()[0] + 8, 0, 0)
        return answer[0]

    def perf_event_open(self, attributes: bytes, tid: int, processor: int) -> int:
        """Open a perf event for a thread, and return its descriptor. The call's number is that of x86-64."""
        copy = array("B", attributes)
        return _check(
            self._syscall(_SYS_PERF_EVENT_OPEN, copy.buffer_info()[0], tid, processor, -1, _PERF_CLOSE_ON_EXEC)
        )

    def ioctl_number(self, descriptor: int, request: int, number: int) -> None:
        _check(self._ioctl(descriptor, request, number))

    def ioctl(self, descriptor: int, request: int, words: Sequence[int]) -> tuple[int, Sequence[int]]:
        """Make an ioctl that takes a structure of 64-bit words. Return its result, and the words afterwards."""
        argument = array("Q", words)
        return _check(self._ioctl(descriptor, request, argument.buffer_info()[0])), argument


def _check(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result
