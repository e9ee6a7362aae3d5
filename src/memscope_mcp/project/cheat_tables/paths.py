"""Reduces a place to a module and offsets, which is what a table can follow. A bare address has no module."""

from memscope_mcp.address import OPERATORS, ModuleBase, Reference, Step, Symbol, parse
from memscope_mcp.project.cheat_tables.addresses import MODULE_FILE
from memscope_mcp.project.project import Project
from memscope_mcp.project.records import Place, Signature
from memscope_mcp.scanning.pointers.paths import Path

_MOST_STEPS = 10_000  # names may refer to each other in a circle


class NoPathError(Exception):
    """The place needs a type, or is a sum of two pointers."""


class Paths:
    """Reads nothing from the target but for a signature, so a pointer may be null and a module may be missing."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._program = project.program
        self._modules: dict[int, str] = {}  # by the number that stands for its base
        self._steps_left = 0

    def of(self, place: Place) -> Path:
        """Raises `NoPathError`, or `MemscopeError` for a name, a symbol or a signature that is not found."""
        self._steps_left = _MOST_STEPS
        return self._of(place)

    def at(self, address: int) -> Path:
        module = self._program.modules.find_by_address(address)
        return Path(module.name, (address - module.base,)) if module else Path("", (address,))

    def _of(self, place: Place) -> Path:
        if isinstance(place.where, Signature):
            return self.at(self._project.resolve(place))
        stack: list[Path] = []
        for step in parse(place.where, self):
            self._steps_left -= 1
            if self._steps_left < 0:
                raise NoPathError
            stack.append(self._after(step, stack))
        return stack.pop()

    def _after(self, step: Step, stack: list[Path]) -> Path:
        if isinstance(step, ModuleBase):
            return Path(self._modules[step], (0,))
        if isinstance(step, int):
            return Path("", (step,))
        if isinstance(step, Symbol) and step.address is not None:
            return self.at(step.address)
        if isinstance(step, Reference):
            return self._of(self._project.name(step.name).place)
        if not isinstance(step, str):
            raise NoPathError
        right = stack.pop()
        if step == "read":
            return right._replace(offsets=(*right.offsets, 0))
        if step == "negate":
            return _combined(Path("", (0,)), "-", right)
        return _combined(stack.pop(), step, right)

    # What the parser asks

    def module_base(self, name: str) -> int | None:
        base = self._program.module_base(name)
        if base is None and MODULE_FILE.fullmatch(name):
            base = len(self._modules) + 1
        if base is not None:
            self._modules[base] = name
        return base

    def module_names(self) -> list[str]:
        return self._program.module_names()

    def find_symbol(self, module: str, symbol: str) -> int | None:
        return self._program.find_symbol(module, symbol)

    def has_added_source(self, label: str) -> bool:
        return self._program.has_added_source(label)


def _is_number(path: Path) -> bool:
    return not path.module and len(path.offsets) == 1


def _combined(left: Path, operator: str, right: Path) -> Path:
    if operator == "+" and _is_number(left):
        left, right = right, left
    if not _is_number(right) or (operator == "*" and not _is_number(left)):
        raise NoPathError
    return left._replace(offsets=(*left.offsets[:-1], OPERATORS[operator](left.offsets[-1], right.offsets[0])))
