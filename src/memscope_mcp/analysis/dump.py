"""Shows a window of memory as slots of a pointer's size, with the dissector's guess at what each one holds."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from memscope_mcp.address import hex_address
from memscope_mcp.analysis.dissect import TEXT_PREFIXES, Dissector, Field, class_note, managed_class
from memscope_mcp.errors import Code, MemscopeError, quoted
from memscope_mcp.program.pages import absence
from memscope_mcp.program.program import Program
from memscope_mcp.values.types import CSTRING, WSTRING

WINDOW = 4096
LEVELS = ("minimal", "normal", "full")
_LONGEST_TEXT = 50
_MOST_POINTERS = 20
_TEXT_TYPES = {text.name: text for text in (CSTRING, WSTRING)}


@dataclass(frozen=True)
class DumpOptions:
    start_offset: int
    size: int
    max_entries: int
    pointers_only: bool
    non_null_only: bool
    annotation_level: str

    def __post_init__(self) -> None:
        if not 0 <= self.start_offset < WINDOW:
            detail = f"start_offset must be from 0 to {WINDOW - 1}, not {self.start_offset}; move the address instead."
            raise MemscopeError(Code.INVALID_START_OFFSET, detail)
        if self.size < 1:
            raise MemscopeError(Code.INVALID_SIZE, f"size must be at least 1, not {self.size}.")
        if self.max_entries < 1:
            raise MemscopeError(Code.INVALID_MAX_ENTRIES, f"max_entries must be at least 1, not {self.max_entries}.")
        if self.level not in LEVELS:
            detail = f"annotation_level is minimal, normal or full, not {quoted(self.annotation_level)}."
            raise MemscopeError(Code.INVALID_ANNOTATION_LEVEL, detail)

    @property
    def level(self) -> str:
        return self.annotation_level.strip().lower()


class _Guess(NamedTuple):
    type: str
    annotation: str
    confidence: float


class SlotDump:
    """The slots that the options keep. A slot is known by its offset from the start of the dump."""

    def __init__(self, program: Program, address: int, options: DumpOptions, expression: str | int) -> None:
        from memscope_mcp.analysis.field_names import FieldNames  # start-up need not wait for types

        self.slot_size = program.arch.pointer_size
        self._program = program
        self._address = address
        self._options = options
        self._start = address + options.start_offset
        self._size = min(options.size, WINDOW - options.start_offset)
        try:
            self._data = program.read(self._start, self._size)
        except MemscopeError as error:
            raise error.recoded(Code.ACCESS_VIOLATION) if error.error is Code.READ_ERROR else error from None
        self._names = FieldNames(program, expression, self._start, self._size)
        known = self._names.known_fields(self._start, self._data)
        self._known = set(known)
        dissector = Dissector(program, self._data, known=known)
        self._pointers = dissector.pointers
        self._pointer_slots: dict[int, int] = {}
        self._slots = dissector.pointers.words
        self._fields_in: dict[int, list[Field]] = defaultdict(list)
        for field in dissector.fields():
            if field.type == "ptr" and field.offset in self._pointers.likely:
                self._pointer_slots[field.offset] = field.value
            first_slot = field.offset - field.offset % self.slot_size
            for slot in range(first_slot, field.offset + field.size, self.slot_size):
                self._fields_in[slot].append(field)
        wanted = self._pointer_slots if options.pointers_only else self._slots
        self._kept = [slot for slot, value in wanted.items() if value or not options.non_null_only]
        del self._kept[options.max_entries :]
        self.entries = [self._entry(slot) for slot in self._kept]

    def page(self, shown: int) -> dict[str, Any]:
        """Return the reply that holds the first `shown` entries."""
        kept = self._kept[:shown]
        stopped_early = shown < len(self._kept) or shown == self._options.max_entries
        scanned = kept[-1] // self.slot_size + 1 if stopped_early else len(self._slots)
        end = self._options.start_offset + self.slot_size * scanned
        has_more = end + self.slot_size <= WINDOW
        pointers = [hex_address(self._slots[slot]) for slot in kept if slot in self._pointer_slots]
        return {
            "address": hex_address(self._address),
            "dump_start": hex_address(self._start),
            "size": self._size,
            "entries": self.entries[:shown],
            "pointers_found": pointers[:_MOST_POINTERS],
            "_pagination": {
                "total_size": self._size,
                "dumped_range": {"start": self._options.start_offset, "end": end},
                "entries_returned": len(kept),
                "entries_total": len(self._slots),
                "entries_scanned": scanned,
                "has_more": has_more,
                "next_start_offset": end if has_more else None,
            },
        }

    def _entry(self, slot: int) -> dict[str, Any]:
        value = self._slots[slot]
        is_pointer = slot in self._pointer_slots
        guess = self._pointer_guess(value) if is_pointer else self._plain_guess(slot)
        raw = f"0x{value:0{2 * self.slot_size}X}"
        entry: dict[str, Any] = {"offset": f"+0x{slot:02X}", "raw": raw, "type": guess.type}
        if self._options.level != "minimal":
            entry |= {"address": hex_address(self._start + slot), "annotation": guess.annotation}
            if name := self._names.label(self._start + slot, self.slot_size):
                entry["field"] = name
            if is_pointer and (symbol := self._program.symbols.symbol_at(value)):
                entry["symbol"] = symbol
        if self._options.level == "full":
            entry["confidence"] = guess.confidence
        return entry

    def _pointer_guess(self, pointer: int) -> _Guess:
        place = self._program.modules.describe(pointer)
        if lacking := absence(self._program.memory, pointer):
            return _Guess("POINTER", f"-> {place} ({lacking})", 0.6)
        if name := managed_class(self._program, pointer):
            return _Guess("POINTER", f"-> {place} ({name})", 0.95)
        destination = self._pointers.destination(pointer)
        if text := destination.text:
            is_whole = text.is_terminated and len(text.value) <= _LONGEST_TEXT
            shown = text.value if is_whole else text.value[:_LONGEST_TEXT] + "..."
            return _Guess("STRING_PTR", f'-> {TEXT_PREFIXES[text.type]}"{shown}"', 0.8)
        if name := class_note(destination):
            return _Guess("POINTER", f"-> {place} ({name})", 0.95)
        return _Guess("POINTER", f"-> {place}", 0.85)

    def _plain_guess(self, slot: int) -> _Guess:
        value, fields = self._slots[slot], self._fields_in[slot]
        if value == 0:
            return _Guess("NULL", "NULL", 1.0)
        if not self._known.isdisjoint(fields):
            return self._known_guess(slot, fields)
        if fields[-1].type == "int32" and fields[-1].value == 0:
            fields = fields[:-1]  # padding, or the upper half of a 64-bit number
            if fields[0].is_obscure:
                return _Guess("INT", str(value), 0.7)
        if any(field.is_obscure for field in fields):
            return _Guess("UNKNOWN", hex_address(value), 0.0)
        if value == (1 << 8 * self.slot_size) - 1 and fields[0].type == "int32":
            return _Guess("INT", "-1", 0.7)
        guesses = [self._field_guess(field, slot) for field in fields]
        leading = guesses[0] if fields[0].value else guesses[-1]
        return leading._replace(annotation=", ".join(guess.annotation for guess in guesses))

    def _known_guess(self, slot: int, fields: list[Field]) -> _Guess:
        """Return the values of the fields in a slot, of which some have known types. Padding is left out."""
        shown = [field for field in fields if self._names.parts(self._start + field.offset, field.size)]
        guesses = [self._field_guess(field, slot) for field in shown]
        confidence = 1.0 if self._known.issuperset(shown) else guesses[0].confidence
        return _Guess(guesses[0].type, ", ".join(guess.annotation for guess in guesses), confidence)

    def _field_guess(self, field: Field, slot: int) -> _Guess:
        """Return the guess for as much of a field as lies in one slot."""
        if kind := _TEXT_TYPES.get(field.type):
            start, end = max(field.offset, slot), min(field.offset + field.size, slot + self.slot_size)
            piece, _, _ = kind.decode(self._data[start:end]).partition("\0")
            return _Guess("INLINE_STRING", f'{TEXT_PREFIXES[kind]}"{piece}"', 0.7)
        if field.type == "ptr":
            return _Guess("POINTER", f"-> {hex_address(field.value)}", 0.6)
        remarks = []
        if field.type == "double" or field.size > self.slot_size:
            remarks.append(field.type)
        if field.offset < slot:
            remarks.append("begins in the slot before")
        suffix = f" ({', '.join(remarks)})" if remarks else ""
        if isinstance(field.value, float):
            digits = f"{field.value:.4f}" if abs(field.value) >= 0.001 else f"{field.value:.4g}"
            return _Guess("FLOAT", digits + suffix, 0.6)
        return _Guess("INT", f"{field.value}{suffix}", 0.7)
