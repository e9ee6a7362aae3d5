"""Chooses the part of a pattern that Hyperscan looks for. The rest is verified afterwards."""

from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from memscope_mcp.scanning.pattern import Pattern

_LITERAL_LENGTH = 8  # Hyperscan's literal engines look at no more
_WINDOW_LENGTH = 32
_RARE_ENOUGH = 24.0  # about one false candidate in 16 MiB
_RARE_PAIR = 11.0
_TOO_COMMON = 7.0

# Roughly -log2 of a byte's share of heaps, text and x64 code, whichever has most of it.
_SURPRISE = {
    **dict.fromkeys(range(0x20, 0x7F), 7.0),
    **dict.fromkeys(bytes.fromhex("02 03 04 05 08 10 18 28 30 38 3F 40 42 43 45 49 4D 74 75 7F 80 C1 C2 C3 C7"), 6.5),
    **dict.fromkeys(bytes.fromhex("01 0F 20 24 41 44 4C 65 83 85 89 8D C0 CC E8"), 5.0),
    **dict.fromkeys(bytes.fromhex("48 8B FF"), 3.5),
    0x00: 0.5,
}


def surprise(pattern: Pattern) -> list[float]:
    """For each byte, the bits that a match there tells."""
    return [
        _SURPRISE.get(value, 8.0) if mask == 0xFF else 0.0 if not mask else 3.0 if value else 0.5
        for value, mask in zip(*pattern, strict=True)
    ]


class Anchor(NamedTuple):
    expression: bytes
    end: int  # within the pattern
    scattered: bool  # no two of its fixed bytes are adjacent


@lru_cache(maxsize=256)
def choose_anchor(pattern: Pattern, *, alone: bool) -> Anchor | None:
    """None for a pattern that hits too often for a callback at each hit."""
    totals = [0.0, *accumulate(surprise(pattern))]

    def weight(window: tuple[int, int]) -> float:
        return totals[window[1]] - totals[window[0]]

    starts = [start for start, mask in enumerate(pattern.masks) if mask]
    literals = [(start, start + _literal_length(pattern.masks[start : start + _LITERAL_LENGTH])) for start in starts]
    if rare := [literal for literal in literals if weight(literal) >= _RARE_ENOUGH]:
        # A lone literal is found by its first two bytes, so those should not be the likes of 48 8B.
        rare_pair = _RARE_PAIR if alone else 0
        start, end = max(rare, key=lambda span: (min(weight((span[0], span[0] + 2)), rare_pair), weight(span)))
    else:
        windows = [
            (start, start + len(pattern.masks[start : start + _WINDOW_LENGTH].rstrip(b"\0"))) for start in starts
        ]
        start, end = max(windows, key=weight, default=(0, 0))
        if weight((start, end)) < _TOO_COMMON:
            return None
    values, masks = pattern.values[start:end], pattern.masks[start:end]
    return Anchor(b"".join(map(_byte_expression, values, masks)), end, b"\xff\xff" not in masks)


def _literal_length(masks: bytes) -> int:
    return len(masks) - len(masks.lstrip(b"\xff"))


def _byte_expression(value: int, mask: int) -> bytes:
    if mask == 0xFF:
        return b"\\x%02x" % value
    if not mask:
        return b"."
    return b"[%s]" % b"".join(b"\\x%02x" % byte for byte in range(256) if byte & mask == value)
