"""Copies of memory, and what has changed since."""

from typing import Any

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.functions.checks import option_fields, page_of
from memscope_mcp.functions.making_sets import SetFunctions, SetNumber
from memscope_mcp.lua.declaration import Fails, lua_function
from memscope_mcp.lua.parameters import Address, Integer, Options


class Snapshots(SetFunctions):
    @lua_function("snapshotMemory", fails=Fails.ERROR_TABLE, example="snapshotMemory(player, 0x80) > 0 --> true")
    def snapshot(self, address: Address, size: Integer) -> int:
        """Keeps a copy of some memory, and gives its id for diffMemory and dropScan."""
        from memscope_mcp.scanning.values.snapshot import Snapshot

        if size < 1:
            raise MemscopeError(Code.INVALID_SIZE, f"The size must be at least 1, not {size}.")
        with self.session.reading() as program:
            return self.parts.sets.add(program, Snapshot(program, address, size, self.storage()))

    @lua_function(
        "diffMemory",
        fails=Fails.ERROR_TABLE,
        example="local before = snapshotMemory(player, 0x80)\nwriteInteger(player, 700)\n"
        'diffMemory(before, {type = "int32"}) --> {{address = player, old = 731, new = 700}}',
    )
    def diff(self, snapshot: SetNumber, options: Options = None) -> list[dict[str, Any]]:
        """What has changed since a snapshot: rows {address, at, size, old, new}, one for each run of bytes.
        With options.type there is one for each number of that type, counted from the snapshot's start. Memory that
        was freed gives a row with unreadable. Other options: offset, limit (1000)."""
        from memscope_mcp.scanning.values.condition import numeric_types
        from memscope_mcp.scanning.values.snapshot import Snapshot

        fields = option_fields(options, "type", "offset", "limit")
        offset, limit = page_of(fields, 1000)
        kept = self.parts.sets.of_kind(snapshot, Snapshot)
        with self.session.reading() as program:
            if len(types := numeric_types(fields, program.types)) > 1:
                raise fields.refusal("type", "must be one type")
            scalar = types[0] if "type" in fields else None
            if scalar and (rest := kept.count % scalar.size):
                self.engine.run.note(f"The last {rest} bytes are no whole {scalar.name}, and were not compared.")
            rows, total = kept.diff(kept.memory_in(program), scalar, offset, limit)
            for row in rows:
                row["at"] = program.symbols.describe(row["address"])
        if offset + limit < total:
            self.engine.run.note(f"There are {total} differences; options.offset and limit give the others.")
        return rows
