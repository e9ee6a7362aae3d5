"""The format of a recording: one JSON object to a line, plain or in gzip."""

import gzip
import json
import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO

from memscope_mcp._contrib.netcap.packets import Packet
from memscope_mcp.errors import Code, MemscopeError

MAX_LINE = 4 << 20
_MAX_EXPANSION, _FREE_EXPANSION = 250, 64 << 20
_LEADING_KEYS = (
    "direction",
    "socket",
    "socket_hex",
    "timestamp",
    "sequence",
    "size",
    "captured",
    "result",
    "caller",
    "hook_name",
)
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


def encode(packet: Packet) -> bytes:
    record = {key: packet[key] for key in _LEADING_KEYS if key in packet and "type" not in packet}
    if packet.get("data"):
        record["data_hex"] = packet["data"].hex(" ").upper()
    record |= {key: value for key, value in packet.items() if key not in record and key != "data"}
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


def decode(line: bytes, number: int) -> Packet:
    try:
        if not isinstance(packet := json.loads(line.decode(), parse_int=_integer), dict):
            raise ValueError("it is no JSON object")
        packet["data"] = bytes.fromhex(packet.get("data_hex") or "")
    except (ValueError, TypeError, RecursionError) as error:
        raise MemscopeError(Code.READ_FAILED, f"Line {number} of the recording is malformed: {error}") from None
    return packet


def _integer(text: str) -> int:
    if not -(1 << 63) <= (value := int(text)) < 1 << 64:
        raise ValueError("an integer has more than 64 bits")
    return value


def lines(file: BinaryIO, *, compressed: bool, check: Callable[[], None]) -> Iterator[tuple[int, bytes]]:
    """Those that are not blank, with their numbers."""
    source = gzip.GzipFile(fileobj=file) if compressed else file
    number = expanded = 0
    try:
        while line := source.readline(MAX_LINE + 1):
            number += 1
            expanded += len(line)
            if len(line) > MAX_LINE:
                raise MemscopeError(
                    Code.LIMIT_EXCEEDED, f"Line {number} of the recording is over {MAX_LINE} bytes long."
                )
            if compressed and expanded > _FREE_EXPANSION and expanded > _MAX_EXPANSION * file.tell():
                detail = (
                    f"The recording expands to over {_MAX_EXPANSION} times its size. If you trust it, unpack it first."
                )
                raise MemscopeError(Code.LIMIT_EXCEEDED, detail)
            if number % 1024 == 0:
                check()
            if not (line := line.removeprefix(_BYTE_ORDER_MARK) if number == 1 else line).isspace() and line:
                yield number, line
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise MemscopeError(Code.READ_FAILED, f"The gzip data is damaged after line {number}: {error}.") from None
