"""Writes the reply to `tools/list`, so that a server can give it before it has imported the tools."""

import json

from memscope_mcp.server.methods import TOOL_LIST
from memscope_mcp.server.schema import listing
from memscope_mcp.server.tools import TOOLS


def tool_list() -> str:
    return json.dumps([listing(tool) for tool in TOOLS], indent=1) + "\n"


if __name__ == "__main__":
    TOOL_LIST.write_text(tool_list(), encoding="utf-8", newline="\n")
