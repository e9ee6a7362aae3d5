"""The one place where a job turns a type's name into a type."""

import threading
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from memscope_mcp.arch.architecture import Architecture
from memscope_mcp.errors import Code, MemscopeError, quoted, suggestion
from memscope_mcp.program.loaded import LoadedModules
from memscope_mcp.settings import Settings
from memscope_mcp.values.types import POINTER_NAMES, TYPES, Composite, Scalar, ValueType, builtin_type

if TYPE_CHECKING:
    from memscope_mcp.program.types.catalog import Catalog, Named
    from memscope_mcp.program.types.declared import DeclaredTypes, Defined
    from memscope_mcp.values.model import Type


class Types:
    """The types of one program. Any thread may use it.

    All but the built-in ones are imported on first use, so that neither start-up nor a plain read waits for them.
    """

    def __init__(self, arch: Architecture, platform: str, loaded: LoadedModules, settings: Settings) -> None:
        self.pointer = Scalar("ptr", arch.pointer, "pointer")
        self._builtins: dict[str, ValueType] = TYPES | dict.fromkeys(POINTER_NAMES, self.pointer)
        self._declared: DeclaredTypes | None = None
        self._stored: Callable[[], tuple[str, ...]] = tuple
        self._unstored: tuple[str, ...] = ()  # declarations that only this attachment has
        self._may_have_changed = False
        self._problem: MemscopeError | None = None  # why the stored ones cannot be had
        self._lock = threading.RLock()
        self._platform = platform
        self._loaded = loaded
        self._settings = settings

    @property
    def catalog(self) -> "Catalog":
        """The sources of types and variables."""
        self._catch_up()
        return self._catalog

    @cached_property
    def _catalog(self) -> "Catalog":
        from memscope_mcp.program.types.catalog import Catalog

        return Catalog(self._loaded, self._settings)

    @property
    def declarations(self) -> tuple[str, ...]:
        """The texts that `define` has taken and that are not stored, in order."""
        self._catch_up()
        return self._unstored

    def define(self, text: str, check: Callable[[], None] = lambda: None) -> "list[Defined]":
        """Add the types that a text declares in C, or raise with its line and change nothing."""
        self._catch_up()
        before = self._declared or self._no_declarations()
        declared, defined = before.with_checked_text(text, check)
        # A script that is run again and again must not fill the store.
        is_repeated = text in before.texts and all(row.status == "same" for row in defined)
        if not (is_repeated and declared.has_constants_of(before)):
            with self._lock:
                self._declared = declared.install()
                self._unstored += (text,)
        return defined

    def texts_without(self, name: str, texts: tuple[str, ...]) -> tuple[tuple[str, ...], list[str]]:
        """Return the texts that do not declare a type, and all types that go with the others.

        Raises `NOT_FOUND` if none declares it, and the cause if the rest could not do without them.
        """
        with self._lock:
            whole = rest = self._declared = self._no_declarations().install()  # or the rest would borrow what is to go
            try:
                for text in texts:
                    whole = whole.with_text(text)
                    if name not in whole.latest_names():
                        rest, _ = rest.with_checked_text(text, lambda: None)
            except MemscopeError as error:
                detail = f"{quoted(text.strip(), 60)} would be left, and fail. Remove that first. {error.detail}"
                raise MemscopeError(Code.INVALID_STATE, detail) from None
            finally:
                self.expect_changes()
        if rest.texts == texts:
            detail = f"The project declares no type {quoted(name)}.{suggestion(name, whole.names())}"
            raise MemscopeError(Code.NOT_FOUND, detail)
        return rest.texts, sorted(set(whole.names()) - set(rest.names()))

    def restore(self, declarations: tuple[str, ...]) -> None:
        """Take over the texts of an earlier run. A type is laid out on first use, as it may need a later module."""
        self._unstored += declarations
        self.expect_changes()

    def follow(self, stored: Callable[[], tuple[str, ...]]) -> None:
        """Take declarations from a store too. It is asked when a type is first needed after `expect_changes`."""
        self._stored = stored
        self.expect_changes()

    def expect_changes(self, *, are_all_stored: bool = False) -> None:
        self._unstored = () if are_all_stored else self._unstored
        self._may_have_changed = True

    def _catch_up(self) -> None:
        """Declare what is stored, and then our own. If the store is damaged, the types stay as they are."""
        with self._lock:
            if not self._may_have_changed:
                return
            self._may_have_changed, self._problem = False, None
            try:
                self._declare((*self._stored(), *self._unstored))
            except MemscopeError as error:
                self._problem = error

    def _declare(self, texts: tuple[str, ...]) -> None:
        known = self._declared.texts if self._declared else ()
        if texts == known:
            return
        is_longer = texts[: len(known)] == known
        declared = self._declared if self._declared and is_longer else self._no_declarations()
        for number, text in list(enumerate(texts, 1))[len(declared.texts) :]:
            try:
                declared = declared.with_text(text)
            except MemscopeError as error:
                detail = f"The project's types cannot be used, because of their text number {number}: {error.detail}"
                raise MemscopeError(error.error, detail) from None
        self._declared = declared.install()

    def _no_declarations(self) -> "DeclaredTypes":
        from memscope_mcp.formats.declarations.abi import Abi
        from memscope_mcp.program.types.declared import DeclaredTypes, compiler_of

        abi = Abi(compiler_of(self._loaded.current().images), self.pointer.size)
        return DeclaredTypes(abi, self._catalog, self.look_up)

    def builtin(self, name: str) -> ValueType | None:
        """Return the built-in type of this name in any case, unless the user has declared one in its place."""
        found = self._builtins.get(name) or builtin_type(name, self.pointer)
        if isinstance(found, Composite) or not name.islower():  # no other can be replaced, and reads need not wait
            self._catch_up()
        if found and self._declared and self._catalog.replaces_builtin(name.strip(), found):
            return None
        return found

    def named(self, name: str) -> "Type":
        """Return any type by the name that a user gives it, or raise as `look_up` does."""
        return self.builtin(name) or self.look_up(name).type

    def look_up(self, name: str) -> "Named":
        """Return a type with its full name, or raise `UNKNOWN_TYPE`, `AMBIGUOUS_TYPE` or `MODULE_NOT_FOUND`."""
        from memscope_mcp.program.types.lookup import Lookup

        try:
            return Lookup(self.catalog, self._platform, self.pointer).named(name)
        except MemscopeError as error:
            if error.error is Code.UNKNOWN_TYPE and self._problem:
                raise MemscopeError(error.error, f"{error.detail} {self._problem.detail}", **error.extra) from None
            raise

    def find(self, name: str) -> ValueType:
        """Return the built-in type that a name comes down to, for a job that knows no others.

        A typedef or an enum is its number, and any pointer is `ptr`. Raises `UNKNOWN_TYPE` for a structure or an array.
        """
        if found := self.builtin(name):
            return found
        from memscope_mcp.values.model import as_builtin

        if found := as_builtin(self.look_up(name).type, self.pointer) or builtin_type(name, self.pointer):
            return found
        detail = f"{quoted(name)} cannot be used here: only a number, an enum, a pointer or a built-in type can."
        raise MemscopeError(Code.UNKNOWN_TYPE, detail, hint="Name one of its fields.", type=name)
