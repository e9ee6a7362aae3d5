"""Gives the core the classes, objects and methods of a Mono program, Unity's included. It only reads."""

from collections.abc import Callable, Mapping
from typing import Any

from memscope_mcp.extensions import ExtensionContext
from memscope_mcp.plugins import PluginBase
from memscope_mcp.plugins.bundled import SUMMARIES


class Plugin(PluginBase):
    name = "mono"
    description = SUMMARIES["mono"]
    instructions = (
        'mono: findTypes("mono!*Player*") finds a C# class, getType("mono!Game.Player") its fields, '
        'findInstances("Game.Player") its objects, and readValue(object) reads one. Objects move, so start at a static '
        'field: freezeValue("mono!Game.Player.Local->health",999). watchMemory on that names the method that writes.'
    )

    def register(self, ctx: ExtensionContext) -> Mapping[str, Callable[..., Any]]:
        return {}

    def on_process_attached(self, session: Any) -> None:
        # Start-up need not wait for these.
        from memscope_mcp._contrib.managed.source import ManagedTypes
        from memscope_mcp._contrib.mono.code_names import CodeNames
        from memscope_mcp._contrib.mono.frames import MonoFrames
        from memscope_mcp._contrib.mono.instances import MonoInstances
        from memscope_mcp._contrib.mono.runtime import MonoRuntime

        runtime = MonoRuntime(session.view())
        types = ManagedTypes(runtime)
        session.add_types(self.name, types)
        names = CodeNames(runtime)
        session.add_names(self.name, names)
        session.add_frames(self.name, MonoFrames(runtime.view, names.compiled))
        session.add_instances(self.name, MonoInstances(runtime, types))
