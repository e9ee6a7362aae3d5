"""A program whose heap is dense with pointers. It makes so many Python objects, prints a line, and waits."""

import ctypes
import gc
import json
import os
import random
import sys


class Unit:
    __slots__ = ("health", "name", "number", "others", "team")


def main(count: int, offsets: list[int]) -> None:
    gc.disable()  # only to start sooner
    rng, units, teams = random.Random(1), [Unit() for _ in range(count)], [{"team": n} for n in range(1000)]
    for number, (unit, far) in enumerate(zip(units, rng.choices(units, k=count), strict=True)):
        unit.number, unit.health, unit.name = number, number / 7, f"unit {number}"
        unit.team, unit.others = teams[number % len(teams)], [units[number - 1], far]
    # One known path leads to a unit. It starts at a global variable that only `input` would use.
    root = ctypes.c_void_p.in_dll(ctypes.pythonapi, "PyOS_InputHook")
    blocks, slot = [ctypes.create_string_buffer(4096) for _ in offsets[:-1]], root
    for block, offset in zip(blocks, offsets, strict=False):
        slot.value = ctypes.addressof(block)
        slot = ctypes.c_void_p.from_buffer(block, offset)
    slot.value = id(units[count // 2])
    print(json.dumps([os.getpid(), ctypes.addressof(root), slot.value + offsets[-1]]), flush=True)
    sys.stdin.read()


main(int(sys.argv[1]), json.loads(sys.argv[2]))
