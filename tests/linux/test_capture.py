"""netcap on what only Linux has."""

import socket
import subprocess

import pytest

from tests.support.marks import needs_x64
from tests.support.traffic import PROGRAMS, Talker, bundled_server, captured, frames, stream

pytestmark = needs_x64
MPTCP = 262  # conda's Python lacks the name


def has_mptcp():
    try:
        socket.socket(proto=MPTCP).close()
    except OSError:
        return False
    return True


@pytest.fixture(scope="module")
def bundled(tmp_path_factory):
    with bundled_server(tmp_path_factory.mktemp("home")) as server:
        yield server


@pytest.fixture
def talker(bundled):
    with Talker() as talker:
        bundled.ok("attach", pid=talker.pid)
        bundled.lua("startCapture({connect = false})")
        yield talker


@pytest.mark.parametrize("flags", [[], ["-Wl,--eh-frame-hdr"]], ids=["without an unwind table", "with one"])
def test_musl_whose_functions_call_one_another(bundled, tmp_path, flags):
    source = PROGRAMS / "linux" / "musl_traffic.c"
    subprocess.run(["musl-gcc", "-O2", *flags, source, "-o", tmp_path / "musl"], check=True)
    with Talker(tmp_path / "musl") as talker:
        bundled.ok("attach", pid=talker.pid)
        bundled.lua("startCapture({lifecycle = true})")
        port = talker.do("talk")
        names = ["connect", "accept4", "send", "sendto", "recv", "recvfrom", "close", "close"]
        rows = captured(bundled, "hook_name", "local_port", "remote_port")
        assert [(name, port in ports) for name, *ports in rows] == [(name, True) for name in names]
        talker.do("talk")
        one_by_one = "local names = {} for _ = 1, 20 do for _, p in ipairs(readPackets(1)) do %s end end return names"
        assert bundled.lua(one_by_one % "names[#names + 1] = p.hook_name") == names


@pytest.mark.parametrize("kind", ["tcp", "unix", *["mptcp"] * has_mptcp()])
def test_only_tcp_discards_for_msg_trunc(bundled, talker, kind):
    told = talker.do(f"discard {kind}")
    assert told["buffer"] == ("abcd" if kind == "unix" else "????")
    first = ("abcd", 4, None) if kind == "unix" else (None, 4, True)
    rows = captured(bundled, "protocol", "data_ascii", "size", "truncated")
    assert rows[1:] == [(kind, *first), (kind, "ef", 2, None)]
    if kind != "unix":
        packet, info = bundled.lua(f"return {{packets[3], getSocketInfo({told['socket']})}}")
        for side, end in zip(("local", "remote"), told["ends"], strict=True):
            assert [packet[f"{side}_ip"], packet[f"{side}_port"]] == [info[f"{side}_addr"], info[f"{side}_port"]] == end


def test_what_the_error_queue_gives_was_not_received(bundled, talker, unique):
    told = talker.do("bounce")
    assert captured(bundled, "data_ascii", "error_queue") == [("lost", None), (told["data"], True)]
    path = bundled.lua(f"feedPackets(packets) return exportPcap(packets, '{unique}').path")
    assert stream(bundled, told["socket"], "recv") == b""
    assert frames(path, "udp", "ip.dst", "frame.comment") == [("127.0.0.1", "Unknown, and made up: local address.")]


def test_duplicates_of_a_descriptor_share_their_connection(bundled, talker, unique):
    bundled.lua("stopCapture() startCapture()")
    twin = talker.do("duplicate")
    path = bundled.lua(f"packets = readPackets() feedPackets(packets) return exportPcap(packets, '{unique}').path")
    assert stream(bundled, twin, "send") == b"one two"
    assert frames(path, "tcp.len > 0 || tcp.flags.fin == 1", "tcp.stream", "tcp.len")[:3] == [
        *(("0", "4"), ("0", "3"), ("0", "0"))
    ]
