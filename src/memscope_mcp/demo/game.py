"""The demo's target: a world points to a team, and the team to a player, at other addresses in each run."""

import ctypes
import os
import random
import signal
import sys
import time

HEAP_SIZE = 256 << 20
FULL_HEALTH = 731
_FRAME_SECONDS = 0.1  # in which a freeze puts its value back
_PR_SET_PTRACER, _ANY_TRACER = 0x59616D61, -1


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


def _new_world(tracer: int) -> World:
    if sys.platform == "linux":  # under ptrace_scope 1 only ancestors may look in, unless a process admits others
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (tracer, 0, 0, 0)))
    world = World()
    signal.signal(signal.SIGINT, world)  # Python keeps this in a global, as a compiled game keeps its world
    return world


def play() -> int:
    """For a person, whose server is no relative of this process."""
    player = _new_world(_ANY_TRACER).team.leader
    print(f"A small game, with pid {os.getpid()}. Type a number to take that much damage; Ctrl+C ends it.")
    print(f"Health: {player.health}", flush=True)
    for line in sys.stdin:
        try:
            player.health -= int(line.strip() or 0)
            time.sleep(_FRAME_SECONDS)
            print(f"Health: {player.health}", flush=True)
        except ValueError:
            print("That is not a whole number.", flush=True)
    return 0


def main() -> None:
    """For the demo: it prints its pid, and answers each line of damage with the player's health."""
    player = _new_world(os.getppid()).team.leader
    print(os.getpid(), flush=True)
    for damage in sys.stdin:
        player.health -= int(damage)
        print(player.health, flush=True)


if __name__ == "__main__":
    main()
