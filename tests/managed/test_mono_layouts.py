"""The mono plugin on imitations of Unity's two runtimes, in both widths."""

import pytest

from tests.support.child import PROGRAMS, built_for
from tests.support.marks import both_widths, needs_x64
from tests.support.mono_imitations import LIST, NEW, OLD, PLAYER, READ_PLAYER

pytestmark = needs_x64


@both_widths
@pytest.mark.parametrize("library", [NEW, OLD])
def test_a_runtime_that_loads_after_the_attach_is_found_and_read(mono, child, bits, library):
    mono.ok("attach", pid=child.pid)
    assert "no Mono runtime" in mono.lua_failure("NOT_FOUND", LIST)["detail"]
    child.do("load", text=str(built_for(bits, PROGRAMS / library)))
    assert mono.lua(f"return {READ_PLAYER}") == PLAYER
    assert mono.lua('return readValue("mono!Game.Player.Local->names[1]")') == "Bob"
    assert mono.lua('return getType("mono!System.Collections.Generic.List<string>").size') == bits // 4 + 16
    assert "not initialised" in mono.lua_failure("INVALID_STATE", 'readValue("mono!Game.Slow.Value")')["detail"]
    # On Windows, `mono` is also the name of the older runtime's module.
    assert mono.lua(f"return readPointer('\"{library}\"!root')")
