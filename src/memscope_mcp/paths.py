"""The data folder, and making files that belong to the user alone."""

import os
import re
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import BinaryIO

from memscope_mcp.errors import Code, MemscopeError, quoted

if sys.platform == "win32":
    from memscope_mcp import windows_permissions

POINTER_PATHS_SUFFIX = ".paths.json"

_FORBIDDEN = re.compile(r'[<>:"/\\|?*\ufdd0-\ufdef]|%[0-9a-fA-F]{2}')
_DEVICE = re.compile(r"(CON|PRN|AUX|NUL|CLOCK\$|CONIN\$|CONOUT\$|(COM|LPT)[1-9¹²³]) *(\..*)?", re.IGNORECASE)


@dataclass(frozen=True)
class DataFolder:
    home: Path

    @classmethod
    def from_environment(cls) -> "DataFolder":
        return cls(Path(os.environ.get("MEMSCOPE_HOME") or "~/.memscope-mcp").expanduser().resolve())

    @property
    def logs(self) -> Path:
        return self.home / "logs"

    @property
    def session_logs(self) -> Path:
        return self.logs / "sessions"

    @property
    def scripts(self) -> Path:
        return self.home / "scripts"

    @property
    def plugins(self) -> Path:
        return self.home / "plugins"

    @property
    def journals(self) -> Path:
        return self.home / "journals"

    @property
    def spill(self) -> Path:
        return self.home / "spill"

    def named(self) -> dict[str, Path]:
        folders = {"LOGS_DIR": self.logs, "SCRIPTS_DIR": self.scripts, "PLUGINS_DIR": self.plugins}
        return {"MEMSCOPE_HOME": self.home, **folders}


def __getattr__(name: str) -> Path:
    """`MEMSCOPE_HOME`, `LOGS_DIR`, `SCRIPTS_DIR` and `PLUGINS_DIR`, which plugins import."""
    try:
        return DataFolder.from_environment().named()[name]
    except KeyError:
        raise AttributeError(name) from None


def plugin_files(folder: Path) -> list[Path]:
    # Names with a leading dot are editors' and macOS's droppings.
    files = (path for path in folder.glob("*.[pP][yY]") if not path.name.startswith(("_", ".")) and not path.is_dir())
    return sorted(files, key=lambda path: path.name)


def user_path(text: str | Path) -> Path:
    """As people paste one: perhaps in quotes, or from their home folder."""
    plain = str(text).strip()
    plain = plain[1:-1] if len(plain) > 2 and plain[0] + plain[-1] in ('""', "''") else plain
    if not plain or "\0" in plain:
        raise MemscopeError(Code.INVALID_ARGUMENT, f"{quoted(ascii(plain)[1:-1])} is no path.")
    return Path(os.path.expanduser(plain)).absolute()  # noqa: PTH111 - which does not raise for an unknown user


def make_private_folder(folder: Path) -> None:
    """Create `folder` and its missing parents so that only the user can enter them."""
    if not folder.is_dir():
        if folder.parent != folder:
            make_private_folder(folder.parent)
        try:
            if sys.platform == "win32":
                windows_permissions.create_private_folder(folder)
            else:
                folder.mkdir(mode=0o700)
        except FileExistsError:
            if not folder.is_dir():
                raise


def private_opener(path: str, flags: int) -> int:
    """For `open`: a file that it creates can be read by the user alone."""
    return os.open(path, flags, 0o600)


def keep_private(path: str) -> None:
    """Keep a file to the user, whatever its folder allows. Raises OSError."""
    if sys.platform == "win32":
        windows_permissions.keep_private(path)
    else:
        Path(path).chmod(0o600)


def scratch_file(folder: Path) -> FileIO:
    """Open an unbuffered file that the system removes once it is closed, after a crash too. Raises OSError."""
    if sys.platform == "win32":
        # tempfile takes a refusal there for a name that is in use, and tries two billion others.
        path = folder / f"scratch-{os.urandom(8).hex()}.tmp"
        return open(path, "x+b", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_TEMPORARY))
    else:  # noqa: RET505 - mypy follows the platform only through else
        import tempfile  # start-up need not wait for it

        return tempfile.TemporaryFile(dir=folder, buffering=0)


def check_name(name: str) -> str:
    """The same rules on both platforms, so that files can be copied between them."""
    is_invisible = any(
        unicodedata.category(letter) in ("Cc", "Cf", "Cs", "Zl", "Zp") or ord(letter) & 0xFFFE == 0xFFFE
        for letter in name
    )
    for is_wrong, cause in (
        (not name or name.endswith((".", " ")), "it is empty, or ends in a dot or a space"),
        (len(name.encode("utf-16-le", "surrogatepass")) > 510, "it is longer than 255 characters"),
        (_FORBIDDEN.search(name), 'it has one of < > : " / \\ | ? * or a %XX escape'),
        (is_invisible or not unicodedata.is_normalized("NFC", name), "it has an invisible character, or is not NFC"),
        (_DEVICE.fullmatch(name), "Windows takes it for a device"),
    ):
        if is_wrong:
            raise MemscopeError(Code.INVALID_ARGUMENT, f"The name {quoted(ascii(name)[1:-1])} is refused: {cause}.")
    return name


@contextmanager
def written_atomically(path: Path) -> Iterator[BinaryIO]:
    """A private file that gets its name only once it is whole and on disk. Raises OSError."""
    stage = path.with_name(f"unfinished-{os.urandom(6).hex()}.tmp")
    try:
        with open(stage, "xb", opener=private_opener) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        stage.replace(path)
    finally:
        stage.unlink(missing_ok=True)
