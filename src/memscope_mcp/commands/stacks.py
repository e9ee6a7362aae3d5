"""`memscope-mcp stacks`: the crash, the deadlocks and every thread's stack, for a person."""

import errno
import sys
from collections.abc import Callable
from contextlib import closing, redirect_stdout
from dataclasses import replace

from memscope_mcp.backends import native_host, open_dump
from memscope_mcp.commands.stack_report import Report, printable
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.paths import DataFolder, plugin_files, user_path
from memscope_mcp.session.debug_session import DebugSession
from memscope_mcp.settings import Settings
from memscope_mcp.stacks.unwinder import DEFAULT_FRAMES, MOST_FRAMES
from memscope_mcp.target.process import no_such_process

_INTERRUPTED = 130  # as a shell reports Ctrl+C


def print_stacks(settings: Settings, name: str | None, pid: int | None, dump: str | None, limit: int | None) -> int:
    """Return the exit code."""
    if limit is not None and not 1 <= limit <= MOST_FRAMES:
        raise MemscopeError(Code.INVALID_ARGUMENT, f"--limit must be from 1 to {MOST_FRAMES}, not {limit}.")
    if pid is not None and pid <= 0:
        raise no_such_process(pid)
    settings, folder = replace(settings, read_only=True), DataFolder.from_environment()

    def report(session: DebugSession) -> list[str]:
        try:
            if dump is None:
                lease = session.attach(name, pid)
            else:
                lease = session.attach_dump(open_dump(user_path(dump), settings, folder.spill))
            return list(Report(lease.program, limit or DEFAULT_FRAMES).lines())
        finally:
            session.detach()

    try:
        if plugin_files(folder.plugins):
            lines = _with_plugins(settings, folder, report)
        else:
            lines = report(DebugSession(native_host(), settings))
    except MemscopeError as error:
        raise MemscopeError(error.error, printable(error.detail)) from None
    except KeyboardInterrupt:
        return _INTERRUPTED
    _write("".join(f"{printable(line)}\n" for line in lines))
    return 0


def _with_plugins(settings: Settings, folder: DataFolder, report: Callable[[DebugSession], list[str]]) -> list[str]:
    """Plugins know the frames of runtimes such as Mono. They need a whole `App`, for which others need not wait."""
    from memscope_mcp.app import App

    with redirect_stdout(sys.stderr), closing(App(settings, folder)) as app:  # a plugin may print
        app.mention_refused_plugins()
        return app.thread.submit(lambda: report(app.session)).result()


def _write(text: str) -> None:
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows gives the second for a closed pipe
            print(f"error: Cannot write the stacks: {error.strerror}.", file=sys.stderr)
        raise BrokenPipeError from None
