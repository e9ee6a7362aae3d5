"""The plugins that come with the package. An installed one is a few lines that import it, so upgrades reach it."""

from pathlib import Path

from memscope_mcp.errors import Code, MemscopeError, quoted
from memscope_mcp.paths import make_private_folder

SUMMARIES = {
    "il2cpp": "Read the classes, objects and methods of Unity IL2CPP programs by name",
    "mono": "Read the classes, objects and methods of Mono and Unity programs by name",
    "netcap": "Capture, split, record and export a program's socket traffic",
}


def install(name: str, folder: Path, *, force: bool) -> Path:
    if name not in SUMMARIES:
        detail = f"There is no bundled plugin {quoted(name)}. The choices are {', '.join(SUMMARIES)}."
        raise MemscopeError(Code.INVALID_ARGUMENT, detail)
    path = folder / f"{name}.py"
    try:
        make_private_folder(folder)
        if force:
            path.unlink(missing_ok=True)
        with path.open("xb") as file:
            file.write(_activating_file(name))
    except OSError as error:
        cause = "it exists; --force replaces it" if path.is_file() and not force else error.strerror
        raise MemscopeError(Code.WRITE_ERROR, f"Cannot write {path}: {cause}.") from None
    return path


def _activating_file(name: str) -> bytes:
    return f'''"""Activates the bundled {name} plugin. Delete this file to turn it off."""

from memscope_mcp._contrib import {name}


class Plugin({name}.Plugin):
    pass
'''.encode()
