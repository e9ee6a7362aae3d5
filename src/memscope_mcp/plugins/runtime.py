"""What a plugin for a runtime builds on: the view of the target, its sources of names and instances, and records."""

from memscope_mcp.formats.records import I16, I32, I64, U8, U16, U32, U64, At, Word, layout_of
from memscope_mcp.program.frame_source import FrameSource, StackFrame
from memscope_mcp.program.instance_source import InstanceSource, Resident
from memscope_mcp.program.names.added import NamedCode, NameSource
from memscope_mcp.program.view import TargetView
from memscope_mcp.target.memory import Region, cached
from memscope_mcp.target.process import Module
from memscope_mcp.target.spans import Span

__all__ = [
    "I16",
    "I32",
    "I64",
    "U8",
    "U16",
    "U32",
    "U64",
    "At",
    "FrameSource",
    "InstanceSource",
    "Module",
    "NameSource",
    "NamedCode",
    "Region",
    "Resident",
    "Span",
    "StackFrame",
    "TargetView",
    "Word",
    "cached",
    "layout_of",
]
