"""The option `locals`, which the functions that give stacks share."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from memscope_mcp.program.program import Program
from memscope_mcp.stacks.groups import Backtrace, json_size
from memscope_mcp.target.threads import ThreadCopy
from memscope_mcp.values.options import Fields

if TYPE_CHECKING:
    from memscope_mcp.stacks.locals.reader import LocalsReader

_SHARE_OF_A_REPLY = 0.9  # the rest is for notes, and what else a script gives


class LocalsOption:
    """`check` raises to stop the work, and `note` tells the user something beside the result."""

    def __init__(self, fields: Fields, check: Callable[[], None], note: Callable[[str], None]) -> None:
        self._is_on = fields.boolean("locals")
        if self._is_on and fields.boolean("text"):
            raise fields.refusal("locals", "needs frames that are tables, so leave out text")
        self._has_limit = fields.get("limit") is not None
        self._check = check
        self._note = note

    def reader(self, program: Program, copies: Sequence[ThreadCopy]) -> "LocalsReader | None":
        if not self._is_on:
            return None
        from memscope_mcp.stacks.locals.reader import LocalsReader  # a plain stack need not wait for it

        return LocalsReader(program, copies, self._check, self._note)

    def fit(self, program: Program, result: Backtrace, stacks: Sequence[Backtrace]) -> None:
        """Unless a limit was given, drop the locals of the outermost frames until the result has room in a reply.

        Those of each stack's first frame stay.
        """
        if not self._is_on or self._has_limit:
            return
        excess = json_size(result) - int(program.settings.max_reply.value * _SHARE_OF_A_REPLY)
        depth, has_dropped = max((len(stack["frames"]) for stack in stacks), default=0), False
        while excess > 0 and depth > 1:
            depth -= 1
            for stack in stacks:
                if depth < len(stack["frames"]) and "locals" in stack["frames"][depth]:
                    excess -= json_size(stack["frames"][depth].pop("locals"))
                    has_dropped = True
        if has_dropped:
            self._note(f"To fit one reply, only the first {depth} frames have their locals. For more, give a limit.")
