"""Looks for the files of the very build that a module was loaded from. Nothing is downloaded."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from memscope_mcp.arch.architecture import Architecture
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.formats import elf
from memscope_mcp.formats.elf import ElfImage
from memscope_mcp.formats.image import Image, malformed
from memscope_mcp.formats.pe import PeImage
from memscope_mcp.program.names.debug_files import DebugLink, DebugPlaces
from memscope_mcp.settings import Settings
from memscope_mcp.target.process import Module
from memscope_mcp.target.target import Target

ANOTHER_BUILD = "it belongs to another build"
NOT_USED = "was not used"  # stands in the problem of each file that was found and refused
THEN_REFRESH = "Then call modules with refresh=true."

_Found = TypeVar("_Found")


class FileSearch:
    """The base of the readers of one module's files. `problems` says why a file that was found could not be used."""

    def __init__(self, target: Target, module: Module, arch: Architecture, settings: Settings) -> None:
        self.problems: list[str] = []
        self._target = target
        self._module = module
        self._arch = arch
        self._settings = settings
        self._places = DebugPlaces(module.path, target.root, self._own_folders(), settings.symbol_path)

    def _through_own_file(self, image: PeImage | ElfImage, read: Callable[[Image], _Found | None]) -> _Found | None:
        for stream in self._target.module_files(self._module):
            if image.was_loaded_from(file := Image.of_file(stream)):
                with self._noting("its file"):
                    return read(file)
                return None
        self.problems.append("its file is gone or has changed")
        return None

    def _by_build_id(self, build_id: bytes, read: Callable[[Image, Path], _Found | None]) -> _Found | None:
        def read_checked(path: Path) -> _Found | None:
            with opened(path) as file:
                if elf.build_id_of_file(file) != build_id:
                    raise malformed(ANOTHER_BUILD)
                return read(file, path)

        return self._from_first(self._places.by_build_id(build_id), read_checked) if build_id else None

    def _by_link(
        self, link: DebugLink | None, build_id: bytes, read: Callable[[Image, Path], _Found | None]
    ) -> _Found | None:
        """Find the file that a debug link names. `build_id` is the module's, if it is an ELF image and has one."""
        if not link:
            return None

        def read_checked(path: Path) -> _Found | None:
            with opened(path) as file:
                # Distributions compress and rewrite debug files after linking to them, which changes only the CRC.
                theirs = build_id and elf.build_id_of_file(file)
                if not (theirs == build_id if theirs else link.has_its_crc(file)):
                    raise malformed(ANOTHER_BUILD)
                return read(file, path)

        # A debug file may have its module's very name, in another folder.
        paths = (path for path in self._places.by_link(link) if path != Path(self._module.path))
        return self._from_first(paths, read_checked)

    def _own_path(self) -> Path | None:
        """Return the module's path on this machine, but never one on a network share that only a dump names."""
        own = Path(self._module.path)
        is_foreign_share = self._target.dump and re.match(r"[\\/]{2}", self._module.path)
        return own if own.is_absolute() and own.name and not is_foreign_share else None

    def _own_folders(self) -> list[Path]:
        dump = self._target.dump
        return [path.parent for path in (self._own_path(), dump.path if dump else None) if path]

    def _from_first(self, paths: Iterable[Path], read: Callable[[Path], _Found | None]) -> _Found | None:
        """Return what `read` finds in the first file in which it finds anything. Earlier failures then do not count."""
        known, tried = len(self.problems), set()
        for path in paths:
            with self._noting(str(path)):
                if not os.path.isfile(path) or (identity := _identity(path)) in tried:  # noqa: PTH113 (it never raises)
                    continue
                tried.add(identity)
                if found := read(path):
                    del self.problems[known:]
                    return found
        return None

    @contextmanager
    def _noting(self, what: str) -> Iterator[None]:
        """Turn a failure to use a file into a problem."""
        try:
            yield
        except (MemscopeError, OSError, ValueError) as error:
            if isinstance(error, MemscopeError) and error.error is Code.TARGET_EXITED:
                raise
            self.problems.append(f"{what} {NOT_USED}: {str(error).rstrip('.')}")


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


@contextmanager
def opened(path: Path) -> Iterator[Image]:
    with path.open("rb") as file:
        yield Image.of_file(file)
