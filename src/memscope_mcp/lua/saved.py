"""Scripts that users keep in the data folder, one folder for each process name."""

import re
import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import Any

from memscope_mcp.errors import Code, MemscopeError, quoted, suggestion
from memscope_mcp.text_files import read_text_file

_NOT_IN_A_FILE_NAME = re.compile(r'[\\/:*?"<>|\x00-\x1f]')


def check_plain_name(argument: str, name: str) -> str:
    if re.search(r"[\\/\0]|\A[a-zA-Z]:|\A\.\.?\Z", name):
        raise MemscopeError(Code.INVALID_ARGUMENT, f"{argument} is a plain name, not a path such as {quoted(name)}.")
    return name


def description_of(source: str) -> str:
    first_line = source.lstrip().partition("\n")[0].strip()
    return first_line[2:].strip() if first_line.startswith("--") else ""


class SavedScripts:
    def __init__(self, root: Path) -> None:
        self.root = root

    def folder(self, namespace: str) -> Path:
        """Always directly under the root. An existing folder is found in any case, as it is on Windows."""
        name = _NOT_IN_A_FILE_NAME.sub("_", namespace)
        if not name.strip(". "):
            name = "_" * len(name)
        spellings = [entry.name for entry in _entries(self.root) if _folded(entry.name) == _folded(name)]
        return self.root / (spellings[0] if spellings and name not in spellings else name)

    def folders(self) -> list[Path]:
        return [entry for entry in _entries(self.root) if entry.is_dir()]

    def find(self, namespace: str, name: str) -> Path:
        """Only ever a file that the folder lists."""
        folder = self.folder(namespace)
        scripts = self.scripts_in(folder)
        found = [path for path in scripts if path.stem == name]
        found = found or [path for path in scripts if _folded(name) in (_folded(path.stem), _folded(path.name))]
        if len(found) == 1:
            return found[0]
        names = [path.stem for path in scripts]
        if found:
            detail = f"{quoted(name)} fits several files: {', '.join(path.name for path in found)}."
        else:
            detail = f"There is no script {quoted(name)} in {folder}.{suggestion(name, names)}"
        hint = f"Its scripts are {', '.join(names[:30])}." if names else "Save one there as NAME.lua."
        raise MemscopeError(Code.SCRIPT_NOT_FOUND, detail, hint=hint)

    def rows(self, folder: Path) -> list[dict[str, Any]]:
        return [
            {"name": path.stem, "process": folder.name, "path": str(path), "description": _description(path)}
            for path in self.scripts_in(folder)
        ]

    @staticmethod
    def scripts_in(folder: Path) -> list[Path]:
        scripts = (entry for entry in _entries(folder) if entry.suffix.lower() == ".lua" and entry.is_file())
        return sorted(scripts, key=lambda path: path.stem)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir(), key=lambda entry: entry.name)
    except (OSError, ValueError):
        return []


def _description(path: Path) -> str:
    with suppress(MemscopeError):
        return description_of(read_text_file(path))
    return ""
