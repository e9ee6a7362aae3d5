"""For plugins that declare their functions as the core does, and so get its conversions, errors and `help`."""

from memscope_mcp.lua.declaration import Fails, declared_functions, lua_function
from memscope_mcp.lua.parameters import (
    Address,
    Fieldset,
    Flag,
    Integer,
    Integers,
    Number,
    Options,
    Row,
    Rows,
    RowsOrText,
    Text,
    Value,
)
from memscope_mcp.lua.state import ByteTable
from memscope_mcp.values.options import Fields

__all__ = [
    "Address",
    "ByteTable",
    "Fails",
    "Fields",
    "Fieldset",
    "Flag",
    "Integer",
    "Integers",
    "Number",
    "Options",
    "Row",
    "Rows",
    "RowsOrText",
    "Text",
    "Value",
    "declared_functions",
    "lua_function",
]
