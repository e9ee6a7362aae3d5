"""The AVX2 loops against a naive search, between pages that cannot be read."""

import ctypes
import mmap
import random
from itertools import takewhile

import pytest
from numpy._core._multiarray_umath import __cpu_features__

from memscope_mcp.arch import flow, iced
from memscope_mcp.arch.architecture import X64
from memscope_mcp.backends.routines import load_routine
from memscope_mcp.scanning.matching import sieve
from memscope_mcp.scanning.matching.kernels import Shape, can_run_kernels, can_run_wide, kernel
from memscope_mcp.scanning.matching.matcher import Matcher
from memscope_mcp.scanning.matching.sieve import Sieve
from memscope_mcp.scanning.matching.tables import tables_for
from memscope_mcp.scanning.pattern import Pattern, parse_pattern
from tests.support.child import MIB, PAGE, WINDOWS

needs_avx2 = pytest.mark.skipif(not __cpu_features__.get("AVX2"), reason="runs AVX2 code")


@pytest.fixture(scope="module")
def fenced():
    memory = mmap.mmap(-1, 3 * PAGE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for fence in map(ctypes.c_void_p, (start, start + 2 * PAGE)):
        if WINDOWS:
            assert ctypes.WinDLL("kernel32").VirtualProtect(fence, PAGE, 1, ctypes.byref(ctypes.c_uint32()))
        else:
            assert not ctypes.CDLL(None).mprotect(fence, PAGE, 0)
    return memoryview(memory)[PAGE : 2 * PAGE]


def naive(pattern, data):
    value, mask = map(int.from_bytes, pattern)
    starts = range(len(data) - pattern.size + 1)
    return [start for start in starts if int.from_bytes(data[start : start + pattern.size]) & mask == value]


def cut_from(rng, data, kinds):
    size = min(len(data), rng.choice([1, 2, 3, 5, 8, 14, 33, 200]))
    start = rng.choice([0, len(data) - size, rng.randrange(len(data) - size + 1)])
    masks = bytes(kinds[index % len(kinds)] for index in range(size))
    values = bytearray(byte & mask for byte, mask in zip(data[start : start + size], masks, strict=True))
    if rng.random() < 0.3:  # a near miss
        index = rng.randrange(size)
        values[index] ^= masks[index] & 0x11
    return Pattern(bytes(values), masks)


def test_avx2_is_recognised():
    assert can_run_kernels(load_routine) is bool(__cpu_features__.get("AVX2"))
    assert can_run_wide(load_routine) is bool(__cpu_features__.get("AVX512VBMI"))


@pytest.mark.parametrize("probes", [1, 2, 3, 4])
def test_only_a_wide_loop_needs_avx512_and_only_the_parts_that_were_asked_for(probes):
    def needs(is_wide):
        code = kernel(bytes, Shape(probes, by_nibbles=True), is_wide)
        instructions = takewhile(lambda each: each.mnemonic != iced.Mnemonic.RET, flow.decoder(code, 0, X64))
        features = {feature for each in instructions for feature in each.cpuid_features()}
        return {
            name for name in dir(iced.CpuidFeature) if "512" in name and getattr(iced.CpuidFeature, name) in features
        }

    assert needs(is_wide=False) == set()
    assert needs(is_wide=True) == {"AVX512F", "AVX512BW", "AVX512_VBMI"}


@needs_avx2
@pytest.mark.parametrize("is_wide", sorted({False, can_run_wide(load_routine)}))
def test_every_shape_agrees_with_a_naive_search_up_to_both_edges(fenced, is_wide, monkeypatch):
    monkeypatch.setattr(sieve, "can_run_wide", lambda _load: is_wide)
    rng, shapes, hits = random.Random(1), set(), 0
    for size in range(1, 400):
        data = fenced[:size] if size % 2 else fenced[-size:]
        data[:] = bytes(rng.choices(rng.choice([range(256), b"\0\0\0\x48\x8b\xff\x01\x24\xd3\x9a"]), k=size))
        styles = [[0xFF], [0xFF, 0], [0xFF, 0xFF, 0, 0, 0], [0xF0, 0x0F, 0xF0], [0, 0xFF, 0xF0, 0xFF]]
        patterns = [cut_from(rng, data, rng.choice(styles)) for _ in range(rng.choice([1, 3, 9, 32]))]
        for table in tables_for(tuple(enumerate(patterns))):
            found = {}
            if frequent := Sieve(load_routine, table, size).collect(data, found):
                assert all(len(naive(patterns[index], data)) > 3 for index in frequent)
                continue
            assert found == {index: offsets for index in table.indices if (offsets := naive(patterns[index], data))}
            shapes.add((table.shape, len(table.indices) > 1))
            hits += len(found)
    lone = {(Shape(probes, by_nibbles=False), False) for probes in (1, 2, 3, 4)}
    assert shapes >= lone | {(Shape(3, True), False), (Shape(4, True), False), (Shape(4, True), True)}
    assert hits > 1000


@needs_avx2
@pytest.mark.parametrize("text", ["D3 9A", "D3 9A " * 300 + "D3 D3"], ids=["hits", "near misses"])
def test_a_loop_gives_up_on_what_is_everywhere_and_names_it(text):
    patterns = [parse_pattern(text), *(Pattern.exact(bytes([0xB1, 0xB2, value])) for value in range(0xE0, 0xE4))]
    tables = tables_for(tuple(enumerate(patterns)))
    data = memoryview(bytearray(b"\xd3\x9a" * MIB))
    assert [index for table in tables for index in Sieve(load_routine, table, len(data)).collect(data, {})] == [0]


def test_numpy_does_it_all_where_new_code_is_forbidden():
    matcher = Matcher([parse_pattern("D3 ?? 77")], 1, lambda _code: None, 4, lambda: None)
    assert list(matcher.find(memoryview(bytearray(b"\0\xd3\x9a\x77")), 0, 4, {0: 9})) == [(0, [1])]
    assert matcher.strategy_counts == {"anchor": 1}
