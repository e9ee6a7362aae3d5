"""The `module_scan` extension."""

from memscope_mcp.extensions.core.module_scan.instructions import Instructions
from memscope_mcp.extensions.core.module_scan.modules import Modules
from memscope_mcp.extensions.core.module_scan.pattern_scans import PatternScans
from memscope_mcp.extensions.core.module_scan.pointer_paths import PointerPaths
from memscope_mcp.extensions.core.module_scan.results import Results
from memscope_mcp.extensions.core.module_scan.symbols import Symbols
from memscope_mcp.extensions.core.module_scan.value_scans import ValueScans
from memscope_mcp.extensions.core.parts import CoreExtension


class ModuleScan(CoreExtension):
    name = "module_scan"
    description = (
        "Modules, symbols, disassembly, pointer chains, and scans for patterns, strings, values and pointer paths"
    )
    groups = (Modules, PatternScans, ValueScans, Results, PointerPaths, Symbols, Instructions)
