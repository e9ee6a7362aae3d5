"""Makes the Lua reference from the declarations. Runs inside the virtual environment."""

import tempfile
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from devtools.steps import ROOT
from memscope_mcp.app import App
from memscope_mcp.extensions.manual import remarks
from memscope_mcp.extensions.topics import EXAMPLE_SETTING, TOPICS
from memscope_mcp.lua.declaration import Declaration, declaration_of
from memscope_mcp.paths import DataFolder
from memscope_mcp.plugins.bundled import install
from memscope_mcp.settings import Settings

PAGE = ROOT / "docs" / "lua-reference.md"
_HEAD = f"""\
# Lua reference

<!-- Made by `python dev.py docs` from the declarations in src/memscope_mcp/extensions. -->

`help()` gives the same text inside a script. [Lua scripts](lua.md) describes the runtime.

{EXAMPLE_SETTING[1:-1]}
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


def reference() -> str:
    parts = [_HEAD]
    for name, (description, declarations) in declarations_with().items():
        topic = TOPICS[name]
        parts.append(f"## {name}\n\n{description}. {topic.text}\n\n```lua\n{topic.recipe}\n```\n")
        parts.append("| Function | Result | Example |\n|---|---|---|\n" + "".join(map(_row, declarations)))
    return "\n".join(parts)


def _row(declaration: Declaration) -> str:
    name = declaration.names[0]
    example = "<br>".join(f"`{line}`" for line in declaration.example.splitlines())
    text = f"{declaration.description} {remarks(declaration, name)}".strip().replace("<", "&lt;")
    return (
        "| "
        + " | ".join(cell.replace("|", "\\|") for cell in (f"`{declaration.signature(name)}`", text, example))
        + " |\n"
    )


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8", newline="\n")
