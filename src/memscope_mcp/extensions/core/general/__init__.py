"""The `general` extension."""

from memscope_mcp.extensions.core.general.numbers import Numbers
from memscope_mcp.extensions.core.general.script import Script
from memscope_mcp.extensions.core.parts import CoreExtension


class General(CoreExtension):
    name = "general"
    description = "Results, output, errors, hex, bits and time"
    groups = (Script, Numbers)
