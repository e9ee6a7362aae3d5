"""Finds types by a glob."""

import re
from collections.abc import Callable, Iterator
from fnmatch import translate

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.types.catalog import NO_TYPES_HINT, Catalog, Named

_PATTERN = re.compile(r"(?:([^<>!]+)!)?\s*(?:(?:struct|union|class|enum)\s+)?(.*)", re.DOTALL)


def types_matching(catalog: Catalog, glob: str, note: Callable[[str], None]) -> Iterator[Named]:
    """Yield the types that `name` or `module!name` fits in any case, by module and then by name.

    A module's debug information is not read until its turn. `note` is told what could not be searched. A plugin tells
    types of one name apart by what follows an `@`, and a glob need not fit that part.
    """
    parts = _PATTERN.fullmatch(glob.strip())
    assert parts
    holder, fits = (parts[1] or "*").strip(), _matcher(parts[2] or "*")
    is_one_module = not any(wildcard in holder for wildcard in "*?")
    for label in [holder] if is_one_module else catalog.labels(_matcher(holder)):
        try:
            names = {name for source in catalog.sources_named(label) for name in source.names()}
            find = catalog.finder(label)
            for name in sorted(name for name in names if fits(name) or fits(name.partition("@")[0])):
                yield from find(name)
            failures = catalog.failures_in(label)
        except MemscopeError as error:
            if is_one_module or error.error is Code.TARGET_EXITED:
                raise
            if error.error is not Code.NOT_FOUND:  # as for a plugin whose runtime this program does not have
                note(error.detail)
            continue
        if is_one_module and not names:
            if failures:
                raise failures[0].recoded(failures[0].error)
            raise MemscopeError(Code.NOT_FOUND, f"{catalog.label_of(label)} has no types.", hint=NO_TYPES_HINT)
        for failure in failures:
            if failure.error is not Code.NOT_FOUND:
                note(failure.detail)


def _matcher(glob: str) -> Callable[[str], object]:
    return re.compile(translate(glob.replace("[", "[[]")), re.IGNORECASE).match
