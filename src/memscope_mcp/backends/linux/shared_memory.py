"""Maps one file in memory into both the target and the server."""

import errno
import fcntl
import mmap
import os
from collections.abc import Callable

from memscope_mcp.backends.linux import procfs
from memscope_mcp.backends.linux.tracer.abi import X64_ABI

NAME = b"memscope-ring\0"
SYSTEM_CALLS_FOR_THE_FILE = (X64_ABI.numbers["memfd_create"], X64_ABI.numbers["close"])
# A Python that was built on an old Linux, as conda's is, lacks these.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK = 1033, 2


def map_into_both(pid: int, system_call: Callable[..., int], name: int, size: int) -> tuple[int, int]:
    """Return the address in the target, and our own descriptor of the file. Raises OSError.

    `system_call` runs in the target, which holds `NAME` at the address `name`. The target makes the file, since one in
    a container or of another user could not open ours.
    """
    theirs = system_call("memfd_create", name, _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    try:
        path = f"/proc/{procfs.living_task(pid)}/fd/{theirs}"
        ours = os.open(path, os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            # Only such a file takes the seal. Without it, a target could shorten the file, and our reads would fault.
            fcntl.fcntl(ours, _F_ADD_SEALS, _F_SEAL_SHRINK)
            if os.fstat(ours).st_size:
                raise OSError(errno.EBUSY, "the target has put another file in its place")
            return system_call("mmap", 0, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, theirs, 0), ours
        except BaseException:
            os.close(ours)
            raise
    finally:
        system_call("close", theirs)


def filled_view(descriptor: int, size: int) -> mmap.mmap:
    """Give the file its pages now, so that the target cannot fault for want of one, and map it. It is then closed."""
    try:
        os.posix_fallocate(descriptor, 0, size)
        return mmap.mmap(descriptor, size)
    finally:
        os.close(descriptor)
