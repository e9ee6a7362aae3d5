"""Checks that a newcomer can install the committed tree in each way, and that another client can use it."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from devtools import native
from devtools.steps import DEV, ROOT, once, run, system_program

_SDK = "@modelcontextprotocol/sdk"
Command = Sequence[str | Path]


def check_installs(pythons: Sequence[str]) -> None:
    """Outside the checkout, and with the newest versions that the package allows."""
    uv = (native.PYTHON, "-m", "uv")
    with tempfile.TemporaryDirectory(prefix="memscope-release-") as name:
        folder = Path(name)
        run("git", "clone", "--quiet", ROOT, folder / "commit")
        run(*uv, "build", "--wheel", "--out-dir", folder, folder / "commit")
        (wheel,) = folder.glob("*.whl")
        for number, (python, source) in enumerate((a, b) for a in pythons for b in (wheel, f"git+{ROOT.as_uri()}")):
            place = folder / str(number)
            environment = {**os.environ, "PIPX_HOME": str(place / "pipx"), "PIPX_BIN_DIR": str(place / "bin")}
            for installer, steps in _ways(uv, python, source, place):
                for step in steps:
                    run(*step, env=environment, cwd=folder)
                print(f"ok: {installer}, from {'a wheel' if source is wheel else 'git'}, with {python}", flush=True)


def _ways(uv: Command, python: str, source: str | Path, place: Path) -> Iterator[tuple[str, list[Command]]]:
    scripts = place / "venv" / native.BIN.name
    create = (python, "-m", "venv", "--without-pip", place / "venv")
    install = (sys.executable, "-m", "pip", "--python", scripts / native.PYTHON.name, "install", source)
    yield "pip", [create, install, (scripts / "memscope-mcp", "demo")]
    pipx = (*uv, "tool", "run", "pipx", "install", "--python", python, source)
    yield "pipx", [pipx, (place / "bin" / "memscope-mcp", "demo")]
    yield "uvx", [(*uv, "tool", "run", "--python", python, "--from", source, "memscope-mcp", "demo")]


def check_typescript_client() -> int:
    folder = DEV / "typescript"
    npm, node = (system_program((name,), "nodejs", "npm") for name in ("npm", "node"))
    once("the TypeScript MCP SDK", folder / "stamp", (), lambda: run(npm, "install", "--prefix", folder, _SDK))
    script = folder / "client.mjs"  # beside the packages that it imports
    script.write_bytes(Path(__file__).with_name("typescript_client.mjs").read_bytes())
    version = json.loads((folder / "node_modules" / _SDK / "package.json").read_bytes())["version"]
    print(f"The TypeScript SDK {version}:", flush=True)
    with tempfile.TemporaryDirectory(prefix="memscope-release-") as home:
        return subprocess.run([node, script, native.PYTHON], env={**os.environ, "MEMSCOPE_HOME": home}).returncode
