"""Installs the tools that the benchmarks compare with, each in a folder of its own."""

import shutil
import sys
from pathlib import Path

from devtools import native, wine
from devtools.steps import DEV, once, system_program

PEERS = {
    "linux": {"frida": "17.26.2", "pymemoryeditor": "3.4.0", "yara-x": "1.23.0"},
    "win32": {"memscope-mcp": "0.4.0"},
}


def prepare(system: str) -> None:
    if system == "linux":
        system_program(("scanmem",), "scanmem")
    for package, version in PEERS[system].items():
        folder = DEV / "peers" / system / package

        def install(folder: Path = folder, requirement: str = f"{package}=={version}") -> None:
            shutil.rmtree(folder, ignore_errors=True)
            native.uv_install(*(wine.FOR_WINDOWS if system != sys.platform else ()), "--target", folder, requirement)

        once(f"{package} {version}", folder / f"{version}.stamp", (), install)
