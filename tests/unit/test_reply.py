import json

from hypothesis import given
from hypothesis import strategies as st

from memscope_mcp.server.call_log import summarise
from memscope_mcp.server.reply import Encoder
from memscope_mcp.settings import Limit, Settings
from tests.support.client import strict_json

SMALL = Encoder(Settings(max_reply=Limit("MEMSCOPE_MAX_REPLY", 2000)))
leaves = st.none() | st.floats() | st.integers() | st.builds(str.__mul__, st.text(max_size=3), st.integers(0, 3000))
values = st.recursive(
    leaves,
    lambda inner: (
        st.builds(list.__mul__, st.lists(inner, max_size=3), st.integers(1, 9))
        | st.dictionaries(st.builds(str.__mul__, st.text(max_size=3), st.integers(0, 900)), inner, max_size=4)
    ),
    max_leaves=8,
)


@given(values)
def test_any_reply_is_valid_json_within_the_budget_and_says_if_it_was_cut(value):
    _, text = SMALL.encode({"success": True, "results": value})
    _, whole = Encoder(Settings(max_reply=Limit("", 1 << 30))).encode({"success": True, "results": value})
    reply = strict_json(text)
    assert len(text) <= 2000
    assert reply["success"] is True
    assert ("truncated" in reply) == (text != whole)


def test_numbers_survive_a_client_that_parses_doubles():
    numbers = [2**53 - 1, 2**53, -(2**53), float("nan"), float("inf"), float("-inf"), True]
    _, text = SMALL.encode({"numbers": numbers})
    expected = [2**53 - 1, "9007199254740992", "-9007199254740992", "NaN", "Infinity", "-Infinity", True]
    assert json.loads(text, parse_int=float)["numbers"] == expected


def test_a_name_that_is_not_unicode_can_be_sent():
    assert SMALL.encode({"name": "a\udc80"})[1].encode() == '{"name":"a\ufffd"}'.encode()


def test_log_summaries():
    summary = summarise({"long": "x" * 241, "nan": float("nan"), "many": list(range(10)), "a": {"b": {"c": [1, 2]}}})
    assert (summary["long"]["type"], summary["long"]["length"], len(summary["long"]["sha256"])) == ("str", 241, 64)
    assert summary["long"]["preview"].endswith("...")
    assert summary["nan"] == {"type": "float", "value": "nan"}
    assert summary["many"] == {"type": "list", "length": 10, "items": list(range(8)), "truncated_items": 2}
    assert summary["a"] == {"b": {"c": {"type": "list", "length": 2, "truncated": True}}}
    assert list(summarise(dict.fromkeys("abcdefghi"))) == [*"abcdefgh", "_truncated"]
