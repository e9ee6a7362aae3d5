"""Sections, exports and imports of a loaded PE image, 32-bit or 64-bit."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import count, islice
from typing import NamedTuple

from memscope_mcp.arch.architecture import X64, X86
from memscope_mcp.errors import MemscopeError
from memscope_mcp.formats import eh_frame
from memscope_mcp.formats import pe_records as pe
from memscope_mcp.formats.decoration import NAMINGS
from memscope_mcp.formats.image import Export, Image, Section, malformed, text_in
from memscope_mcp.formats.pdata import Pdata
from memscope_mcp.formats.records import layout_of
from memscope_mcp.formats.unwind import FunctionTable

MAGIC = b"MZ"
_ARCHITECTURES = {pe.NT_OPTIONAL_HDR32_MAGIC: X86, pe.NT_OPTIONAL_HDR64_MAGIC: X64}
_PDB70 = b"RSDS"
_NO_DIRECTORY = pe.DataDirectory(0, 0)
_HINT_SIZE = 2  # of the number before an imported name
_RVA_BASED = 1  # among the attributes of a delayed import
_MAJOR_VERSION_OF_LD, _VERSION_OF_LLD = 2, (14, 0)
_MINGW_TEXT = b"Mingw-w64 runtime failure"
_MOST_LIBRARIES, _MOST_IMPORTS, _MOST_EXPORTS, _MOST_DEBUG_ENTRIES = 4096, 1 << 17, 1 << 20, 64


class CodeView(NamedTuple):
    """Which PDB the linker wrote with an image."""

    guid: bytes
    age: int
    path: str

    @classmethod
    def of(cls, record: bytes) -> "CodeView | None":
        """Read a dump's copy of the record. Returns None if it names no PDB of today's format."""
        layout = layout_of(pe.CvInfoPdb70)
        if len(record) < layout.size or not record.startswith(_PDB70):
            return None
        info, path = layout.unpack(record), record[layout.size :].partition(b"\0")[0]
        return cls(info.signature, info.age, path.decode(errors="replace"))


class _ImportedLibrary(NamedTuple):
    """The offsets of a library's name, of the table of its functions' names, and of their slots."""

    name: int
    names: int
    slots: int
    bias: int = 0  # what the table's entries have beyond an offset


class PeImage:
    """Raises `INVALID_IMAGE`, here and in each method, for headers and tables that are damaged or unreadable.

    `arch` is the width of the file's own structures. A .NET assembly for any processor is a 32-bit file.
    """

    def __init__(self, image: Image) -> None:
        self._image = image
        dos_header = image.read(pe.DosHeader, 0)
        self.header = image.read(pe.FileHeader, dos_header.e_lfanew)
        if dos_header.e_magic != MAGIC or self.header.signature != b"PE\0\0":
            raise malformed("the PE signature is missing")
        start = dos_header.e_lfanew + layout_of(pe.FileHeader).size
        (magic,) = image.u16s(start, 1)
        if magic not in _ARCHITECTURES:
            raise malformed("its optional header is neither PE32 nor PE32+")
        self.arch = _ARCHITECTURES[magic]
        self.naming = NAMINGS[self.arch]
        self.machine = self.header.machine
        self.optional_header = image.read(pe.OptionalHeader, start, self.arch)
        self._directories = start + layout_of(pe.OptionalHeader, self.arch).size
        self._section_table = start + self.header.size_of_optional_header

    @property
    def is_managed(self) -> bool:
        """Whether it is a .NET assembly, which may hold compiled code too."""
        return self.directory(pe.DIRECTORY_COM_DESCRIPTOR) != _NO_DIRECTORY

    def is_from_mingw(self) -> bool:
        """Return whether GNU's linker wrote it, or LLVM's did and put MinGW's runtime into it."""
        header = self.optional_header
        if (header.major_linker_version, header.minor_linker_version) != _VERSION_OF_LLD:
            return header.major_linker_version == _MAJOR_VERSION_OF_LD
        constants = (row for row in self.section_headers() if row.name.startswith(b".rdata"))
        return any(_MINGW_TEXT in self._image.bytes_at(row.virtual_address, row.virtual_size) for row in constants)

    def directory(self, index: int) -> pe.DataDirectory:
        """Return a data directory, which is all zeros if the image has none of that kind."""
        if index >= self.optional_header.number_of_rva_and_sizes:
            return _NO_DIRECTORY
        entry = self._image.read(pe.DataDirectory, self._directories + index * layout_of(pe.DataDirectory).size)
        return entry if entry.virtual_address else _NO_DIRECTORY

    def checksum_and_time(self) -> tuple[int, int]:
        return self.optional_header.check_sum, self.header.time_date_stamp

    def build(self) -> bytes:
        """Return bytes that tell this build of a file from another."""
        stamps = b"".join(number.to_bytes(4, "little") for number in self.checksum_and_time())
        table_size = self.header.number_of_sections * layout_of(pe.SectionHeader).size
        return stamps + self._image.bytes_at(self._section_table, table_size)

    def was_loaded_from(self, file: Image) -> bool:
        """Return whether the file has the same time, checksum and sections, and its COFF symbols in the same place."""
        with suppress(MemscopeError):
            stored = PeImage(file)
            return (stored.build(), stored.symbol_table()) == (self.build(), self.symbol_table())
        return False

    def symbol_table(self) -> tuple[int, int]:
        """Return where the file has its COFF symbols, and how many."""
        return self.header.pointer_to_symbol_table, self.header.number_of_symbols

    def section_headers(self) -> list[pe.SectionHeader]:
        return list(self._image.read_all(pe.SectionHeader, self._section_table, self.header.number_of_sections))

    def sections(self) -> list[Section]:
        return [
            Section(text_in(row.name + b"\0", 0), row.virtual_address, max(row.virtual_size, row.size_of_raw_data))
            for row in self.section_headers()
        ]

    def section_access(self) -> dict[int, tuple[bool, bool]]:
        """Return, by each section's offset, whether it is executable and whether it is writable."""
        access = {}
        for row in self.section_headers():
            flags = row.characteristics
            access[row.virtual_address] = (bool(flags & pe.SCN_MEM_EXECUTE), bool(flags & pe.SCN_MEM_WRITE))
        return access

    def places_of_pointers(self) -> list[tuple[int, int]]:
        """Return the offset and size of each part that can hold tables of pointers."""
        unfit = pe.SCN_MEM_EXECUTE | pe.SCN_MEM_DISCARDABLE
        rows = (row for row in self.section_headers() if not row.characteristics & unfit)
        return [(row.virtual_address, row.virtual_size) for row in rows]

    def functions(self) -> FunctionTable:
        """Return the table of functions. A 32-bit image has no `.pdata`, so it is empty unless MinGW built it."""
        if self.arch.has_pdata:
            return Pdata(self._image, self._image.bytes_at(*self.directory(pe.DIRECTORY_EXCEPTION)))
        code, frames = [], range(0)
        for row in self.section_headers():
            offsets = range(row.virtual_address, row.virtual_address + row.virtual_size)
            if row.characteristics & pe.SCN_MEM_EXECUTE:
                code.append(offsets)
            elif self._is_eh_frame(row):
                frames = offsets
        return eh_frame.EhFrame.of_section(self._image, self.arch, frames, code)

    def code_view(self) -> CodeView | None:
        """Return which PDB belongs to the image, if it names one."""
        start, size = self.directory(pe.DIRECTORY_DEBUG)
        entry_count = min(size // layout_of(pe.DebugDirectory).size, _MOST_DEBUG_ENTRIES)
        for entry in self._image.read_all(pe.DebugDirectory, start, entry_count):
            record = entry.address_of_raw_data
            if entry.type == pe.DEBUG_TYPE_CODEVIEW and record and self._image.bytes_at(record, 4) == _PDB70:
                info = self._image.read(pe.CvInfoPdb70, record)
                return CodeView(info.signature, info.age, self._image.text_at(record + layout_of(pe.CvInfoPdb70).size))
        return None

    def imports(self) -> dict[int, str]:
        """Return the names of functions by the offsets of the slots that the loader fills for them."""
        slots = list(islice(self._import_slots(), _MOST_IMPORTS + 1))
        if len(slots) > _MOST_IMPORTS:
            raise malformed("the import table never ends")
        return dict(slots)

    def import_versions(self) -> dict[int, str]:
        return {}  # only ELF has versions

    def exports(self) -> list[Export]:
        """Return every export. Those known by ordinal alone have an empty name."""
        image = self._image
        start, size = self.directory(pe.DIRECTORY_EXPORT)
        if not start:
            return []
        table = image.read(pe.ExportDirectory, start)
        if (claimed := max(table.number_of_functions, table.number_of_names)) > _MOST_EXPORTS:
            raise malformed(f"the export table claims {claimed} entries")
        directory = image.bytes_at(start, size)

        def text(offset: int) -> str:
            return text_in(directory, offset - start) if start <= offset < start + size else image.text_at(offset)

        names: dict[int, list[str]] = {}
        name_offsets = image.u32s(table.address_of_names, table.number_of_names)
        indices = image.u16s(table.address_of_name_ordinals, table.number_of_names)
        for name_offset, index in zip(name_offsets, indices, strict=True):
            names.setdefault(index, []).append(text(name_offset))
        exports = []
        for index, offset in enumerate(image.u32s(table.address_of_functions, table.number_of_functions)):
            if not offset:
                continue
            forwarder = text(offset) if start <= offset < start + size else None
            for name in names.get(index, [""]):
                export, plain = Export(name, offset, 0, forwarder, table.base + index), self.naming.of_export(name)
                exports.append(export if plain == name else export._replace(unmarked=plain))
        return exports

    def _is_eh_frame(self, section: pe.SectionHeader) -> bool:
        """Return whether a section is `.eh_frame`.

        The linker either cuts that name short, or moves it to a table that only the file has.
        """
        if not section.name.startswith((b".eh_fram", b"/")) or section.characteristics & pe.SCN_MEM_DISCARDABLE:
            return False
        return eh_frame.begins_at(self._image, section.virtual_address)

    def _import_slots(self) -> Iterator[tuple[int, str]]:
        by_ordinal = 1 << self.arch.bits - 1
        for library in (*self._libraries(), *self._delayed_libraries()):
            if not library.names:  # some linkers keep none
                continue
            for position in count(0, self.arch.pointer_size):
                entry = self._image.word(library.names + position, self.arch)
                if not entry:
                    break
                if entry & by_ordinal:
                    stem = self._image.text_at(library.name).rpartition(".")[0]
                    yield library.slots + position, f"{stem}.{entry & 0xFFFF}"
                else:
                    yield library.slots + position, self._image.text_at(entry - library.bias + _HINT_SIZE)

    def _libraries(self) -> Iterator[_ImportedLibrary]:
        start, _ = self.directory(pe.DIRECTORY_IMPORT)
        for index in range(_MOST_LIBRARIES if start else 0):
            row = self._image.read(pe.ImportDescriptor, start + index * layout_of(pe.ImportDescriptor).size)
            if not row.name:
                return
            yield _ImportedLibrary(row.name, row.original_first_thunk, row.first_thunk)

    def _delayed_libraries(self) -> Iterator[_ImportedLibrary]:
        start, _ = self.directory(pe.DIRECTORY_DELAY_IMPORT)
        for index in range(_MOST_LIBRARIES if start else 0):
            row = self._image.read(pe.DelayLoadDescriptor, start + index * layout_of(pe.DelayLoadDescriptor).size)
            if not row.dll_name_rva:
                return
            # Visual C++ 6 wrote addresses here, which the loader relocates along with the header's `image_base`.
            has_addresses = not row.attributes & _RVA_BASED and row.dll_name_rva >= self.optional_header.image_base
            bias = self.optional_header.image_base if has_addresses else 0
            places = (row.dll_name_rva, row.import_name_table_rva, row.import_address_table_rva)
            name, names, slots = (max(0, place - bias) for place in places)
            yield _ImportedLibrary(name, names, slots, bias)
