"""The read-only view of a target that every job takes."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial

from memscope_mcp.address import ADDRESS_LIMIT, ReadPointer, Step, hex_address, resolve
from memscope_mcp.arch.architecture import Architecture
from memscope_mcp.arch.conventions import Convention, convention_of
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.frame_source import FrameSource
from memscope_mcp.program.images import Images
from memscope_mcp.program.instance_source import InstanceSource
from memscope_mcp.program.loaded import LoadedModules
from memscope_mcp.program.modules import ModuleSnapshot
from memscope_mcp.program.names.added import NameSource
from memscope_mcp.program.names.symbols import Symbols
from memscope_mcp.program.original_code import OriginalCode
from memscope_mcp.program.pages import covering, describe_page, too_wide
from memscope_mcp.program.saved_names import NoSavedNames, SavedNames
from memscope_mcp.program.sources.inlined import address_of_inlined
from memscope_mcp.program.sources.sources import Sources
from memscope_mcp.program.types.types import Types
from memscope_mcp.settings import Settings
from memscope_mcp.target.handles import HandleOwner
from memscope_mcp.target.memory import PAGE_SIZE, Memory, read_prefix
from memscope_mcp.target.process import Module, Thread, target_exited
from memscope_mcp.target.spans import Span
from memscope_mcp.target.target import Target
from memscope_mcp.target.threads import ThreadCopy, no_such_thread
from memscope_mcp.values.types import Text


@contextmanager
def as_invalid_address() -> Iterator[None]:
    """Put every cause of an address's failure under the one code that tools promise for it."""
    try:
        yield
    except MemscopeError as error:
        if error.error is Code.TARGET_EXITED:
            raise
        raise error.recoded(Code.INVALID_ADDRESS) from None


class Program:
    """Answers what a target is. It cannot change anything, so a job that takes only this works on dumps too.

    It lasts as long as its attachment, and any thread may use it.
    """

    def __init__(self, target: Target, code: OriginalCode, settings: Settings) -> None:
        self.arch = target.arch
        self.identity = target.identity
        self.dump = target.dump
        self.memory: Memory = target
        self.name_sources: dict[str, NameSource] = {}  # those of plugins, by the name that stands before the `!`
        self.frame_sources: dict[str, FrameSource] = {}
        self.instance_sources: dict[str, InstanceSource] = {}
        symbols_of = partial(Symbols, read_code=code.read, settings=settings, added=self.name_sources)
        self.loaded = LoadedModules(target, symbols_of)
        self.sources = Sources(self.loaded, settings)
        self.types = Types(target.arch, target.platform, self.loaded, settings)
        self.saved: SavedNames = NoSavedNames()
        self.max_read = settings.max_read
        self.settings = settings
        self._target = target

    # What it is

    @property
    def pid(self) -> int:
        return self.identity.process.pid

    @property
    def platform(self) -> str:
        """The system that it was built for, which under Wine or in a dump need not be the host's."""
        return self._target.platform

    @property
    def convention(self) -> Convention | None:
        """Where its functions take their arguments; None for a 32-bit program, in which each has its own way."""
        return convention_of(self.platform, self.arch)

    def arch_at(self, address: int) -> Architecture:
        """Return the architecture of the code at an address. WOW64 puts 64-bit modules into a 32-bit program."""
        return self.symbols.arch_at(address)

    def threads(self) -> list[Thread]:
        return self._target.threads(with_names=True)

    def expect_stop(self) -> None:
        """Say that `copy_threads` will follow, so that the first one can be prepared beside other work."""
        self._target.expect_stop()

    def locate_threads(self) -> list[ThreadCopy]:
        """Return where each thread is, stopping as few as possible. On Linux, one that rests has no stack copied."""
        return self._target.locate_threads()

    def copy_threads(self, tids: Collection[int] | None = None) -> list[ThreadCopy]:
        """Return these threads, or all, as they were at one instant. They stand still only while they are copied.

        Raises `NOT_FOUND` for an id that is no thread of the target.
        """
        copies = self._target.copy_threads(tids, lambda: None)
        if missing := set(tids or ()) - {copy.tid for copy in copies}:
            raise no_such_thread(min(missing))
        return copies

    def copy_threads_and(self, meanwhile: Callable[[], None], tids: Collection[int] | None) -> list[ThreadCopy]:
        """Copy these threads, if left, or all, and call `meanwhile`, which must be brief, at the same instant."""
        return self._target.copy_threads(tids, meanwhile)

    def handle_owner(self, handle: int) -> HandleOwner | None:
        """Return the thread that a wait for a Windows handle depends on, if there is one and it can be told."""
        return self._target.handle_owner(handle)

    def stacks(self) -> list[Span]:
        """Return the threads' stacks, as far as they can be told without stopping anything."""
        return self._target.stacks()

    def check_alive(self) -> None:
        """Raise `TARGET_EXITED` if the target has ended."""
        if not self.memory.alive():
            raise target_exited(self.identity.process)

    # Modules and names

    @property
    def symbols(self) -> Symbols:
        """The names in the modules that are loaded now."""
        return self.loaded.current()

    @property
    def modules(self) -> ModuleSnapshot:
        return self.symbols.modules

    @property
    def images(self) -> Images:
        return self.symbols.images

    def module_named(self, name: str) -> Module:
        """Return the module that has this name at this very moment, or raise `MODULE_NOT_FOUND`."""
        if not (module := self._confirmed_module(name)):
            self.loaded.expect_changes()
        return module or self.modules.require(name)

    def module_base(self, name: str) -> int | None:
        module = self._confirmed_module(name)
        return module.base if module else None

    def module_names(self) -> list[str]:
        return self.modules.names()

    def find_symbol(self, module: str, symbol: str) -> int | None:
        """Return the address of `module!symbol`. A module's own symbols come before a plugin's of the same label."""
        symbols, address = self.symbols, None
        if symbols.modules.find(module) or not self.has_added_source(module):
            holder = symbols.modules.require(module)
            address = address_of_inlined(self.sources, holder, symbol) or symbols.find(holder, symbol)
        if address is None and (added := self.name_sources.get(module.casefold())):
            return added.address_of(symbol)
        return address

    def has_added_source(self, label: str) -> bool:
        """Return whether a source of types or names that is no module, such as a plugin's, has this name."""
        return label.casefold() in self.name_sources or label.casefold() in self.types.catalog.added

    def _confirmed_module(self, name: str) -> Module | None:
        module = self.modules.find(name)
        if module and not self.loaded.confirm(module):
            return self.modules.find(name)
        return module

    # Addresses

    def evaluate(self, expression: str | int) -> int:
        """Return the address that an expression stands for, also in a module that was loaded a moment ago.

        Raises `INVALID_ADDRESS`, `MODULE_NOT_FOUND`, `AMBIGUOUS_MODULE`, or `READ_ERROR` for a pointer on the way.
        """
        try:
            address = resolve(expression, self)
        except MemscopeError as error:
            if error.error is not Code.MODULE_NOT_FOUND:
                raise
            self.loaded.expect_changes()
            address = resolve(expression, self)
        return self.check_address(address)

    def resolve(self, expression: str | int) -> int:
        """Like `evaluate`, with every cause of failure under `INVALID_ADDRESS`."""
        with as_invalid_address():
            return self.evaluate(expression)

    def typed_address(self, steps: list[Step], read_pointer: ReadPointer) -> int:
        """Return where the steps of an expression with fields or casts lead. Start-up need not wait for types."""
        from memscope_mcp.program.types.addresses import Walk

        return Walk(self, read_pointer).take(steps).whole_address()

    def check_address(self, address: int) -> int:
        """Return the address, or raise `INVALID_ADDRESS` if it is too wide for this program."""
        if address >= self.arch.address_limit:
            raise too_wide(self.arch, address)
        return address

    # Memory

    def read(self, address: int, size: int) -> bytes:
        """Read exactly `size` bytes, or raise `READ_ERROR` with the first address that failed."""
        self.max_read.check(size, "A read")
        if size < 0:
            raise MemscopeError(Code.READ_ERROR, f"A size must not be negative, but it is {size}.")
        data = read_prefix(self.memory, address, size)
        if len(data) < size:
            raise self.unreadable(address + len(data))
        return data

    def read_pointer(self, address: int) -> int:
        return int.from_bytes(self.read(address, self.arch.pointer_size), "little")

    def read_text(self, address: int, text: Text, max_units: int) -> tuple[bytes, bool]:
        """Return the bytes before the terminator, and whether there was one. Nothing past it need be readable."""
        limit = max_units * text.unit
        if limit < 0:
            raise MemscopeError(Code.READ_ERROR, f"A length must not be negative, but it is {max_units}.")
        data = b""
        while len(data) < limit:
            size = min(limit - len(data), max(PAGE_SIZE, len(data)))
            self.max_read.check(len(data) + size, "A string")
            part = read_prefix(self.memory, address + len(data), size)
            data += part
            if (end := text.find_terminator(data)) >= 0:
                return data[:end], True
            if len(part) < size:
                raise self.unreadable(address + len(data))
        return data, False

    def is_writable(self, address: int, size: int) -> bool:
        return covering(self.memory, Span(address, address + size), lambda region: region.writable)[1] is None

    def unreadable(self, address: int) -> MemscopeError:
        """Return the error that says why an address cannot be read."""
        self.check_alive()
        place = hex_address(min(address, ADDRESS_LIMIT - 1))
        return MemscopeError(Code.READ_ERROR, f"Cannot read {place}: {describe_page(self.memory, address)}.")
