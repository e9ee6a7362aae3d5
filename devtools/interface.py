"""Lists what programs can rely on. Runs inside the virtual environment.

`python dev.py docs` adds new lines to the record and never removes one, so a test notices whatever has gone.
"""

import argparse
import dataclasses
import inspect
import re
from collections.abc import Iterator

from devtools.reference import declarations_with
from devtools.steps import ROOT
from memscope_mcp import cli, errors, extensions, paths, plugins, settings
from memscope_mcp.errors import Code
from memscope_mcp.extensions.base import ExtensionContext
from memscope_mcp.extensions.hook_manager import HookManager
from memscope_mcp.extensions.session import Session
from memscope_mcp.extensions.thread_members import ThreadMembers
from memscope_mcp.lua.plugin_values import Table
from memscope_mcp.plugins import PluginBase, capture, declare, runtime, types
from memscope_mcp.plugins.bundled import SUMMARIES
from memscope_mcp.server.tools import TOOLS

RECORD = ROOT / "tests" / "samples" / "interface.txt"


def interface() -> set[str]:
    return {
        *_tools(),
        *_lua(),
        *_plugin_api(),
        *_importable(),
        *_commands(cli.build_parser(), ""),
        *_settings(),
        *(f"error {code}" for code in Code),
    }


def recorded() -> set[str]:
    return set(RECORD.read_text(encoding="utf-8").splitlines()) if RECORD.exists() else set()


def _tools() -> Iterator[str]:
    for tool in TOOLS:
        yield f"tool {tool.name}"
        required = sorted(name for name, field in tool.arguments.model_fields.items() if field.is_required())
        yield f"tool {tool.name} needs only: {', '.join(required) or 'nothing'}"
        for name in tool.arguments.model_fields:
            yield f"tool {tool.name} takes {name}"
            if name not in required:
                yield f"tool {tool.name} can do without {name}"


def _lua() -> Iterator[str]:
    for owner, (_, declarations) in declarations_with(SUMMARIES).items():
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


def _importable() -> Iterator[str]:
    for module in (extensions, plugins, declare, capture, runtime, types):
        yield from (f"import {module.__name__}.{name}" for name in module.__all__)
    yield from (f"import {paths.__name__}.{name}" for name in paths.DataFolder(ROOT).named())
    classes = inspect.getmembers(errors, lambda each: inspect.isclass(each) and issubclass(each, Exception))
    yield from (f"import {errors.__name__}.{name}" for name, _ in classes)


def _settings() -> Iterator[str]:
    for module in (settings, paths):
        yield from (f"setting {name}" for name in re.findall(r'\("(MEMSCOPE_\w+)"', inspect.getsource(module)))


def _commands(parser: argparse.ArgumentParser, command: str) -> Iterator[str]:
    yield f"command{command}"
    for action in parser._actions:
        yield from (f"command{command} {flag}" for flag in action.option_strings)
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from _commands(inner, f"{command} {name}")
        else:
            yield from (f"command{command} {action.dest}={choice}" for choice in action.choices or ())


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(interface() | recorded())), encoding="utf-8", newline="\n")
