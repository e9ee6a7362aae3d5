"""Every call into the operating system."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from memscope_mcp.errors import Code, MemscopeError

if TYPE_CHECKING:  # the tracer's process imports this package too, and the first stop waits for that
    from memscope_mcp.settings import Settings
    from memscope_mcp.target.host import Host
    from memscope_mcp.target.target import OpenTarget


def native_host() -> "Host":
    if sys.maxsize < 1 << 32:
        raise MemscopeError(Code.UNSUPPORTED_TARGET, "memscope-mcp needs a 64-bit Python.")
    if sys.platform == "win32":
        from memscope_mcp.backends.windows.host import WindowsHost

        return WindowsHost()
    elif sys.platform == "linux":  # noqa: RET505 - mypy follows the platform only through elif
        from memscope_mcp.backends.linux.host import LinuxHost

        return LinuxHost()
    else:
        raise MemscopeError(Code.UNSUPPORTED_TARGET, f"memscope-mcp runs on Windows and Linux, not {sys.platform}.")


def open_dump(path: Path, settings: "Settings", scratch: Path) -> "OpenTarget":
    from memscope_mcp.backends import dump

    return dump.open_dump(path, settings, scratch)
