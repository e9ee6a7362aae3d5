"""The demo's target: somewhere in a large heap, a world points to a team, and the team to a player.

It prints its pid and the world's tag, then answers each line of its input with the player's health.
"""

import ctypes
import os
import random
import struct
import sys

HEAP_SIZE = 256 << 20
TEAM_POINTER, PLAYER_POINTER, HEALTH = 0x10, 0x18, 0x20
_PR_SET_PTRACER = 0x59616D61


def main() -> None:
    if sys.platform == "linux":
        # Under ptrace_scope 1 only ancestors may look in, and the server is a sibling: admit the parent's children.
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (os.getppid(), 0, 0, 0)))
    heap = bytearray(random.randbytes(1 << 20)) * (HEAP_SIZE >> 20)
    base = ctypes.addressof(ctypes.c_char.from_buffer(heap))
    world, team, player = random.sample(range(0, HEAP_SIZE, 4096), 3)
    # A byte at a time, so that the process holds no second copy of the tag.
    tag = [random.randrange(1, 256) for _ in range(12)]
    for index, byte in enumerate(tag):
        heap[world + index] = byte
    struct.pack_into("<Q", heap, world + TEAM_POINTER, base + team)
    struct.pack_into("<Q", heap, team + PLAYER_POINTER, base + player)
    struct.pack_into("<16s", heap, player, b"Player One")
    struct.pack_into("<i", heap, player + HEALTH, random.randrange(100, 1000))
    print(os.getpid(), " ".join(f"{byte:02X}" for byte in tag), flush=True)
    for _ in sys.stdin:
        print(*struct.unpack_from("<i", heap, player + HEALTH), flush=True)


if __name__ == "__main__":
    main()
