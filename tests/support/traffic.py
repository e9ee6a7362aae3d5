"""Drives tests/programs/traffic.py, and servers with the bundled plugins."""

import json
import subprocess
import sys
from pathlib import Path

from memscope_mcp.plugins.bundled import SUMMARIES, install
from tests.support.child import WINDOWS
from tests.support.client import Server

BODY = bytes(range(256)) * 200
ALL_HOOKS = 'hooks = {"send", "recv", "WSASend", "WSARecv", "sendto", "recvfrom"},' if WINDOWS else ""
READ_ALL = """packets = {}
    repeat
      local batch = readPackets(5000)
      table.move(batch, 1, #batch, #packets + 1, packets)
    until captureStats().entries_pending == 0 """


def bundled_server(home, *flags, **options):
    for name in SUMMARIES:
        install(name, home / "plugins", force=True)
    return Server(home, *flags, **options)


class Talker:
    def __init__(self):
        program = Path(__file__).parents[1] / "programs" / "traffic.py"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([sys.executable, "-P", program], text=True, **pipes)
        self.pid = int(self._process.stdout.readline())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.__exit__(None, None, None)

    def do(self, line):
        print(line, file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


def stream(server, socket, direction):
    """Through hex, since a byte table would not fit a reply."""
    server.lua(f"whole = getStream({socket}, '{direction}') assert(not whole.gap)")
    part = """local t = {}
        for i = FROM, math.min(FROM + 19999, whole.length) do t[#t + 1] = ("%02x"):format(whole.data[i]) end"""
    starts = range(1, server.lua("return whole.length") + 1, 20000)
    return bytes.fromhex("".join(server.lua(f"local FROM = {at} {part} return table.concat(t)") for at in starts))
