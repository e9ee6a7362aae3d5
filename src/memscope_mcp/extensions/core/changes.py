"""Freezes, and the journal of writes."""

from functools import partial
from typing import Any

from memscope_mcp.address import hex_address
from memscope_mcp.errors import Code, MemscopeError, quoted
from memscope_mcp.extensions.core.options import option_fields, page_of
from memscope_mcp.extensions.core.parts import Functions
from memscope_mcp.hooking.patching import patch
from memscope_mcp.lua.declaration import Fails, lua_function
from memscope_mcp.lua.parameters import Data, Options, Text, Value, to_address
from memscope_mcp.memory.freezer import Freeze
from memscope_mcp.memory.undo import Undo
from memscope_mcp.session.journal import Change, Journal, Kind
from memscope_mcp.session.lease import Lease
from memscope_mcp.session.pages import covering
from memscope_mcp.target import Span
from memscope_mcp.values.encode import encode
from memscope_mcp.values.types import UINT64, Composite, Scalar, byte_string, find_type

_BYTES_SHOWN = 64
_CONFLICTS_SHOWN = 1000
_FREEZE = 'freezeValue("[game.exe!current_player]+0", "int32", 999)'


class Freezes(Functions):
    @lua_function(
        "freezeValue",
        fails=Fails.ERROR_TABLE,
        example=f"{_FREEZE}\nreadInteger(player) --> 999",
        yields_to_plugins=True,
    )
    def freeze(self, address: Value, type: Text, value: Data = None) -> bool:
        """Keeps a value in place by rewriting it every 10 ms, until unfreezeValue, undoChanges or detach. Without a
        value, a number keeps its present one. An address given as text is resolved afresh each time, so a pointer
        path follows its object, and waits while it is broken. Unfreeze before the program frees the object: a write
        to freed memory can crash it."""
        place, value_type = to_address(address, self.engine.interpreter), find_type(type)
        with self.server.freezing.use() as (freezer, lease):
            lease.attachment.check_changeable()
            if value is None:
                if not isinstance(value_type, Scalar | Composite):
                    raise MemscopeError(Code.INVALID_ARGUMENT, f"Freezing a {value_type.name} needs a value.")
                value = value_type.decode(data := lease.read(place, value_type.size))
            else:
                is_word = isinstance(value_type, Scalar) and value_type.bounds == UINT64.bounds
                unsigned = value + (1 << 64) if is_word and isinstance(value, int) and value < 0 else value
                data = encode(value_type, unsigned, lambda text: lease.resolve(text).value)
            freezer.add(lease, Freeze(_expression(address, place), value_type.name, value, data))
        return True

    @lua_function(
        "unfreezeValue",
        fails=Fails.ERROR_TABLE,
        example=f"{_FREEZE}\nunfreezeValue(player) --> 1",
        yields_to_plugins=True,
    )
    def unfreeze(self, address: Value = None) -> int:
        """Ends the freeze at an address, or all of them, and gives their number. The value stays until the program
        changes it."""
        with self.server.freezing.use() as (freezer, _):
            ended = freezer.freezes
            # By its text first, since a path may be broken just now.
            if address is not None and not (
                ended := [row for row in ended if row.expression == _expression(address, -1)]
            ):
                place = to_address(address, self.engine.interpreter)
                if not (ended := [row for row in freezer.freezes if row.overlaps(place, 1)]):
                    raise MemscopeError(Code.INVALID_ARGUMENT, f"Nothing is frozen at {hex_address(place)}.")
            freezer.remove(ended)
            return len(ended)

    @lua_function(
        "listFreezes",
        fails=Fails.ERROR_TABLE,
        example=f"{_FREEZE}\nlistFreezes() --> {{{{address = player, value = 999}}}}",
        yields_to_plugins=True,
    )
    def list_freezes(self) -> list[dict[str, Any]]:
        """Rows {path, address, type, value, rewrites, problem}. problem says why the last attempt wrote nothing."""
        with self.server.freezing.use() as (freezer, _):
            return [
                {
                    "path": hex_address(row.expression) if isinstance(row.expression, int) else row.expression,
                    "address": row.address,
                    "type": row.type_name,
                    "value": row.value,
                    "rewrites": row.rewrites,
                    "problem": row.problem,
                }
                for row in freezer.freezes
            ]


def _expression(given: Any, place: int) -> str | int:
    return given.decode(errors="replace").strip() if isinstance(given, bytes) else place


class Changes(Functions):
    @lua_function(
        "listChanges",
        fails=Fails.ERROR_TABLE,
        example='writeByte(player, 1)\nlistChanges() --> {{id = 1, address = player, new = "01"}}',
        yields_to_plugins=True,
    )
    def list_changes(self, options: Options = None) -> list[dict[str, Any]]:
        """What tools, scripts and plugins have written since attach, oldest first: rows {id, kind, address, at, size,
        old, new}, with up to 64 of the bytes. options: offset, limit (100). If the journal has dropped changes, the
        first row counts them in dropped_before."""
        offset, limit = page_of(option_fields(options, "offset", "limit"))
        with self.session.lease() as lease:
            changes, dropped = lease.attachment.journal.changes(), self._dropped(lease.attachment.journal)
            rows = [_row(lease, change) for change in changes[offset : offset + limit]]
        if offset + limit < len(changes):
            self.engine.run.note(f"There are {len(changes)} changes; options.offset and limit give the others.")
        if rows and dropped:
            rows[0]["dropped_before"] = dropped
        return rows

    @lua_function(
        "undoChanges",
        fails=Fails.ERROR_TABLE,
        example="writeByte(player, 1)\nundoChanges() --> {restored = 1, conflicts = {}}",
        yields_to_plugins=True,
    )
    def undo(self, id: Options = None) -> dict[str, Any]:
        """Puts back the old bytes of all changes, newest first, and ends all freezes. An id undoes that change alone,
        and {since = id} it and the later ones. Gives {restored, conflicts, dropped}. A place that the target has since
        rewritten is left alone, as a row of conflicts with now and reason; dropped counts the changes that the journal
        no longer had."""
        with self.server.freezing.use() as (freezer, lease):
            lease.attachment.check_changeable()
            frozen = freezer.apply_all(lease)
            changes = _chosen(lease.attachment.journal, id)
            freezer.remove(freezer.freezes if id is None else freezer.behind(changes))
            undo = Undo(lease, partial(self._refuse_hooked, lease), partial(_restore, lease))
            undo.run(changes, frozen, self.engine.run.check)
            conflicts = [
                {**_row(lease, change), "now": byte_string(now[:_BYTES_SHOWN]), "reason": reason}
                for change, now, reason in undo.conflicts[:_CONFLICTS_SHOWN]
            ]
            if len(undo.conflicts) > _CONFLICTS_SHOWN:
                self.engine.run.note(
                    f"Only the newest {_CONFLICTS_SHOWN} of {len(undo.conflicts)} conflicts are shown."
                )
            return {
                "restored": undo.restored,
                "conflicts": conflicts,
                "dropped": self._dropped(lease.attachment.journal),
            }

    def _dropped(self, journal: Journal) -> int:
        if journal.dropped:
            self.engine.run.note(
                f"The journal has dropped {journal.dropped} changes, the oldest or largest, which cannot be undone; "
                f"{journal.limit.variable} is its limit."
            )
        return journal.dropped

    def _refuse_hooked(self, lease: Lease, change: Change) -> None:
        if self.server.hooking.current and not _is_plain_data(lease, change):
            with self.server.hooking.use() as (hooked, _):
                hooked.hooks.refuse_overlap(change.address, len(change.new))


def _chosen(journal: Journal, given: Any) -> list[Change]:
    changes = journal.changes()
    if given is None:
        return changes
    if isinstance(given, dict) and "id" in given:  # a row of listChanges
        given = given["id"]
    elif isinstance(given, dict):
        since = option_fields(given, "since").integer("since", 1, 1, 1 << 62)
        return [change for change in changes if change.id >= since]
    if type(given) is int and (found := [change for change in changes if change.id == given]):
        return found
    raise MemscopeError(Code.INVALID_ARGUMENT, f"The journal has no change {quoted(given)}; listChanges() has the ids.")


def _is_plain_data(lease: Lease, change: Change) -> bool:
    span = Span(change.address, change.address + len(change.new))
    return covering(lease.target, span, lambda region: region.writable and not region.executable)[1] is None


def _restore(lease: Lease, change: Change) -> None:
    """Code goes back as a patch, however it was written."""
    if change.kind is not Kind.PATCH and _is_plain_data(lease, change):
        lease.write(change.address, change.old, kind=None)
    else:
        patch(lease, change.address, change.old, kind=None)


def _row(lease: Lease, change: Change) -> dict[str, Any]:
    return {
        "id": change.id,
        "kind": change.kind.value,
        "address": change.address,
        "at": lease.symbols.describe(change.address),
        "size": len(change.new),
        "old": byte_string(change.old[:_BYTES_SHOWN]),
        "new": byte_string(change.new[:_BYTES_SHOWN]),
    }
