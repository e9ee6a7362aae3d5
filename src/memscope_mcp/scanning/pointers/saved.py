"""Pointer paths in a file of a process's script folder."""

import json
import shutil
from itertools import count
from pathlib import Path as FilePath
from typing import Any

from memscope_mcp.arch.architecture import X64, X86
from memscope_mcp.errors import Code, MemscopeError, quoted, suggestion
from memscope_mcp.paths import POINTER_PATHS_SUFFIX as SUFFIX
from memscope_mcp.paths import check_name, make_private_folder, written_atomically
from memscope_mcp.scanning.pointers.paths import MAX_DEPTH, MAX_PATHS, Path, PathSet
from memscope_mcp.scanning.sets import Status
from memscope_mcp.settings import MIB
from memscope_mcp.target.spans import USER_SPACE_END

FORMAT, VERSION = "memscope pointer paths", 2
_MAX_FILE = 64 * MIB
_POINTER_SIZES = (X86.pointer_size, X64.pointer_size)


def file_name(name: str) -> str:
    return check_name(check_name(name).removesuffix(SUFFIX) + SUFFIX)


def save(folder: FilePath, name: str, paths: PathSet) -> dict[str, str]:
    """Write the paths, and return the reply's `saved` and `earlier`. Raises `STORAGE_FAILED`.

    A file of that name is kept under a number, since one filter with a wrong value would lose its paths.
    """
    earlier = existing([folder], name)
    path = earlier or folder / file_name(name)
    report = {"saved": str(path)}
    try:
        make_private_folder(folder)
        if earlier:
            names = (f"{earlier.name.removesuffix(SUFFIX)}.{number}" for number in count(1))
            report["earlier"] = next(name for name in names if not (folder / (name + SUFFIX)).exists())
            with earlier.open("rb") as old, written_atomically(folder / (report["earlier"] + SUFFIX)) as file:
                shutil.copyfileobj(old, file)
        with written_atomically(path) as file:
            file.write(_as_json(paths).encode())
    except OSError as error:
        detail = f"Cannot write {path}: {error.strerror}. An earlier file of that name is unchanged."
        raise MemscopeError(Code.STORAGE_FAILED, detail) from None
    return report


def _as_json(paths: PathSet) -> str:
    """Return the file's text, with one line for each path."""
    head = {
        "format": FORMAT,
        "version": VERSION,
        "pointer_size": paths.pointer_size,
        "description": paths.description,
        "status": paths.status.stored(),
        "modules": paths.module_sizes,
    }
    rows = ",\n".join(json.dumps([row.module, *row.offsets]) for row in paths.paths)
    return json.dumps(head).removesuffix("}") + f', "paths": [\n{rows}\n]}}\n'


def load(folders: list[FilePath], name: str) -> PathSet:
    """Read the paths of this name. Raises `SET_NOT_FOUND`, `READ_FAILED`, or what `parse` does."""
    if not (path := existing(folders, name)):
        names = [path.name.removesuffix(SUFFIX) for path in _listed(folders)]
        detail = f"There are no saved paths {quoted(name)} in {folders[0]}.{suggestion(name, names)}"
        raise MemscopeError(Code.SET_NOT_FOUND, detail, hint=f"It has: {', '.join(names[:30]) or 'none'}.")
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE + 1)
    except OSError as error:
        raise MemscopeError(Code.READ_FAILED, f"Cannot read {path}: {error.strerror}.") from None
    try:
        return parse(data)
    except MemscopeError as error:
        raise MemscopeError(error.error, f"Cannot use {path}: {error}.") from None


def parse(data: bytes) -> PathSet:
    """Return the paths in a file of any version. Raises `INVALID_FILE`, or `UNSUPPORTED_FORMAT` for a later version."""
    _require(len(data) <= _MAX_FILE, f"it is larger than {_MAX_FILE} bytes")
    try:
        stored = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise MemscopeError(Code.INVALID_FILE, f"it is damaged, or not JSON ({error})") from None
    _require(isinstance(stored, dict) and stored.get("format") == FORMAT, "it is not a file of pointer paths")
    version = stored.get("version")
    _require(type(version) is int and version >= 1, f"its version must be an integer from 1, not {quoted(version)}")
    if version > VERSION:
        detail = f"it has the format version {quoted(version)}, and this server knows only up to {VERSION}; upgrade it"
        raise MemscopeError(Code.UNSUPPORTED_FORMAT, detail)
    pointer_size = X64.pointer_size if version == 1 else stored.get("pointer_size")
    _require(type(pointer_size) is int and pointer_size in _POINTER_SIZES, "its pointer_size is not 4 or 8")
    modules, rows = stored.get("modules"), stored.get("paths")
    _require(isinstance(modules, dict) and all(map(_is_size, modules.values())), "its modules are damaged")
    _require(isinstance(rows, list) and len(rows) <= MAX_PATHS, f"its paths are not a list of at most {MAX_PATHS}")
    status = _parse_status(stored.get("status"))
    for number, row in enumerate(rows, 1):
        _require(_is_path(row) and row[0] in modules, f"path {number} is damaged")
    paths = [Path(module, tuple(offsets)) for module, *offsets in rows]
    return PathSet(str(stored.get("description", "")), paths, modules, status, pointer_size)


def _parse_status(stored: Any) -> Status:
    _require(isinstance(stored, dict), "its status is damaged")
    status = Status(stored.get("termination"), stored.get("read_gaps_detected"), stored.get("skipped_bytes", 0))
    _require(list(map(type, status)) == [str, bool, int], "its status is damaged")
    return status


def _is_path(row: Any) -> bool:
    """Return whether a row is a module's name, a place in that module, and offsets of either sign."""
    if not isinstance(row, list) or not 2 <= len(row) <= MAX_DEPTH + 2:
        return False
    module, root, *offsets = row
    return isinstance(module, str) and _is_size(root) and all(map(_is_offset, offsets))


def _is_size(value: Any) -> bool:
    return _is_offset(value) and value >= 0


def _is_offset(value: Any) -> bool:
    return type(value) is int and abs(value) < USER_SPACE_END


def _require(condition: bool, cause: str) -> None:
    if not condition:
        raise MemscopeError(Code.INVALID_FILE, cause)


def existing(folders: list[FilePath], name: str) -> FilePath | None:
    """Return the file of this name. As on Windows, its letters may be in another case."""
    wanted = file_name(name)
    found = [path for path in _listed(folders) if path.name.casefold() == wanted.casefold()]
    return next((path for path in found if path.name == wanted), found[0] if found else None)


def _listed(folders: list[FilePath]) -> list[FilePath]:
    return [path for folder in folders for path in sorted(folder.glob(f"*{SUFFIX}"))]
