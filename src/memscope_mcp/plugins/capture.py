"""The parts of a plan for `ctx.hook_manager.install_plan`."""

from memscope_mcp.hooking.plan import Buffer, Choose, Clock, Drops, Gather, Load, Plan, Recall, Remember, Result, String
from memscope_mcp.hooking.records import Captured, Copied

__all__ = [
    "Buffer",
    "Captured",
    "Choose",
    "Clock",
    "Copied",
    "Drops",
    "Gather",
    "Load",
    "Plan",
    "Recall",
    "Remember",
    "Result",
    "String",
]
