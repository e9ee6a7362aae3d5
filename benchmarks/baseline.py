"""What the server is measured against, written without any of its code."""

import ctypes
import mmap
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from benchmarks.report import expect
from tests.support.child import MIB
from tests.support.client import Server
from tests.support.usage import usage


def bare_reader(pid: int, size: int, memory: mmap.mmap | None = None) -> Callable[[int], bool]:
    """One system call that reads `size` bytes, with all that can be prepared in advance prepared."""
    buffer = (ctypes.c_char * size).from_buffer(memory or _aligned(size))
    if sys.platform == "win32":
        process, read = _open_process(pid), ctypes.WinDLL("kernel32").ReadProcessMemory
        read.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
        return lambda address: read(process, address, buffer, size, None) != 0
    local, remote = (ctypes.c_size_t * 2)(ctypes.addressof(buffer), size), (ctypes.c_size_t * 2)(0, size)
    readv = ctypes.CDLL(None).process_vm_readv
    readv.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_ulong]

    def read_at(address: int, _buffer: object = buffer) -> bool:
        remote[0] = address
        return readv(pid, local, 1, remote, 1, 0) == size

    return read_at


def copy_loop(pid: int, start: int, size: int, threads: int = 1) -> Callable[[], None]:
    """The copy limit: 1 MiB reads, and nothing else."""
    return copy_mebibytes(pid, range(start, start + size, MIB), threads)


def copy_mebibytes(pid: int, starts: Sequence[int], threads: int = 1) -> Callable[[], None]:
    """The same for memory that is not in one piece."""
    readers, pool = [bare_reader(pid, MIB) for _ in range(threads)], ThreadPoolExecutor(threads)

    def copy() -> None:
        addresses = iter(starts)
        expect(all(pool.map(lambda read: all(map(read, addresses)), readers)), True)

    return copy


def bare_chunks(pid: int, starts: Sequence[int]) -> Iterator[mmap.mmap]:
    read = bare_reader(pid, MIB, memory := _aligned(MIB))
    for address in starts:
        expect(read(address), True)
        yield memory


def _aligned(size: int) -> mmap.mmap:
    """The kernel copies fastest into it."""
    return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)


def resident_mebibytes(server: Server) -> tuple[float, float]:
    """The server's resident memory now, and at its peak."""
    return usage(server.pid())[:2]


def _open_process(pid: int) -> ctypes.c_void_p:
    open_process = ctypes.WinDLL("kernel32").OpenProcess
    open_process.restype = ctypes.c_void_p
    return ctypes.c_void_p(open_process(0x410, False, pid))
