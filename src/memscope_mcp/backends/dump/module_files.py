"""Finds on this machine the files whose code a dump leaves out."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from memscope_mcp.backends.dump.file import DumpFile
from memscope_mcp.errors import MemscopeError

_MOST_NAMED = 5
_LOCAL_PATH = re.compile(r"[A-Za-z]:[\\/]" if sys.platform == "win32" else r"/[^\\/]")  # never a network share
_LIBRARY_FOLDERS = (
    "/lib/x86_64-linux-gnu",
    "/usr/lib/x86_64-linux-gnu",
    "/lib/i386-linux-gnu",
    "/usr/lib/i386-linux-gnu",
    "/usr/lib64",
    "/usr/lib32",
    "/usr/lib",
    "/lib",
)
_SYSTEM32 = re.compile(r"(?<=[\\/])system32(?=[\\/])", re.IGNORECASE)
_Match = TypeVar("_Match")


def file_name(path: str) -> str:
    """Return the last part of a path from either platform."""
    return path.replace("\\", "/").rpartition("/")[2]


class ModuleFiles:
    """Looks for the file of a module at its old path and in `folders`, and remembers which were not found."""

    def __init__(self, folders: tuple[Path, ...]) -> None:
        self._folders = folders
        self._listings: dict[Path, dict[str, list[Path]]] = {}
        self._found: dict[str, Path] = {}
        self._absent: list[str] = []
        self._rejected: list[str] = []

    def find(self, path: str, store_entry: str, match: Callable[[DumpFile], _Match | None]) -> _Match | None:
        """Return what `match` makes of the first file that it accepts, which stays open. None if it accepts none.

        `store_entry` is where a symbol store would keep this build.
        """
        rejected = []
        for place in self.places(path, store_entry):
            try:
                file = DumpFile(place)
            except (OSError, ValueError):
                continue
            with suppress(MemscopeError):
                if matched := match(file):
                    self._found[path] = place
                    return matched
            file.close()
            rejected.append(str(place))
        self._absent.append(file_name(path))
        self._rejected += rejected[-1:]
        return None

    def places(self, path: str, store_entry: str = "") -> Iterator[Path]:
        """Yield where the file that the process had at `path` may be, likeliest first."""
        name = file_name(path)
        if not name or "\0" in path or ":" in name:
            return
        if path in self._found:
            yield self._found[path]
        if _LOCAL_PATH.match(path):
            yield Path(path)
            if _SYSTEM32.search(path):  # Windows shows a 32-bit program its own DLLs under this name
                yield Path(_SYSTEM32.sub("SysWOW64", path))
        if path == name:  # Crashpad gives a library's name alone
            yield from (Path(folder, name) for folder in _LIBRARY_FOLDERS)
        for folder in self._folders:
            for entry in self._entries(folder, name):
                yield entry
                if store_entry:
                    yield entry / store_entry / entry.name
            if store_entry:
                yield folder / ".build-id" / store_entry[:2] / store_entry[2:]

    def notes(self) -> Iterator[str]:
        """Yield sentences on what `find` has not found."""
        if self._absent:
            yield (
                f"The dump leaves out the code of {_some(self._absent)}; put the files of the same build beside it, "
                "or in MEMSCOPE_SYMBOL_PATH, and attach again."
            )
        if self._rejected:
            yield f"Not used, since nothing shows that they hold the code that ran: {_some(self._rejected)}."

    def _entries(self, folder: Path, name: str) -> list[Path]:
        """Return the folder's entries of this name in any case, since Windows reports KERNEL32.DLL for kernel32.dll."""
        if folder not in self._listings:
            listing = self._listings[folder] = {}
            with suppress(OSError):
                for entry in sorted(folder.iterdir()):
                    listing.setdefault(entry.name.casefold(), []).append(entry)
        return self._listings[folder].get(name.casefold(), [])


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
