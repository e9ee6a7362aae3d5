"""Loads the plugins folder. Whatever goes wrong with one file refuses that file alone."""

import importlib.machinery
import importlib.util
import inspect
import sys
from pathlib import Path
from typing import NamedTuple

from memscope_mcp.extensions.base import LuaExtension
from memscope_mcp.extensions.registry import Registry
from memscope_mcp.paths import plugin_files


class Refusal(NamedTuple):
    path: Path
    error: BaseException
    plugin: LuaExtension | None


class NoPluginClassError(Exception):
    pass


def load_plugins(folder: Path, registry: Registry) -> list[Refusal]:
    """Every file is imported and instantiated before the first registers."""
    refusals, plugins = [], []
    for path in plugin_files(folder):
        try:
            plugins.append((path, _instantiate(path)))
        except BaseException as error:  # noqa: BLE001 - sys.exit included
            refusals.append(Refusal(path, error, None))
    for path, plugin in plugins:
        try:
            registry.register(plugin)
        except BaseException as error:  # noqa: BLE001
            refusals.append(Refusal(path, error, plugin))
    return refusals


def _instantiate(path: Path) -> LuaExtension:
    name = f"memscope_plugin_{path.stem.replace('.', '_')}"
    while name in sys.modules:
        name += "_"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # where dataclasses and pickle look for it
    # Compiled afresh: cached bytecode misses an edit of the same size in the same second, and litters the folder.
    exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
    own = [
        member
        for _, member in sorted(vars(module).items())
        if inspect.isclass(member) and issubclass(member, LuaExtension) and member.__module__ == name
    ]
    if not own:
        raise NoPluginClassError("the file defines no class derived from PluginBase")
    # With no concrete class, instantiating one gives the TypeError that names its missing members.
    chosen: type[LuaExtension] = next((member for member in own if not inspect.isabstract(member)), own[0])
    return chosen()
