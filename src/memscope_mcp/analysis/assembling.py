"""Assembles text for a place in a program, whose names are its operands."""

from memscope_mcp.analysis.got import GlobalOffsetTables
from memscope_mcp.arch.intel.layout import Assembly, assemble
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.code import TargetCode
from memscope_mcp.program.program import Program

_FROM_GOT = "-GOT"  # as `disassemble` writes it in 32-bit code, which reaches its data from that table


def assemble_at(program: Program, address: int, text: str) -> Assembly:
    """Return the code for `address`, in the width of the code there. Nothing is written."""

    def resolve(expression: str) -> int:
        if not expression.endswith(_FROM_GOT):
            return program.evaluate(expression)
        module = program.modules.find_by_address(address)
        table = GlobalOffsetTables(TargetCode(program.symbols)).address_in(module) if module else None
        if table is None:
            raise MemscopeError(Code.INVALID_ADDRESS, "The code at this place has no global offset table.")
        return program.evaluate(expression.removesuffix(_FROM_GOT)) - table

    return assemble(text, address, program.arch_at(address), resolve)
