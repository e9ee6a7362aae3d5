"""The extensions that every server has, in the order in which they register.

Each has the module or package of its name, which is the owner that `help("someFunction")` shows. The other modules
are shared: `parts` has the base classes, `checks` the checks of arguments, and `sets` the base of whatever makes a set.
"""

from memscope_mcp.extensions.core.execution import Execution
from memscope_mcp.extensions.core.general import General
from memscope_mcp.extensions.core.hooking import Hooks
from memscope_mcp.extensions.core.memory import Memory
from memscope_mcp.extensions.core.module_scan import ModuleScan
from memscope_mcp.extensions.core.network import Network
from memscope_mcp.extensions.core.process import Processes

CORE_EXTENSIONS = (General, Memory, ModuleScan, Execution, Hooks, Processes, Network)
