"""Packets: dicts whose `data` is bytes, and their forms in Lua."""

import ipaddress
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.plugins.declare import ByteTable

Packet: TypeAlias = dict[str, Any]
_View = TypeVar("_View", bound="PacketView | Packet")

MOST_BYTES = 8 << 20  # of payload in one list, since Lua takes 16 bytes for each
_PREVIEW = 256
_PRINTABLE = bytes(byte if 32 <= byte <= 126 else ord(".") for byte in range(256))
_INET, _INET6 = 2, (10, 23)  # IPv6 has another number on each platform, and a recording may come from either
WINDOWS = sys.platform == "win32"


class Endpoint(NamedTuple):
    ip: str
    port: int

    @property
    def family(self) -> str:
        return "IPv6" if ":" in self.ip else "IPv4"


def refusal(detail: str) -> MemscopeError:
    return MemscopeError(Code.INVALID_ARGUMENT, detail)


def endpoint_of(address: bytes) -> Endpoint | None:
    """From a raw socket address."""
    family, port = int.from_bytes(address[:2], "little"), int.from_bytes(address[2:4], "big")
    if family == _INET and len(address) >= 8:
        return Endpoint(str(ipaddress.IPv4Address(address[4:8])), port)
    if family in _INET6 and len(address) >= 24:
        return Endpoint(str(ipaddress.IPv6Address(address[8:24])), port)
    return None


def for_lua(packet: Packet) -> Packet:
    if not (data := packet.get("data")):
        return {**packet, "data": None}
    preview = data[:_PREVIEW]
    previews = {"data_hex": preview.hex(" ").upper(), "data_ascii": preview.translate(_PRINTABLE)}
    return {**packet, "data": ByteTable(data), **previews}


def as_bytes(items: list[int] | None) -> bytes:
    try:
        return bytes(items or ())
    except ValueError:
        raise refusal("A byte must be from 0 to 255.") from None


class PacketView(Protocol):
    def get(self, key: str) -> Any: ...
    def bytes_of(self, key: str) -> bytes: ...


class StoredPacket(dict[str, Any]):
    def bytes_of(self, key: str) -> bytes:
        return bytes(self[key])


def in_stream_order(packets: list[_View], rank: Callable[[_View], int]) -> list[_View]:
    """The same places for each socket's sends and for its receives, but filled in the order of `rank`."""
    streams: dict[tuple[Any, Any], list[_View]] = {}
    for packet in sorted(packets, key=rank)[::-1]:
        streams.setdefault((packet.get("socket"), packet.get("direction")), []).append(packet)
    return [streams[packet.get("socket"), packet.get("direction")].pop() for packet in packets]


def transferred(packet: PacketView) -> tuple[bytes, int]:
    """What the packet adds to its stream: the bytes that were kept, and how many more were not."""
    data = packet.bytes_of("data")
    size, result = packet.get("size"), packet.get("result")
    size = size if type(size) is int else len(data)
    if packet.get("hook_name") in ("send", "sendto") and type(result) is int:
        size = max(0, min(size, result))  # its size is what was offered
    return (b"", 0) if packet.get("peek") else (data[:size], max(0, size - len(data)))
