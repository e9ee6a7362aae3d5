"""Makes the file for a dump or a table. A dump cannot be taken again, so nothing that fails at the end may cost it."""

import errno
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from memscope_mcp.paths import private_opener


@contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """Create a private file that replaces no other, and is gone if writing it fails. Raises OSError."""
    if os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, "it exists, and is never replaced")
    if nameless := _nameless_file(path.parent):
        with nameless:
            yield nameless
            _put_on_disk(nameless)
            _give_name(nameless, path)
        return
    # It has its name from the start: Windows refuses to rename a file while a virus scanner reads it.
    file = open(path, "xb", opener=private_opener)  # noqa: SIM115
    try:
        with file:
            yield file
            _put_on_disk(file)
    except BaseException:
        with suppress(OSError):
            path.unlink()
        raise


def _nameless_file(folder: Path) -> BinaryIO | None:
    """Open a file that vanishes if the server is killed. Only Linux has them, and not on every file system."""
    if sys.platform == "linux":
        with suppress(OSError):
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o600), "wb")
    return None


def _put_on_disk(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _give_name(file: BinaryIO, path: Path) -> None:
    def link(name: Path) -> None:
        # Without a folder's descriptor, which an absolute path ignores, Python would link the link itself.
        os.link(f"/proc/self/fd/{file.fileno()}", name, src_dir_fd=file.fileno())

    try:
        link(path)
    except OSError as error:
        link(other := path.with_name(f"dump-{secrets.token_hex(4)}"))
        raise OSError(error.errno, f"{error.strerror}. The dump is whole, and was saved as {other} instead") from None
