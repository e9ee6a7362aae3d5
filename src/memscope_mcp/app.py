"""The only wiring: builds the parts, and takes them down in order."""

import gc
import json
import sys
from pathlib import Path

from memscope_mcp.backends import native_host, open_dump
from memscope_mcp.backends.routines import load_routine
from memscope_mcp.calls.caller import Caller
from memscope_mcp.changes.journal_folder import JournalFolder
from memscope_mcp.extensions.core import CORE_EXTENSIONS
from memscope_mcp.extensions.manual import Manual
from memscope_mcp.extensions.registry import Registry
from memscope_mcp.functions.parts import Parts
from memscope_mcp.lua.engine import Engine
from memscope_mcp.lua.saved import SavedScripts
from memscope_mcp.lua.session_thread import SessionThread
from memscope_mcp.paths import DataFolder, user_path
from memscope_mcp.plugins.bundled import SUMMARIES
from memscope_mcp.plugins.diagnostics import diagnostic
from memscope_mcp.plugins.loader import load_plugins
from memscope_mcp.project.projects import open_project
from memscope_mcp.scanning.scanner import Scanner
from memscope_mcp.scanning.sets import Sets
from memscope_mcp.session.debug_session import DebugSession
from memscope_mcp.session.lease import Lease
from memscope_mcp.session_log import SessionLog
from memscope_mcp.settings import Settings
from memscope_mcp.tracing.service import TracingService

_DETACH_SECONDS = 10


class App:
    def __init__(self, settings: Settings, folder: DataFolder, log: SessionLog | None = None) -> None:
        self.settings = settings
        self.folder = folder
        self.log = log or SessionLog(folder.session_logs)
        host = native_host()
        journals = JournalFolder(folder.journals, host)
        journals.prune()
        self.session = DebugSession(host, settings, journals)
        self.scanner = Scanner(self.session, load_routine)
        self.session.on_attach["project"] = self._open_project  # first, so that the others can use its names
        self.session.on_attach |= {"session log": self.log.prune, "scanner": self._warm_up_when_idle}
        self.scripts = SavedScripts(folder.scripts)
        self.thread = SessionThread()
        self.engine = Engine(settings, self.thread, self.session.resolve)
        caller = Caller(host.platform)
        self.tracing = TracingService(self.session, caller)
        self.session.on_attach["hooks"] = self.tracing.note_attach
        self.session.on_detach["hooks"] = lambda _alive: self.tracing.close()  # before any plugin's
        sets = Sets()
        self.session.on_detach["sets"] = lambda _alive: sets.end_attachment()
        # An attachment ends as a cycle, which holds its symbol tables and, on Windows, handles.
        gc.freeze()  # so that a collection need not visit what was imported
        self.session.after_detach = gc.collect
        self.registry = Registry(self.engine, self.session, self.tracing)
        parts = Parts(
            session=self.session,
            scanner=self.scanner,
            engine=self.engine,
            folder=folder,
            log=self.log,
            caller=caller,
            tracing=self.tracing,
            sets=sets,
            attach_dump=self.attach_dump,
            help_page=lambda subject: Manual(self.registry, self.engine.functions, SUMMARIES).page(subject),
            extension_names=lambda: list(self.registry.extensions),
        )
        for extension in CORE_EXTENSIONS:
            self.registry.register(extension(parts), is_core=True)
        # On the thread that will call them, since a plugin may hold something that is bound to its thread.
        self.refused_plugins = self.thread.submit(lambda: load_plugins(folder.plugins, self.registry)).result()

    def _open_project(self) -> None:
        open_project(self.session.lease().attachment, self.scripts.folder, load_routine)

    def _warm_up_when_idle(self) -> None:
        """Let the scanner load its code between calls. Beside one, it would take half of the interpreter's time."""
        self.thread.run_when_idle(self.scanner.warm_up)

    def attach_dump(self, path: str | Path) -> Lease:
        return self.session.attach_dump(open_dump(user_path(path), self.settings, self.folder.spill))

    def report_refused_plugins(self) -> None:
        for refusal in self.refused_plugins:
            print(json.dumps(diagnostic(refusal, "stderr"), separators=(",", ":")), file=sys.stderr, flush=True)
            self.log.append(diagnostic(refusal, "session_log"))

    def mention_refused_plugins(self) -> None:
        """Like `report_refused_plugins`, for a person at a terminal."""
        for refusal in self.refused_plugins:
            print(f"The plugin {refusal.path.name} was refused; `memscope-mcp doctor` says why.", file=sys.stderr)

    def close(self) -> None:
        try:
            self.thread.submit(self.session.detach).result(_DETACH_SECONDS)
        except TimeoutError:
            print("memscope-mcp: a plugin does not return, so the target was not detached.", file=sys.stderr)
            self.tracing.close()
        finally:
            self.tracing.forget_closed()
            self.scanner.close()
