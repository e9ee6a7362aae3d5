"""What a process's environment block says of it."""

import ctypes
import struct

from memscope_mcp.backends.windows.handle import ProcessHandle
from memscope_mcp.target import ENVIRONMENT_LIMIT

# Offsets in the x64 PEB and RTL_USER_PROCESS_PARAMETERS.
_BEING_DEBUGGED, _PARAMETERS, _API_SET_MAP = 0x2, 0x20, 0x68
_CURRENT_DIRECTORY, _COMMAND_LINE, _ENVIRONMENT = 0x38, 0x70, 0x80


class Peb:
    """Raises OSError for whatever cannot be read."""

    def __init__(self, handle: ProcessHandle) -> None:
        self._handle = handle
        basic_information = (ctypes.c_uint64 * 6)()
        if handle.win32.NtQueryInformationProcess(handle.value, 0, basic_information, 48, None) < 0:
            raise OSError("the process has no readable environment block")
        self._address: int = basic_information[1]

    def command_line(self) -> str:
        return self._string(_COMMAND_LINE)

    def current_directory(self) -> str:
        return self._string(_CURRENT_DIRECTORY)

    def being_debugged(self) -> bool:
        return self._read(self._address + _BEING_DEBUGGED, 1) != b"\0"

    def environment(self) -> str:
        address = self._pointer(self._parameters() + _ENVIRONMENT)
        region = self._handle.query(address)
        size = min(ENVIRONMENT_LIMIT, region.base + region.size - address)
        return self._read(address, size).decode("utf-16-le", errors="replace")

    def api_set_map(self) -> int:
        return self._pointer(self._address + _API_SET_MAP)

    def _parameters(self) -> int:
        return self._pointer(self._address + _PARAMETERS)

    def _pointer(self, address: int) -> int:
        return int.from_bytes(self._read(address, 8), "little")

    def _string(self, offset: int) -> str:
        length, address = struct.unpack("<H6xQ", self._read(self._parameters() + offset, 16))
        return self._read(address, length).decode("utf-16-le", errors="replace")

    def _read(self, address: int, size: int) -> bytes:
        buffer = bytearray(size)
        if size and not self._handle.read_into(address, memoryview(buffer)):
            raise self._handle.win32.error("ReadProcessMemory")
        return bytes(buffer)
