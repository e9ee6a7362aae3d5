"""Scripts that users keep in the data folder, one folder for each process name."""

import codecs
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

_NOT_IN_A_FILE_NAME = re.compile(r'[\\/:*?"<>|\x00-\x1f]')


def decode_script(data: bytes) -> str:
    """The text of a script, however an editor saved it, with plain line feeds."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252")
    return re.sub(r"\r+\n|\r", "\n", text)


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
        spellings = [entry.name for entry in _entries(self.root) if entry.name.casefold() == name.casefold()]
        return self.root / (spellings[0] if spellings and name not in spellings else name)

    def rows(self, folder: Path) -> list[dict[str, Any]]:
        return [
            {"name": path.stem, "process": folder.name, "path": str(path), "description": _description(path)}
            for path in self.scripts_in(folder)
        ]

    @staticmethod
    def scripts_in(folder: Path) -> list[Path]:
        scripts = (entry for entry in _entries(folder) if entry.suffix.lower() == ".lua" and entry.is_file())
        return sorted(scripts, key=lambda path: path.stem)


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir(), key=lambda entry: entry.name)
    except (OSError, ValueError):
        return []


def _description(path: Path) -> str:
    with suppress(OSError, UnicodeError):
        return description_of(decode_script(path.read_bytes()))
    return ""
