"""Packets as pcapng. The hooks see no headers, so these are made up around the true payloads."""

import ipaddress
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, BinaryIO

import dpkt

from memscope_mcp._contrib.netcap.packets import (
    Endpoint,
    PacketView,
    endpoint_of,
    in_stream_order,
    refusal,
    transferred,
)

_LINKTYPE_RAW = 101
_SEGMENT, _LARGEST_DATAGRAM = 32768, 65507
_STRETCH = 2000
_FIRST_PORT, _PORTS = 20000, 40000
# Reserved for documentation, so that nobody takes them for real ones.
_UNKNOWN = {"IPv4": ("192.0.2.1", "192.0.2.2"), "IPv6": ("2001:db8::1", "2001:db8::2")}
_SYN, _ACK, _PUSH, _FIN = dpkt.tcp.TH_SYN, dpkt.tcp.TH_ACK, dpkt.tcp.TH_PUSH, dpkt.tcp.TH_FIN


@dataclass
class _Socket:
    number: int  # of the sockets met so far
    local: Endpoint | None = None
    remote: Endpoint | None = None
    peer: Endpoint | None = None  # of its last datagram
    opener: str | None = None  # the direction of the first segment
    sent: dict[str, int] = field(default_factory=dict)

    def ends(self, direction: str) -> tuple[Endpoint, Endpoint]:
        """Source and destination."""
        remote = self.peer or self.remote
        family = (remote or self.local or Endpoint("", 0)).family
        port = _FIRST_PORT + self.number % _PORTS
        is_known = self.local and self.local.family == family and self.local.port
        local = self.local if self.local and is_known else Endpoint(_UNKNOWN[family][0], port)
        remote = remote or Endpoint(_UNKNOWN[family][1], port)
        return (local, remote) if direction == "send" else (remote, local)


class _Export:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        dpkt.pcapng.Writer(file, snaplen=1 << 17, linktype=_LINKTYPE_RAW)  # writes the headers
        self._sockets: dict[Any, _Socket] = {}
        self._count = 0
        self._start: int | None = None
        self._microseconds = 0

    def add(self, packet: PacketView) -> None:
        self._start = _ticks(packet) if self._start is None else self._start
        self._microseconds = max(self._microseconds, (_ticks(packet) - self._start) // 1000)
        direction, handle = packet.get("direction"), packet.get("socket")
        if direction == "accept" or handle not in self._sockets:
            self._count += 1
            self._sockets[handle] = _Socket(self._count)
        socket = self._sockets[handle]
        if direction == "bind":
            socket.local = endpoint_of(packet.bytes_of("data"))
        elif direction in ("connect", "accept"):
            socket.remote = endpoint_of(packet.bytes_of("data"))
            socket.opener = "send" if direction == "connect" else "recv"
        elif direction == "close":
            if self._sockets.pop(handle).sent:
                for way in ("send", "recv") if packet.get("follows_loss") else ():
                    self._skip(socket, way, 1)
                self._segment(socket, "send", _FIN | _ACK)
        elif direction in ("send", "recv"):
            self._transfer(socket, packet, direction)

    def _transfer(self, socket: _Socket, packet: PacketView, direction: str) -> None:
        data, missing = transferred(packet)
        if packet.get("peer_ip") is not None:
            socket.peer = Endpoint(packet.get("peer_ip"), packet.get("peer_port"))
        if socket.peer:
            if not packet.get("peek") and (packet.get("result") or 0) >= 0:
                source, destination = socket.ends(direction)
                data += bytes(missing := min(missing, _LARGEST_DATAGRAM - len(data)))
                datagram = dpkt.udp.UDP(sport=source.port, dport=destination.port, ulen=8 + len(data), data=data)
                self._frame(source, destination, dpkt.ip.IP_PROTO_UDP, datagram, missing)
            return
        if not socket.sent and (data or missing):
            first = socket.opener or direction
            socket.sent = {"send": 0, "recv": 0}
            for way, flags in ((first, _SYN), (_other(first), _SYN | _ACK), (first, _ACK)):
                self._segment(socket, way, flags)
        if socket.sent:
            self._skip(socket, direction, bool(packet.get("follows_loss") or packet.get("out_of_order")))
            for start in range(0, len(data), _SEGMENT):
                self._segment(socket, direction, _PUSH | _ACK, data[start : start + _SEGMENT])
            self._skip(socket, direction, missing)

    def _skip(self, socket: _Socket, direction: str, count: int) -> None:
        """Wireshark reports skipped sequence numbers as a missing segment."""
        if count:
            socket.sent[direction] += count
            self._segment(socket, direction, _ACK)

    def _segment(self, socket: _Socket, direction: str, flags: int, data: bytes = b"") -> None:
        source, destination = socket.ends(direction)
        numbers = {"seq": socket.sent[direction] % (1 << 32), "ack": socket.sent[_other(direction)] % (1 << 32)}
        segment = dpkt.tcp.TCP(sport=source.port, dport=destination.port, flags=flags, data=data, **numbers)
        self._frame(source, destination, dpkt.ip.IP_PROTO_TCP, segment)
        socket.sent[direction] += len(data) + bool(flags & (_SYN | _FIN))

    def _frame(self, source: Endpoint, destination: Endpoint, protocol: int, payload: Any, cut: int = 0) -> None:
        ends = {"src": ipaddress.ip_address(source.ip).packed, "dst": ipaddress.ip_address(destination.ip).packed}
        if source.family == "IPv4":
            frame = dpkt.ip.IP(p=protocol, data=payload, **ends)
        else:
            frame = dpkt.ip6.IP6(nxt=protocol, hlim=64, plen=len(payload), data=payload, **ends)
        # An Enhanced Packet Block. dpkt's cannot say that a packet was longer than what was kept of it.
        kept = (whole := bytes(frame))[: len(whole) - cut]
        size = 32 + len(kept) + -len(kept) % 4
        head = struct.pack("=7I", 6, size, 0, *divmod(self._microseconds, 1 << 32), len(kept), len(whole))
        self._file.write((head + kept).ljust(size - 4, b"\0") + struct.pack("=I", size))


def _other(direction: str) -> str:
    return "recv" if direction == "send" else "send"


def write_pcapng(file: BinaryIO, packets: Iterable[PacketView]) -> None:
    """In the order in which they took effect, a stretch at a time. A CPU tick counts as a nanosecond."""
    export, wanted = _Export(file), (packet for packet in packets if packet.get("socket") is not None)
    while stretch := list(islice(wanted, _STRETCH)):
        for packet in _by_time(stretch):
            try:
                export.add(packet)
            except (ValueError, TypeError, dpkt.Error, struct.error) as error:
                raise refusal(f"The packet with the sequence {packet.get('sequence')} is malformed: {error}") from None


def _by_time(packets: list[PacketView]) -> list[PacketView]:
    """Each stream keeps the order that it has."""
    places = {id(packet): place for place, packet in enumerate(packets)}
    return in_stream_order(sorted(packets, key=_ticks), lambda packet: places[id(packet)])


def _ticks(packet: PacketView) -> int:
    return ticks if type(ticks := packet.get("timestamp")) is int else 0
