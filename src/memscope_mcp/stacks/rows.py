"""Gives frames their names and lines, and each inlined call a row of its own."""

from collections.abc import Callable, Sequence
from pathlib import PureWindowsPath
from typing import Any

from memscope_mcp.errors import MemscopeError
from memscope_mcp.program.names.added import added_code_at
from memscope_mcp.program.names.symbol_table import spelled
from memscope_mcp.program.names.symbols import Symbols
from memscope_mcp.program.program import Program
from memscope_mcp.program.sources.inlined import inlined_label
from memscope_mcp.program.sources.places import SourcePlace
from memscope_mcp.stacks.frames import Frame
from memscope_mcp.target.process import Module

Row = dict[str, Any]  # address, at, and where they apply file, line, inlined, guessed and locals
# Takes the frames and the index of one. Gives the variables for each of that frame's rows, or nothing.
LocalsOf = Callable[[Sequence[Frame], int], list[dict[str, Any]]]
_NO_PLACE = SourcePlace("", 0)


def frame_rows(program: Program, frames: Sequence[Frame], locals_of: LocalsOf | None = None) -> list[Row]:
    """Return the rows of some frames, innermost first. Missing or damaged debug information only leaves fields out."""
    symbols, rows = program.symbols, []
    for index, frame in enumerate(frames):
        own = [
            {**row, "guessed": True} if frame.guessed else dict(row)
            for row in _remembered_rows(program, symbols, frame)
        ]
        if locals_of and len(calls := locals_of(frames, index)) == len(own):
            own = [row | {"locals": variables} for row, variables in zip(own, calls, strict=True)]
        rows += own
    return rows


def row_text(row: Row) -> str:
    """Return a row as one line, such as `game!fight+0x2A (fight.c:40)`. The file is given without its folders."""
    remarks = []
    if "file" in row:
        file = PureWindowsPath(row["file"]).name  # which takes both kinds of separator
        remarks.append(f"{file}:{row['line']}" if "line" in row else file)
    remarks += [mark for mark in ("inlined", "guessed") if row.get(mark)]
    return f"{row['at']} ({', '.join(remarks)})" if remarks else str(row["at"])


def _remembered_rows(program: Program, symbols: Symbols, frame: Frame) -> list[Row]:
    if not (module := symbols.modules.find_by_address(frame.instruction)):
        return [{"address": frame.address, "at": symbols.describe_frame(frame.address, frame.instruction)}]
    if added_code_at(symbols.added, frame.instruction):  # a plugin's names may change while the module stays
        return _rows(program, symbols, module, frame)
    known: dict[tuple[int, int], list[Row]] = symbols.images.facts.cache("frame rows").setdefault(module, {})
    key = frame.address, frame.instruction
    if key not in known:
        known[key] = _rows(program, symbols, module, frame)
    return known[key]


def _rows(program: Program, symbols: Symbols, module: Module, frame: Frame) -> list[Row]:
    rows = []
    for place in _places(program, frame):
        row: Row = {"address": frame.address}
        if place.inlined:
            row["at"] = f"{module.name}!{spelled(inlined_label(place.inlined, frame.address - module.base))}"
        else:
            row["at"] = symbols.describe_frame(frame.address, frame.instruction)
        details = {"file": place.file, "line": place.line, "inlined": bool(place.inlined)}
        rows.append(row | {field: value for field, value in details.items() if value})
    return rows


def _places(program: Program, frame: Frame) -> list[SourcePlace]:
    try:
        return program.sources.at(frame.instruction)
    except MemscopeError:
        return [_NO_PLACE]
