"""Writes one recording, in parts."""

import gzip
import hashlib
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedRandom
from typing import Any, BinaryIO

from memscope_mcp._contrib.netcap import jsonl
from memscope_mcp._contrib.netcap.packets import Packet
from memscope_mcp._contrib.netcap.storage import Folder
from memscope_mcp.paths import check_name

SUFFIX = ".jsonl"
_STAGE = re.compile(r"\.memscope-recording-stage-[0-9a-f]{32}\.tmp")
_STALE_SECONDS = 24 * 3600


class Recorder:
    """Its methods raise OSError, after which it must only be closed."""

    def __init__(self, folder: Folder, name: str, *, compress: bool, part_size: float) -> None:
        self.name = check_name(name)
        self._folder = folder
        self._stem = name.removesuffix(SUFFIX)
        self._compress = compress
        self._part_size = part_size
        self._parts = 1
        self._entries = 0
        self._started = time.monotonic()
        self._file = self._open()
        for stage in filter(_STAGE.fullmatch, folder.names()):
            with suppress(OSError):
                if (folder.path / stage).lstat().st_mtime < time.time() - _STALE_SECONDS:
                    (folder.path / stage).unlink()

    @property
    def path(self) -> str:
        return str(self._folder.path / self.name)

    def write(self, packets: list[Packet]) -> None:
        self._folder.check_unchanged(self.name, self._file)
        size, rest = self._file.seek(0, os.SEEK_END), memoryview(b"".join(map(jsonl.encode, packets)))
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
            os.fsync(self._file.fileno())
        except OSError:
            with suppress(OSError):
                self._file.truncate(size)  # so that it still ends with a whole line
            raise
        self._entries += len(packets)
        if self._file.tell() >= self._part_size:
            self._finish_part()
            self._parts += 1
            self.name = f"{self._stem}_part{self._parts:03}{SUFFIX}"
            self._file = self._open()

    def finish(self) -> dict[str, Any]:
        self._finish_part()
        summary = {"total_entries": self._entries, "duration_seconds": round(time.monotonic() - self._started, 1)}
        return {
            "path": self.path + ".gz" * self._compress,
            **summary,
            "parts": self._parts,
            "compressed": self._compress,
        }

    def close(self) -> None:
        self._file.close()

    def _open(self) -> BinaryIO:
        file = self._folder.open(self.name, os.O_RDWR | os.O_CREAT | os.O_APPEND)
        if file.seek(0, os.SEEK_END) and file.seek(-1, os.SEEK_END) >= 0 and file.read(1) != b"\n":
            file.close()
            raise OSError(
                f"{self.path} ends in the middle of a line, so nothing can be appended; it can still be loaded"
            )
        return file

    def _finish_part(self) -> None:
        self.close()
        if not self._compress:
            return
        if self._folder.has(f"{self.name}.gz"):
            raise OSError(f"{self.path}.gz exists, so the plain file stays as it is")
        with self._folder.open(self.name) as plain, staged(self._folder, f"{self.name}.gz") as stage:
            with gzip.GzipFile(self.name, "wb", 6, stage) as packed:
                shutil.copyfileobj(plain, packed)
            plain.seek(0)
            stage.seek(0)
            if _digest(plain) != _digest(gzip.GzipFile(None, "rb", fileobj=stage)):
                raise OSError("the compressed copy differs from the recording")
        (self._folder.path / self.name).unlink()


def _digest(file: Any) -> bytes:
    return hashlib.file_digest(file, "sha256").digest()


@contextmanager
def staged(folder: Folder, name: str) -> Iterator[BinaryIO]:
    """A new file that appears under `name` only once it is whole."""
    stage = f".memscope-recording-stage-{secrets.token_hex(16)}.tmp"
    try:
        with folder.open(stage, os.O_RDWR | os.O_CREAT | os.O_EXCL) as raw, BufferedRandom(raw) as file:  # type: ignore[arg-type]
            yield file
            file.flush()
            os.fsync(file.fileno())
        folder.publish(stage, name)
    finally:
        (folder.path / stage).unlink(missing_ok=True)
