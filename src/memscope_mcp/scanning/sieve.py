"""One Hyperscan pass for a group of expressions."""

import hashlib
import sys
from collections.abc import Mapping
from functools import lru_cache

import hyperscan

# The Linux wheel has no AVX2. There, the engine that Hyperscan picks for up to 48 literals slows down from about 16,
# to a third of the speed of the one that it picks for more. Decoys, whose hits are ignored, make up the number.
_DECOYS_FROM = 17 if sys.platform == "linux" else sys.maxsize
_LARGE_SET = 50


@lru_cache(maxsize=64)
def _compile(expressions: tuple[bytes, ...]) -> hyperscan.Database:
    if len(expressions) >= _DECOYS_FROM:
        decoys = (hashlib.sha256(bytes([number])).digest()[:8] for number in range(_LARGE_SET))
        expressions += tuple(b"".join(b"\\x%02x" % byte for byte in decoy) for decoy in decoys)
    database = hyperscan.Database()
    database.compile(expressions, ids=list(range(len(expressions))), flags=hyperscan.HS_FLAG_DOTALL)
    return database


class Sieve:
    """For one thread."""

    def __init__(self, expressions: Mapping[int, bytes]) -> None:
        self._keys = list(expressions)
        self._database = _compile(tuple(expressions.values()))
        self._scratch = hyperscan.Scratch(self._database)

    def collect(self, data: memoryview, found: dict[int, list[int]], budget: int) -> bool:
        """Add where each expression's matches end to `found`. False if it gave up, as one had more than `budget`."""

        def on_match(slot: int, _start: int, end: int, _flags: int, _context: object) -> bool:
            if slot >= len(self._keys):
                return False
            ends = found.setdefault(self._keys[slot], [])
            ends.append(end)
            return len(ends) > budget

        try:
            if data:
                self._database.scan(data, on_match, scratch=self._scratch)  # type: ignore[type-var]
        except hyperscan.ScanTerminated:
            return False
        return True
