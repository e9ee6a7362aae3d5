"""Builds the stand-in for a Unity game's GameAssembly library, once for each version of IL2CPP that it follows."""

from pathlib import Path

from devtools.steps import ROOT, once, run

_SOURCES = ROOT / "tests" / "programs" / "il2cpp"
_KINDS = {
    "24": ("-DVERSION=24",),
    "27": ("-DVERSION=27",),
    "29": ("-DVERSION=29", "-DSHUFFLED"),
    "31": ("-DVERSION=31",),
}


def build(system: str, folder: Path, compilers: dict[int, list[str | Path]]) -> None:
    name, own_flags = (
        ("GameAssembly.so", ("-fPIC", "-fvisibility=hidden")) if system == "linux" else ("GameAssembly.dll", ())
    )

    def build_all() -> None:
        for bits, compiler in compilers.items():
            for kind, flags in _KINDS.items():
                output = (folder if bits == 64 else folder / "32") / f"il2cpp_{kind}" / name
                output.parent.mkdir(parents=True, exist_ok=True)
                options = ("-O1", "-foptimize-sibling-calls", "-fno-strict-aliasing", "-shared", "-s", *own_flags)
                run(*compiler, *options, *flags, _SOURCES / "game.c", "-o", output)

    inputs = (Path(__file__), *sorted(_SOURCES.iterdir()))
    once(f"the IL2CPP libraries for {system}", folder / "il2cpp.stamp", inputs, build_all)
