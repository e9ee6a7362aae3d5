"""Turns the entries of a table into names. Nothing in a table is ever run."""

import unicodedata
from collections.abc import Callable
from dataclasses import replace
from itertools import count, groupby
from typing import NamedTuple
from xml.etree.ElementTree import Element

from memscope_mcp.errors import Code, MemscopeError, quoted
from memscope_mcp.project.cheat_tables.addresses import Translator
from memscope_mcp.project.cheat_tables.document import EntryError, text_in
from memscope_mcp.project.cheat_tables.exact import with_exact_parts
from memscope_mcp.project.cheat_tables.value_types import with_type_of
from memscope_mcp.project.project import Project
from memscope_mcp.project.records import MAX_NAME_LENGTH, Name, Place, is_name_character

MAX_ENTRIES = 50_000

_MAX_SYMBOL_DEPTH = 16
_OTHER_PARTS = {
    "LuaScript": "It is Cheat Engine's Lua, which is never run.",
    "Structures": "Dissected structures are not imported. defineTypes takes C declarations.",
    "Forms": "Windows belong to Cheat Engine's Lua, which is never run.",
    "Files": "Embedded files belong to the table's scripts, which are never run.",
}


class Skipped(NamedTuple):
    description: str
    reason: str


def import_table(
    project: Project, table: Element, check: Callable[[], None], *, replaces: bool
) -> tuple[list[Name], list[Skipped]]:
    """Store a table's entries as names, all at once. A name that the project has for something else is kept."""
    if sum(1 for _ in table.iter("CheatEntry")) + sum(1 for _ in table.iter("SymbolEntry")) > MAX_ENTRIES:
        raise MemscopeError(Code.INVALID_FILE, f"The table has over {MAX_ENTRIES} entries.")
    reading = _Reading(project, table, check)
    reading.take_all()
    stored = []
    with project.changing() as contents:
        for name in reading.names.values():
            earlier = contents.names.get(name.name)
            if earlier and not replaces and _meaning(earlier) != _meaning(name):
                reason = f"${name.name} is {earlier.place.text} already. Pass {{replace = true}} to replace it."
                reading.skipped.append(Skipped(name.description, reason))
                continue
            if replaces or not earlier:
                contents.names[name.name] = name
            stored.append(contents.names[name.name])
    return stored, reading.skipped


def name_for(description: str) -> str:
    """Return a description in lower case, with one `_` for each run of characters other than letters and digits."""
    text = unicodedata.normalize("NFC", description.strip().lower())  # as a keyboard writes an accent
    runs = groupby(text, lambda character: character != "_" and is_name_character(character))
    name = "".join("".join(run) if is_kept else "_" for is_kept, run in runs)
    return name[: MAX_NAME_LENGTH - len(f"_{MAX_ENTRIES}")] or "no_description"


def _meaning(name: Name) -> Name:
    return replace(name, place=Place(name.place.where), description="")


class _Reading:
    def __init__(self, project: Project, table: Element, check: Callable[[], None]) -> None:
        self.names: dict[str, Name] = {}
        self.skipped: list[Skipped] = []
        self._project = project
        self._table = table
        self._check = check
        self._translator = Translator(lambda name: bool(project.program.modules.find_all(name)), self._symbol)
        self._symbols = {
            text_in(entry, "Name").lower(): text_in(entry, "Address")
            for entry in table.iterfind("UserdefinedSymbols/SymbolEntry")
        }
        self._symbols_under_way: list[str] = []
        self._saved = {name.lower(): name for name in project.contents().names}
        # A number that tells two entries of one description apart must not take a later entry's own name.
        self._own_names = {_own_name(entry) for entry in table.iter("CheatEntry")}
        self._numbers: dict[str, count[int]] = {}

    def take_all(self) -> None:
        self._take_group(self._table, None)
        for entry in self._table.iterfind("UserdefinedSymbols/SymbolEntry"):
            self._check()
            symbol = text_in(entry, "Name")
            try:
                place = self._place(self._translator.expression(text_in(entry, "Address")))
                self._add(Name(name_for(symbol), place, description=symbol))
            except EntryError as error:
                self.skipped.append(Skipped(symbol, str(error)))
        for entry in self._table.iterfind("CheatCodes/CodeEntry"):
            place_text = text_in(entry, "AddressString") or text_in(entry, "Address")
            reason = f"It is in the code list, at {quoted(place_text, 200)}. definePatch can name a patch there."
            self.skipped.append(Skipped(_description(entry), reason))
        for tag, reason in _OTHER_PARTS.items():
            if any(len(part) or (part.text or "").strip() for part in self._table.iterfind(tag)):
                self.skipped.append(Skipped(tag, reason))

    def _take_group(self, group: Element, parent: str | None) -> None:
        """`parent` is the address of the nearest entry above that has one: "" if that one was not understood."""
        for entry in group.iterfind("CheatEntries/CheatEntry"):
            self._check()
            address = parent
            try:
                if text_in(entry, "VariableType").lower() == "auto assembler script":
                    raise EntryError("It is an assembler script, which is never run.")
                if text_in(entry, "Address"):
                    address = ""
                    address = self._address(entry, parent)
                    self._take(entry, address)
                elif text_in(entry, "VariableType") and text_in(entry, "GroupHeader") != "1":
                    raise EntryError("It has no address.")
            except EntryError as error:
                self.skipped.append(Skipped(_description(entry), str(error)))
            self._take_group(entry, address)

    def _address(self, entry: Element, parent: str | None) -> str:
        text = text_in(entry, "Address")
        if text.startswith(("+", "-")) and not parent:
            cause = "no entry above it has an address" if parent is None else "that one's address was not understood"
            raise EntryError(f"Its address, {quoted(text)}, counts from the entry above it, and {cause}.")
        offsets = [(offset.text or "").strip() for offset in entry.iterfind("Offsets/Offset")]
        return self._translator.address(text, offsets, parent or "")

    def _take(self, entry: Element, address: str) -> None:
        name = Name(_own_name(entry), self._place(address), description=_description(entry))
        self._add(with_exact_parts(entry, with_type_of(entry, name), self._place))

    def _add(self, name: Name) -> None:
        unused = name.name
        while unused in self.names or (unused != name.name and unused in self._own_names):
            unused = f"{name.name}_{next(self._numbers.setdefault(name.name, count(2)))}"
        self.names[unused] = replace(name, name=unused)

    def _place(self, expression: str) -> Place:
        """A table cannot tell the run in which it was saved, so a bare address in it holds in none."""
        try:
            return self._project.place_of(expression, is_of_this_run=False)
        except MemscopeError as error:
            if error.error is Code.TARGET_EXITED:
                raise
            return Place(expression)  # its module may come later, and listNames tells the problem

    def _symbol(self, word: str) -> str:
        """Return the expression for a symbol of the table, or else for a name that the user has given it."""
        key = word.lower()
        if key not in self._symbols:
            if key in self._saved:
                return f"${self._saved[key]}"
            raise EntryError(
                f"Its address needs {quoted(word)}, which a script or Cheat Engine defines. "
                "Give that a name with defineName, and import the table again."
            )
        if key in self._symbols_under_way or len(self._symbols_under_way) >= _MAX_SYMBOL_DEPTH:
            raise EntryError(f"The table's symbol {quoted(word)} is defined in a circle, or through too many others.")
        self._symbols_under_way.append(key)
        try:
            return f"({self._translator.expression(self._symbols[key])})"
        finally:
            self._symbols_under_way.pop()


def _own_name(entry: Element) -> str:
    return name_for(_description(entry))


def _description(entry: Element) -> str:
    text = entry.findtext("Description", "")
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] == '"' else text
