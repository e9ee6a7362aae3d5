"""Copies threads whose stacks will be shown, and makes use of the wait before the first stop."""

import re
from collections.abc import Collection
from contextlib import suppress

from memscope_mcp.errors import MemscopeError
from memscope_mcp.program.program import Program
from memscope_mcp.target.threads import ThreadCopy

_C_LIBRARY = re.compile(r"libc(-[\d.]+)?\.so|ld-musl-")


def copy_for_showing(program: Program, tids: Collection[int] | None = None) -> list[ThreadCopy]:
    """Return what `Program.copy_threads` does.

    The first stop on Linux must wait for the tracer to start. Meanwhile this reads the names and the lines of the
    C library, which nearly every stack there has frames in.
    """
    program.expect_stop()
    symbols = program.symbols
    for module in symbols.modules.in_load_order:
        if program.platform == "linux" and _C_LIBRARY.match(module.name):
            with suppress(MemscopeError):  # the frames that need them will meet the same error
                symbols.table(module)
                program.sources.prepare(module)
    return program.copy_threads(tids)
