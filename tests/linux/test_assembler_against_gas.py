"""The text assembler gives the bytes that GNU `as` gives, for seeded instructions of both widths."""

import random
import subprocess

import pytest
from elftools.elf.elffile import ELFFile

from memscope_mcp.arch.architecture import X64, X86
from memscope_mcp.arch.intel.layout import assemble
from tests.support.marks import needs_x64

SIZES = {8: "byte", 16: "word", 32: "dword", 64: "qword", 128: "xmmword", 256: "ymmword", 512: "zmmword"}
ARITHMETIC = ("add", "or", "adc", "sbb", "and", "sub", "xor", "cmp", "mov", "test")
CONDITIONS = ("o", "no", "b", "c", "nae", "ae", "e", "z", "ne", "nz", "be", "a", "nbe", "s", "p", "po", "l", "nge", "g")


class Instructions:
    def __init__(self, arch):
        self.random, self.arch, self.wide = random.Random(arch.bits), arch, arch.bits == 64
        self.pick = self.random.choice

    def register(self, bits):
        if bits > 64:
            return f"{SIZES[bits][:3]}{self.random.randrange(16 if self.wide else 8)}"
        low = ("ax", "cx", "dx", "bx", "sp", "bp", "si", "di")
        names = {8: ["al", "cl", "dl", "bl"], 16: list(low), 32: [f"e{n}" for n in low], 64: [f"r{n}" for n in low]}
        suffix = {8: "b", 16: "w", 32: "d", 64: ""}[bits]
        return self.pick(names[bits] + [f"r{n}{suffix}" for n in range(8, 16) if self.wide])

    def number(self, bits):
        size = self.pick([size for size in (2, 7, 8, 15, 31) if size < bits])
        return hex(self.pick([self.random.getrandbits(size), -self.random.getrandbits(size), -1 << size, 1]))

    def memory(self, bits):
        base, index = self.register(self.arch.bits), self.register(self.arch.bits).replace("sp", "bp")
        scaled, offset = f"{index}*{self.pick((1, 2, 4, 8))}", f"+{self.number(32)}".replace("+-", "-")
        sums = [base, base + offset, f"{base}+{index}", f"{base}+{scaled}{offset}", scaled + offset]
        segment = self.pick(["", "", "", "fs:", "gs:"])
        return f"{SIZES[bits]} ptr {segment}[{self.pick([*sums, 'rip' + offset] if self.wide else sums)}]"

    def either(self, bits):
        return self.pick([self.register, self.memory])(bits)

    def some(self):
        pick, register, memory, either = self.pick, self.register, self.memory, self.either
        word, full = pick([16, 32, self.arch.bits]), self.arch.bits
        size, vector = pick([8, word, word]), pick([128, 256])
        return [
            f"{pick(ARITHMETIC)} {either(size)}, {register(size)}",
            f"{pick(ARITHMETIC)} {register(size)}, {memory(size)}",
            f"{pick(ARITHMETIC)} {either(size)}, {self.number(size)}",
            f"lock {pick(['add', 'xadd', 'cmpxchg', 'xchg'])} {memory(size)}, {register(size)}",
            f"{pick(['inc', 'dec', 'neg', 'not', 'mul', 'idiv'])} {either(size)}",
            f"{pick(['shl', 'sal', 'shr', 'sar', 'rol', 'rcr'])} {either(size)}, {pick(['1', 'cl', '5', '0x1F'])}",
            f"{pick(['movzx', 'movsx'])} {register(full)}, {either(pick([8, 16]))}",
            f"lea {register(word)}, {memory(8)}",
            f"imul {register(word)}, {either(word)}, {self.number(word)}",
            f"cmov{pick(CONDITIONS)} {register(word)}, {either(word)}",
            f"set{pick(CONDITIONS)} {either(8)}",
            f"{pick(['push', 'pop', 'call', 'jmp'])} {either(full)}",
            f"push {self.number(32)}",
            f"mov {register(full)}, {hex(self.random.getrandbits(full))}",
            f"{pick(['addss', 'mulss', 'comiss', 'movss', 'cmpltss'])} {register(128)}, {memory(32)}",
            f"{pick(['movaps', 'pxor', 'paddd', 'pshufb', 'cvtps2dq'])} {register(128)}, {either(128)}",
            f"cvtsi2sd {register(128)}, {either(pick([32, full]))}",
            f"{pick(['vaddps', 'vpand', 'vfmadd231pd'])} {register(vector)}, {register(vector)}, {either(vector)}",
            f"vpshufd {register(vector)}, {either(vector)}, {hex(self.random.getrandbits(8))}",
            f"vpaddd {register(512)}{pick(['', '{k1}', '{k7}{z}'])}, {register(512)}, {either(512)}",
            f"{pick(['fld', 'fstp', 'fadd', 'fdivr', 'fcomp', 'fild', 'fistp'])} {memory(pick([32, 64]))}",
            f"{pick(['fld', 'fxch', 'fstp', 'fadd st,', 'fsub st,', 'fcomi st,'])} st({pick(range(1, 8))})",
            f"{pick(['faddp', 'fsubp', 'fdivrp', 'fsubr', 'fdiv'])} st({pick(range(1, 8))}), st",
            pick(["rep movsb", "rep stosd", "repne scasb", "lodsw", "cdq", "ret 8", "leave", "fstsw ax", "xlatb"]),
        ]

    def jumps(self):
        """Jumps among a few labels, at distances around the reach of a short one."""
        lines = []
        for label in range(12):
            jump = self.pick(["jmp", "call", f"j{self.pick(CONDITIONS)}"])
            target = min(max(label + self.pick([-2, -1, 1, 2, 3]), 0), 11)
            lines += [f"place{label}: {jump} place{target}", *["nop"] * self.pick([0, 59, 60, 61, 62, 63])]
        return "\n".join(lines)


def by_gas(text, arch, folder):
    (folder / "in.s").write_text(f".intel_syntax noprefix\n{text}\n")
    subprocess.run(
        ["as", "--no-warn", f"--{arch.bits}", "-o", folder / "out.o", folder / "in.s"], check=True, timeout=60
    )
    with (folder / "out.o").open("rb") as file:
        return ELFFile(file).get_section_by_name(".text").data()


@needs_x64
@pytest.mark.parametrize("arch", [X64, X86], ids=["x64", "x86"])
def test_seeded_instructions(arch, tmp_path):
    instructions = Instructions(arch)
    lines = [line for _ in range(25) for line in instructions.some()]
    theirs = by_gas("\n".join(f"{line}\n.balign 16, 0" for line in lines), arch, tmp_path)
    for index, line in enumerate(lines):
        ours = assemble(line, 0x400000, arch, pytest.fail).code
        if line.startswith("lock") and " word " in line:
            ours = ours.replace(b"\xf0\x66", b"\x66\xf0", 1)  # the order of prefixes has no meaning
        assert ours.ljust(16, b"\0").hex(" ") == theirs[16 * index :][:16].hex(" "), line


@needs_x64
@pytest.mark.parametrize("arch", [X64, X86], ids=["x64", "x86"])
def test_seeded_jumps_among_labels(arch, tmp_path):
    instructions = Instructions(arch)
    for _ in range(3):
        text = instructions.jumps()
        assert assemble(text, 0x400000, arch, pytest.fail).code == by_gas(text, arch, tmp_path)
