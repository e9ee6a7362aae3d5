"""A PDB's streams, its compilands, and the addresses that they use."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Annotated, NamedTuple

from purepdb import PdbError, dbi
from purepdb.names import StringTable, parse_named_stream_map
from purepdb.omap import OmapTable
from purepdb.sections import SectionTable, sections_from_map

from memscope_mcp.formats.image import malformed
from memscope_mcp.formats.pdb.streams import Streams
from memscope_mcp.formats.pe import CodeView
from memscope_mcp.formats.records import At, layout_of

INFO_STREAM, TYPE_STREAM, DBI_STREAM, ID_STREAM = 1, 2, 3, 4
SIGNATURE_SIZE = 4  # before a compiland's symbols
_DBI_HEADER_SIZE = 64
_MACHINE_I386 = 0x14C
_DBG_FPO, _DBG_NEW_FPO = 0, 9
_FASTLINK = b"MINI"  # one of the few features with which the first stream ends


class _Info(NamedTuple):
    guid: Annotated[bytes, "16s", At(12)]


class _DbiSizes(NamedTuple):
    modules: Annotated[int, "I", At(24)]
    contributions: Annotated[int, "I"]


class Address(NamedTuple):
    segment: int  # the number of a section, from 1
    offset: int


class PdbFile:
    """Raises `INVALID_IMAGE` for another build's file. Use it within `reading`, as damage raises other errors."""

    def __init__(self, source: bytes | Path, wanted: CodeView) -> None:
        self._streams = Streams(source)
        self.stream = self._streams.read
        self._dbi = dbi.DbiStream.parse(_without_contributions(self._streams))
        if (layout_of(_Info).unpack(self.stream(INFO_STREAM)).guid, self._dbi.age) != (wanted.guid, wanted.age):
            raise malformed("it belongs to another build")
        if self._dbi.substream_overrun or self._dbi.module_list_stopped_at is not None:
            raise malformed("its list of compilands is cut short")
        self.compilands = self._dbi.modules
        self.pointer_size = 4 if self._dbi.machine == _MACHINE_I386 else 8

        # A tool that moves code after linking leaves the PDB's addresses as they were, and adds a map to those (OMAP).
        self._to_linked = OmapTable.parse(self._optional_stream(dbi.DBG_OMAP_TO_SRC))
        was_moved = bool(self._to_linked or self._optional_stream(dbi.DBG_OMAP_FROM_SRC))
        headers = self._optional_stream(dbi.DBG_SECTION_HDR_ORIG if was_moved else dbi.DBG_SECTION_HDR)
        if was_moved and not (self._to_linked and headers):
            raise malformed("the code was moved after linking, and the map of that (OMAP) is not whole")
        self._sections = SectionTable.parse(headers).sections or sections_from_map(self._dbi.section_map)
        if not self._sections:
            raise malformed("it lists no sections")

    def linked_offset(self, offset: int) -> int | None:
        """Return where the linker put what is now at an offset from the module's base."""
        return self._to_linked.lookup(offset) if self._to_linked else offset

    def address_of(self, offset: int) -> Address | None:
        """Return what the PDB calls an offset from the module's base."""
        if (linked := self.linked_offset(offset)) is not None:
            for number, section in enumerate(self._sections, 1):
                if 0 <= linked - section.virtual_address < section.virtual_size:
                    return Address(number, linked - section.virtual_address)
        return None

    def offset_of(self, address: Address) -> int | None:
        """Return an address's offset from the module's base, or None for what the linker has left out."""
        if not 0 < address.segment <= len(self._sections):
            return None
        section = self._sections[address.segment - 1]
        if address.offset > section.virtual_size:
            return None
        linked: int = section.virtual_address + address.offset
        return self._from_linked.lookup(linked) if self._to_linked else linked

    def offset_of_name(self, segment: int, offset: int) -> int | None:
        """Like `offset_of`, for a symbol, which may also lie in the padding after its section."""
        if not 0 < segment <= len(self._sections):
            return None
        linked: int = self._sections[segment - 1].virtual_address + offset
        return self._from_linked.lookup(linked) if self._to_linked else linked

    def has_private_symbols(self) -> bool:
        return not self._dbi.is_stripped and any(compiland.has_lines for compiland in self.compilands)

    def is_fastlink(self) -> bool:
        """Return whether the linker has left the types in the object files."""
        info = self.stream(INFO_STREAM)
        return any(info[:end].endswith(_FASTLINK) for end in range(len(info), len(info) - 16, -4))

    def symbols_of(self, compiland: dbi.ModuleInfo) -> bytes:
        return self._part(compiland, 0, compiland.sym_byte_size)[SIGNATURE_SIZE:] if compiland.has_symbols else b""

    def lines_of(self, compiland: dbi.ModuleInfo) -> bytes:
        start = compiland.sym_byte_size + compiland.c11_byte_size
        return self._part(compiland, start, compiland.c13_byte_size) if compiland.has_lines else b""

    def public_streams(self) -> tuple[bytes, bytes]:
        """Return the index of the public symbols, and the records that it points into."""
        return self._stream_if_any(self._dbi.public_stream_index), self._stream_if_any(self._dbi.symrecord_stream_index)

    def shared_symbols(self) -> bytes:
        """Return the records of the public and the global symbols."""
        return self._stream_if_any(self._dbi.symrecord_stream_index)

    def global_streams(self) -> tuple[bytes, bytes]:
        """Return the index of the global symbols, and the records that it points into."""
        return self._stream_if_any(self._dbi.global_stream_index), self._stream_if_any(self._dbi.symrecord_stream_index)

    def frame_streams(self) -> tuple[bytes, bytes]:
        """Return the records of `FPO_DATA`, and those of `FRAMEDATA`."""
        return self._optional_stream(_DBG_FPO), self._optional_stream(_DBG_NEW_FPO)

    def text_at(self, offset: int) -> str:
        """Return an entry of the table of file names."""
        if (text := self._strings.get(offset)) is None:
            raise malformed("a file's name lies outside its table")
        return text

    @cached_property
    def _from_linked(self) -> OmapTable:
        return OmapTable.parse(self._optional_stream(dbi.DBG_OMAP_FROM_SRC))

    @cached_property
    def _strings(self) -> StringTable:
        number = parse_named_stream_map(self.stream(INFO_STREAM)).get("/names")
        if number is None or not (strings := StringTable.parse(self.stream(number))):
            raise malformed("it has no table of file names")
        return strings

    def _part(self, compiland: dbi.ModuleInfo, start: int, size: int) -> bytes:
        part = self.stream(compiland.sym_stream, start, size)
        if len(part) < size:
            raise malformed("a compiland is cut short")
        return part

    def _optional_stream(self, slot: int) -> bytes:
        return self._stream_if_any(self._dbi.dbg_stream(slot))

    def _stream_if_any(self, number: int) -> bytes:
        return self.stream(number) if number in self._streams else b""


@contextmanager
def reading() -> Iterator[None]:
    """Turn the errors that a damaged file causes into `INVALID_IMAGE`."""
    try:
        yield
    except PdbError as error:
        raise malformed(f"it cannot be read ({error})") from None
    except (struct.error, EOFError):
        raise malformed("it cannot be read (a record is cut short)") from None


def _without_contributions(streams: Streams) -> bytes:
    """Cut out the list of who contributed which bytes. purepdb would take longer over it than we do over all else."""
    layout = layout_of(_DbiSizes)
    sizes = layout.unpack(streams.read(DBI_STREAM, 0, layout.size))
    start = _DBI_HEADER_SIZE + sizes.modules
    shorter = bytearray(streams.read(DBI_STREAM, 0, start) + streams.read(DBI_STREAM, start + sizes.contributions))
    shorter[layout.offsets["contributions"] : layout.size] = bytes(4)
    return bytes(shorter)
