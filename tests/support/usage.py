"""What a process holds."""

import ctypes
import os
from pathlib import Path
from typing import NamedTuple

from memscope_mcp.backends import native_host
from tests.support.child import MIB, WINDOWS


class Usage(NamedTuple):
    mebibytes: float
    peak_mebibytes: float
    threads: int
    handles: int


def usage(pid):
    threads = len(native_host().threads(pid))
    if not WINDOWS:
        status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        sizes = (int(status[name].split()[0]) / 1024 for name in ("VmRSS", "VmHWM"))
        return Usage(*sizes, threads, len(os.listdir(f"/proc/{pid}/fd")))  # noqa: PTH208
    kernel32, counters = ctypes.WinDLL("kernel32"), (ctypes.c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS
    kernel32.OpenProcess.restype = ctypes.c_void_p
    process = ctypes.c_void_p(kernel32.OpenProcess(0x450, False, pid))
    assert kernel32.K32GetProcessMemoryInfo(process, counters, 72)
    # Wine's GetProcessHandleCount says 0, so try each value that a handle can have.
    handles, copy = 0, ctypes.c_void_p()
    for value in range(4, 0x2000, 4):
        if kernel32.DuplicateHandle(process, ctypes.c_void_p(value), ctypes.c_void_p(-1), ctypes.byref(copy), 0, 0, 2):
            handles += kernel32.CloseHandle(copy)
    kernel32.CloseHandle(process)
    return Usage(counters[2] / MIB, counters[1] / MIB, threads, handles)
