"""The one place where a job turns a type's name into a type."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from memscope_mcp.arch.architecture import Architecture
from memscope_mcp.errors import Code, MemscopeError, quoted
from memscope_mcp.program.loaded import LoadedModules
from memscope_mcp.settings import Settings
from memscope_mcp.values.types import POINTER_NAMES, TYPES, Scalar, ValueType, builtin_type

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
        self._platform = platform
        self._loaded = loaded
        self._settings = settings

    @cached_property
    def catalog(self) -> "Catalog":
        """The sources of types and variables."""
        from memscope_mcp.program.types.catalog import Catalog

        return Catalog(self._loaded, self._settings)

    @property
    def declarations(self) -> tuple[str, ...]:
        """The texts that `define` has taken, in order."""
        return self._declared.texts if self._declared else ()

    def define(self, text: str, check: Callable[[], None] = lambda: None) -> "list[Defined]":
        """Add the types that a text declares in C, or raise with its line and change nothing."""
        declared, defined = self._declared_so_far().with_checked_text(text, check)
        self._declared = declared.install()
        return defined

    def restore(self, declarations: tuple[str, ...]) -> None:
        """Take over the texts of an earlier run. A type is laid out on first use, as it may need a later module."""
        for text in declarations:
            self._declared = self._declared_so_far().with_text(text).install()

    def _declared_so_far(self) -> "DeclaredTypes":
        from memscope_mcp.formats.declarations.abi import Abi
        from memscope_mcp.program.types.declared import DeclaredTypes, compiler_of

        if self._declared:
            return self._declared
        abi = Abi(compiler_of(self._loaded.current().images), self.pointer.size)
        return DeclaredTypes(abi, self.catalog, self.look_up)

    def builtin(self, name: str) -> ValueType | None:
        """Return the built-in type of this name in any case, unless the user has declared one in its place."""
        found = self._builtins.get(name) or builtin_type(name, self.pointer)
        if found and "catalog" in vars(self) and self.catalog.replaces_builtin(name.strip(), found):
            return None
        return found

    def named(self, name: str) -> "Type":
        """Return any type by the name that a user gives it, or raise as `look_up` does."""
        return self.builtin(name) or self.look_up(name).type

    def look_up(self, name: str) -> "Named":
        """Return a type with its full name, or raise `UNKNOWN_TYPE`, `AMBIGUOUS_TYPE` or `MODULE_NOT_FOUND`."""
        from memscope_mcp.program.types.lookup import Lookup

        return Lookup(self.catalog, self._platform, self.pointer).named(name)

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
