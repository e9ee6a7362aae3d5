"""Compiles the programs that tests and benchmarks attach to."""

import platform
import shutil
import sys
from pathlib import Path

from devtools import native
from devtools.steps import DEV, ROOT, once, run, system_program

SOURCES = ROOT / "tests" / "programs"


def compiler(system: str) -> list[str | Path]:
    if system == "linux":
        return [system_program(("gcc",), "gcc", "libc6-dev")]
    if sys.platform != "win32":
        return [system_program(("x86_64-w64-mingw32-gcc",), "gcc-mingw-w64-x86-64-win32")]
    if gcc := shutil.which("gcc"):
        return [gcc]
    native.prepare("compiler")
    return [native.PYTHON, "-m", "ziglang", "cc"]


def build(system: str) -> None:
    """`system` is a value of `sys.platform`."""
    folder = DEV / "programs" / system
    inputs = (Path(__file__), *sorted(SOURCES.iterdir()))
    once(f"the test programs for {system}", folder / "stamp", inputs, lambda: _compile(system, folder))


def _compile(system: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    cc = [*compiler(system), "-O2", "-Wall"]
    if system == "win32":
        run(*cc, SOURCES / "target.c", "-o", folder / "target.exe")
        run(*cc, "-shared", SOURCES / "library.c", "-o", folder / "library.dll")
        return
    run(*cc, SOURCES / "target.c", "-o", folder / "target", "-rdynamic", "-pthread", "-ldl")
    run(*cc, "-shared", "-fPIC", SOURCES / "library.c", "-o", folder / "library.so")
    if platform.machine() == "x86_64":
        run(*cc, "-m32", "-nostdlib", "-static", SOURCES / "idle32.c", "-o", folder / "idle32")
