"""The `execution` extension."""

from memscope_mcp.extensions.core.execution.calls import Calls
from memscope_mcp.extensions.core.parts import CoreExtension


class Execution(CoreExtension):
    name = "execution"
    description = "Call the target's functions, and allocate memory for their arguments"
    groups = (Calls,)
