"""The view through which a plugin's sources read."""

from memscope_mcp.program.view import TargetView
from tests.support.child import PAGE


def test_many_reads_at_once_give_what_each_does_alone(session, child):
    block = child.map(2 * PAGE)
    child.poke(block + PAGE - 8, b"abcdefgh")
    child.protect(block + PAGE, "none")
    addresses = [block + PAGE - 8, block + PAGE - 3, block + PAGE, block, 0, -8, 1 << 64]
    with session.attach(None, child.pid) as lease:
        view = TargetView(lease.program)
        assert view.read_each(addresses, 8) == [b"abcdefgh", b"fgh", b"", bytes(8), b"", b"", b""]
        assert view.read_each(addresses, 0) == [b""] * len(addresses)
