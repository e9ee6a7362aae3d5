"""Pattern scans of a live 1 GiB heap, and of machine code and zeros, beside the copy limit and the peers."""

import random
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from benchmarks import peers
from benchmarks.baseline import copy_loop
from benchmarks.report import Report, at_least, expect, interleaved, lead, seconds
from tests.support.child import MIB, WINDOWS, Child
from tests.support.client import Server, addresses, span

HEAP = 1024 * MIB
PEER_SHARE = 128 * MIB  # 0.4.0 and Frida would take minutes for the whole heap, so we race them on its last part
ROUNDS = 3 if WINDOWS else 9

SHAPES = {
    "exact": "RR RR RR RR RR RR RR RR RR RR RR RR",
    "code signature": "48 8B 05 ?? ?? ?? ?? 48 85 C0 74 ?? 48 8B 88 RR RR 00 00",
    "every other byte wild": "RR ?? RR ?? RR ?? RR ?? RR ?? RR ?? RR",
    "leading zeros": "00 00 00 00 00 00 00 00 RR RR RR RR RR",
}


class Targets(NamedTuple):
    copy: float | None = None
    copy_on_two_threads: float | None = None
    published: float | None = None
    yara: float | None = None


ONE, MANY = (Targets(0.7, None, 1), Targets(0.5, None, 7)) if WINDOWS else (Targets(0.8, 0.9), Targets(0.25))


class Haystack(NamedTuple):
    title: str
    child: Child
    start: int
    size: int
    server: Server
    published: Server | None
    drivers: dict[str, Callable[..., Any]]


def measure(report: Report, home: Path) -> None:
    report.section("Pattern scans")
    rng = random.Random(1)
    with Child() as child, Server(home) as server, ExitStack() as stack:
        command = peers.published_server()
        published = stack.enter_context(Server(home, command=command)) if command else None
        for each in filter(None, (server, published)):
            each.ok("attach", process_name=child.name, pid=child.pid)
        names = [name for name in ("YARA-X", "Frida") if peers.folder_of(name.lower())]
        drivers = {name: stack.enter_context(peers.driver(name.lower(), child.pid)) for name in names}
        heap = Haystack("Heap", child, child.map(HEAP), HEAP, server, published, drivers)
        child.do("heap", heap.start, HEAP)
        code = _machine_code()
        signatures = _signatures(code, rng)
        mixed = [_filled(shape, rng) for shape in SHAPES.values() for _ in range(8)]
        for title, shape in SHAPES.items():
            _row(report, heap, rng, f"one pattern, {title}", [_filled(shape, rng)], ONE)
        _row(report, heap, rng, "32 code signatures", signatures, MANY._replace(yara=1.3))
        _row(report, heap, rng, "32 patterns, 8 of each kind", mixed, MANY)
        sparse = b"".join(rng.randbytes(2).ljust(256, b"\0") for _ in range(256))
        for title, data, shape, many in (
            ("Machine code", code, "code signature", ("32 code signatures", signatures)),
            ("Zeros", sparse, "leading zeros", ("32 patterns, 8 of each kind", mixed)),
        ):
            other = heap._replace(title=title, start=child.repeat(data, HEAP))
            _row(report, other, rng, f"one pattern, {shape}", [_filled(SHAPES[shape], rng)], Targets())
            _row(report, other, rng, *many, Targets())
            child.release(other.start, HEAP)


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
    report: Report, haystack: Haystack, rng: random.Random, title: str, patterns: list[str], targets: Targets
) -> None:
    """Plants each pattern twice, in the peers' share and before it, and times finding all its hits."""
    _, child, start, size, server, published, drivers = haystack
    end = start + size
    parts = (range(start, end - PEER_SHARE - 64, 61), range(end - PEER_SHARE, end - 64, 61))
    planted = list(zip(*(rng.sample(part, len(patterns)) for part in parts), strict=True))
    saved = {place: child.peek(place, 61) for places in planted for place in places}
    for places, pattern in zip(planted, patterns, strict=True):
        for place in places:
            child.poke(place, bytes.fromhex(pattern.replace("??", "77")))
    keyed = [{"key": str(index), "pattern": pattern} for index, pattern in enumerate(patterns)]

    def hits_in(length: int) -> list[list[int]]:
        return [[place for place in places if place >= end - length] for places in planted]

    def scan(through: Server, length: int) -> None:
        scope, hits = span(end - length, length), hits_in(length)
        if len(patterns) == 1:
            reply = through.ok("scan", pattern=patterns[0], scope=scope)
            expect(([addresses(reply)], reply["status"]["termination"]), (hits, "scope_exhausted"))
            return
        rows = through.ok("scan_many", patterns=keyed, scope=scope, mode="count")["results"]
        expect(
            [(row["count"], row["observation"]) for row in rows], [(len(each), "complete_traversal") for each in hits]
        )

    rows = server.ok("scan_many", patterns=keyed, scope=span(start, size), mode="first")["results"]
    expect([int(row["match"]["address"], 16) for row in rows], [first for first, _ in planted])
    copies = [copy_loop(child.pid, start, size, threads) for threads in ((1,) if WINDOWS else (1, 2))]
    rivals = []
    if yara := drivers.get("YARA-X"):
        yara("prepare", patterns)
        yara("scan", start, PEER_SHARE)  # which waits for the compiler
        rivals.append(lambda: expect(yara("scan", start, size), hits_in(size)))
    ours, *times = interleaved(ROUNDS, lambda: scan(server, size), *copies, *rivals)
    copy, *on_two = times[: len(copies)]
    figures = [at_least(copy / ours, targets.copy, "× copy")]
    figures += (at_least(time / ours, targets.copy_on_two_threads, "× two-thread copy") for time in on_two)
    if yara:
        figures.append(lead("YARA-X", times[-1] / ours, targets.yara))
    (ours_on_share,) = interleaved(ROUNDS, lambda: scan(server, PEER_SHARE))
    if published:
        published.ok("scan", pattern=patterns[0], scope=span(start, MIB))  # to warm it up
        theirs = seconds(lambda: scan(published, PEER_SHARE))
        figures.append(lead("0.4.0", theirs / ours_on_share, targets.published))
    if frida := drivers.get("Frida"):
        theirs, found = frida("scan", patterns, end - PEER_SHARE, PEER_SHARE)
        expect(found, hits_in(PEER_SHARE))
        figures.append(lead("Frida", theirs / ours_on_share))
    report.row(f"{haystack.title}: {title}", f"{size / MIB / ours:,.0f} MiB/s", *figures)
    for place, data in saved.items():
        child.poke(place, data)
