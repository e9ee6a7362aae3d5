"""The notes of a Linux core, for both widths, with the field names of `linux/elfcore.h`."""

import hashlib
from collections.abc import Mapping
from typing import Annotated, NamedTuple

from memscope_mcp.arch.architecture import X64, X86, Architecture
from memscope_mcp.formats.records import I32, U16, U32, At, Word, layout_of

OWNER = b"CORE"
NT_PRSTATUS, NT_PRFPREG, NT_PRPSINFO, NT_AUXV, NT_FILE, NT_SIGINFO = 1, 2, 3, 6, 0x46494C45, 0x53494749
AT_PHDR, AT_RANDOM, AT_SYSINFO_EHDR = 3, 25, 33
_X64_REGISTERS = (
    "r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip cs eflags rsp ss "
    "fs_base gs_base ds es fs gs"
)
_X86_REGISTERS = "ebx ecx edx esi edi ebp eax ds es fs gs orig_eax eip cs eflags esp ss"
REGISTER_NAMES = {X64: _X64_REGISTERS.split(), X86: _X86_REGISTERS.split()}  # `user_regs_struct`, a word each
# A 64-bit tracer has the x64 names for the registers of both widths.
TRACERS_NAMES = {"eflags": "rflags", "orig_eax": "orig_rax"} | {name: f"r{name[1:]}" for name in X86.registers}
NT_386_TLS = 0x200  # its owner is LINUX
_TLS_ENTRIES = range(12, 15)  # of the global descriptor table
_PR_REG = {X64: 112, X86: 72}


class Prstatus(NamedTuple):
    """One thread. Its registers, `pr_reg`, are handled by `registers_in` and `pack_prstatus`."""

    pr_cursig: Annotated[U16, At(12)]
    pr_pid: Annotated[U32, At(32, x86=24)]
    pr_ppid: U32
    pr_fpvalid: Annotated[Word, At(328, x86=140)] = 0  # with its padding


class Prpsinfo(NamedTuple):
    pr_pid: Annotated[U32, At(24, x86=12)]
    pr_ppid: U32
    pr_fname: Annotated[bytes, "16s", At(40, x86=28)]
    pr_psargs: Annotated[bytes, "80s"]


class Siginfo(NamedTuple):
    """The start of `siginfo_t`."""

    si_signo: I32
    si_errno: I32
    si_code: I32
    si_addr: Word


class UserDesc(NamedTuple):
    """A row of `NT_386_TLS`, which says where a 32-bit thread's segments begin."""

    entry_number: U32
    base_addr: U32
    limit: U32 = 0xFFFFF
    flags: U32 = 0x51  # a usable 32-bit segment whose limit counts pages


class AuxvEntry(NamedTuple):
    a_type: Word
    a_val: Word


class FileList(NamedTuple):
    """The start of `NT_FILE`. The entries follow it, and then their paths, each ended by a zero."""

    file_count: Word
    page_size: Word


class FileEntry(NamedTuple):
    start: Word
    end: Word
    file_ofs: Word  # in pages


def registers_in(prstatus: bytes, arch: Architecture) -> dict[str, int]:
    """Return the registers in a whole `NT_PRSTATUS` note, by name."""
    registers = {}
    for index, name in enumerate(REGISTER_NAMES[arch]):
        (registers[name],) = arch.pointer.unpack_from(prstatus, _PR_REG[arch] + index * arch.pointer_size)
    return registers


def pack_prstatus(status: Prstatus, registers: Mapping[str, int], arch: Architecture) -> bytes:
    """Return the data of an `NT_PRSTATUS` note. `registers` has a value for each of `REGISTER_NAMES[arch]`."""
    data = bytearray(layout_of(Prstatus, arch).pack(status))
    for index, name in enumerate(REGISTER_NAMES[arch]):
        arch.pointer.pack_into(data, _PR_REG[arch] + index * arch.pointer_size, registers[name])
    return bytes(data)


def segment_bases(tls: bytes, registers: Mapping[str, int]) -> dict[str, int]:
    """Return `fs_base` and `gs_base`, as far as a thread's `NT_386_TLS` note has them."""
    layout = layout_of(UserDesc)
    rows = layout.unpack_all(tls[: len(tls) - len(tls) % layout.size])
    by_selector = {_selector(row.entry_number): row.base_addr for row in rows}
    return {f"{name}_base": by_selector[registers[name]] for name in ("fs", "gs") if registers[name] in by_selector}


def pack_tls(registers: Mapping[str, int]) -> bytes:
    """Return the data of an `NT_386_TLS` note. `registers` has `fs`, `gs` and their bases."""
    bases = {registers[name]: registers[f"{name}_base"] for name in ("fs", "gs")}
    return b"".join(layout_of(UserDesc).pack(UserDesc(entry, bases.get(_selector(entry), 0))) for entry in _TLS_ENTRIES)


def _selector(entry: int) -> int:
    return entry << 3 | 3


def image_of(vector: bytes, random_bytes: bytes) -> str:
    """Return `Identity.image`, from the auxiliary vector and the 16 bytes at its AT_RANDOM."""
    return hashlib.sha256(vector + random_bytes).hexdigest()[:12]
