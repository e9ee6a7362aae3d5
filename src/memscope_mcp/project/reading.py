"""Turns the text of a project's file into its contents, or says in which line it is wrong."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any, TypeVar

import tomli

from memscope_mcp.errors import Code, MemscopeError, quoted, suggestion
from memscope_mcp.project.records import Contents, Link, Name, Patch, Place, Signature, check_entry_name
from memscope_mcp.scanning.pattern import parse_pattern

VERSION = 1

_PLACE_KEYS = ("expression", "module", "pattern", "offset", "builds", "run")
_NAME_KEYS = frozenset((*_PLACE_KEYS, "type", "count", "bit_offset", "bits", "description"))
_PATCH_KEYS = frozenset((*_PLACE_KEYS, "writes", "expects", "links", "description"))
_LINK_KEYS = frozenset(("side", "offset", "size", "counted_from", "to", "builds"))
_KINDS: dict[type, str] = {str: "text in quotes", int: "an integer", dict: "a table", list: "a list of tables"}

_Value = TypeVar("_Value")


class _FaultError(Exception):
    """Something is wrong under these keys. Its line is looked for only then."""

    def __init__(self, keys: tuple[str, ...], cause: str) -> None:
        self.keys = keys
        self.cause = cause


class _Table:
    """One table of the file, and the keys that lead to it."""

    def __init__(self, values: Any, keys: tuple[str, ...], allowed: Collection[str]) -> None:
        if not isinstance(values, dict):
            raise _FaultError(keys, f"{'.'.join(keys)} must be a table, not {quoted(values)}")
        self.values = values
        self.keys = keys
        for key in values:
            if key not in allowed:
                choices = f"{suggestion(key, allowed)} Valid here: {', '.join(sorted(allowed))}"
                raise self.fault(key, f"the key {quoted(key)} is unknown.{choices}")

    def get(self, key: str, default: _Value) -> _Value:
        """Return a value, which must be of the same kind as its default."""
        value: _Value = self.values.get(key, default)
        if type(value) is not type(default):
            raise self.fault(key, f"{key} must be {_KINDS[type(default)]}, not {quoted(value)}")
        return value

    def fault(self, key: str, cause: str) -> _FaultError:
        return _FaultError((*self.keys, key), cause)


def decode(data: bytes) -> str:
    """Return a file's text with plain line feeds, or raise `INVALID_FILE`."""
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise _damaged(data.count(b"\n", 0, error.start) + 1, "it is not UTF-8, as TOML must be") from None


def parse(text: str) -> Contents:
    """Return what a text holds. Raises `INVALID_FILE`, or `UNSUPPORTED_FORMAT` for a later version."""
    if "\0" in text[:2]:
        raise _damaged(1, "it is not UTF-8, as TOML must be")
    try:
        stored = tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        raise _damaged(error.lineno, f"it is not valid TOML: {error.msg}") from None
    except (RecursionError, ValueError) as error:
        raise MemscopeError(Code.INVALID_FILE, f"it is not valid TOML: {error}") from None
    try:
        return _contents(stored) if stored else Contents()
    except _FaultError as fault:
        raise _damaged(_line_of(text, fault.keys), fault.cause) from None


def flaw_of(name: Name) -> tuple[str, str] | None:
    """Return the key and the cause if a name's count or bit-field makes no sense."""
    if name.count < 0:
        return "count", "count must not be negative"
    if not 0 <= name.bits <= 64:
        return "bits", "bits must be from 1 to 64"
    if not 0 <= name.bit_offset < 64 or (name.bit_offset and not name.bits):
        return "bit_offset", "bit_offset must be from 0 to 63, and needs bits"
    if name.count and (name.bits or not name.type):
        return "count", "count needs a type, and a bit-field has none"
    return None


def _contents(stored: dict[str, Any]) -> Contents:
    version = stored.get("version")
    if type(version) is not int or version < 1:
        raise _FaultError(("version",), f"the file must begin with version = {VERSION}")
    if version > VERSION:
        detail = f"it has the format version {version}, and this server knows only up to {VERSION}; upgrade it"
        raise MemscopeError(Code.UNSUPPORTED_FORMAT, detail)
    top = _Table(stored, (), ("version", "builds", "types", "names", "patches"))
    names: dict[str, Any] = top.get("names", {})
    patches: dict[str, Any] = top.get("patches", {})
    types: list[Any] = top.get("types", [])
    return Contents(
        {name: _name(name, _entry("names", name, values, _NAME_KEYS)) for name, values in names.items()},
        {name: _patch(name, _entry("patches", name, values, _PATCH_KEYS)) for name, values in patches.items()},
        tuple(_Table(values, ("types",), ("text",)).get("text", "") for values in types),
        _builds(top),
    )


def _entry(section: str, name: str, values: Any, allowed: Collection[str]) -> _Table:
    try:
        return _Table(values, (section, check_entry_name(name)), allowed)
    except MemscopeError as error:
        raise _FaultError((section, name), error.detail) from None


def _name(name: str, table: _Table) -> Name:
    shape = table.get("type", ""), table.get("count", 0), table.get("bit_offset", 0), table.get("bits", 0)
    entry = Name(name, _place(table), *shape, table.get("description", ""))
    if flaw := flaw_of(entry):
        raise table.fault(*flaw)
    return entry


def _patch(name: str, table: _Table) -> Patch:
    writes, expects = _bytes(table, "writes"), _bytes(table, "expects")
    if len(writes) != len(expects):
        raise table.fault("expects", f"the patch writes {len(writes)} bytes, and expects {len(expects)}")
    listed: list[Any] = table.get("links", [])
    links = tuple(_link(_Table(values, (*table.keys, "links"), _LINK_KEYS), len(writes)) for values in listed)
    return Patch(name, _place(table), writes, expects, table.get("description", ""), links)


def _link(table: _Table, length: int) -> Link:
    to = Place(table.get("to", ""), tuple(_builds(table).items()))
    link = Link(table.get("side", ""), table.get("offset", 0), table.get("size", 0), table.get("counted_from", 0), to)
    if link.side not in ("writes", "expects") or not to.where:
        raise _FaultError(table.keys, 'a link needs a side, which is "writes" or "expects", and an address in `to`')
    if not 0 <= link.size <= 8 or not 0 <= link.offset <= length - link.size or link.counted_from < 0:
        raise _FaultError(table.keys, "a link has a size of 0 to 8, and lies within the patch's bytes")
    return link


def _bytes(table: _Table, key: str) -> bytes:
    with suppress(ValueError):
        if data := bytes.fromhex(table.get(key, "")):
            return data
    raise table.fault(key, f'{key} must be bytes in hex, such as "90 90"')


def _place(table: _Table) -> Place:
    builds = tuple(_builds(table).items()) if "builds" in table.values else ()
    if expression := table.get("expression", ""):
        for key in ("module", "pattern", "offset"):
            if key in table.values:
                raise table.fault(key, f"{key} belongs to a signature, and this entry has an expression")
        return Place(expression, builds, table.get("run", ""))
    signature = Signature(table.get("module", ""), table.get("pattern", ""), table.get("offset", 0))
    if not signature.module or not signature.pattern:
        raise _FaultError(table.keys, "an entry needs an expression, or else a module and a pattern")
    try:
        parse_pattern(signature.pattern)
    except MemscopeError as error:
        raise table.fault("pattern", error.detail) from None
    return Place(signature)


def _builds(table: _Table) -> dict[str, str]:
    builds: dict[str, Any] = table.get("builds", {})
    for module, build in builds.items():
        if not isinstance(build, str):
            raise table.fault("builds", f'the build of {quoted(module)} must be text, as in "game.exe" = "1a2b"')
    return builds


def _line_of(text: str, keys: tuple[str, ...]) -> int:
    """Return the line of the last of these keys that the text has. A parsed TOML file no longer knows its lines."""
    position = 0
    for key in keys:
        as_key = rf"""(?:^|[\[.{{,])[ \t]*["']?({re.escape(key)})["']?[ \t]*[\].=]"""
        for match in re.compile(as_key, re.MULTILINE).finditer(text, position):
            if not text[text.rfind("\n", 0, match.start(1)) + 1 : match.start(1)].lstrip().startswith("#"):
                position = match.end(1)
                break
        else:
            break
    return text.count("\n", 0, position) + 1


def _damaged(line: int, cause: str) -> MemscopeError:
    return MemscopeError(Code.INVALID_FILE, f"in line {line}, {cause.removesuffix('.')}", line=line)
