"""The manual's examples run against real processes, and its links lead somewhere."""

import json
import re
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.child import WINDOWS, Child
from tests.support.client import Server
from tests.support.manual import PAGES, ROOT, examples
from tests.support.marks import needs_x64
from tests.support.plugins import write_file
from tests.support.workloads import Workloads

ADDRESS = re.compile(r"0x(?:1D4A0C7E01C|7F4FC3083CD0)")
PATH = "[[[game.exe+0x16058]+0x150]+0x18]+0x1C"
# In tests/lua/test_manual.py, tests/bundled and tests/types
RUN_ELSEWHERE = {"lua-reference.md", "lua-others.md", "netcap.md", "il2cpp.md", "types.md"}
RUN_HERE = {
    "README.md",
    "getting-started.md",
    "lua.md",
    "values.md",
    "code.md",
    "calls-and-hooks.md",
    "dumps.md",
    "stacks.md",
}


class Reader:
    """Types the examples, with this run's names and addresses in place of theirs."""

    def __init__(self, server, child):
        self.server = server
        self.start(child, seed=1)

    def start(self, child, seed):
        self.child, self.health = child, child.do("world", b=seed)
        self.server.ok("attach", pid=child.pid)

    def show(self, health=None):
        if health is not None:
            self.child.poke(self.health, struct.pack("<i", health))
        return struct.unpack("<i", self.child.peek(self.health, 4))[0]

    def own(self, text):
        text = ADDRESS.sub(hex(self.health), text.replace(PATH, "[[[game.exe!the_world]+0x150]+0x18]+0x1C"))
        return text.replace("game.exe", self.child.name)

    def run(self, text):
        return self.server.lua(self.own(text))

    def value(self, line):
        return self.run(line if line.startswith("return") else f"return {line}")


@pytest.fixture
def reader(tmp_path, child):
    """With a new server, since the examples count on the first numbers."""
    with Server(tmp_path) as server:
        yield Reader(server, child)


def lines(example):
    return [line for line in example.splitlines() if not line.lstrip().startswith("--")]


def test_every_page_with_examples_has_a_test():
    assert {page.name for page in PAGES if examples(page.name)} == RUN_HERE | RUN_ELSEWHERE


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`\n]+`(?!\])", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for name, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", prose)):
        text = (page.parent / name if name else page).read_text(encoding="utf-8")
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
    assert page.name == "README.md" or f"docs/{page.name}" in (ROOT / "README.md").read_text(encoding="utf-8")


def test_getting_started_with_the_readmes_configuration(tmp_path):
    (configuration,) = examples("README.md", "json")
    flags = json.loads(configuration)["mcpServers"]["memscope"]["args"]
    scan, refine, freeze, undo = lines(*examples("getting-started.md"))
    command = [sys.executable, "-m", "memscope_mcp", "demo", "--play"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, bufsize=1, **pipes) as game, Server(tmp_path, *flags) as server:

        def typed(text):
            print(text, file=game.stdin)
            return game.stdout.readline().strip()

        server.ok("attach", pid=int(re.search(r"pid (\d+)", game.stdout.readline())[1]))
        assert "731" in game.stdout.readline()
        server.lua(scan)
        assert ("number" in typed("ouch"), typed(31)) == (True, "Health: 700")
        found, health = server.lua(refine), 700
        while found["count"] > 1:
            health -= 1
            assert typed(1) == f"Health: {health}"
            found = server.lua(f"return refineScan({found['set']}, {health})")
        server.lua(freeze.replace("(2)", f"({found['set']})"))
        assert typed(50) == "Health: 999" or typed(0) == "Health: 999"  # on a busy machine, a frame later
        server.lua(undo)
        assert typed(0) == f"Health: {health}"


@pytest.mark.parametrize("page", ["README.md", "values.md"])
def test_from_a_value_to_a_frozen_path(reader, page):
    scan, refine, paths, narrow, freeze, *undo = lines("".join(examples(page)))
    assert reader.value(scan)["set"] == 1
    reader.show(700)
    assert [row["address"] for row in reader.value(refine)["sample"]] == [reader.health]
    reader.value(paths)
    with Child() as restarted:
        reader.start(restarted, seed=2)
        assert reader.value(narrow)["sample"][0]["path"].endswith(PATH[PATH.index("]") :])
        reader.value(freeze)
        assert reader.show() == 999
        assert reader.value(*undo or ["undoChanges()"])["restored"] == 1
        assert reader.show() == 731


@needs_x64
def test_the_readmes_exchanges(reader):
    opener = "msvcrt.dll!_open" if WINDOWS else "libc.so.6!open"
    text = reader.own("".join(examples("README.md", "text"))).replace("libc.so.6!open", opener)
    read, trace, events = re.findall(r"^> (\w+) (.*)\n< (.*)", text, re.MULTILINE)

    def call(tool, arguments, _):
        return reader.server.ok(tool, **json.loads(arguments))

    assert call(*read) == {**json.loads(read[2]), "address": f"0x{reader.health:X}"}
    assert call(*trace) == json.loads(trace[2])
    name = reader.child.place(b"save.dat\0")
    reader.run(f"callFunction('{opener}', {{args = {{{name}, 0}}}})")
    assert [row["args"] for row in call(*events)["results"]["return"]] == [["save.dat", 0]]


def test_the_tools_session(reader):
    text = f"0x{reader.child.place(b'hello, world'):X}"
    session = examples("tools.md", "text")[0].replace("0x7F04A65AA9F3", text).replace(", ...", "")
    _, *calls = re.findall(r"^> (\w+) (.*)\n< (.*)", session, re.MULTILINE)  # the reader has attached already
    assert [tool for tool, _, _ in calls] == ["scan", "read", "write"]
    for tool, arguments, shortened in calls:
        reply, shown = reader.server.ok(tool, **json.loads(arguments)), json.loads(shortened)
        for match in shown.pop("matches", []):
            assert match["address"] in [found["address"] for found in reply["matches"]]
        assert shown.items() <= reply.items()


def test_lua_scripts(reader):
    typed, saved = examples("lua.md")
    reader.child.poke(reader.child.own_symbol("current_player"), struct.pack("<Q", reader.health))
    assert reader.server.lua(reader.own(typed)) == [1, 2]
    write_file(reader.server.home / "scripts" / reader.child.name / "heal.lua", reader.own(saved))
    reader.server.ok("scripts", action="run", name="heal", args={"health": 500})
    assert reader.show() == 500


@needs_x64
def test_the_worked_script_on_a_ring_laid_out_as_dooms(reader):
    (example,) = examples("lua.md", "text")
    script, reply = example.split("-->")
    objects = [(1, 100), (1, 60), (2, 5), (1, 1000)]  # update functions and healths: player, monster, door, lamp
    places = [reader.child.place(bytes(0xA8)) for _ in objects]
    for place, following, (update, health) in zip(places, places[1:] + places[:1], objects, strict=True):
        reader.child.poke(place, struct.pack("<8xQQ140xi", following, update, health))
    root = reader.child.place(struct.pack("<Q", places[0]))
    shown = json.loads(reply.replace(", ...", "").replace("0x7FFA6D0692A0", f"0x{places[1]:X}").replace('"73', '"1'))
    assert reader.server.ok("lua", script=script.replace("chocolate-doom+0x14DDE0", hex(root))) == shown


@needs_x64
def test_code(reader):
    watching, source, finding = examples("code.md")
    assert reader.value(lines(source)[0].replace("fight+0x2A", "hurt_player"))["file"].endswith("target.c")
    watch, read, stop = lines(watching)
    assert reader.value(watch) == 1
    reader.run(f"callFunction('game.exe!hurt_player', {{args = {{{reader.health}, 31}}}})")
    ((row,), _) = reader.value(read), reader.value(stop)
    assert (row["at"].startswith(reader.own("game.exe!hurt_player")), row["value"]) == (True, 700)
    assert reader.run(f"local signature = makeSignature({row['address']})\n{finding}") == row["address"]


@needs_x64
def test_calls_and_hooks(reader):
    trace, read, many, retry, where, count, hook, call = examples("calls-and-hooks.md")
    reader.run(trace)
    reader.run(f"callFunction('game.exe!hurt_player', {{args = {{{reader.health}, 31}}}})")
    assert [(row["args"], row["result"]) for row in reader.run(read)["rows"]] == [([reader.health, 31], 700)]
    hurt = f"callFunction('game.exe!hurt_player', {{args = {{{reader.health}, 1}}}})"
    many = many.replace("lookupKey*", "hurt_player").replace("redis-server", "game.exe").replace("-- later", hurt)
    reader.run("stopEvents(id)")
    assert [(row["name"], row["count"]) for row in reader.run(many)] == [(reader.own("game.exe!hurt_player"), 1)]
    script = (
        f"stopEvents(id) names = {{'game.exe!nothing', 'game.exe!hurt_player'}}\n{retry}return {{#names, id ~= nil}}"
    )
    assert reader.server.ok("lua", script=reader.own(script))["results"]["return"] == [1, True]
    look_up = str(Workloads(reader.child)["mix"])
    key = reader.child.place(struct.pack("<QQ", 0, reader.child.place(b"user:42\0")))
    ask = f"executeCode({look_up}, 0, 0) executeCode({look_up}, 0, {key})"
    start, later = lines(where.replace('"redis-server!lookupKey"', look_up))
    assert [row["args"] for row in reader.run(f"{start} {ask} {later}")["rows"]] == [[0, "user:42"]]
    rows = reader.run(count.replace('"redis-server!lookupKey"', look_up).replace("-- later", ask))
    assert sum(row["count"] for row in rows) == 2
    start, later = hook.replace("libc.so.6!read", "msvcrt.dll!_read" if WINDOWS else "libc.so.6!read").split("-- later")
    reader.run(start)
    reader.show(), reader.show()  # the first ends a read that began before the hook
    assert bytes(reader.run(later)[0]["data"]).startswith(b"peek")
    assert reader.run(call.replace('"game.exe!halve"', str(Workloads(reader.child)["halve"]))) == 0.75


@needs_x64
def test_dumps(reader, tmp_path):
    (example,) = examples("dumps.md")
    first, second = lines(re.sub(r'"(run\d\.dmp)"', lambda name: f"[[{Path(tmp_path, name[1])}]]", example))
    first = reader.own(first)
    reader.run(f"saveDump([[{tmp_path / 'run1.dmp'}]])")
    with Child() as restarted:
        reader.start(restarted, seed=2)
        reader.show(512)
        reader.run(f"saveDump([[{tmp_path / 'run2.dmp'}]])")
    assert reader.run(f"{first}\n{second}")["sample"][0]["address"] == reader.health


def test_a_threads_state_and_registers(reader):
    (example,) = examples("stacks.md")
    thread = reader.run(example)
    assert thread["at"] and {"rip", "rsp", "eflags"} <= set(thread["registers"])
