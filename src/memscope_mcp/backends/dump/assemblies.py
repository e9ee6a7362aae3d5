"""Adds to a core the .NET assemblies that Mono had mapped, which hold the names of all its classes and methods.

A core has not a byte of them. But each build of an assembly has an id, and Mono keeps that as text in its heap.
"""

import uuid
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from memscope_mcp.backends.dump.elf_file import part_of
from memscope_mcp.backends.dump.file import DumpFile
from memscope_mcp.backends.dump.module_files import file_name
from memscope_mcp.backends.dump.pe_file import MOST_SECTIONS
from memscope_mcp.backends.dump.target import DumpTarget, Segment
from memscope_mcp.backends.layout import Mapping
from memscope_mcp.formats import pe_records as pe
from memscope_mcp.formats.image import Image, malformed
from memscope_mcp.formats.pe import PeImage
from memscope_mcp.formats.records import U32, layout_of
from memscope_mcp.target.memory import PAGE_SIZE
from memscope_mcp.target.spans import Span, without

_MOST_ASSEMBLIES, _MOST_STREAMS, _MOST_IDS = 1024, 16, 4 << 20
_CHUNK, _ID_TEXT_SIZE = 1 << 20, 36


class _CliHeader(NamedTuple):
    size: U32
    runtime_version: U32
    metadata: U32


class _MetadataRoot(NamedTuple):
    """The text of a version follows, then flags and a count in two bytes each, and then the streams."""

    signature: U32
    version: U32
    reserved: U32
    text_size: U32


class _Stream(NamedTuple):
    """Its name follows, with zeros up to a multiple of four bytes."""

    offset: U32
    size: U32


def add_assemblies(target: DumpTarget, core: DumpFile, files: Sequence[Mapping]) -> None:
    """Add to the target what it lacks of the assemblies, from files of the builds that Mono had loaded."""
    if not any("mono" in file_name(mapping.file_path).casefold() for mapping in files):
        return
    stored, texts = target.stored(), _Texts(core)
    heads = [row for row in files if not row.file_offset and row.file_path.casefold().endswith((".dll", ".exe"))]
    segments = []
    for head in heads[:_MOST_ASSEMBLIES]:
        lacking = list(without([Span(head.start, head.end)], stored))
        if lacking and (file := target.files.find(head.file_path, "", partial(_same_build, head, texts))):
            segments += [Segment(*span, file, part_of(head, span).file_offset) for span in lacking]
    target.add_segments(segments)


class _Texts:
    """Finds the texts of ids in a core, and reads no part of it twice."""

    def __init__(self, core: DumpFile) -> None:
        self._core = core
        self._reached = 0
        self._ids: set[bytes] = set()

    def has(self, text: bytes) -> bool:
        import numpy as np

        while text not in self._ids and self._reached < self._core.size and len(self._ids) < _MOST_IDS:
            data = self._core.read(self._reached, min(_CHUNK + _ID_TEXT_SIZE, self._core.size - self._reached))
            self._reached += _CHUNK
            is_dash = np.frombuffer(data, np.uint8) == ord("-")
            fits = is_dash[8:-15] & is_dash[13:-10] & is_dash[18:-5] & is_dash[23:] & ~is_dash[9:-14]
            self._ids.update(data[start : start + _ID_TEXT_SIZE] for start in np.flatnonzero(fits).tolist())
        return text in self._ids


def _same_build(mapping: Mapping, texts: _Texts, file: DumpFile) -> DumpFile | None:
    """Mono maps the whole file as it is."""
    if not 0 <= mapping.end - mapping.start - file.size < PAGE_SIZE:
        return None
    build = build_id(Image(file.read, file.size))
    return file if build.int and texts.has(str(build).upper().encode()) else None


def build_id(file: Image) -> uuid.UUID:
    """Return the first id of an assembly's metadata, which ECMA-335 calls its MVID. Raises `INVALID_IMAGE`."""
    image = PeImage(file)
    sections = image.section_headers()[:MOST_SECTIONS]

    def in_file(address: int) -> int:
        for row in sections:
            if 0 <= address - row.virtual_address < row.size_of_raw_data:
                return address - row.virtual_address + row.pointer_to_raw_data
        raise malformed("it is no assembly")

    header = file.read(_CliHeader, in_file(image.directory(pe.DIRECTORY_COM_DESCRIPTOR).virtual_address))
    root = in_file(header.metadata)
    place = root + layout_of(_MetadataRoot).size + file.read(_MetadataRoot, root).text_size
    _, count = file.u16s(place, 2)
    place += 4
    for _ in range(min(count, _MOST_STREAMS)):
        stream, name = file.read(_Stream, place), file.text_at(place + layout_of(_Stream).size)
        if name == "#GUID":
            return uuid.UUID(bytes_le=file.bytes_at(root + stream.offset, 16))
        place += layout_of(_Stream).size + len(name) // 4 * 4 + 4
    raise malformed("its metadata has no id")
