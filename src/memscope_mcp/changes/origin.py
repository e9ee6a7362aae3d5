"""Which module a place belongs to. One may be unloaded at any moment, and another loaded at its address."""

import zlib
from typing import NamedTuple

from memscope_mcp.address import hex_address
from memscope_mcp.changes.change import Origin
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.images import Images
from memscope_mcp.program.program import Program
from memscope_mcp.target.memory import PAGE_SIZE
from memscope_mcp.target.process import Module


class Occupant(NamedTuple):
    """The module around an address at one moment, and what tells its build from another at the same path."""

    module: Module | None
    build: bytes = b""


def origin_of(program: Program, address: int) -> Origin | None:
    """Return the module around an address as the journal stores it, which a later server can compare too."""
    module, build = _occupant(program.images, address)
    if not module:
        return None
    is_in_headers = address < module.base + PAGE_SIZE  # where a write may itself change what tells the build
    return Origin(module.name, 0 if is_in_headers else zlib.crc32(build))


def occupant_now(program: Program, address: int, fresh: Images | None = None) -> Occupant:
    """Ask the target afresh, unless `fresh` has its answer. A module that is only partly mapped is not listed."""
    return _occupant(fresh or program.loaded.unremembered(), address)


def checked_occupant(program: Program, address: int, fresh: Images | None = None) -> Occupant:
    """Like `occupant_now`, but raise `TARGET_CHANGED` if the address may stem from a module that has gone since."""
    now, listed = occupant_now(program, address, fresh), _occupant(program.loaded.last_seen().images, address)
    if listed.module and listed != now:
        program.loaded.expect_changes()
        program.loaded.current()  # so that the next try goes by what is there now
        raise _replaced(address, listed, now)
    return now


def check_still(program: Program, address: int, occupant: Occupant, fresh: Images | None = None) -> None:
    """Raise `TARGET_CHANGED` unless the address still has this occupant. That holds while threads are stopped."""
    if (now := occupant_now(program, address, fresh)) != occupant:
        raise _replaced(address, occupant, now)


def _occupant(images: Images, address: int) -> Occupant:
    module = images.snapshot.find_by_address(address)
    return Occupant(module, images.build_of(module)) if module else Occupant(None)


def _replaced(address: int, then: Occupant, now: Occupant) -> MemscopeError:
    before, after = (occupant.module.name if occupant.module else "no module" for occupant in (then, now))
    return MemscopeError(
        Code.TARGET_CHANGED,
        f"{hex_address(address)} lay in {before}, and now lies in {'another' if before == after else after}. "
        "Nothing was written. Look the address up again.",
    )
