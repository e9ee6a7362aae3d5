"""The journal of writes, and undoing them."""

from functools import partial
from typing import Annotated, Any

from memscope_mcp.changes.change import Change, Kind
from memscope_mcp.changes.journal import Journal, note_on_other_servers
from memscope_mcp.changes.patching import patch
from memscope_mcp.changes.writer import Writer
from memscope_mcp.errors import Code, MemscopeError, quoted
from memscope_mcp.functions.checks import option_fields, page_of
from memscope_mcp.functions.parts import Functions
from memscope_mcp.lua.declaration import Fails, lua_function
from memscope_mcp.lua.parameters import NOT_NIL, Options
from memscope_mcp.program.pages import covering
from memscope_mcp.program.program import Program
from memscope_mcp.target.spans import Span
from memscope_mcp.values.types import byte_string

_BYTES_SHOWN = 64
_CONFLICTS_SHOWN = 1000


class Changes(Functions):
    @lua_function(
        "listChanges",
        fails=Fails.ERROR_TABLE,
        example='writeByte(player, 1)\nlistChanges() --> {{id = 1, address = player, new = "01"}}',
    )
    def list_changes(self, options: Options = None) -> list[dict[str, Any]]:
        """What tools, scripts and plugins have written to this process, also before this attach, oldest first: rows
        {id, kind, address, at, size, old, new}, with up to 64 of the bytes. options: offset, limit (100). If the
        journal has dropped changes, the first row counts them in dropped_before."""
        offset, limit = page_of(option_fields(options, "offset", "limit"))
        with self.session.lease() as lease:
            lease.attachment.journal.inherit()
            changes, dropped = lease.attachment.journal.changes(), self._dropped(lease.attachment.journal)
            rows = [_row(lease.program, change) for change in changes[offset : offset + limit]]
            self._elsewhere(lease.attachment.journal)
        if offset + limit < len(changes):
            self.engine.run.note(f"There are {len(changes)} changes; options.offset and limit give the others.")
        if rows and dropped:
            rows[0]["dropped_before"] = dropped
        return rows

    @lua_function(
        "undoChanges",
        fails=Fails.ERROR_TABLE,
        example="writeByte(player, 1)\nundoChanges() --> {restored = 1, conflicts = {}}",
    )
    def undo(self, id: Annotated[Options, NOT_NIL] = None) -> dict[str, Any]:
        """Puts back the old bytes of all changes, newest first, and ends all freezes. An id undoes that change alone,
        and {since = id} it and the later ones. Gives {restored, conflicts, dropped}. A place that the target has since
        rewritten or freed is left alone, as a row of conflicts with now and reason; dropped counts the changes that the
        journal no longer had, and elsewhere, if present, those of other servers."""
        from memscope_mcp.changes.undo import Undo  # start-up need not wait for the heaps' readers

        with self.session.lease() as lease, (freezer := lease.attachment.freezer).paused():
            program, journal = lease.program, lease.attachment.journal
            program.check_alive()
            writer = lease.attachment.writer
            journal.inherit()
            frozen = freezer.apply_all(writer)
            changes = _chosen(journal, id)
            freezer.remove(freezer.freezes if id is None else freezer.behind(changes))
            guard, restore = partial(self._refuse_hooked, program), partial(_restore, writer)
            undo = Undo(writer, guard, restore, freezer.lifetime_of)
            undo.run(changes, frozen, self.engine.run.check)
            conflicts = [
                {**_row(program, change), "now": byte_string(now[:_BYTES_SHOWN]), "reason": reason}
                for change, now, reason in undo.conflicts[:_CONFLICTS_SHOWN]
            ]
            if len(undo.conflicts) > _CONFLICTS_SHOWN:
                self.engine.run.note(
                    f"Only the newest {_CONFLICTS_SHOWN} of {len(undo.conflicts)} conflicts are shown."
                )
            return {
                "restored": undo.restored,
                "conflicts": conflicts,
                "dropped": self._dropped(journal),
                "elsewhere": self._elsewhere(journal) or None,
            }

    def _dropped(self, journal: Journal) -> int:
        if journal.dropped:
            self.engine.run.note(
                f"The journal has dropped {journal.dropped} changes, the oldest or largest, which cannot be undone; "
                f"{journal.limit.variable} is its limit."
            )
        return journal.dropped

    def _elsewhere(self, journal: Journal) -> int:
        if counts := journal.elsewhere():
            self.engine.run.note(note_on_other_servers(counts))
        return sum(counts.values())

    def _refuse_hooked(self, program: Program, change: Change) -> None:
        if self.parts.tracing.current and not _is_plain_data(program, change):
            with self.parts.tracing.use() as instruments:
                instruments.installer.refuse_overlap(change.address, len(change.new))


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


def _is_plain_data(program: Program, change: Change) -> bool:
    span = Span(change.address, change.address + len(change.new))
    return covering(program.memory, span, lambda region: region.writable and not region.executable)[1] is None


def _restore(writer: Writer, change: Change) -> None:
    """Write a change's old bytes. Code goes back as a patch, however it was written."""
    if change.kind is not Kind.PATCH and _is_plain_data(writer.program, change):
        writer.write(change.address, change.old, kind=None)
    else:
        patch(writer, change.address, change.old, kind=None)


def _row(program: Program, change: Change) -> dict[str, Any]:
    return {
        "id": change.id,
        "kind": change.kind.value,
        "address": change.address,
        "at": program.symbols.describe(change.address),
        "size": len(change.new),
        "old": byte_string(change.old[:_BYTES_SHOWN]),
        "new": byte_string(change.new[:_BYTES_SHOWN]),
    }
