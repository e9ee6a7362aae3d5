"""Saved names for the objects of a Mono program."""

from tests.support.marks import needs_x64
from tests.support.mono import Managed

pytestmark = needs_x64


def test_a_managed_name_holds_in_the_next_run(mono, unique):
    with Managed() as game:
        mono.ok("attach", pid=game.pid, process_name=unique)
        mono.lua("defineName('me', 'mono!Game.Player.Local') defineName('damage', '$me->bag[1]->damage')")
    with Managed() as restarted:
        assert mono.ok("attach", pid=restarted.pid, process_name=unique)["project"]["names"] == ["me", "damage"]
        assert mono.lua("return {readValue('$me->health'), readValue('$damage')}") == [731, 12]
