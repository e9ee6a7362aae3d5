"""The extensions that every server has, in the order in which they register."""

from memscope_mcp.extensions.core.execution import Execution
from memscope_mcp.extensions.core.general import General
from memscope_mcp.extensions.core.hooking import Hooks
from memscope_mcp.extensions.core.memory import Memory
from memscope_mcp.extensions.core.module_scan import ModuleScan
from memscope_mcp.extensions.core.network import Network
from memscope_mcp.extensions.core.process import Processes

CORE_EXTENSIONS = (General, Memory, ModuleScan, Execution, Hooks, Processes, Network)
