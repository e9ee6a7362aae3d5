"""The types that the user has declared, as a source of types."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from memscope_mcp.errors import Code, MemscopeError, quoted
from memscope_mcp.formats.declarations.abi import Abi, Compiler
from memscope_mcp.formats.declarations.builder import Builder
from memscope_mcp.formats.declarations.parser import Parser
from memscope_mcp.formats.declarations.preprocessor import Macros, Preprocessor, predefined
from memscope_mcp.formats.declarations.syntax import Declarations, Enumeration
from memscope_mcp.formats.pe import PeImage
from memscope_mcp.program.images import Images
from memscope_mcp.program.types.catalog import DECLARED, Catalog, Named, distinct_of
from memscope_mcp.values.model import Type
from memscope_mcp.values.sameness import distinct
from memscope_mcp.values.source import TypeSource
from memscope_mcp.values.types import POINTER_NAMES, TYPES

MAX_TEXT = 2 << 20
MAX_ALL_TEXTS = 8 << 20

_RECLASS_NAMES = ("Vector2", "Vector3", "Vector4", "Matrix4x4")

_LookUp = Callable[[str], Named]


class Defined(NamedTuple):
    named: Named
    status: str  # `new`, `same` or `replaced`; or `changed` for an earlier type that holds a replaced one


def compiler_of(images: Images) -> Compiler:
    """Return whose rules the main module follows. Without its headers, they are those of the platform."""
    if module := images.snapshot.program:
        with suppress(MemscopeError), images.parsed(module) as image:
            if not isinstance(image, PeImage):
                return "gcc"
            return "mingw" if image.is_from_mingw() else "msvc"
    return "msvc" if images.target.platform == "windows" else "gcc"


class DeclaredTypes(TypeSource):
    """All declarations so far. It never changes: more declarations make another one, which takes its place."""

    def __init__(self, abi: Abi, catalog: Catalog, look_up: _LookUp) -> None:
        self.texts: tuple[str, ...] = ()  # in order; parsing them again gives the same declarations
        self._abi = abi
        self._catalog = catalog
        self._look_up = look_up
        self._macros: Macros = predefined(abi)
        self._all = self._latest = Declarations()
        self._borrowed: dict[str, Type] = {}  # the program's types, which may outlast their modules here
        self._builder = Builder(self._all, abi, self._type_outside)

    def types_named(self, name: str) -> Sequence[Type]:
        types = self._all.types
        definition = types.get(name) or types.get(self._all.short_names.get(name, ""))
        return [self._builder.type_of(definition)] if definition else []

    def names(self) -> Iterable[str]:
        return [name for name in self._all.types if not name.startswith("struct ")]

    def latest_names(self) -> list[str]:
        """Return the types that the last text declares."""
        return [name for name in self._latest.types if not name.startswith("struct ")]

    def with_text(self, text: str, check: Callable[[], None] = lambda: None) -> "DeclaredTypes":
        """Return these declarations and those of a text. Raises if it cannot be parsed, and lays nothing out yet."""
        texts = (*self.texts, text)
        if len(text) > MAX_TEXT or sum(map(len, texts)) > MAX_ALL_TEXTS:
            detail = f"One text may have {MAX_TEXT >> 20} MiB, and all together {MAX_ALL_TEXTS >> 20} MiB."
            raise MemscopeError(Code.LIMIT_EXCEEDED, detail, hint="Give only the types that you need.")
        preprocessor = Preprocessor(self._macros, self._abi, check)
        latest = Parser(self._abi, check).parse(preprocessor.run(text))
        more = DeclaredTypes(self._abi, self._catalog, self._look_up)
        more.texts, more._macros, more._latest = texts, preprocessor.macros, latest
        more._borrowed |= self._borrowed
        more._all.update(self._all)
        more._all.update(latest)
        return more

    def with_checked_text(self, text: str, check: Callable[[], None]) -> tuple["DeclaredTypes", list[Defined]]:
        """Like `with_text`, but raises unless every type can be laid out. Also returns what the text has defined."""
        try:
            more = self.with_text(text, check)
            with more._builder.stoppable(check), self._builder.stoppable(check):
                defined = more._check_against(self)
            check()  # a comparison that was stopped has told nothing
            return more, defined
        except RecursionError:
            raise MemscopeError(Code.LIMIT_EXCEEDED, "These declarations depend on each other too deeply.") from None

    def has_constants_of(self, other: "DeclaredTypes") -> bool:
        """Return whether a later text would find the same macros and enumerators here."""
        return self._macros == other._macros and self._constants() == other._constants()

    def _constants(self) -> dict[str, object]:
        constants = self._all.constants.items()
        return {name: each.values if isinstance(each, Enumeration) else each.value for name, each in constants}

    def install(self) -> "DeclaredTypes":
        self._catalog.added[DECLARED] = self
        return self

    def _check_against(self, before: "DeclaredTypes") -> list[Defined]:
        """Lay every type out, or raise. Return the latest text's types, and the earlier ones that it has changed."""
        statuses = {}
        for name in self.latest_names():
            self.types_named(name)
            statuses[name] = "new" if name not in before._all.types else self._status(name, before, "replaced")
        self._builder.verify(self._latest.assertions)
        if "replaced" in statuses.values() or self._may_change(before):
            for name in before.names():
                if name not in statuses and self._earlier_status(name, before) != "same":
                    statuses[name] = "changed"
        return [Defined(Named(DECLARED, name, self.types_named(name)[0]), status) for name, status in statuses.items()]

    def _may_change(self, before: "DeclaredTypes") -> bool:
        """Whether the latest text has a name that may have meant something else so far."""
        earlier = before._all.constants.keys() | {name.rpartition(" ")[2] for name in before._borrowed}
        names = [*self._latest.types, *self._latest.constants]
        return any(name in earlier or "::" in name or self._abi.type_named(name) for name in names)

    def _status(self, name: str, before: "DeclaredTypes", otherwise: str) -> str:
        new = self.types_named(name)
        with suppress(MemscopeError):
            if len(distinct([*before.types_named(name), *new])) == 1:
                return "same"
        return otherwise

    def _earlier_status(self, name: str, before: "DeclaredTypes") -> str:
        try:
            return self._status(name, before, "changed")
        except MemscopeError as error:
            if error.error in (Code.TIMEOUT, Code.CANCELLED):
                raise
            detail = f"This would break {quoted(name)}, which an earlier text declares. There: {error.detail}"
            raise MemscopeError(error.error, detail, hint="Declare both in one text.") from None

    def _type_outside(self, spelling: str) -> Type:
        if spelling not in self._borrowed:
            self._borrowed[spelling] = self._search(spelling)
        return self._borrowed[spelling]

    def _search(self, spelling: str) -> Type:
        """Find one of the program's types. A built-in name counts only in lower case: Windows's RECT is no `rect`."""
        tag, _, rest = spelling.partition(" ")
        name = rest if tag in ("struct", "class", "union", "enum") else spelling
        if "!" in name or "#" in name:
            return self._look_up(spelling).type
        if found := distinct_of(self._catalog.types_anywhere(name)):
            return found[0].type if len(found) == 1 else self._look_up(spelling).type
        if "<" in name:
            try:
                return self._look_up(spelling).type  # which minds no spaces
            except MemscopeError as error:
                if error.error is not Code.UNKNOWN_TYPE:
                    raise
            detail = f"no debug information has {quoted(name, 200)}, and templates cannot be laid out."
            raise MemscopeError(Code.UNKNOWN_TYPE, f"{detail} Declare a structure of that very name.")
        if name in TYPES or name in POINTER_NAMES or name in _RECLASS_NAMES:
            return self._look_up(name.lower()).type
        raise MemscopeError(Code.UNKNOWN_TYPE, f"there is no type {quoted(name)}. Declare it, or use a char array.")
