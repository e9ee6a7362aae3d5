"""The searches in one loaded library, each of which is made when its result is first wanted."""

from memscope_mcp._contrib.il2cpp.classes import Classes
from memscope_mcp._contrib.il2cpp.layout import BuildFinder
from memscope_mcp._contrib.il2cpp.methods import Methods
from memscope_mcp._contrib.managed.boehm import Boehm
from memscope_mcp._contrib.managed.search import Search
from memscope_mcp.plugins.runtime import Module, TargetView


class Library:
    def __init__(self, view: TargetView, module: Module) -> None:
        self.module = module
        self.classes = Search(view, lambda: Classes(view, BuildFinder(view, module).find()))
        self.methods = Search(view, lambda: Methods(view, self.classes.result()))
        self.heap = Search(view, lambda: Boehm(view, module))
