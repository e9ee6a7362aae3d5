"""What a name has and a table cannot say. It goes into attributes, which Cheat Engine passes over.

Each attribute stands on the element that it overrules, where a person who edits that element sees it.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from urllib.parse import parse_qsl, urlencode
from xml.etree.ElementTree import Element

from memscope_mcp.errors import MemscopeError, quoted
from memscope_mcp.project.cheat_tables.document import EntryError
from memscope_mcp.project.reading import flaw_of
from memscope_mcp.project.records import Name, Place, Signature, check_entry_name
from memscope_mcp.scanning.pattern import parse_pattern


def add_exact_parts(entry: Element, name: Name, as_read: Name) -> None:
    """Note in an entry where the name differs from what would be read from the entry's own elements."""
    description, kind, address = (_attributes(entry, tag) for tag in ("Description", "VariableType", "Address"))
    if name.name != as_read.name:
        description["ExactName"] = name.name
    if name.description != as_read.description:
        description["ExactText"] = name.description
    if (name.type, name.count, name.bits) != (as_read.type, as_read.count, as_read.bits):
        kind.update(ExactType=name.type, ExactCount=str(name.count))
        kind.update(ExactBitOffset=str(name.bit_offset), ExactBits=str(name.bits))
    where = name.place.where
    if isinstance(where, Signature):
        address.update(ExactModule=where.module, ExactPattern=where.pattern, ExactOffset=str(where.offset))
    elif where != as_read.place.where:
        address["ExactExpression"] = where
    if name.place.builds:
        address["ExactBuilds"] = urlencode(name.place.builds)


def with_exact_parts(entry: Element, name: Name, place_of: Callable[[str], Place]) -> Name:
    """Return a name as it was before it was exported."""
    description, kind, address = (_attributes(entry, tag) for tag in ("Description", "VariableType", "Address"))
    try:
        if "ExactName" in description:
            name = replace(name, name=check_entry_name(description["ExactName"]))
        name = replace(name, description=description.get("ExactText", name.description))
        if "ExactType" in kind:
            name = replace(name, type=kind["ExactType"], count=_number(kind, "ExactCount"))
            name = replace(name, bit_offset=_number(kind, "ExactBitOffset"), bits=_number(kind, "ExactBits"))
        if address.get("ExactModule"):
            parse_pattern(pattern := address.get("ExactPattern", ""))
            name = replace(
                name, place=Place(Signature(address["ExactModule"], pattern, _number(address, "ExactOffset")))
            )
        elif address.get("ExactExpression"):
            name = replace(name, place=place_of(address["ExactExpression"]))
        if builds := parse_qsl(address.get("ExactBuilds", "")):
            name = replace(name, place=name.place._replace(builds=tuple(dict(builds).items())))
    except MemscopeError as error:
        raise EntryError(error.detail) from None
    if flaw := flaw_of(name):
        raise EntryError(f"Its {flaw[1]}.")
    return name


def _attributes(entry: Element, tag: str) -> dict[str, str]:
    element = entry.find(tag)
    return {} if element is None else element.attrib


def _number(attributes: dict[str, str], key: str) -> int:
    text = attributes.get(key, "0")
    if not re.fullmatch(r"-?[0-9]{1,10}", text):
        raise EntryError(f"Its {key}, {quoted(text)}, is no number.")
    return int(text)
