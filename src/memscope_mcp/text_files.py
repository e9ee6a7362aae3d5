"""Reads a text file as a user's editor has saved it."""

import re
from pathlib import Path

from memscope_mcp.errors import Code, MemscopeError

_WITHOUT_A_MARK = ("utf-8", "windows-1252")
_ENCODINGS = (*_WITHOUT_A_MARK, "utf-16le", "utf-16be")


def read_text_file(path: Path) -> str:
    """Return the text of a file, with plain line feeds, or raise READ_FAILED."""
    from bs4.dammit import UnicodeDammit  # start-up need not wait for it

    try:
        data = path.read_bytes()
    except OSError as error:
        raise MemscopeError(Code.READ_FAILED, f"Cannot read {path}: {error.strerror}.") from None
    if not data:
        return ""  # the decoder would log a failure
    decoded = UnicodeDammit(data, user_encodings=_WITHOUT_A_MARK)
    text = decoded.unicode_markup or ""
    if text and (
        decoded.contains_replacement_characters or decoded.original_encoding not in _ENCODINGS or "\0" in text[:4]
    ):
        detail = f"{path} is not text in UTF-8, UTF-16 with a byte-order mark, or Windows-1252. Save it as UTF-8."
        raise MemscopeError(Code.READ_FAILED, detail)
    return re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff").removesuffix("\x1a"))
