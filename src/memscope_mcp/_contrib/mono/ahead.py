"""Code that was compiled ahead of time, as `mscorlib.dll.so` is. Mono lists little of it in its tables."""

import struct
from bisect import bisect_right
from contextlib import suppress
from typing import NamedTuple

from memscope_mcp._contrib.mono import unwind_info
from memscope_mcp._contrib.mono.code_tables import Record
from memscope_mcp._contrib.mono.numbers import Numbers
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.plugins.runtime import TargetView, cached

_POINTERS = 40  # of `mono_aot_file_info`, after its version
_CALL = struct.Struct("<Bi")  # the table of methods is made of calls to them
_MOST_METHODS = 1 << 21
_LARGEST_GROUP = 64
_EXCEPTION_TABLE = 4  # its place after the blob's, among the pointers
_BY_LLVM, _HAS_HOLES, _HAS_SIZE = 0x10, 0x20, 0x80  # among a method's flags
_SAMPLES = 16


class AheadCode(NamedTuple):
    start: int
    size: int
    number: int  # its row in the image's table of methods, from 1. Wrappers and generic instances come after the last
    unwind_offset: int


class _Offsets(NamedTuple):
    """The header of a table of offsets into the blob. An index of its groups follows, and then their differences."""

    total: int
    group_size: int
    groups: int
    index_size: int


class AheadImage:
    """`info` is its `mono_aot_file_info`, whose pointers move between versions. So they are told by their values.

    Raises `UNSUPPORTED_TARGET` unless what they lead to describes the code.
    """

    def __init__(self, view: TargetView, info: int, code: Record) -> None:
        self.image = code.owner
        self._view = view
        self._read = cached(view.read_some)  # its tables never change
        pointers = [view.pointer(info + 8 + index * view.pointer_size) for index in range(_POINTERS)]
        try:
            calls, *later = pointers[pointers.index(code.end) + 1 :]
            self._blob = next(filter(None, later))
            self._offsets = later[later.index(self._blob) + _EXCEPTION_TABLE]
            links = next(index for index, value in enumerate(later) if 0 <= value - code.end < 64)
            self.links = range(later[links], later[links + 1])  # the jumps by which it calls other methods
            self._unwind_info = later[links + 2]
        except (ValueError, IndexError, StopIteration):
            raise _unknown("its tables were not found") from None
        self._header = _Offsets(*struct.unpack("<4I", view.read(self._offsets, 16)))
        total, group_size, _, index_size = self._header
        if total > _MOST_METHODS or not 0 < group_size <= _LARGEST_GROUP or index_size not in (2, 4):
            raise _unknown("its table of offsets is none")
        self._starts: dict[int, int] = {}  # by number
        for number, (opcode, distance) in enumerate(_CALL.iter_unpack(view.read(calls, total * _CALL.size)), 1):
            if opcode != 0xE8:
                raise _unknown("its table of methods is none")
            if code.start <= (start := calls + number * _CALL.size + distance) < code.end:
                self._starts[number] = start
        self._numbers = {start: number for number, start in self._starts.items()}
        self._sorted = [*sorted(self._numbers), code.end]
        self._check()

    def code_at(self, address: int) -> AheadCode | None:
        index = bisect_right(self._sorted, address) - 1
        code = self.code_of(self._numbers.get(self._sorted[index], 0)) if index >= 0 else None
        return code if code and address < code.start + code.size else None

    def code_of(self, number: int) -> AheadCode | None:
        if not (start := self._starts.get(number)):
            return None
        numbers = Numbers(self._read(self._blob + self._offset(number - 1), 20))
        flags, unwind_offset = numbers.take(), numbers.take()
        if flags & _BY_LLVM:
            return None
        if flags & _HAS_HOLES:
            numbers.take()
        room = self._sorted[bisect_right(self._sorted, start)] - start
        return AheadCode(start, min(room, numbers.take()) if flags & _HAS_SIZE else room, number, unwind_offset)

    def instructions(self, code: AheadCode) -> bytes:
        """Return a method's unwind information."""
        place = self._unwind_info + code.unwind_offset
        numbers = Numbers(self._read(place, 5))
        length = min(numbers.take(), unwind_info.LONGEST)
        return self._read(place + numbers.position, length)

    def _offset(self, index: int) -> int:
        header, index_start = self._header, self._offsets + 16
        group, within = divmod(index, header.group_size)
        distance = int.from_bytes(self._read(index_start + group * header.index_size, header.index_size), "little")
        data = self._read(index_start + header.groups * header.index_size + distance, 5 * (within + 1))
        numbers = Numbers(data)
        return sum(numbers.take() for _ in range(within + 1)) % (1 << 32)

    def _check(self) -> None:
        verdicts = set()
        for start in self._sorted[: -1 : len(self._sorted) // _SAMPLES + 1]:
            verdict: bool | None = False
            with suppress(MemscopeError):
                if code := self.code_at(start):
                    first = self._view.read_code(start, 4)
                    verdict = unwind_info.describes(self.instructions(code), first, self._view.pointer_size)
            verdicts.add(verdict)
        if False in verdicts or True not in verdicts:
            raise _unknown("its unwind information does not fit its code")


def _unknown(cause: str) -> MemscopeError:
    detail = f"The layout of an image that Mono has compiled ahead of time is unknown: {cause}."
    return MemscopeError(Code.UNSUPPORTED_TARGET, detail)
