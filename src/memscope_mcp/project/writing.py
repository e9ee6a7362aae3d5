"""Changes the text of a project's file. What has not changed keeps its comments, its order and its spelling."""

import re
from collections.abc import Mapping
from typing import Any

import tomlkit
from tomlkit.items import AoT, Table

from memscope_mcp.project.reading import VERSION
from memscope_mcp.project.records import Contents, Name, Patch
from memscope_mcp.values.types import byte_string

_HEADING = "# A project of memscope-mcp. You may edit it; a change shows at the next use.\n"
_REMOVED = "# removed by memscope-mcp"
_REMOVED_HEADER = re.compile(rf"(?m)^[ \t]*\[.*\][ \t]*{_REMOVED}\n*")
_BARE_KEY = re.compile(r"[A-Za-z0-9_-]+")


def rewritten(text: str, before: Contents, after: Contents) -> str:
    """Return the text that holds `after`, given the one that holds `before`.

    New entries are appended as text, since tomlkit takes about a millisecond for each entry that it reads or adds.
    """
    kept = Contents(_only(after.names, before.names), _only(after.patches, before.patches), after.types, after.builds)
    if kept != before or not (before.names or before.patches):
        text = _edited(text if text.strip() else _HEADING, before, kept)
    added = [_entry_text("names", entry) for entry in after.names.values() if entry.name not in before.names]
    added += [_entry_text("patches", entry) for entry in after.patches.values() if entry.name not in before.patches]
    return "\n".join([text.rstrip("\n") + "\n", *added])


def _only(entries: dict[str, Any], names: Mapping[str, Any]) -> dict[str, Any]:
    return {name: entry for name, entry in entries.items() if name in names}


def _entry_text(section: str, entry: Name | Patch) -> str:
    key = entry.name if _BARE_KEY.fullmatch(entry.name) else f'"{entry.name}"'
    lines = [f"{field} = {tomlkit.item(value).as_string()}\n" for field, value in _fields(entry).items()]
    return f"[{section}.{key}]\n{''.join(lines)}"


def _edited(text: str, before: Contents, after: Contents) -> str:
    """Return the text with every change but new entries."""
    document = tomlkit.parse(text)
    document.setdefault("version", VERSION)
    if after.builds != before.builds:
        _update(document.setdefault("builds", tomlkit.table()), before.builds, after.builds)
    if after.types != before.types:
        _update_types(document, before.types, after.types)
    _update_entries(document.get("names"), before.names, after.names)
    _update_entries(document.get("patches"), before.patches, after.patches)
    return _REMOVED_HEADER.sub("", tomlkit.dumps(document))


def _update(table: Any, before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
    for key in before.keys() - after.keys():
        del table[key]
    for key, value in after.items():
        if before.get(key) != value:
            table[key] = value


def _update_types(document: Any, before: tuple[str, ...], after: tuple[str, ...]) -> None:
    """Drop the texts that have gone, and add the new ones at the end."""
    tables = document.setdefault("types", tomlkit.aot())
    kept = 0
    for text in before:
        if after[kept : kept + 1] == (text,):
            kept += 1
        else:
            del tables[kept]
    for text in after[kept:]:
        # TOML drops a line break at the start of a long string.
        is_long = "\n" in text and "\r" not in text and not text.startswith("\n")
        tables.append(_new_table(tables, {"text": tomlkit.string(text, multiline=is_long)}))


def _update_entries(tables: Any, before: Mapping[str, Name | Patch], after: Mapping[str, Name | Patch]) -> None:
    for name, entry in before.items():
        if name not in after:
            _remove(tables, name)
        elif entry != after[name]:
            _update(tables[name], tables[name].unwrap(), _fields(after[name]))


def _remove(tables: Any, name: str) -> None:
    """To tomlkit, a comment above the next entry is a part of this one. So only its keys and its header go."""
    table = tables[name]
    if isinstance(table, Table) and not table.is_super_table() and table.display_name:
        _update(table, table.unwrap(), {})
        table.comment(_REMOVED)
    else:
        del tables[name]


def _new_table(holder: Any, fields: dict[str, Any]) -> Any:
    """Return a table that ends in a blank line, which parts it from whichever section follows."""
    if not isinstance(holder, AoT):
        return fields
    table = tomlkit.table()
    table.update(fields)
    return table.add(tomlkit.nl())


def _fields(entry: Name | Patch) -> dict[str, Any]:
    where, builds, run = entry.place
    fields: dict[str, Any] = {"expression": where} if isinstance(where, str) else where._asdict()
    if isinstance(entry, Name):
        fields |= {"type": entry.type, "count": entry.count, "bit_offset": entry.bit_offset, "bits": entry.bits}
    else:
        fields |= {"writes": byte_string(entry.writes), "expects": byte_string(entry.expects)}
        fields["links"] = tomlkit.array().multiline(True)
        for link in entry.links:
            row = {**link._asdict(), "to": link.to.text, "builds": dict(link.to.builds)}
            table = tomlkit.inline_table()
            table.update({key: value for key, value in row.items() if value})
            fields["links"].append(table)
    own_builds = tomlkit.inline_table()
    own_builds.update(builds)
    fields |= {"description": entry.description, "builds": own_builds, "run": run}
    return {key: value for key, value in fields.items() if value}
