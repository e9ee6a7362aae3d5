"""What a release has offered stays, and what it has stored opens."""

import shutil
from pathlib import Path

from devtools.interface import interface, recorded
from memscope_mcp._contrib.netcap import jsonl

SAMPLES = Path(__file__).with_name("samples")


def test_nothing_is_taken_away_and_all_that_is_new_is_recorded():
    present = interface()
    assert sorted(recorded() - present) == [], "programs rely on these"
    assert sorted(present - recorded()) == [], "run: python dev.py docs"


def test_a_stored_script_and_stored_paths(server, child, unique):
    folder = Path(server.ok("attach", pid=child.pid, process_name=unique)["scripts_dir"])
    folder.mkdir(parents=True)
    for name in ("greeting.lua", "health.paths.json"):
        shutil.copy(SAMPLES / name, folder)
    assert server.ok("scripts", action="run", name="greeting", args={"name": "Zoë"})["results"] == {"return": "¡Zoë!"}
    assert "game.exe lead nowhere" in server.ok("lua", script="filterPointerPaths('health', {address = 1})")["note"]


def test_a_stored_recording():
    with (SAMPLES / "chat.jsonl").open("rb") as file:
        packets = [
            jsonl.decode(line, number) for number, line in jsonl.lines(file, compressed=False, check=lambda: None)
        ]
    assert [(packet.get("direction"), packet["data"]) for packet in packets] == [("send", b"hi"), (None, b"")]
