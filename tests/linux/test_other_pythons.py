"""conda's Python is built on an old Linux, so it lacks some names that the running kernel has."""

import re

from devtools.steps import ROOT
from tests.support.client import Server
from tests.support.marks import needs_x64
from tests.support.workloads import Workloads, events

LACKING = r"os\.(MFD_\w+|pidfd_open)|fcntl\.F_(ADD_SEALS|GET_SEALS|SEAL_\w+)"
WITHOUT_THEM = f"""
import fcntl, os, re
for module in (os, fcntl):
    for name in dir(module):
        if re.fullmatch({LACKING!r}, f"{{module.__name__}}.{{name}}"):
            delattr(module, name)
import memscope_mcp.__main__
"""


def test_no_source_uses_what_such_a_python_lacks():
    assert [path.name for path in (ROOT / "src").rglob("*.py") if re.search(LACKING, path.read_text("utf-8"))] == []


@needs_x64
def test_a_trace_works_in_such_a_python(tmp_path, child):
    work = Workloads(child)
    with Server(tmp_path, command=("-c", WITHOUT_THEM)) as server:
        server.ok("attach", pid=child.pid)
        trace = server.lua(f"return traceFunction({work['identity']})")
        work.run("identity", 7)
        assert [row["result"] for row in events(server, trace)] == [7]
