import ctypes
import multiprocessing
import statistics
import sys
import time
from types import SimpleNamespace

import yara_x

CHUNK, OVERLAP = 1 << 20, 64
CORES, PARTS, ROUNDS = 2, 8, 8

worker = SimpleNamespace()

readv = ctypes.CDLL(None).process_vm_readv
readv.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_ulong]


def scan(patterns: list[str], start: int, size: int) -> tuple[float, list[list[int]]]:
    """On as many cores as the scanner uses, each with a process of its own that takes the next part."""
    times, share = [], size // PARTS
    parts = [(at, min(share + OVERLAP, start + size - at)) for at in range(start, start + size, share)]
    with multiprocessing.get_context("fork").Pool(CORES, _compile, (patterns,)) as pool:
        for _ in range(ROUNDS):
            started = time.perf_counter()
            found = pool.starmap(_hits, parts, chunksize=1)
            times.append(time.perf_counter() - started)
    hits = (set().union(*(part.get(f"r{index}", ()) for part in found)) for index in range(len(patterns)))
    return statistics.median(times[1:]), [sorted(each) for each in hits]  # the first waits for the compiler


def _compile(patterns: list[str]) -> None:
    rules = (f"rule r{index} {{ strings: $a = {{ {text} }} condition: $a }}" for index, text in enumerate(patterns))
    worker.scanner, worker.data = yara_x.Scanner(yara_x.compile("\n".join(rules))), bytes(CHUNK)


def _hits(start: int, size: int) -> dict[str, set[int]]:
    """It cannot read a process and takes only `bytes`, so the copy limit's loop fills one in place."""
    data, found = worker.data, {}
    buffer = ctypes.cast(data, ctypes.c_void_p).value
    skip = -buffer % 64  # the kernel copies fastest between places that are aligned alike
    length = CHUNK - 64
    local, remote = (ctypes.c_size_t * 2)(buffer + skip, length), (ctypes.c_size_t * 2)(0, length)
    for address in range(start, start + size, length - OVERLAP):
        remote[0] = min(address, start + size - length)
        if readv(int(sys.argv[1]), local, 1, remote, 1, 0) != length:
            raise OSError("the copy failed")
        for rule in worker.scanner.scan(data).matching_rules:
            hits = (remote[0] + hit.offset - skip for hit in rule.patterns[0].matches)
            found.setdefault(rule.identifier, set()).update(hits)
    return found
