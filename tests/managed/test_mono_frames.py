"""Methods and frames on imitations of Unity's two runtimes, in both widths, and with their tables damaged."""

import pytest

from tests.support.child import LIBRARY_SUFFIX, PROGRAMS, built_for
from tests.support.marks import both_widths, needs_x64
from tests.support.mono_imitations import NEW, OLD
from tests.support.workloads import Workloads, events

pytestmark = needs_x64
METHOD = "mono!Game.Slow::.cctor"


def attach(mono, child, runtime):
    """Load a runtime, and return a library that reaches a watched write through the runtime's method."""
    library = Workloads(child, built_for(child.bits, PROGRAMS / f"callers{LIBRARY_SUFFIX}"))
    child.do("load", text=str(built_for(child.bits, PROGRAMS / runtime)))
    mono.ok("attach", pid=child.pid)
    mono.lua(f"writePointer('\"{runtime}\"!callee', {library['leaf']})")
    mono.lua(f"writePointer({library['pointer']}, getAddress('{METHOD}'))")
    return library


def watched_row(mono, library):
    number = mono.lua(f"return watchMemory({library['watched']}, 4, 'write', {{stack = 3}})")
    library.run("to_pointer", 1)
    (row,) = events(mono, number)
    return row


@both_widths
@pytest.mark.parametrize("runtime", [NEW, OLD])
def test_a_stack_passes_through_a_method(mono, child, runtime):
    method, inner, outer = watched_row(mono, attach(mono, child, runtime))["stack"]
    assert method.startswith(f"{METHOD}+0x")
    assert ("!through_pointer+" in inner, "!to_pointer+" in outer) == (True, True)
    assert "guessed" not in method + inner + outer


def test_without_unwind_information_frames_are_guessed(mono, child):
    library = attach(mono, child, NEW)
    mono.lua(f"writePointer('\"{NEW}\"!unwind_list', 0)")
    method, *callers = watched_row(mono, library)["stack"]
    assert method.startswith(METHOD)
    assert ["guessed" in caller for caller in callers] == [True, True]


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("count", 1 << 30, "table of compiled code is damaged"),
        ("chunks[0]->count", 65, "table of compiled code is damaged"),
        ("chunks[0]->records[0]->method->token", 0x06000009, "no class has the method"),
    ],
)
def test_a_damaged_table_names_nothing(mono, child, field, value, cause):
    attach(mono, child, NEW)
    address = mono.lua(f"return getAddress('{METHOD}')")
    mono.lua(f"writeValue('\"{NEW}\"!code_table->{field}', {value})")
    reply = mono.ok("lua", script=f"return symbolAt({address})")
    assert reply["results"]["return"] == f"0x{address:X}"
    assert cause in reply["note"]
