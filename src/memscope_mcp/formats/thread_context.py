"""A Windows thread's registers: `CONTEXT` for x64, and `WOW64_CONTEXT`, which is also x86's own `CONTEXT`.

The fields have the names of `Architecture.registers`. The floating-point state is left out.
"""

from enum import IntFlag
from typing import Annotated, Any, NamedTuple

from memscope_mcp.arch.architecture import X64, X86, Architecture
from memscope_mcp.formats.records import U16, U32, U64, At, Layout, layout_of


class Parts(IntFlag):
    """Which registers a context holds. `context_flags` is these and the processor's flag."""

    CONTROL = 0x1
    INTEGER = 0x2
    SEGMENTS = 0x4
    FLOATING_POINT = 0x8
    DEBUG_REGISTERS = 0x10
    EXTENDED_REGISTERS = 0x20  # x86's SSE registers


class Context(NamedTuple):
    context_flags: Annotated[U32, At(0x30)]
    mx_csr: U32
    seg_cs: U16
    seg_ds: U16
    seg_es: U16
    seg_fs: U16
    seg_gs: U16
    seg_ss: U16
    eflags: U32
    dr0: U64
    dr1: U64
    dr2: U64
    dr3: U64
    dr6: U64
    dr7: U64
    rax: U64
    rcx: U64
    rdx: U64
    rbx: U64
    rsp: U64
    rbp: U64
    rsi: U64
    rdi: U64
    r8: U64
    r9: U64
    r10: U64
    r11: U64
    r12: U64
    r13: U64
    r14: U64
    r15: U64
    rip: U64


class Wow64Context(NamedTuple):
    context_flags: U32
    dr0: U32
    dr1: U32
    dr2: U32
    dr3: U32
    dr6: U32
    dr7: U32
    seg_gs: Annotated[U32, At(0x8C)]
    seg_fs: U32
    seg_es: U32
    seg_ds: U32
    edi: U32
    esi: U32
    ebx: U32
    edx: U32
    ecx: U32
    eax: U32
    ebp: U32
    eip: U32
    seg_cs: U32
    eflags: U32
    esp: U32
    seg_ss: U32


class ContextFormat(NamedTuple):
    layout: Layout[Any]
    size: int  # with the floating-point state
    alignment: int
    processor_flag: int  # CONTEXT_AMD64 or CONTEXT_i386
    all_parts: Parts
    code_segment: int  # of a program on 64-bit Windows

    def flags(self, parts: Parts) -> int:
        return self.processor_flag | int(parts)


STACK_SEGMENT = 0x2B  # in both widths
_CONTROL = {"rip", "rsp", "eip", "esp", "ebp", "eflags"}
_ALL_OF_X64 = Parts.CONTROL | Parts.INTEGER | Parts.SEGMENTS | Parts.FLOATING_POINT | Parts.DEBUG_REGISTERS
CONTEXT_FORMATS = {
    X64: ContextFormat(layout_of(Context), 1232, 16, 0x100000, _ALL_OF_X64, 0x33),
    X86: ContextFormat(layout_of(Wow64Context), 716, 4, 0x10000, _ALL_OF_X64 | Parts.EXTENDED_REGISTERS, 0x23),
}


def registers_and_flags(context: bytes, arch: Architecture) -> dict[str, int]:
    """Return those of `arch.registers` and `eflags` that the context says it holds; none if it ends before they do."""
    layout = CONTEXT_FORMATS[arch].layout
    if len(context) < layout.size:
        return {}
    record = layout.unpack(context)
    held = record.context_flags or (-1 if any(record) else 0)  # a writer may leave the flags out
    parts = {name: Parts.CONTROL if name in _CONTROL else Parts.INTEGER for name in (*arch.registers, "eflags")}
    return {name: getattr(record, name) for name, part in parts.items() if held & part.value}
