"""A project's file on disk, which other servers and the user may change at any moment."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.paths import make_private_folder, written_atomically
from memscope_mcp.project.records import Contents
from memscope_mcp.settings import MIB

FILE_NAME = "project.toml"

_MAX_FILE = 32 * MIB
_LOCK_SECONDS = 30
_SHARING_SECONDS = 1
_SECOND_NS = 1_000_000_000

_Result = TypeVar("_Result")


class _Reading(NamedTuple):
    stamp: tuple[int, ...] | None  # None if it cannot be trusted to show the next edit
    data: bytes
    outcome: Contents | MemscopeError


class Store:
    """Any thread may use it. The libraries for TOML and locks are imported only once there is a file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._last = _Reading(None, b"", Contents())

    def read(self) -> Contents:
        """Return what the file holds now, which the caller must not change. With no file, that is nothing.

        Raises `INVALID_FILE` with the line, `UNSUPPORTED_FORMAT` or `READ_FAILED`.
        """
        return _contents_of(self._refresh())

    @contextmanager
    def changing(self) -> Iterator[Contents]:
        """Yield a copy of what is on disk, and store it as the block leaves it: all of it, or on any failure none.

        No other server writes meanwhile. Raises as `read` does, and `STORAGE_FAILED`.
        """
        from filelock import FileLock, Timeout

        try:
            make_private_folder(self.path.parent)
            path = self.path.resolve()  # it may be a link into a repository
            with FileLock(path.with_name(f".{path.name}.lock"), timeout=_LOCK_SECONDS):
                self._last = self._last._replace(stamp=None)
                reading = self._refresh()
                after = _contents_of(reading).copy()
                yield after
                if after != reading.outcome:
                    data = self._rewritten(reading, after)
                    _patiently(lambda: _write(path, data))
                    self._last = _Reading(None, data, after)
        except Timeout:
            detail = f"Another server has been changing {self.path} for {_LOCK_SECONDS} s, so nothing was stored."
            raise MemscopeError(Code.STORAGE_FAILED, detail) from None
        except OSError as error:
            detail = f"Cannot write {self.path}: {error.strerror}. It is as it was."
            raise MemscopeError(Code.STORAGE_FAILED, detail) from None

    def _refresh(self) -> _Reading:
        last = self._last
        try:
            status = self.path.stat()
            stamp = (status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino)
            if stamp == last.stamp:
                return last
            is_settled = _is_settled(status.st_mtime_ns)
            if status.st_size > _MAX_FILE:
                raise MemscopeError(Code.INVALID_FILE, f"Cannot use {self.path}: it has over {_MAX_FILE // MIB} MiB.")
            data = _patiently(self.path.read_bytes)
        except (FileNotFoundError, NotADirectoryError):
            stamp, is_settled, data = (0, 0, 0, 0), False, b""
        except OSError as error:
            raise MemscopeError(Code.READ_FAILED, f"Cannot read {self.path}: {error.strerror}.") from None
        outcome = last.outcome if data == last.data else self._parse(data)
        self._last = reading = _Reading(stamp if is_settled else None, data, outcome)
        return reading

    def _parse(self, data: bytes) -> Contents | MemscopeError:
        from memscope_mcp.project.reading import decode, parse

        try:
            return parse(decode(data))
        except MemscopeError as error:
            detail = f"Cannot use {self.path}: {error.detail}. The file is left as it is."
            return MemscopeError(error.error, detail, **error.extra)

    def _rewritten(self, reading: _Reading, after: Contents) -> bytes:
        """Return the file's new bytes, once they have been seen to read back as `after`."""
        from tomlkit.exceptions import TOMLKitError

        from memscope_mcp.project.reading import decode, parse
        from memscope_mcp.project.writing import rewritten

        cause = "its layout cannot be kept. Give each entry a table of its own, such as [names.ammo]"
        try:
            text = rewritten(decode(reading.data), _contents_of(reading), after)
            data = (text.replace("\n", "\r\n") if b"\r\n" in reading.data else text).encode()
            if len(data) > _MAX_FILE:
                cause = f"it would have over {_MAX_FILE // MIB} MiB"
            elif parse(decode(data)) == after:
                return data
        except UnicodeEncodeError:
            cause = "a text is not UTF-8"
        except (MemscopeError, TOMLKitError, ValueError) as error:
            cause += f". Otherwise, {str(error).removesuffix('.')}"
        raise MemscopeError(Code.STORAGE_FAILED, f"{self.path} was not changed, since {cause}.")


def _contents_of(reading: _Reading) -> Contents:
    if isinstance(reading.outcome, MemscopeError):
        raise reading.outcome.recoded(reading.outcome.error)
    return reading.outcome


def _is_settled(modified_ns: int) -> bool:
    """Return whether another edit would get another time. A file system's clock ticks, at worst every two seconds."""
    tick = _SECOND_NS // 20 if modified_ns % _SECOND_NS else 2 * _SECOND_NS
    return abs(time.time_ns() - modified_ns) > tick


def _write(path: Path, data: bytes) -> None:
    with written_atomically(path) as file:
        file.write(data)


def _patiently(action: Callable[[], _Result]) -> _Result:
    """Try for a while. Windows refuses to replace a file that another server is reading, and the other way round."""
    deadline = time.monotonic() + _SHARING_SECONDS
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            return action()
        time.sleep(0.01)
    return action()
