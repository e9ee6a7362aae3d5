import sys
import time

from PyMemoryEditor import OpenProcess


def scan_int32(value: int, start: int, size: int) -> tuple[float, list[int]]:
    """Searches one region, at aligned addresses as we do by default."""
    with OpenProcess(pid=int(sys.argv[1])) as process:
        (heap,) = (row for row in process.snapshot_memory_regions() if (row.address, row.size) == (start, size))
        started = time.perf_counter()
        found = list(process.search_by_value(int, 4, value, memory_regions=[heap]))
        return time.perf_counter() - started, found
