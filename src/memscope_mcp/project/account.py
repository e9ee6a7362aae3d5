"""What `attach` says about a project: enough to go on from, however large that is."""

from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from memscope_mcp.errors import MemscopeError
from memscope_mcp.paths import POINTER_PATHS_SUFFIX
from memscope_mcp.project.project import Project

_MOST_LISTED = 20


def account_of(project: Project, scripts: Path) -> tuple[dict[str, Any], str | None]:
    """Return the account, which is empty if nothing is saved, and a note. A damaged file does not make it raise."""
    paths = _listed("saved_paths", _saved_paths([scripts, project.path.parent]))
    try:
        contents, changed = project.contents(), project.changed_modules()
    except MemscopeError as error:
        return {"file": str(project.path), "problem": error.detail, **paths}, "The project cannot be used as it is."
    if not (contents.names or contents.patches or contents.types):
        return paths, None
    account = {
        "file": str(project.path),
        **_listed("names", contents.names),
        **_listed("patches", contents.patches),
        **({"has_types": True} if contents.types else {}),
        **paths,
        "build_changed": bool(changed),
    }
    if not changed:
        return account, None
    return account, (
        f"The build of {', '.join(changed)} has changed. Symbols and signatures find their new places. An older bare "
        "offset is refused until you define it anew or call confirmOffsets; listNames() shows which."
    )


def _listed(key: str, names: Collection[str]) -> dict[str, Any]:
    listed: dict[str, Any] = {key: list(islice(names, _MOST_LISTED))} if names else {}
    if len(names) > _MOST_LISTED:
        listed[f"total_{key}"] = len(names)
    return listed


def _saved_paths(folders: list[Path]) -> list[str]:
    names: set[str] = set()
    for folder in set(folders):
        with suppress(OSError, ValueError):
            files = folder.glob(f"*{POINTER_PATHS_SUFFIX}")
            names.update(path.name.removesuffix(POINTER_PATHS_SUFFIX) for path in files)
    return sorted(names)
