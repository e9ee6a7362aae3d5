"""A short pattern that finds an instruction in its module, and that has no address in it."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import product, takewhile
from typing import NamedTuple

import numpy as np

from memscope_mcp.analysis.listing import Listing
from memscope_mcp.arch import flow, iced
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.code import TargetCode
from memscope_mcp.scanning.pattern import MAX_PATTERN_BYTES
from memscope_mcp.scanning.storage import Array
from memscope_mcp.target.process import Module
from memscope_mcp.target.spans import Span, merged

_REACH = MAX_PATTERN_BYTES
_LAST_START = _REACH - flow.LONGEST_INSTRUCTION - 1  # of an instruction that is wholly in reach
# Fewer bytes may be matched by chance: by a pointer in the next run, or by other code in the next build.
_SAFE_SIZE = 12
_CHUNK = 1 << 20
_LARGEST_FIELD = 0x1000  # a greater displacement is rather an offset from the module's base than one in an object
_SET_UP_REACH = 64  # how far the `add` that gives a register the GOT can be from the call before it


class Signature(NamedTuple):
    pattern: str
    start: int
    end: int
    leaves_function: bool
    is_masked: bool

    @property
    def size(self) -> int:
        return self.end - self.start


class _Chunk(NamedTuple):
    """A piece of the module, with room on both sides."""

    data: Array
    moving: Array | None  # marks the bytes that another base would change

    def may_hold(self, places: Array | slice, value: int) -> Array:
        agrees: Array = self.data[places] == value
        return agrees if self.moving is None else agrees | self.moving[places]


def sign(
    code: TargetCode, module: Module, anchor: iced.Instruction, least_size: int | None, check: Callable[[], None]
) -> Signature:
    """Return the signature of an instruction, or raise `NOT_FOUND` if no pattern is unique.

    Without `least_size` it has `_SAFE_SIZE` bytes or more, or as many as its function has room for.
    Generated functions can differ in nothing but their callees. Then distances have to stay in the pattern.
    """
    for masks_distances in (True, False):
        if signature := _Signer(code, module, anchor, masks_distances, check).shortest(least_size):
            return signature
    detail = f"No pattern of up to {MAX_PATTERN_BYTES} bytes tells this code from other code in {module.name}."
    raise MemscopeError(Code.NOT_FOUND, detail, hint="Sign a caller instead; findXrefs lists them.")


class _Signer:
    def __init__(
        self,
        code: TargetCode,
        module: Module,
        anchor: iced.Instruction,
        masks_distances: bool,
        check: Callable[[], None],
    ) -> None:
        self._masks_distances = masks_distances
        self._code = code
        self._module = module
        self._arch = code.arch_at(anchor.ip)
        self._listing = Listing(code)
        self._tables = self._listing.operands.tables
        self._anchor = anchor.ip
        self._check = check
        self._bytes: dict[int, int] = {}  # those that must match, by their distance from the anchor
        self._starts: list[int] = []  # of instructions, as distances too
        for instruction in self._instructions_around(anchor):
            self._add(instruction)
        self._mask_switch_tables()

    def shortest(self, least_size: int | None) -> Signature | None:
        """Return the shortest signature, or None. One within the function wins: a rebuild may change its neighbours."""
        if 0 not in self._bytes:
            return None
        function = self._code.symbols.function_at(self._anchor)
        ahead = sorted(distance for distance in self._bytes if distance >= 0)
        wanted = least_size or _SAFE_SIZE
        sizes = range(least_size or 1, wanted + 1)
        choices = []
        for (start, rival_reach), size in product(self._rivals(ahead).items(), sizes):
            last = bisect_left(ahead, max(rival_reach, start + size - 1))
            if last < len(ahead) and ahead[last] - start < MAX_PATTERN_BYTES:
                first, end = self._anchor + start, self._anchor + ahead[last] + 1
                leaves = function is not None and not function.start <= first < end <= function.end
                choices.append(Signature("", first, end, leaves, self._masks_distances))
        if not choices:
            return None
        best = min(choices, key=lambda each: (each.leaves_function, max(wanted - each.size, 0), each.size, -each.start))
        values = (self._bytes.get(place - self._anchor) for place in range(best.start, best.end))
        return best._replace(pattern=" ".join("??" if value is None else f"{value:02X}" for value in values))

    # The bytes that must match

    def _instructions_around(self, anchor: iced.Instruction) -> list[iced.Instruction]:
        """Return those in reach. The ones before the anchor count only if their decoding is in step with it."""
        span = self._code.symbols.images.code_around(self._module, anchor.ip) or Span(anchor.ip, anchor.next_ip)
        first = self._code.instruction_over(max(span.start, anchor.ip - _LAST_START))
        earlier = self._instructions(first.ip, anchor.ip) if first else []
        later = self._instructions(anchor.ip, min(span.end, anchor.ip + _LAST_START))
        is_in_step = bool(earlier) and earlier[-1].next_ip == anchor.ip
        return earlier + later if is_in_step else later

    def _instructions(self, start: int, end: int) -> list[iced.Instruction]:
        return list(takewhile(lambda instruction: instruction.ip < end, self._listing.instructions(start)))

    def _add(self, instruction: iced.Instruction) -> None:
        data = self._code.read(instruction.ip, instruction.len)
        decoder = flow.decoder(data, instruction.ip, self._arch)
        fields = decoder.get_constant_offsets(decoder.decode())
        masked: set[int] = set()
        if fields.immediate_size and self._masks_immediate(instruction):
            masked.update(range(fields.immediate_offset, fields.immediate_offset + fields.immediate_size))
        if fields.displacement_size >= 4 and self._masks_displacement(instruction):
            masked.update(range(fields.displacement_offset, fields.displacement_offset + fields.displacement_size))
        distance = instruction.ip - self._anchor
        self._starts.append(distance)
        for index, value in enumerate(data):
            if index not in masked:
                self._bytes[distance + index] = value

    def _masks_immediate(self, instruction: iced.Instruction) -> bool:
        if flow.branch_target(instruction) is not None:
            return self._masks_distances
        if (value := flow.wide_immediate(instruction)) is None:
            return False
        if instruction.mnemonic == iced.Mnemonic.ADD and self._is_distance_to_data(instruction, value):
            return self._masks_distances
        return self._may_be_address(value)

    def _is_distance_to_data(self, add: iced.Instruction, value: int) -> bool:
        """Return whether the `add` turns a return address into that of the GOT, or of a table that assembly uses."""
        if (table := self._tables.address_in(self._module)) is None:
            return False
        if 0 <= add.ip + flow.signed(value, 32) - table < _SET_UP_REACH:
            return True
        before = self._code.instruction_before(add.ip)
        return before is not None and before.is_call_near and add.op0_register != iced.Register.ESP

    def _masks_displacement(self, instruction: iced.Instruction) -> bool:
        if instruction.is_ip_rel_memory_operand:
            return self._masks_distances
        if not instruction.memory_base or self._may_be_address(instruction.memory_displacement):
            return True
        # A register that only may hold the GOT counts too: to mask too much only makes the pattern longer.
        if self._tables.possible_target(self._module, instruction) is not None:
            return self._masks_distances
        return flow.displacement(instruction) >= _LARGEST_FIELD

    def _may_be_address(self, value: int) -> bool:
        return self._code.symbols.modules.find_by_address(value) is not None

    def _mask_switch_tables(self) -> None:
        if self._arch.has_relative_operands:
            return
        size = self._arch.pointer_size
        first = self._anchor - _REACH
        for word in range(first - first % size, self._anchor + _REACH, size):
            if self._code.is_in_table_of_cases(self._module, word):
                for place in range(word, word + size):
                    self._bytes.pop(place - self._anchor, None)

    # The other places that match

    def _rivals(self, ahead: list[int]) -> dict[int, int]:
        """For each start up to the anchor, return the first distance ahead at which all other matches differ."""
        reaches = {start: 0 for start in self._starts if start <= 0 and start in self._bytes}
        behind = sorted((distance for distance in self._bytes if distance <= 0), reverse=True)
        for chunk, places in self._candidates():
            reach = self._first_differences(chunk, places, ahead)
            for distance in behind:
                agrees = chunk.may_hold(places + distance, self._bytes[distance])
                places, reach = places[agrees], reach[agrees]
                if not len(places):
                    break
                if distance in reaches:
                    reaches[distance] = max(reaches[distance], int(reach.max()))
        return reaches

    def _first_differences(self, chunk: _Chunk, places: Array, ahead: list[int]) -> Array:
        """Return, for each place, the first distance ahead at which it differs from the anchor's code."""
        reach = np.full(len(places), _REACH)
        alive = np.arange(len(places))
        for distance in ahead[1:]:
            agrees = chunk.may_hold(places[alive] + distance, self._bytes[distance])
            reach[alive[~agrees]] = distance
            alive = alive[agrees]
            if not len(alive):
                break
        return reach

    def _candidates(self) -> Iterator[tuple[_Chunk, Array]]:
        """Yield each chunk of the module, and the other places in it that have the anchor's first byte."""
        symbols, module = self._code.symbols, self._module
        regions = symbols.images.target.regions([Span(module.base, module.end_exclusive)])
        data = np.empty(_CHUNK + 2 * _REACH, np.uint8)
        for span in merged(Span(region.start, region.end) for region in regions if region.readable):
            for start in range(span.start, span.end, _CHUNK):
                self._check()
                first, size = max(start - _REACH, span.start), min(_CHUNK, span.end - start)
                read = self._code.read_uncached(first, min(start + size + _REACH, span.end) - first)
                at = _REACH - (start - first)
                data[:at] = 0
                data[at : at + len(read)] = np.frombuffer(read, np.uint8)
                data[at + len(read) :] = 0
                chunk = _Chunk(data, self._moving_bytes(data, start - _REACH))
                places = np.flatnonzero(chunk.may_hold(slice(_REACH, _REACH + size), self._bytes[0]))
                yield chunk, places[places != self._anchor - start] + _REACH

    def _moving_bytes(self, data: Array, start: int) -> Array | None:
        """Mark the upper half of each address in the code of a 32-bit PE image: at another base it may be anything."""
        images, module = self._code.symbols.images, self._module
        if self._arch.has_relative_operands or images.is_elf(module):
            return None
        moving = np.zeros(len(data), bool)
        words = np.ndarray((len(data) - 3,), "<u4", data, strides=(1,))  # one at every byte
        for span in images.code_spans(module):
            first, end = max(span.start - start, 0), max(span.end - start, 0)
            addresses = np.flatnonzero(words[first:end] - np.uint32(module.base) < module.size) + first
            moving[addresses + 2] = moving[addresses + 3] = True
        return moving
