"""The seven extensions that every server has, in the order in which they register.

Each only lists groups from `functions`. Its name is the owner that `help("someFunction")` shows.
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from memscope_mcp.extensions.base import ExtensionContext, LuaExtension
from memscope_mcp.functions.attaching import Attaching
from memscope_mcp.functions.calls import Calls
from memscope_mcp.functions.changes import Changes
from memscope_mcp.functions.cheat_tables import CheatTables
from memscope_mcp.functions.code import Instructions
from memscope_mcp.functions.crashes import Crashes
from memscope_mcp.functions.declarations import TypeDeclarations
from memscope_mcp.functions.dumps import Dumps
from memscope_mcp.functions.freezes import Freezes
from memscope_mcp.functions.hooks import RingHooks
from memscope_mcp.functions.modules import Modules
from memscope_mcp.functions.names import SavedNames
from memscope_mcp.functions.network import Sockets
from memscope_mcp.functions.numbers import Numbers
from memscope_mcp.functions.objects import Objects
from memscope_mcp.functions.parts import Functions, Parts
from memscope_mcp.functions.patches import Patches
from memscope_mcp.functions.pattern_scans import PatternScans
from memscope_mcp.functions.pointer_paths import PointerPaths
from memscope_mcp.functions.processes import Processes
from memscope_mcp.functions.reads import Reads
from memscope_mcp.functions.scripts import Script
from memscope_mcp.functions.sets import Results
from memscope_mcp.functions.shortcuts import read_shortcuts
from memscope_mcp.functions.snapshots import Snapshots
from memscope_mcp.functions.sources import Sources
from memscope_mcp.functions.stacks import Stacks
from memscope_mcp.functions.symbols import SymbolLookups
from memscope_mcp.functions.threads import Threads
from memscope_mcp.functions.traces import TracesAndWatches
from memscope_mcp.functions.types import TypeLookups
from memscope_mcp.functions.value_scans import ValueScans
from memscope_mcp.functions.writes import Writes
from memscope_mcp.lua.declaration import declared_functions


class CoreExtension(LuaExtension):
    groups: ClassVar[tuple[type[Functions], ...]]

    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    def register(self, ctx: ExtensionContext) -> Mapping[str, Callable[..., Any]]:
        groups = [declared_functions(group(self._parts)) for group in self.groups]
        return {name: function for group in groups for name, function in group.items()}


class GeneralExtension(CoreExtension):
    name = "general"
    description = "Results, output, errors, hex, bits and time"
    groups = (Script, Numbers)


class MemoryExtension(CoreExtension):
    name = "memory"
    description = (
        "Read, write, compare and freeze numbers, strings, arrays and structures; undo writes; identify objects"
    )
    groups = (
        Reads,
        Writes,
        TypeLookups,
        TypeDeclarations,
        Snapshots,
        Freezes,
        Changes,
        Objects,
        SavedNames,
        CheatTables,
    )

    @property
    def shortcuts(self) -> dict[str, Callable[[Any], Any]]:
        return read_shortcuts(self._parts.session)


class ModuleScanExtension(CoreExtension):
    name = "module_scan"
    description = (
        "Modules, symbols, disassembly, pointer chains, and scans for patterns, strings, values and pointer paths"
    )
    groups = (Modules, PatternScans, ValueScans, Results, PointerPaths, SymbolLookups, Sources, Instructions)


class ExecutionExtension(CoreExtension):
    name = "execution"
    description = "Call the target's functions, and allocate memory for their arguments"
    groups = (Calls,)


class HookingExtension(CoreExtension):
    name = "hooking"
    description = "Trace and hook functions without changing what they do, watch memory, and patch code"
    groups = (TracesAndWatches, Patches, RingHooks)


class ProcessExtension(CoreExtension):
    name = "process"
    description = "Attach and detach; dumps; processes, threads, services, environments and memory regions"
    groups = (Attaching, Dumps, Processes, Threads, Stacks, Crashes)


class NetworkExtension(CoreExtension):
    name = "network"
    description = "Addresses and ports of the target's sockets"
    groups = (Sockets,)


CORE_EXTENSIONS = (
    GeneralExtension,
    MemoryExtension,
    ModuleScanExtension,
    ExecutionExtension,
    HookingExtension,
    ProcessExtension,
    NetworkExtension,
)
