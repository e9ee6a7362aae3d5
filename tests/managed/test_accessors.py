"""Offsets from the code of accessors, as MSVC makes it. The imitations of Mono have GCC's."""

import random
from contextlib import suppress

import pytest

from memscope_mcp._contrib.managed.accessors import Accessors, Slot
from memscope_mcp.errors import MemscopeError

START = 0x10000


def accessors_of(code, pointer_size=8):
    memory = code + b"\xcc" * 64

    def read(address, size):
        return memory[address - START : address - START + size] if address >= START else b""

    return Accessors("test", read, {"get": START}.get, pointer_size, is_windows=True)


@pytest.mark.parametrize(
    ("pointer_size", "code", "slot"),
    [
        (8, "488B4148 C3", Slot(0x48, 64)),  # mov rax,[rcx+48h]
        (8, "E9 01000000 CC 488B4148 C3", Slot(0x48, 64)),  # behind the jump of an incremental link
        (8, "FF25 00000000 0E00010000000000 488B4148 C3", Slot(0x48, 64)),  # behind a jump through a slot
        (8, "48894C2408 488B442408 8B4018 C3", Slot(0x18, 32)),  # not optimised, by way of the shadow space
        (8, "8B4120 C1E80A 83E001 C3", Slot(0x21, 1, 2)),  # a bit-field
        # Saves rbx, and reads the field between two calls of imported functions.
        (
            8,
            "48895C2408 57 4883EC20 488BD9 FF1500100000 488B5B50 FF1500100000 488BC3 488B5C2430 4883C420 5F C3",
            Slot(0x50, 64),
        ),
        # Asserts first, with a call that does not return and that another function follows.
        (8, "4883EC28 4885C9 7409 488B4130 4883C428 C3 FF1500100000 488B4008 C3", Slot(0x30, 64)),
        (8, "E805000000 488B4148 C3 85D2 7401 C3 31C0 C3", Slot(0x48, 64)),  # counts on a callee to leave rcx alone
        (4, "8B442404 8B402C C3", Slot(0x2C, 32)),
        (4, "8BFF 55 8BEC 83E4F8 8B4508 0FB64012 8BE5 5D C3", Slot(0x12, 8)),  # with an aligned frame
    ],
)
def test_a_field_is_read_from_the_code(pointer_size, code, slot):
    assert accessors_of(bytes.fromhex(code), pointer_size).field("get") == slot


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("488B4148 48F7D0 C3", "no place"),  # the pointer is scrambled
        ("488B4248 C3", "no place"),  # of the second argument
        ("EBFE", "no place"),
        ("85D2 7405 488B4148 C3 488B4150 C3", "several places"),
    ],
)
def test_code_that_shows_no_one_field_is_refused(code, words):
    with pytest.raises(MemscopeError, match=words):
        accessors_of(bytes.fromhex(code)).field("get")


def test_any_bytes_give_a_field_or_a_refusal():
    chance, found = random.Random(2), 0
    for _ in range(400):
        code = chance.randbytes(chance.randrange(12)) + bytes.fromhex("488B4148 C3")
        with suppress(MemscopeError):
            found += bool(accessors_of(code, chance.choice([4, 8])).field("get"))
    assert found
