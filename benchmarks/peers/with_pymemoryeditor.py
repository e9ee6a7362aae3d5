import sys
import time

from PyMemoryEditor import OpenProcess


def scan_int32(value: int) -> tuple[float, list[int]]:
    with OpenProcess(pid=int(sys.argv[1])) as process:
        started = time.perf_counter()
        found = list(process.search_by_value(int, 4, value, writeable_only=True))
    return time.perf_counter() - started, found
