"""One opened target, and what the server has put into it."""

import logging
from collections.abc import Callable
from contextlib import ExitStack

from memscope_mcp.address import hex_address
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.session.near import places_near
from memscope_mcp.session.pages import region_at
from memscope_mcp.target import USER_SPACE_END, Control, Target

logger = logging.getLogger(__name__)

_PLACES_TRIED = 32


class Attachment:
    def __init__(self, target: Target, label: str, *, chosen_by_name: bool) -> None:
        self.target = target
        self.label = label
        self.chosen_by_name = chosen_by_name
        self._allocations: set[int] = set()
        self._closing_keys: set[str] = set()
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

    def check_changeable(self) -> None:
        _ = self.control

    def at_close(self, key: str, action: Callable[[], object]) -> None:
        """Run `action` when the attachment ends, newest first, and once however often its key is given."""
        if key not in self._closing_keys:
            self._closing_keys.add(key)
            self._resources.callback(action)

    def protect(self, address: int, size: int, protection: int) -> int:
        """Returns the first page's former protection."""
        control = self.control
        if size <= 0 or not (region := region_at(self.target, address)):
            raise MemscopeError(Code.WRITE_ERROR, f"There are no pages to protect at {hex_address(address)}.")
        control.protect(address, size, protection)
        return int(region.protection)

    def allocate_near(self, address: int, size: int, *, executable: bool) -> int | None:
        self.check_changeable()
        for place in places_near(self.target, address, size)[:_PLACES_TRIED]:
            try:
                return self.allocate(size, executable=executable, at=place)
            except MemscopeError as error:
                if error.error is not Code.ALLOCATION_FAILED:
                    raise
        return None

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
