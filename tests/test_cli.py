import json
import os
import shlex
import subprocess
import sys
import tomllib

import pytest

from memscope_mcp import __version__
from memscope_mcp.commands.clients import CLIENTS, Launch
from memscope_mcp.commands.doctor import run_doctor
from memscope_mcp.settings import Settings
from tests.support.client import Server
from tests.support.plugins import write_file, write_plugin


def run(*arguments, module="memscope_mcp", **environment):
    return subprocess.run(
        [sys.executable, "-P", "-m", module, *arguments],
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


@pytest.fixture
def in_a_folder_of_python_files(tmp_path, monkeypatch):
    write_file(tmp_path / "work" / "random.py", "raise SystemExit('a file in the working folder was run')")
    monkeypatch.chdir(tmp_path / "work")


def test_demo(in_a_folder_of_python_files):
    done = run("demo")
    assert (done.returncode, "Player One" in done.stdout, "stays at 999" in done.stdout) == (0, True, True), done
    assert "The game agrees: its health is back at 731." in done.stdout
    assert "the name has healed the player to 731." in done.stdout


def test_doctor_prints_a_configuration_that_works(tmp_path, in_a_folder_of_python_files):
    done = run("doctor", "--allow", "game*", MEMSCOPE_HOME=str(tmp_path), MEMSCOPE_SYMBOL_PATH="symbols")
    assert (done.returncode, "PROBLEM" in done.stdout) == (0, False), done
    configuration = json.loads(done.stdout[done.stdout.index("{") :])["mcpServers"]["memscope"]
    assert (configuration["command"], configuration["args"][-2:]) == (sys.executable, ["--allow", "game*"])
    assert configuration["env"]["MEMSCOPE_SYMBOL_PATH"] == str(tmp_path / "work" / "symbols")
    with Server(configuration["env"]["MEMSCOPE_HOME"], command=configuration["args"]) as server:
        assert server.lua("return 1") == 1


def test_doctor_warns_of_a_copy_in_uvs_cache(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MEMSCOPE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "archive-v0" / "CBwS"))
    for is_cache in (False, True):
        run_doctor(Settings(), [], None)
        assert ("uvx" in capsys.readouterr().out.replace(str(tmp_path), "")) == is_cache
        (tmp_path / "CACHEDIR.TAG").touch()


def test_doctor_has_each_clients_form_and_one_for_ssh(tmp_path):
    home = tmp_path / "é 'home'"
    flags = [word for name in ("vscode", "codex", "claude-code", "cursor") for word in ("--client", name)]
    done = run("doctor", *flags, "--ssh", "me@lab", "--allow", "my game*", MEMSCOPE_HOME=str(home))
    vscode, codex, claude, cursor = (part.partition(":\n")[2] for part in done.stdout.split("\nFor ")[1:])
    launch = json.loads(cursor)["mcpServers"]["memscope"]
    assert json.loads(vscode) == {"mcpServers": {"memscope": launch}}
    assert launch.items() <= tomllib.loads(codex)["mcp_servers"]["memscope"].items()
    assert (launch["command"], launch["args"][-2]) == ("ssh", "me@lab")
    if sys.platform == "win32":  # the last word has quotes in it
        assert json.loads(claude[claude.index("{") :])["mcpServers"]["memscope"] == launch
    else:
        assert shlex.split(claude)[-len(launch["args"]) - 2 :] == ["--", "ssh", *launch["args"]]
    # What sshd does with the last word
    started = subprocess.run(launch["args"][-1] + " paths", shell=True, capture_output=True, input=b"")
    assert f"MEMSCOPE_HOME={home.resolve()}" in started.stdout.decode()


def test_the_line_for_claude_code_on_windows_quotes_what_powershell_would_take(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    launch = Launch(r"C:\O'Brien\python.exe", ["-m", "memscope_mcp", "--allow", "a,b"], {"PATHS": "a;b"})
    assert CLIENTS["claude-code"].text(launch) == (
        r"""claude mcp add memscope --scope user --env "PATHS=a;b" "--" "C:\O'Brien\python.exe" """
        '-m memscope_mcp --allow "a,b"'
    )


def test_run(tmp_path, child):
    write_plugin(tmp_path, "noisy", top="print('noise')")
    script = write_file(tmp_path / "a script é.lua", "return readString(args.at), 0/0".encode("utf-16"))
    arguments = ("--args", json.dumps({"at": child.place("é".encode())}))
    done = run("run", "--pid", str(child.pid), str(script), *arguments, MEMSCOPE_HOME=str(tmp_path))
    assert (done.returncode, json.loads(done.stdout)["results"]) == (0, {"return": ["é", "NaN"]})


@pytest.mark.parametrize(("source", "code"), [("while true do end", "TIMEOUT"), (None, "READ_FAILED")])
def test_run_fails_with_json_too(tmp_path, spawn, unique, source, code):
    spawn(unique)
    script = write_file(tmp_path / "a.lua", source) if source else tmp_path / "missing.lua"
    done = run("run", "--name", unique, str(script), "--timeout", "0.1", MEMSCOPE_HOME=str(tmp_path))
    assert (done.returncode, json.loads(done.stdout)["error"]) == (1, code)
