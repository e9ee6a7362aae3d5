"""Checks a call on the event loop, runs it on a thread, and keeps its client informed meanwhile."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from memscope_mcp.app import App
from memscope_mcp.arguments import Arguments
from memscope_mcp.cancel import Progress, Token, working_for
from memscope_mcp.errors import Code, MemscopeError, quoted, suggestion
from memscope_mcp.scanning.scanner import scan_error
from memscope_mcp.server.call_log import CallLog, withheld
from memscope_mcp.server.jsonrpc import Fault, Object, ProtocolError
from memscope_mcp.server.reply import Encoder, Paged, Reply, envelope
from memscope_mcp.server.tools import TOOLS
from memscope_mcp.server.tools.tool import Call, Tool

logger = logging.getLogger(__name__)

_CONCURRENT_SCANS = 4
_PROGRESS_POLL_SECONDS = 0.1

ProgressSender = Callable[[Progress], None]


@dataclass
class _Request:
    tool: Tool[Any]
    arguments: Arguments
    logged: dict[str, Any]
    received: float = field(default_factory=time.perf_counter)
    recorded: bool = False
    is_abandoned: bool = False  # nobody will read its reply


class Dispatcher:
    def __init__(self, app: App) -> None:
        self.app = app
        self._tools = {tool.name: tool for tool in TOOLS}
        self._encoder = Encoder(app.settings)
        self._log = CallLog(app.log)
        self._scan_threads = ThreadPoolExecutor(_CONCURRENT_SCANS, "scan")
        self._running: set[Token] = set()

    async def call(self, name: str, given: dict[str, Any], send_progress: ProgressSender | None) -> Object:
        if not (tool := self._tools.get(name)):
            choices = f"{suggestion(name, self._tools)} The tools are {', '.join(self._tools)}."
            raise ProtocolError(Fault.INVALID_PARAMS, f"There is no tool {quoted(name)}.{choices}")
        try:
            arguments = tool.arguments.read(given, from_client=True)
            if tool.check:
                tool.check(self.app, arguments)
        except MemscopeError as error:
            return _result(tool, *self._encoder.encode(envelope(error)))
        request = _Request(tool, arguments, arguments.logged(given))
        token = Token(wants_progress=send_progress is not None)
        self._running.add(token)
        try:
            return await _reporting_progress(self._start(request, token), token, send_progress)
        except MemscopeError as error:  # the answer for a script that is stuck, or a scan without a target
            return self._conclude(request, envelope(error))
        finally:
            request.is_abandoned = True
            token.cancel()
            self._running.discard(token)

    def close(self) -> None:
        for token in self._running:
            token.cancel()
        self._scan_threads.shutdown(cancel_futures=True)
        self.app.close()

    def _start(self, request: _Request, token: Token) -> Awaitable[Object]:
        """Takes the call's place in line at once. Cancelling the result keeps a waiting call from starting."""
        if not request.tool.is_scan:
            return asyncio.wrap_future(self.app.thread.submit(lambda: self._run(request, Call(self.app, token))))
        # A scan runs beside later calls, but on the target that the earlier ones left.
        turn = self.app.thread.submit(self.app.session.lease)

        async def scan() -> Object:
            try:
                call = Call(self.app, token, await asyncio.wrap_future(turn))
            except MemscopeError as error:
                raise scan_error(error, error.error) from None
            return await asyncio.wrap_future(self._scan_threads.submit(self._run, request, call))

        return scan()

    def _run(self, request: _Request, call: Call) -> Object:
        tool = request.tool
        self.app.session.expect_changes()
        try:
            with working_for(call.token):
                return self._conclude(request, tool.run(call, request.arguments))
        except MemscopeError as error:
            failure = error
        except Exception as error:
            logger.exception("The tool %s failed.", tool.name)
            code = Code.INTERNAL_SCAN_ERROR if tool.is_scan else Code.INTERNAL_ERROR
            failure = MemscopeError(code, f"An unexpected failure in the server: {type(error).__name__}: {error}")
        return self._conclude(request, envelope(failure))

    def _conclude(self, request: _Request, result: Reply | Paged) -> Object:
        is_awaited = not request.recorded and not request.is_abandoned
        lease = self.app.session.current
        news = lease.attachment.freezer.take_news() if lease and is_awaited else None
        reply, text = self._encoder.encode(result, news)
        if not request.recorded:
            request.recorded = True
            session, tool = self.app.session, request.tool
            logged = withheld(reply) if tool.runs_lua and self.app.engine.environment_was_read else reply
            process = session.label if session.current else None
            self._log.record(tool.name, request.logged, logged, time.perf_counter() - request.received, process)
        return _result(request.tool, reply, text)


async def _reporting_progress(work: Awaitable[Object], token: Token, send: ProgressSender | None) -> Object:
    future = asyncio.ensure_future(work)
    try:
        sent = -1.0
        while send and (await asyncio.wait([future], timeout=_PROGRESS_POLL_SECONDS))[1]:
            if (progress := token.progress) and progress.done > sent:
                sent = progress.done
                send(progress)
        return await future
    finally:
        future.cancel()


def _result(tool: Tool[Any], reply: Reply, text: str) -> Object:
    result = {"content": [{"type": "text", "text": text}], "isError": not reply.get("success", True)}
    if tool.output_schema:  # its output schema describes failures too, since some clients hold those to it
        result["structuredContent"] = reply
    return result
