"""Gives the core the names of Mono's code, such as `mono!Game.Player::Hurt`."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from itertools import islice, product

from memscope_mcp._contrib.managed.accessors import accessors_of
from memscope_mcp._contrib.managed.search import Search
from memscope_mcp._contrib.mono.compiled import CompiledCode
from memscope_mcp._contrib.mono.loaded import Loaded
from memscope_mcp._contrib.mono.methods import TRAMPOLINE, WRAPPER, Method, Methods
from memscope_mcp._contrib.mono.runtime import MonoRuntime
from memscope_mcp.errors import Code, MemscopeError, quoted, suggestion
from memscope_mcp.plugins.runtime import Module, NamedCode, NameSource

_GENERIC_PART = re.compile(r"(?<=\w)<[^<>]*>|`[0-9]+")
_CHOSEN = re.compile(r"(.*)@0x([0-9a-fA-F]+)")
_AS_IN_CSHARP = str.maketrans({"+": ".", "/": "."})
_MOST_CHOICES = 20
_BATCH = 1000  # methods that are sorted together; a search seldom wants more


class CodeNames(NameSource):
    def __init__(self, runtime: MonoRuntime) -> None:
        self._runtime = runtime
        self._search: tuple[Module, Search[CompiledCode]] | None = None
        self._methods: Methods | None = None

    def compiled(self) -> CompiledCode | None:
        """Return None while the program has no Mono. Unlike a look at its classes, this costs next to nothing."""
        if not (module := self._runtime.module()):
            return None
        if not self._search or self._search[0] != module:
            self._search = module, Search(self._runtime.view, partial(self._find_compiled, module))
        return self._search[1].result()

    def code_at(self, address: int) -> NamedCode | None:
        if not (compiled := self.compiled()) or not (piece := compiled.piece_at(address)):
            return None
        method = self._present(compiled).of_piece(piece)
        if not method or (method.suffix == WRAPPER and compiled.piece_at(address) != piece):  # freed while it was read
            return None
        return NamedCode(method.label, piece.start, piece.size)

    def address_of(self, name: str) -> int | None:
        if ("::" not in name and TRAMPOLINE not in name) or not (compiled := self.compiled()):
            return None
        chosen = _CHOSEN.fullmatch(name)
        wanted = (chosen[1] if chosen else name).replace(" ", "")
        owner, mark, own = wanted.partition("::")
        spellings = {wanted, owner.translate(_AS_IN_CSHARP) + mark + own}
        bare = _bare(owner.translate(_AS_IN_CSHARP)) if mark else ""

        def is_owner(other: str) -> bool:
            return _bare(other) == bare

        rivals = list(self._present(compiled).find(self._images(), is_owner, lambda *_: True))
        found = [method for method in rivals if method.label.replace(" ", "") in spellings]
        found = found or [method for method in rivals if spellings & _spellings(method)]
        found = [method for method in found if not chosen or method.start == int(chosen[2], 16)]
        if not found:
            raise self._unknown(compiled, name, bare, rivals)
        if len(found) > 1:
            raise _ambiguous(name, found)
        if not found[0].start:
            raise _without_code(found[0], rivals)
        return found[0].start

    def matching(self, glob: str) -> Iterator[NamedCode]:
        if not (compiled := self.compiled()):
            return
        # Only classes' and methods' own names are compared here. What may follow them is left to the server.
        owners, mark, own = glob.casefold().replace("[", "[[]").partition("::")
        stem = re.split(r"(?<=[\w*?])[<($]", own if mark else owners)[0] + "*"

        def owner_fits(owner: str) -> bool:
            return not mark or fnmatchcase(owner.casefold(), owners)

        def fits(owner: str, name: str) -> bool:
            return owner_fits(owner) and fnmatchcase(
                (name if mark or not owner else f"{owner}::{name}").casefold(), stem
            )

        found = self._present(compiled).find(self._images(), owner_fits, fits)
        while batch := list(islice(found, _BATCH)):
            yield from (NamedCode(label, method.start, method.size) for label, method in _labelled(batch))

    def _find_compiled(self, module: Module) -> CompiledCode:
        """Frames do without the layout of classes. That takes their names, which a core file may lack."""
        view = self._runtime.view
        accessors = accessors_of(view, module, module.name)
        loaded = Search(view, lambda: Loaded(view, self._runtime.layout))

        def domains() -> Iterable[int]:
            with suppress(MemscopeError):
                return loaded.result().domains().values()
            return ()

        return CompiledCode(
            view, module, accessors, accessors.formula("mono_get_root_domain").value(view.read), domains
        )

    def _present(self, compiled: CompiledCode) -> Methods:
        known, methods = self._runtime.current(), self._methods
        if not methods or methods.classes is not known.classes:
            methods = self._methods = Methods(self._runtime.view, known.layout, known.classes, compiled)
        return methods

    def _images(self) -> list[int]:
        return list(self._runtime.current().census.images)

    def _unknown(self, compiled: CompiledCode, name: str, owner: str, rivals: list[Method]) -> MemscopeError:
        if rivals:
            prefix = f"{owner}::" if owner else ""
            near = suggestion(name.removeprefix(prefix), (method.label.removeprefix(prefix) for method in rivals), 3)
            hint = f'findSymbols("mono!{owner}::*") lists its own methods. An inherited one goes by its base class.'
            return MemscopeError(Code.INVALID_ADDRESS, f"Mono has no method {quoted(name, 200)}.{near}", hint=hint)
        owners = list(self._present(compiled).owners(self._images()))
        whole = [other for other in owners if _bare(other).endswith(f".{owner}")]
        near = suggestion(whole[0], whole, 3) if whole else suggestion(owner, owners, 3)
        return MemscopeError(
            Code.INVALID_ADDRESS, f"No loaded assembly has a class {quoted(owner, 200)} with methods.{near}"
        )


@lru_cache(1 << 16)
def _bare(owner: str) -> str:
    """Return a class's name without generic arguments."""
    while (shorter := _GENERIC_PART.sub("", owner)) != owner:
        owner = shorter
    return owner


def _spellings(method: Method) -> set[str]:
    """Return the names that leave something out, or have parameters that the label does without."""
    parts = product((method.owner, _bare(method.owner)), (method.arguments, ""), (method.parameters, ""))
    return {f"{owner}::{method.name}{arguments}{parameters}{method.suffix}" for owner, arguments, parameters in parts}


def _labelled(methods: list[Method]) -> list[tuple[str, Method]]:
    """Give each a name of its own. Every domain compiles a method anew, so the address may have to tell them apart."""
    counts = Counter(method.label for method in methods)
    return [
        (f"{method.label}@0x{method.start:X}" if method.start and counts[method.label] > 1 else method.label, method)
        for method in sorted(methods, key=lambda method: method.label)
    ]


def _ambiguous(name: str, methods: list[Method]) -> MemscopeError:
    labelled = _labelled(methods)
    choices = [f"mono!{{{label}}}" for label, _ in labelled]
    shown = [f"mono!{{{label}}}{'' if method.start else ' (not compiled yet)'}" for label, method in labelled]
    detail = f"{len(methods)} methods fit {quoted(name, 200)}: {', '.join(shown[:_MOST_CHOICES])}."
    return MemscopeError(Code.INVALID_ADDRESS, detail, hint="Name one, with its braces.", choices=choices)


def _without_code(method: Method, rivals: list[Method]) -> MemscopeError:
    if method.has_body:
        detail = f"{method.label} is not compiled yet: Mono compiles a method when it is first called."
        hint = "Ask again once the program has called it. A small method may only ever be copied into its callers."
        return MemscopeError(Code.INVALID_STATE, detail, hint=hint)
    wrappers = [other for other in rivals if other.name == method.name and other.suffix == WRAPPER]
    way = f" Its calls pass through mono!{{{wrappers[0].label}}}." if wrappers else ""
    detail = f"{method.label} has no code of its own: it is abstract, or native code stands behind it.{way}"
    return MemscopeError(Code.INVALID_STATE, detail)
