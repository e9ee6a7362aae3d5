"""One opened target, and what the server has put into it."""

import logging
from contextlib import ExitStack

from memscope_mcp.address import hex_address
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.target import USER_SPACE_END, Control, Target

logger = logging.getLogger(__name__)


class Attachment:
    def __init__(self, target: Target, label: str, *, chosen_by_name: bool) -> None:
        self.target = target
        self.label = label
        self.chosen_by_name = chosen_by_name
        self._allocations: set[int] = set()
        self._resources = ExitStack()
        self._resources.callback(target.close)
        self._resources.callback(self._free_all)

    @property
    def pid(self) -> int:
        return self.target.identity.process.pid

    @property
    def control(self) -> Control:
        if control := self.target.control:
            return control
        raise MemscopeError(Code.READ_ONLY, "The server runs with --read-only, so it cannot change the target.")

    def allocate(self, size: int, *, executable: bool = False, at: int | None = None) -> int:
        """Memory that lasts until it is freed or the attachment ends."""
        control = self.control
        if not 0 < size < USER_SPACE_END:
            raise MemscopeError(Code.ALLOCATION_FAILED, f"Cannot allocate {size} bytes.")
        address = control.allocate(size, executable=executable, at=at)
        self._allocations.add(address)
        return address

    def free(self, address: int) -> None:
        control = self.control
        if address not in self._allocations:
            detail = f"{hex_address(address)} is not the start of a block that this attachment allocated."
            raise MemscopeError(Code.INVALID_ADDRESS, detail)
        control.free(address)
        self._allocations.remove(address)

    def close(self) -> None:
        self._resources.close()

    def _free_all(self) -> None:
        for address in sorted(self._allocations):
            if not self.target.alive():
                return
            try:
                self.free(address)
            except MemscopeError as error:
                logger.warning("A block stays allocated in the target. %s", error)
