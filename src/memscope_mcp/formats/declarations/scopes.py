"""Looks a name up from the namespace or the class that it stands in."""

from collections.abc import Iterator

from memscope_mcp.errors import Code
from memscope_mcp.formats.declarations.syntax import Declarations, Definition, Record, Reference, within
from memscope_mcp.formats.declarations.tokens import refusal

_MAX_CLASSES = 256  # in which one name is looked for


def full_names(declared: Declarations, name: str, scope: str) -> Iterator[str]:
    """Yield the full names that a name may mean, from the innermost scope and its bases outwards."""
    while scope and not name.startswith("::"):
        classes = [scope]
        for holder in classes:
            yield within(holder, name)
            if isinstance(record := declared.types.get(holder), Record):
                outer = holder.rpartition("::")[0]
                bases = [full for base in record.bases for full in (within(outer, base.name), base.name)]
                classes += [base for base in dict.fromkeys(bases) if base not in classes]
                if len(classes) > _MAX_CLASSES:
                    raise refusal(record.line, f"a class may have {_MAX_CLASSES} bases at most.", Code.LIMIT_EXCEEDED)
        scope = scope.rpartition("::")[0]
    yield name.removeprefix("::")


def definition_of(declared: Declarations, reference: Reference) -> Definition | None:
    """Return the declaration that a name means. With a tag, a structure comes before a typedef of its name."""
    types = declared.types
    names = [*full_names(declared, reference.name, reference.scope), declared.short_names.get(reference.name)]
    for name in names:
        if name in types:
            return types.get(f"struct {name}", types[name]) if reference.tag else types[name]
    return None
