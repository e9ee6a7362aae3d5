"""Compiles the programs that tests and benchmarks attach to."""

import platform
import shutil
import sys
from pathlib import Path

from devtools import native
from devtools.steps import DEV, ROOT, once, run, system_program

SOURCES = ROOT / "tests" / "programs"


def compiler(system: str, name: str = "gcc") -> list[str | Path]:
    """`name` is gcc or g++."""
    if system == "linux":
        return [system_program((name,), name, "libc6-dev")]
    if sys.platform != "win32":
        return [system_program((f"x86_64-w64-mingw32-{name}",), f"{name}-mingw-w64-x86-64-win32")]
    if found := shutil.which(name):
        return [found]
    native.prepare("compiler")
    return [native.PYTHON, "-m", "ziglang", "cc" if name == "gcc" else "c++"]


def build(system: str) -> None:
    """`system` is a value of `sys.platform`."""
    folder = DEV / "programs" / system
    inputs = (Path(__file__), *sorted(SOURCES.glob("*.[ch]*")))
    once(f"the test programs for {system}", folder / "stamp", inputs, lambda: _compile(system, folder))


def _compile(system: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    cc = [*compiler(system), "-O2", "-Wall"]
    workloads = [*compiler(system, "g++"), "-O2", "-Wall", "-shared", SOURCES / "workloads.cpp"]
    if system == "win32":
        run(*workloads, "-static", "-o", folder / "workloads.dll", "-lws2_32")
        run(*cc, SOURCES / "target.c", "-o", folder / "target.exe")
        run(*cc, "-shared", SOURCES / "library.c", "-o", folder / "library.dll")
        return
    run(*cc, SOURCES / "target.c", "-o", folder / "target", "-rdynamic", "-pthread", "-ldl")
    run(*cc, "-shared", "-fPIC", SOURCES / "library.c", "-o", folder / "library.so")
    if platform.machine() == "x86_64":
        run(*cc, "-m32", "-nostdlib", "-static", SOURCES / "idle32.c", "-o", folder / "idle32")
        run(*cc, "-static", SOURCES / "static.c", "-o", folder / "static")
        run(*workloads, "-fPIC", "-o", folder / "workloads.so")
        # With an unwinder of its own, as games often have
        run(*workloads, "-fPIC", "-static-libgcc", "-static-libstdc++", "-o", folder / "workloads-alone.so")
