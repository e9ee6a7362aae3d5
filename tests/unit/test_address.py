import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memscope_mcp.address import parse_offset, resolve
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.modules import ModuleSnapshot
from memscope_mcp.target.process import Module

BASES = {
    "Game.exe": 0x140000000,
    "My Game-Win64.exe": 0x150000000,
    "libstdc++.so.6.0.30": 0x160000000,
    "d3d11.dll": 0x170000000,
    "7z.dll": 0x180000000,
    "game.exe-helper.dll": 0x190000000,
    "Straße (x64).dll": 0x1A0000000,
    "both.exe": 0x1B0000000,
    "both.dll": 0x1C0000000,
    "1000.dll": 0x1D0000000,
}
GAME = BASES["Game.exe"]


class Names:
    def __init__(self):
        modules = [Module(name, base, 0x100000, f"C:\\App\\{name}") for name, base in BASES.items()]
        twins = [Module("twin.dll", base, 0x1000, f"C:\\{folder}\\twin.dll") for folder, base in (("a", 1), ("b", 2))]
        self.snapshot = ModuleSnapshot.of(1, modules + twins)

    def module_base(self, name):
        module = self.snapshot.find(name)
        return module and module.base

    def module_names(self):
        return self.snapshot.names()

    def find_symbol(self, module, symbol):
        return self.module_base(module) + len(symbol)

    def has_added_source(self, label):
        return False

    def typed_address(self, steps, read_pointer):
        raise MemscopeError(Code.INVALID_ADDRESS, "There are no types here.")

    def read_pointer(self, address):
        return address * 3 % (1 << 47)


NAMES = Names()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0x1f00", 0x1F00),
        (" 0X1F00 ", 0x1F00),
        ("4096", 4096),
        (4096, 4096),
        ("0x1F00 + 16", 0x1F10),
        ("GAME.EXE", GAME),
        ("game.exe+-0n16", GAME - 16),
        ("game.exe+0n1234", GAME + 1234),
        ("game.exe+9", GAME + 9),
        ("game.exe+08", GAME + 8),
        ("4096+16", 4112),
        ("[game.exe+16]+0x10", (GAME + 16) * 3 + 0x10),
        ("[game.exe+1234]+1C", (GAME + 0x1234) * 3 + 0x1C),
        ("7FF71C2D3E40+10", 0x7FF71C2D3E50),
        ("game.exe+1C+0n10", GAME + 0x1C + 10),
        ("game.exe+1C+0x10", GAME + 0x2C),
        ("game.exe+00401000", GAME + 0x401000),
        ("game+0x10", GAME + 0x10),
        ("game.exe-0x10", GAME - 0x10),
        ("game.exe+(2+3)*8", GAME + 40),
        ("[[game.exe+0x58]+0x50]+4", ((GAME + 0x58) * 3 + 0x50) * 3 + 4),
        ("game.exe!main+1", GAME + 5),
        ("game!?run@App@@QEAAXXZ", GAME + 17),
        ("My Game-Win64.exe+0x10", 0x150000010),
        ("my game-win64 + 0x10", 0x150000010),
        ("libstdc++.so.6+0x10", 0x160000010),
        ("libstdc+++0x10", 0x160000010),
        ("game.exe-helper.dll+1", 0x190000001),
        ("STRASSE (X64).DLL+1", 0x1A0000001),
        ("7z.dll+1", 0x180000001),
        ("7z+1", 0x180000001),
        ("d3d11+1", 0x170000001),
        ("game.exe+d3d11", GAME + 0xD3D11),
        ("1000", 1000),
        ("1000.dll", 0x1D0000000),
        ("D:\\elsewhere\\game.exe+1", GAME + 1),
        ("0x10+C:\\App\\game.exe", GAME + 0x10),
        ("d3d11.dll-C:\\App\\game.exe", 0x170000000 - GAME),
        ("/usr/lib/c++/my-dir/game.exe", GAME),
        ("C:\\b\\twin.dll", 2),
        ('"Game.exe"+1000', GAME + 0x1000),
        ('["Game.exe"+10]+20', (GAME + 0x10) * 3 + 0x20),
        ("\u201cGame.exe\u201d\u00a0+\u00a01000", GAME + 0x1000),
        ("7FF71C2D3E40", 0x7FF71C2D3E40),
        ("1A2Bh", 0x1A2B),
        ("10h", 0x10),
        ("00007ff7`1c2d3e40", 0x7FF71C2D3E40),
        ("00401000", 0x401000),
        ("0000000140001000", 0x140001000),
        ("0401000", 401000),
        ("12345678", 12345678),
        ("0xFFFFFFFFFFFFFFFF", (1 << 64) - 1),
    ],
)
def test_forms(text, expected):
    assert resolve(text, NAMES) == expected


@pytest.mark.parametrize(
    ("text", "as_hex"),
    [
        ("game.exe+1234", "game.exe+0x1234"),
        ("16 + game!main", "0x16 + game!main"),
        ("[[game.exe+1234]+8]+20", "[[game.exe+0x1234]+8]+0x20"),
        ("d3d11+10", "d3d11+0x10"),
        ("game!a0x1F+4*16", "game!a0x1F+4*0x16"),
        ("game.exe+0n5+10", "game.exe+0n5+0x10"),
        ("1C+0x10+20", "1C+0x10+0x20"),
        ("00401000+10", "00401000+0x10"),
    ],
)
def test_an_ambiguous_offset_is_refused_with_both_spellings(text, as_hex):
    with pytest.raises(MemscopeError) as caught:
        resolve(text, NAMES)
    assert caught.value.error is Code.INVALID_ADDRESS
    offered = re.findall("'(.+?)'", caught.value.detail)
    assert (len(offered), offered[0]) == (2, as_hex)
    assert resolve(offered[0], NAMES) > resolve(offered[1], NAMES)


@pytest.mark.parametrize(
    "text",
    [
        *("", " ", "0x", "0x10+", "0x10 0x20", "(1", "[1", "1)", "1_000", "1.5", "١٢٣", "0x10/2", '"game.exe', "game!"),
        *("-1", "0x10-0x20", "0x10000000000000000", "0xFFFFFFFFFFFFFFFF+1", "0x10000000000000000-1", -1, 1 << 64),
        pytest.param("(" * 2000, id="deep"),
        pytest.param("9" * 4000, id="digits"),
        pytest.param("1+" * 5000 + "1", id="long"),
    ],
)
def test_refusals(text):
    with pytest.raises(MemscopeError) as caught:
        resolve(text, NAMES)
    assert caught.value.error is Code.INVALID_ADDRESS


@pytest.mark.parametrize(
    ("text", "code", "mention"),
    [
        ("gmae.exe+0x10", Code.MODULE_NOT_FOUND, "Game.exe"),
        ("none.dll+0x10+C:\\App\\game.exe", Code.MODULE_NOT_FOUND, "none.dll"),
        ("twin.dll+1", Code.AMBIGUOUS_MODULE, "C:\\b\\twin.dll"),
        ("both+1", Code.AMBIGUOUS_MODULE, "both.dll"),
    ],
)
def test_module_errors_help(text, code, mention):
    with pytest.raises(MemscopeError) as caught:
        resolve(text, NAMES)
    assert caught.value.error is code
    assert mention in caught.value.detail


def spellings(value):
    forms = [f"0n{value}", f"0x{value:x}", f"0X{value:X}", f"0{value:X}h", f"{value:016x}"]
    return st.sampled_from([*forms, f"{value >> 32:08x}`{value & 0xFFFFFFFF:08x}"]).map(lambda text: (text, value))


numbers = st.integers(0, 1 << 40).flatmap(spellings)
blanks = st.sampled_from(["", " ", "\t"])


def compound(inner):
    def join(left, operator, right, blank):
        value = {"+": left[1] + right[1], "-": left[1] - right[1], "*": left[1] * right[1]}[operator]
        return f"({left[0]}{blank}{operator}{blank}{right[0]})", value

    pointers = inner.filter(lambda pair: 0 <= pair[1] < 1 << 64)
    return st.builds(join, inner, st.sampled_from("+-*"), inner, blanks) | pointers.map(
        lambda pair: (f"[{pair[0]}]", NAMES.read_pointer(pair[1]))
    )


@given(st.recursive(numbers | st.sampled_from(list(BASES.items())), compound, max_leaves=6))
def test_any_expression_has_the_value_that_it_was_built_from(pair):
    text, value = pair
    if 0 <= value < 1 << 64:
        assert resolve(text, NAMES) == value
    else:
        with pytest.raises(MemscopeError):
            resolve(text, NAMES)


@given(numbers | st.integers(0, 1 << 40).map(lambda value: (str(value), value)), st.sampled_from(["", "+", "-"]))
def test_offsets_are_spelled_like_addresses(number, sign):
    assert parse_offset(sign + number[0]) == (-number[1] if sign == "-" else number[1])


@given(st.text('0123456789abxhn`+-*()[]!". \\/game.exe') | st.text())
def test_any_text_gives_an_address_or_our_error(text):
    try:
        value = resolve(text, NAMES)
    except MemscopeError as error:
        assert error.error in (Code.INVALID_ADDRESS, Code.MODULE_NOT_FOUND, Code.AMBIGUOUS_MODULE)
    else:
        assert 0 <= value < 1 << 64
