"""The demo's client."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
from typing import Any

from mcp import Client, StdioServerParameters, types

from memscope_mcp.demo import game
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.settings import MIB


def run_demo() -> int:
    command = [sys.executable, "-m", game.__name__]
    with (
        tempfile.TemporaryDirectory(prefix="memscope-demo-") as home,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as child,
    ):
        if failure := asyncio.run(_connect_and_tour(child, home)):
            raise failure
    return 0


async def _connect_and_tour(child: "subprocess.Popen[str]", home: str) -> MemscopeError | None:
    environment = {**os.environ, "MEMSCOPE_HOME": home}
    server = StdioServerParameters(command=sys.executable, args=["-m", "memscope_mcp"], env=environment)
    async with Client(server) as client:
        try:
            await _tour(client, child)
        except MemscopeError as error:
            return error  # raised inside the client's task group, it would come out wrapped in a traceback
    return None


async def _tour(client: Client, child: "subprocess.Popen[str]") -> None:
    assert child.stdin and child.stdout
    pid, tag = child.stdout.readline().strip().split(maxsplit=1)
    print(
        f"\nA small game runs as pid {pid}. Somewhere in its {game.HEAP_SIZE // MIB} MiB heap is a world, tagged {tag}."
    )

    reply = await _call(client, "1. Attach", "attach", pid=int(pid))
    print(f"   {reply['process']}, with {reply['total_modules']} modules")

    pattern = f"{tag[:11]} ?? ?? {tag[18:]}"
    reply = await _call(
        client, "2. Scan all memory", "scan", pattern=pattern, scope={"kind": "process"}, diagnostics=True
    )
    if reply["returned_count"] != 1:
        raise MemscopeError(Code.INTERNAL_ERROR, f"The scan should have one hit, not {reply['returned_count']}.")
    world = reply["matches"][0]["address"]
    size, seconds = reply["diagnostics"]["unique_bytes_examined"] / MIB, reply["diagnostics"]["duration_ms"] / 1000
    print(f"   one hit, at {world}: {size:.0f} MiB in {seconds:.3f} s ({size / seconds:,.0f} MiB/s)")

    offsets = [hex(offset) for offset in (game.TEAM_POINTER, game.PLAYER_POINTER, game.HEALTH)]
    reply = await _call(
        client, "3. Follow world -> team -> player", "chain", base=world, offsets=offsets, read_final="int32"
    )
    health = reply["final_value"]
    print(f"   health is {health}, at {reply['final_address']}")

    player = f"[[{world}+{offsets[0]}]+{offsets[1]}]"
    reply = await _call(client, "4. Read the player's name", "read", address=player, type_name="cstring")
    print(f"   {reply['value']}")

    print(file=child.stdin)
    if (own_answer := int(child.stdout.readline())) != health:
        raise MemscopeError(Code.INTERNAL_ERROR, f"The game says that its health is {own_answer}, not {health}.")
    print(f"\nThe game agrees: its health is {own_answer}.")


async def _call(client: Client, title: str, tool: str, **arguments: Any) -> Any:
    print(f"\n{title}\n   {tool} {json.dumps(arguments)}")
    result = await client.call_tool(tool, arguments)
    block = result.content[0]
    assert isinstance(block, types.TextContent)
    reply = json.loads(block.text)
    if not reply["success"]:
        raise MemscopeError(Code(reply["error"]), f"{tool} failed with {reply['error']}: {reply['detail']}")
    return reply
