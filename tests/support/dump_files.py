"""Small dumps of both kinds, built from the formats' published layouts, so that each host can open the other's."""

import struct

BASE, MODULE, STACK = 0x10000, 0x400000, 0x7000000


def minidump(ranges, *, architecture=9, full=True, regions=None, system=2, exception=None):
    """`ranges` pairs addresses with bytes. It has the module game.exe and the thread 7, of the process 99."""
    data, directory = bytearray(32 + 12 * 7), []

    def place(blob):
        data.extend(blob)
        return len(data) - len(blob)

    def stream(kind, blob):
        directory.append(struct.pack("<III", kind, len(blob), place(blob)))

    path = "C:\\Games\\gämé.exe".encode("utf-16-le")
    stream(7, struct.pack("<H18xI32x", architecture, system))
    if exception:
        stream(6, struct.pack("<I4xI12xQ136x", 7, *exception))
    stream(15, struct.pack("<III12x", 24, 1, 99))
    stream(4, struct.pack("<IQIIII84x", 1, MODULE, 0x2000, 0, 0, place(struct.pack("<I", len(path)) + path)))
    stream(3, struct.pack("<I4IQQII8x", 1, 7, 0, 0, 0, 0, STACK, 0x1000, 0))
    if regions is not None:
        rows = [struct.pack("<QQQQIIII", start, start, 4, size, 0x1000, 4, 0x20000, 0) for start, size in regions]
        stream(16, struct.pack("<IIQ", 16, 48, len(rows)) + b"".join(rows))
    if full:
        rows = b"".join(struct.pack("<QQ", start, len(blob)) for start, blob in ranges)
        stream(9, struct.pack("<QQ", len(ranges), len(data) + 16 + len(rows)) + rows)
        place(b"".join(blob for _, blob in ranges))
    else:
        rows = b"".join(struct.pack("<QII", start, len(blob), place(blob)) for start, blob in ranges)
        stream(5, struct.pack("<I", len(ranges)) + rows)
    head = struct.pack("<4s5IQ", b"MDMP", 0xA793, len(directory), 32, 0, 0, 2 * full) + b"".join(directory)
    return head + bytes(data[len(head) :])


def core(ranges, *, machine=62, word_size=2, sizes=None, signal=0):
    """`sizes` may claim more for a range than its bytes, in the file and in memory."""

    def note(kind, blob):
        return struct.pack("<III8s", 5, len(blob), kind, b"CORE") + blob

    notes = note(3, struct.pack("<24xI12x16s80x", 99, b"game")) + note(
        1, struct.pack("<12xH18xI204xQ88x", signal, 7, BASE)
    )
    offset = 64 + 56 * (1 + len(ranges))
    rows = [struct.pack("<II6Q", 4, 0, offset, 0, 0, len(notes), 0, 4)]
    offset += len(notes)
    for start, blob in ranges:
        rows.append(struct.pack("<II6Q", 1, 6, offset, start, 0, *(sizes or {}).get(start, [len(blob)] * 2), 1))
        offset += len(blob)
    head = struct.pack(
        "<4s3B9xHHI3QI6H", b"\x7fELF", word_size, 1, 1, 4, machine, 1, 0, 64, 0, 0, 64, 56, len(rows), 0, 0, 0
    )
    return head + b"".join(rows) + notes + b"".join(blob for _, blob in ranges)
