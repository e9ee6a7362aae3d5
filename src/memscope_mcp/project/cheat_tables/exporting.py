"""Writes a project's names as the entries of a table."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from xml.etree.ElementTree import Element, SubElement

from memscope_mcp.errors import MemscopeError
from memscope_mcp.program.saved_names import Definition
from memscope_mcp.program.types.addresses import locate
from memscope_mcp.program.types.shapes import type_of_definition
from memscope_mcp.project.cheat_tables.document import add_text
from memscope_mcp.project.cheat_tables.exact import add_exact_parts
from memscope_mcp.project.cheat_tables.importing import name_for
from memscope_mcp.project.cheat_tables.paths import NoPathError, Paths
from memscope_mcp.project.cheat_tables.value_types import add_type, with_type_of
from memscope_mcp.project.project import Project
from memscope_mcp.project.records import Name, Place
from memscope_mcp.scanning.pointers.paths import Path

_TABLE_VERSION = "26"  # that of Cheat Engine 6.7; a higher one makes older releases complain


def export_table(project: Project, check: Callable[[], None]) -> tuple[Element, list[str]]:
    """Return the table, and the names that Cheat Engine cannot follow, and so shows only for this run, if at all."""
    table = Element("CheatTable", CheatEngineTableVersion=_TABLE_VERSION)
    entries, paths, not_followed = SubElement(table, "CheatEntries"), Paths(project), []
    for number, name in enumerate(project.contents().names.values()):
        check()
        try:
            path = paths.of(name.place)
        except (NoPathError, MemscopeError):
            path = _present_place(project, name)
            not_followed.append(name.name)
        entry = SubElement(entries, "CheatEntry")
        add_text(entry, "ID", number)
        description = name.description or name.name
        add_text(entry, "Description", f'"{description}"')
        _add_type_of(entry, project, name)
        _add_address(entry, path)
        as_read = Name(name_for(description), Place(str(path)), description=description)
        place = name.place._replace(builds=tuple(project.builds_of(name.place).items()))
        add_exact_parts(entry, replace(name, place=place), with_type_of(entry, as_read))
    return table, not_followed


def _present_place(project: Project, name: Name) -> Path:
    with suppress(MemscopeError):
        return Path("", (project.resolve(name.place),))
    return Path("", (0,))


def _add_type_of(entry: Element, project: Project, name: Name) -> None:
    """A name without a type of its own has that of its expression, and else is shown as a pointer."""
    program, found = project.program, None
    with suppress(MemscopeError):  # its module or its debug information may be missing just now
        if name.type or name.bits:
            found = type_of_definition(program, Definition([], name.type, name.count))
        else:
            place = locate(program, f"${name.name}")
            found, name = place.type, replace(name, bit_offset=place.bit_offset, bits=place.bits)
    add_type(entry, program, found, name.bit_offset, name.bits)


def _add_address(entry: Element, path: Path) -> None:
    start, *offsets = path.offsets
    add_text(entry, "Address", f'"{path.module}"{start:+X}' if path.module else f"{start:08X}")
    if offsets:
        listed = SubElement(entry, "Offsets")
        for offset in reversed(offsets):
            add_text(listed, "Offset", f"{offset:X}")
