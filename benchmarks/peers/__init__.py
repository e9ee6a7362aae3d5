"""The tools that we are measured against. Each runs as a black box, with nothing but its own packages in sight."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from devtools.steps import DEV

_WITH_PACKAGES = ["-S", "-P", "-c"]
_PREPARE = "import runpy, site, sys; site.addsitedir(sys.argv.pop()); "


def folder_of(package: str) -> Path | None:
    """None if `dev.py bench` does not install it for this platform."""
    folder = DEV / "peers" / sys.platform / package
    return folder if folder.exists() else None


def published_server() -> list[str] | None:
    """Python's arguments for memscope-mcp 0.4.0."""
    start = "runpy.run_module('memscope_mcp.server', run_name='__main__')"
    return [*_WITH_PACKAGES, _PREPARE + start, str(folder)] if (folder := folder_of("memscope-mcp")) else None


@contextmanager
def driver(package: str, pid: int) -> Iterator[Callable[..., Any]]:
    """Starts this folder's script for `package` on a process. Gives a way to call the script's functions."""
    serve = f"""import json
sys.argv[1:] = ["{pid}"]
sys.path.append({str(Path(__file__).parent)!r})
import with_{package.lower().replace("-", "_")} as script
for name, *arguments in map(json.loads, sys.stdin):
    print(json.dumps(getattr(script, name)(*arguments)), flush=True)"""
    command = [sys.executable, *_WITH_PACKAGES, _PREPARE + serve, str(folder_of(package))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def call(*request: object) -> Any:
            print(json.dumps(request), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield call
