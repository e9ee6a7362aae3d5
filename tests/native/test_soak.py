from tests.support.client import Server
from tests.support.plugins import write_file
from tests.support.soak import Soak

CENSUS = """
import gc
from memscope_mcp.plugins import PluginBase

class Census(PluginBase):
    name = description = instructions = "census"

    def register(self, ctx):
        return {"programs": lambda: sum(type(each).__name__ == "Program" for each in gc.get_objects())}
"""


def test_nothing_is_kept_of_a_target_that_was_let_go(tmp_path, child):
    write_file(tmp_path / "plugins" / "census.py", CENSUS)
    with Server(tmp_path) as server:
        for read in ("readInteger", "readFloat", "readByte"):
            server.ok("attach", pid=child.pid)
            server.lua(f"{read}(getModuleBase('{child.name}')) backtraces({{locals = true}})")
        assert server.lua("return programs()") == 1
        server.lua("detach()")
        assert server.lua("return programs()") == 0


def test_a_short_soak(raw):
    soak = Soak(raw, seed=1)
    warm, later = soak.run(2), soak.run(4)
    assert later.threads <= warm.threads + 4  # the pools grow to a fixed size
    assert later.handles <= warm.handles + 4 * (later.threads - warm.threads + 1)
    assert later.mebibytes <= warm.mebibytes + 100  # a target's symbols and the allocator's slack come to about half
    assert {path.name for path in raw.home.iterdir()} == {"journals", "libraries", "logs", "scripts"}
    log, project = sorted(path for path in soak.files() if path.name != ".project.toml.lock")
    assert (log.parent.name, project.name) == ("sessions", "project.toml")
