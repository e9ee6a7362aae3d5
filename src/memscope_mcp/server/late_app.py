"""Puts off building the `App`, which takes most of the start-up, until the client has its list of tools.

Some clients wait only a second for that list. After it comes a pause, since a person or a model must act next.
"""

import gc
from typing import TYPE_CHECKING

from memscope_mcp.errors import MemscopeError
from memscope_mcp.paths import DataFolder, plugin_files
from memscope_mcp.session_log import SessionLog
from memscope_mcp.settings import Settings

if TYPE_CHECKING:
    from memscope_mcp.server.dispatch import Dispatcher


class LateApp:
    """Only the event loop's thread may use it."""

    def __init__(self, settings: Settings, folder: DataFolder) -> None:
        self.log = SessionLog(folder.session_logs)
        self._settings = settings
        self._folder = folder
        self._dispatcher: Dispatcher | None = None

    def plugin_instructions(self) -> dict[str, str]:
        """Return each plugin's text by its name. Plugins need the `App`, so with any it is built at once."""
        if not plugin_files(self._folder.plugins):
            return {}
        extensions = self.dispatcher().app.registry.extensions
        return {name: entry.instructions.strip() for name, entry in extensions.items() if not entry.is_core}

    def dispatcher(self) -> "Dispatcher":
        """Return the dispatcher, and build it first if need be. If this machine cannot run it, the server ends."""
        if not self._dispatcher:
            gc.disable()  # importing makes a great many objects and no garbage
            try:
                from memscope_mcp.app import App
                from memscope_mcp.server.dispatch import Dispatcher

                app = App(self._settings, self._folder, self.log)
            except MemscopeError as error:
                raise SystemExit(f"error: {error}") from None
            finally:
                gc.enable()
            app.report_refused_plugins()
            self._dispatcher = Dispatcher(app)
        return self._dispatcher

    def close(self) -> None:
        if self._dispatcher:
            self._dispatcher.close()
