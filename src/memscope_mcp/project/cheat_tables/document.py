"""A table's XML, which comes from strangers."""

import re
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from xml.parsers.expat import ErrorString

from memscope_mcp.errors import Code, MemscopeError, quoted
from memscope_mcp.settings import MIB
from memscope_mcp.text_files import read_text_file

MAX_SIZE = 32 * MIB
MAX_DEPTH = 128  # of elements; a group takes two

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class EntryError(Exception):
    """One entry cannot be taken. The text says why, and the rest of the table is still taken."""


class _GuardedBuilder(ElementTree.TreeBuilder):
    depth = 0

    def doctype(self, _name: str, _public_id: str, _system_id: str) -> None:
        raise ValueError("it has a DOCTYPE, which can declare entities, and no table needs one")

    def start(self, tag: str, attributes: dict[str, str]) -> Element:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise ValueError(f"its elements nest more than {MAX_DEPTH} deep")
        return super().start(tag, attributes)

    def end(self, tag: str) -> Element:
        self.depth -= 1
        return super().end(tag)


def read_table(path: Path) -> Element:
    """Return a table's root. Raises `READ_FAILED`, or `INVALID_FILE` with the cause."""
    if path.is_file() and path.stat().st_size > MAX_SIZE:
        raise _refusal(path, f"it has over {MAX_SIZE // MIB} MiB")
    text = read_text_file(path)
    markup = text.lstrip()  # XML allows nothing before its declaration, but a pasted table often has blank lines there
    if not markup.startswith("<"):
        raise _refusal(path, "it is not XML. Cheat Engine saves an old or a protected table anew as a plain .CT")
    try:
        root = ElementTree.XML(markup, ElementTree.XMLParser(target=_GuardedBuilder()))
    except ElementTree.ParseError as error:
        line = error.position[0] + text.count("\n", 0, len(text) - len(markup))
        raise _refusal(path, f"in line {line}, its XML is damaged: {ErrorString(error.code)}") from None
    except ValueError as error:
        raise _refusal(path, str(error)) from None
    if root.tag != "CheatTable":
        raise _refusal(path, f"its first element is {quoted(root.tag)}, and a table's is CheatTable")
    return root


def table_bytes(root: Element) -> bytes:
    """Return the file for a table. A character that XML cannot hold becomes U+FFFD."""
    ElementTree.indent(root)
    text = _NOT_IN_XML.sub("\ufffd", ElementTree.tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'.replace("\r", "&#13;").encode()


def text_in(element: Element, tag: str) -> str:
    """Return the text of an element's child, or "" if it has none."""
    return element.findtext(tag, "").strip()


def add_text(element: Element, tag: str, text: object) -> None:
    """Give an element a child that holds a text."""
    ElementTree.SubElement(element, tag).text = str(text)


def _refusal(path: Path, cause: str) -> MemscopeError:
    return MemscopeError(Code.INVALID_FILE, f"Cannot import {path}: {cause}.")
