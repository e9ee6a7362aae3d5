"""`locals` at each instruction of a prologue and at a crash, where gdb stops the program, and in a small reply."""

import subprocess
from pathlib import Path

import pytest

from tests.support.client import Server
from tests.support.marks import both_widths, needs_x64
from tests.types.test_locals import by_function, check, is_true_or_unknown, program_of, waiting

pytestmark = needs_x64
STEPS = 8


def run_gdb(folder, program, commands):
    (folder / "commands").write_text("\n".join(commands))
    gdb = ["gdb", "-nx", "-batch", "-iex", "set debug-file-directory", "-x", "commands", program]
    done = subprocess.run(gdb, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


@both_widths
def test_a_prologue_shows_no_garbage_and_a_crash_has_locals(shared_server, tmp_path, bits):
    steps = [command for step in range(STEPS) for command in (f"gcore {step}.core", "nexti")]
    run_gdb(tmp_path, program_of("plain", bits), ["break *with_blocks", "run crash", *steps, "continue", "gcore crash"])
    levels = []
    for step in range(STEPS):
        shared_server.ok("attach", dump=str(tmp_path / f"{step}.core"))
        found = by_function(shared_server.lua("return backtraces({locals = true}).groups[1].frames"))
        assert is_true_or_unknown(found["with_blocks"]["unused"], 77)
        assert found["with_pieces"]["wide"] == 0x100000005
        levels.append(found["with_blocks"]["level"])
    assert all(is_true_or_unknown(level, 3) for level in levels)
    assert levels[-1] == 3
    assert (levels[0] == 3) == (bits == 32)  # where it comes on the stack

    shared_server.ok("attach", dump=str(tmp_path / "crash"))
    check(shared_server.lua("return getCrash({locals = true}).frames"), "plain")
    shared_server.lua("detach()")


def test_outer_frames_lose_their_locals_to_fit_a_reply(tmp_path):
    small = Server(tmp_path, env={"MEMSCOPE_MAX_REPLY": "2000"})
    with small as server, waiting(server, program_of("fast", 64)) as tid:
        count = f"local n = 0 for _, f in ipairs(backtrace({tid}, %s).frames) do n = n + (f.locals and 1 or 0) end"
        cut = server.ok("lua", script=f"{count % '{locals = true}'} return n")
        assert "give a limit" in str(cut)
        assert cut["results"]["return"] < server.lua(f"{count % '{locals = true, limit = 99}'} return n")


@pytest.mark.parametrize("version", [4, 5])
def test_lost_arguments_come_from_the_caller_unless_a_tail_call_lies_between(shared_server, tmp_path, version):
    source, program = Path(__file__).parents[1] / "programs" / "entry_values.c", tmp_path / "entry_values"
    subprocess.run(["gcc", "-O2", f"-gdwarf-{version}", source, "-o", program], check=True, timeout=100)
    with waiting(shared_server, program) as tid:
        found = by_function(shared_server.lua(f"return backtrace({tid}, {{locals = true}}).frames"))
    assert (found["outer"], found["handed_on"]) == ({"given": 41}, {"same": 41, "constant": 7})
    assert found["jumped_to"]["changed"]["error"] == found["again"]["left"]["error"] == "OPTIMIZED_OUT"
