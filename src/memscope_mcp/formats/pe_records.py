"""The structures and constants of PE files, named as in `winnt.h` without the `IMAGE_`."""

from typing import Annotated, NamedTuple

from memscope_mcp.formats.records import I16, U8, U16, U32, At, Word

FILE_MACHINE_UNKNOWN, FILE_MACHINE_I386, FILE_MACHINE_ARM64 = 0, 0x14C, 0xAA64
NT_OPTIONAL_HDR32_MAGIC, NT_OPTIONAL_HDR64_MAGIC = 0x10B, 0x20B
DIRECTORY_EXPORT, DIRECTORY_IMPORT, DIRECTORY_EXCEPTION, DIRECTORY_DEBUG = 0, 1, 3, 6
DIRECTORY_DELAY_IMPORT, DIRECTORY_COM_DESCRIPTOR = 13, 14
SCN_MEM_DISCARDABLE, SCN_MEM_EXECUTE, SCN_MEM_WRITE = 0x02000000, 0x20000000, 0x80000000
DEBUG_TYPE_CODEVIEW = 2
SYM_CLASS_EXTERNAL, SYM_CLASS_STATIC, SYM_CLASS_LABEL = 2, 3, 6


class DosHeader(NamedTuple):
    e_magic: Annotated[bytes, "2s"]
    e_lfanew: Annotated[U32, At(0x3C)]


class FileHeader(NamedTuple):
    signature: Annotated[bytes, "4s"]  # it comes just before
    machine: U16
    number_of_sections: U16
    time_date_stamp: U32
    pointer_to_symbol_table: U32
    number_of_symbols: U32
    size_of_optional_header: U16
    characteristics: U16


class OptionalHeader(NamedTuple):
    """The data directories follow it."""

    magic: U16
    major_linker_version: U8
    minor_linker_version: U8
    address_of_entry_point: Annotated[U32, At(16)]
    image_base: Annotated[Word, At(24, x86=28)]
    section_alignment: U32
    file_alignment: U32
    size_of_image: Annotated[U32, At(56)]
    size_of_headers: U32
    check_sum: U32
    number_of_rva_and_sizes: Annotated[U32, At(108, x86=92)]


class DataDirectory(NamedTuple):
    virtual_address: U32
    size: U32


class SectionHeader(NamedTuple):
    name: Annotated[bytes, "8s"]
    virtual_size: U32
    virtual_address: U32
    size_of_raw_data: U32
    pointer_to_raw_data: U32
    characteristics: Annotated[U32, At(36)]


class ExportDirectory(NamedTuple):
    base: Annotated[U32, At(16)]  # the first ordinal
    number_of_functions: U32
    number_of_names: U32
    address_of_functions: U32
    address_of_names: U32
    address_of_name_ordinals: U32


class ImportDescriptor(NamedTuple):
    original_first_thunk: U32  # the table of names
    name: Annotated[U32, At(12)]
    first_thunk: U32  # the slots


class DelayLoadDescriptor(NamedTuple):
    attributes: U32
    dll_name_rva: U32
    module_handle_rva: U32
    import_address_table_rva: U32
    import_name_table_rva: U32
    time_date_stamp: Annotated[U32, At(28)]


class DebugDirectory(NamedTuple):
    type: Annotated[U32, At(12)]
    size_of_data: U32
    address_of_raw_data: U32
    pointer_to_raw_data: U32


class CvInfoPdb70(NamedTuple):
    """The PDB's path follows it."""

    cv_signature: Annotated[bytes, "4s"]
    signature: Annotated[bytes, "16s"]  # a GUID
    age: U32


class Symbol(NamedTuple):
    name: Annotated[bytes, "8s"]  # or four zeros and an offset into the string table
    value: U32
    section_number: I16  # from 1
    type: U16
    storage_class: U8
    number_of_aux_symbols: U8
