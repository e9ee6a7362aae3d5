import ctypes
import statistics
import sys
import time

import yara_x

CHUNK, OVERLAP = 1 << 20, 64

readv = ctypes.CDLL(None).process_vm_readv
readv.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_ulong]


def scan(patterns: list[str], start: int, size: int) -> tuple[float, list[list[int]]]:
    rules = (f"rule r{index} {{ strings: $a = {{ {text} }} condition: $a }}" for index, text in enumerate(patterns))
    scanner, times = yara_x.Scanner(yara_x.compile("\n".join(rules))), []
    for _ in range(3):
        started = time.perf_counter()
        found = _hits(scanner, start, size)
        times.append(time.perf_counter() - started)
    return statistics.median(times), [sorted(found.get(f"r{index}", ())) for index in range(len(patterns))]


def _hits(scanner: yara_x.Scanner, start: int, size: int) -> dict[str, set[int]]:
    """It cannot read a process and takes only `bytes`, so the copy limit's loop fills one in place."""
    data, found = bytes(CHUNK), {}
    buffer = ctypes.cast(data, ctypes.c_void_p).value
    skip = -buffer % 64  # the kernel copies fastest between places that are aligned alike
    length = CHUNK - 64
    local, remote = (ctypes.c_size_t * 2)(buffer + skip, length), (ctypes.c_size_t * 2)(0, length)
    for address in range(start, start + size, length - OVERLAP):
        remote[0] = min(address, start + size - length)
        if readv(int(sys.argv[1]), local, 1, remote, 1, 0) != length:
            raise OSError("the copy failed")
        for rule in scanner.scan(data).matching_rules:
            hits = (remote[0] + hit.offset - skip for hit in rule.patterns[0].matches)
            found.setdefault(rule.identifier, set()).update(hits)
    return found
