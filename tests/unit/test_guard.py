import os

import pytest

from memscope_mcp.session.guard import Guard
from memscope_mcp.target import Process


@pytest.mark.parametrize(
    ("allow", "pid", "name", "permitted"),
    [
        ([], 50, "game.exe", True),
        (["GAME*"], 50, "game.exe", True),
        (["other", "game"], 50, "Game.exe", True),
        (["game[1].exe"], 50, "game[1].exe", True),
        (["game*"], 50, "notepad.exe", False),
        ([], 1, "init", False),
        (["*"], 1, "init", False),
        (["init"], 1, "init", True),
        *(([], 50, f"{name}.exe", False) for name in ("LSASS", "csrss", "smss", "wininit", "winlogon")),
        (["*.exe"], 50, "lsass.exe", False),
        (["lsass.exe"], 50, "lsass.exe", True),
    ],
)
def test_permits(allow, pid, name, permitted):
    assert Guard(allow).permits(Process(pid, name, 0, 1)) is permitted


def test_nothing_admits_the_server_itself():
    assert not Guard(["python", "*"]).permits(Process(os.getpid(), "python", 0, 1))
