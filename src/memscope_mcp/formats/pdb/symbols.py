"""The functions and variables that a PDB file names."""

import re
import struct
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from memscope_mcp.arch.architecture import Architecture
from memscope_mcp.formats.decoration import NAMINGS
from memscope_mcp.formats.image import Export, malformed
from memscope_mcp.formats.pe import CodeView
from memscope_mcp.formats.records import U8, U16, U32, At, Layout, layout_of

_LITERALS = ("??_C@", "__real@", "__xmm@", "__ymm@")
_S_THUNK32, _S_PUB32 = 0x1102, 0x110E
_DATA_KINDS, _THREAD_KINDS = (0x110C, 0x110D), (0x1112, 0x1113)  # S_LDATA32 and S_LTHREAD32, and the global ones
_PROCEDURE_KINDS = (0x110F, 0x1110, 0x1146, 0x1147, 0x1155, 0x1156)  # S_LPROC32, S_GPROC32, and their variants
_LENGTH_AND_KIND = struct.Struct("<HH")
_LENGTH_SIZE = _KIND_SIZE = 2
_S_END_KINDS = (b"\x02\x00\x06\x00", b"\x02\x00\x4f\x11")  # the whole records S_END and S_PROC_ID_END


class _Variable(NamedTuple):
    """A public symbol is laid out alike. The name follows each of these records."""

    offset: Annotated[int, "I", At(8)]
    segment: U16


class _Thunk(NamedTuple):
    offset: Annotated[int, "I", At(16)]
    segment: U16
    size: U16
    ordinal: U8


class _Procedure(NamedTuple):
    end: Annotated[int, "I", At(8)]  # where its last record is in the stream
    next: U32
    size: U32
    offset: Annotated[int, "I", At(32)]
    segment: U16
    flags: U8


_LAYOUTS: dict[int, Layout[Any]] = {
    **dict.fromkeys((_S_PUB32, *_DATA_KINDS, *_THREAD_KINDS), layout_of(_Variable)),
    **dict.fromkeys(_PROCEDURE_KINDS, layout_of(_Procedure)),
    _S_THUNK32: layout_of(_Thunk),
}
_LOW_BYTES = re.escape(bytes(kind & 0xFF for kind in _LAYOUTS))
_WANTED_KIND = re.compile(b"\x11(?<=[%s]\x11)" % _LOW_BYTES)  # a search is fastest if it begins with a fixed byte


def symbols_in(path: Path, wanted: CodeView, arch: Architecture) -> list[Export]:
    """Return the symbols. Raises `INVALID_IMAGE` for a damaged file or another build's."""
    from memscope_mcp.formats.pdb.file import SIGNATURE_SIZE, PdbFile, reading  # ELF modules need not wait for it

    sizes: dict[tuple[str, int | None], int] = {}  # by name and offset
    public = set()
    thread_locals: dict[int | None, str] = {}  # by offset, without their namespaces
    try:
        content = path.read_bytes()
    except OSError as error:
        raise malformed(f"it cannot be read ({error})") from None
    with reading():
        file = PdbFile(content, wanted)
        for stream in chain(map(file.symbols_of, file.compilands), [file.shared_symbols()]):
            for kind, record, name in _named_records(stream, SIGNATURE_SIZE):
                place = name, file.offset_of_name(record.segment, record.offset)
                if kind in _THREAD_KINDS:
                    thread_locals[place[1]] = name.rpartition("::")[2]
                elif kind in _PROCEDURE_KINDS:
                    sizes[place] = record.size
                else:
                    sizes.setdefault(place, record.size if kind == _S_THUNK32 else 0)
                if kind == _S_PUB32:
                    public.add(place)
    # Public symbols are the linker's, and have marks. The others are the compiler's, as the source spells them.
    symbols, without_marks = [], NAMINGS[arch].of_symbol
    for (name, offset), size in sizes.items():
        # The linker's symbol for a thread-local variable names only the value with which threads start.
        is_thread_local = offset in thread_locals and thread_locals[offset] in name
        if offset and not is_thread_local and not name.startswith(_LITERALS):
            symbols.append(Export.marked(name, without_marks(name) if (name, offset) in public else name, offset, size))
    return symbols


def _named_records(stream: bytes, origin: int) -> Iterator[tuple[int, Any, str]]:
    """Yield the kind, the fields and the name of each function, thunk, public symbol and variable, up to any damage.

    Nine records in ten describe the inside of a function, and are passed over unless a wanted one may be among them.
    `origin` is where these bytes begin in their stream.
    """
    start, size, length_and_kind = 0, len(stream), _LENGTH_AND_KIND.unpack_from
    while start + _LENGTH_AND_KIND.size <= size:
        length, kind = length_and_kind(stream, start)
        end = start + _LENGTH_SIZE + length
        if length < _KIND_SIZE or end > size:
            return
        if kind in _LAYOUTS:
            layout = _LAYOUTS[kind]
            if (name_end := stream.find(0, start + layout.size, end)) >= 0:
                record = layout.unpack(stream, start)
                yield kind, record, stream[start + layout.size : name_end].decode(errors="replace")
                if kind in _PROCEDURE_KINDS and _has_no_names(stream, end, record.end - origin):
                    end = record.end - origin
        start = end


def _has_no_names(stream: bytes, start: int, end: int) -> bool:
    """Return whether a function's inner records do stop at `end`, and none of them can be of a wanted kind."""
    return start < end and stream.startswith(_S_END_KINDS, end) and not _WANTED_KIND.search(stream, start, end)
