"""Speaks MCP on stdio until the client hangs up or a signal arrives."""

import asyncio
import signal
import sys

from memscope_mcp import __version__
from memscope_mcp.paths import DataFolder
from memscope_mcp.server.connection import Connection
from memscope_mcp.server.instructions import instructions
from memscope_mcp.server.late_app import LateApp
from memscope_mcp.server.methods import Methods
from memscope_mcp.server.wire import Wire
from memscope_mcp.settings import Settings

_LONGEST_SLEEP_SECONDS = 0.25


def serve(settings: Settings, folder: DataFolder) -> None:
    wire = Wire()
    print(f"memscope-mcp {__version__}, data folder: {folder.home}", file=sys.stderr)
    app = LateApp(settings, folder)
    greeting = instructions(settings, app.plugin_instructions(), app.log.path)
    connection = Connection(wire, Methods(app, greeting, wire.send))
    loop = asyncio.new_event_loop()
    # The loop stays open during the detach, so that its handlers swallow a second signal.
    _hang_up_on_signals(loop, wire)
    if sys.platform == "win32":
        keep_awake(loop)
    wire.start(loop)
    try:
        loop.run_until_complete(connection.serve())
    finally:
        app.close()
        wire.close()
        loop.close()


def keep_awake(loop: asyncio.AbstractEventLoop) -> None:
    """Under Wine, about one in ten thousand wake-ups from another thread is lost, and a reply would wait for ever."""
    loop.call_later(_LONGEST_SLEEP_SECONDS, keep_awake, loop)


def _hang_up_on_signals(loop: asyncio.AbstractEventLoop, wire: Wire) -> None:
    if sys.platform == "win32":
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK):
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(wire.hang_up))
    else:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            loop.add_signal_handler(number, wire.hang_up)
