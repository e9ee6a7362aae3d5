"""Lists what programs can rely on. Runs inside the virtual environment.

`python dev.py docs` adds new lines to the record and never removes one, so a test notices whatever has gone.
"""

import argparse
import dataclasses
import inspect
from collections.abc import Iterator

from devtools.reference import core_declarations
from devtools.steps import ROOT
from memscope_mcp import cli
from memscope_mcp.errors import Code
from memscope_mcp.extensions.base import ExtensionContext
from memscope_mcp.extensions.hook_manager import HookManager
from memscope_mcp.extensions.session import Session
from memscope_mcp.extensions.thread_members import ThreadMembers
from memscope_mcp.lua.plugin_values import Table
from memscope_mcp.plugins import PluginBase
from memscope_mcp.server.arguments import REQUIRED
from memscope_mcp.server.tools import TOOLS
from memscope_mcp.settings import Limit, Settings

RECORD = ROOT / "tests" / "samples" / "interface.txt"


def interface() -> set[str]:
    limits = (f"setting {value.variable}" for value in vars(Settings()).values() if isinstance(value, Limit))
    return {
        *_tools(),
        *_lua(),
        *_plugin_api(),
        *_commands(cli.build_parser(), ""),
        *limits,
        *(f"error {code}" for code in Code),
    }


def recorded() -> set[str]:
    return set(RECORD.read_text(encoding="utf-8").splitlines()) if RECORD.exists() else set()


def _tools() -> Iterator[str]:
    for tool in TOOLS:
        yield f"tool {tool.name}"
        for argument in tool.arguments:
            yield f"tool {tool.name} takes {argument.name}"
            if argument.default is not REQUIRED:
                yield f"tool {tool.name} can do without {argument.name}"


def _lua() -> Iterator[str]:
    for owner, (_, declarations) in core_declarations().items():
        for row in declarations:
            least = sum(parameter.required for parameter in row.parameters)
            for name in row.names:
                counts = range(least, len(row.parameters) + 1)
                yield from (f"lua {owner} {name} with {count}" for count in counts)


def _plugin_api() -> Iterator[str]:
    yield from (f"plugin ExtensionContext.{field.name}" for field in dataclasses.fields(ExtensionContext))
    for owner in (PluginBase, Session, HookManager, Table):
        only_on_windows = inspect.getmembers(ThreadMembers) if owner is Session else []
        for name, member in (*inspect.getmembers(owner), *only_on_windows):
            if not name.startswith("_"):
                yield f"plugin {owner.__name__}.{name}"
                parameters = list(inspect.signature(member).parameters)[1:] if inspect.isfunction(member) else []
                yield from (
                    f"plugin {owner.__name__}.{name} {index} {each}" for index, each in enumerate(parameters, 1)
                )


def _commands(parser: argparse.ArgumentParser, command: str) -> Iterator[str]:
    yield f"command{command}"
    for action in parser._actions:
        yield from (f"command{command} {flag}" for flag in action.option_strings)
        for name, inner in action.choices.items() if isinstance(action.choices, dict) else ():
            yield from _commands(inner, f"{command} {name}")


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(interface() | recorded())), encoding="utf-8", newline="\n")
