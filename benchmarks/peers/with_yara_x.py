import ctypes
import multiprocessing
import sys
from types import SimpleNamespace

import yara_x

CHUNK, OVERLAP = 1 << 20, 64
CORES, PARTS = 2, 8

main, worker = SimpleNamespace(pool=None), SimpleNamespace()

readv = ctypes.CDLL(None).process_vm_readv
readv.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_ulong]


def prepare(patterns: list[str]) -> None:
    """Starts a process for each core that the scanner uses. Each compiles the patterns."""
    if main.pool:
        main.pool.terminate()
    main.pool = multiprocessing.get_context("fork").Pool(CORES, _compile, (patterns,))
    main.rules = [f"r{index}" for index in range(len(patterns))]


def scan(start: int, size: int) -> list[list[int]]:
    """Each process takes the next part."""
    share = size // PARTS
    parts = [(at, min(share + OVERLAP, start + size - at)) for at in range(start, start + size, share)]
    found = main.pool.starmap(_hits, parts, chunksize=1)
    return [sorted(set().union(*(part.get(rule, ()) for part in found))) for rule in main.rules]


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
