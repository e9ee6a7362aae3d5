"""A project together with the run of its program: stores places, and finds them again."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from memscope_mcp.address import (
    ModuleBase,
    Reference,
    Step,
    Symbol,
    checked,
    hex_address,
    in_pointer_range,
    parse,
    spell_module,
    with_numbers,
)
from memscope_mcp.errors import Code, MemscopeError, quoted, suggestion
from memscope_mcp.formats.minidump import TICKS_A_SECOND
from memscope_mcp.program.saved_names import Definition
from memscope_mcp.project.load_addresses import may_lie_there_by_chance
from memscope_mcp.project.records import Contents, Name, Patch, Place, Signature
from memscope_mcp.project.signatures import Signatures
from memscope_mcp.project.store import Store
from memscope_mcp.session.attachment import Attachment
from memscope_mcp.target.memory import RoutineLoader
from memscope_mcp.target.process import Module
from memscope_mcp.values.options import Fields

_Entry = TypeVar("_Entry", Name, Patch)


class Project:
    """It lasts as long as its attachment, and any thread may use it under a lease."""

    def __init__(self, attachment: Attachment, path: Path, load_routine: RoutineLoader | None) -> None:
        self.path = path
        self.program = attachment.program
        self._store = Store(path)
        self._signatures = Signatures(attachment, self.contents, load_routine)
        self._adopted: set[str] = set()  # so that a freeze does not try to write the file again and again

    # Entries

    def contents(self) -> Contents:
        """Return what the file holds now, which the caller must not change. Raises if the file is damaged."""
        return self._store.read()

    @contextmanager
    def changing(self) -> Iterator[Contents]:
        """Yield what is on disk, under a lock. All that the block changes in it is stored at once, unless it raises.

        The block must resolve no place, since that can change the file too.
        """
        with self._store.changing() as contents:
            before = contents.copy()
            yield contents
            if contents != before:
                if (main := self.program.modules.program) and (build := self.build_of(main)):
                    contents.builds.setdefault(main.normalized_name, build)
                _share_builds(contents.names, contents.builds)
                _share_builds(contents.patches, contents.builds)

    def name(self, name: str) -> Name:
        """Return the entry of a name, or raise `NOT_FOUND`."""
        names = self.contents().names
        if name not in names:
            detail = f"There is no name {quoted(name)} in {self.path}.{suggestion(name, names)}"
            raise MemscopeError(Code.NOT_FOUND, detail, hint="listNames lists the names, and defineName adds one.")
        return names[name]

    # Places

    def place_of(self, given: Any, *, is_of_this_run: bool = True) -> Place:
        """Return the place to store for an integer, an expression, or the table that `makeSignature` gave.

        An address in a module becomes an offset in it. Any other holds in this run alone, and without `is_of_this_run`
        not even there. An expression is parsed but not followed; `Place(text)` stores one whose module is not loaded.
        """
        if isinstance(given, dict):
            signature = _signature(given)
            if not (module := self._module_named(signature.module)):
                return Place(signature)
            return Place(signature._replace(module=self._lasting_name(module)))
        expression = hex_address(given) if isinstance(given, int) else given.strip()
        address = _bare_address(self._parse(expression))
        if address is not None:
            module = self.program.modules.find_by_address(address) if is_of_this_run else self._lasting_home(address)
            if not module:
                return Place(expression, run=self.run if is_of_this_run else "")
            offset = f"{spell_module(self._lasting_name(module))}+{hex_address(address - module.base)}"
            expression = with_numbers(expression, self.program, {address: offset})
        builds = {name: self.build_of(module) for name, module in self._bare_modules(self._parse(expression)).items()}
        return Place(expression, tuple((name, build) for name, build in builds.items() if build))

    def resolve(self, place: Place) -> int:
        """Return where a stored place is now, or raise with the cause."""
        steps = self.steps_of(place)
        return self.program.check_address(checked(self.program.typed_address(steps, self.program.read_pointer)))

    def steps_of(self, place: Place) -> list[Step]:
        """Return the steps that lead to a place, or raise `TARGET_CHANGED` if it is of another build or run."""
        if isinstance(place.where, Signature):
            return [self._signatures.find(place.where)]
        steps = self._parse(place.where)
        address = _bare_address(steps)
        if address is not None and not self._is_this_run(place.run) and (place.run or not self._lasting_home(address)):
            raise MemscopeError(
                Code.TARGET_CHANGED,
                f"{hex_address(address)} is a bare address, which holds only in the run that it was found in. "
                "Find the value again, and name a path to it from scanPointerPaths.",
            )
        for written, module in self._bare_modules(steps).items():
            recorded = self._recorded_build(place, written, module) or self._adopted_build(written, module)
            if recorded != self.build_of(module):
                raise MemscopeError(
                    Code.TARGET_CHANGED,
                    f"{quoted(place.where)} is an offset in another build of {module.name}, so it may lead anywhere "
                    "now. Define it anew, or call confirmOffsets if it still holds.",
                )
        return steps

    # Builds

    def changed_modules(self) -> list[str]:
        """Return the loaded modules that are of another build than the project was made for."""
        found = ((self._module_named(name), build) for name, build in self.contents().builds.items())
        return sorted({module.name for module, build in found if module and build != self.build_of(module)})

    def builds_of(self, place: Place) -> dict[str, str]:
        """Return the recorded build of each module that a place has a bare offset into."""
        if isinstance(place.where, Signature):
            return {}
        try:
            modules = self._bare_modules(self._parse(place.where))
        except MemscopeError:  # such as a module that is not loaded
            recorded = self.contents().builds | dict(place.builds)
            return {name: build for name, build in recorded.items() if name in place.where.casefold()}
        builds = {name: self._recorded_build(place, name, module) for name, module in modules.items()}
        return {name: build for name, build in builds.items() if build}

    def confirm(self, name: str) -> None:
        """Take the name and the patch that are called so to hold in this build and this run."""
        with self.changing() as contents:
            if name not in contents.patches:
                self.name(name)
            self._confirm_in(contents.names, name)
            self._confirm_in(contents.patches, name)

    def confirm_all(self) -> None:
        """Take all offsets into the modules that are loaded to hold in these builds."""
        with self.changing() as contents:
            for name in contents.builds:
                if (module := self._module_named(name)) and (build := self.build_of(module)):
                    contents.builds[name] = build
            self._drop_own_builds(contents.names)
            self._drop_own_builds(contents.patches)

    def _confirm_in(self, entries: dict[str, _Entry], name: str) -> None:
        if name in entries and isinstance(where := entries[name].place.where, str):
            entries[name] = replace(entries[name], place=self.place_of(where))

    def _drop_own_builds(self, entries: dict[str, _Entry]) -> None:
        for name, entry in entries.items():
            not_loaded = tuple(pair for pair in entry.place.builds if not self._module_named(pair[0]))
            entries[name] = replace(entry, place=entry.place._replace(builds=not_loaded))

    def build_of(self, module: Module) -> str:
        """Return a short text that tells a module's builds apart; empty if its headers cannot be read."""
        build = self.program.images.build_of(module)
        return hashlib.sha256(build).hexdigest()[:12] if build else ""

    @property
    def run(self) -> str:
        """Tells this run of the program from any other."""
        identity = self.program.identity
        return f"{identity.process.pid}-{identity.started}-{identity.image}"

    def _is_this_run(self, run: str) -> bool:
        """A core tells its run by the image, and a minidump by the second in which the process started."""
        if run == self.run:
            return True
        identity, parts = self.program.identity, re.fullmatch(r"(\d{1,10})-(\d{1,20})-(\w+)", run)
        if not (self.program.dump and parts and int(parts[1]) == identity.process.pid):
            return False
        if identity.started:
            return 0 <= int(parts[2]) - identity.started < TICKS_A_SECOND
        return parts[3] == identity.image != "0"

    # What the program asks

    def definition_of(self, name: str) -> Definition:
        return self.definition(self.name(name))

    def definition(self, entry: Name) -> Definition:
        """Return what an entry stands for, which need not be stored yet."""
        try:
            return Definition(self.steps_of(entry.place), entry.type, entry.count, entry.bit_offset, entry.bits)
        except MemscopeError as error:
            raise MemscopeError(error.error, f"${entry.name}: {error.detail}", **error.extra) from None

    def _parse(self, expression: str) -> list[Step]:
        try:
            return parse(expression, self.program)
        except MemscopeError as error:
            if error.error is not Code.MODULE_NOT_FOUND:
                raise
            self.program.loaded.expect_changes()
            return parse(expression, self.program)

    def _bare_modules(self, steps: list[Step]) -> dict[str, Module]:
        """Return the modules into which the steps go by a number, which another build would make wrong.

        Each is under its name as written, since `libz.so` may mean a file of another name after an update.
        """
        modules, found = self.program.modules, {}
        for step in map(self._module_behind, steps) if len(steps) > 1 else ():
            if isinstance(step, ModuleBase) and (module := modules.find_by_address(step)):
                found[step.name.casefold()] = module
        if module := modules.find_by_address(_bare_address(steps) or 0):
            found[module.normalized_name] = module
        return found

    def _lasting_home(self, address: int) -> Module | None:
        """Return the module that an address from an unknown run lies in, unless it may do so by chance."""
        module = self.program.modules.find_by_address(address)
        return None if not module or may_lie_there_by_chance(self.program, module) else module

    def _module_behind(self, step: Step) -> Step:
        """Follow a name that stands for a module alone, since `$base+0x10` is a bare offset too."""
        seen = set()
        with suppress(MemscopeError):  # it is told when the name is followed
            while isinstance(step, Reference) and step.name not in seen:
                seen.add(step.name)
                where = self.name(step.name).place.where
                if isinstance(where, str) and len(steps := self._parse(where)) == 1:
                    step = steps[0]
        return step

    def _recorded_build(self, place: Place, written: str, module: Module) -> str:
        """Return the build of a module that a place was made for; empty if that is not known."""
        builds = self.contents().builds | dict(place.builds)
        if written in builds:
            return builds[written]
        return next((build for name, build in builds.items() if self._module_named(name) == module), "")

    def _adopted_build(self, written: str, module: Module) -> str:
        """Record the build in which an offset is first used, as one that was imported or written by hand has none.

        If the program itself has been updated meanwhile, the module may have been too, and the result is empty.
        """
        main, build = self.program.modules.program, self.build_of(module)
        if main and main.name in self.changed_modules():
            return ""
        if build and written not in self._adopted:
            self._adopted.add(written)
            with suppress(MemscopeError), self.changing() as contents:  # a file that cannot be written is still of use
                contents.builds.setdefault(written, build)
        return self.contents().builds.get(written, build)

    def _lasting_name(self, module: Module) -> str:
        """Return a name that means this module alone, without the version that an update would change in it."""
        names = (re.sub(r"(?<=\.so)(\.\d+)+$", "", module.name), module.name)
        return next((name for name in names if self._module_named(name) == module), module.path)

    def _module_named(self, name: str) -> Module | None:
        with suppress(MemscopeError):  # several have that name
            return self.program.modules.find(name)
        return None


def _bare_address(steps: list[Step]) -> int | None:
    """Return the address that the steps start from, if it is a number, and no module, symbol or name."""
    numbers = [step for step in steps if type(step) is int]
    if not any(isinstance(step, ModuleBase | Symbol | Reference) for step in steps):
        return max(numbers)
    first = steps[0]
    if type(first) is int and in_pointer_range(first) and not isinstance(steps[1], ModuleBase):
        return first  # an array whose index is in a variable
    return None


def _signature(given: dict[str, Any]) -> Signature:
    fields = Fields(given, "signature", Code.INVALID_ARGUMENT, ("module", "pattern", "offset", "portable"))
    module, pattern = (fields.text(key, fields.get(key), 4096) for key in ("module", "pattern"))
    return Signature(module, pattern, fields.integer("offset", 0, -(1 << 31), 1 << 31))


def _share_builds(entries: dict[str, _Entry], shared: dict[str, str]) -> None:
    """Record a module's build once for the project, and leave in an entry only a build that differs from that."""
    for name, entry in entries.items():
        own = tuple(
            (module, build) for module, build in entry.place.builds if shared.setdefault(module, build) != build
        )
        if own != entry.place.builds:
            entries[name] = replace(entry, place=entry.place._replace(builds=own))
