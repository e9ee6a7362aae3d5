"""The data folder."""

import os
from dataclasses import dataclass
from pathlib import Path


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

    def named(self) -> dict[str, Path]:
        folders = {"LOGS_DIR": self.logs, "SCRIPTS_DIR": self.scripts, "PLUGINS_DIR": self.plugins}
        return {"MEMSCOPE_HOME": self.home, **folders}


def __getattr__(name: str) -> Path:
    """`MEMSCOPE_HOME`, `LOGS_DIR`, `SCRIPTS_DIR` and `PLUGINS_DIR`, which plugins import."""
    try:
        return DataFolder.from_environment().named()[name]
    except KeyError:
        raise AttributeError(name) from None


def make_private_folder(folder: Path) -> None:
    """Create `folder` and its missing parents so that only the user can enter them."""
    if not folder.is_dir():
        if folder.parent != folder:
            make_private_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
