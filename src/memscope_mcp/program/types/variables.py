"""Joins the symbols in an address to the variables that debug information describes."""

from memscope_mcp.address import Symbol, hex_address
from memscope_mcp.errors import Code, MemscopeError, quoted
from memscope_mcp.program.program import Program
from memscope_mcp.program.types.real_classes import vtable_at
from memscope_mcp.values.model import Type
from memscope_mcp.values.source import Variable

_MAX_DOTS = 16  # in the name of a variable itself


def type_of_symbol(program: Program, symbol: Symbol) -> Type | None:
    """Return the type of the variable that a symbol names. A name alone proves nothing, since statics share names."""
    assert symbol.address is not None
    catalog = program.types.catalog
    named = catalog.variables_named(symbol.module, symbol.name)
    for variable in named:
        if variable.address == symbol.address:
            return variable.type
    if named:  # an ELF program has its own copy of a library's variable
        module = program.modules.require(symbol.module)
        copies = program.symbols.imports.copied_variables(module)
        for variable in named:
            if copies.get(variable.address - module.base) == symbol.address:
                return variable.type
    around = catalog.variable_at(symbol.address)
    return around.type if around and around.address == symbol.address else None


def split_variable(program: Program, symbol: Symbol) -> tuple[Variable, list[str]]:
    """Take a name that is no symbol's as the longest variable that it begins with, and the fields after that.

    Raises `INVALID_ADDRESS` if there is none.
    """
    parts = symbol.name.split(".")
    module = program.modules.find(symbol.module)
    for count in range(min(len(parts), _MAX_DOTS), 0, -1):
        name = ".".join(parts[:count])
        address = program.find_symbol(symbol.module, name) if module and count < len(parts) else None
        if address is not None:
            if found := type_of_symbol(program, Symbol(symbol.module, name, address)):
                return Variable(name, found, address), parts[count:]
            cause = why_untyped(program, address, symbol)
            detail = (
                f"{symbol.module} has no symbol {quoted(symbol.name)}, and {quoted(name)} has no known type. {cause}"
            )
            raise MemscopeError(Code.INVALID_ADDRESS, detail)
        variables = {row.address: row for row in program.types.catalog.variables_named(symbol.module, name)}
        if len(variables) > 1:
            places = ", ".join(map(hex_address, variables))
            raise MemscopeError(Code.INVALID_ADDRESS, f"{quoted(name)} fits {len(variables)} variables, at {places}.")
        if variables:
            return variables.popitem()[1]._replace(name=name), parts[count:]
    if module:
        has_types = len(parts) > 1 and program.types.catalog.sources_of(module)
        program.symbols.address_of(module, parts[0] if has_types else symbol.name)  # raises, with the nearest name
    hint = f'findTypes("{symbol.module}!*") lists its types, and getType their static fields.'
    raise MemscopeError(Code.INVALID_ADDRESS, f"{symbol.module} has no variable {quoted(symbol.name)}.", hint=hint)


def why_untyped(program: Program, address: int, symbol: Symbol | None) -> str:
    """Return a sentence on why nothing tells the type at an address."""
    if vtable := vtable_at(program, address):
        return f"Its RTTI says {vtable.name}, which is not among the known types."
    module = program.modules.find_by_address(address)
    if not module:
        return "It is neither a variable nor an object with RTTI."
    catalog = program.types.catalog
    if failures := catalog.failures_of(module):
        return " ".join(dict.fromkeys(failure.detail for failure in failures))
    if not catalog.sources_of(module):
        return f"{module.name} has no debug information."
    return (
        f"The debug information of {module.name} has no variable {'of that name' if symbol else 'that starts there'}."
    )
