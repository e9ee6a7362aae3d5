"""The demo's target: a world points to a team, and the team to a player, at other addresses in each run.

It prints its pid. Then it takes each line of its input as an amount of damage, and answers with the player's health.
"""

import ctypes
import os
import random
import signal
import sys

HEAP_SIZE = 256 << 20
FULL_HEALTH = 731
_PR_SET_PTRACER = 0x59616D61


class Player(ctypes.Structure):
    _fields_ = (("health", ctypes.c_int32), ("name", ctypes.c_char * 12))


class Team:
    __slots__ = ("leader",)

    def __init__(self) -> None:
        self.leader = Player(FULL_HEALTH, b"Player One")


class World:
    __slots__ = ("scenery", "team")

    def __init__(self) -> None:
        self.scenery = [random.randbytes(random.randrange(200)) for _ in range(random.randrange(5000))]
        self.scenery.append(random.randbytes(1 << 20) * (HEAP_SIZE >> 20))
        self.team = Team()

    def __call__(self, *_: object) -> None:
        sys.exit()


def main() -> None:
    if sys.platform == "linux":
        # Under ptrace_scope 1 only ancestors may look in, and the server is a sibling: admit the parent's children.
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (os.getppid(), 0, 0, 0)))
    world = World()
    signal.signal(signal.SIGINT, world)  # Python keeps this in a global, as a compiled game keeps its world
    print(os.getpid(), flush=True)
    for damage in sys.stdin:
        world.team.leader.health -= int(damage)
        print(world.team.leader.health, flush=True)


if __name__ == "__main__":
    main()
