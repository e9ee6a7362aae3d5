"""Mono's unwind information: DWARF's call frame instructions, of which it keeps each kind once, in a numbered list."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice, product

from memscope_mcp._contrib.managed.search import TimeLimit
from memscope_mcp._contrib.mono.code_tables import Record
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.plugins.runtime import Module, TargetView

LONGEST = 4096  # bytes of instructions
PUSH_FRAME_POINTER = b"\x55"
_NUMBER = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
_ADVANCE = rb"[\x40-\x7f]|\x02.|\x03..|\x04...."
_ORDINARY = rb"(?:%s|[\x0a\x0b]|[\x08\x0d\x0e\x80-\xbf]%s|[\x05\x0c\x11]%s%s)" % (_ADVANCE, *[_NUMBER] * 3)
# Mono's own instruction 0x1C moves on to the epilogue, whose place is kept elsewhere.
_WHOLE = re.compile(rb"(?=\x0c)(%s*+)(?:\x1c%s*+)?" % (_ORDINARY, _ORDINARY), re.DOTALL)
_ENTRY = {8: bytes.fromhex("0C0708 9001"), 4: bytes.fromhex("0C0404 8801")}  # by the size of a pointer
# In 32 bits most versions give esp the number 5, and ebp 4. The first instruction, which is about esp, shows it.
_SWAPPED = ("eax", "ecx", "edx", "ebx", "ebp", "esp", "esi", "edi", "eip")
_SAMPLES = 64
_MOST_DATA = 4 << 20


def at_entry(pointer_size: int) -> bytes:
    """Return the instructions for code that has only its return address on the stack."""
    return _ENTRY[pointer_size]


def register_names(instructions: bytes) -> tuple[str, ...]:
    """Return the registers by the numbers that they have here, or nothing if those are the usual ones."""
    return _SWAPPED if instructions.startswith(b"\x0c\x05") else ()


def before_epilogue(instructions: bytes) -> bytes | None:
    """Return the instructions that describe a method's prologue and body, or None if these are none of Mono's."""
    match = _WHOLE.fullmatch(instructions)
    return match[1] if match else None


def describes(instructions: bytes, code: bytes, pointer_size: int) -> bool | None:
    """Return whether they agree with the code's first instruction; None if that is neither `push rbp` nor `sub rsp`."""
    if code.startswith(PUSH_FRAME_POINTER):
        advance, size = 1, pointer_size
    elif pointer_size == 8 and code.startswith(b"\x48\x83\xec") and len(code) > 3 and code[3] < 0x78:
        advance, size = 4, code[3]
    else:
        return None
    expected = at_entry(pointer_size) + bytes([0x40 + advance, 0x0E, pointer_size + size])
    return instructions.startswith(b"\x0c") and instructions.startswith(expected[2:], 2)


class UnwindList:
    """No export leads to the list, so it is found as the one that describes some `samples` of compiled code.

    Raises `UNSUPPORTED_TARGET` if no variable of the runtime's `module` points at such a list.
    """

    def __init__(self, view: TargetView, module: Module, samples: Iterable[Record]) -> None:
        self._view = view
        self._known: dict[int, bytes] = {}  # an entry never changes
        self._limit = TimeLimit(view, f"the unwind information in {module.name}")
        checks = self._checks(self._limit.over(samples))
        # Until Mono 6.8 the list points at a length that the instructions follow. Later it has lengths and pointers.
        for variable, has_lengths in product(self._pointers_in(module) if checks else (), (False, True)):
            self._limit.check()
            self._variable, self._has_lengths = variable, has_lengths
            if all(describes(self._read(index), code, view.pointer_size) for index, code in checks.items()):
                return
        detail = f"None of Mono's variables leads to unwind information that fits {len(checks)} kinds of its code."
        raise MemscopeError(Code.UNSUPPORTED_TARGET, detail)

    def instructions(self, index: int) -> bytes:
        """Return an entry, which is empty if it cannot be read."""
        if not self._known.get(index):
            self._known[index] = self._read(index)
        return self._known[index]

    def _checks(self, samples: Iterable[Record]) -> dict[int, bytes]:
        """Return the first bytes of some code for each of several entries."""
        checks: dict[int, bytes] = {}
        for record in islice(samples, _SAMPLES):
            code = self._view.read_code(record.start, 4)
            if describes(b"", code, self._view.pointer_size) is not None:
                checks[record.unwind_index] = code
        return checks

    def _pointers_in(self, module: Module) -> Iterator[int]:
        """Yield the address of each variable that points at readable memory outside its module."""
        view = self._view
        for region in view.regions(module.base, module.end_exclusive):
            data = view.read_some(region.start, min(region.end - region.start, _MOST_DATA)) if region.writable else b""
            for index, (value,) in enumerate(view.arch.pointer.iter_unpack(data)):
                is_inside = module.base <= value < module.end_exclusive
                if value > 0xFFFF and not value % view.pointer_size and not is_inside:
                    self._limit.check()
                    if view.read_some(value, 1):
                        yield region.start + index * view.pointer_size

    def _read(self, index: int) -> bytes:
        word = self._view.pointer_size
        entries = self._number(self._variable, word)
        if self._has_lengths:
            entry = entries + index * 2 * word
            start = self._number(entry + word, word)
        else:
            entry = self._number(entries + index * word, word)
            start = entry + 4
        length = self._number(entry, 4)
        return self._view.read_some(start, length) if length <= LONGEST else b""

    def _number(self, address: int, size: int) -> int:
        """Return 0 for what cannot be read. The search meets much of that, and an error costs far more than a read."""
        return int.from_bytes(self._view.read_some(address, size), "little")
