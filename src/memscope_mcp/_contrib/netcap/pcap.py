"""Packets as pcapng. The hooks see no headers, so these are made up around the true payloads."""

import ipaddress
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import dpkt

from memscope_mcp._contrib.netcap.packets import Endpoint, as_bytes, endpoint_of, transferred
from memscope_mcp.plugins.declare import Row

_LINKTYPE_RAW = 101
_SEGMENT = 32768
_FIRST_PORT, _PORTS = 20000, 40000
# Reserved for documentation, so that nobody takes them for real ones.
_UNKNOWN = {"IPv4": ("192.0.2.1", "192.0.2.2"), "IPv6": ("2001:db8::1", "2001:db8::2")}
_SYN, _ACK, _PUSH, _FIN = dpkt.tcp.TH_SYN, dpkt.tcp.TH_ACK, dpkt.tcp.TH_PUSH, dpkt.tcp.TH_FIN


@dataclass
class _Socket:
    number: int  # of the sockets met so far
    local: Endpoint | None = None
    remote: Endpoint | None = None
    opener: str | None = None  # the direction of the first segment
    sent: dict[str, int] = field(default_factory=dict)

    def ends(self, direction: str, peer: Endpoint | None = None) -> tuple[Endpoint, Endpoint]:
        """Source and destination."""
        remote = peer or self.remote
        family = (remote or self.local or Endpoint("", 0)).family
        port = _FIRST_PORT + self.number % _PORTS
        is_known = self.local and self.local.family == family and self.local.port
        local = self.local if self.local and is_known else Endpoint(_UNKNOWN[family][0], port)
        remote = remote or Endpoint(_UNKNOWN[family][1], port)
        return (local, remote) if direction == "send" else (remote, local)


class _Export:
    def __init__(self, file: BinaryIO) -> None:
        self._writer = dpkt.pcapng.Writer(file, snaplen=1 << 17, linktype=_LINKTYPE_RAW)
        self._sockets: dict[Any, _Socket] = {}
        self._count = 0
        self._seconds = 0.0

    def add(self, packet: Row, seconds: float) -> None:
        self._seconds = seconds
        direction, handle = packet.get("direction"), packet.get("socket")
        if direction == "accept" or handle not in self._sockets:
            self._count += 1
            self._sockets[handle] = _Socket(self._count)
        socket = self._sockets[handle]
        if direction == "bind":
            socket.local = endpoint_of(as_bytes(packet.items_of("data")))
        elif direction in ("connect", "accept"):
            socket.remote = endpoint_of(as_bytes(packet.items_of("data")))
            socket.opener = "send" if direction == "connect" else "recv"
        elif direction == "close":
            if self._sockets.pop(handle).sent:
                self._segment(socket, "send", _FIN | _ACK)
        elif direction in ("send", "recv"):
            self._transfer(socket, packet, direction)

    def _transfer(self, socket: _Socket, packet: Row, direction: str) -> None:
        data, missing = transferred(packet)
        if packet.get("peer_ip") is not None:
            if data or missing:
                source, destination = socket.ends(direction, Endpoint(packet.get("peer_ip"), packet.get("peer_port")))
                datagram = dpkt.udp.UDP(sport=source.port, dport=destination.port, ulen=8 + len(data), data=data)
                self._frame(source, destination, dpkt.ip.IP_PROTO_UDP, datagram)
            return
        if not socket.sent and (data or missing):
            first = socket.opener or direction
            socket.sent = {"send": 0, "recv": 0}
            for way, flags in ((first, _SYN), (_other(first), _SYN | _ACK), (first, _ACK)):
                self._segment(socket, way, flags)
        if socket.sent:
            # Wireshark reports skipped sequence numbers as a missing segment.
            socket.sent[direction] += bool(packet.get("follows_loss"))
            for start in range(0, len(data), _SEGMENT):
                self._segment(socket, direction, _PUSH | _ACK, data[start : start + _SEGMENT])
            socket.sent[direction] += missing

    def _segment(self, socket: _Socket, direction: str, flags: int, data: bytes = b"") -> None:
        source, destination = socket.ends(direction)
        numbers = {"seq": socket.sent[direction] % (1 << 32), "ack": socket.sent[_other(direction)] % (1 << 32)}
        segment = dpkt.tcp.TCP(sport=source.port, dport=destination.port, flags=flags, data=data, **numbers)
        self._frame(source, destination, dpkt.ip.IP_PROTO_TCP, segment)
        socket.sent[direction] += len(data) + bool(flags & (_SYN | _FIN))

    def _frame(self, source: Endpoint, destination: Endpoint, protocol: int, payload: Any) -> None:
        ends = {"src": ipaddress.ip_address(source.ip).packed, "dst": ipaddress.ip_address(destination.ip).packed}
        if source.family == "IPv4":
            frame = dpkt.ip.IP(p=protocol, data=payload, **ends)
        else:
            frame = dpkt.ip6.IP6(nxt=protocol, hlim=64, plen=len(payload), data=payload, **ends)
        self._writer.writepkt(bytes(frame), self._seconds)


def _other(direction: str) -> str:
    return "recv" if direction == "send" else "send"


def write_pcapng(file: BinaryIO, packets: list[Row]) -> None:
    """In the order in which they took effect. A CPU tick counts as a nanosecond."""
    timed = [(ticks if type(ticks := packet.get("timestamp")) is int else 0, packet) for packet in packets]
    timed = sorted((pair for pair in timed if pair[1].get("socket") is not None), key=lambda pair: pair[0])
    export = _Export(file)
    for ticks, packet in timed:
        export.add(packet, (ticks - timed[0][0]) / 1e9)
