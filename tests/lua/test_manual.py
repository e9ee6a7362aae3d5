"""Every example and recipe of `help` runs against a real process, and the reference page shows them."""

import secrets
import struct

import pytest

from devtools.reference import declarations_with, pages
from memscope_mcp.extensions.jobs import JOBS
from memscope_mcp.extensions.manual import ALL_TOPICS
from memscope_mcp.lua.declaration import Fails
from tests.conftest import remove_projects
from tests.support.child import ENGINE, FIELDS, TARGET, Child, copy_as
from tests.support.dump_files import MODULE, exception, minidump
from tests.support.workloads import Workloads

DECLARATIONS = [row for _, declarations in declarations_with().values() for row in declarations]
_FAULT = exception(0xC0000005, MODULE, (1, 0x45), rip=MODULE, rax=0x45)
CRASH = minidump([(MODULE, bytes.fromhex("89 08 C3"))], exception=_FAULT)
# 3 is OPEN_EXISTING; Linux reads only the first two arguments.
OPEN_A_FILE = """callFunction(open, {args = {"absent.sav", 0, 0, 0, 3, 0, 0},
  types = {path_type, "int32", "int32", "ptr", "int32", "int32", "ptr"}})"""
FITS = """
local function fits(actual, expected)
  if type(expected) ~= "table" or type(actual) ~= "table" then return actual == expected end
  for key, value in pairs(expected) do
    if not fits(actual[key], value) then return false end
  end
  return #actual == #expected and (next(expected) == nil) == (next(actual) == nil)
end
"""


class Game:
    def __init__(self, server, child):
        self.server, self.child = server, child
        self.player = player = child.map()
        fields = (731, 1.5, player + 0x10, b"Alice", "Chief".encode("utf-16-le"), *range(1, 17), 2.5)
        self.bytes = struct.pack("<ifQ16s16s16fd", *fields)
        child.poke(child.own_symbol("current_player"), struct.pack("<Q", player))

    def run(self, script):
        if "engine.dll" in script:
            with Child(self.child.path) as child:
                child.do("load", text=str(ENGINE))
                return Game(self.server, child)._run(script.replace("engine.dll", ENGINE.name))
        if "arena.dll" in script:
            with Child(self.child.path) as child:
                Workloads(child, FIELDS).run("new_world")
                return Game(self.server, child)._run(script.replace("arena.dll", FIELDS.name))
        if "Changes(" in script:  # the journal has the other examples' writes
            with Child(self.child.path) as child:
                return Game(self.server, child)._run(script)
        if "server_socket" not in script:
            return self._run(script)
        # In a process of its own: the libraries that sockets need hold numbers that look like pointers to the player.
        with Child(self.child.path) as child:
            socket = Workloads(child).run("listen_on_loopback", 4)
            child.poke(child.own_symbol("server_socket"), struct.pack("<Q", socket))
            return Game(self.server, child)._run(script)

    def _run(self, script):
        self.child.poke(self.player, self.bytes)
        remove_projects(self.server.home)
        self.server.ok("attach", pid=self.child.pid)
        script = script.replace("1234)", f"{self.child.pid})").replace(" 1234", f" {self.child.pid}")
        script = script.replace("game.exe", self.child.name).replace("GAME.EXE", self.child.name.upper())
        for name in ("game.dmp", "game.CT"):
            script = script.replace(name, (self.child.path.parent / f"{secrets.token_hex(4)}{name}").as_posix())
        if '"crash.dmp"' in script:
            (dump := self.child.path.parent / f"{secrets.token_hex(4)}.dmp").write_bytes(CRASH)
            script = script.replace("crash.dmp", dump.as_posix())
        return self.server.lua(f"local player = {self.player}\n{script}")


@pytest.fixture(scope="module")
def game(shared_server, tmp_path_factory):
    # A name of its own, because the examples attach by name.
    folder = tmp_path_factory.mktemp("game")
    with Child(copy_as(TARGET, folder / f"g{id(folder):x}.exe")) as child:
        yield Game(shared_server, child)


def rows_without_at(value):
    """A number in JSON is decimal, so each address needs its text beside it."""
    if isinstance(value, list):
        return [row for part in value for row in rows_without_at(part)]
    if not isinstance(value, dict):
        return []
    own = [value] if isinstance(value.get("address"), int) and "at" not in value else []
    return own + rows_without_at(list(value.values()))


@pytest.mark.parametrize("declaration", DECLARATIONS, ids=lambda row: row.names[0])
def test_example(game, declaration):
    *statements, last = declaration.example.splitlines()
    expression, _, expected = last.partition(" --> ")
    assert f"{declaration.names[0]}(" in declaration.example
    assert declaration.description.endswith((".", '."'))
    check = f"fits(actual, {expected})" if expected else "actual ~= nil"
    for alias in declaration.names:
        script = "\n".join([FITS, *statements, f"local actual = {expression}", f"return {{{check}, actual}}"])
        verdict = game.run(script.replace(f"{declaration.names[0]}(", f"{alias}("))
        assert verdict[0] is True, verdict
        assert not rows_without_at(verdict)


RECIPE_RESULTS = {
    "reading": lambda result, _: (result["health"], result["speed"], result["undone"]["restored"]) == (831, 1.5, 1),
    "searching": lambda result, name: result == [f"{name}!current_player"],
    "calling": lambda result, _: result == 42,
    "general": lambda result, _: result["magic"] in ("4D 5A", "7F 45") and result["size"] > 0,
    "memory": lambda result, _: result == {"name": "Alice", "health": 831, "speed": 1.5},
    "module_scan": lambda result, name: (
        [(row["health"], row["pointer"].split("+")[0]) for row in result] == [(731, name)]
    ),
    "execution": lambda result, _: result == "Alice has 731 health",
    "hooking": lambda result, _: [(row["args"], row["result"]) for row in result["rows"]] == [([40, 2], 42)],
    "network": lambda result, _: result.startswith("127.0.0.1:"),
    "process": lambda result, name: result["path"].endswith(name) and result["threads"] > 0 < result["private_kib"],
    "values": lambda result, name: (
        result["path"].startswith(f"[{name}+") and (result["frozen"], result["undone"]["restored"]) == (999, 2)
    ),
    "code": lambda result, name: (
        result["writer"].startswith(f"{name}!hurt_player")
        and result["code"][-1].endswith("ret")
        and result["signature"]
    ),
    "objects": lambda result, _: (result["class"], result["fields"][1]["value"]) == ("game::Enemy", 731),
    "types": lambda result, _: (result["player"]["health"], result["after_health"]) == (900, "World.players[2].speed"),
    "hang": lambda result, name: (
        not result["deadlocks"] and any(f"{name}!main" in str(group["frames"]) for group in result["groups"])
    ),
    "crash": lambda result, _: (result["instruction"], result["registers"]["rax"]) == ("mov [rax], ecx", "0x45"),
    "callers": lambda result, name: (
        result["damage"] == 31 and result["writer"].startswith(f"{name}!hurt_player") and result["callers"]
    ),
    "dumps": lambda result, name: result["path"].startswith(f"[{name}+"),
    "projects": lambda result, _: (result[0]["value"]["health"], result[2]["name"]) == (1000, "hurt"),
    "patches": lambda result, _: (result["state"], result["changed"], result["writes"][:2]) == ("on", True, "90"),
    "files": lambda result, _: [(row["path"], row["result"]) for row in result] == [("absent.sav", -1)],
    "strings": lambda result, name: any(
        row["at"].startswith(f"{name}!describe_player") and row["string"] == "%s has %d health" for row in result
    ),
    "addresses": lambda result, _: (result["value"], result["name"]) == (731, "Alice"),
    "scripts": lambda result, _: result == 1000,
}


@pytest.mark.parametrize("topic", ALL_TOPICS)
def test_recipe(game, topic):
    recipe = game.server.lua(f"return help('{topic}')").partition("Recipe:\n")[2]
    result = game.run(recipe.replace("-- Let the program open its files.", f"{OPEN_A_FILE} --"))
    assert RECIPE_RESULTS[topic](result, game.child.name), result


def test_the_instructions_lead_to_every_function(shared_server):
    assert "return help()" in shared_server.client.instructions
    first_page = shared_server.lua("return help()")
    assert "others:" in first_page
    index = (first_page + shared_server.lua("return help('others')")).split()
    rows = shared_server.lua("return listLuaFunctions()")
    texts = shared_server.lua(
        "local t = {} for i, f in ipairs(listLuaFunctions()) do t[i] = help(f.name):sub(1, 99) end return t"
    )
    for row, page in zip(rows, texts, strict=True):
        assert row["name"] in index
        assert page.startswith(f"{row['name']}(")


def test_help_forgives_and_searches(shared_server):
    assert shared_server.lua("return help('READINTEGER')").startswith("readInteger(address)")
    assert "Did you mean 'readInteger'" in shared_server.lua("return help('readIntger')")
    assert shared_server.ok("lua", script="help('readInteger')")["output"][0].startswith("readInteger(address)")
    assert "readWideString(" in shared_server.lua("return help('utf-16')")
    for word, topics in {"stacks": ("hang", "crash", "callers"), "deadlock": ("hang",)}.items():
        page = shared_server.lua(f"return help('{word}')")
        assert all(f"help('{topic}')" in page for topic in topics)
    assert "'readInteger'" in shared_server.fails("LUA_ERROR", "lua", script="readInteer(0)")["hint"]


@pytest.mark.parametrize(
    ("question", "topic"),
    [
        ("freeze my health", "values"),
        ("find a pointer path that survives a restart", "values"),
        ("what writes this value?", "code"),
        ("why did this crash", "crash"),
        ("why does it hang", "hang"),
        ("read an object by field name", "types"),
        ("which files does it open", "files"),
        ("call a function", "calling"),
        ("patch out an instruction", "patches"),
        ("who references this string", "strings"),
        ("segfault", "crash"),
        ("capture its loopback traffic", "netcap"),
    ],
)
def test_help_answers_a_question(shared_server, question, topic):
    page = shared_server.lua(f"return help('{question}')")
    assert page.partition("Topics that fit:\n")[2].removeprefix("help('").startswith(topic), page
    assert topic not in ALL_TOPICS or page.endswith(ALL_TOPICS[topic].recipe)


def test_help_does_not_answer_what_it_does_not_know(shared_server):
    assert shared_server.lua("return help('what is a zebra')").endswith("help() lists the topics.")


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        ("callFunction('game.exe!add_numbers', 40)", "{args = {"),
        ("callFunction('game.exe!add_numbers', {40, 2})", "{args = {"),
        ("defineName('health', 'game.exe!current_player', 'int32')", "Valid here: type"),
    ],
)
def test_a_likely_slip_is_told_the_right_form(server, child, call, advice):
    assert advice in server.lua_failure("INVALID_ARGUMENT", call.replace("game.exe", child.name))["detail"]


def test_an_answer_that_may_mislead_has_a_note(server, child):
    call = f"callFunction('{child.name}!add_numbers', {{args = {{2, 10}}, ret = 'double'%s}})"
    assert "as integers" in server.ok("lua", script=call % "")["note"]
    assert "note" not in server.ok("lua", script=call % ", types = {'int32', 'int32'}")
    assert "defineTypes" in server.ok("lua", script=f"findTypes('{child.name}!NoSuchType')")["note"]


def test_a_scan_gives_its_first_hits_as_text(game):
    hits, places = game.run(
        "local hits, places = scanString('e', {max_matches = 12}), {}\n"
        "for i, at in ipairs(hits.metadata.at) do places[i] = getAddress(at) end\n"
        "return {{table.unpack(hits)}, places}"
    )
    assert (len(hits), places) == (12, hits[:10])
    heap = "{kind = 'range', start = player, end_exclusive = player + 0x80}"
    assert game.run(f"return scanString('Alice', {{scope = {heap}}}).metadata.at") == [f"0x{game.player + 0x10:X}"]


def test_the_reference_page_is_up_to_date():
    for page, text in pages().items():
        assert page.read_text(encoding="utf-8") == text, "run: python dev.py docs"


def test_the_main_functions_are_few_and_fail_in_one_way():
    main = [name for job in JOBS.values() for name in job.functions]
    assert len(main) <= 50
    assert {(row.fails, len(row.names)) for row in DECLARATIONS if row.names[0] in main} == {(Fails.ERROR_TABLE, 1)}
