"""The loader's table from `api-ms-win-*` names to real modules, as Windows 10 and later lay it out."""

from memscope_mcp.formats.image import Image

MAX_SIZE = 4 << 20
_VERSION = 6


def find_host(table: Image, api_set: str, importer: str) -> str | None:
    version, size, count, entries = table.record("<II4xII", 0)
    if version != _VERSION:
        return None
    data = table.bytes_at(0, size)

    def text(offset: int, length: int) -> str:
        return data[offset : offset + length].decode("utf-16-le", errors="replace").lower()

    wanted = api_set.lower().rpartition("-")[0]  # the loader ignores the last number of the version
    for name, compared_length, values, value_count in table.table("<4xI4xIII", entries, count):
        if text(name, compared_length) == wanted:
            rows = table.table("<4xIIII", values, value_count)
            hosts = {text(*row[:2]): text(*row[2:]) for row in rows}
            return hosts.get(importer.lower(), hosts.get("")) or None
    return None
