"""A server process behind the official MCP client, called synchronously."""

import asyncio
import json
import os
import secrets
import sys
import tempfile
from contextlib import ExitStack

from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client

from memscope_mcp.backends import native_host
from memscope_mcp.server.serve import keep_awake

SERVER = ("-m", "memscope_mcp")


def strict_json(text):
    def refuse(token):
        raise ValueError(f"{token} is not JSON")

    return json.loads(text, parse_constant=refuse)


class Server:
    def __init__(self, home, *flags, env=None, command=SERVER):
        self.home = home
        self._stack = ExitStack()
        self._stderr = self._stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace"))  # noqa: SIM115
        self._tag = secrets.token_hex(8)  # -X ignores it, and it tells this server's command line from all others
        environment = {**os.environ, "MEMSCOPE_HOME": str(home), **(env or {})}
        parameters = StdioServerParameters(
            command=sys.executable, args=["-X", self._tag, *command, *flags], env=environment
        )
        self.portal = self._stack.enter_context(start_blocking_portal())
        self.portal.call(lambda: keep_awake(asyncio.get_running_loop()))
        client = Client(stdio_client(parameters, self._stderr))
        self.client = self._stack.enter_context(self.portal.wrap_async_context_manager(client))
        self.tools()  # as every client does, whereupon the server loads the rest of itself
        self.tools()  # which is answered after that

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def pid(self):
        host = native_host()
        tagged = [process for process in host.processes() if self._tag in (host.command_line(process.pid) or "")]
        # On Windows, a virtual environment's python.exe only starts the real one.
        (pid,) = {process.pid for process in tagged} - {process.parent_pid for process in tagged}
        return pid

    def stderr(self):
        self._stderr.seek(0)
        return self._stderr.read()

    def tools(self):
        return self.portal.call(self.client.list_tools).tools

    def result(self, tool, /, **arguments):
        return self.portal.call(self.client.call_tool, tool, arguments)

    def call(self, tool, /, **arguments):
        result = self.result(tool, **arguments)
        (block,) = result.content
        reply = strict_json(block.text)
        assert result.is_error is (reply.get("success") is False), reply
        return reply

    def ok(self, tool, /, **arguments):
        reply = self.call(tool, **arguments)
        assert reply["success"] is True, reply
        return reply

    def fails(self, code, tool, /, **arguments):
        reply = self.call(tool, **arguments)
        assert (reply["success"], reply.get("error")) == (False, code), reply
        assert reply["detail"]
        assert "Traceback" not in reply["detail"]
        return reply

    def read(self, address, type_name, **arguments):
        return self.ok("read", address=address, type_name=type_name, **arguments)["value"]

    def lua(self, script, **arguments):
        """What the script returns. No function may have failed in it."""
        reply = self.ok("lua", script=script, **arguments)
        assert "warnings" not in reply, reply
        return reply["results"].get("return")

    def lua_failure(self, code, call):
        """The error table of a function that returns nil and one."""
        value, error = self.ok("lua", script=f"return {call}")["results"]["return"]
        assert (value, error["error"]) == (None, code), error
        return error

    def hits(self, pattern, start, size, **arguments):
        """The offsets from `start` of every hit, over all pages of a complete scan."""
        reply = self.ok("scan", pattern=pattern, scope=span(start, size), **arguments)
        found = addresses(reply)
        while reply["next_cursor"]:
            reply = self.ok("scan", cursor=reply["next_cursor"], limit=500)
            found += addresses(reply)
        assert reply["status"] == {"termination": "scope_exhausted", "read_gaps_detected": False}
        return [address - start for address in found]


def span(start, size, **filters):
    return {"kind": "range", "start": hex(start), "end_exclusive": hex(start + size), "filters": filters}


def addresses(reply):
    return [int(hit["address"], 16) for hit in reply["matches"]]


def upper_hex(value):
    return f"0x{value:X}"


def in_heap(address):
    """How a row gives an address outside all modules."""
    return {"address": address, "at": upper_hex(address)}


def lua_list(items):
    return "{" + ", ".join(map(repr, items)) + "}"


def lua_scope(start, size):
    return f'scope = {{kind = "range", start = {start}, end_exclusive = {start + size}}}'
