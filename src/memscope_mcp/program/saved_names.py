"""What a program is told about the names that the user has saved for it."""

from dataclasses import dataclass
from typing import Protocol

from memscope_mcp.address import Step
from memscope_mcp.errors import Code, MemscopeError


@dataclass(frozen=True, slots=True)
class Definition:
    """What `$name` stands for at this moment: the steps to its address, and the shape of the value there."""

    steps: list[Step]
    type: str = ""
    count: int = 0
    bit_offset: int = 0
    bits: int = 0


class SavedNames(Protocol):
    def definition_of(self, name: str) -> Definition:
        """Raise with the cause if there is no such name, or if it does not hold for this build or run."""


class NoSavedNames:
    def definition_of(self, name: str) -> Definition:
        raise MemscopeError(Code.NOT_FOUND, f"There is no name ${name}, since no project is open.")
