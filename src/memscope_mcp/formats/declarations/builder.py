"""Makes the types of declarations, each when it is first wanted, so that their order does not matter."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Literal, cast

from memscope_mcp.errors import Code, MemscopeError, quoted, suggestion
from memscope_mcp.formats.declarations.abi import NUMBER_WORDS, VECTORS, Abi
from memscope_mcp.formats.declarations.expressions import Cast, Number, Piece, evaluate, fitting
from memscope_mcp.formats.declarations.foreign import ForeignShapes
from memscope_mcp.formats.declarations.layouts import MAX_ALIGNMENT, Plan, Shape, Slot
from memscope_mcp.formats.declarations.parser import TAGS, Parser
from memscope_mcp.formats.declarations.records import MAX_SIZE, shape_of_record
from memscope_mcp.formats.declarations.scopes import definition_of, full_names
from memscope_mcp.formats.declarations.syntax import (
    Alias,
    ArrayOf,
    Attributes,
    Constant,
    Declarations,
    Definition,
    Enumeration,
    Expression,
    Field,
    Function,
    PointerTo,
    Record,
    Reference,
    Written,
)
from memscope_mcp.formats.declarations.tokens import Cursor, Token, refusal, spelled
from memscope_mcp.values.layout import field_named
from memscope_mcp.values.model import (
    Array,
    Enum,
    Incomplete,
    Opaque,
    Pointer,
    Structure,
    Type,
    Typedef,
    base_type,
    name_of,
    underlying,
)
from memscope_mcp.values.types import Scalar

MAX_DEPTH = 48  # of types within types, which stays below what the model's readers follow


class _Progress(threading.local):
    def __init__(self) -> None:
        self.unfinished: list[Definition | Constant] = []
        self.check: Callable[[], None] = lambda: None


class Builder:
    """`outside` gives a type that is not declared here, or raises. Any thread may use it."""

    def __init__(self, declarations: Declarations, abi: Abi, outside: Callable[[str], Type]) -> None:
        self._declared = declarations
        self._abi = abi
        self._outside = outside
        self._foreign = ForeignShapes(abi)
        self._shapes: dict[Definition, Shape] = {}
        self._given: dict[str, Shape] = {}
        self._values: dict[Enumeration, dict[str, Number]] = {}
        self._constants: dict[Constant, Number] = {}
        self._behind_pointers: list[Written] = []
        self._progress = _Progress()

    def type_of(self, written: Written | Alias) -> Type:
        """Return a type, which unlike a field's may be `void`, a function, or one that is not defined."""
        if isinstance(written, Alias) and not written.attributes.alignments:
            with self._working_on(written):
                return Typedef(written.name, self.type_of(written.type))
        if isinstance(written, Function):
            return Opaque(f"{_spelling(written.result)} ({written.parameters})", kind="function")
        if not isinstance(written, Reference):
            return self._shape(written).type
        if definition := definition_of(self._declared, written):
            return self.type_of(definition)
        with suppress(MemscopeError):
            return self._undeclared(written)
        kind = cast(Literal["struct", "union", "class", "enum"], written.tag or "struct")
        return Incomplete(written.name, kind, lambda _: self._completed(written))

    @contextmanager
    def stoppable(self, check: Callable[[], None]) -> Iterator[None]:
        """Let `check` stop this thread's work for a while, by raising."""
        earlier, self._progress.check = self._progress.check, check
        try:
            yield
        finally:
            self._progress.check = earlier

    def verify(self, assertions: Sequence[Expression]) -> None:
        """Raise if an assertion is false, or if one of the pointers so far leads to an array that cannot be made."""
        for assertion in assertions:
            if not self._number(assertion).value:
                shown, bits = quoted(spelled(assertion.tokens), 200), 8 * self._abi.pointer_size
                raise refusal(assertion.line, f"{shown} is false in this {bits}-bit program.")
        while self._behind_pointers:
            if not isinstance(target := self._behind_pointers.pop(), Reference):
                self.type_of(target)

    # Types that are not declared here

    def _undeclared(self, reference: Reference) -> Type:
        if found := self._abi.type_named(reference.name):
            return found
        if " " in reference.name and reference.name.split()[0] in NUMBER_WORDS:
            raise MemscopeError(Code.UNKNOWN_TYPE, f"{quoted(reference.name)} is no type of C's.")
        *inner, name = full_names(self._declared, reference.name, reference.scope)
        for full_name in inner:
            with suppress(MemscopeError):
                return self._outside(full_name)
        return self._outside(f"{reference.tag} {name}".strip())

    def _completed(self, reference: Reference) -> Structure | Enum | None:
        try:
            found = underlying(self._undeclared(reference))
        except MemscopeError as error:
            if error.error is Code.AMBIGUOUS_TYPE:
                raise
            return None
        return found if isinstance(found, Structure | Enum) else None

    @property
    def _unfinished(self) -> list[Definition | Constant]:
        return self._progress.unfinished

    @contextmanager
    def _working_on(self, definition: Definition | Constant) -> Iterator[None]:
        if definition in self._unfinished:
            way = [each.name for each in self._unfinished[self._unfinished.index(definition) :] if each.name]
            cause = f"{definition.name} contains itself ({' > '.join([*way, definition.name])}). Is a * missing?"
            raise refusal(definition.line, cause)
        if len(self._unfinished) > MAX_DEPTH:
            raise _too_deep(definition.line)
        self._unfinished.append(definition)
        try:
            yield
        finally:
            self._unfinished.pop()

    # Shapes

    def _shape(self, written: Written | Alias, line: int = 0) -> Shape:
        self._progress.check()
        match written:
            case Reference():
                definition = definition_of(self._declared, written)
                return self._shape(definition, line) if definition else self._shape_of_undeclared(written)
            case PointerTo():
                size = written.size or self._abi.pointer_size
                self._behind_pointers.append(written.target)
                return Shape(Pointer(lambda: self.type_of(written.target), size, written.is_reference), size, size)
            case ArrayOf():
                return self._array(written)
            case Function():
                raise refusal(line, "a function takes no room. Is a * missing?")
        if written not in self._shapes:
            with self._working_on(written):
                self._shapes[written] = shape = self._defined(written)
            if shape.depth > MAX_DEPTH:
                raise _too_deep(written.line)
        return self._shapes[written]

    def _defined(self, definition: Definition) -> Shape:
        if isinstance(definition, Enumeration):
            return self._enum(definition)
        if isinstance(definition, Record):
            return self._record(definition)
        shape = self._shape(definition.type, definition.line)
        shape = shape._replace(type=Typedef(definition.name, shape.type), depth=shape.depth + 1)
        if align := self._alignment(definition.attributes):
            if self._abi.is_msvc and align < shape.align:
                raise refusal(definition.line, "MSVC cannot lower an alignment in a typedef. Use #pragma pack.")
            return shape.least_aligned()._replace(align=align, required=align)
        return shape

    def _shape_of_undeclared(self, reference: Reference) -> Shape:
        if reference.name in self._given:
            return self._given[reference.name]
        try:
            shape = self._foreign.shape_of(self._undeclared(reference))
        except MemscopeError as error:
            if error.error is Code.TARGET_EXITED:
                raise
            near = suggestion(reference.name, self._declared.types) if error.error is Code.UNKNOWN_TYPE else ""
            raise refusal(reference.line, error.detail + near, error.error) from None
        if isinstance(plain := underlying(shape.type), Opaque) and not plain.size:
            raise refusal(reference.line, f"{reference.name} takes no room. Is a * missing?")
        if reference.name in VECTORS:
            shape = shape._replace(align=shape.size, required=shape.size)
        if self._abi.type_named(reference.name):
            self._given[reference.name] = shape = shape.most_aligned()._replace(is_plain=True, is_end_open=False)
        return shape

    def _array(self, written: ArrayOf) -> Shape:
        element = self._shape(written.element, written.line)
        count = self._number(written.length).value if written.length else None
        size = element.size * (count or 0)
        if not 0 <= (count or 0) <= MAX_SIZE or size > MAX_SIZE:
            raise refusal(written.line, f"an array cannot have {count} elements. A type may have 4 GiB at most.")
        if element.depth >= MAX_DEPTH:
            raise _too_deep(written.line)
        if element.size % element.align:
            raise refusal(written.line, "the elements of this array are smaller than their alignment.")
        return element._replace(type=Array(element.type, count), size=size, depth=element.depth + 1)

    def _alignment(self, attributes: Attributes) -> int:
        align = 0
        for expression in attributes.alignments:
            if self._begins_type(Cursor(expression.tokens, expression.line), expression.scope):
                value = self._alignment_in(Cursor(expression.tokens, expression.line), expression.scope)
            else:
                value = self._number(expression).value
            if not 0 <= value <= MAX_ALIGNMENT or value & value - 1:
                raise refusal(expression.line, f"an alignment is a power of two up to {MAX_ALIGNMENT}, not {value}.")
            align = max(align, value)
        return align

    def _record(self, record: Record) -> Shape:
        bases = [self._shape(base) for base in record.bases]
        for base in bases:
            if not isinstance(underlying(base.type), Structure) or record.kind == "union":
                raise refusal(record.line, f"{name_of(base.type)} cannot be a base here. Make it a field.")
        names: set[str] = set()
        for field in record.fields:
            is_method = isinstance(field.type, PointerTo) and isinstance(field.type.target, Function)
            if field.name and field.name in names and not is_method:  # IDA's vtables repeat overloaded names
                raise refusal(field.line, f"there is already a field named {quoted(field.name)}.")
            names.add(field.name)
        slots = [self._slot(field, record) for field in record.fields]
        packed, align = record.attributes.packed, self._alignment(record.attributes)
        plan = Plan(record.line, record.kind == "union", record.pack, packed, align, record.has_virtuals, bases, slots)
        return shape_of_record(record, plan, self._abi)

    def _slot(self, field: Field, record: Record) -> Slot:
        shape, align = self._shape(field.type, field.line), self._alignment(field.attributes)
        bits = self._number(field.bits).value if field.bits else None
        place = self._number(field.place).value if field.place else None
        if place is not None and not 0 <= place < MAX_SIZE:
            raise refusal(field.line, f"an offset must be from 0 to 4 GiB, not {place:#x}.")
        if bits is not None:
            if not self._integer_like(shape) or align or shape.align != self._abi.alignment_of_number(shape.size):
                raise refusal(field.line, "a bit-field needs an integer or an enum, with no alignment of its own.")
            if not bool(field.name) <= bits <= 8 * shape.size:
                raise refusal(field.line, f"a bit-field of this type has 1 to {8 * shape.size} bits, not {bits}.")
        inner = underlying(shape.type)
        if isinstance(inner, Structure) and shape.empties and shape.size == 1 and not record.is_cpp:
            raise refusal(field.line, "an empty structure has one size in C and another in C++. Use char, or nothing.")
        if self._abi.is_msvc and self._asks_for_alignment(field.type):
            shape = shape._replace(required=shape.align, most_required=shape.most_align)
        if field.attributes.has_alignas and align >= shape.align:
            shape = shape.least_aligned()
        return Slot(shape, field.line, bool(field.name), field.attributes.packed, align, bits, place)

    def _asks_for_alignment(self, written: Written | Definition | None) -> bool:
        match written:
            case Reference():
                return self._asks_for_alignment(definition_of(self._declared, written))
            case ArrayOf():
                return self._asks_for_alignment(written.element)
            case Alias():
                return self._asks_for_alignment(written.type)
        return isinstance(written, Record) and bool(written.attributes.alignments)

    def _enum(self, written: Enumeration) -> Shape:
        if written.attributes.alignments:
            raise refusal(written.line, "compilers differ on an enum with an alignment. Give it to the field.")
        like = self._integer_like(self._shape(written.base, written.line)) if written.base else None
        if written.base and not like:
            raise refusal(written.line, "the base of an enum must be an integer.")
        values = self._values.setdefault(written, {})
        last = -1
        for name, expression in written.values.items():
            last = self._number(expression, values).value if expression else last + 1
            values[name] = like._replace(value=last) if like and like.bits >= 32 else fitting(last)
        low, high = (pick((number.value for number in values.values()), default=0) for pick in (min, max))
        if not like and self._abi.is_msvc:
            like = Number(0)
        elif not like:
            widths = (8, 16, 32, 64) if written.attributes.packed else (32, 64)
            needed = max(high.bit_length(), (~low).bit_length() if low < 0 else 0) + (low < 0)
            like = Number(0, next((bits for bits in widths if bits >= needed), 64), low < 0)
        if low < -(1 << like.bits - 1) or high >> like.bits > 0:
            raise refusal(written.line, f"this enum's values need more than {like.bits} bits. Give it a wider base.")
        size, sign = like.bits // 8, "" if like.is_signed else "u"
        base = base_type(f"{sign}int{like.bits}_t", "signed" if like.is_signed else "unsigned", size)
        held = {name: like.holding(number.value).value for name, number in values.items()}
        return Shape(Enum(written.name, cast(Scalar, base), held), size, self._abi.alignment_of_number(size))

    def _integer_like(self, shape: Shape) -> Number | None:
        plain = underlying(shape.type)
        plain = plain.base if isinstance(plain, Enum) else plain
        if not isinstance(plain, Scalar) or plain.kind not in ("integer", "bool"):
            return None
        return Number(0, 8 * plain.size, plain.layout.format[-1].islower())

    # Constants

    def _number(self, expression: Expression, nearest: dict[str, Number] | None = None) -> Number:
        pieces = self._pieces(Cursor(expression.tokens, expression.line), expression.scope, nearest or {})
        return evaluate(pieces, expression.line, 8 * self._abi.long_size)

    def _pieces(self, cursor: Cursor, scope: str, nearest: dict[str, Number]) -> Sequence[Piece]:
        """Replace each name, `sizeof` and cast in an expression by what it comes to."""
        pieces: list[Piece] = []
        size_t = Number(0, 8 * self._abi.pointer_size, False)
        while cursor.text:
            self._progress.check()
            token = cursor.peek()
            if cursor.accept("sizeof"):
                pieces.append(size_t.holding(self._shape_in(cursor.group(), scope).size))
            elif cursor.accept("alignof", "_Alignof"):
                pieces.append(size_t.holding(self._alignment_in(cursor.group(), scope)))
            elif cursor.accept("offsetof", "__builtin_offsetof", "FIELD_OFFSET"):
                pieces.append(size_t.holding(self._offset_in(cursor.group(), scope)))
            elif token.text == "(" and self._begins_type(Cursor([cursor.peek(1), cursor.peek(2)], token.line), scope):
                if not (like := self._integer_like(self._shape_in(cursor.group(), scope))):
                    raise refusal(token.line, "a constant can only be cast to an integer.")
                pieces.append(Cast(like))
            elif token.kind == "name":
                name = cursor.take().text
                while cursor.accept("::"):
                    name += f"::{cursor.take().text}"
                pieces.append(nearest.get(name) or self._constant(name, scope, token))
            else:
                pieces.append(cursor.take())
        return pieces

    def _begins_type(self, cursor: Cursor, scope: str) -> bool:
        word = cursor.text
        if cursor.peek().kind != "name" or cursor.peek(1).text == "::":
            return False
        is_declared = definition_of(self._declared, Reference(word, "", scope, 0))
        return bool(word in TAGS or word == "const" or self._abi.type_named(word) or is_declared)

    def _shape_in(self, cursor: Cursor, scope: str) -> Shape:
        written = Parser(self._abi).type_in(cursor, scope)
        if cursor.text:
            raise cursor.unexpected("')'")
        return self._shape(written, cursor.peek().line)

    def _alignment_in(self, cursor: Cursor, scope: str) -> int:
        line, shape = cursor.peek().line, self._shape_in(cursor, scope)
        if shape.most_align > shape.align:
            cause = f"debug information does not tell the alignment of {name_of(shape.type)}. Write its number."
            raise refusal(line, cause)
        return shape.align

    def _offset_in(self, cursor: Cursor, scope: str) -> int:
        line = cursor.peek().line
        found, offset = self._shape_in(Cursor(cursor.until(","), line), scope).type, 0
        while cursor.accept(",", ".") and isinstance(structure := underlying(found), Structure):
            try:
                field = field_named(structure, cursor.name())
            except MemscopeError as error:
                raise (error if "line" in error.extra else refusal(line, error.detail)) from None
            found, offset = field.type, offset + field.offset
        if cursor.text:
            raise cursor.unexpected("')'")
        return offset

    def _constant(self, name: str, scope: str, token: Token) -> Number:
        if name in ("true", "false"):
            return Number(int(name == "true"))
        constants = self._declared.constants
        found = next((constants[full] for full in full_names(self._declared, name, scope) if full in constants), None)
        if isinstance(found, Constant):
            if found not in self._constants:
                with self._working_on(found):
                    value = self._number(found.value)
                    is_auto = isinstance(found.type, Reference) and found.type.name == "auto"
                    like = value if is_auto else self._integer_like(self._shape(found.type, found.line))
                if not like:
                    raise refusal(token.line, f"{quoted(name)} is not an integer.")
                value = like.holding(value.value)
                self._constants[found] = value if value.bits >= 32 else Number(value.value)
            return self._constants[found]
        if found and found not in self._unfinished:
            self._shape(found)
        if found and (number := self._values.get(found, {}).get(name.rpartition("::")[2])):
            return number
        raise refusal(token.line, f"{quoted(name)} is no known constant. Give it a #define, or write its number.")


def _spelling(written: Written) -> str:
    match written:
        case PointerTo():
            return f"{_spelling(written.target)} *".replace("* *", "**")
        case ArrayOf():
            return f"{_spelling(written.element)}[]"
        case Function():
            return f"{_spelling(written.result)} ({written.parameters})"
    return written.name


def _too_deep(line: int) -> MemscopeError:
    return refusal(line, f"types are nested more than {MAX_DEPTH} deep.", Code.LIMIT_EXCEEDED)
