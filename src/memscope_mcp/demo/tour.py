"""The demo's client."""

import asyncio
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mcp import Client, StdioServerParameters, types

from memscope_mcp.demo import game
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.settings import MIB

_FROZEN_AT = 999
_PATIENCE_SECONDS = 10


class _Game:
    def __init__(self, process: "subprocess.Popen[str]") -> None:
        assert process.stdin and process.stdout
        self._input, self._output = process.stdin, process.stdout
        self.pid = int(self._output.readline())

    def health_after(self, damage: int) -> int:
        print(damage, file=self._input)
        return int(self._output.readline())


@contextmanager
def _started_game() -> Iterator[_Game]:
    command = [sys.executable, "-P", "-m", game.__name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as process:
        yield _Game(process)


def run_demo() -> int:
    # The server makes the folder. TemporaryDirectory would try for ever where Windows refuses that.
    home = Path(tempfile.gettempdir(), f"memscope-demo-{secrets.token_hex(8)}")
    try:
        for day in (_first_day, _next_day):
            if failure := asyncio.run(_with_a_server(str(home), day)):
                raise failure
    finally:
        shutil.rmtree(home, ignore_errors=True)
    return 0


async def _with_a_server(home: str, work: Callable[[Client], Awaitable[None]]) -> MemscopeError | None:
    environment = {**os.environ, "MEMSCOPE_HOME": home}
    server = StdioServerParameters(command=sys.executable, args=["-P", "-m", "memscope_mcp"], env=environment)
    async with Client(server) as client:
        try:
            await work(client)
        except MemscopeError as error:
            return error  # raised inside the client's task group, it would come out wrapped in a traceback
    return None


async def _first_day(client: Client) -> None:
    with _started_game() as first_run:
        await _find(client, first_run)
    with _started_game() as second_run:
        path = await _change(client, second_run)
        print("\nGive the finding a name.")
        await _lua(client, f'defineName("health", {json.dumps(path, ensure_ascii=False)}, {{type = "int32"}})')


async def _next_day(client: Client) -> None:
    with _started_game() as run:
        print(
            f"\nBoth the server and the game are started again, and the game shows {(health := run.health_after(8))}."
        )
        project = (await _call(client, "attach", pid=run.pid))["project"]
        print(f"   its project has the name {', '.join(project['names'])}")
        value = (await _call(client, "read", address="$health"))["value"]
        print(f"   {value}")
        _expect(value, health, "the named health")
        await _call(client, "write", address="$health", value=game.FULL_HEALTH)
        _expect(health := run.health_after(0), game.FULL_HEALTH, "the written health")
        print(f"\nWith no scan, the name has healed the player to {health}.")


async def _find(client: Client, run: _Game) -> None:
    print(f"\nA small game with a {game.HEAP_SIZE // MIB} MiB heap shows a health of {game.FULL_HEALTH}.")
    await _call(client, "attach", pid=run.pid)
    found = await _lua(client, f"scanValue({game.FULL_HEALTH})")
    print(f"   {found['count']} addresses hold that number")
    # The game keeps copies of what it has just shown, but not of what it showed before that.
    for damage in (31, 50, 25, 70):
        print(f"\nThe player is hit, and the game shows {(health := run.health_after(damage))}.")
        found = await _lua(client, f'refineScan({found["set"]}, "eq", {health})')
        print(f"   {found['count']} left: {', '.join(row['at'] for row in found['sample'])}")
        if found["count"] == 1:
            break
    _expect(found["count"], 1, "the number of addresses")
    print("\nThat address will be another in the next run, so look for ways to it.")
    paths = await _lua(client, f'scanPointerPaths({found["sample"][0]["at"]}, {{save = "health"}})')
    print(f"   {paths['count']:,} paths, saved")


async def _change(client: Client, run: _Game) -> str:
    print(f"\nThe game is started again, and shows {game.FULL_HEALTH}.")
    await _call(client, "attach", pid=run.pid)
    paths = await _lua(client, f'filterPointerPaths("health", {{value = {game.FULL_HEALTH}, type = "int32"}})')
    _expect(paths["count"] > 0, True, "whether a path survives")
    path: str = paths["sample"][0]["path"]
    print(f"   {paths['count']:,} still lead there; the likeliest is {path}")
    name = await _call(client, "read", address=f"{path}+4", type_name="cstring")
    print(f"   {name['value']}")

    print(f"\nFreeze the health at {_FROZEN_AT}.")
    await _lua(client, f'freezeValue({json.dumps(path, ensure_ascii=False)}, "int32", {_FROZEN_AT})')
    run.health_after(500)
    give_up = time.monotonic() + _PATIENCE_SECONDS
    while (health := run.health_after(0)) != _FROZEN_AT and time.monotonic() < give_up:
        await asyncio.sleep(0.05)
    _expect(health, _FROZEN_AT, "the frozen health")
    print(f"   the player is hit for 500, and stays at {health}")

    print("\nPut everything back.")
    undone = await _lua(client, "undoChanges()")
    print(f"   {undone['restored']} restored, {len(undone['conflicts'])} conflicts")
    _expect(health := run.health_after(0), game.FULL_HEALTH, "the restored health")
    print(f"\nThe game agrees: its health is back at {health}.")
    return path


def _expect(actual: object, expected: object, what: str) -> None:
    if actual != expected:
        raise MemscopeError(Code.INTERNAL_ERROR, f"The demo expected {expected} for {what}, not {actual}.")


async def _lua(client: Client, expression: str) -> Any:
    print(f"   > lua: return {expression}")
    reply = await _reply(client, "lua", {"script": f"return {expression}"})
    if "warnings" in reply:
        raise MemscopeError(Code.EXECUTION_ERROR, reply["warnings"]["reasons"][0])
    return reply["results"]["return"]


async def _call(client: Client, tool: str, **arguments: Any) -> Any:
    print(f"   > {tool}: {json.dumps(arguments)}")
    return await _reply(client, tool, arguments)


async def _reply(client: Client, tool: str, arguments: dict[str, Any]) -> Any:
    block = (await client.call_tool(tool, arguments)).content[0]
    assert isinstance(block, types.TextContent)
    reply = json.loads(block.text)
    if not reply["success"]:
        raise MemscopeError(Code(reply["error"]), f"{tool} failed with {reply['error']}: {reply['detail']}")
    return reply
