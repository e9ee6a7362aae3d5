"""The bytes of each socket and direction, joined across packets but never across a gap."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from memscope_mcp._contrib.netcap.packets import refusal, transferred
from memscope_mcp.extensions import ExtensionContext
from memscope_mcp.plugins.declare import ByteTable, Fails, Integer, Rows, Text, lua_function

_KEPT = 1 << 20
_MOST_PIECES = 4096
_DIRECTIONS = ("send", "recv", "close", "connect", "accept")
_FED = 'clearStream()\nfeedPackets({{direction = "recv", socket = 4, data = {1, 2}}})\n'


@dataclass
class _Piece:
    data: bytearray = field(default_factory=bytearray)
    gap: int | bool = False  # the bytes that are missing after it; True if nobody knows how many


class _Stream:
    def __init__(self) -> None:
        self.pieces = deque([_Piece()])
        self.length = self.total = self.evicted = 0
        self.has_ended = False

    def feed(self, data: bytes, missing_after: int | bool, follows_gap: bool) -> int:
        """Returns the number of new gaps. What a new connection of the same socket sends lies after one."""
        follows_gap = follows_gap or (self.has_ended and bool(self.pieces[-1].data))
        self.has_ended = False
        if follows_gap:
            self.note_gap(True)
        self._add(data)
        if missing_after:
            self.note_gap(missing_after)
        return follows_gap + bool(missing_after)

    def _add(self, data: bytes) -> None:
        if data and self.pieces[-1].gap:
            self.pieces.append(_Piece())
        self.pieces[-1].data += data
        self.length += len(data)
        self.total += len(data)
        while self.length > _KEPT or len(self.pieces) > _MOST_PIECES:
            self.evicted += self.consume(self.length - _KEPT if self.length > _KEPT else _KEPT)

    def note_gap(self, size: int | bool) -> None:
        last = self.pieces[-1]
        last.gap = True if size is True or last.gap is True else last.gap + size

    def consume(self, count: int) -> int:
        first = self.pieces[0]
        count = min(count, len(first.data))
        del first.data[:count]
        self.length -= count
        if not first.data and len(self.pieces) > 1:
            self.pieces.popleft()
        return count


class Streams:
    def __init__(self, ctx: ExtensionContext) -> None:
        self._ctx = ctx
        self._sockets: dict[int, dict[str, _Stream]] = {}

    @lua_function("feedPackets", fails=Fails.RAISES, example=f"{_FED}getStream(4).length --> 2")
    def feed(self, packets: Rows) -> dict[str, Any]:
        """Appends what send and recv packets really transferred to their streams, which keep their newest MiB. Gives
        {sockets_updated, bytes_added}, and gaps if payloads were cut or calls dropped."""
        chosen = [row for row in packets if row.get("direction") in _DIRECTIONS and row.get("socket") is not None]
        parts = [(row, _socket_number(row.get("socket")), *transferred(row)) for row in chosen]
        updated, added, gaps = set(), 0, 0
        for packet, socket, data, missing in parts:
            is_broken = bool(packet.get("follows_loss") or packet.get("out_of_order"))
            if packet.get("direction") not in ("send", "recv"):
                for stream in self._sockets.get(socket, {}).values():
                    stream.has_ended = True
                    if is_broken:
                        gaps += 1
                        stream.note_gap(True)
            elif data or missing or is_broken:
                ways = self._sockets.setdefault(socket, {"send": _Stream(), "recv": _Stream()})
                gaps += ways[packet.get("direction")].feed(
                    data, True if packet.get("out_of_order") else missing, is_broken
                )
                updated.add(socket)
                added += len(data)
        if gaps:
            cause = "a payload was cut (see max_packet_size), calls were dropped, or a socket was used again"
            self._ctx.log_error("feedPackets", RuntimeError(f"The streams have {gaps} new gaps: {cause}."))
        return {"sockets_updated": len(updated), "bytes_added": added, "gaps": gaps or None}

    @lua_function("getStream", fails=Fails.RAISES, example=f'{_FED}getStream(4, "recv").data --> {{1, 2}}')
    def get(self, socket: Integer, direction: Text = "recv") -> dict[str, Any] | None:
        """A stream's unconsumed bytes as {data, length, total_fed}, or nil. They end at a gap, and then gap is the
        number of missing bytes, or true if that is unknown. Consuming them all moves past it."""
        if not (stream := self._stream(socket, direction)):
            return None
        first = stream.pieces[0]
        data = {"data": ByteTable(bytes(first.data)), "length": len(first.data), "total_fed": stream.total}
        return {**data, "gap": first.gap or None, "evicted": stream.evicted or None}

    @lua_function("consumeStream", fails=Fails.RAISES, example=f'{_FED}consumeStream(4, "recv", 5) --> 2')
    def consume(self, socket: Integer, direction: Text | None, count: Integer) -> int:
        """Removes up to `count` bytes from the front, and gives their number."""
        if count < 0:
            raise refusal(f"The count must not be negative, but it is {count}.")
        return stream.consume(count) if (stream := self._stream(socket, direction)) else 0

    @lua_function("listStreams", fails=Fails.RAISES, example=f'{_FED}listStreams()["0x4"].recv_total --> 2')
    def summary(self) -> dict[str, Any]:
        """By socket_hex: {send_length, recv_length, send_total, recv_total}."""
        return {
            hex(socket): {
                f"{way}_{key}": getattr(stream, key) for way, stream in ways.items() for key in ("length", "total")
            }
            for socket, ways in self._sockets.items()
        }

    @lua_function("clearStream", fails=Fails.RAISES, example="clearStream() --> true")
    def clear(self, socket: Integer | None = None) -> bool:
        """Forgets one socket's streams, or all."""
        for number in list(self._sockets) if socket is None else [socket]:
            self._sockets.pop(number, None)
        return True

    def _stream(self, socket: int, direction: str | None) -> _Stream | None:
        return self._sockets.get(socket, {}).get("send" if direction == "send" else "recv")


def _socket_number(value: Any) -> int:
    try:
        return int(value, 0) if isinstance(value, str) else int(value)
    except (TypeError, ValueError, OverflowError):
        raise refusal(f"A packet's socket must be a number, not {value!r}.") from None
