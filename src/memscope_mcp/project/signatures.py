"""Finds a project's signatures: all those of a module in one scan of its code as it was before we changed it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from memscope_mcp.address import hex_address
from memscope_mcp.changes.originals import Originals
from memscope_mcp.errors import Code, MemscopeError, quoted
from memscope_mcp.formats.elf import ElfImage
from memscope_mcp.formats.image import Image
from memscope_mcp.formats.pe import PeImage
from memscope_mcp.program.hook_marks import Patch as Overwrite
from memscope_mcp.program.hook_marks import trampolines_in
from memscope_mcp.project.records import Contents, Name, Patch, Signature
from memscope_mcp.scanning.pattern import MAX_PATTERN_BYTES, parse_pattern
from memscope_mcp.session.attachment import Attachment
from memscope_mcp.settings import MIB
from memscope_mcp.target.memory import RoutineLoader, read_prefix
from memscope_mcp.target.process import Module
from memscope_mcp.target.spans import Span, merged

_CHUNK = 2 * MIB
_RETRY_SECONDS = 2  # a pattern with no hit is looked for again, since a packed program unpacks its code late


class _Found(NamedTuple):
    hits: list[int]  # two at most
    moment: float

    @property
    def is_outdated(self) -> bool:
        return not self.hits and time.monotonic() > self.moment + _RETRY_SECONDS


class Signatures:
    """Remembers the hits for as long as their module stays loaded. Any thread may use it."""

    def __init__(
        self, attachment: Attachment, contents: Callable[[], Contents], load_routine: RoutineLoader | None
    ) -> None:
        self._attachment = attachment
        self._program = attachment.program
        self._contents = contents
        self._load_routine = load_routine
        self._lock = threading.Lock()

    def find(self, signature: Signature) -> int:
        """Return a signature's place. Raises `MODULE_NOT_FOUND`, or `NOT_FOUND` for no hit and for several."""
        module = self._program.module_named(signature.module)
        with self._lock:
            cache: dict[Module, dict[str, _Found]] = self._program.images.facts.cache("signatures")
            known = cache.setdefault(module, {})
            if signature.pattern not in known or known[signature.pattern].is_outdated:
                patterns = dict.fromkeys([signature.pattern, *self._patterns_in(module)])
                wanted = [pattern for pattern in patterns if pattern not in known or not known[pattern].hits]
                known |= self._scan(module, wanted)
            hits = known[signature.pattern].hits
        if len(hits) == 1:
            return hits[0] + signature.offset
        cause = f"has no hit in {module.name}"
        if hits:
            places = " and ".join(f"{module.name}+{hex_address(hit - module.base)}" for hit in hits)
            cause = f"has more than one hit, first at {places}"
        hint = "Find the code in this build, and give what makeSignature makes of it."
        raise MemscopeError(Code.NOT_FOUND, f"The signature {quoted(signature.pattern)} {cause}.", hint=hint)

    def _patterns_in(self, module: Module) -> Iterator[str]:
        contents, modules = self._contents(), self._program.modules
        entries: list[Name | Patch] = [*contents.names.values(), *contents.patches.values()]
        for entry in entries:
            if isinstance(where := entry.place.where, Signature):
                with suppress(MemscopeError):  # it is told when that entry is used
                    if modules.find(where.module) == module:
                        yield where.pattern

    def _scan(self, module: Module, patterns: list[str]) -> dict[str, _Found]:
        hits = self._match(patterns, self._original_chunks(module))
        # No journal of ours tells of the patches in a dump, or of those of a server that is still attached.
        if missing := [pattern for pattern in patterns if not hits[pattern]]:
            with suppress(MemscopeError, OSError):
                hits |= self._match(missing, self._chunks_of_file(module))
        self._program.check_alive()
        return {pattern: _Found(found[:2], time.monotonic()) for pattern, found in hits.items()}

    def _match(self, patterns: list[str], chunks: Iterator[tuple[int, memoryview]]) -> dict[str, list[int]]:
        from memscope_mcp.scanning.matching.matcher import Matcher

        parsed = list(map(parse_pattern, patterns))
        matcher = Matcher(parsed, 1, self._load_routine, _CHUNK + MAX_PATTERN_BYTES, lambda: None)
        hits: dict[str, list[int]] = {pattern: [] for pattern in patterns}
        wanted = dict.fromkeys(range(len(patterns)), 2)
        for address, data in chunks:
            for index, offsets in matcher.find(data, address, min(len(data), _CHUNK), wanted):
                hits[patterns[index]] += [address + offset for offset in offsets]
        return hits

    def _chunks_of_file(self, module: Module) -> Iterator[tuple[int, memoryview]]:
        """Like `_original_chunks`, from the file that the module was loaded from, if that is still there."""
        with self._program.images.parsed(module) as image:
            for file in self._attachment.target.module_files(module):
                if image.was_loaded_from(stored := Image.of_file(file)):
                    for offset, file_offset, size in _loaded_parts(image):
                        for done in range(0, size, _CHUNK):
                            data = stored.bytes_at(file_offset + done, min(size - done, _CHUNK + MAX_PATTERN_BYTES))
                            yield module.base + offset + done, memoryview(bytearray(data))
                    return

    def _original_chunks(self, module: Module) -> Iterator[tuple[int, memoryview]]:
        """Yield the module's bytes, in chunks that overlap by the longest pattern, without our changes."""
        memory, overwrites = self._program.memory, self._overwrites(module)
        regions = memory.regions([Span(module.base, module.end_exclusive)])
        buffer = memoryview(bytearray(_CHUNK + MAX_PATTERN_BYTES))
        for span in merged(Span(region.start, region.end) for region in regions if region.readable):
            for start in range(span.start, span.end, _CHUNK):
                data = buffer[: memory.read_into(start, buffer[: span.end - start])]
                for address, old, _ in overwrites:
                    first, end = max(address, start), min(address + len(old), start + len(data))
                    if first < end:
                        data[first - start : end - start] = old[first - address : end - address]
                yield start, data

    def _overwrites(self, module: Module) -> list[Overwrite]:
        """Return what any server's hooks and the journal's changes have replaced, in the order to put it back."""
        from memscope_mcp.tracing.arena import possible_blocks

        target, overwrites = self._attachment.target, []
        for block in possible_blocks(target):
            for trampoline in trampolines_in(target, block):
                jumps = trampoline.patches()
                if all(read_prefix(target, jump.address, len(jump.new)) == jump.new for jump in jumps):
                    overwrites += jumps
        for change in Originals(self._program, self._attachment.journal).changes_at(module.base, module.size):
            overwrites.append(Overwrite(change.address, change.old, change.new))
        return overwrites


def _loaded_parts(image: PeImage | ElfImage) -> list[tuple[int, int, int]]:
    """Return each part's offset in the module, its offset in the file, and its size there."""
    if isinstance(image, ElfImage):
        return [(load.address - image.link_base, load.file_offset, load.file_size) for load in image.loads]
    return [(row.virtual_address, row.pointer_to_raw_data, row.size_of_raw_data) for row in image.section_headers()]
