"""What the functions that make sets share.

The modules that do the work are imported on first use, since they bring NumPy with them.
"""

import math
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from memscope_mcp.cancel import Stop, Token
from memscope_mcp.functions.parts import Functions
from memscope_mcp.lua.parameters import Row, Scene, wrong_type
from memscope_mcp.lua.state import type_name
from memscope_mcp.scanning.engine import EXHAUSTED
from memscope_mcp.scanning.sets import ResultSet
from memscope_mcp.session.lease import Lease
from memscope_mcp.values.options import Fields

if TYPE_CHECKING:
    from memscope_mcp.scanning.storage import Storage

_SAMPLE = 5
_CAUSES = {
    Stop.TIMEOUT: "the time ran out; give it more, narrow the scope, or for paths lower max_depth or max_offset",
    Stop.TARGET_CHANGED: "the attachment was refreshed meanwhile",
    "collecting": "the dump was saved during a garbage collection, so objects may be missing or there twice",
    "max_results": "as is usual, more paths fit than options.max_results, and the likeliest come first",
    "search_limit": "the search kept only the likeliest pointers; a smaller max_offset or max_depth avoids that",
}


def to_set(value: Any, scene: Scene) -> int:
    number = Row(value, scene).get("set") if type_name(value) == "table" else value
    if type(number) is int or (type(number) is float and number.is_integer()):
        return int(number)
    raise wrong_type("a set's number, or the result that holds it", value)


SetNumber: TypeAlias = Annotated[int, to_set]


class SetFunctions(Functions):
    def storage(self) -> "Storage":
        from memscope_mcp.scanning.storage import Storage

        return Storage(self.session.settings.max_sets, self.parts.sets.memory_used(), self.parts.folder.spill)

    def token(self, lease: Lease, fields: Fields) -> Token:
        """Return a token that ends with the script, with the attachment, or after the option `timeout_ms`."""
        milliseconds = fields.integer("timeout_ms", 0, 1, 1 << 31)
        return self.engine.run.token.child(milliseconds / 1000 if milliseconds else math.inf, lease.retired)

    def keep(self, lease: Lease, result: ResultSet, **more_status: Any) -> dict[str, Any]:
        """Give a set its number, and return the reply for it. A script that was stopped leaves no set behind."""
        self.engine.run.check()
        lease.program.check_alive()
        sample, status = result.rows(lease.program, 0, _SAMPLE), result.status
        number = self.parts.sets.add(lease.program, result)
        if status.termination != EXHAUSTED:
            self.engine.run.note(f"Set {number} is not complete: {_CAUSES.get(status.termination, 'it was cut')}.")
        elif status.read_gaps_detected:
            self.engine.run.note(f"Set {number} is not complete: some memory could not be read.")
        if status.skipped_bytes:
            self.engine.run.note(f"Set {number} leaves out {status.skipped_bytes} bytes of uncached (GPU) memory.")
        return {"set": number, "count": result.count, "sample": sample, "status": {**status.fields(), **more_status}}
