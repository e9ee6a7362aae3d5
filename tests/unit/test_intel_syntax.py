"""The text assembler: what it reads, what it refuses, and that it reads what the disassembler writes."""

import random
from contextlib import suppress

import iced_x86 as iced
import pytest

from memscope_mcp.arch.architecture import X64, X86
from memscope_mcp.arch.intel.layout import assemble
from memscope_mcp.errors import Code, MemscopeError

HERE = 0x401000
NAMES = {"game.exe+0x10": 0x400010, "$ammo": 0x402000, "far.dll!f": 0x7FF600001000, "a-b.so!{f<a, b>; #1}": 0x401005}


def resolve(expression):
    if expression not in NAMES:
        raise MemscopeError(Code.MODULE_NOT_FOUND, f"No module named {expression}.")
    return NAMES[expression]


def code(text, arch=X64):
    return assemble(text, HERE, arch, resolve).code.hex(" ").upper()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("NOP; Ret // done; int3\n# a comment\nint3 # another", "90 C3 CC"),
        ("again: dec ecx; jnz again; jmp out; nop; out:", "FF C9 75 FC EB 01 90"),
        ("jmp near $+5; jmp short $", "E9 00 00 00 00 EB FE"),
        (
            "db 0x90, 0n10, -1, 'a;b'; dw 0x1234; dd end-start; start: dq $ammo; end:",
            "90 0A FF 61 3B 62 34 12 08 00 00 00 00 20 40 00 00 00 00 00",
        ),
        ("mov dword ptr [$ammo], 100", "C7 05 F6 0F 00 00 64 00 00 00"),
        ("mov eax, [rip+$ammo]; mov eax, [rip+0x10]", "8B 05 FA 0F 00 00 8B 05 10 00 00 00"),
        ("mov eax, [rcx*4+game.exe+0x10]", "8B 04 8D 10 00 40 00"),
        ("mov rax, far.dll!f", "48 B8 00 10 00 00 F6 7F 00 00"),
        ("mov eax, [far.dll!f]", "A1 00 10 00 00 F6 7F 00 00"),
        ("call a-b.so!{f<a, b>; #1}", "E8 00 00 00 00"),
        ("mov rax, fs:[0x28]", "64 48 8B 04 25 28 00 00 00"),
        ("mov eax, dword ptr ss:[rbp+1C]", "8B 45 1C"),
        ("mov eax, 00000064; mov al, 10h", "B8 64 00 00 00 B0 10"),
        ("jmp [to]; to: dq far.dll!f", "FF 25 00 00 00 00 00 10 00 00 F6 7F 00 00"),
        ("push 0x1234; xchg eax, eax", "68 34 12 00 00 87 C0"),
        ("vmovups ymm0, [rax+0x100]", "C5 FC 10 80 00 01 00 00"),  # AVX-512 would be shorter
    ],
)
def test_texts(text, expected):
    assert code(text) == expected


def test_32_bit_code_holds_whole_addresses():
    assert code("inc dword ptr [$ammo]; push $ammo; jmp 0xF0000000", X86) == (
        "FF 05 00 20 40 00 68 00 20 40 00 E9 F0 EF BF EF"
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("mvo eax, 1", "no instruction"),
        ("ret ; all done", "comment begins with //"),
        ("ret #8", "#8"),
        ("inc [rax]", "byte ptr or dword ptr or qword ptr"),
        ("mov [rax], 0x1234", "ambiguous"),
        ("fld [rax]", "ambiguous"),
        ("pushf", "pushfq"),
        ("mov al, 0x100", "does not fit in 8 bits"),
        ("add rax, 0x80000000", "does not fit in 32 bits"),
        ("mov eax, far.dll!f", "does not fit"),
        ("mov ecx, [rax+0x80000000]", "does not fit"),
        ("db 0x100", "does not fit"),
        ("call far.dll!f", "out of reach"),
        ("mov ecx, [far.dll!f]", "out of reach"),
        ("jmp short $ammo", "out of reach"),
        ("loop $ammo", "out of reach"),
        ("mov eax, [rbx+10]", "Write 0x10 if it is hex"),
        ("mov dword ptr [rbx+1C], 64", "Write 0x64 if it is hex"),
        ("db 90", "Write 0x90 if it is hex"),
        ("mov eax, 0b101", "0xb101"),
        ("jmp dead", "no label dead"),
        ("jmp nowhere", "No module named nowhere"),
        ("x: nop; x: nop", "twice"),
        ("mov eax, [[rbx]+8]", "one pair of brackets"),
        ("mov eax, [rax-rbx]", "can only be added"),
        ("mov eax, [rax*3]", "scale"),
        ("mov eax, rbx", "no form"),
        ("mov ah, sil", "no form"),
        ("lock mov eax, ebx", "no form"),
        ("fadd dword ptr [rax], st", "no form"),
        ("rep; movsb", "prefix"),
        ("pushad", "64-bit code has no"),
    ],
)
def test_refusals_give_the_line_and_the_cause(text, cause):
    with pytest.raises(MemscopeError) as raised:
        code(f"nop\n{text}")
    assert raised.value.detail.startswith("Line 2, ")
    assert cause in raised.value.detail


@pytest.mark.parametrize("text", ["mov [eax], 0x1234", "mov eax, r8d", "jmp far.dll!f", "mov eax, [far.dll!f]"])
def test_refusals_in_32_bit_code(text):
    with pytest.raises(MemscopeError):
        code(text, X86)


@pytest.mark.parametrize("arch", [X64, X86], ids=["x64", "x86"])
def test_what_the_disassembler_writes_is_the_same_instruction_or_is_refused(arch):
    formatter = iced.Formatter(iced.FormatterSyntax.INTEL)
    formatter.hex_prefix, formatter.hex_suffix, formatter.show_branch_size = "0x", "", False
    formatter.branch_leading_zeros = False
    chance = random.Random(1)
    starts = [bytes.fromhex(start) for start in ("", "0F", "660F", "F30F", "48", "C4E2", "C5", "62F1", "660F3A")]
    data = b"".join(chance.choice(starts) + chance.randbytes(4) for _ in range(8000))
    samples = {each.code: each for each in iced.Decoder(arch.bits, data, ip=HERE) if not each.is_invalid}
    same = 0
    for instruction in samples.values():
        text = formatter.format(instruction)
        with suppress(MemscopeError):
            ours = assemble(text, instruction.ip, arch, resolve).code
            again = formatter.format(iced.Decoder(arch.bits, ours, ip=instruction.ip).decode())
            assert plain(again) == plain(text)
            same += 1
    assert same > 0.95 * len(samples) > 700


def plain(text):
    """The words of an instruction, without what has two spellings."""
    text = text.replace("st(0)", "st").replace("es:[", "[")
    return sorted(text.replace(",", " ").split()) if "xchg" in text else text


def test_damaged_texts_are_assembled_or_refused():
    chance = random.Random(2)
    texts = ["x: lock add dword ptr fs:[rax+rbx*4-0x10], 5; jne short x", "vaddps zmm0{k1}{z}, zmm1, [$ammo]{1to16}"]
    texts += ["db 'a', 1; dq x; x: rep movsb [rdi], [rsi]", "fadd st, st(1) // no", "enter 8, 1; call a-b.so!{f}"]
    scraps = [*"[]{}()+-*,;:!$#'\" \n\0²٣", "", "rip", "eip", "xmm1", "cr0", "far ", "9" * 30, "0x" + "F" * 17]
    for _ in range(300):
        text = chance.choice(texts)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(text) + 1)
            text = text[:at] + chance.choice(scraps) + text[at + chance.choice([0, 1, 3]) :]
        try:
            code(text, chance.choice([X64, X86]))
        except MemscopeError as error:
            assert error.error is Code.INVALID_ARGUMENT, text
