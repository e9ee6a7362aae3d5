"""What a server does before it lists its tools. Under Wine, each module that it imports costs several milliseconds."""

import json

from devtools.tool_list import tool_list
from memscope_mcp.server.methods import TOOL_LIST
from tests.support.raw import RawServer

MUST_WAIT = {"mcp", "pydantic", "pydantic_core", "lupa", "numpy", "iced_x86", "importlib.metadata", "hashlib"}
MUST_WAIT |= {f"memscope_mcp.{name}" for name in ("app", "backends", "extensions", "formats", "program", "scanning")}
MOST_OF_OUR_MODULES = 25

# A server that adds to each reply which modules it has imported so far.
_TELLING = """
import sys
from memscope_mcp import cli
from memscope_mcp.server import connection
line = connection.result_line
connection.result_line = lambda number, result: line(number, {**result, "modules": list(sys.modules)})
cli.main([])
"""


def test_the_stored_list_of_tools_is_current():
    assert TOOL_LIST.read_text(encoding="utf-8") == tool_list(), "Run `python dev.py docs`."


def test_the_tools_are_listed_first_and_loaded_straight_afterwards(tmp_path):
    with RawServer(tmp_path, command=("-c", _TELLING)) as server:
        listed = server.reply_to(server.request("tools/list"))
        assert listed["tools"] == json.loads(tool_list())
        assert not MUST_WAIT.intersection(listed["modules"])
        ours = [name for name in listed["modules"] if name.startswith("memscope_mcp")]
        assert len(ours) <= MOST_OF_OUR_MODULES, ours
        loaded = set(server.reply_to(server.request("ping"))["modules"])
        assert "memscope_mcp.app" in loaded
        assert not loaded & {"mcp", "numpy", "iced_x86", "memscope_mcp.stacks.unwinder"}
