"""Follows an address expression, and notes the places on its way."""

from memscope_mcp.address import ReadPointer, Reference, Step, resolve
from memscope_mcp.program.program import Program


class Trail:
    """Resolves an address, and notes where it read each pointer on the way."""

    def __init__(self, program: Program, *, is_bit_field: bool) -> None:
        self.pointers: list[int] = []
        self.shape: object = None  # of the value, if the address is a saved name
        self._is_bit_field = is_bit_field
        self._program = program
        self.module_base = program.module_base
        self.module_names = program.module_names
        self.find_symbol = program.find_symbol
        self.has_added_source = program.has_added_source

    def typed_address(self, steps: list[Step], read_pointer: ReadPointer) -> int:
        from memscope_mcp.program.types.addresses import Walk

        place = Walk(self._program, read_pointer).take(steps)
        if isinstance(steps[-1], Reference) and place.type:
            self.shape = (place.type.name, place.bit_offset, place.bits)
        return place.address if self._is_bit_field else place.whole_address()

    def read_pointer(self, address: int) -> int:
        self.pointers.append(address)
        return self._program.read_pointer(address)


def places_on_way(program: Program, expression: str | int) -> list[int]:
    """Return where an expression reads its pointers, and last where it leads."""
    trail = Trail(program, is_bit_field=True)
    address = resolve(expression, trail)
    return [*trail.pointers, address]
