"""The DWARF sections of an ELF or a PE file. They are copied, so the file need not stay open or unchanged."""

import threading
import zlib
from collections.abc import Iterable, Set
from contextlib import suppress
from typing import NamedTuple

from memscope_mcp.errors import MemscopeError
from memscope_mcp.formats import coff, elf, elf_records, pe_records
from memscope_mcp.formats.image import Image, malformed
from memscope_mcp.formats.pe import PeImage
from memscope_mcp.formats.records import layout_of
from memscope_mcp.settings import MIB, Limit

_USED = {"abbrev", "addr", "aranges", "info", "line", "line_str", "ranges", "rnglists", "str", "str_offsets"}
_USED |= {"types", "loc", "loclists"}
_ZDEBUG_MAGIC, _ZDEBUG_HEADER_SIZE = b"ZLIB", 12  # and then the size, with its highest byte first
_PLAIN = 0


class _Stored(NamedTuple):
    """Where a file has a section's bytes."""

    start: int
    size: int
    packing: int  # _PLAIN, or an ELFCOMPRESS_*
    unpacked_size: int


class Sections:
    """Gives a section by its name without `.debug_`, unpacked at first use. One that the file lacks has no bytes.

    `code` has the addresses of the file's code as it was linked, which is how DWARF counts them.
    """

    def __init__(self, file: Image, stored: dict[str, _Stored], code: list[range], limit: Limit) -> None:
        limit.check(sum(max(row.size, row.unpacked_size) for row in stored.values()), "debug information")
        self.code = code
        self._stored = stored
        self._packed = {name: _copied(file, row) for name, row in stored.items()}
        self._unpacked: dict[str, bytes] = {}
        self._unpacking = {name: threading.Lock() for name in stored}

    @classmethod
    def of_elf(cls, file: Image, limit: Limit, wanted: Set[str] = _USED) -> "Sections":
        _, arch = elf.header_of(file)
        stored, code = {}, []
        for name, row in elf.named_sections(file):
            if row.sh_flags & elf_records.SHF_EXECINSTR:
                code.append(range(row.sh_addr, row.sh_addr + row.sh_size))
            if not (short := _short_name(name, wanted)) or row.sh_type == elf_records.SHT_NOBITS:
                continue
            if row.sh_flags & elf_records.SHF_COMPRESSED:
                header, size = file.read(elf_records.Chdr, row.sh_offset, arch), layout_of(elf_records.Chdr, arch).size
                stored[short] = _Stored(row.sh_offset + size, row.sh_size - size, header.ch_type, header.ch_size)
            else:
                stored[short] = _stored_by_name(file, name, row.sh_offset, row.sh_size)
        return cls(file, stored, code, limit)

    @classmethod
    def of_pe(cls, file: Image, limit: Limit) -> "Sections":
        base = PeImage(file).optional_header.image_base
        stored, code = {}, []
        for name, row in coff.named_sections(file):
            if row.characteristics & pe_records.SCN_MEM_EXECUTE:
                code.append(range(base + row.virtual_address, base + row.virtual_address + row.virtual_size))
            if short := _short_name(name):
                size = min(row.virtual_size, row.size_of_raw_data)  # the second includes padding
                stored[short] = _stored_by_name(file, name, row.pointer_to_raw_data, size)
        return cls(file, stored, code, limit)

    @property
    def has_lines(self) -> bool:
        return "info" in self._stored and "line" in self._stored

    def __getitem__(self, name: str) -> bytes:
        if name in self._packed:
            with self._unpacking[name]:
                if name in self._packed:  # another thread may have been faster
                    self._unpacked[name] = _unpacked(name, self._packed[name], self._stored[name])
                    del self._packed[name]
        return self._unpacked.get(name, b"")

    def unpack_in_background(self, names: Iterable[str]) -> None:
        """Have a thread unpack those of these sections that are compressed. Python runs on while zlib or zstd works."""

        def unpack() -> None:
            for name in compressed:
                with suppress(MemscopeError):  # whoever asks for the section will get the error
                    self[name]

        if compressed := [name for name in names if name in self._packed and self._stored[name].packing != _PLAIN]:
            threading.Thread(target=unpack, name="unpacker", daemon=True).start()

    def is_code(self, address: int) -> bool:
        """Return whether an address lies in the module's code.

        A linker that discards a function leaves its DWARF, with an address such as 0, 1 or -1.
        """
        for section in self.code:  # noqa: SIM110 (`any` takes three times as long, and this is asked for every range)
            if address in section:
                return True
        return False


def _short_name(name: str, wanted: Set[str] = _USED) -> str | None:
    prefix, _, short = name.partition("_")
    return short if prefix in (".debug", ".zdebug") and short in wanted else None


def _stored_by_name(file: Image, name: str, start: int, size: int) -> _Stored:
    if name.startswith(".zdebug") and (header := file.bytes_at(start, _ZDEBUG_HEADER_SIZE)).startswith(_ZDEBUG_MAGIC):
        unpacked_size = int.from_bytes(header.removeprefix(_ZDEBUG_MAGIC), "big")
        return _Stored(start + len(header), size - len(header), elf_records.ELFCOMPRESS_ZLIB, unpacked_size)
    return _Stored(start, size, _PLAIN, size)


def _copied(file: Image, row: _Stored) -> bytes:
    """Read in parts, since a section may be larger than any table that an `Image` gives at once."""
    end, step = row.start + row.size, 32 * MIB
    return b"".join(file.bytes_at(start, min(step, end - start)) for start in range(row.start, end, step))


def _unpacked(name: str, packed: bytes, row: _Stored) -> bytes:
    most = row.unpacked_size + 1  # so that the stream's end, with its checksum, is reached
    try:
        if row.packing == _PLAIN:
            data = packed
        elif row.packing == elf_records.ELFCOMPRESS_ZLIB:
            stream = zlib.decompressobj()
            data = stream.decompress(packed, most)
            if not stream.eof:
                raise malformed(f".debug_{name} does not end where its header says")
        elif row.packing == elf_records.ELFCOMPRESS_ZSTD:
            data = _from_zstd(name, packed, most)
        else:
            raise malformed(f".debug_{name} is compressed by the unknown method {row.packing}")
    except zlib.error as error:
        raise malformed(f".debug_{name} cannot be unpacked ({error})") from None
    if len(data) != row.unpacked_size:
        raise malformed(f".debug_{name} does not have the size that its header gives")
    return data


def _from_zstd(name: str, packed: bytes, most: int) -> bytes:
    import zstandard  # few files need it, and a first stack need not wait for it

    try:
        return zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True).read(most)
    except zstandard.ZstdError as error:
        raise malformed(f".debug_{name} cannot be unpacked ({error})") from None
