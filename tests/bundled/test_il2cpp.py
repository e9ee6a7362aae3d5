"""Objects laid out in a real child process."""

import struct

import pytest

from tests.support.manual import examples
from tests.support.marks import both_widths
from tests.support.workloads import failure

pytestmark = both_widths


@pytest.fixture
def server(bundled, child):
    bundled.ok("attach", pid=child.pid)
    return bundled


def words(child, *values):
    return b"".join(value.to_bytes(child.pointer_size, "little", signed=value < 0) for value in values)


def header(child):
    """An Il2CppObject: klass and monitor."""
    return words(child, 0, 0)


def slot(child, hash_code, key, value):
    return struct.pack("<ii", hash_code, -1) + words(child, key, value)


def new_list(child, items, size):
    return child.place(header(child) + words(child, items, size))


def dictionary(child, entries, count):
    return child.place(header(child) + words(child, 0, entries, count))


def string(child, text, length=None):
    data = text.encode("utf-16-le", "surrogatepass")
    return child.place_before_a_hole(
        header(child) + struct.pack("<i", len(data) // 2 if length is None else length) + data
    )


def array(child, length, data):
    return child.place_before_a_hole(header(child) + words(child, 0, length) + data)


def test_strings(server, child):
    texts = ["", "Zoë 😀", "a\ud800", "x" * 2000]
    calls = ", ".join(f"readUnityString({string(child, text)})" for text in texts)
    assert server.lua(f"return {{{calls}}}") == ["", "Zoë 😀", "a\ufffd", "x" * 2000]
    for length, cause in ((-1, "is -1"), (4097, "is 4097"), (9, "Cannot read")):
        assert cause in " ".join(failure(server, f"readIL2CppString({string(child, 'ab', length)})"))


def test_arrays(server, child):
    numbers = array(child, 2, struct.pack("<fi", 1.5, -2))
    for arguments, elements in (
        ("'float', 1", [1.5]),
        ("'int32'", [0x3FC00000, -2]),
        ("'byte'", [0, 0]),
        ("nil, 0", []),
    ):
        assert server.lua(f"return readIL2CppArray({numbers}, {arguments})") == {"length": 2, "elements": elements}
    pointers = array(child, 2, words(child, 0, 1 << child.bits - 1))
    assert server.lua(f"return readIL2CppArray({pointers}).elements[2] == 1 << {child.bits - 1}") is True
    assert failure(server, f"readIL2CppArray({numbers}, 'double')")[0] == "UNKNOWN_TYPE"
    assert failure(server, f"readIL2CppArray({array(child, -1, b'')})")[0] == "VALUE_OUT_OF_RANGE"
    assert failure(server, f"readIL2CppArray({array(child, 0x7FFFFFFF, b'')}, 'ptr', 1 << 40)")[0] == "LIMIT_EXCEEDED"


def test_the_example_of_the_manual(server, child):
    items = [child.place(bytes(16) + child.pointer(string(child, name))) for name in ("Sword", "Key")]
    inventory = new_list(child, array(child, 2, words(child, *items)), 2)
    player = child.place(bytes(40) + child.pointer(inventory))
    assert server.lua(f"local player = {player}\n{examples('il2cpp.md')[1]}") == ["Sword", "Key"]


def test_lists(server, child):
    items = array(child, 4, words(child, 7, 0, 9, 10))
    good, negative, empty = (new_list(child, *fields) for fields in ((items, 3), (items, -5), (0, 1)))
    assert server.lua(f"return readIL2CppList({good})") == {"count": 3, "items": [7, 0, 9]}
    assert server.lua(f"return {{readListElement({good}, 2), readListCount({negative})}}") == [9, -5]
    for call in (f"readListElement({good}, 3)", f"readListElement({good}, -1)", f"readIL2CppList({negative})"):
        assert failure(server, call)[0] == "VALUE_OUT_OF_RANGE"
    beyond = new_list(child, items, 5)
    assert failure(server, f"readListElement({beyond}, 4)") == (
        "VALUE_OUT_OF_RANGE",
        "The List's count is 5, outside 0 to 4.",
    )
    assert failure(server, f"readIL2CppList({empty})")[0] == "INVALID_POINTER"


def test_dictionaries(server, child):
    slots = [(1, string(child, "sword"), 5), (-1, 0, 6), (2, 0, 7), (3, string(child, "past the count"), 8)]
    entries = array(child, 4, b"".join(slot(child, *fields) for fields in slots))
    table = dictionary(child, entries, 3)
    assert server.lua(f"return readIL2CppDict({table}, 'string', 'int32')") == {
        "count": 3,
        "entries": [{"key": "sword", "value": 5}, {"value": 7}],
    }
    assert server.lua(f"return {{#readIL2CppDict({table}, nil, nil, 1).entries, readDictCount({table})}}") == [1, 3]
    long = array(child, 1, slot(child, 1, string(child, "ab", 4097), 5))
    reply = server.ok("lua", script=f"readIL2CppDict({dictionary(child, long, 1)}, 'string')")
    assert "is 4097" in reply["warnings"]["reasons"][0]
    assert failure(server, f"readIL2CppDict({table}, 'text')")[0] == "UNKNOWN_TYPE"
    server.lua("detach()")
    assert failure(server, f"readDictCount({table})")[0] == "NOT_ATTACHED"
