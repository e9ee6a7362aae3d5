"""The structures of a minidump, with the field names of `minidumpapiset.h`.

They are the same for both widths: an address always takes 64 bits. An RVA is an offset in the file.
"""

from enum import IntEnum
from typing import Annotated, NamedTuple

from memscope_mcp.arch.architecture import X64, X86
from memscope_mcp.formats.records import I32, U8, U16, U32, U64, At

MAGIC, VERSION = b"MDMP", 0xA793
WITH_FULL_MEMORY, WITH_FULL_MEMORY_INFO = 0x2, 0x800  # in Header.flags
MISC1_PROCESS_ID, MISC1_PROCESS_TIMES = 0x1, 0x2  # in MiscInfo.flags1
TICKS_A_SECOND, TICKS_TO_1970 = 10_000_000, 116_444_736_000_000_000  # a FILETIME counts from 1601, and a dump from 1970
PROCESSOR_ARCHITECTURES = {X86: 0, X64: 9}
PLATFORM_WINDOWS_NT, PLATFORM_LINUX = 2, 0x8201
MEM_COMMIT, MEM_RESERVE = 0x1000, 0x2000
MEM_PRIVATE, MEM_MAPPED, MEM_IMAGE = 0x20000, 0x40000, 0x1000000


class Stream(IntEnum):
    THREADS = 3  # a Count, and ThreadEntry rows
    MODULES = 4  # a Count, and ModuleEntry rows
    MEMORY = 5  # a Count, and MemoryDescriptor rows
    EXCEPTION = 6  # an ExceptionStream
    SYSTEM = 7  # a SystemInfo
    MEMORY_64 = 9  # a Memory64List, and MemoryDescriptor64 rows
    HANDLES = 12  # a HandleDataStream, and HandleDescriptor rows
    MISCELLANY = 15  # a MiscInfo
    MEMORY_INFO = 16  # a MemoryInfoList, and MemoryInfo rows
    THREAD_NAMES = 24  # a Count, and ThreadName rows
    LINUX_STATUS = 0x47670004  # Breakpad's copy of /proc/PID/status
    LINUX_MAPS = 0x47670009  # and of /proc/PID/maps


class Header(NamedTuple):
    signature: Annotated[bytes, "4s"]
    version: U32
    number_of_streams: U32
    stream_directory_rva: U32
    check_sum: U32
    time_date_stamp: U32
    flags: U64


class Directory(NamedTuple):
    stream_type: U32
    data_size: U32
    rva: U32


class Count(NamedTuple):
    """What comes before the rows of a list. Before the UTF-16 of a `MINIDUMP_STRING`, it counts bytes."""

    number: U32


class SystemInfo(NamedTuple):
    processor_architecture: U16
    number_of_processors: Annotated[U8, At(6)]
    product_type: U8
    major_version: U32
    minor_version: U32
    build_number: U32
    platform_id: U32
    csd_version_rva: U32
    cpu: Annotated[bytes, "24s", At(32)] = b""


class MiscInfo(NamedTuple):
    size_of_info: U32
    flags1: U32
    process_id: U32
    process_create_time: U32 = 0
    process_user_time: U32 = 0
    process_kernel_time: U32 = 0


class ThreadEntry(NamedTuple):
    """`MINIDUMP_THREAD`."""

    thread_id: U32
    suspend_count: U32
    priority_class: U32
    priority: U32
    teb: U64
    stack_start: U64
    stack_size: U32
    stack_rva: U32
    context_size: U32
    context_rva: U32


class ThreadName(NamedTuple):
    """`MINIDUMP_THREAD_NAME`, which is packed."""

    thread_id: U32
    rva_of_thread_name: Annotated[U64, At(4)]


class ModuleEntry(NamedTuple):
    """`MINIDUMP_MODULE`."""

    base_of_image: U64
    size_of_image: U32
    check_sum: U32
    time_date_stamp: U32
    module_name_rva: U32
    cv_record_size: Annotated[U32, At(76)]
    cv_record_rva: U32
    reserved: Annotated[bytes, "16s", At(92)] = b""


class MemoryDescriptor(NamedTuple):
    start_of_memory_range: U64
    data_size: U32
    rva: U32


class Memory64List(NamedTuple):
    """The bytes of all its ranges follow each other, from `base_rva` on."""

    number_of_memory_ranges: U64
    base_rva: U64


class MemoryDescriptor64(NamedTuple):
    start_of_memory_range: U64
    data_size: U64


class MemoryInfoList(NamedTuple):
    size_of_header: U32
    size_of_entry: U32
    number_of_entries: U64


class MemoryInfo(NamedTuple):
    base_address: U64
    allocation_base: U64
    allocation_protect: U32
    region_size: U64
    state: U32
    protect: U32
    type: U32
    alignment: U32 = 0


class ExceptionStream(NamedTuple):
    """On Linux the code is the signal, the flags its `si_code`, and the address its `si_addr`."""

    thread_id: U32
    exception_code: Annotated[U32, At(8)]
    exception_flags: I32
    exception_address: Annotated[U64, At(24)]
    number_parameters: U32
    information_0: U64  # of a fault, the kind of access
    information_1: U64  # and its address
    information_2: U64
    information_3: U64
    context_size: Annotated[U32, At(160)]
    context_rva: U32


THREAD_INFORMATION, MUTANT_OWNER_INFORMATION = 1, 3  # kinds of HandleObjectInformation
STILL_RUNNING = 0x103  # as a thread's exit status


class HandleDataStream(NamedTuple):
    size_of_header: U32
    size_of_descriptor: U32
    number_of_descriptors: U32
    reserved: U32 = 0


class HandleDescriptor(NamedTuple):
    """`MINIDUMP_HANDLE_DESCRIPTOR_2`."""

    handle: U64
    type_name_rva: U32
    object_name_rva: U32 = 0
    attributes: U32 = 0
    granted_access: U32 = 0
    handle_count: U32 = 0
    pointer_count: U32 = 0
    object_info_rva: U32 = 0
    reserved: U32 = 0


class HandleObjectInformation(NamedTuple):
    """The information itself follows it."""

    next_info_rva: U32
    info_type: U32
    size_of_info: U32
