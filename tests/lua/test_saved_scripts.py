import codecs
import json
from pathlib import Path

import pytest

from tests.support.plugins import write_file

CLEAN = "-- Café “report”\nlocal text = [[é\nb]]\nreturn {text = text, size = #text}\n"
SAVED_AS = {
    "clean": CLEAN.encode(),
    "byte-order mark": codecs.BOM_UTF8 + CLEAN.encode(),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "blank lines": b"\n \r\n\t" + CLEAN.encode(),
}


@pytest.fixture
def folder(shared_server, child, unique):
    shared_server.ok("attach", pid=child.pid, process_name=f"{unique}.exe")
    return shared_server.home / "scripts" / f"{unique}.exe"


@pytest.mark.parametrize("content", SAVED_AS.values(), ids=SAVED_AS)
def test_however_it_was_saved(shared_server, folder, content):
    write_file(folder / "Report.LUA", content)
    reply = shared_server.ok("scripts", action=" RUN ", name="report")
    assert (reply["results"]["return"], reply["script_description"]) == ({"text": "é\nb", "size": 4}, "Café “report”")
    assert shared_server.call("scripts", action="list")["scripts"][0]["description"] == "Café “report”"


def test_list(shared_server, folder):
    for name in ("b.lua", "C.lua", "notes.txt", "deeper/d.lua"):
        write_file(folder / name, "return 1")
    reply = shared_server.call("scripts", action="list")
    assert (list(reply), reply["count"]) == (["scripts", "count", "scripts_dir"], 2)
    assert [(row["name"], row["process"], row["description"]) for row in reply["scripts"]] == [
        (name, folder.name, "") for name in "Cb"
    ]
    assert Path(reply["scripts_dir"]).samefile(folder.parent)
    everything = shared_server.call("scripts", action="list", process="*")["scripts"]
    assert [row for row in everything if row["process"] == folder.name] == reply["scripts"]
    assert shared_server.call("scripts", action="list", process="nobody")["scripts"] == []
    shared_server.lua("detach()")
    assert "note" in shared_server.call("scripts", action="list")


@pytest.mark.parametrize("form", [dict, json.dumps])
def test_run_with_arguments(shared_server, folder, child, form):
    path = write_file(folder / "echo.lua", "return args")
    args = {"list": [1, "2", {"deep": 1.5}], "none": None, "text": "[1]", "high": 2**64 - 1}
    reply = shared_server.ok("scripts", action="run", name="ECHO", args=form(args))
    assert Path(reply.pop("script_path")).samefile(path)
    assert reply == {
        "success": True,
        "results": {"return": {"list": args["list"], "text": "[1]", "high": -1}},
        "output": [],
        "script_name": "ECHO",
        "script_description": "",
        "requested_process": None,
        "detached_execution": False,
        "attached_process": folder.name,
        "attached_pid": child.pid,
    }
    shared_server.fails("EXECUTION_ERROR", "scripts", action="run", name="echo", args={"a": 2**64})


def test_errors_in_their_order(shared_server, folder):
    write_file(folder / "broken.lua", "-- Breaks\nerror('boom')")
    write_file(folder / "wide.lua", "return 1".encode("utf-16-le"))
    write_file(folder.parent / "outside.lua", "return 1")

    def fails(code, **arguments):
        return shared_server.fails(code, "scripts", action="run", **arguments)

    shared_server.fails("INVALID_ACTION", "scripts", action="save")
    assert "attached_pid" not in fails("MISSING_PARAM")
    assert fails("PROCESS_MISMATCH", name="none", process="other")["requested_process"] == "other"
    assert "broken" in fails("SCRIPT_NOT_FOUND", name="brokn", process=folder.name.upper())["hint"]
    assert fails("READ_FAILED", name="wide")["attached_process"] == folder.name
    reply = fails("LUA_ERROR", name="broken")
    assert (reply["detail"], reply["script_description"]) == ("broken.lua:2: boom", "Breaks")
    for name in ("../outside", "..\\outside", str(folder.parent / "outside")):
        fails("INVALID_ARGUMENT", name=name)
    shared_server.lua("detach()")
    assert fails("NOT_ATTACHED", name="broken")["detached_execution"] is False
    assert fails("LUA_ERROR", name="broken", process=folder.name)["detached_execution"] is True
    for process in (".", "..", f"x/../{folder.name}"):
        fails("INVALID_ARGUMENT", name="outside", process=process)
        shared_server.fails("INVALID_ARGUMENT", "scripts", action="list", process=process)
