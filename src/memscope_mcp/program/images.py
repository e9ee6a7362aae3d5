"""Sections and exports of the modules in one snapshot, read when first asked for."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase

from memscope_mcp.arch.architecture import X64, Architecture
from memscope_mcp.errors import Code, MemscopeError, quoted, suggestion
from memscope_mcp.formats import elf
from memscope_mcp.formats.elf import ElfImage
from memscope_mcp.formats.image import Export, Image, Section, malformed
from memscope_mcp.formats.pe import PeImage
from memscope_mcp.formats.unwind import FunctionTable
from memscope_mcp.program.module_facts import ModuleFacts
from memscope_mcp.program.modules import ModuleSnapshot
from memscope_mcp.program.names.indirect import IndirectFunctions
from memscope_mcp.target.memory import read_prefix
from memscope_mcp.target.process import Module
from memscope_mcp.target.spans import Span, merged
from memscope_mcp.target.target import Target, table_reader

_MAX_FORWARDERS = 5


class _Exports:
    def __init__(self, exports: list[Export]) -> None:
        self.by_name = {f"#{export.ordinal}": export for export in exports if export.ordinal is not None}
        self.by_name |= _by_unmarked_name(exports)
        self.by_name |= {export.name: export for export in reversed(exports) if export.name}
        self.by_name |= {export.full_name: export for export in exports if not export.is_default}
        # Of one address's names the plainest comes last, where bisection lands: `malloc`, not `__libc_malloc`.
        self.by_offset = sorted(
            (export for export in exports if export.name and not export.forwarder and not export.unresolved),
            key=lambda export: (export.offset, not export.name.startswith("_"), -len(export.name)),
        )


def _by_unmarked_name(exports: list[Export]) -> dict[str, Export]:
    """Return `_name@8` and its kin under `name`, unless that would mean several functions."""
    found: dict[str, Export] = {}
    ambiguous = set()
    for export in exports:
        if export.unmarked and found.setdefault(export.unmarked, export).offset != export.offset:
            ambiguous.add(export.unmarked)
    return {name: export for name, export in found.items() if name not in ambiguous}


class Images:
    """A method that needs a module's headers or tables raises `INVALID_IMAGE` if they are damaged or missing."""

    def __init__(self, target: Target, snapshot: ModuleSnapshot, facts: ModuleFacts | None = None) -> None:
        self.target = target
        self.snapshot = snapshot
        self.facts = facts or ModuleFacts(target)
        self._exports: dict[Module, _Exports] = self.facts.cache("exports")
        self._is_elf: dict[Module, bool] = self.facts.cache("is_elf")
        self._archs: dict[Module, Architecture] = self.facts.cache("archs")
        self._functions: dict[Module, FunctionTable] = self.facts.cache("functions")
        self._builds: dict[Module, bytes] = self.facts.cache("builds")
        self._code: dict[Module, list[Span]] = {}

    def sections(self, module: Module) -> list[Section]:
        with self.parsed(module) as image:
            if isinstance(image, PeImage):
                return image.sections()
            for file in self.target.module_files(module):
                if image.was_loaded_from(stored := Image.of_file(file)):
                    return image.sections(stored)
            raise malformed("only its file lists its sections, and that is gone or has changed")

    def functions(self, module: Module) -> FunctionTable:
        if module not in self._functions:
            with self.parsed(module) as image:
                self._functions[module] = image.functions()
        return self._functions[module]

    def build_of(self, module: Module) -> bytes:
        """Return bytes that tell the module from another build, as of its first use; none if its headers are gone."""
        if module not in self._builds:
            with suppress(MemscopeError), self.parsed(module):
                pass
        return self._builds.get(module, b"")

    def is_elf(self, module: Module) -> bool:
        if module not in self._is_elf:
            self._is_elf[module] = read_prefix(self.target, module.base, len(elf.MAGIC)) == elf.MAGIC
        return self._is_elf[module]

    def arch_of(self, module: Module) -> Architecture:
        """Return the architecture of the module's code, which under WOW64 need not be the target's."""
        if module not in self._archs:
            try:
                with self.parsed(module) as image:
                    runs_anywhere = isinstance(image, PeImage) and image.is_managed
                    self._archs[module] = self.target.arch if runs_anywhere else image.arch
            except MemscopeError as error:
                if error.error is not Code.INVALID_IMAGE:
                    raise
                return X64 if self._belongs_to_wow64(module) else self.target.arch
        return self._archs[module]

    def _belongs_to_wow64(self, module: Module) -> bool:
        """Tell WOW64's own modules without their headers."""
        if dump := self.target.dump:
            return module.base in dump.wow64_bases
        return fnmatchcase(module.normalized_name, "wow64*.dll") or module.normalized_name == "ntdll64.dll"

    def code_spans(self, module: Module) -> list[Span]:
        if module not in self._code:
            regions = self.target.regions([Span(module.base, module.end_exclusive)])
            self._code[module] = merged(Span(row.start, row.end) for row in regions if row.executable)
        return self._code[module]

    def code_around(self, module: Module, address: int) -> Span | None:
        for span in self.code_spans(module):
            if span.start <= address < span.end:
                return span
        return None

    def own_exports(self, module: Module) -> list[Export]:
        """Return the exports that have a name and a place in the module, by rising offset."""
        return self._exports_of(module).by_offset

    def export_named(self, module: Module, name: str) -> Export | None:
        """Return the export with this name or `#ordinal`. `name@VERSION` is one of an ELF symbol's versions."""
        exports = self._exports_of(module).by_name
        if export := exports.get(name):
            return export
        plain, _, version = name.partition("@")
        export = exports.get(plain)
        return export if export and export.version and export.version == version.removeprefix("@") else None

    def export_before(self, module: Module, offset: int) -> Export | None:
        """Return the last named export at or before `offset`."""
        exports = self._exports_of(module).by_offset
        index = bisect_right(exports, offset, key=lambda export: export.offset)
        return exports[index - 1] if index else None

    def export_address(self, module: Module, name: str) -> int:
        """Return where an export leads, past forwarders and indirect functions, or raise `INVALID_ADDRESS`."""
        for _ in range(_MAX_FORWARDERS + 1):
            if not (export := self.export_named(module, name)):
                detail = f"{module.name} exports no {quoted(name)}.{suggestion(name, self._exports_of(module).by_name)}"
                raise MemscopeError(Code.INVALID_ADDRESS, detail)
            if export.unresolved:
                export = IndirectFunctions(self, module).resolved(export)
            if not export.forwarder:
                return module.base + export.offset
            holder, _, forwarded = export.forwarder.rpartition(".")
            module, name = self._forwarding_target(module, holder, forwarded), forwarded
        raise MemscopeError(Code.INVALID_ADDRESS, f"{quoted(name)} is forwarded more than {_MAX_FORWARDERS} times.")

    def _forwarding_target(self, source: Module, holder: str, name: str) -> Module:
        if holder.lower().startswith(("api-", "ext-")):
            holder = self.target.api_set_host(holder, source.name) or holder
        if not (module := self.snapshot.find(holder + ".dll") or self.snapshot.find(holder)):
            detail = f"{source.name} forwards {quoted(name)} to {holder}, which is not loaded."
            raise MemscopeError(Code.INVALID_ADDRESS, detail)
        return module

    def _exports_of(self, module: Module) -> _Exports:
        if module not in self._exports:
            with self.parsed(module) as image:
                self._exports[module] = _Exports(image.exports())
        return self._exports[module]

    @contextmanager
    def parsed(self, module: Module, part: str = "the headers") -> Iterator[PeImage | ElfImage]:
        """Yield the module's image. An `INVALID_IMAGE` inside the block gets a message that names `part`."""
        self.facts.note_use(module)
        image = Image(table_reader(self.target, module.base), module.size)
        try:
            parsed = ElfImage(image, module.base) if self.is_elf(module) else PeImage(image)
            if module not in self._builds:
                with suppress(MemscopeError):
                    self._builds[module] = parsed.build()
            yield parsed
        except MemscopeError as error:
            if error.error is not Code.INVALID_IMAGE:
                raise
            if self.target.dump and not read_prefix(self.target, module.base, 1):
                raise malformed(
                    f"The dump does not have the headers of {module.name}. Put the file of the same build beside it, "
                    "or in MEMSCOPE_SYMBOL_PATH, and attach again."
                ) from None
            raise malformed(f"Cannot use {part} of {module.name}: {error}.") from None
