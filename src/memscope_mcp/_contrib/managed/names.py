"""The names by which a user means classes and fields."""

import re
from collections import Counter
from collections.abc import Sequence

from memscope_mcp._contrib.managed.classes import ManagedClass, ManagedField
from memscope_mcp.errors import Code, MemscopeError, quoted

_BACKING_FIELD = re.compile(r"<(\w+)>k__BackingField")
_AS_IN_CSHARP = str.maketrans({"+": ".", "/": ".", " ": None})


class ClassNames:
    """Classes by name. Where several have one name, each is `Name@Assembly`."""

    def __init__(self, label: str, classes: Sequence[ManagedClass]) -> None:
        self.classes = classes
        self._label = label
        self._by_name: dict[str, list[ManagedClass]] = {}
        for found in classes:
            self._by_name.setdefault(found.name, []).append(found)

    def all(self) -> list[str]:
        names: list[str] = []
        for name, classes in self._by_name.items():
            names += [name] if len(classes) == 1 else _qualified(classes)
        return names

    def unique(self, found: ManagedClass) -> str:
        """Return the name that means this class and no other."""
        rivals = self._by_name.get(found.name, [])
        if len(rivals) < 2 or found not in rivals:
            return found.name
        return list(_qualified(rivals))[rivals.index(found)]

    def find(self, name: str) -> ManagedClass | None:
        """Return the class of a name, or raise `AMBIGUOUS_TYPE`. Reflection's `Outer+Inner` does as well."""
        if name not in self._by_name and name.rpartition("@")[0] not in self._by_name:
            name = as_in_csharp(name)
        if not (classes := self._by_name.get(name)):
            return _qualified(self._by_name.get(name.rpartition("@")[0], [])).get(name)
        if len(classes) > 1:
            choices = [f"{self._label}!{choice}" for choice in _qualified(classes)]
            detail = f"{len(classes)} loaded classes are named {quoted(name, 200)}: {', '.join(choices[:20])}."
            raise MemscopeError(Code.AMBIGUOUS_TYPE, detail, hint=f"Name one, such as {choices[0]}.", choices=choices)
        return classes[0]


def as_in_csharp(name: str) -> str:
    return name.translate(_AS_IN_CSHARP)


def _qualified(classes: list[ManagedClass]) -> dict[str, ManagedClass]:
    """Only letters, digits and `_` are kept of an assembly's name, so that it can stand in an address."""
    names = {}
    counts: Counter[str] = Counter()
    for found in classes:
        assembly = re.sub(r"\W", "_", found.assembly)
        counts[assembly] += 1
        names[f"{found.name}@{assembly}" + (f"${counts[assembly]}" if counts[assembly] > 1 else "")] = found
    return names


def fields_by_name(fields: Sequence[ManagedField]) -> dict[str, ManagedField]:
    """The field that a compiler has made for a property goes by the property's name."""
    taken = {field.name for field in fields}
    named: dict[str, ManagedField] = {}
    for index, field in enumerate(fields):
        backing = _BACKING_FIELD.fullmatch(field.name)
        name = backing[1] if backing and backing[1] not in taken else field.name
        named[f"{name}@{index}" if name in named or not name else name] = field  # obfuscators repeat names
    return named
