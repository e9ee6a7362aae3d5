"""One opened target, and the parts that live and end with it."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple

from memscope_mcp.changes.allocations import Allocations
from memscope_mcp.changes.freezer import Freezer
from memscope_mcp.changes.journal import Journal
from memscope_mcp.changes.writer import Writer
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.libraries import LoadedLibraries
from memscope_mcp.program.original_code import OriginalCode
from memscope_mcp.program.program import Program
from memscope_mcp.settings import Settings
from memscope_mcp.target.control import Control
from memscope_mcp.target.memory import reader_at
from memscope_mcp.target.target import OpenTarget


class _Changing(NamedTuple):
    control: Control
    writer: Writer
    allocations: Allocations


class Attachment:
    """`program` reads the target. `control`, `writer` and `allocations` change it, or else raise `READ_ONLY`."""

    def __init__(self, target: OpenTarget, label: str, settings: Settings, *, chosen_by_name: bool) -> None:
        self.target = target
        self.label = label
        self.chosen_by_name = chosen_by_name
        self.original_code = OriginalCode(target)
        self.program = Program(target, self.original_code, settings)
        self.libraries = LoadedLibraries(target, self.program.loaded)
        self.journal = Journal(settings.max_journal, reader_at(target, 0))
        self.freezer = Freezer()
        self._changing: _Changing | None = None
        if control := target.control:
            writer = Writer(self.program, control, self.journal, self.libraries)
            self._changing = _Changing(control, writer, Allocations(target, control))
        self._closing_keys: set[str] = set()
        self._resources = ExitStack()

    @property
    def has_own_label(self) -> bool:
        """Whether the label is no part of the process's name, and so tells apart programs of one interpreter."""
        label = self.label.strip().casefold()
        return not self.chosen_by_name and not any(label in name for name in self.program.identity.process.names)

    @property
    def control(self) -> Control:
        return self._require_changing().control

    @property
    def writer(self) -> Writer:
        return self._require_changing().writer

    @property
    def allocations(self) -> Allocations:
        return self._require_changing().allocations

    def check_changeable(self) -> None:
        """Raise `READ_ONLY` for a dump, and under `--read-only`."""
        self._require_changing()

    def at_close(self, key: str, action: Callable[[], object]) -> None:
        """Run `action` when the attachment ends, newest first, and once however often its key is given."""
        if key not in self._closing_keys:
            self._closing_keys.add(key)
            self._resources.callback(action)

    def close(self) -> None:
        """Take out of the target what the server has put into it, and let go of it. Every step runs, whatever fails."""
        with ExitStack() as steps:  # the last runs first
            steps.callback(self.target.close)
            steps.callback(self.journal.close)
            steps.callback(self._take_back_memory)
            steps.callback(self.original_code.restore_with, None)
            steps.callback(self._resources.close)
            steps.callback(self.freezer.stop_all)

    def _require_changing(self) -> _Changing:
        if self._changing:
            return self._changing
        if self.program.dump:
            raise MemscopeError(Code.READ_ONLY, "The target is a dump, which can only be read.")
        raise MemscopeError(Code.READ_ONLY, "The server runs with --read-only, so it cannot change the target.")

    def _take_back_memory(self) -> None:
        if not self._changing:
            return
        self.journal.forget_within(self.allocations.spans())  # the next attachment has nothing to undo there
        self.allocations.free_all()
        with suppress(MemscopeError):
            self.control.close()
