"""What happens during a scan. Its first progress notice shows that it is under way."""

import pytest

from tests.support.child import MIB, PAGE, WINDOWS
from tests.support.client import span

SIZE = (16 if WINDOWS else 32) * MIB  # many chunks, and yet well within a scan's time limit
# In memory full of AB CD this matches everywhere but for its last byte, which is the slowest case there is.
SLOW_PATTERN = "ABCD" * 500 + "CD"


@pytest.fixture
def block(raw, child):
    """Has a hit near each end."""
    block = child.repeat(b"\xab\xcd", SIZE)
    child.poke(block + 2000, b"\xcd")
    child.poke(block + SIZE - 2, b"\xcd")
    assert raw.call("attach", pid=child.pid)["success"]
    return block


def begin(raw, block, **arguments):
    number = raw.start("scan", pattern=SLOW_PATTERN, scope=span(block, SIZE), **arguments)
    progress = raw.await_progress()
    assert 0 < progress["progress"] < progress["total"] == SIZE
    return number


def test_other_requests_are_answered_meanwhile(raw, block):
    scan = begin(raw, block)
    assert raw.reply_to(raw.request("ping")) == {}
    assert raw.call("read", address=block, type_name="byte")["value"] == 0xAB
    reply = raw.finish(scan)
    assert (reply["returned_count"], reply["status"]["termination"]) == (2, "scope_exhausted")


def test_a_page_freed_meanwhile_is_a_gap_and_stays_one_on_later_pages(raw, block, child):
    scan = begin(raw, block, limit=2)
    child.release(block + SIZE - 8 * PAGE)
    reply = raw.finish(scan)
    assert [int(hit["address"], 16) - block for hit in reply["matches"]] == [1000, SIZE - 1002]
    assert reply["status"] == {"termination": "page_limit", "read_gaps_detected": True}
    assert f"{block + SIZE - 8 * PAGE:X}" in reply["note"]
    closing = raw.call("scan", cursor=reply["next_cursor"])
    assert closing["status"] == {"termination": "scope_exhausted", "read_gaps_detected": True}


def test_a_target_that_exits(raw, block, child):
    scan = begin(raw, block)
    child.kill()
    reply = raw.finish(scan)
    assert (reply["returned_count"], reply["status"]["termination"], reply["next_cursor"]) == (
        1,
        "target_changed",
        None,
    )
    assert "exited" in reply["note"]


def test_a_refresh(raw, block):
    scan = begin(raw, block, mode="count")
    raw.start("modules", refresh=True)
    replies = {message["id"]: message["result"] for message in (raw.next_reply(), raw.next_reply())}
    reply = replies[scan]["structuredContent"]
    assert (reply["count"], reply["observation"]) == (1, "partial_traversal")
    assert reply["status"]["termination"] == "target_changed"


def test_a_timeout(raw, block):
    reply = raw.call("scan", pattern=SLOW_PATTERN, scope=span(block, SIZE), timeout_ms=100)
    assert (reply["success"], reply["status"]["termination"], reply["next_cursor"]) == (True, "timeout", None)


def test_cancellation(raw, block):
    raw.notify("cancelled", requestId=begin(raw, block))
    assert raw.reply_to(raw.request("ping")) == {}
    assert raw.await_log_record(lambda record: "cancelled" in str(record))["result"]["returned_count"] == 1
