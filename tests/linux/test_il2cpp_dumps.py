"""The il2cpp plugin only reads. A dump under Wine takes too long for the suite."""

from tests.support.il2cpp import LOCAL, Game, check_methods, check_objects
from tests.support.marks import needs_x64
from tests.support.traffic import bundled_server


@needs_x64
def test_a_read_only_server_and_dumps_of_both_widths(tmp_path):
    with bundled_server(tmp_path / "home", "--read-only") as server:
        for version, bits in ((27, 32), (31, 64)):
            with Game(version, bits) as game:
                server.ok("attach", pid=game.start(tmp_path).pid)
                assert server.lua(f"return readValue('{LOCAL}->health')") == 731
                code = game.truth()["code"]
                server.lua(f"openDump(saveDump([[{tmp_path / str(bits)}]]).path)")
            check_objects(server, game)
            check_methods(server, code)
