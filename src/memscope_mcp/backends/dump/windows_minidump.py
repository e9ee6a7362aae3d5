"""Makes a target of a Windows minidump, with the code that it leaves out from the modules' files."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import islice

from memscope_mcp.arch.architecture import X64, X86
from memscope_mcp.backends.dump import thread_copies, wow64
from memscope_mcp.backends.dump.file import DumpFile
from memscope_mcp.backends.dump.handles import handle_owners
from memscope_mcp.backends.dump.minidump import UNDESCRIBED, ListedModule, Minidump, without_repeats
from memscope_mcp.backends.dump.pe_file import MOST_SECTIONS, PeFile
from memscope_mcp.backends.dump.target import DumpTarget, Segment, within
from memscope_mcp.errors import MemscopeError
from memscope_mcp.formats.image import Image
from memscope_mcp.formats.minidump import Stream
from memscope_mcp.formats.pe import CodeView, PeImage
from memscope_mcp.target.crash import Incident, WindowsException
from memscope_mcp.target.memory import PAGE_SIZE, MemoryType, Protection, Region, State, read_prefix, reader_at
from memscope_mcp.target.process import Identity, Module, Process
from memscope_mcp.target.spans import Span, merged, overlapping, without

_RANGES_COMPARED, _BYTES_COMPARED = 16, 256
_SECTION_PROTECTIONS = {  # by whether it is executable, and writable
    (False, False): Protection.PAGE_READONLY,
    (False, True): Protection.PAGE_READWRITE,
    (True, False): Protection.PAGE_EXECUTE_READ,
    (True, True): Protection.PAGE_EXECUTE_READWRITE,
}


def load(dump: Minidump, target: DumpTarget) -> None:
    """Fill in the target. Raises `INVALID_FILE`."""
    target.platform = "windows"
    dump.add_memory_and_threads(target)
    target.handle_owners = cache(partial(handle_owners, dump))
    modules = [row.module for row in dump.modules()]
    is_wow64 = dump.arch is X64 and bool(modules) and wow64.is_32_bit_program(modules, _image(target, modules[0]))
    if is_wow64:
        wow64.narrow(dump, target)
    target.thread_copier = partial(thread_copies.of_minidump, dump, target, is_wow64=is_wow64)
    if target.arch is X86:
        target.dump.wow64_bases.update(wow64.bases_of_64_bit_modules(modules))
    listed = wow64.as_in_a_live_process(without_repeats(dump.modules(), target.dump.notes), target.dump.wow64_bases)
    target.module_list = [row.module for row in listed]
    if listed:
        program = listed[0].module
        process = Process(dump.pid(), program.name, 0, len(target.thread_list))
        target.identity = Identity(process, program.path, dump.started())
    if Stream.MEMORY_INFO in dump.streams:
        regions = dump.regions()
        _add_files(target, listed, [row for row in regions if row.readable and not row.writable])
        target.describe_memory(regions, rest_is_free=not dump.lacks_regions)
    else:
        _add_files(target, listed, [row for row in _module_regions(target) if row.executable or not row.writable])
        target.describe_memory(_module_regions(target), rest_is_free=dump.has_full_memory and not dump.file.is_cut)
        target.dump.notes.append(UNDESCRIBED)
    for row in listed:
        if not _image(target, row.module):
            target.dump.code_views[row.module.base] = row.code_view
    if exception := dump.exception():
        arch, registers = target.arch, exception.registers(target.arch)
        if is_wow64:
            arch, registers = wow64.crashed_code(dump, target, exception)
        event = WindowsException(exception.code, exception.parameters)
        target.record(Incident(exception.tid, event, arch, registers, exception.address))


def _add_files(target: DumpTarget, listed: list[ListedModule], read_only: Sequence[Region]) -> None:
    """Fill what the dump lacks of `read_only` from the files, as far as they agree that nothing writes there."""
    stored = target.stored()
    lacking = list(without(merged(Span(row.start, row.end) for row in read_only), stored))
    segments: list[Segment] = []
    for row in listed:
        module = row.module
        if not any(overlapping(lacking, Span(module.base, module.end_exclusive))):
            continue
        store_entry = f"{row.link_time:08X}{module.size:x}"
        if file := target.files.find(module.path, store_entry, partial(_same_build, target, stored, row)):
            target.keep_open(file)
            for start, end in within(_placed(file.unchanging, module), lacking):
                segments.append(Segment(start, end, file, start - module.base))
            for start, end in _placed(file.import_section(), module):
                target.add_table(Segment(start, end, file, start - module.base))
    target.add_segments(segments)


def _same_build(target: DumpTarget, stored: Sequence[Span], listed: ListedModule, opened: DumpFile) -> PeFile | None:
    """Return the file as it was loaded, if it is of the build that the dump names."""
    module = listed.module
    file = PeFile(opened, module.base)
    checksum, link_time = file.image.checksum_and_time()
    if (file.size, link_time) != (module.size, listed.link_time):
        return None
    if wanted := CodeView.of(listed.code_view):  # signing changes the checksum, but not this
        own = file.image.code_view()
        is_same = own is not None and (own.guid, own.age) == (wanted.guid, wanted.age)
    else:
        is_same = checksum == listed.checksum and bool(checksum or link_time)
    return file if is_same and _code_agrees(target, stored, module, file) else None


def _code_agrees(target: DumpTarget, stored: Sequence[Span], module: Module, file: PeFile) -> bool:
    """Return whether the file agrees with at least half of a sample of the code that the dump holds.

    Patches change a few bytes, but a file whose code is encrypted differs in most.
    """
    agreeing = compared = 0
    for start, end in islice(within(_placed(file.code(), module), stored), _RANGES_COMPARED):
        held = read_prefix(target, start, min(end - start, _BYTES_COMPARED))
        for ours, theirs in zip(held, file.read(start - module.base, len(held)), strict=False):
            if ours == theirs:
                agreeing += 1
        compared += len(held)
    return compared < _BYTES_COMPARED // 4 or 2 * agreeing >= compared


def _placed(offsets: Sequence[Span], module: Module) -> list[Span]:
    return [Span(module.base + start, module.base + min(end, module.size)) for start, end in offsets]


def _image(target: DumpTarget, module: Module) -> PeImage | None:
    with suppress(MemscopeError):
        return PeImage(Image(reader_at(target, module.base), module.size))
    return None


def _module_regions(target: DumpTarget) -> list[Region]:
    regions: list[Region] = []
    for module in sorted(target.module_list, key=lambda module: module.base):
        regions += _sections(target, module)
    return regions


def _sections(target: DumpTarget, module: Module) -> Iterator[Region]:
    """Yield a module's regions as the loader first protects them. Without headers, any part may be code or data."""
    changes = {0: Protection.PAGE_EXECUTE_READWRITE}
    with suppress(MemscopeError):
        if (image := _image(target, module)) and len(sections := image.section_access()) <= MOST_SECTIONS:
            changes = {offset: _SECTION_PROTECTIONS[access] for offset, access in sections.items()}
            changes[0] = Protection.PAGE_READONLY
    starts = sorted(offset for offset in changes if offset < module.size and offset % PAGE_SIZE == 0)
    for start, end in zip(starts, [*starts[1:], module.size], strict=True):
        yield Region(module.base + start, module.base + end, changes[start], MemoryType.IMAGE, State.COMMIT)
