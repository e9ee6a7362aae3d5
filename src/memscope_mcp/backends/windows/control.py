"""Changes a live Windows process."""

from collections.abc import Callable
from ctypes import byref, c_uint32

from memscope_mcp.address import hex_address
from memscope_mcp.backends.windows.handle import ProcessHandle
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.target import Protection

_MEM_COMMIT_AND_RESERVE, _MEM_RELEASE = 0x3000, 0x8000


class WindowsControl:
    def __init__(self, handle: ProcessHandle, on_remap: Callable[[], None]) -> None:
        self._handle = handle
        self._win32 = handle.win32
        self._on_remap = on_remap

    def write(self, address: int, data: bytes) -> int:
        if not self._handle.write(address, data):
            return 0
        self._win32.FlushInstructionCache(self._handle.value, address, len(data))
        return len(data)

    def allocate(self, size: int, *, executable: bool, at: int | None = None) -> int:
        protection = Protection.PAGE_EXECUTE_READWRITE if executable else Protection.PAGE_READWRITE
        address: int | None = self._win32.VirtualAllocEx(
            self._handle.value, at, size, _MEM_COMMIT_AND_RESERVE, protection
        )
        if not address:
            error = self._win32.error("VirtualAllocEx")
            raise MemscopeError(Code.ALLOCATION_FAILED, f"Cannot allocate {size} bytes: {error}.")
        return address

    def free(self, address: int) -> None:
        if not self._win32.VirtualFreeEx(self._handle.value, address, 0, _MEM_RELEASE):
            error = self._win32.error("VirtualFreeEx")
            raise MemscopeError(Code.ALLOCATION_FAILED, f"Cannot free {hex_address(address)}: {error}.")
        self._on_remap()

    def protect(self, address: int, size: int, protection: int) -> None:
        if not self._win32.VirtualProtectEx(self._handle.value, address, size, protection, byref(c_uint32())):
            error = self._win32.error("VirtualProtectEx")
            raise MemscopeError(Code.WRITE_ERROR, f"Cannot change the protection at {hex_address(address)}: {error}.")
        self._on_remap()
