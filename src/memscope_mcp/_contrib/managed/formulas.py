"""What an accessor returns, as a sum of its arguments and of what it reads from memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

Read = Callable[[int, int], bytes]


@dataclass(frozen=True)
class Argument:
    number: int  # from 0


@dataclass(frozen=True)
class Load:
    """The number in `bits` bits of memory, which begin `first_bit` above the lowest bit at `address`."""

    address: "Formula"
    bits: int
    first_bit: int = 0


@dataclass(frozen=True)
class Formula:
    """A constant plus terms, each of which has a factor."""

    constant: int = 0
    terms: frozenset[tuple[Argument | Load, int]] = frozenset()

    @staticmethod
    def of(term: Argument | Load) -> "Formula":
        return Formula(0, frozenset({(term, 1)}))

    def __add__(self, other: "Formula") -> "Formula":
        factors = dict(self.terms)
        for term, factor in other.terms:
            factors[term] = factors.get(term, 0) + factor
        return Formula(self.constant + other.constant, frozenset(pair for pair in factors.items() if pair[1]))

    def __mul__(self, number: int) -> "Formula":
        return Formula(self.constant * number, frozenset((term, factor * number) for term, factor in self.terms))

    @property
    def load(self) -> Load | None:
        """The one load that it is, if it is nothing else."""
        if len(self.terms) == 1 and not self.constant:
            ((term, factor),) = self.terms
            if isinstance(term, Load) and factor == 1:
                return term
        return None

    def offset_from(self, base: Argument | Load) -> int | None:
        """Return N if it is `base + N`."""
        return self.constant if self.terms == {(base, 1)} else None

    def value(self, read: Read, arguments: Sequence[int] = ()) -> int:
        """Return what the accessor would return for these arguments."""
        total = self.constant
        for term, factor in self.terms:
            if isinstance(term, Argument):
                total += factor * arguments[term.number]
            else:
                data = read(term.address.value(read, arguments), (term.first_bit + term.bits + 7) // 8)
                total += factor * ((int.from_bytes(data, "little") >> term.first_bit) % (1 << term.bits))
        return total
