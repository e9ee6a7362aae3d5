"""The only wiring: builds the parts, and takes them down in order."""

from memscope_mcp.backends import native_host
from memscope_mcp.lua.saved import SavedScripts
from memscope_mcp.paths import DataFolder
from memscope_mcp.scanning.scanner import Scanner
from memscope_mcp.session.debug_session import DebugSession
from memscope_mcp.session_log import SessionLog
from memscope_mcp.settings import Settings


class App:
    def __init__(self, settings: Settings, folder: DataFolder) -> None:
        self.settings = settings
        self.folder = folder
        self.log = SessionLog(folder.session_logs)
        self.session = DebugSession(native_host(), settings)
        self.session.on_attach["session log"] = self.log.prune
        self.scanner = Scanner(self.session)
        self.session.on_attach["scanner"] = self.scanner.warm_up
        self.scripts = SavedScripts(folder.scripts)

    def close(self) -> None:
        try:
            self.session.detach()
        finally:
            self.scanner.close()
