"""Tells which of its two collectors a Mono has."""

from memscope_mcp._contrib.managed.accessors import accessors_of
from memscope_mcp._contrib.managed.boehm import Boehm
from memscope_mcp._contrib.managed.heap import Heap
from memscope_mcp._contrib.mono.runtime import MonoRuntime
from memscope_mcp._contrib.mono.sgen import SGen
from memscope_mcp.plugins.runtime import Module


def find_heap(runtime: MonoRuntime, module: Module) -> Heap:
    view = runtime.view
    accessors = accessors_of(view, module, "Mono's collector")
    # Only a collector with generations has to look anything up to tell an object's.
    if accessors.export("mono_gc_get_generation") and accessors.variables("mono_gc_get_generation"):
        return SGen(view, module, accessors, runtime.class_of_object)
    return Boehm(view, module, next(iter(accessors.variables("mono_gc_collection_count")), None))
