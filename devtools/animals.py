"""Installs the zoo's runtimes, and compiles its programs."""

import os
import platform
from pathlib import Path

from devtools import managed
from devtools.programs import compiler
from devtools.steps import DEV, ROOT, once, run, system_program

SOURCES = ROOT / "zoo" / "programs"
# Each program that must be on PATH, with Debian's package for it. Other tests use the runtimes too.
_LINUX_PROGRAMS = {
    "java": "default-jdk-headless",
    "javac": "default-jdk-headless",
    "node": "nodejs",
    "redis-server": "redis-server",
    "mono-boehm": "mono-runtime-boehm",
    "mono-sgen": "mono-runtime-sgen",
    "mcs": "mono-mcs",
    "go": "golang-go",
    "musl-gcc": "musl-tools",
    "setpriv": "util-linux",
}


def prepare(system: str) -> None:
    """Make the animals of one system, a value of `sys.platform`, ready to start. They need an x86-64 processor."""
    if platform.machine() not in ("x86_64", "AMD64"):
        return
    if system == "linux":
        for name, package in _LINUX_PROGRAMS.items():
            system_program((name,), package)
    folder = DEV / "zoo" / system
    folder.mkdir(parents=True, exist_ok=True)
    compiled = sorted(path for path in SOURCES.rglob("*") if path.suffix in (".c", ".cs", ".go", ".java"))
    build = _build_for_linux if system == "linux" else _build_for_windows
    once(f"the zoo for {system}", folder / "stamp", (Path(__file__), *compiled), lambda: build(folder))
    managed.build_imitations(system)
    if system == "linux":
        managed.build()


def _build_for_linux(folder: Path) -> None:
    run("javac", "-d", folder, SOURCES / "Jvm.java")
    run("mcs", "-optimize", f"-out:{folder / 'Mono.exe'}", SOURCES / "Mono.cs")
    run("musl-gcc", "-O2", "-Wall", SOURCES / "musl.c", "-o", folder / "musl")
    for name, with_cgo in (("go-static", "0"), ("go-cgo", "1")):
        environment = {**os.environ, "CGO_ENABLED": with_cgo, "GOCACHE": str(folder / "go-cache")}
        run("go", "build", "-buildvcs=false", "-o", folder / name, env=environment, cwd=SOURCES / "go")


def _build_for_windows(folder: Path) -> None:
    run(*compiler("win32"), "-O2", "-Wall", SOURCES / "threads.c", "-o", folder / "threads.exe")
