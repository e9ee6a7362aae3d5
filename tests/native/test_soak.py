from tests.support.soak import Soak


def test_a_short_soak(raw):
    soak = Soak(raw, seed=1)
    warm, later = soak.run(2), soak.run(4)
    assert later.threads <= warm.threads + 4  # the pools grow to a fixed size
    assert later.handles <= warm.handles + 4 * (later.threads - warm.threads + 1)
    assert later.mebibytes <= warm.mebibytes + 100  # a target's symbols and the allocator's slack come to about half
    assert {path.name for path in raw.home.iterdir()} == {"journals", "libraries", "logs", "scripts"}
    log, project = sorted(path for path in soak.files() if path.name != ".project.toml.lock")
    assert (log.parent.name, project.name) == ("sessions", "project.toml")
