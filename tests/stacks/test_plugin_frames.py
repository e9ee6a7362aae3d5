"""Stacks through code whose frames only a plugin knows."""

import re
from pathlib import Path

import pytest

from tests.support.child import LIBRARY_SUFFIX, PROGRAMS, built_for
from tests.support.client import Server
from tests.support.marks import both_widths
from tests.support.plugins import write_file
from tests.support.workloads import Workloads, events


@pytest.fixture(scope="module")
def jit_server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    write_file(home / "plugins" / "jit.py", Path(__file__).with_name("jit_plugin.py").read_bytes())
    with Server(home) as server:
        yield server


@both_widths
def test_a_watch_passes_through_a_plugins_code(jit_server, child):
    server = jit_server
    library = Workloads(child, built_for(child.bits, PROGRAMS / f"callers{LIBRARY_SUFFIX}"))
    server.lua(f"attach({child.pid}) writePointer({library['pointer']}, generate({library['leaf']}))")

    def stack(number):
        library.run("to_pointer", 1)
        (row,) = events(server, number)
        return [re.sub(r"^callers[^!]*!|\+0x\w+| \(callers.*\)", "", line) for line in row["stack"]], row

    number = server.lua(f"return watchMemory({library['watched']}, 4, 'write', {{stack = 3}})")
    assert stack(number)[0] == ["jit!First", "through_pointer", "to_pointer"]
    server.lua("change('Second')")  # other code in the same place
    assert stack(number)[0] == ["jit!Second", "through_pointer", "to_pointer"]

    server.lua("change('Third', 'raises')")
    names, _ = stack(number)
    assert names[0] == "jit!Third"
    assert "guessed" in names[1]

    server.lua("change('Fourth', 'answers badly')")
    names, row = stack(number)
    assert names == ["jit!Fourth"]
    assert "without its instruction and stack pointers" in row["incomplete"][0]
    server.lua("detach()")
