import json

import pytest

from tests.support.client import Server
from tests.support.raw import RawServer

TOOLS = ["processes", "attach", "modules", "read", "write", "dump", "chain", "scan", "scan_many", "lua", "scripts"]
NOISY_SERVER = """
import os, subprocess, sys
from memscope_mcp import cli
from memscope_mcp.session.processes import ProcessDirectory

def noisy(*_):
    print("stray print")
    os.write(1, b"stray write\\n")
    subprocess.run([sys.executable, "-c", "import sys; print('stray child', sys.stdin.read())"])
    raise KeyError("surprise")

ProcessDirectory.matching = noisy
cli.main([])
print("stray farewell")
"""


@pytest.fixture(scope="module")
def detached(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("home")) as server:
        yield server


def assert_flat(schema):
    assert not schema.keys() & {"oneOf", "anyOf", "allOf", "$ref", "$defs"}
    assert schema["type"] in ("object", "array", "string", "integer", "number", "boolean")
    for inner in [schema["items"]] if schema["type"] == "array" else schema.get("properties", {}).values():
        assert_flat(inner)


def test_the_listing(detached):
    tools = detached.tools()
    assert [tool.name for tool in tools] == TOOLS
    assert [tool.name for tool in tools if tool.output_schema] == ["scan", "scan_many"]
    assert [tool.name for tool in tools if tool.annotations.destructive_hint] == ["write", "lua", "scripts"]
    assert [tool.name for tool in tools if not tool.annotations.read_only_hint] == ["attach", "write", "lua", "scripts"]
    for tool in tools:
        assert_flat(tool.input_schema)
        assert_flat(tool.output_schema or tool.input_schema)
        assert len(tool.description.encode()) <= 2048
    assert len(json.dumps([tool.model_dump(by_alias=True, exclude_none=True) for tool in tools])) <= 16_000


def test_the_greeting(detached):
    assert detached.client.server_info.name == "memscope-mcp"
    assert len(detached.client.instructions.encode()) <= 2048
    assert detached.client.instructions.endswith(".jsonl")
    assert detached.home.name in detached.stderr()


def test_nothing_attached(detached):
    for tool in ("modules", "read", "write", "dump", "chain"):
        detached.fails("NOT_ATTACHED", tool, address="?", base="?", offsets=[], value=1, type_name="?")
    detached.fails("PROCESS_NOT_ATTACHED", "scan", pattern="00")
    detached.fails("PROCESS_NOT_ATTACHED", "scan_many", patterns=[{"key": "a", "pattern": "00"}])
    detached.fails("INVALID_PATTERN", "scan", pattern="0")


def test_only_scans_have_structured_content(detached):
    result = detached.result("scan", pattern="00")
    assert result.structured_content == json.loads(result.content[0].text)
    assert detached.result("modules").structured_content is None


@pytest.mark.parametrize(
    ("tool", "arguments", "mention"),
    [
        ("raed", {}, "'read'"),
        ("read", {"address": "0"}, "type_name"),
        ("read", {"address": "0", "type_name": 5}, "type_name"),
        ("read", {"address": True, "type_name": "byte"}, "address"),
        ("read", {"address": "0", "type_name": "byte", "count": 1.5}, "count"),
        ("chain", {"base": "0", "offsets": "[1"}, "offsets"),
        ("modules", {"refresh": "perhaps"}, "refresh"),
        ("attach", {}, "pid"),
    ],
)
def test_bad_arguments_are_plain_errors(detached, tool, arguments, mention):
    result = detached.result(tool, **arguments)
    assert result.is_error
    assert mention in result.content[0].text


def test_only_protocol_reaches_stdout_and_closing_stdin_ends_the_server(tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY_SERVER)
    with RawServer(tmp_path, command=[str(tmp_path / "noisy.py")]) as raw:
        reply = raw.call("processes")
        assert (reply["error"], "Traceback" in reply["detail"]) == ("INTERNAL_ERROR", False)
        raw.write(b"")
        assert raw.reply_to(raw.request("ping")) == {}
        assert (raw.process.communicate()[0], raw.process.returncode) == (b"", 0)
        raw.stderr.seek(0)
        assert raw.stderr.read().count(b"stray ") == 4
