"""Changes a live Linux process."""

import errno
import mmap
import os

from memscope_mcp.address import hex_address
from memscope_mcp.backends.linux.libc import Libc
from memscope_mcp.backends.linux.remote_syscall import remote_syscall
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.target import EXECUTABLE, READABLE, WRITABLE, Protection, Target

_SYS_MMAP, _SYS_MPROTECT, _SYS_MUNMAP = 9, 10, 11
_MAP_FIXED_NOREPLACE = 0x100000


class LinuxControl:
    def __init__(self, libc: Libc, target: Target, memory: int) -> None:
        self._libc = libc
        self._target = target
        self._memory = memory
        self._sizes: dict[int, int] = {}

    def write(self, address: int, data: bytes) -> int:
        try:
            return os.pwrite(self._memory, data, address)
        except OSError:
            return 0

    def allocate(self, size: int, *, executable: bool, at: int | None = None) -> int:
        access = mmap.PROT_READ | mmap.PROT_WRITE | (mmap.PROT_EXEC if executable else 0)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | (0 if at is None else _MAP_FIXED_NOREPLACE)
        try:
            address = self._call(_SYS_MMAP, at or 0, size, access, flags, -1, 0)
            if at is not None and address != at:  # kernels before 4.17 take the address as a hint
                self._call(_SYS_MUNMAP, address, size)
                raise OSError(errno.EEXIST, "the address is in use")
        except OSError as error:
            raise MemscopeError(Code.ALLOCATION_FAILED, f"Cannot allocate {size} bytes: {error.strerror}.") from None
        self._sizes[address] = size
        return address

    def free(self, address: int) -> None:
        try:
            self._call(_SYS_MUNMAP, address, self._sizes[address])
        except OSError as error:
            detail = f"Cannot free {hex_address(address)}: {error.strerror}."
            raise MemscopeError(Code.ALLOCATION_FAILED, detail) from None
        del self._sizes[address]

    def protect(self, address: int, size: int, protection: int) -> None:
        kinds = ((READABLE, mmap.PROT_READ), (WRITABLE, mmap.PROT_WRITE), (EXECUTABLE, mmap.PROT_EXEC))
        access = sum(flag for mask, flag in kinds if protection & mask)
        start = address - address % mmap.PAGESIZE
        try:
            if protection not in list(Protection):
                raise OSError(errno.EINVAL, f"Linux has no protection {protection:#x}")
            self._call(_SYS_MPROTECT, start, address + size - start, access)
        except OSError as error:
            detail = f"Cannot change the protection at {hex_address(address)}: {error.strerror}."
            raise MemscopeError(Code.WRITE_ERROR, detail) from None

    def _call(self, number: int, *arguments: int) -> int:
        return remote_syscall(self._libc, self._target, number, arguments)
