"""The sources of a program's types. Each module's debug information is opened when it is first asked about."""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple, cast

from memscope_mcp.errors import Code, MemscopeError, quoted
from memscope_mcp.formats.pdb import STRIPPED
from memscope_mcp.program.images import Images
from memscope_mcp.program.loaded import LoadedModules
from memscope_mcp.program.names.file_search import NOT_USED
from memscope_mcp.program.types.containers.stand_ins import stand_in
from memscope_mcp.program.types.dwarf import DwarfTypes, open_dwarf_types, refuse_split_dwarf
from memscope_mcp.program.types.pdb_types import open_pdb_types
from memscope_mcp.settings import Settings
from memscope_mcp.target.process import Module
from memscope_mcp.values.model import Completer, Enum, Incomplete, Structure, Type, without_typedefs
from memscope_mcp.values.sameness import distinct
from memscope_mcp.values.source import TypeSource, Variable
from memscope_mcp.values.types import Composite, ValueType

DECLARED = "user"  # stands for a module in the names of the types that the user has declared

# Opens one kind of debug information, and gives the `Completer` to each `Incomplete` that it makes. It returns None if
# the module shows no sign of that kind, and raises a `MemscopeError`, with the way out as its `hint`, if the module
# should have some and none can be used.
Opener = Callable[[Images, Module, Settings, Completer], TypeSource | None]

NO_TYPES_HINT = "Build it with debug information (-g, or /Zi and /DEBUG), or declare its types with defineTypes."

_OPENERS: list[Opener] = [open_dwarf_types, refuse_split_dwarf, open_pdb_types]
_DAMAGE = (Code.INVALID_IMAGE, Code.LIMIT_EXCEEDED)  # unlike a plugin's source that has nothing to tell yet


class Named(NamedTuple):
    """A type, with the name that means it and no other."""

    module: str  # empty for a built-in type
    name: str  # such as `Node#2`, where the module has several
    type: Type

    @property
    def full_name(self) -> str:
        return f"{self.module}!{self.name}" if self.module else self.name

    @property
    def plain(self) -> Type:
        return without_typedefs(self.type)


class Search(NamedTuple):
    found: list[Named]
    damage: list[str]  # why some sources could not be searched


class Catalog:
    """Any thread may use it."""

    def __init__(self, loaded: LoadedModules, settings: Settings) -> None:
        self.added: dict[str, TypeSource] = {}  # those of no module, by the name that stands before the `!`
        self._loaded = loaded
        self._settings = settings
        self._lock = threading.RLock()
        self._completing: set[tuple[int, str]] = set()
        self._everywhere: tuple[object, dict[str, Search]] = (None, {})  # for one list of modules

    def modules(self) -> Sequence[Module]:
        return self._loaded.current().modules.in_load_order

    def labels(self, fits: Callable[[str], object]) -> list[str]:
        """Return something to stand before a `!` for each holder of types whose name fits."""
        modules = self._loaded.current().modules
        # Two modules may have one name, and then only their paths tell them apart.
        found = [
            row.name if len(modules.find_all(row.name)) == 1 else row.path for row in self.modules() if fits(row.name)
        ]
        return [*filter(fits, self.added), *found]

    def label_of(self, label: str) -> str:
        """Return the proper name for what stands before a `!`, or raise `MODULE_NOT_FOUND`."""
        module = self._module_named(label)
        return module.name if module and label.casefold() not in self.added else label.casefold()

    def all_sources(self) -> list[TypeSource]:
        return [*self.added.values(), *(source for module in self.modules() for source in self.sources_of(module))]

    def sources_named(self, label: str) -> list[TypeSource]:
        """Return the sources for what stands before a `!`, or raise `MODULE_NOT_FOUND`."""
        module, added = self._module_named(label), self.added.get(label.casefold())
        return [*([added] if added else []), *(self.sources_of(module) if module else [])]

    def failures_in(self, label: str) -> list[MemscopeError]:
        module = self._module_named(label)
        return self.failures_of(module) if module else []

    def sources_of(self, module: Module) -> list[TypeSource]:
        return [kind for kind in self._kinds_of(module) if isinstance(kind, TypeSource)]

    def failures_of(self, module: Module) -> list[MemscopeError]:
        """Return why debug information that the module should have cannot be used."""
        return [kind for kind in self._kinds_of(module) if isinstance(kind, MemscopeError)]

    def variables_named(self, label: str, name: str) -> list[Variable]:
        """Return the variables that `label!name` can mean."""
        return [variable for source in self.sources_named(label) for variable in source.variables_named(name)]

    def variable_at(self, address: int) -> Variable | None:
        """Return the variable that an address lies in."""
        module = self._loaded.current().modules.find_by_address(address)
        for source in [*self.added.values(), *(self.sources_of(module) if module else ())]:
            if variable := source.variable_at(address):
                return variable
        return None

    def type_of_object(self, address: int) -> Type | None:
        """Return the type of the object that starts at an address, if a plugin's source can tell."""
        for source in list(self.added.values()):
            if found := source.type_of_object(address):
                return found
        return None

    def types_in(self, label: str, name: str) -> list[Named]:
        """Return the different types that `label!name` can mean. Raises if the debug information is damaged."""
        return self.finder(label)(name)

    def finder(self, label: str) -> Callable[[str], list[Named]]:
        """Return `types_in` for many names of one holder, whose module is then looked for only once."""
        added, module = self.added.get(label.casefold()), self._module_named(label)

        def find(name: str) -> list[Named]:
            found = _numbered(label.casefold(), name, added.types_named(name)) if added else []
            return found + self._types_of(module, name) if module else found

        return find

    def is_declared(self, name: str) -> bool:
        """Return whether the user has declared a type of this name."""
        return DECLARED in self.added and bool(self.added[DECLARED].types_named(name))

    def replaces_builtin(self, name: str, builtin: ValueType) -> bool:
        """Return whether the user's type of this very name comes first. Pasted headers redefine `byte` and `ulong`."""
        return (isinstance(builtin, Composite) or not name.islower()) and self.is_declared(name)

    def types_in_program(self, name: str) -> list[Named]:
        """Return the different types of a name in the main module."""
        module = self._loaded.current().modules.program
        return self._types_of(module, name) if module else []

    def search(self, name: str) -> Search:
        """Return the types of a name in all sources, and why others that may have it cannot be read."""
        found, damage = [], []
        for label, source in list(self.added.items()):
            try:
                found += _numbered(label, name, source.types_named(name))
            except MemscopeError as error:
                if error.error in (Code.TARGET_EXITED, Code.AMBIGUOUS_TYPE):
                    raise
                if error.error in _DAMAGE:
                    damage.append(error.detail)
        in_modules = self._search_modules(name)
        return Search(found + in_modules.found, damage + in_modules.damage)

    def types_anywhere(self, name: str) -> list[Named]:
        """Return the types of a name in all sources, of which several may be copies.

        Raises if there are some and a source is damaged, since the one that is meant may be in that.
        """
        found, damage = self.search(name)
        if found and damage:
            names = [row.full_name for row in distinct_of(found)]
            detail = f"{quoted(name, 200)} may also be in debug information that cannot be read. {damage[0]}"
            raise MemscopeError(Code.AMBIGUOUS_TYPE, detail, hint=f"Name its module, as in {names[0]}.", choices=names)
        return found

    def complete(self, home: Module | None, declared: Incomplete) -> Structure | Enum | None:
        """Return the definition of a type that a module, or the user, has only declared.

        The module's own comes first, then the user's, then any other. Raises `AMBIGUOUS_TYPE` if several fit.
        """

        def definitions(found: list[Named]) -> list[Named]:
            kind = Enum if declared.kind == "enum" else Structure
            return [row for row in found if isinstance(row.plain, kind) and row.plain.name in (declared.name, "")]

        if (key := (threading.get_ident(), declared.name)) in self._completing:
            return None  # comparing its definitions has led back to it
        self._completing.add(key)
        try:
            found = definitions(self._types_of(home, declared.name)) if home else []
            if len(found) != 1 and DECLARED in self.added:
                found = definitions(self.types_in(DECLARED, declared.name)) or found
            found = found or distinct_of(definitions(self.types_anywhere(declared.name)))
        finally:
            self._completing.discard(key)
        if len(found) > 1:
            raise ambiguous(declared.name, found)
        if found:
            return cast(Structure | Enum, found[0].plain)
        target = self._loaded.current().images.target
        return stand_in(declared.name, target.arch, target.platform)

    def _module_named(self, label: str) -> Module | None:
        """Return the module of a name, which an added source need not have."""
        symbols = self._loaded.current()
        modules = symbols.modules
        if label.casefold() in self.added or label.casefold() in symbols.added:
            return None if label.casefold() == DECLARED else modules.find(label)
        if not modules.find(label):
            self._loaded.expect_changes()
        return self._loaded.current().modules.require(label)

    def _types_of(self, module: Module, name: str) -> list[Named]:
        cache: dict[Module, dict[str, list[Named]]] = self._loaded.current().images.facts.cache("types by name")
        known = cache.setdefault(module, {})
        if name not in known:
            with self._lock:
                found = [found for source in self.sources_of(module) for found in source.types_named(name)]
                known[name] = _numbered(module.name, name, found)
        return known[name]

    def _search_modules(self, name: str) -> Search:
        symbols = self._loaded.current()
        if self._everywhere[0] is not symbols:
            self._everywhere = (symbols, {})
        known = self._everywhere[1]
        if name not in known:
            found, damage = [], []
            for module in symbols.modules.in_load_order:
                damage += [error.detail for error in self.failures_of(module) if _is_refused_file(error)]
                try:
                    if any(_may_have(source, name) for source in self.sources_of(module)):
                        found += self._types_of(module, name)
                except MemscopeError as error:
                    if error.error is Code.TARGET_EXITED:
                        raise
                    damage.append(error.detail)
            known[name] = Search(found, damage)
        return known[name]

    def _kinds_of(self, module: Module) -> list[TypeSource | MemscopeError]:
        images = self._loaded.current().images
        cache: dict[Module, list[TypeSource | MemscopeError]] = images.facts.cache("types")
        with self._lock:
            if module not in cache:
                images.facts.note_use(module)
                cache[module] = self._open(images, module)
            return cache[module]

    def _open(self, images: Images, module: Module) -> list[TypeSource | MemscopeError]:
        kinds: list[TypeSource | MemscopeError] = []
        for opener in _OPENERS:
            try:
                if source := opener(images, module, self._settings, partial(self.complete, module)):
                    kinds.append(source)
            except MemscopeError as error:
                if error.error is Code.TARGET_EXITED:
                    raise
                kinds.append(error.recoded(error.error))  # without its traceback, which holds on to files' bytes
        return kinds


def distinct_of(found: list[Named]) -> list[Named]:
    """Return the types without the copies that other modules have."""
    if len(found) < 2:
        return found
    rows = {row.type: row for row in reversed(found)}
    return [rows[kept] for kept in distinct(row.type for row in found)]


def ambiguous(name: str, found: list[Named]) -> MemscopeError:
    choices = []
    for row in found:
        plain = row.plain
        facts = [plain.name]
        if isinstance(plain, Structure | Enum):
            facts = [f"{plain.size} bytes", plain.where]
        if isinstance(plain, Structure) and plain.body.members:
            facts.append(f"begins with {plain.body.members[0].name}" if plain.body.members[0].name else "")
        choices.append(f"{row.full_name} ({', '.join(filter(None, facts))})")
    detail = f"{len(found)} different types are named {quoted(name, 200)}: {'; '.join(choices[:20])}."
    names = [row.full_name for row in found]
    return MemscopeError(Code.AMBIGUOUS_TYPE, detail, hint=f"Name one of them, such as {names[0]}.", choices=names)


def _numbered(label: str, name: str, found: Iterable[Type]) -> list[Named]:
    types = list(found)
    if len(types) > 1:
        types = distinct(types)
    if len(types) == 1:
        return [Named(label, name, types[0])]
    return [Named(label, f"{name}#{number}", each) for number, each in enumerate(types, 1)]


def _may_have(source: TypeSource, name: str) -> bool:
    return not isinstance(source, DwarfTypes) or source.may_have(name)


def _is_refused_file(failure: MemscopeError) -> bool:
    """A PDB without types, as Windows's own libraries have, hides nothing."""
    return NOT_USED in failure.detail and STRIPPED not in failure.detail
