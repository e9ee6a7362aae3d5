"""What a hook captures. Nothing in a plan can fault: what cannot be read is zero, or left out."""

from dataclasses import dataclass
from typing import TypeAlias

from memscope_mcp.x64.conventions import Place


@dataclass(frozen=True)
class Argument:
    """As it was on entry, also when it is used after the call."""

    place: Place


@dataclass(frozen=True)
class Result:
    pass


@dataclass(frozen=True)
class Load:
    """The unsigned value of `size` bytes at `base + offset`."""

    base: "Source"
    offset: int
    size: int


Source: TypeAlias = Argument | Result | Load | int


@dataclass(frozen=True)
class Buffer:
    pointer: Source
    length: Source  # its low 32 bits, signed
    limit: int


@dataclass(frozen=True)
class String:
    """Up to and with its terminator."""

    pointer: Source
    unit: int
    limit: int


Copy: TypeAlias = Buffer | String


@dataclass(frozen=True)
class Plan:
    values: tuple[Source, ...] = ()  # taken on entry
    before: tuple[Copy, ...] = ()
    after: tuple[Copy, ...] = ()

    @property
    def kept_arguments(self) -> list[Argument]:
        """Those that must be carried over to the return."""
        sources = [source for copy in self.after for source in vars(copy).values()]
        for source in sources:
            if isinstance(source, Load):
                sources.append(source.base)
        return list(dict.fromkeys(source for source in sources if isinstance(source, Argument)))
