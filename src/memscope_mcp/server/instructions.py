"""What the server tells a model before its first call."""

from collections.abc import Mapping
from pathlib import Path

from memscope_mcp.settings import Settings

BUDGET = 2048  # a widely used client cuts there

_GENERAL = (
    "memscope inspects a running x86 or x64 program on Windows or Linux. Use it only on programs that the user is "
    "entitled to inspect, and change one only when asked to.\n"
    "Find the process (processes), attach, then scan, read, dump (guesses the fields of unknown memory) and chain "
    "(follows pointers). Use lua for loops, and to find or freeze a value, find pointer paths, undo writes, or call "
    "or trace functions. Run `return help()` there: it lists the functions by job, each job with a recipe. Keep a "
    "finding with defineName, and it is $name in later runs; save scripts for the scripts tool.\n"
    "For a hang, run `return backtraces({text = true})` in lua; for a crash, attach to its dump, then "
    "`return getCrash()`.\n"
    "Addresses: 0x7FF6A0001000, game.exe+0x10, module!export, [[game.exe+0x10]+0x20]+4. Write offsets with 0x. "
    "Heap addresses change with each run; module+offset does not.\n"
    'A scan covers only modules unless its scope is {"kind":"process"}. A failure has an error code and its cause '
    "in detail. Heed note, warnings and truncated."
)


def instructions(settings: Settings, plugins: Mapping[str, str], log: Path) -> str:
    """Plugins' texts in load order, as far as they fit. The others are named, and `help` serves them."""
    general = _GENERAL + ("\nThis server is read-only." if settings.read_only else "")

    def composed(shown: list[str], named: int) -> str:
        others = [name for name in plugins if name not in shown]
        names = ", ".join(others[:named] + ["..."] * (len(others) > named))
        pointer = f"Plugins, each explained by help(name): {names}" if others else ""
        parts = [general, *(plugins[name] for name in shown), pointer, f"Session log: {log}"]
        return "\n\n".join(filter(None, parts))

    def fits(text: str) -> bool:
        return len(text.encode(errors="replace")) <= BUDGET

    shown: list[str] = []
    for name in filter(plugins.get, plugins):
        if fits(composed([*shown, name], len(plugins))):
            shown.append(name)
    attempts = (composed(shown, named) for named in range(len(plugins), -1, -1))
    return next(filter(fits, attempts), general).encode(errors="replace").decode()
