"""Compiles what the tests of the mono plugin attach to: C# programs, and an imitation of Unity's Mono."""

from pathlib import Path

from devtools.programs import compiler
from devtools.steps import DEV, ROOT, once, run

_SOURCES = ROOT / "tests" / "programs" / "managed"
_FOLDER = DEV / "programs" / "linux" / "managed"


def build() -> None:
    """Each `Name.cs` becomes `Name.exe`, which can also be loaded as an assembly."""
    sources = sorted(_SOURCES.glob("*.cs"))
    _FOLDER.mkdir(parents=True, exist_ok=True)
    once("the C# programs", _FOLDER / "stamp", (Path(__file__), *sources), lambda: _compile(sources))


def build_imitations(system: str) -> None:
    """The newer runtime is optimised, and the older one has frames. Each is built in both widths."""
    source, folder = _SOURCES / "imitation.c", DEV / "programs" / system
    names = ("libmonobdwgc-2.0.so", "libmono.so") if system == "linux" else ("mono-2.0-bdwgc.dll", "mono.dll")
    flags = ("-shared", "-g", "-Wall", *(("-fPIC", "-fcf-protection") if system == "linux" else ()))

    def compile_all() -> None:
        for bits, place in ((64, folder), (32, folder / "32")):
            place.mkdir(parents=True, exist_ok=True)
            for name, own_flags in zip(names, (("-O2",), ("-O0", "-DOLD")), strict=True):
                run(*compiler(system, "gcc", bits), *flags, *own_flags, source, "-o", place / name)

    inputs = (Path(__file__), *sorted(_SOURCES.glob("imitation*")))
    once(f"the imitations of Mono for {system}", folder / "imitations.stamp", inputs, compile_all)


def _compile(sources: list[Path]) -> None:
    for source in sources:
        run("mcs", "-optimize", "-unsafe", "-warn:0", f"-out:{_FOLDER / source.stem}.exe", source)
