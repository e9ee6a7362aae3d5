"""The `memory` extension."""

from collections.abc import Callable
from typing import Any

from memscope_mcp.address import in_pointer_range
from memscope_mcp.extensions.core.memory.changes import Changes
from memscope_mcp.extensions.core.memory.freezes import Freezes
from memscope_mcp.extensions.core.memory.objects import Objects
from memscope_mcp.extensions.core.memory.reads import Reads
from memscope_mcp.extensions.core.memory.snapshots import Snapshots
from memscope_mcp.extensions.core.memory.writes import Writes
from memscope_mcp.extensions.core.parts import CoreExtension
from memscope_mcp.values.types import scalar

_SHORTCUT_TYPES = {
    "readByte": "uint8",
    "readSmallInteger": "int16",
    "readInteger": "int32",
    "readQword": "int64",
    "readUInt16": "uint16",
    "readUInt32": "uint32",
    "readUInt64": "int64",
    "readPointerRaw": "int64",
    "readFloat": "float",
    "readDouble": "double",
}


class Memory(CoreExtension):
    name = "memory"
    description = (
        "Read, write, compare and freeze numbers, strings, arrays and structures; undo writes; identify objects"
    )
    groups = (Reads, Writes, Snapshots, Freezes, Changes, Objects)

    @property
    def shortcuts(self) -> dict[str, Callable[[Any], Any]]:
        """Scalar reads sit in hot loops, so a plain one that succeeds skips the general machinery."""
        peek_pointer = self._shortcut("int64")
        return {
            **{name: self._shortcut(type_name) for name, type_name in _SHORTCUT_TYPES.items()},
            "readPointer": lambda address: value if in_pointer_range(value := peek_pointer(address) or 0) else None,
        }

    def _shortcut(self, type_name: str) -> Callable[[Any], Any]:
        session, layout = self._parts.session, scalar(type_name).layout
        known: object = None
        peek: Callable[[int], Any] = lambda _: None  # noqa: E731

        def shortcut(address: Any) -> Any:
            nonlocal known, peek
            # No lease is held: a target that another thread closes meanwhile just fails the read.
            if (lease := session.current) is not known:
                known, peek = lease, lease.target.peeker(layout) if lease else lambda _: None
            return peek(address) if type(address) is int else None

        return shortcut
