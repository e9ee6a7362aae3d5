"""Recognises the runtimes that a bundled plugin reads. It goes by modules' names, so an attach reads no more."""

import re
from collections.abc import Collection

from memscope_mcp.program.modules import ModuleSnapshot

# By the plugin's name: the runtime's, and those of its modules.
_RUNTIMES = {
    "il2cpp": ("IL2CPP", r"gameassembly\.(dll|so)|libil2cpp\.so"),
    "mono": ("Mono", r"(lib)?mono(-2\.0)?(-?(sgen|boehm|bdwgc)|-native)?(-2\.0)?(\.exe|\.dll|\.so[.\d]*)?"),
}


def runtime_of(modules: ModuleSnapshot) -> str | None:
    """Return the name of the plugin for the runtime that a program has loaded."""
    for plugin, (_, pattern) in _RUNTIMES.items():
        if any(re.fullmatch(pattern, name) for name in modules.by_normalized_name):
            return plugin
    return None


def advice_on(plugin: str | None, active: Collection[str]) -> str | None:
    """Return how to get a runtime's plugin, unless it is active."""
    if not plugin or plugin in active:
        return None
    return (
        f"This program runs on {_RUNTIMES[plugin][0]}. The {plugin} plugin reads its classes, objects and methods by "
        f"name: run `memscope-mcp install-plugin {plugin}`, and restart the server."
    )
