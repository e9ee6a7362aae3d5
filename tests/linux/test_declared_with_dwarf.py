"""Declarations that hold the program's own types are laid out as its compiler would, or refused."""

import re
import subprocess

import pytest

from memscope_mcp.errors import MemscopeError
from memscope_mcp.formats.declarations.abi import Abi
from memscope_mcp.formats.dwarf.sections import Sections
from memscope_mcp.formats.dwarf.units import Units
from memscope_mcp.program.names.file_search import opened
from memscope_mcp.program.sources.dwarf_files import DwarfFile
from memscope_mcp.program.types.dwarf import DwarfTypes
from memscope_mcp.settings import Settings
from memscope_mcp.target.process import Module
from memscope_mcp.values.layout import fields_of
from tests.support.declarations import RandomDeclarations, types_of
from tests.support.marks import both_widths, needs_x64

pytestmark = needs_x64
LINUX = Abi("gcc", 8)
OWN_TYPES = """
struct Padded { char c; long x; };
struct __attribute__((packed)) Tight { int a, b; };
struct __attribute__((packed)) Odd { char c; int x; };
struct alignas(16) Wide { float x, y, z, w; };
struct Holder { Wide wide; };
typedef int Spaced __attribute__((aligned(8)));
typedef float Lanes __attribute__((vector_size(16)));
namespace std { struct Text { char *start; union { char near[8]; long room; }; }; }
struct Shared : virtual Padded { int own; } shared;
"""


def compiled(text, folder, compiler=("g++",)):
    """Return the types of a text by name, from its DWARF."""
    (source := folder / "own.c").write_text(text)
    flags = ["-g", "-w", "-fno-eliminate-unused-debug-types", "-shared", "-fPIC", "-nostdlib"]
    subprocess.run([*compiler, *flags, source, "-o", folder / "own.so"], check=True, capture_output=True, timeout=100)
    with opened(folder / "own.so") as file:
        sections = Sections.of_elf(file, Settings().max_symbol_file)
        module = Module("own.so", 0, 0x1000, "own.so")
        types = DwarfTypes(module, DwarfFile(None, Units(sections), 0), lambda _: None, {})
        return {name: types.types_named(name)[0] for name in types.names()}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return compiled(OWN_TYPES, tmp_path_factory.mktemp("own"))


@pytest.mark.parametrize(
    ("fields", "offset", "size"),
    [
        ("char c; Padded it;", 8, 24),
        ("char c; Odd it;", 1, 6),
        ("char c; Wide it;", 16, 32),
        ("char c; Holder it[2];", 16, 48),
        ("char c; Spaced it;", 8, 16),
        ("char c; Lanes it;", 16, 32),
        ("char c; std::Text it;", 8, 24),
        ("int c; Tight it;", 4, 12),
        ("char c; Tight it @ 1;", 1, 9),
        ("char c; alignas(4) Tight it;", 4, 12),
    ],
)
def test_what_can_be_told_is_laid_out(program, fields, offset, size):
    found = types_of(f"struct A {{ {fields} }};", LINUX, program)["A"]
    assert (fields_of(found)["it"].offset, found.size) == (offset, size)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("struct A { char c; Tight it; };", "Tight is packed or aligned.* from 1 to 4"),
        ("struct A { Tight it; char c; };", "Tight is packed or aligned"),
        ("struct B { Tight it; }; struct A { char c; B b; };", "B is packed or aligned"),
        ("struct A { char c[alignof(Tight)]; };", "alignment of Tight"),
        ("struct A : Shared { int more; };", "Shared has a virtual base"),
    ],
)
def test_what_cannot_be_told_is_refused(program, text, cause):
    with pytest.raises(MemscopeError, match=cause):
        types_of(text, LINUX, program)


def wrong_and_right(seeds, abi, compiler, folder, cpp=False):
    """Declare again structures that hold random types. Return those that differ, and how many agree."""
    text = "\n".join(RandomDeclarations(seed, cpp=cpp).text() for seed in seeds)
    names = re.findall(r"^(struct|union)\b.*? (T\d+_\d+)\b", text, re.MULTILINE)
    forms = ["struct {} {{ char c; {} it; }};", "struct {} {{ int c; {} it; char d; }};"]
    forms += ["struct {} : {} {{ char it; }};"] if cpp else []
    holders = {
        f"H{index}{name}": (kind, name, form)
        for kind, name in names
        for index, form in enumerate(forms)
        if index < 2 or kind == "struct"
    }
    more = [
        form.format(holder, f"{kind} {name}".replace("struct ", "struct " * (not cpp)))
        for holder, (kind, name, form) in holders.items()
    ]
    program = compiled("\n".join(["" if cpp else "typedef __WCHAR_TYPE__ wchar_t;", text, *more]), folder, compiler)
    wrong, right = [], 0
    for holder, (_, name, form) in holders.items():
        try:
            ours = types_of(form.format(holder, name), abi, program)[holder]
        except MemscopeError:
            continue
        if len({(each.size, fields_of(each)["it"].offset) for each in (ours, program[holder])}) == 1:
            right += 1
        else:
            wrong.append(holder)
    return wrong, right


@both_widths
def test_random_types_are_never_misplaced(tmp_path, bits):
    wrong, right = wrong_and_right(range(30), Abi("gcc", bits // 8), ["gcc", f"-m{bits}"], tmp_path)
    assert wrong == []
    assert right > 100
