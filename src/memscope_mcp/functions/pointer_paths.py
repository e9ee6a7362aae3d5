"""Pointer paths."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from memscope_mcp.errors import MemscopeError, quoted
from memscope_mcp.functions.checks import option_fields
from memscope_mcp.functions.making_sets import to_set
from memscope_mcp.functions.value_scans import ValueFunctions
from memscope_mcp.lua.declaration import Fails, lua_function
from memscope_mcp.lua.parameters import Address, Options, Surplus, Value, to_address
from memscope_mcp.lua.saved import SavedScripts
from memscope_mcp.program.program import Program
from memscope_mcp.session.lease import Lease
from memscope_mcp.values.options import Fields

if TYPE_CHECKING:
    from memscope_mcp.scanning.pointers.paths import PathSet


class PointerPaths(ValueFunctions):
    @lua_function(
        "scanPointerPaths",
        fails=Fails.ERROR_TABLE,
        example="getAddress(scanPointerPaths(player + 4, {max_depth = 2}).sample[1].path) --> player + 4",
    )
    def scan(self, address: Address, options: Options = None, *surplus: Surplus) -> dict[str, Any]:
        """Finds address expressions that lead from a module to an address, likeliest first. Gives {set, count, sample,
        status}. options: max_depth (5), max_offset (0x1000), min_offset (0; with -0x100, say, a path can go back from
        a list's link to the object around it), max_results (10000), modules (a list of those that a path may start in),
        uncached (true follows pointers in GPU memory too), timeout_ms, and save, a name under which filterPointerPaths
        finds them after a restart. When timeout_ms or the script's time runs out, it gives the paths so far, and
        status.termination is "timeout"."""
        from memscope_mcp.heaps.finder import BlockFinder
        from memscope_mcp.scanning.pointers import paths
        from memscope_mcp.scanning.pointers.scan import PathQuery, scan_paths

        fields = option_fields(
            options, "max_depth", "max_offset", "min_offset", "max_results", "modules", "uncached", "save", "timeout_ms"
        )
        max_depth = fields.integer("max_depth", 5, 1, paths.MAX_DEPTH)
        reach = paths.Reach(
            min_offset=fields.integer("min_offset", 0, -paths.MAX_OFFSET, 0),
            max_offset=fields.integer("max_offset", 0x1000, 0, paths.MAX_OFFSET),
        )
        max_results = fields.integer("max_results", 10_000, 1, paths.MAX_PATHS)
        name = _name_to_save(fields)
        with self.session.lease() as lease:
            self.session.expect_changes()
            modules = list(lease.program.modules.ordered_by_base)
            if "modules" in fields:
                modules = list(map(lease.program.modules.require, fields.names("modules", 64, 260)))
            seconds_left = self.engine.run.token.deadline - time.monotonic()
            query = PathQuery(address, max_depth, reach, max_results, modules, fields.boolean("uncached"), seconds_left)
            token, blocks = self.token(lease, fields), BlockFinder(lease.program)
            found = scan_paths(lease.program, query, self.parts.scanner.workers, token, blocks)
            if not found.count and found.status.complete:
                self.engine.run.note("No path was found; a greater max_depth or max_offset, or a min_offset, may help.")
            return self._keep_and_save(lease, found, name)

    @lua_function(
        "filterPointerPaths",
        fails=Fails.ERROR_TABLE,
        example='scanPointerPaths(player, {max_depth = 2, save = "health"})\n'
        'filterPointerPaths("health", {value = 731, type = "int32"}).sample[1].address --> player',
    )
    def filter(self, set_or_name: Value, options: Options = None, *surplus: Surplus) -> dict[str, Any]:
        """Keeps the paths that still lead to options.address, or to options.value (with type, op, high and tolerance
        as for scanValue), as a new set. Use it after each restart until only real paths are left. With neither it keeps
        all that are not broken. options.save stores the result; a file that it replaces is kept under the name in
        `earlier`."""
        from memscope_mcp.heaps.finder import BlockFinder
        from memscope_mcp.scanning.pointers import saved
        from memscope_mcp.scanning.pointers.paths import PathSet
        from memscope_mcp.scanning.pointers.scan import filter_paths

        fields = option_fields(options, "address", "value", "type", "op", "high", "tolerance", "save")
        name = _name_to_save(fields)
        with self.session.lease() as lease:
            wanted = self._wanted(fields, lease.program)
            if isinstance(set_or_name, bytes):
                earlier = saved.load(self._folders(lease), set_or_name.decode(errors="surrogateescape"))
            else:
                earlier = self.parts.sets.of_kind(to_set(set_or_name, self.engine.interpreter), PathSet)
            kept = filter_paths(lease.program, earlier, wanted, BlockFinder(lease.program))
            for doubt in earlier.doubts(lease.program):
                self.engine.run.note(doubt)
            return self._keep_and_save(lease, kept, name)

    def _wanted(self, fields: Fields, program: Program) -> Any:
        """Return what `filter_paths` takes: an address, types with a condition, or None."""
        from memscope_mcp.scanning.values.condition import numeric_types

        if (value := fields.get("value")) is None:
            fields.bar(("type", "op", "high", "tolerance"), "without a value")
            if (address := fields.get("address")) is None:
                self.engine.run.note("There is no address or value to compare, so only broken paths were left out.")
            elif not isinstance(address, int | str):
                raise fields.refusal("address", f"must be an address expression or an integer, not {quoted(address)}")
            given = address.encode(errors="replace") if isinstance(address, str) else address
            return None if given is None else to_address(given, self.engine.interpreter)
        fields.bar(["address"], "with a value")
        types = numeric_types(fields, program.types)
        return types, self.condition(fields.get("op") if "op" in fields else "eq", value, fields, types, refines=False)

    def _folders(self, lease: Lease) -> list[Path]:
        """Return the script folder that attach names, and the program's own if it was attached by another name."""
        names = (lease.attachment.label, lease.program.identity.process.name)
        return list(dict.fromkeys(map(SavedScripts(self.parts.folder.scripts).folder, names)))

    def _folder_to_save_in(self, lease: Lease, name: str) -> Path:
        """Return the program's own folder if it was attached by a part of its name, which may differ next time."""
        from memscope_mcp.scanning.pointers import saved

        folders = self._folders(lease)
        return folders[0] if lease.attachment.has_own_label or saved.existing(folders[:1], name) else folders[-1]

    def _keep_and_save(self, lease: Lease, found: "PathSet", name: str | None) -> dict[str, Any]:
        from memscope_mcp.scanning.pointers import saved

        result = self.keep(lease, found)
        if name and not found.count:
            self.engine.run.note("There are no paths, so nothing was saved, and an earlier file was kept.")
        elif name:
            try:
                result |= saved.save(self._folder_to_save_in(lease, name), name, found)
            except MemscopeError as error:
                hint = f"The paths are in set {result['set']}; filterPointerPaths can save them."
                raise error.recoded(error.error, set=result["set"], hint=hint) from None
        return result


def _name_to_save(fields: Fields) -> str | None:
    from memscope_mcp.scanning.pointers.saved import file_name

    return file_name(fields.text("save", fields.get("save"), 200)) if "save" in fields else None
