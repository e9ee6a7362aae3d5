"""`memscope-mcp run`: one Lua file against one process, with the result as JSON on stdout."""

import json
import signal
import sys
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from memscope_mcp.app import App
from memscope_mcp.cancel import Token
from memscope_mcp.errors import MemscopeError
from memscope_mcp.paths import DataFolder
from memscope_mcp.server.reply import Encoder, envelope
from memscope_mcp.server.wire import claim_stdout
from memscope_mcp.settings import Settings
from memscope_mcp.stacks.crashes.preview import notes_on_dump
from memscope_mcp.text_files import read_text_file


def run_script(
    settings: Settings,
    script: Path,
    name: str | None,
    pid: int | None,
    dump: str | None,
    args: dict[str, Any],
    timeout: float | None,
) -> int:
    output = claim_stdout()
    token = Token(wants_progress=sys.stderr.isatty())
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: token.cancel())
    with closing(App(settings, DataFolder.from_environment())) as app:
        app.mention_refused_plugins()

        def attach_and_run() -> dict[str, Any]:
            source = read_text_file(script)
            lease = app.session.attach(name, pid) if dump is None else app.attach_dump(dump)
            for note in notes_on_dump(lease.program):
                print(note, file=sys.stderr)
            return app.engine.execute(source, token, name=script.name, args=args, timeout=timeout)

        future = app.thread.submit(attach_and_run)
        _wait_showing_progress(future, app, token, script.name)
    try:
        reply = {"success": True, **future.result()}
    except MemscopeError as error:
        reply = envelope(error)
    print(json.dumps(Encoder(settings).portable(reply), ensure_ascii=False, indent=2), file=output, flush=True)
    return 0 if reply["success"] else 1


def _wait_showing_progress(future: Future[Any], app: App, token: Token, title: str) -> None:
    with ExitStack() as stack:
        if token.wants_progress:
            from rich import progress
            from rich.console import Console

            text = progress.TextColumn("{task.description}", markup=False)
            columns = (text, progress.BarColumn(), progress.TimeElapsedColumn())
            bar = stack.enter_context(progress.Progress(*columns, console=Console(stderr=True), transient=True))
            task = bar.add_task(title, total=None)
        while wait([future], timeout=0.1).not_done:  # in steps, so that Ctrl+C gets through on Windows
            if token.wants_progress:
                scan = run.token.progress if (run := app.engine.interpreter.run) else None
                bar.tasks[0].total = scan.total if scan else None
                bar.update(task, completed=scan.done if scan else 0, description=scan.message if scan else title)
