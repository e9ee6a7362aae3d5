"""Tells whether a number from another run can be trusted to lie in the module in which it lies now."""

from contextlib import suppress

from memscope_mcp.errors import MemscopeError
from memscope_mcp.formats.elf import ElfImage
from memscope_mcp.formats.image import Image
from memscope_mcp.formats.pe import PeImage
from memscope_mcp.program.program import Program
from memscope_mcp.target.process import Module


def may_lie_there_by_chance(program: Program, module: Module) -> bool:
    """Return whether the loader may have put the module where another run had its heap.

    Only 32 bits leave so little room, and a module that is where it was linked for has not been moved.
    """
    return program.types.pointer.size == 4 and _linked_base(program, module) != module.base


def _linked_base(program: Program, module: Module) -> int | None:
    with suppress(MemscopeError, OSError), program.images.parsed(module) as image:
        if isinstance(image, ElfImage):
            return image.link_base
        for file in program.images.target.module_files(module):  # in memory, the loader has replaced it
            if image.was_loaded_from(stored := Image.of_file(file)):
                return PeImage(stored).optional_header.image_base
    return None
