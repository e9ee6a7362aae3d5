"""Mono's methods by name, and stacks through them, held to what Mono itself reports."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.marks import needs_x64
from tests.support.mono import RUNTIMES, Fight
from tests.support.workloads import events

pytestmark = needs_x64
PLAYER = "Game.Player::"


@pytest.fixture(scope="module")
def fight():
    with Fight() as child:
        yield child


@pytest.fixture
def server(mono, fight):
    mono.ok("attach", pid=fight.pid)
    return mono


def named(server, name):
    return server.lua(f'return symbolAt(getAddress("mono!{{{name}}}") + 1)')


def refusal(server, name):
    return server.fails("INVALID_ADDRESS", "read", address=f"mono!{{{name}}}", type_name="uint8")["detail"]


def without_offsets(lines):
    return [re.sub(r"\+0x\w+$", "", line) for line in lines]


def check_stacks(server, child):
    groups = server.lua("return backtraces({text = true, limit = 100}).groups")
    assert [group for group in groups if not group["complete"]] == []
    frames = {tid: group["frames"] for group in groups for tid in group["tids"]}
    for line in child.ask("stacks").split(";")[1:]:
        tid, *expected = line.split()
        # Mono leaves most wrappers out, and the thread has gone on into `pause` since.
        names = [re.search(r"::(.[^<($}+]*)", at)[1] for at in frames[int(tid)] if at.startswith("mono!")]
        assert [name for name in names if not name.startswith(("runtime_invoke", "pause"))] == [
            twice for name in expected for twice in [name] * (2 if name.startswith("<InCallback>") else 1)
        ]
    assert "mono!System.IO.FileStream::ReadData" in without_offsets(frames[child.pid])


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_stacks_are_proven_and_are_monos_own(mono, runtime):
    with Fight(runtime) as child:
        mono.ok("attach", pid=child.pid)
        check_stacks(mono, child)


def test_a_dump_has_the_same_stacks_and_names(server, fight, tmp_path):
    fight.await_rest()
    server.lua(f'saveDump("{tmp_path / "fight.core"}")')
    server.ok("attach", dump=str(tmp_path / "fight.core"))
    check_stacks(server, fight)
    assert server.lua(f'return getAddress("mono!{PLAYER}Hurt")') == int(fight.ask("hurt"))


def test_the_stacks_command_uses_the_plugin(mono, fight):
    command = [sys.executable, "-P", "-m", "memscope_mcp", "stacks", "--pid", str(fight.pid)]
    printed = subprocess.check_output(command, env=os.environ | {"MEMSCOPE_HOME": str(mono.home)}, text=True)
    assert "mono!System.IO.FileStream::ReadData" in printed
    assert "guessed" not in printed


def test_overloads_and_generic_instances_can_be_chosen(server):
    for name in ("Heal(int)", "Heal(string,List<int[]>&)", "Echo<int>", "Echo<double>"):
        assert named(server, PLAYER + name) == f"mono!{{{PLAYER}{name}}}+0x1"
    assert named(server, f"{PLAYER}Hurt(int)") == f"mono!{PLAYER}Hurt+0x1"
    assert named(server, "Game.Box<long>::Open") == "mono!{Game.Box<long>::Open}+0x1"
    assert named(server, "Game.Fight::pause$wrapper") == "mono!Game.Fight::pause$wrapper+0x1"
    assert f"{PLAYER}Heal(Player)}} (not compiled yet), mono!{{{PLAYER}Heal(int)}}" in refusal(server, f"{PLAYER}Heal")
    assert "{Game.Box<byte>::Open}, mono!{Game.Box<long>::Open}" in refusal(server, "Game.Box::Open")


def test_a_name_without_code_says_why(server):
    assert "not compiled yet" in refusal(server, "Game.Unused::Never")
    assert "no code of its own" in refusal(server, "Game.Fight::pause")
    assert "Did you mean 'Hurt'" in refusal(server, f"{PLAYER}Hurtt")
    assert "Did you mean 'Game.Player'" in refusal(server, "Player::Hurt")


def test_a_method_is_found_once_it_is_compiled(server, fight):
    listing = f'return findSymbols("mono!{PLAYER}Da*")'
    assert [(row["name"], row["not_compiled"]) for row in server.lua(listing)] == [(f"{PLAYER}Dance", True)]
    fight.ask("dance")
    (row,) = server.lua(listing)
    assert server.lua(f"return symbolAt({row['address']})") == row["at"] == f"mono!{PLAYER}Dance"


def test_a_watch_and_a_trace_name_the_method_and_its_callers(server, fight):
    watch = server.lua('return watchMemory("mono!Game.Player.Health", 4, "write", {stack = 2})')
    trace = server.lua(f'return traceFunction("mono!{PLAYER}Hurt", {{stack = 2}})')
    fight.ask("round")
    (write,), (call,) = events(server, watch), events(server, trace)
    assert without_offsets([write["at"]]) == [f"mono!{PLAYER}Hurt"]
    assert without_offsets(write["stack"]) == [f"mono!{{{PLAYER}Heal(int)}}", "mono!Game.Fight::Round"]
    assert call["stack"] == write["stack"]
    server.lua("detach()")


def test_freed_code_loses_its_name(server, fight):
    fight.ask("Spell")
    address = server.lua('return getAddress("mono!Game.Fight::Spell$wrapper")')
    assert server.lua(f"return symbolAt({address})") == "mono!Game.Fight::Spell$wrapper"
    for _ in range(20):  # the collector may find a stale reference at first
        fight.ask("Other")
        fight.ask("forget")
        if not server.lua('return findSymbols("mono!Game.Fight::Spell*")'):
            break
    assert "Spell" not in server.lua(f"return symbolAt({address})")
    assert "no method" in refusal(server, "Game.Fight::Spell$wrapper")


def test_each_domain_has_its_own_code(server, fight):
    fight.ask("domain")
    rows = server.lua(f'return findSymbols("mono!{PLAYER}Hurt")')
    assert len(rows) == 2
    assert "2 methods fit" in refusal(server, f"{PLAYER}Hurt")
    for row in rows:
        assert server.lua(f'return getAddress("{row["at"]}")') == row["address"]
        assert server.lua(f"return symbolAt({row['address']})") == f"mono!{PLAYER}Hurt"
    fight.ask("unload")
    assert server.lua(f'return getAddress("mono!{PLAYER}Hurt")') == int(fight.ask("hurt"))


def test_a_stack_passes_through_monos_handler_of_a_crash(mono):
    with Fight(environment=os.environ | {"MONO_DEBUG": "suspend-on-native-crash"}) as child:
        mono.ok("attach", pid=child.pid)
        child.ask("die")  # Mono's own message is the answer
        stack = mono.lua(f"return backtrace({child.pid}, {{text = true}})")
        assert stack["complete"], stack
        managed = [at for at in without_offsets(stack["frames"]) if at.startswith("mono!")]
        assert managed[:3] == ["mono!Game.Fight::Crash$wrapper", f"mono!{PLAYER}Die", "mono!Game.Fight::Obey"]
