"""Microsoft's library, from Visual Studio 2015 on. It wraps most fields in pairs with the allocator."""

from collections.abc import Iterator

from memscope_mcp.program.types.containers.contents import Bits, Container, Held, Inspection, Nodes, Run
from memscope_mcp.values.model import Object, Type, size_of

_PAIRS = ("_Mypair", "_Myval2")


def _string(look: Inspection) -> Run:
    holder = look.unwrapped(*_PAIRS)
    pointer, buffer = look.reader.field(holder, "_Bx", "_Ptr"), look.reader.field(holder, "_Bx", "_Buf")
    element, length, room = look.target_of(pointer), look.number(holder, "_Mysize"), look.number(holder, "_Myres")
    look.check_length(length, room)
    if room * size_of(element) < size_of(buffer.type):
        return Run(element, buffer.address, length, True, look.reader.bytes_of(buffer))
    return Run(element, look.reader.number(pointer), length, True)


def _string_view(look: Inspection) -> Run:
    pointer = look.reader.field(look.whole, "_Mydata")
    return Run(look.target_of(pointer), look.reader.number(pointer), look.number(look.whole, "_Mysize"), True)


def _vector(look: Inspection) -> Run:
    return look.run_between(look.unwrapped("_Myvec", *_PAIRS), "_Myfirst", "_Mylast", "_Myend")


def _vector_of_flags(look: Inspection) -> Bits:
    words, length = _vector(look), look.number(look.whole, "_Mysize")
    look.check_length(length, 8 * words.length * size_of(words.element))
    return Bits(words.address or 0, length)


def _unique_pointer(look: Inspection) -> Held:
    return Held(look.unwrapped(*_PAIRS))


def _shared_pointer(look: Inspection) -> Held:
    return Held(look.reader.field(look.whole, "_Ptr"))


def _list(look: Inspection) -> Nodes:
    """Read a list, or a hash table, which keeps its elements in one. The list begins and ends at an empty node."""
    holder = look.unwrapped("_List", *_PAIRS)
    node_type, end, first = _head(look, holder, "_Next")
    return _elements(look, holder, look.chain(node_type, first, "_Next", end))


def _tree(look: Inspection) -> Nodes:
    """Read a map or a set. An empty node has the root for its parent, and stands for each missing child."""
    holder = look.unwrapped(*_PAIRS)
    node_type, end, root = _head(look, holder, "_Parent")
    return _elements(look, holder, look.tree(node_type, root, "_Left", "_Right", end))


def _head(look: Inspection, holder: Object, link: str) -> tuple[Type, int, int]:
    """Return the type of the nodes, the address of the empty one, and one of its links."""
    node_type, address = look.target_of(look.reader.field(holder, "_Myhead")), look.number(holder, "_Myhead")
    return node_type, address, look.number(look.node(node_type, address), link)


def _elements(look: Inspection, holder: Object, nodes: Iterator[Object]) -> Nodes:
    counted = look.exactly(look.number(holder, "_Mysize"), nodes)
    return Nodes([look.reader.field(node, "_Myval") for node in counted], look.is_map)


CONTAINERS = (
    Container(("std::basic_string",), "_Mypair", _string),
    Container(("std::basic_string_view",), "_Mydata", _string_view),
    Container(("std::vector",), "_Mypair", _vector),
    Container(("std::vector",), "_Myvec", _vector_of_flags),
    Container(("std::unique_ptr",), "_Mypair", _unique_pointer),
    Container(("std::shared_ptr",), "_Ptr", _shared_pointer),
    Container(("std::list",), "_Mypair", _list),
    Container(("std::map", "std::multimap", "std::set", "std::multiset"), "_Mypair", _tree),
    Container(
        ("std::unordered_map", "std::unordered_multimap", "std::unordered_set", "std::unordered_multiset"),
        "_List",
        _list,
    ),
)
