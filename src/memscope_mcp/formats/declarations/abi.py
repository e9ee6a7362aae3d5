"""What a platform's compiler makes of the types that need no declaration."""

import re
from typing import Literal, NamedTuple, TypeAlias

from memscope_mcp.values.model import VOID, Array, Body, Encoding, Member, Structure, Type, base_type, pointer_to

# In the sizes, L is that of a `long`, P of a pointer, and W of a `wchar_t`.
_NUMBERS: dict[tuple[Encoding, int | str], str] = {
    ("bool", 1): "bool _Bool _BOOL1",
    ("char", 1): "char CHAR",
    ("unsigned char", 1): "char8_t",
    ("unsigned char", 2): "char16_t WCHAR wchar16",
    ("unsigned char", 4): "char32_t wchar32",
    ("signed", 1): "int8_t __int8 INT8 sbyte s8 __s8",
    ("signed", 2): "short int16_t __int16 INT16 SHORT sword s16 __s16 _BOOL2",
    ("signed", 4): "int int32_t __int32 INT32 INT LONG LONG32 BOOL HRESULT NTSTATUS sdword s32 __s32 _BOOL4 pid_t",
    ("signed", 8): "int64_t __int64 INT64 LONG64 LONGLONG LARGE_INTEGER longlong sqword s64 __s64 _BOOL8",
    ("signed", 16): "__int128 __int128_t",
    ("signed", "L"): "long",
    ("signed", "P"): "intptr_t ptrdiff_t ssize_t INT_PTR LONG_PTR SSIZE_T LPARAM LRESULT",
    ("unsigned", 1): "uint8_t UINT8 BYTE UCHAR BOOLEAN _BYTE byte uchar u_char undefined undefined1 __u8",
    ("unsigned", 2): "uint16_t UINT16 WORD USHORT ATOM _WORD word ushort u_short undefined2 __u16",
    ("unsigned", 4): "uint32_t UINT32 DWORD DWORD32 UINT ULONG ULONG32 COLORREF _DWORD dword uint u_int undefined4 "
    "__u32 pointer32 ImageBaseOffset32",
    ("unsigned", 8): "uint64_t UINT64 QWORD DWORD64 DWORDLONG ULONG64 ULONGLONG ULARGE_INTEGER _QWORD qword ulonglong "
    "undefined8 __u64 pointer64",
    ("unsigned", 16): "_OWORD __uint128_t",
    ("unsigned", "L"): "ulong u_long",
    ("unsigned", "P"): "size_t uintptr_t UINT_PTR ULONG_PTR DWORD_PTR SIZE_T WPARAM",
    ("float", 4): "float FLOAT",
    ("float", 8): "double DOUBLE",
}
_NUMBER_OF = {name: number for number, names in _NUMBERS.items() for name in names.split()}
_POINTERS = {
    "void": "PVOID LPVOID LPCVOID HANDLE HMODULE HINSTANCE HWND HDC HKEY FARPROC pointer",
    "CHAR": "PSTR PCSTR LPSTR LPCSTR PCHAR",
    "WCHAR": "PWSTR PCWSTR LPWSTR LPCWSTR PWCHAR",
    "BYTE": "PBYTE LPBYTE PUCHAR",
    "DWORD": "PDWORD LPDWORD PULONG",
}
_TARGET_OF = {name: target for target, names in _POINTERS.items() for name in names.split()}
VECTORS = {"__m128": ("float", 4), "__m128d": ("double", 2), "__m128i": ("int32_t", 4), "__m256": ("float", 8)}
_ARRAYS = VECTORS | {"Matrix3x3": ("float", 9), "Matrix3x4": ("float", 12), "_TBYTE": ("BYTE", 10)}
_ARRAYS |= {f"undefined{size}": ("BYTE", size) for size in (3, 5, 6, 7)}

NUMBER_WORDS = {"void", "bool", "_Bool", "char", "wchar_t", "short", "int", "long", "float", "double", "signed"}
NUMBER_WORDS |= {"unsigned", "__int8", "__int16", "__int32", "__int64", "__int128"}


# `gcc` is Linux's, and stands for Clang there too. MinGW has GCC's classes, with Windows's numbers and bit-fields.
Compiler: TypeAlias = Literal["gcc", "mingw", "msvc"]


class Abi(NamedTuple):
    compiler: Compiler
    pointer_size: int

    @property
    def is_msvc(self) -> bool:
        return self.compiler == "msvc"

    @property
    def is_windows(self) -> bool:
        return self.compiler != "gcc"

    @property
    def long_size(self) -> int:
        return 4 if self.is_windows else self.pointer_size

    def alignment_of_number(self, size: int) -> int:
        is_i386 = not self.is_windows and self.pointer_size == 4
        return 4 if size == 12 or (is_i386 and size == 8) else size

    def type_named(self, name: str) -> Type | None:
        """Return one of C's types, or one that Windows, IDA, Ghidra or ReClass takes for granted."""
        name = name.removeprefix("std::") if name.endswith(("_t", "::byte")) else name
        if name in ("void", "VOID", "_UNKNOWN"):
            return VOID
        if name in _TARGET_OF:
            return pointer_to(self._known(_TARGET_OF[name]), self.pointer_size)
        if name in _ARRAYS:
            return Array(self._known(_ARRAYS[name][0]), _ARRAYS[name][1])
        if name == "GUID":
            parts = [self._known("DWORD"), self._known("WORD"), self._known("WORD"), Array(self._known("BYTE"), 8)]
            members = [Member(f"Data{index + 1}", (0, 4, 6, 8)[index], part) for index, part in enumerate(parts)]
            return Structure(name, "struct", 16, lambda: Body(members, alignment=4))
        number = self._number(name)
        return base_type(name, *number) if number else None

    def _known(self, name: str) -> Type:
        found = self.type_named(name)
        assert found
        return found

    def _number(self, name: str) -> tuple[Encoding, int] | None:
        if name == "wchar_t":
            return ("unsigned char", 2) if self.is_windows else ("char", 4)
        if name in ("long double", "double long", "longdouble"):
            return ("float", 8) if self.is_msvc else ("x87", 8 + self.pointer_size)
        signs = [word for word in name.split() if word in ("signed", "unsigned")]
        rest = " ".join(sorted(word for word in name.split() if word not in signs)) or "int"
        rest = re.sub("^int (?=long|short)", "", rest).replace("long long", "__int64")
        if rest not in _NUMBER_OF or len(signs) > 1:
            return None
        encoding, size = _NUMBER_OF[rest]
        if signs:
            if encoding not in ("signed", "char"):
                return None
            encoding = "signed" if signs == ["signed"] else "unsigned"
        return encoding, size if isinstance(size, int) else self.long_size if size == "L" else self.pointer_size
