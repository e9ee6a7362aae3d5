"""The AVX2 loops that find patterns, and the layout of what they read.

A loop tests a few *probes*, bytes at fixed distances, at 32 places at once. What passes is checked against the whole
pattern. The code is the same for all patterns, which reach it only as a table. Where the processor has AVX-512 VBMI,
the loops that probe half bytes are *wide*: they read the same tables, and test 64 places at once.
"""

import struct
import sys
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from memscope_mcp.arch.assembler import assemble
from memscope_mcp.arch.conventions import SYSTEM_V, WINDOWS
from memscope_mcp.target.memory import Routine, RoutineLoader

MAX_PROBES, BUCKETS = 4, 8

# A table: two vectors for each probe, the probes' distances, and the offset of each bucket's first entry or 0.
TABLE = struct.Struct(f"<{64 * MAX_PROBES}s{MAX_PROBES}I{BUCKETS}I")
_DISTANCES, _BUCKETS = 64 * MAX_PROBES, 68 * MAX_PROBES
# An entry: the offset of the next or 0, its slot, the first probe's place in the pattern, and the pattern's size.
# Its checks follow, and end with a mask of 0.
ENTRY, CHECK = struct.Struct("<4I"), struct.Struct("<HBB")
# A job: the table, where the hits go as (slot, offset), and the number of slots. The loop's own notes follow: the
# data's start and end and the place of the next hit, and then what is left of each slot's allowance.
JOB = struct.Struct("<3Q24x")
_START, _END, _NEXT_HIT = 24, 32, 40
# Each slot is allowed so much, and one more for each byte; past that, NumPy is the faster. A check takes its own size.
HIT_COST = 1024
LEAST_ALLOWANCE = 16 * HIT_COST
GAVE_UP = -1  # the result once an allowance is overdrawn; otherwise it is the number of hits

_SAVED = ("rbx", "rbp", "rsi", "rdi", "r12", "r13", "r14", "r15")
_PLACE, _PATIENCE, _VECTORS, _FRAME = 128, 136, 144, 312  # above the lanes that passed
_AVX2, _AVX512_VBMI = 1, 2
_BEST_VECTORS = f"""
    mov r8, rbx
    xor r9d, r9d
    xor eax, eax
    cpuid
    cmp eax, 7
    jb done
    mov eax, 1
    cpuid
    bt ecx, 27  ; the system has switched XSAVE on
    jae done
    xor ecx, ecx
    xgetbv
    not eax
    mov r10d, eax
    test r10d, 0x06  ; and saves the whole of each vector
    jnz done
    mov eax, 7
    cpuid
    bt ebx, 5
    jae done
    mov r9d, {_AVX2}
    test r10d, 0xE0  ; it saves the registers of AVX-512 too
    jnz done
    bt ebx, 16  ; the foundation of AVX-512
    jae done
    bt ebx, 30  ; its instructions for bytes and words
    jae done
    bt ecx, 1
    jae done
    mov r9d, {_AVX512_VBMI}
done:
    mov eax, r9d
    mov rbx, r8
    ret
"""


class Shape(NamedTuple):
    """By nibbles, a probe's two vectors give the buckets that admit each low and each high half of a byte.

    Otherwise its first vector is the one byte that it must be, and there is one bucket.
    """

    probes: int
    by_nibbles: bool


def can_run_kernels(load: RoutineLoader) -> bool:
    return _best_vectors(load) >= _AVX2


def can_run_wide(load: RoutineLoader) -> bool:
    return _best_vectors(load) == _AVX512_VBMI


@cache
def _best_vectors(load: RoutineLoader) -> int:
    routine = load(assemble(_BEST_VECTORS, 0).code)
    return routine.call(0, memoryview(bytearray(1))) if routine else 0


@cache
def kernel(load: RoutineLoader, shape: Shape, is_wide: bool) -> Routine:
    if not (routine := load(assemble(_source(shape, is_wide), 0).code)):
        raise MemoryError("there is no room for the scanner's code")
    return routine


def _source(shape: Shape, is_wide: bool) -> str:
    """Return the source of the matching loop.

    rbp holds the job, rbx the table, rsi the place, rdi the last place for a whole step, r8 to r11 the distances.
    """
    vectors = range(2 if shape.by_nibbles else 4)
    step = 32 * len(vectors)
    convention = WINDOWS if sys.platform == "win32" else SYSTEM_V
    is_staged = shape == Shape(MAX_PROBES, by_nibbles=True) and not is_wide
    probe = _probe_nibbles if shape.by_nibbles else _probe_byte

    def each(numbers: range, line: Callable[[int], str]) -> str:
        return "\n".join(map(line, numbers))

    if is_wide:
        widening = each(range(8, 8 + 2 * MAX_PROBES), lambda n: f"vinserti64x4 zmm{n}, zmm{n}, ymm{n}, 1")
        probing = each(range(shape.probes), _probe_wide) + "\n vextracti64x4 ymm1, zmm0, 1"
    else:
        widening = ""
        probing = each(vectors, lambda vector: each(range(shape.probes - is_staged), lambda n: probe(vector, n)))
    return f"""
    {each(range(8), lambda n: f"push {_SAVED[n]}")}
    mov rbp, {convention.integer_place(1)}
    mov rsi, {convention.integer_place(2)}
    mov rdi, {convention.integer_place(3)}
    sub rsp, {_FRAME}
    {each(range(10), lambda n: f"vmovdqu [rsp+{_VECTORS + 16 * n}], xmm{6 + n}")}
    lea rax, [rdi+{LEAST_ALLOWANCE}]
    mov rcx, rdi
    shr rcx, 10
    mov [rsp+{_PATIENCE}], rcx
    vpxor ymm6, ymm6, ymm6
    mov rcx, [rbp+16]
allow:
    mov [rbp+8*rcx+{JOB.size - 8}], rax
    dec rcx
    jnz allow
    add rdi, rsi
    mov [rbp+{_START}], rsi
    mov [rbp+{_END}], rdi
    mov rax, [rbp+8]
    mov [rbp+{_NEXT_HIT}], rax
    mov rbx, [rbp]
    {each(range(2 * MAX_PROBES), lambda n: f"vmovdqu ymm{8 + n}, [rbx+{32 * n}]")}
    {widening}
    {each(range(MAX_PROBES), lambda n: f"mov r{8 + n}d, [rbx+{_DISTANCES + 4 * n}]")}
    vmovdqu ymm7, [nibble]
    sub rdi, r{7 + shape.probes}
    sub rdi, {step}
    jmp more
    align 32
step:
    {each(range(step // 64), lambda n: f"prefetcht0 [rsi+{1024 + 64 * n}]")}
    {probing}
    vpor ymm4, ymm0, ymm1
    {each(vectors[2:], lambda n: f"vpor ymm4, ymm4, ymm{n}")}
    {_last_probe(shape.probes - 1) if is_staged else ""}
    vptest ymm4, ymm4
    jnz passed
next_step:
    add rsi, {step}
more:
    cmp rsi, rdi
    jle step
    mov rax, [rbp+{_NEXT_HIT}]
    sub rax, [rbp+8]
    shr rax, 3
    cmp rsi, [rbp+{_END}]
    jae done
    {each(vectors, lambda n: f"vpcmpeqb ymm{n}, ymm7, ymm7")}  ; near the end, every place is checked
passed:
    {each(vectors, lambda n: f"vmovdqu [rsp+{32 * n}], ymm{n}")}
    {_checking(step, (1 << 64) - 1 if shape.by_nibbles else 0x0101010101010101)}
done:
    {each(range(10), lambda n: f"vmovdqu xmm{6 + n}, [rsp+{_VECTORS + 16 * n}]")}
    vzeroupper
    add rsp, {_FRAME}
    {each(range(8), lambda n: f"pop {_SAVED[7 - n]}")}
    ret
nibble:
    db {"0f" * 32}
"""


def _bytes_at(vector: int, number: int) -> str:
    return f"[rsi+r{8 + number}+{32 * vector}]" if number else f"[rsi+{32 * vector}]"


def _probe_byte(vector: int, number: int) -> str:
    if not number:
        return f"vpcmpeqb ymm{vector}, ymm8, {_bytes_at(vector, 0)}"
    return f"vpcmpeqb ymm4, ymm{8 + 2 * number}, {_bytes_at(vector, number)}\n vpand ymm{vector}, ymm{vector}, ymm4"


def _probe_nibbles(vector: int, number: int) -> str:
    return f"""
    vmovdqu ymm4, {_bytes_at(vector, number)}
    vpsrlw ymm5, ymm4, 4
    vpand ymm4, ymm4, ymm7
    vpand ymm5, ymm5, ymm7
    vpshufb ymm4, ymm{8 + 2 * number}, ymm4
    vpshufb ymm5, ymm{9 + 2 * number}, ymm5
    vpand ymm{4 if number else vector}, ymm4, ymm5
    {f"vpand ymm{vector}, ymm{vector}, ymm4" if number else ""}"""


def _probe_wide(number: int) -> str:
    """Return the code that tests a probe at 64 places, into zmm0.

    vpermb goes by six bits of each byte. A table repeats every 16 bytes, so the two upper ones need not be cleared.
    """
    return f"""
    vmovdqu64 zmm4, {_bytes_at(0, number)}
    vpsrlw zmm5, zmm4, 4
    vpermb zmm4, zmm4, zmm{8 + 2 * number}
    vpermb zmm5, zmm5, zmm{9 + 2 * number}
    {"vpternlogd zmm0, zmm4, zmm5, -0x80  ; the AND of all three" if number else "vpandd zmm0, zmm4, zmm5"}"""


def _last_probe(number: int) -> str:
    """Return the code that tests the last probe.

    Skipped where the others let nothing pass. Past one pass a KiB that mispredicts too often, so ymm6 ends it.
    """
    return f"""
    vpor ymm4, ymm4, ymm6
    vptest ymm4, ymm4
    jz next_step
    dec qword [rsp+{_PATIENCE}]
    jnz patient
    vpcmpeqb ymm6, ymm6, ymm6
patient:
    {_probe_nibbles(0, number)}
    {_probe_nibbles(1, number)}
    vpor ymm4, ymm0, ymm1"""


def _checking(step: int, bucket_bits: int) -> str:
    """Return the code that verifies what has passed the probes.

    Goes through the lanes on the stack, a word (r13, at r12) at a time, and each of their buckets' entries (r14).
    """
    return f"""
    xor r12d, r12d
    mov r15, {bucket_bits}
word:
    mov r13, [rsp+r12]
    and r13, r15
    jnz bucket
next_word:
    add r12d, 8
    cmp r12d, {step}
    jb word
    jmp next_step
bucket:
    bsf rax, r13
    btr r13, rax
    mov r14d, eax
    shr eax, 3
    add rax, r12
    add rax, rsi
    mov [rsp+{_PLACE}], rax
    and r14d, 7
    mov r14d, [rbx+4*r14+{_BUCKETS}]
entry:
    test r14d, r14d
    jnz fits
    test r13, r13
    jnz bucket
    jmp next_word
fits:
    add r14, rbx
    mov rdx, [rsp+{_PLACE}]
    mov eax, [r14+8]
    sub rdx, rax  ; where the pattern would start
    cmp rdx, [rbp+{_START}]
    jl next_entry
    mov eax, [r14+12]
    add rax, rdx
    cmp rax, [rbp+{_END}]
    jg next_entry
    lea rcx, [r14+{ENTRY.size}]
check:
    movzx eax, word [rcx]
    movzx eax, byte [rdx+rax]
    and al, [rcx+3]
    cmp al, [rcx+2]
    lea rcx, [rcx+{CHECK.size}]
    jne charge
    cmp byte [rcx+3], 0
    jne check
    mov rax, [rbp+{_NEXT_HIT}]
    sub rdx, [rbp+{_START}]
    mov [rax+4], edx
    mov edx, [r14+4]
    mov [rax], edx
    add qword [rbp+{_NEXT_HIT}], 8
    add rcx, {HIT_COST}
charge:
    sub rcx, r14
    sub rcx, {ENTRY.size}
    mov eax, [r14+4]
    sub [rbp+8*rax+{JOB.size}], rcx
    mov rax, {GAVE_UP}
    js done
next_entry:
    mov r14d, [r14]
    jmp entry"""
