"""Finds the one type that a user's name means, or says why there is none."""

from collections.abc import Iterator
from contextlib import suppress

from memscope_mcp.errors import Code, MemscopeError, quoted, suggestion
from memscope_mcp.program.types.catalog import DECLARED, NO_TYPES_HINT, Catalog, Named, ambiguous, distinct_of
from memscope_mcp.values.model import Enum, Structure
from memscope_mcp.values.spelling import Spelling, c_type, parse_spelling
from memscope_mcp.values.types import BUILTIN_NAMES, POINTER_NAMES, TYPES, Scalar, Text, builtin_type

_NEAREST = 3
_OF_WINDOWS = {"BOOL": "int", "LONG": "long", "ULONG": "unsigned long"}  # not as wide as their built-in namesakes


class Lookup:
    def __init__(self, catalog: Catalog, platform: str, pointer: Scalar) -> None:
        self._catalog = catalog
        self._platform = platform
        self._pointer = pointer

    def named(self, text: str) -> Named:
        """Return a type with its full name, or raise `UNKNOWN_TYPE`, `AMBIGUOUS_TYPE` or `MODULE_NOT_FOUND`."""
        if builtin := builtin_type(text, self._pointer):
            name = text.strip()
            declared = self._catalog.types_in(DECLARED, name) if self._catalog.replaces_builtin(name, builtin) else []
            return _only(declared, name) or Named("", name.lower(), builtin)
        if managed := self._managed_array(text):
            return managed
        spelling = parse_spelling(text)
        found = self._base(spelling) or self._spaced_otherwise(spelling)
        if not found:
            raise self._unknown(spelling).recoded(Code.UNKNOWN_TYPE, type=text)
        if not spelling.declarators:
            return found
        if 0 in spelling.declarators:
            raise MemscopeError(Code.UNKNOWN_TYPE, f"{quoted(text)} has no elements.", type=text)
        if isinstance(found.type, Text):
            detail = f"{found.name} has no fixed size. C's text is char *, char[N], wchar_t * or wchar_t[N]."
            raise MemscopeError(Code.UNKNOWN_TYPE, detail, type=text)
        whole = spelling.around(found.type, self._pointer.size)
        return Named(found.module, found.name + whole.name.removeprefix(found.type.name), whole)

    def _managed_array(self, text: str) -> Named | None:
        """To a runtime, `mono!Player[]` is a class of that name, and not C's array without a count."""
        label, _, name = text.strip().partition("!")
        if name.endswith("[]") and label.casefold() in self._catalog.added:
            return _only(self._catalog.types_in(label, name), name)
        return None

    def _builtin_within(self, name: str) -> Named:
        """Return the `Color` of `Color *`, which is C's way to write and so may well mean the program's own."""
        found = self.named(name)
        meant = _OF_WINDOWS.get(name) if self._platform == "windows" and not found.module else None
        if meant and (windows_type := c_type(meant, self._platform, self._pointer.size)):
            return Named("", meant, windows_type)
        own = [] if found.module or name.islower() else self._catalog.types_in_program(name)
        if own:
            choices = [*(row.full_name for row in own), found.name]
            detail = f"{quoted(name)} is both a type of the program and a built-in one."
            raise MemscopeError(Code.AMBIGUOUS_TYPE, detail, hint=f"Write {' or '.join(choices)}.", choices=choices)
        return found

    def _base(self, spelling: Spelling) -> Named | None:
        module, tag, name = spelling.module, spelling.tag, spelling.name
        own = None if tag or spelling.choice else c_type(name, self._platform, self._pointer.size)
        if module:
            found = _chosen(spelling, [] if own and name.islower() else self._catalog.types_in(module, name))
            return found or (Named(self._catalog.label_of(module), name, own) if own else None)
        if own:
            return Named("", name, own)
        if not tag and not spelling.choice and builtin_type(name, self._pointer):
            return self._builtin_within(name)
        if self._catalog.is_declared(name) and (found := _chosen(spelling, self._catalog.types_in(DECLARED, name))):
            return found
        return _chosen(spelling, self._catalog.types_anywhere(name))

    def _spaced_otherwise(self, spelling: Spelling) -> Named | None:
        """Compilers differ in where they put spaces among a template's arguments."""
        if "<" not in spelling.name:
            return None
        wanted = spelling.name.replace(" ", "")
        for name in self._names(spelling.module):
            if name.replace(" ", "") == wanted and name != spelling.name:
                return self._base(spelling._replace(name=name))
        return None

    def _names(self, module: str) -> Iterator[str]:
        for source in self._catalog.sources_named(module) if module else self._catalog.all_sources():
            with suppress(MemscopeError):
                yield from source.names()

    def _unknown(self, spelling: Spelling) -> MemscopeError:
        name, module = spelling.name, spelling.module
        names = set(self._names(module))
        shown = quoted(f"{spelling.tag} {name}".strip(), 200)
        if not module:
            near = _nearest(name, names | {*TYPES, *POINTER_NAMES})
            hint = "findTypes lists those of the program's debug information, and defineTypes adds others."
            detail = f"There is no type {shown}.{near} {BUILTIN_NAMES}{self._damage(name)}"
            return MemscopeError(Code.UNKNOWN_TYPE, detail, hint=hint)
        label = self._catalog.label_of(module)
        is_plugins = label in self._catalog.added and names  # then a module of that name is not what is meant
        if not is_plugins and (failures := self._catalog.failures_in(module)):
            causes = " ".join(dict.fromkeys(failure.detail for failure in failures))
            return MemscopeError(Code.UNKNOWN_TYPE, f"{label} has no type {shown}. {causes}", **failures[0].extra)
        if not names:
            return MemscopeError(Code.UNKNOWN_TYPE, f"{label} has no type {shown}, nor any other.", hint=NO_TYPES_HINT)
        hint = f'findTypes("{label}!*") lists its types.'
        return MemscopeError(Code.UNKNOWN_TYPE, f"{label} has no type {shown}.{_nearest(name, names)}", hint=hint)

    def _damage(self, name: str) -> str:
        """Return sentences on the debug information that could not be searched for a name."""
        causes = self._catalog.search(name).damage
        for source in list(self._catalog.added.values()):
            try:
                source.types_named(name)
            except MemscopeError as error:  # such as that a runtime has not loaded this class yet
                causes += [] if error.error is Code.NOT_FOUND else [error.detail]
        for module in self._catalog.modules():
            causes += [error.detail for error in self._catalog.failures_of(module) if error.error is not Code.NOT_FOUND]
        return "".join(f" {cause}" for cause in list(dict.fromkeys(causes))[:_NEAREST])


def _chosen(spelling: Spelling, found: list[Named]) -> Named | None:
    """Return the one of these types that has the spelling's tag and number."""
    if spelling.choice:
        wanted = f"{spelling.name}#{spelling.choice}"
        numbered = [row for row in found if row.name == wanted or (row.name, spelling.choice) == (spelling.name, 1)]
        if found and not numbered:
            choices = [row.full_name for row in found]
            raise MemscopeError(Code.UNKNOWN_TYPE, f"There is no {wanted}, only {', '.join(choices)}.", choices=choices)
        found = numbered
    if spelling.tag:
        found = [row for row in found if _has_tag(row, spelling.tag, spelling.name)] or [
            row for row in found if _has_tag(row, spelling.tag, None)
        ]
    return _only(found, spelling.name)


def _has_tag(row: Named, tag: str, name: str | None) -> bool:
    """Without a `name`, a typedef of such a type will do. `struct` and `class` stand for each other."""
    plain = row.plain
    if name is not None and plain.name != name:
        return False
    if isinstance(plain, Structure):
        return tag != "enum" and (plain.kind == "union") == (tag == "union")
    return isinstance(plain, Enum) and tag == "enum"


def _only(found: list[Named], name: str) -> Named | None:
    found = distinct_of(found)
    if len(found) > 1:
        raise ambiguous(name, found)
    return found[0] if found else None


def _nearest(name: str, names: set[str]) -> str:
    """Offer the types that have this name within a namespace or as a template, or else those spelt most alike."""
    wanted = name.casefold()
    endings = f"::{wanted}", f".{wanted}"
    within = [other for other in names if f"::{other.partition('<')[0].casefold()}".endswith(endings)]
    if name.endswith(">"):  # debug information also spells out the arguments that have defaults
        start = name.replace(" ", "")[:-1] + ","
        within = [other for other in names if other.replace(" ", "").startswith(start) and other.endswith(">")]
    if within and all(other.casefold() != wanted for other in within):
        shortest = sorted(within, key=lambda other: (len(other), other))[:_NEAREST]
        return f" Did you mean {' or '.join(quoted(other, 200) for other in shortest)}?"
    is_builtin_slip = bool(suggestion(name, names & {*TYPES, *POINTER_NAMES})) and name.islower()
    return suggestion(name, sorted(names), 1 if is_builtin_slip else _NEAREST)
