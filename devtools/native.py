"""The virtual environment of this machine's own platform."""

import sys
import venv
from pathlib import Path

from devtools.steps import DEV, PROJECT_FILES, ROOT, once, run

VENV = DEV / "venv"
BIN = VENV / ("Scripts" if sys.platform == "win32" else "bin")
PYTHON = BIN / ("python.exe" if sys.platform == "win32" else "python")


def uv_install(*arguments: str | Path) -> None:
    run(PYTHON, "-m", "uv", "pip", "install", "--python", PYTHON, *arguments)


def prepare(*groups: str) -> None:
    """Install the package in place, and the named dependency groups."""
    once("a virtual environment", VENV / "venv.stamp", PROJECT_FILES[1:], _create)
    pinned = ("--compile-bytecode", "-c", "constraints.txt")
    once("memscope-mcp", VENV / "package.stamp", PROJECT_FILES, lambda: uv_install(*pinned, "-e", ROOT))
    for group in groups:
        stamp = VENV / f"{group}.stamp"
        once(f"the {group} packages", stamp, PROJECT_FILES, lambda group=group: uv_install(*pinned, "--group", group))


def _create() -> None:
    # Debian's Python has pip but no ensurepip, so the outer pip fills the environment.
    venv.create(VENV, clear=True, symlinks=sys.platform != "win32")
    run(sys.executable, "-m", "pip", "--python", PYTHON, "install", "-c", "constraints.txt", "uv")
