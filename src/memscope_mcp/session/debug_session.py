"""Attach, detach, refresh and reconnect."""

import itertools
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import StrEnum
from typing import Any

from memscope_mcp.address import ReadPointer, Step, resolve
from memscope_mcp.changes.journal_folder import JournalFolder
from memscope_mcp.changes.writer import Writer
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.modules import ModuleSnapshot
from memscope_mcp.program.program import Program
from memscope_mcp.session.attachment import Attachment
from memscope_mcp.session.guard import Guard
from memscope_mcp.session.lease import Lease
from memscope_mcp.session.processes import ProcessDirectory
from memscope_mcp.settings import Settings
from memscope_mcp.target.host import Host
from memscope_mcp.target.process import Module, Process, target_exited
from memscope_mcp.target.target import OpenTarget

logger = logging.getLogger(__name__)


class AttachmentState(StrEnum):
    DETACHED = "detached"
    ATTACHED = "attached"
    RETIRING = "retiring"


class DebugSession:
    """The server's one target. Transitions happen one at a time; any thread may take a lease.

    With `journals`, changes can be undone by a later attachment, also that of another server.
    """

    def __init__(self, host: Host, settings: Settings, journals: JournalFolder | None = None) -> None:
        self.host = host
        self.settings = settings
        self.guard = Guard(settings.allow, host.is_critical, host.is_helper)
        self.processes = ProcessDirectory(host, self.guard)
        self.label = ""  # the name given at attach; it outlasts the attachment
        self.current: Lease | None = None
        self.on_attach: dict[str, Callable[[], object]] = {}
        self.on_detach: dict[str, Callable[[bool], object]] = {}  # told whether the target is still alive
        self.after_detach: Callable[[], object] = lambda: None  # when the session no longer refers to the target
        self._journals = journals
        self._exited: Lease | None = None  # a target that ended by itself and has no successor yet
        self._generations = itertools.count(1)
        self._transition = threading.RLock()
        self._detaching: tuple[int, Lease] | None = None  # the thread that runs detach callbacks, and their lease

    @property
    def state(self) -> AttachmentState:
        if not (lease := self.current):
            return AttachmentState.DETACHED
        return AttachmentState.RETIRING if lease.retired.is_set() else AttachmentState.ATTACHED

    def lease(self) -> Lease:
        """Return the present generation's lease, to be held with `with`. Raises `NOT_ATTACHED` or `TARGET_EXITED`."""
        if (detaching := self._detaching) and detaching[0] == threading.get_ident():
            return detaching[1]
        if lease := self.current:
            return lease
        if exited := self._exited:
            raise target_exited(exited.program.identity.process)
        raise MemscopeError(Code.NOT_ATTACHED, "No process is attached. Call attach first.")

    @contextmanager
    def reading(self) -> Iterator[Program]:
        """Hold a lease for a job that only reads."""
        with self.lease() as lease:
            yield lease.program

    @contextmanager
    def changing(self) -> Iterator[Writer]:
        """Hold a lease for a job that writes. Raises `READ_ONLY` for a dump, and under `--read-only`."""
        with self.lease() as lease:
            yield lease.attachment.writer

    def expect_changes(self) -> None:
        """Have the next use of a name list the target's modules again, and that of a type look for new declarations."""
        if lease := self.current:
            lease.program.loaded.expect_changes()
            lease.program.types.expect_changes()

    def last_modules(self) -> tuple[ModuleSnapshot, bool]:
        """Return the target's modules, or its last ones if it has exited, and whether it still runs."""
        if not self.current and (exited := self._exited):
            return exited.program.modules, False
        with self.lease() as lease:
            return lease.program.modules, lease.program.memory.alive()

    def resolve(self, expression: str | int) -> int:
        """Return the address that a number or an expression stands for. One of numbers alone needs no target."""
        if isinstance(expression, int):
            return lease.program.check_address(expression) if (lease := self.current) else expression
        if not self.current:
            return resolve(expression, _NoNames(self.lease))
        with self.lease() as lease:
            return lease.program.evaluate(expression)

    def attach(self, name: str | None, pid: int | None = None) -> Lease:
        """Make a process the target. With a pid, `name` is only a label. A failure keeps the old target."""
        process = self.processes.by_pid(pid) if pid else self.processes.by_name(name or "")
        return self._attach(process, name if name and name.strip() else process.name, chosen_by_name=not pid)

    def attach_dump(self, target: OpenTarget) -> Lease:
        """Make an open dump the target, and own it from now on.

        The guard goes by the program's name, since the pid may be anyone's by now.
        """
        process = target.identity.process
        with self._transition, ExitStack() as on_failure:
            on_failure.callback(target.close)
            self._refuse_while_detaching()
            self.guard.check_name(process)
            attachment = Attachment(target, process.name, self.settings, chosen_by_name=False)
            modules = target.modules()
            on_failure.pop_all()
            return self._switch_to(attachment, modules)

    def detach(self) -> bool:
        """Let go of the target once all leases have ended. Returns False if nothing was attached."""
        with self._transition:
            self._exited = None
            if not self.current or self._detaching:
                return False
            self._end(self.current)
            self.after_detach()
            return True

    def _end(self, lease: Lease) -> None:
        lease.retire()
        self._detaching = (threading.get_ident(), Lease(lease.attachment, lease.generation))
        try:
            lease.attachment.freezer.stop_all()  # before any plugin's callback puts a value back
            _notify(self.on_detach, "detach", lease.program.memory.alive())
        finally:
            self.current = self._detaching = None
            lease.attachment.close()

    def refresh(self) -> Lease:
        """Start a generation, which reads the modules' symbols afresh. A failure changes nothing."""
        with self._transition:
            self._refuse_while_detaching()
            old = self.lease()
            modules = _modules_of(old.attachment, Code.MODULE_REFRESH_FAILED)
            old.retire()
            return self._begin_generation(old.attachment, modules)

    def reconnect_if_exited(self) -> bool:
        """Follow a target that was chosen by name to its next run. True if that has just happened."""
        with self._transition:
            if (lease := self.current) and not lease.program.memory.alive() and self.detach():
                self._exited = lease
            if not (exited := self._exited) or not exited.attachment.chosen_by_name:
                return False
            process, path = exited.program.identity.process, exited.program.identity.path
            if not path or not (successor := self.processes.successor(process.name, path)):
                return False
            try:
                lease = self._attach(successor, exited.attachment.label, chosen_by_name=True, required_path=path)
                lease.program.types.restore(exited.program.types.declarations)
            except MemscopeError as error:
                detail = f"{target_exited(process)} Reconnecting to pid {successor.pid} failed: {error}"
                raise MemscopeError(Code.TARGET_EXITED, detail) from None
            return True

    def _attach(self, process: Process, label: str, *, chosen_by_name: bool, required_path: str | None = None) -> Lease:
        with self._transition:
            self._refuse_while_detaching()
            self.guard.check(process)
            target = self.host.open(process.pid, writable=not self.settings.read_only)
            attachment = Attachment(target, label, self.settings, chosen_by_name=chosen_by_name)
            try:
                opened = target.identity
                if opened.process.names != process.names or required_path not in (None, opened.path):
                    raise MemscopeError(Code.PROCESS_NOT_FOUND, f"{process.name} ended while it was being opened.")
                modules = _modules_of(attachment, Code.PROCESS_NOT_FOUND)
            except BaseException:
                attachment.close()
                raise
            return self._switch_to(attachment, modules)

    def _switch_to(self, attachment: Attachment, modules: list[Module]) -> Lease:
        try:
            self.detach()
            if self._journals and not (target := attachment.target).dump:
                attachment.journal.open(self._journals.files_of(target.identity, writable=bool(target.control)))
        except BaseException:
            attachment.close()
            raise
        self.label = attachment.label
        lease = self._begin_generation(attachment, modules)
        _notify(self.on_attach, "attach")
        return lease

    def _begin_generation(self, attachment: Attachment, modules: list[Module]) -> Lease:
        generation = next(self._generations)
        attachment.program.loaded.begin_generation(generation, modules)
        self.current = Lease(attachment, generation)
        return self.current

    def _refuse_while_detaching(self) -> None:
        if self._detaching:
            raise MemscopeError(Code.TARGET_CHANGED, "A detach callback cannot attach or refresh.")


class _NoNames:
    """Stands in for a program while none is attached. Whatever an expression asks of it raises the reason."""

    def __init__(self, lease: Callable[[], Lease]) -> None:
        self._lease = lease

    def module_base(self, name: str) -> int | None:
        return None

    def module_names(self) -> list[str]:
        return self._lease().program.module_names()

    def find_symbol(self, module: str, symbol: str) -> int | None:
        return self._lease().program.find_symbol(module, symbol)

    def has_added_source(self, label: str) -> bool:
        return False

    def typed_address(self, steps: list[Step], read_pointer: ReadPointer) -> int:
        return self._lease().program.typed_address(steps, read_pointer)

    def read_pointer(self, address: int) -> int:
        return self._lease().program.read_pointer(address)


def _modules_of(attachment: Attachment, failure: Code) -> list[Module]:
    try:
        return attachment.target.modules()
    except MemscopeError as error:
        if error.error is Code.TARGET_EXITED and failure is Code.MODULE_REFRESH_FAILED:
            raise
        raise error.recoded(failure) from None


def _notify(callbacks: dict[str, Callable[..., object]], event: str, *arguments: Any) -> None:
    for name, callback in list(callbacks.items()):
        try:
            callback(*arguments)
        except (Exception, SystemExit):
            logger.exception("The %s callback of %s failed.", event, name)
