"""Checks a call on the event loop, runs it on a thread, and keeps its client informed meanwhile."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from mcp import types

from memscope_mcp.app import App
from memscope_mcp.cancel import Token
from memscope_mcp.errors import Code, MemscopeError, quoted, suggestion
from memscope_mcp.server.arguments import BadArgumentsError, read_arguments
from memscope_mcp.server.call_log import CallLog
from memscope_mcp.server.reply import Encoder, Reply
from memscope_mcp.server.tools import TOOLS
from memscope_mcp.server.tools.tool import Call, Tool

logger = logging.getLogger(__name__)

_CONCURRENT_SCANS = 4
_PROGRESS_POLL_SECONDS = 0.1

ProgressSender = Callable[[float, float | None, str], Awaitable[None]]


class Dispatcher:
    def __init__(self, app: App) -> None:
        self._app = app
        self._tools = {tool.name: tool for tool in TOOLS}
        self._encoder = Encoder(app.settings)
        self._log = CallLog(app.log)
        self._session_thread = ThreadPoolExecutor(1, "session")
        self._scan_threads = ThreadPoolExecutor(_CONCURRENT_SCANS, "scan")
        self._running: set[Token] = set()

    async def call(
        self, name: str, given: dict[str, Any], send_progress: ProgressSender | None
    ) -> types.CallToolResult:
        if not (tool := self._tools.get(name)):
            choices = f"{suggestion(name, self._tools)} The tools are {', '.join(self._tools)}."
            return _plain_error(f"There is no tool {quoted(name)}.{choices}")
        try:
            if tool.strict:
                arguments = {"request": tool.strict.parse(self._app, given)}
            else:
                arguments = given = read_arguments(tool.arguments, given)
            return await self._run_in_background(tool, arguments, given, send_progress)
        except BadArgumentsError as error:
            return _plain_error(f"{name}: {error}")
        except MemscopeError as error:
            return _result(tool, *self._encoder.encode({"success": False, **error.fields()}))

    def close(self) -> None:
        """Stop what is running, then detach on the thread that attached."""
        for token in self._running:
            token.cancel()
        self._scan_threads.shutdown(cancel_futures=True)
        self._session_thread.submit(self._app.close).result()
        self._session_thread.shutdown()

    async def _run_in_background(
        self, tool: Tool, arguments: dict[str, Any], logged: dict[str, Any], send_progress: ProgressSender | None
    ) -> types.CallToolResult:
        token = Token(wants_progress=send_progress is not None)
        threads = self._scan_threads if tool.strict else self._session_thread
        future = asyncio.wrap_future(threads.submit(self._run, tool, arguments, logged, token))
        self._running.add(token)
        try:
            sent = -1.0
            while not future.done():
                await asyncio.wait([future], timeout=_PROGRESS_POLL_SECONDS if send_progress else None)
                if send_progress and (progress := token.progress) and progress.done > sent:
                    sent = progress.done
                    await send_progress(*progress)
            return future.result()
        finally:
            # On cancellation, this keeps a queued call from starting and stops a running one.
            future.cancel()
            token.cancel()
            self._running.discard(token)

    def _run(self, tool: Tool, arguments: dict[str, Any], logged: dict[str, Any], token: Token) -> types.CallToolResult:
        started = time.perf_counter()
        try:
            reply, text = self._encoder.encode(tool.run(Call(self._app, token), **arguments))
        except BadArgumentsError:
            raise
        except MemscopeError as error:
            reply, text = self._encoder.encode({"success": False, **error.fields()})
        except Exception as error:
            logger.exception("The tool %s failed.", tool.name)
            code = Code.INTERNAL_SCAN_ERROR if tool.strict else Code.INTERNAL_ERROR
            failure = MemscopeError(code, f"An unexpected failure in the server: {type(error).__name__}: {error}")
            reply, text = self._encoder.encode({"success": False, **failure.fields()})
        session = self._app.session
        process = session.label if session.current else None
        self._log.record(tool.name, logged, reply, time.perf_counter() - started, process)
        return _result(tool, reply, text)


def _result(tool: Tool, reply: Reply, text: str) -> types.CallToolResult:
    content: list[types.ContentBlock] = [types.TextContent(type="text", text=text)]
    if tool.strict:
        return types.CallToolResult(content=content, structured_content=reply, is_error=False)
    return types.CallToolResult(content=content, is_error=False)


def _plain_error(text: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(type="text", text=text)], is_error=True)
