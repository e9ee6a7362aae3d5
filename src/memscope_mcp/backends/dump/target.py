"""A process as a file has recorded it."""

import struct
from bisect import bisect_right, insort
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from io import BytesIO
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from memscope_mcp.arch.architecture import X64, Architecture
from memscope_mcp.backends.dump.file import DumpFile, Source, damaged
from memscope_mcp.backends.dump.module_files import ModuleFiles
from memscope_mcp.backends.layout import VDSO
from memscope_mcp.cancel import Token
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.formats.api_sets import MAX_SIZE, find_host
from memscope_mcp.formats.image import Image
from memscope_mcp.formats.process_blocks import Peb, Teb
from memscope_mcp.target.control import Libraries
from memscope_mcp.target.crash import Incident
from memscope_mcp.target.handles import HandleOwner
from memscope_mcp.target.memory import Judge, MemoryType, Protection, Region, State, Untouched, read_prefix, reader_at
from memscope_mcp.target.process import Dump, Identity, Module, Process, Socket, Thread
from memscope_mcp.target.spans import ALL_MEMORY, USER_SPACE_END, Span, merged, overlapping, without
from memscope_mcp.target.target import ModuleFile
from memscope_mcp.target.threads import ThreadCopy

_READ_WHILE_OPENING, _COST_OF_A_READ = 256 << 20, 1024
_SMALLEST_HOLE, _WIDEST_VALUE = 256 << 10, 8
_LARGEST_VDSO = 1 << 20


class Segment(NamedTuple):
    """A range of addresses, and the file and the offset at which its bytes are."""

    start: int
    end: int
    file: Source
    offset: int


class DumpTarget:
    """A dump as a target.

    A format's `load` fills it in: first `arch` and the segments, so that it can read through the target for the rest.
    """

    control = process_handle = root = None

    def __init__(self, file: DumpFile, search_path: tuple[Path, ...]) -> None:
        self.dump = Dump(file.path, [], self._read_table, {}, set())
        self.platform = ""
        self.arch = X64
        self.identity = Identity(Process(0, file.path.stem, 0, 0), None, 0)
        self.module_list: list[Module] = []
        self.thread_list: list[Thread] = []
        self.thread_copier: Callable[[Collection[int] | None], list[ThreadCopy]] = lambda _: []
        self.handle_owners: Callable[[], dict[int, HandleOwner]] = dict
        self.stack_list: list[Span] = []
        self.first_teb = 0
        self.allowance: int | None = _READ_WHILE_OPENING  # modules' headers can be made to cost any amount
        self.files = ModuleFiles((file.path.parent, *search_path))
        self._files: list[Source] = [file]
        self._tables: list[Segment] = []
        self._segments: list[Segment] = []
        self._regions: list[Region] = []

    def add_segments(self, segments: Iterable[Segment]) -> None:
        """Add memory, each segment as far as its file goes. Raises `INVALID_FILE` if they contradict each other."""
        limit = memory_end(self.arch)
        for start, claimed_end, file, offset in segments:
            end_of_file = start + file.size - offset
            if start < claimed_end and end_of_file < claimed_end:
                file.is_cut = True
            if start < (end := min(claimed_end, end_of_file, limit)):
                self._segments.append(Segment(start, end, file, offset))
                self.keep_open(file)
        self._segments.sort(key=lambda segment: segment.start)
        refuse_overlaps([Span(row.start, row.end) for row in self._segments], "ranges of memory")
        if sum(row.end - row.start for row in self._segments if row.file is self._files[0]) > self._files[0].size:
            raise damaged("it claims more memory than it has bytes")

    def narrow_to(self, arch: Architecture) -> None:
        """Become a target of a narrower architecture, without the memory that lies beyond its reach."""
        self.arch = arch
        segments, self._segments = self._segments, []
        self.add_segments(segments)

    def record(self, incident: Incident) -> None:
        self.dump = self.dump._replace(incident=incident)

    def as_image(self) -> Image:
        """Return all its memory as one image, whose offsets are addresses."""
        return Image(reader_at(self, 0), memory_end(self.arch))

    def add_table(self, segment: Segment) -> None:
        """Add a part of a file that is writable once loaded. Readers of names may use it, but it is not memory."""
        insort(self._tables, segment, key=lambda row: row.start)

    def keep_open(self, file: Source) -> None:
        """Keep the file open until the target is closed."""
        if file is not self._files[-1] and file not in self._files:
            self._files.append(file)

    def stored(self) -> list[Span]:
        """Return the addresses whose bytes it has so far."""
        return merged(Span(segment.start, segment.end) for segment in self._segments)

    def describe_memory(self, described: Sequence[Region], *, rest_is_free: bool) -> None:
        """Make the regions from those that the dump describes and the memory that it stores.

        What is described but not stored is missing. What is stored but not described counts as writable.
        All else is free if `rest_is_free`, and otherwise unknown.
        """
        stored = self.stored()
        regions: list[Region] = []
        for region in described:
            whole = Span(region.start, region.end)
            lacking = list(without([whole], stored)) if region.readable else []
            regions += (region.clipped(part)._replace(state=State.MISSING) for part in lacking)
            regions += (region.clipped(part) for part in without([whole], lacking))
        known = merged(Span(region.start, region.end) for region in described)
        regions += (
            Region(*part, Protection.PAGE_READWRITE, MemoryType.PRIVATE, State.COMMIT)
            for part in without(stored, known)
        )
        if not rest_is_free:
            unknown = without([Span(0, memory_end(self.arch))], merged([*known, *stored]))
            regions += (Region(*part, Protection.PAGE_NOACCESS, MemoryType.PRIVATE, State.UNKNOWN) for part in unknown)
        self._regions = sorted(regions)
        if self._files[0].is_cut:
            self.dump.notes.append("The dump is cut short, so memory, and even whole modules, are missing.")

    def alive(self) -> bool:
        return self._files[0].is_unchanged()

    def read_into(self, address: int, buffer: memoryview) -> int:
        self._check_alive()
        if (allowance := self.allowance) is not None:
            self.allowance = allowance - len(buffer) - _COST_OF_A_READ
            if allowance < 0:
                return 0
        done = 0
        for index in range(bisect_right(self._segments, address, key=lambda row: row.end), len(self._segments)):
            start, end, file, offset = self._segments[index]
            if not start <= address + done < end or done == len(buffer):
                break
            if file is not self._files[0]:
                _check_unchanged(file)
            done += file.read_into(offset + address + done - start, buffer[done : end - address])
        return done

    def regions(self, within: Sequence[Span] = ALL_MEMORY) -> Iterator[Region]:
        self._check_alive()
        return (region.clipped(span) for span in within for region in overlapping(self._regions, span))

    def skim(self, spans: Sequence[Span], buffer: memoryview, judge: Judge) -> tuple[int, bool]:
        return 0, False

    def untouched(self, span: Span) -> Iterator[Untouched]:
        for start, end, file, offset in overlapping(self._segments, span):
            shift = start - offset
            for hole in file.holes(max(start, span.start) - shift, min(end, span.end) - shift):
                first, last = hole.start + shift, hole.end + shift
                first += -first % _WIDEST_VALUE
                last -= last % _WIDEST_VALUE
                if last - first >= _SMALLEST_HOLE:
                    yield Untouched(first, last)

    def guard_pages(self, span: Span) -> list[Span]:
        return []

    def peeker(self, layout: struct.Struct) -> Callable[[int], Any]:
        buffer = memoryview(bytearray(layout.size))

        def peek(address: int) -> Any:
            with suppress(MemscopeError):
                return layout.unpack(buffer)[0] if self.read_into(address, buffer) == layout.size else None
            return None

        return peek

    def expect_changes(self) -> None:
        pass

    def modules(self) -> list[Module]:
        self._check_alive()
        return self.module_list

    def threads(self, *, with_names: bool = False) -> list[Thread]:
        self._check_alive()
        return self.thread_list

    def copy_threads(self, tids: Collection[int] | None, meanwhile: Callable[[], None]) -> list[ThreadCopy]:
        self._check_alive()
        meanwhile()
        return self.thread_copier(tids)

    def expect_stop(self) -> None:
        pass

    def locate_threads(self) -> list[ThreadCopy]:
        return self.copy_threads(None, lambda: None)

    def handle_owner(self, handle: int) -> HandleOwner | None:
        self._check_alive()
        return self.handle_owners().get(handle)

    def stacks(self) -> list[Span]:
        return self.stack_list

    def socket(self, descriptor: int) -> Socket | None:
        raise MemscopeError(Code.READ_ONLY, "A dump has no sockets.")

    def module_files(self, module: Module) -> Iterator[BinaryIO]:
        if module.path == VDSO:
            yield BytesIO(read_prefix(self, module.base, _LARGEST_VDSO))
        for path in self.files.places(module.path):
            with suppress(OSError):
                if path.is_file():
                    with path.open("rb") as file:
                        yield file

    def api_set_host(self, api_set: str, importer: str) -> str | None:
        memory = self.as_image()
        with suppress(MemscopeError):
            peb = memory.read(Teb, self.first_teb, self.arch).process_environment_block
            table = memory.read(Peb, peb, self.arch).api_set_map
            return find_host(Image(reader_at(self, table), MAX_SIZE), api_set, importer)
        return None

    def reopen_module(self, module: Module, first_page: bytes) -> ModuleFile | None:
        return None  # a dump's modules stay

    def write_dump(self, file: BinaryIO, libraries: Libraries, token: Token) -> int:
        raise MemscopeError(Code.READ_ONLY, f"The target is a dump already: {self.dump.path}.")

    def close(self) -> None:
        for file in self._files:
            file.close()

    def _read_table(self, address: int, size: int) -> bytes:
        if len(data := read_prefix(self, address, size)) < size:
            for start, end, file, offset in overlapping(self._tables, Span(address, address + 1)):
                _check_unchanged(file)
                return file.read(offset + address - start, min(size, end - address))
        return data

    def _check_alive(self) -> None:
        _check_unchanged(self._files[0])


def memory_end(arch: Architecture) -> int:
    """Return the first address at which a program of this architecture can have no memory."""
    return min(arch.address_limit, USER_SPACE_END)


def _check_unchanged(file: Source) -> None:
    if not file.is_unchanged():
        raise MemscopeError(Code.TARGET_EXITED, f"{file.path} has changed since the dump was opened. Attach again.")


def refuse_overlaps(rising: Sequence[Span | Region], what: str) -> None:
    for first, second in pairwise(rising):
        if second.start < first.end:
            raise damaged(f"two of its {what} overlap at {second.start:#x}")


def within(spans: Iterable[Span], bounds: Sequence[Span]) -> Iterator[Span]:
    """Yield the parts of `spans` that lie within `bounds`, which must rise."""
    for span in spans:
        for start, end in overlapping(bounds, span):
            yield Span(max(start, span.start), min(end, span.end))
