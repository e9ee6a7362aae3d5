"""One process, running or in a dump."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import BinaryIO, Protocol

from memscope_mcp.cancel import Token
from memscope_mcp.target.control import Control, Libraries
from memscope_mcp.target.handles import HandleOwner
from memscope_mcp.target.memory import Memory, cached, cached_reader
from memscope_mcp.target.process import Identity, Module, Socket, Thread
from memscope_mcp.target.spans import Span
from memscope_mcp.target.threads import ThreadCopy


class Loader(Protocol):
    """What the system's loader has put into a target, and from which files."""

    @property
    def root(self) -> Path | None:
        """For a running Linux process, the folder that it has as `/`."""

    def modules(self) -> list[Module]:
        """Return the modules in load order, as far as that is known."""

    def module_files(self, module: Module) -> Iterator[BinaryIO]:
        """Open files that may be the one `module` was loaded from, likeliest first. The caller checks them."""

    def api_set_host(self, api_set: str, importer: str) -> str | None:
        """Return the file name of the module that Windows' loader takes for an `api-ms-win-*` name."""


class Target(Memory, Loader, Protocol):
    """All that can be asked of one process. Once it has gone, every method but `alive` raises `TARGET_EXITED`."""

    @property
    def identity(self) -> Identity: ...

    @property
    def platform(self) -> str:
        """The system that the program was built for, which under Wine or in a dump need not be the host's."""

    def threads(self, *, with_names: bool = False) -> list[Thread]:
        """Return the threads. They may lack their names unless those are asked for."""

    def expect_stop(self) -> None:
        """Begin to prepare what `copy_threads` needs, without waiting for it. It does nothing to the target."""

    def locate_threads(self) -> list[ThreadCopy]:
        """Like `copy_threads`, but it stops as little as it can. Copies may lack their stacks and most registers."""

    def copy_threads(self, tids: Collection[int] | None, meanwhile: Callable[[], None]) -> list[ThreadCopy]:
        """Return all threads, or those of `tids` that it has, as they were at one instant. It needs no `Control`.

        `meanwhile` is called once, while they stand still.
        """

    def handle_owner(self, handle: int) -> HandleOwner | None:
        """Return the thread that a wait for a Windows handle depends on, if there is one and it can be told."""

    def stacks(self) -> list[Span]:
        """Return the threads' stacks, as far as they can be told without stopping anything."""


class ModuleFile(Protocol):
    """A module's file, laid out as it was in memory."""

    def read(self, offset: int, size: int) -> bytes:
        """Return as many of the bytes at this distance from the module's base as the file has."""

    def close(self) -> None: ...


class OpenTarget(Target, Protocol):
    """A target as its owner holds it. Everyone else gets it as a `Target`, and so can only read."""

    @property
    def control(self) -> Control | None:
        """None for a dump, and if the target was opened for reading only."""

    @property
    def process_handle(self) -> int | None:
        """The Win32 handle, for plugins."""

    def socket(self, descriptor: int) -> Socket | None:
        """Describe a socket, or return None where only the target itself can tell.

        Raises `INVALID_ARGUMENT` for what is no Internet socket.
        """

    def reopen_module(self, module: Module, first_page: bytes) -> ModuleFile | None:
        """Open the file of a module that has left memory, if it is still the same. It works after the target's end."""

    def write_dump(self, file: BinaryIO, libraries: Libraries, token: Token) -> int:
        """Save the process with its threads stopped, and return how many bytes could not be read.

        It needs no `Control`.
        """

    def close(self) -> None: ...


def table_reader(target: Target, base: int) -> Callable[[int, int], bytes]:
    """Like `cached_reader`, for a module's tables of names. A small dump has some of those only in a file."""
    if dump := target.dump:
        return cached(lambda offset, size: dump.read_table(base + offset, size))
    return cached_reader(target, base)
