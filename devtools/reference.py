"""Makes the two pages of the Lua reference from the declarations. Runs inside the virtual environment."""

import tempfile
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path

from devtools.steps import ROOT
from memscope_mcp.app import App
from memscope_mcp.extensions.jobs import FAILING, JOBS
from memscope_mcp.extensions.manual import remarks
from memscope_mcp.extensions.topics import EXAMPLE_SETTING, TOPICS, Topic
from memscope_mcp.lua.declaration import Declaration, declaration_of
from memscope_mcp.paths import DataFolder
from memscope_mcp.plugins.bundled import install
from memscope_mcp.settings import Settings

_MADE_BY = "<!-- Made by `python dev.py docs` from the declarations in src/memscope_mcp. -->"
_JOBS_HEAD = f"""\
# Lua reference

{_MADE_BY}

This page has the main functions, by job, and [another](lua-others.md) has all the rest. `help()` gives the same
text inside a script. [Lua scripts](lua.md) describes the runtime.

{FAILING}

{EXAMPLE_SETTING[1:-1]}
"""
_OTHERS_HEAD = f"""\
# Other Lua functions

{_MADE_BY}

These are the functions beyond the [main ones](lua-reference.md), by the extension that has them. They fail in
several ways, so each row says how. `help("others")` lists them. The examples have the same target as on the main page.
"""


def declarations_with(plugins: Iterable[str] = ()) -> dict[str, tuple[str, list[Declaration]]]:
    """The description and declarations of each core extension, and of these bundled plugins."""
    with tempfile.TemporaryDirectory() as home:
        folder = DataFolder(Path(home))
        for name in plugins:
            install(name, folder.plugins, force=False)
        with closing(App(Settings(), folder)) as app:
            declared = [(entry.owner, declaration_of(entry.call)) for entry in app.engine.functions.values()]
            descriptions = {name: extension.description for name, extension in app.registry.extensions.items()}
    return {
        name: (description, list({row.names: row for owner, row in declared if owner == name}.values()))
        for name, description in descriptions.items()
    }


def pages() -> dict[Path, str]:
    """The text of each page of the reference."""
    extensions = declarations_with()
    left = {row.names[0]: row for _, declarations in extensions.values() for row in declarations}
    jobs, others = [_JOBS_HEAD], [_OTHERS_HEAD]
    for name, job in JOBS.items():
        jobs.append(_section(name, job.summary, job, [_row(left.pop(each), "") for each in job.functions]))
    for name, (description, declarations) in extensions.items():
        rows = [_row(row, remarks(row, row.names[0])) for row in declarations if row.names[0] in left]
        others.append(_section(name, description, TOPICS[name], rows))
    return {ROOT / "docs" / "lua-reference.md": "\n".join(jobs), ROOT / "docs" / "lua-others.md": "\n".join(others)}


def _section(name: str, summary: str, topic: Topic, rows: Sequence[str]) -> str:
    table = "| Function | Result | Example |\n|---|---|---|\n" + "".join(rows)
    return f"## {name}\n\n{summary}.\n\n```lua\n{topic.recipe}\n```\n\n{topic.text}\n\n{table}"


def _row(declaration: Declaration, remark: str) -> str:
    name = declaration.names[0]
    example = "<br>".join(f"`{line}`" for line in declaration.example.splitlines())
    text = f"{declaration.description} {remark}".strip().replace("<", "&lt;")
    return (
        "| "
        + " | ".join(cell.replace("|", "\\|") for cell in (f"`{declaration.signature(name)}`", text, example))
        + " |\n"
    )


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8", newline="\n")
