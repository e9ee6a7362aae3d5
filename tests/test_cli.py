import os
import subprocess
import sys

import pytest

from memscope_mcp import __version__


def run(*arguments, module="memscope_mcp", **environment):
    return subprocess.run(
        [sys.executable, "-m", module, *arguments],
        env={**os.environ, **environment},
        input="",
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )


def test_version():
    assert run("version").stdout == f"{__version__}\n"


def test_paths_creates_nothing(tmp_path):
    home = (tmp_path / "测试 home").resolve()
    assert run("paths", MEMSCOPE_HOME=str(home)).stdout.splitlines() == [
        f"MEMSCOPE_HOME={home}",
        *(f"{name.upper()}_DIR={home / name}" for name in ("logs", "scripts", "plugins")),
    ]
    assert not home.exists()


@pytest.mark.parametrize(("arguments", "status"), [(["-h"], 0), (["nonsense"], 2), (["--allow"], 2)])
def test_usage(arguments, status):
    done = run(*arguments)
    assert (done.returncode, "usage:" in (done.stderr if status else done.stdout)) == (status, True)


def test_a_bad_setting_is_named():
    done = run(MEMSCOPE_MAX_REPLY="lots")
    assert (done.returncode, done.stderr.startswith("error: MEMSCOPE_MAX_REPLY")) == (1, True)


def test_the_server_module_serves_until_its_input_ends(tmp_path):
    done = run(module="memscope_mcp.server", MEMSCOPE_HOME=str(tmp_path))
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (0, "", 1)


def test_demo():
    done = run("demo")
    assert (done.returncode, "Player One" in done.stdout, "The game agrees" in done.stdout) == (0, True, True), done
