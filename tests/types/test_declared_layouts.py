"""How declarations are laid out on each platform, what is refused, and that nothing else comes of bad text."""

import random
import re
import shutil
import sys

import pytest

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.formats.declarations.abi import Abi
from memscope_mcp.values.layout import fields_of
from memscope_mcp.values.model import underlying
from tests.support.declarations import RandomDeclarations, disagreements, types_of

LINUX, I386, WINDOWS, WIN32 = ABIS = [Abi("gcc", 8), Abi("gcc", 4), Abi("msvc", 8), Abi("msvc", 4)]
MINGW, MINGW32 = Abi("mingw", 8), Abi("mingw", 4)
COMPILERS = {
    "gcc": (LINUX, False, ["gcc"]),
    "gcc-m32": (I386, False, ["gcc", "-m32"]),
    "g++": (LINUX, True, ["g++"]),
    "g++-m32": (I386, True, ["g++", "-m32"]),
    "mingw": (MINGW, False, ["x86_64-w64-mingw32-gcc"]),
    "mingw32": (MINGW32, False, ["i686-w64-mingw32-gcc"]),
    "mingw++": (MINGW, True, ["x86_64-w64-mingw32-g++"]),
    "mingw32++": (MINGW32, True, ["i686-w64-mingw32-g++"]),
    "like-msvc": (WINDOWS, False, ["x86_64-w64-mingw32-gcc", "-mms-bitfields"]),
    "like-msvc32": (WIN32, False, ["i686-w64-mingw32-gcc", "-mms-bitfields"]),
}

IDA = """/* 12 */
enum Mode : __int32
{
  MODE_OFF = 0x0,
  MODE_ALL = 0xFFFFFFFF,
};
struct __cppobj Unit
{
  Unit_vtbl *__vftable /*VFT*/;
  unsigned __int8 kind;
};
struct /*VFT*/ Unit_vtbl
{
  void (__fastcall *~Unit)(Unit *this);
  bool (__fastcall *operator==)(Unit *this, const List<Unit *> *);
  int (__usercall *hit)@<eax>(Unit *this@<ecx>);
  int (__fastcall *hit)(Unit *this, int);
};
union $3A9F { int whole; float real; };
struct List<Unit *>::Node { Unit *item; };
const struct __cppobj __declspec(align(8)) Army::Tank : Unit
{
  _BYTE gap10[3];
  __unaligned __declspec(align(1)) _DWORD fuel;
  Mode mode;
  $3A9F ___u3;
  List<Unit *>::Node first;
  Unit *__ptr32 near;
};
struct __unaligned __declspec(align(2)) Packet { char kind; _QWORD stamp; };
"""
GHIDRA = """typedef unsigned char   undefined;
typedef unsigned char    bool;
typedef unsigned long long    undefined6;
typedef short    wchar_t;
typedef struct Door Door, *PDoor;
typedef enum Lock {
    SHUT=1,
    OPEN=2
} Lock;
struct Door { // PlaceHolder Structure
    undefined field0_0x0;
    undefined4 field1_0x1;
    undefined6 field2_0x5;
    bool open; /* Created by retype action */
    struct Door * next;
    enum Lock lock;
};
void FUN_00401000(undefined4 param_1)
{
  if (param_1 != 0) { DAT_00402000 = '}'; }
}
"""
RECLASS = """// Created with ReClass.NET 1.2 by KN4CK3R
class Car : public Thing
{
public:
	char pad_000C[1]; //0x000C
	float speed; //0x000D
	class Driver* driver; //0x0011
}; //Size: 0x0019
static_assert(sizeof(Car) == 0x19);
class Thing
{
public:
	int32_t id; //0x0008

	virtual void Function0();
}; //Size: 0x000C
"""
HEADER = """\ufeff#ifndef SHAPES_H\r
#define SHAPES_H\r
#include <stdint.h>\r
#define PACKED __attribute__((__packed__))\r
#define COUNT (1 + \\\r
   2)\r
#ifdef __cplusplus\r
extern "C" {\r
#endif\r
#if defined(_WIN64) || defined __LP64__\r
typedef uint64_t word_t;\r
#elif 1\r
typedef uint32_t word_t;\r
#else\r
#error it's odd\r
#endif\r
typedef struct PACKED { char tag; word_t word; } Cell, *PCell;\r
typedef struct node *node;\r
struct node { struct inner { short a[COUNT]; } in; node next; int (*visit[2])(node, ...); char rest[]; };\r
struct Outer { struct inner in; alignas(16) char line[sizeof(Cell)]; struct node last; };\r
#endif\r
"""


def layout(text, name, abi):
    found = underlying(types_of(text, abi)[name])
    return found.size, {field.name: field.offset for field in fields_of(found).values()}


if sys.platform == "linux" and all(shutil.which(command[0]) for _, _, command in COMPILERS.values()):

    @pytest.mark.parametrize("compiler", COMPILERS)
    def test_random_declarations_agree_with_a_compiler(compiler, tmp_path):
        abi, cpp, command = COMPILERS[compiler]
        texts = []
        for seed in range(20):
            text = RandomDeclarations(seed, cpp=cpp, common=abi.is_msvc, msvc=abi.is_msvc).text()
            try:
                types_of(text, abi)
                texts.append(text)
            except MemscopeError as error:
                assert "empty class" in error.detail
        assert len(texts) > 15
        assert disagreements(texts, abi, command, tmp_path, cpp) == []


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("struct A { char c; long x; };", [16, 8, 8, 8]),
        ("struct A { char c; double x; };", [16, 12, 16, 16]),
        ("struct A { char c; long double x; };", [32, 16, 16, 16]),
        ("struct A { wchar_t x; };", [4, 4, 2, 2]),
        ("struct A { char a : 1; int b : 1; };", [4, 4, 8, 8]),
        ("union A { char a; int b : 1; }; ", [4, 4, 4, 4]),
        ("#pragma pack(1)\nstruct A { char c; __declspec(align(8)) int x; };", [5, 5, 16, 16]),
        ("#include <pshpack2.h>\nstruct A { char c; int x; };\n#include <poppack.h>", [6, 6, 6, 6]),
        (
            "#pragma pack(push, a, 1)\n#pragma pack(push, 2)\n#pragma pack(pop, a)\nstruct A { char c; int x; };",
            [8] * 4,
        ),
        ("__declspec(align(32)) struct A { char c; };", [32] * 4),
        ("struct B { virtual ~B(); char b; }; struct A : B { char a; };", [16, 8, 24, 12]),
        ("struct A { virtual void f() const = 0; double d; };", [16, 12, 16, 16]),
        ("struct E {}; struct A : E { int x; };", [4] * 4),
        ("struct A { char c; __m128 v; };", [32] * 4),
        ("struct A { int late @ 0x21; char early @ 2; };", [37] * 4),
        ("struct A { int x @ 8; char end[0] @ 0x200; };", [512] * 4),
        ("class B { protected: enum { N = 3 }; int b; }; class A : B { char a[N + 1]; A(int x) : a{} {} };", [8] * 4),
        ("namespace n { using T = short; constexpr auto N = 3; }\nstruct A { n::T a[n::N]; static int s; };", [6] * 4),
    ],
)
def test_sizes_on_linux_i386_windows_and_win32(text, sizes):
    assert [types_of(text, abi)["A"].size for abi in ABIS] == sizes


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("struct A { char c; long double x; };", [32, 16]),
        ("struct A { char c; double x; long y; wchar_t z; };", [24, 24]),
        ("struct B { virtual ~B(); char b; }; struct A : B { char a; };", [16, 8]),
        ("enum A { X = 1LL << 40 };", [8, 8]),
        ("#if defined _WIN32 && defined __MINGW32__\nstruct A { char a : 1; int b : 1; };\n#endif", [8, 8]),
    ],
)
def test_sizes_with_mingw(text, sizes):
    assert [types_of(text, abi)["A"].size for abi in (MINGW, MINGW32)] == sizes


@pytest.mark.parametrize(
    "field",
    [
        "int x; //0x%04X",
        "int x; //0x%04X how many",
        "int x; // 0x%x",
        "int x; // +0x%X the count",
        "int x; // Offset: 0x%X",
        "int x; // 0x%04X(0x0004)(Edit)",
        "int x; /* 0x%X */",
        "/* 0x%04X */ int x; // the count",
        "/*+0x%03x*/ int x;",
        "int x : 3; //0x%04X",
    ],
)
def test_a_stated_offset_is_checked(field):
    text = f"struct A {{\n char c;\n {field}\n}};"
    assert [layout(text % offset, "A", WINDOWS)[1]["x"] for offset in (4, 1)] == [4, 1]
    with pytest.raises(MemscopeError, match="Line 3: x would be at 0x4"):
        types_of(text % 8, WINDOWS)


@pytest.mark.parametrize(
    "text",
    [
        "class A {\n int x; //0x0000\n char c; //0x0004\n}; //Size: 0x%04X",
        "class A { int x; char c; };//Size=0x%04X",
        "struct A // sizeof=0x%X\n{ int x; char c; };",
        "typedef struct { int x; char c; } A, *PA; /* size: 0x%X */",
        "union A { int x; char c[5]; }; //Size: 0x%04X",
    ],
)
def test_a_stated_size_is_checked(text):
    assert [layout(text % size, "A", WINDOWS)[0] for size in (8, 5)] == [8, 5]
    with pytest.raises(MemscopeError, match=r"Line 1: A would have 0x8 bytes .* says 0x40"):
        types_of(text % 0x40, WINDOWS)


def test_offsets_in_an_anonymous_member_count_from_either_start():
    text = "struct A {\n int a; // 0x80 if hidden\n struct {\n int b;\n int c; //0x%X\n };\n};"
    assert [layout(text % offset, "A", LINUX)[1]["c"] for offset in (4, 8)] == [8, 8]
    with pytest.raises(MemscopeError, match="Line 5: c would be at 0x8"):
        types_of(text % 12, LINUX)


def test_a_type_of_a_pdb_may_be_aligned_as_far_as_its_size_allows():
    program = types_of("struct Pair { char c; void *p; }; struct Triple { char c; void *p, *q; };", WINDOWS)
    assert types_of("struct A { char c; Triple it; };", WINDOWS, program)["A"].size == 32
    assert types_of("struct A { char c; alignas(8) Pair it; };", WINDOWS, program)["A"].size == 24
    with pytest.raises(MemscopeError, match="its alignment is from 8 to 16"):
        types_of("struct A { char c; Pair it; };", WINDOWS, program)


def test_ida():
    tank = {"__vftable": 0, "kind": 8, "gap10": 16, "fuel": 19, "mode": 24, "___u3": 28, "first": 32, "near": 40}
    assert layout(IDA, "Army::Tank", WINDOWS) == (48, tank)
    assert layout(IDA, "Unit_vtbl", WIN32) == (16, {"~Unit": 0, "operator==": 4, "hit": 8, "hit@12": 12})
    assert layout(IDA, "Packet", WINDOWS) == (10, {"kind": 0, "stamp": 1})
    assert types_of(IDA, WINDOWS)["Mode"].values == {"MODE_OFF": 0, "MODE_ALL": -1}


def test_ghidra():
    door = {"field0_0x0": 0, "field1_0x1": 1, "field2_0x5": 5, "open": 11, "next": 12, "lock": 20}
    assert layout(GHIDRA, "Door", LINUX) == (24, door)


@pytest.mark.parametrize("abi", [LINUX, WINDOWS])
def test_reclass(abi):
    assert layout(RECLASS, "Car", abi) == (25, {"__vftable": 0, "id": 8, "pad_000C": 12, "speed": 13, "driver": 17})


def test_a_header():
    assert [layout(HEADER, "Cell", abi)[0] for abi in ABIS] == [9, 5, 9, 5]
    assert layout(HEADER, "Outer", LINUX) == (64, {"in": 0, "line": 16, "last": 32})


def test_fields_follow_one_that_is_placed():
    text = "struct A { virtual void f(); int a @ 0x1C; char b; int c : 3 @ 0x40, d : 2; };"
    for abi in ABIS:
        assert layout(text, "A", abi)[1] == {"__vftable": 0, "a": 28, "b": 32, "c": 64, "d": 64}


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("struct A {\n int a\n int b;\n};", 2, "expected ';' after 'a'"),
        ("struct A { int a; }\n\nstruct B { int b; };", 1, "expected ';' after '}'"),
        ("/* one\n two */\nstruct A {\n int a;", 3, "never closed"),
        ("struct Vec { int x; };\nstruct A { Vek v; };", 2, "Did you mean 'Vec'"),
        ("\ntemplate <class T> struct A { T a; };", 2, "templates"),
        ("struct B { int b; };\nstruct A : virtual B {};", 2, "virtual base"),
        ("struct A { int a __attribute__((vector_size(16))); };", 1, "'vector_size' may change"),
        ("struct A {\n#ifdef DEBUG\n int a;\n#endif\n};", 2, "'DEBUG' is not known"),
        ("#pragma ms_struct on", 1, "not understood"),
        ("#pragma pack(pop)", 1, "no push"),
        ("#pragma pack(3)", 1, "1, 2, 4, 8 or 16"),
        ("struct A {\n PAD(16);\n int a; };", 2, "'PAD' looks like a macro"),
        ("#define PAD(n) char pad[n]\nstruct A { PAD(16); };", 2, "macro with arguments"),
        ("struct A { char c; int a; } PACKED;", 1, "'PACKED' looks like a macro"),
        ("struct API A { int a; };", 1, "'API' looks like a macro"),
        ("struct A { int ALIGNED(8) a; };", 1, "looks like a function"),
        ("typedef struct { char c; int a; } A __attribute__((packed));", 1, "ignore packed"),
        ("struct A { int A::*member; };", 1, "pointer to a member"),
        ("struct A { B b; };\nstruct B { A a[2]; };", 1, "A contains itself (A > B > A)"),
        ("struct A { char a[sizeof(A)]; };", 1, "contains itself"),
        ("struct A { int a; };\nstruct A { int b; };", 2, "already defined on line 1"),
        ("struct A { int a;\n int a; };", 2, "already a field"),
        ("struct A { int a : 33; };", 1, "1 to 32 bits"),
        ("struct A { float a : 3; };", 1, "needs an integer"),
        ("struct A { int a[-1]; };", 1, "-1 elements"),
        ("struct A { int (*a)[MANY]; };", 1, "'MANY' is no known constant"),
        ("struct A { int a[1 / 0]; };", 1, "divides by zero"),
        ("struct A { int a @ 1C; };", 1, "needs 0x"),
        ("struct A { void a; };", 1, "takes no room"),
        ("enum E : uint8_t { X = 256 };", 1, "more than 8 bits"),
        ('struct A { long a; };\nstatic_assert(sizeof(A) == 4, "");', 2, "is false in this 64-bit"),
        ("class A {\npublic:\n void *p; //0x0000\n int a; //0x0004\n};", 4, "would be at 0x8"),
        ("struct B { B() = default; int a; char b; };\nstruct A : B { char c; };", 2, "padding at the end of B"),
        ("struct E {};\nstruct A { struct E e; };", 2, "one size in C"),
    ],
)
def test_a_refusal_names_its_line_and_cause(text, line, cause):
    with pytest.raises(MemscopeError, match=re.escape(cause)) as caught:
        types_of(text, LINUX)
    assert caught.value.extra["line"] == line


LIMITS = {
    "brackets": "struct A {" * 40 + "};" * 40,
    "stars": f"typedef int {'*' * 17}A;",
    "expression": f"enum A {{ X = {'1 + ' * 200} 1 }};",
    "inwards": "".join(f"struct A{n} {{ A{n + 1} a; }};" for n in range(60)) + "struct A60 { int a; };",
    "outwards": "struct A0 { int a; };" + "".join(f"struct A{n + 1} {{ A{n} a; }};" for n in range(60)),
    "macros": "".join(f"#define M{n} M{n + 1} M{n + 1}\n" for n in range(40)) + "M0",
    "size": "struct A { char a[0xF0000000], b[0xF0000000]; };",
}


@pytest.mark.parametrize("limit", LIMITS)
def test_limits(limit):
    with pytest.raises(MemscopeError) as caught:
        types_of(LIMITS[limit], LINUX)
    assert caught.value.error is Code.LIMIT_EXCEEDED


def damaged(seed):
    chance = random.Random(seed)
    samples = [re.findall(r"\w+|\s+|.", text) for text in (IDA, GHIDRA, RECLASS, HEADER)]
    words = chance.choice(samples)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(words))
        words[at : at + chance.randint(0, 2)] = chance.choices(chance.choice(samples), k=chance.randint(0, 2))
    return "".join(words)


def test_damaged_text_gives_types_or_names_a_line():
    refused = 0
    for seed in range(300):
        text = damaged(seed)
        try:
            types_of(text, ABIS[seed % 4])
        except MemscopeError as error:
            assert 1 <= error.extra["line"] <= len(text.splitlines()), text
            refused += 1
    assert 100 < refused < 300
