"""Types as rows, for `findTypes` and `getType`."""

from typing import Any

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.program import Program
from memscope_mcp.program.types.catalog import Named
from memscope_mcp.values.layout import Field, fields_of, span_of, statics_of
from memscope_mcp.values.model import (
    MAX_NESTING,
    Array,
    Character,
    Enum,
    Incomplete,
    Opaque,
    Pointer,
    Static,
    Structure,
    Type,
    Typedef,
    WideNumber,
    name_of,
    size_of,
    underlying,
    without_typedefs,
)
from memscope_mcp.values.types import Bytes, Composite, Scalar, Text, builtin_type


def summary_of(found: Named) -> dict[str, Any]:
    """Return `{name, kind, size}`. What has no known size, such as a function, has none."""
    return {"name": found.full_name, "kind": _kind_of(found.type), "size": _size_of(found.type)}


def description_of(program: Program, found: Named) -> dict[str, Any]:
    """Return the summary, with all that the type is made of."""
    parts = _Parts(program, found.module)
    row = summary_of(found) | parts.of(underlying(found.type), 0)
    if isinstance(found.type, Typedef) and row["kind"] == "typedef":
        row["type"] = parts.name(found.type.target)
    return row


class _Parts:
    def __init__(self, program: Program, module: str) -> None:
        self._program = program
        self._module = module

    def of(self, plain: Type, nesting: int) -> dict[str, Any]:
        match plain:
            case Structure():
                return self._structure(plain, nesting)
            case Enum():
                return {"values": dict(plain.values), "where": plain.where or None}
            case Array():
                return {"element": self.name(plain.element), "count": plain.count}
            case Pointer():
                return {"target": self.name(plain.target)}
            case Composite():
                names, size = plain.fields, plain.element.size
                fields = [Field(name, plain.element, index * size) for index, name in enumerate(names)]
                return {"fields": [self._field(field, "", nesting) for field in fields] or None}
        return {}

    def name(self, found: Type) -> str:
        """Return a name to read it by. A plain `char` means the built-in type of 16 bits, so it gets its module."""
        name = name_of(found)
        builtin = builtin_type(name, self._program.types.pointer)
        if not builtin or not self._module or builtin == found:
            return name
        plain = without_typedefs(found)
        is_same = isinstance(plain, Scalar) and isinstance(builtin, Scalar) and plain.dtype == builtin.dtype
        return name if is_same else f"{self._module}!{name}"

    def _structure(self, structure: Structure, nesting: int) -> dict[str, Any]:
        body = structure.body
        fields = [self._field(field, structure.name, nesting) for field in fields_of(structure).values()]
        bases = [
            {"name": name_of(base.type), **({"offset": base.offset} if type(base.offset) is int else {"virtual": True})}
            for base in body.bases
        ]
        arguments = [each if isinstance(each, int) else self.name(each) for each in body.template_arguments]
        return {
            "fields": fields + [self._static(static) for static in statics_of(structure).values()],
            "bases": bases or None,
            "template_arguments": arguments or None,
            "where": structure.where or None,
        }

    def _field(self, field: Field, outermost: str, nesting: int) -> dict[str, Any]:
        row: dict[str, Any] = {"name": field.name, "type": self.name(field.type)}
        if field.virtual_bases:
            row |= {"virtual": True, "offset_in_base": field.offset}
        else:
            row["offset"] = field.offset
        if field.bits:
            row |= {"bit_offset": field.bit_offset, "bits": field.bits, "size": span_of(field)}
        else:
            row["size"] = _size_of(field.type)
        if field.owner != outermost:
            row["base"] = field.owner
        inner = field.type
        while isinstance(inner, Array):
            inner = inner.element
        if isinstance(inner, Structure | Enum) and not inner.name and nesting < MAX_NESTING:
            # A type without a name cannot be asked for, so it is described in place.
            row |= {key: part for key, part in self.of(inner, nesting + 1).items() if key in ("fields", "values")}
        return row

    def _static(self, static: Static) -> dict[str, Any]:
        row = {"name": static.name, "type": self.name(static.type), "static": True, "value": static.constant}
        try:
            address = static.locate()
        except MemscopeError as error:
            return row | {"problem": error.detail}
        if address is not None:
            row |= {"address": address, "at": self._program.symbols.describe(address)}
        return row


def _kind_of(found: Type) -> str:
    """The typedef in `typedef struct {...} X` is how C names a structure, so it counts as one."""
    if isinstance(found, Typedef):
        target = found.target
        is_its_name = isinstance(target, Structure | Enum | Incomplete) and target.name in ("", found.name)
        return _kind_of(target) if is_its_name else "typedef"
    match found:
        case Character():
            return "char"
        case Structure() | Incomplete() | Opaque() | Scalar():
            return found.kind
        case WideNumber():
            return "float" if found.encoding in ("float", "x87") else "integer"
        case Pointer():
            return "reference" if found.is_reference else "pointer"
    return {Enum: "enum", Array: "array", Composite: "struct", Text: "text", Bytes: "bytes"}[type(found)]


def _size_of(found: Type) -> int | None:
    try:
        plain = underlying(found)
        return None if isinstance(plain, Opaque) and not plain.size else size_of(plain)
    except MemscopeError as error:
        if error.error in (Code.UNKNOWN_TYPE, Code.AMBIGUOUS_TYPE):
            return None
        raise
