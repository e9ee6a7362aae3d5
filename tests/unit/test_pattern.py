import pytest
from hypothesis import given
from hypothesis import strategies as st

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.scanning.pattern import Pattern, parse_pattern


@pytest.mark.parametrize(
    "text",
    [
        *("48 8B ?? 05", "488b??05", "48\t8B\r\n?? 05 ", "48 8B ? 05", "48 8B * 05", "48 8B ** 05", "48 8B xx 05"),
        *("48 8B XX 05", "488B**05", "48,8B,??,05", "0x48, 0x8B, ?, 0x5,", "{ 48 8B ?? 05 }", "$a = { 488B ?? 05 }"),
        *(r"\x48\x8B\x00\x05 xx?x", r'"\x48\x8B\xCC\x05", "xx?x"', "48\u00a08B\u00a0??\u00a005", "\ufeff48 8B ?? 05"),
    ],
)
def test_spellings(text):
    assert parse_pattern(text) == Pattern(bytes.fromhex("488B0005"), bytes.fromhex("FFFF00FF"))


@pytest.mark.parametrize("text", ["4? ?B", "4??B", "{4??B}"])
def test_half_bytes(text):
    assert parse_pattern(text) == Pattern(bytes.fromhex("400B"), bytes.fromhex("F00F"))


@pytest.mark.parametrize(
    ("text", "position"),
    [
        ("48 8 05", 4),
        ("488B0", 5),
        ("48 GG", 4),
        ("48 8B05 90", 4),
        ("0x488B", 1),
        ("48?8B?", 3),
        ("48,,05", 4),
        ("{ 48 [2-4] 05 }", 6),
        ("48 ( 01 | 02 )", 4),
        (r"\x48\x8B xx?", 10),
        (r"\x48\x8B ??", 10),
        (r"\x48\x8", 5),
        ("４８", 1),
    ],
)
def test_what_is_malformed_or_ambiguous_is_refused_with_its_position(text, position):
    with pytest.raises(MemscopeError) as caught:
        parse_pattern(text)
    assert (caught.value.error, caught.value.extra["position"]) == (Code.INVALID_PATTERN, position)


def test_limits():
    assert parse_pattern("AB " * 1024).size == parse_pattern(r"\xAB" * 1024).size == 1024
    for text in ("", "  ", "{}", "AB" * 1025, "AB" + " " * 4095, 48, None):
        with pytest.raises(MemscopeError) as caught:
            parse_pattern(text)
        assert caught.value.error is Code.INVALID_PATTERN


@given(
    st.lists(st.none() | st.integers(0, 255), min_size=1, max_size=40),
    st.sampled_from([" ", ",", ", ", "\n"]),
    st.sampled_from(["?", "??", "*", "**", "xx"]),
    st.sampled_from(["{:02X}", "{:02x}", "0x{:X}"]),
)
def test_every_style_gives_the_same_pattern(items, separator, wildcard, form):
    expected = Pattern(bytes(item or 0 for item in items), bytes(0 if item is None else 255 for item in items))
    listed = separator.join(wildcard if item is None else form.format(item) for item in items)
    joined = "".join("??" if item is None else f"{item:02x}" for item in items)
    assert parse_pattern(listed) == parse_pattern(f"{{ {listed} }}") == parse_pattern(joined) == expected
    if any(expected.masks):
        escapes = "".join(f"\\x{item or 0:02X}" for item in items)
        assert parse_pattern(f"{escapes} {''.join('?' if item is None else 'x' for item in items)}") == expected


@given(st.text('0123456789abxX?*,{}\\ "') | st.text())
def test_any_text_gives_a_pattern_or_our_error(text):
    try:
        pattern = parse_pattern(text)
    except MemscopeError as error:
        assert error.error is Code.INVALID_PATTERN
    else:
        assert pattern.size
        assert all(value & mask == value for value, mask in zip(*pattern, strict=True))
