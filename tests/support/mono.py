"""Starts the C# programs of tests/programs/managed, and a server that has the mono plugin."""

import subprocess
from pathlib import Path

from memscope_mcp.plugins import bundled
from tests.support.child import PROGRAMS, Child
from tests.support.client import Server
from tests.support.cores import on_all_cores
from tests.support.freezing import wait_until

MANAGED = PROGRAMS / "managed"
RUNTIMES = ("mono-sgen", "mono-boehm")
_READ_INPUT, _PAUSE = "0 0x0 ", "34 "  # as /proc shows these system calls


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


class Fight(Managed):
    """It is at rest: four threads have reached `pause`, and the main one reads its input."""

    def __init__(self, runtime="mono-sgen", environment=None):
        super().__init__("Fight", runtime, environment)
        for line in self.ask("stacks").split(";")[1:]:
            self._await_call(line.split()[0], _PAUSE)
        self.await_rest()

    def await_rest(self):
        self._await_call(self.pid, _READ_INPUT)

    def _await_call(self, tid, call):
        wait_until(lambda: Path(f"/proc/{self.pid}/task/{tid}/syscall").read_text().startswith(call))


# Takes lines of a name, a kind, a size, and pairs of a field and its offset, its value or the word `static`.
_COMPARE = r"""
local differences = {}
for line in lines:gmatch("[^\n]+") do
  local word = line:gmatch("[^\t]+")
  local name, kind, size = word(), word(), tonumber(word())
  local found, missing = assert(getType("mono!" .. name .. "@mscorlib")), kind == "class" and 0 or header
  local function compare(what, ours, theirs)
    if ours ~= theirs then differences[#differences + 1] = {name, what, tostring(ours), tostring(theirs)} end
  end
  compare("kind", found.kind, kind)
  compare("size", found.size + missing, size)
  local own, statics = found.values or {}, {}
  for _, field in ipairs(found.fields or {}) do
    if field.static then statics[field.name] = "static"
    elseif not field.base then own[field.name] = field.offset + missing end
  end
  for field in word do
    local fact, key = word(), field:match("^<([%w_]+)>k__BackingField$") or field
    if field ~= "value__" then compare(key, own[key] or statics[key], math.tointeger(fact) or fact) end
    own[key] = nil
  end
  compare("another field", next(own), nil)
end
return differences
"""


def compare_with_reflection(server, game, folder, header=16):
    """Hold each class of mscorlib to what `Game` finds out from within, and return how many there are."""
    game.ask("Describe", folder / "classes.txt")
    lines = (folder / "classes.txt").read_text()
    differences = server.lua(f"local header, lines = {header}, [==[{lines}]==] {_COMPARE}", timeout=100)
    assert not differences, differences
    return lines.count("\n")
