"""The compressed numbers of ECMA-335's signatures, which Mono also uses for code that it compiles ahead of time."""

from memscope_mcp.errors import Code, MemscopeError

# For each form: the first byte that is too large for it, its size, and how many of its bits count
_FORMS = ((0x80, 1, 7), (0xC0, 2, 14), (0xFF, 4, 29), (0x100, 5, 32))


class Numbers:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.position = 0

    def take(self) -> int:
        start = self.position
        first = self._data[start] if start < len(self._data) else 0
        size, bits = next((size, bits) for limit, size, bits in _FORMS if first < limit)
        self.position += size
        if self.position > len(self._data):
            raise MemscopeError(Code.INVALID_IMAGE, "A signature or a table of Mono's is cut short. It is damaged.")
        return int.from_bytes(self._data[start : self.position], "big") % (1 << bits)
