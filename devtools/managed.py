"""Compiles the C# programs that the tests of the mono plugin attach to."""

from pathlib import Path

from devtools.steps import DEV, ROOT, once, run

_SOURCES = ROOT / "tests" / "programs" / "managed"
_FOLDER = DEV / "programs" / "linux" / "managed"


def build() -> None:
    """Each `Name.cs` becomes `Name.exe`, which can also be loaded as an assembly."""
    sources = sorted(_SOURCES.glob("*.cs"))
    _FOLDER.mkdir(parents=True, exist_ok=True)
    once("the C# programs", _FOLDER / "stamp", (Path(__file__), *sources), lambda: _compile(sources))


def _compile(sources: list[Path]) -> None:
    for source in sources:
        run("mcs", "-optimize", "-unsafe", "-warn:0", f"-out:{_FOLDER / source.stem}.exe", source)
