"""Pattern scans of a live 1 GiB heap, and of real machine code, beside the copy limit and 0.4.0."""

import random
import re
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy

from benchmarks.baseline import copy_loop, peer_command
from benchmarks.report import Report, expect, interleaved, seconds
from tests.support.child import MIB, WINDOWS, Child
from tests.support.client import Server, addresses

HEAP = 1024 * MIB
PEER_SHARE = 128 * MIB  # 0.4.0 cannot finish the whole heap within its timeout, so it scans the last part
ROUNDS = 3 if WINDOWS else 9
ONE_TARGET, MANY_TARGET = (0.7, 0.5) if WINDOWS else (0.8, 0.25)

SHAPES = {
    "exact": "RR RR RR RR RR RR RR RR RR RR RR RR",
    "code signature": "48 8B 05 ?? ?? ?? ?? 48 85 C0 74 ?? 48 8B 88 RR RR 00 00",
    "every other byte wild": "RR ?? RR ?? RR ?? RR ?? RR ?? RR ?? RR",
    "leading zeros": "00 00 00 00 00 00 00 00 RR RR RR RR RR",
}


class Haystack(NamedTuple):
    child: Child
    start: int
    size: int
    server: Server
    peer: Server | None


def measure(report: Report, home: Path, peer_folder: Path | None) -> None:
    rng = random.Random(1)
    with Child() as child, Server(home) as server, ExitStack() as stack:
        peer = stack.enter_context(Server(home, command=peer_command(peer_folder))) if peer_folder else None
        for each in filter(None, (server, peer)):
            each.ok("attach", process_name=child.name, pid=child.pid)
        heap = Haystack(child, child.map(HEAP), HEAP, server, peer)
        child.do("heap", heap.start, HEAP)
        code = _machine_code()
        signatures = _signatures(code, rng)
        print("\nA 1 GiB heap")
        for title, shape in SHAPES.items():
            _row(report, heap, rng, f"one pattern: {title}", [_filled(shape, rng)], ONE_TARGET, 1)
        _row(report, heap, rng, "32 code signatures", signatures, MANY_TARGET, 7)
        mixed = [_filled(shape, rng) for shape in SHAPES.values() for _ in range(8)]
        _row(report, heap, rng, "32 patterns, 8 of each shape", mixed, MANY_TARGET, 7)
        print("\n256 MiB of machine code")
        text = heap._replace(start=child.repeat(code, 256 * MIB), size=256 * MIB)
        _row(report, text, rng, "one code signature", [_filled(SHAPES["code signature"], rng)], None, None)
        _row(report, text, rng, "32 code signatures", signatures, None, None)


def _machine_code() -> bytes:
    """From the middle of NumPy's core, which is compiled code on every platform."""
    library = Path(sys.modules[f"{numpy.__name__}._core._multiarray_umath"].__file__).read_bytes()
    return library[MIB // 2 :][: 2 * MIB]


def _signatures(code: bytes, rng: random.Random) -> list[str]:
    """32 stretches around a call in `code`, with its displacement wild and a last word that makes each unique."""
    calls = [match.start() for match in re.finditer(rb"\xE8..(?:\0\0|\xFF\xFF)", code[:-16], re.DOTALL)][1:]
    return [
        _filled(f"{code[call - 6 : call + 1].hex(' ')} ?? ?? ?? ?? {code[call + 5 : call + 10].hex(' ')} RR RR", rng)
        for call in rng.sample(calls, 32)
    ]


def _filled(shape: str, rng: random.Random) -> str:
    return re.sub("RR", lambda _: f"{rng.randrange(1, 256):02X}", shape)


def _row(
    report: Report,
    haystack: Haystack,
    rng: random.Random,
    title: str,
    patterns: list[str],
    copy_target: float | None,
    peer_target: float | None,
) -> None:
    """Plants each pattern once, near the end, and times finding all its hits."""
    child, start, size, server, peer = haystack
    places = rng.sample(range(start + size - PEER_SHARE, start + size - 64, 61), len(patterns))
    saved = [child.peek(place, 61) for place in places]
    for place, pattern in zip(places, patterns, strict=True):
        child.poke(place, bytes.fromhex(pattern.replace("??", "77")))

    def scan(through: Server, length: int) -> None:
        scope = {"kind": "range", "start": start + size - length, "end_exclusive": start + size}
        if len(patterns) == 1:
            reply = through.ok("scan", pattern=patterns[0], scope=scope)
            expect((addresses(reply), reply["status"]["termination"]), (places, "scope_exhausted"))
            return
        keyed = [{"key": str(index), "pattern": pattern} for index, pattern in enumerate(patterns)]
        rows = through.ok("scan_many", patterns=keyed, scope=scope, mode="count")["results"]
        expect([(row["count"], row["observation"]) for row in rows], [(1, "complete_traversal")] * len(patterns))

    ours, copy = interleaved(ROUNDS, lambda: scan(server, size), copy_loop(child.pid, start, size))
    cells = [f"{size / MIB / ours:5.0f} MiB/s; copy {size / MIB / copy:5.0f} MiB/s"]
    cells.append(report.at_least(copy / ours, copy_target, "x copy"))
    if peer:
        theirs = seconds(lambda: scan(peer, PEER_SHARE)) * size / PEER_SHARE
        cells.append(report.at_least(theirs / ours, peer_target, "x 0.4.0"))
    report.row(title, *cells)
    for place, data in zip(places, saved, strict=True):
        child.poke(place, data)
