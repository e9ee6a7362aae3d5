"""Starts the C# programs of tests/programs/managed, and a server that has the mono plugin."""

import subprocess

from memscope_mcp.plugins import bundled
from tests.support.child import PROGRAMS, Child
from tests.support.client import Server
from tests.support.cores import on_all_cores

MANAGED = PROGRAMS / "managed"
RUNTIMES = ("mono-sgen", "mono-boehm")


def server_with_mono(home, *flags):
    bundled.install("mono", home / "plugins", force=True)
    return Server(home, *flags)


class Managed(Child):
    """A program that prints its pid in decimal, and then answers each line with one."""

    def __init__(self, program="Game", runtime="mono-sgen", environment=None):
        command = [runtime, MANAGED / f"{program}.exe"]
        with on_all_cores():
            self.process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.pid = int(self.answer())

    def ask(self, *words):
        self.process.stdin.write(f"{' '.join(map(str, words))}\n".encode())
        self.process.stdin.flush()
        return self.answer()
