"""What a plugin builds a source of types from, for `ctx.session.add_types`."""

from memscope_mcp.program.types.reader import ObjectReader
from memscope_mcp.values.model import (
    VOID,
    Array,
    Base,
    Body,
    Elements,
    Encoding,
    Enum,
    Incomplete,
    Member,
    Object,
    Opaque,
    Pointer,
    Static,
    Structure,
    Type,
    Typedef,
    View,
    base_type,
    pointer_to,
    size_of,
)
from memscope_mcp.values.source import TypeSource, Variable
from memscope_mcp.values.types import Scalar

__all__ = [
    "VOID",
    "Array",
    "Base",
    "Body",
    "Elements",
    "Encoding",
    "Enum",
    "Incomplete",
    "Member",
    "Object",
    "ObjectReader",
    "Opaque",
    "Pointer",
    "Scalar",
    "Static",
    "Structure",
    "Type",
    "TypeSource",
    "Typedef",
    "Variable",
    "View",
    "base_type",
    "pointer_to",
    "size_of",
]
