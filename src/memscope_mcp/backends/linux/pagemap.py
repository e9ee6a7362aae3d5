"""Finds pages that are neither in memory nor in swap. In anonymous memory, those hold zeros."""

import mmap
import re
from array import array
from collections.abc import Iterator
from io import FileIO

from memscope_mcp.backends.linux.libc import Libc
from memscope_mcp.target import Span

_PAGEMAP_SCAN = 0xC0606610  # _IOWR('f', 16, struct pm_scan_arg), from Linux 6.7
_PRESENT_OR_SWAPPED = 1 << 3 | 1 << 4
_RANGES_PER_CALL = 256
_ENTRIES_PER_READ = 1 << 17
_ABSENT_RUN = re.compile(rb"[\x00-\x3F]+")  # an entry's top two bits say present and swapped


def absent_pages(libc: Libc, pagemap: FileIO, span: Span) -> Iterator[Span]:
    start, end = -(-span.start // mmap.PAGESIZE) * mmap.PAGESIZE, span.end // mmap.PAGESIZE * mmap.PAGESIZE
    ranges = array("Q", bytes(24 * _RANGES_PER_CALL))
    while start < end:
        mask = _PRESENT_OR_SWAPPED  # inverted and then required: both must be clear
        request = (96, 0, start, end, 0, ranges.buffer_info()[0], _RANGES_PER_CALL, 0, mask, mask, 0, mask)
        try:
            count, reply = libc.ioctl(pagemap.fileno(), _PAGEMAP_SCAN, request)
        except OSError:
            yield from absent_pages_by_reading(pagemap, Span(start, end))
            return
        yield from (Span(ranges[3 * index], ranges[3 * index + 1]) for index in range(count))
        if not count:
            return
        start = max(reply[4], ranges[3 * count - 2])


def absent_pages_by_reading(pagemap: FileIO, span: Span) -> Iterator[Span]:
    """The way of older kernels, at eight bytes a page."""
    last = span.end // mmap.PAGESIZE
    for first in range(span.start // mmap.PAGESIZE, last, _ENTRIES_PER_READ):
        pagemap.seek(8 * first)
        entries = pagemap.read(8 * min(_ENTRIES_PER_READ, last - first))
        for run in _ABSENT_RUN.finditer(entries[7::8]):
            yield Span((first + run.start()) * mmap.PAGESIZE, (first + run.end()) * mmap.PAGESIZE)
