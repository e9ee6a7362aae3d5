"""Reads the numbers and texts that DWARF's sections are made of."""

from memscope_mcp.formats.image import malformed

LONGEST_NUMBER = 128  # bits
_IS_64_BIT = 0xFFFFFFFF  # as a length: the real one follows, and offsets have eight bytes


class Cursor:
    """A place in a section, which each read moves on. A read past the end raises `IndexError`."""

    __slots__ = ("data", "position")

    def __init__(self, data: bytes, position: int = 0) -> None:
        self.data = data
        self.position = position

    def byte(self) -> int:
        self.position += 1
        return self.data[self.position - 1]

    def take(self, size: int) -> bytes:
        start = self.position
        self.position += size
        if self.position > len(self.data):
            raise IndexError
        return self.data[start : self.position]

    def number(self, size: int) -> int:
        start = self.position
        self.position = end = start + size
        if end > len(self.data):
            raise IndexError
        return int.from_bytes(self.data[start:end], "little")

    def unsigned(self) -> int:
        """Read a number in LEB128."""
        value = self.data[self.position]
        self.position += 1
        if value < 0x80:
            return value
        value &= 0x7F
        for shift in range(7, LONGEST_NUMBER, 7):
            byte = self.byte()
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise malformed("a number has no end")

    def signed(self) -> int:
        start, value = self.position, self.unsigned()
        is_negative = self.data[self.position - 1] & 0x40
        return value - (1 << 7 * (self.position - start)) if is_negative else value

    def text(self) -> str:
        start, end = self.position, self.data.find(0, self.position)
        if end < 0:
            raise IndexError
        self.position = end + 1
        return self.data[start:end].decode(errors="replace")

    def table_length(self) -> tuple[int, int]:
        """Read the length with which a unit or a table begins. Return where it ends, and the size of its offsets."""
        length, offset_size = self.number(4), 4
        if length == _IS_64_BIT:
            length, offset_size = self.number(8), 8
        if self.position + length > len(self.data):
            raise IndexError
        return self.position + length, offset_size
