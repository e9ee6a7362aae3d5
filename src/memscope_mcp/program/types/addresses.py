"""Follows address expressions that have fields, indices or casts, such as `game!world->players[2].health`."""

from contextlib import suppress
from typing import NamedTuple

from memscope_mcp.address import OPERATORS, ReadPointer, Reference, Step, Symbol, TypedStep, checked, hex_address, parse
from memscope_mcp.errors import Code, MemscopeError, quoted
from memscope_mcp.program.program import Program
from memscope_mcp.program.saved_names import Definition
from memscope_mcp.program.types.containers.contents import Contents, Held, Run
from memscope_mcp.program.types.reader import ObjectReader
from memscope_mcp.program.types.real_classes import bases_of, real_object, vtable_at
from memscope_mcp.program.types.shapes import type_of_definition
from memscope_mcp.program.types.variables import split_variable, type_of_symbol, why_untyped
from memscope_mcp.program.types.views import contents_of
from memscope_mcp.values.layout import field_named, fields_of, statics_of
from memscope_mcp.values.model import (
    Array,
    Elements,
    Enum,
    Object,
    Pointer,
    Static,
    Structure,
    Type,
    name_of,
    pointer_to,
    size_of,
    underlying,
)
from memscope_mcp.values.types import Scalar

_SHOWN = 200  # characters of an expression in a message
_MAX_REFERENCES = 64  # names that refer to each other in a row


class Place(NamedTuple):
    """Where a part of an expression has led."""

    address: int
    type: Type | None = None  # of what lies there
    symbol: Symbol | None = None  # its type is looked up only when it is needed
    is_pointee: bool = False  # it is written as a pointer's value, as after a cast, and so takes `->` and an index
    is_exact: bool = False  # a cast or its being a member settles its type, which RTTI does not overrule
    is_open: bool = False  # a pointer led to it, so it may be a base, or be longer than its type says
    bits: int = 0
    bit_offset: int = 0
    name: str = ""  # of a bit-field
    whole: "Place | None" = None  # the outermost object that it is a field or an element of

    def whole_address(self) -> int:
        """Return the address, or raise `INVALID_ADDRESS` for a bit-field, which has none."""
        if self.bits:
            raise _invalid(
                f"{quoted(self.name)} is a bit-field, which has no address of its own: it has {self.bits} bits, from "
                f"bit {self.bit_offset} of the byte at {hex_address(self.address)}. "
                "readValue and writeValue take it when they are given no type."
            )
        return self.address


def locate(program: Program, expression: str | int) -> Place:
    """Return where an expression leads, with the type that it has there, if any. RTTI chooses the real class."""
    walk = Walk(program, program.read_pointer)
    try:
        steps: list[Step] = [expression] if isinstance(expression, int) else parse(expression, program)
    except MemscopeError as error:
        if error.error is not Code.MODULE_NOT_FOUND:
            raise
        program.loaded.expect_changes()
        steps = parse(str(expression), program)
    place = walk.take(steps)
    program.check_address(checked(place.address))
    return walk.real(walk.typed(place))


def field_type(program: Program, expression: str | int) -> Type | None:
    """Return the type of an expression that ends in a field, an element or a cast. A bare symbol has none here."""
    if isinstance(expression, int):
        return None
    steps = parse(expression, program)
    last = steps[-1]
    is_typed = isinstance(last, TypedStep | Reference) or (isinstance(last, Symbol) and last.address is None)
    return Walk(program, program.read_pointer).take(steps).type if is_typed else None


def object_at(program: Program, expression: str | int) -> Object:
    """Return the object that an expression stands for, or raise `UNKNOWN_TYPE` if it has no type of its own."""
    return object_in(program, locate(program, expression), expression)


def object_in(program: Program, place: Place, expression: str | int) -> Object:
    """Like `object_at`, for an expression that has been located."""
    if place.type is None:
        text = hex_address(expression) if isinstance(expression, int) else expression
        detail = f"{quoted(text, _SHOWN)} has no type of its own. {why_untyped(program, place.address, place.symbol)}"
        raise MemscopeError(Code.UNKNOWN_TYPE, detail, hint="Name a type, which defineTypes can declare.")
    return Object(place.type, place.address, bits=place.bits, bit_offset=place.bit_offset)


class Walk:
    """Takes the steps of one expression. Each pointer on the way is read with `read_pointer`, so a freeze sees it."""

    def __init__(self, program: Program, read_pointer: ReadPointer) -> None:
        self._program = program
        self._read_pointer = read_pointer
        self._names: dict[str, Place | None] = {}  # where each has led; None while it is being followed

    def take(self, steps: list[Step]) -> Place:
        stack: list[Place] = []
        for step in steps:
            if isinstance(step, int):
                stack.append(Place(step))
            elif isinstance(step, Symbol):
                stack.append(self._symbol(step))
            elif isinstance(step, Reference):
                stack.append(self._names.get(step.name) or self.follow(step.name))
            elif isinstance(step, TypedStep):
                stack.append(self._typed_step(stack.pop(), step))
            elif step == "negate":
                stack.append(Place(-stack.pop().whole_address()))
            elif step == "read":
                stack.append(self._read(stack.pop()))
            else:
                right, left = stack.pop().whole_address(), stack.pop().whole_address()
                stack.append(Place(OPERATORS[step](left, right)))
        return stack.pop()

    def follow(self, name: str, definition: Definition | None = None) -> Place:
        """Return where `$name` leads, by its saved definition or by one that is to be tried."""
        under_way = [f"${other}" for other, place in self._names.items() if place is None]
        if name in self._names:
            circle = " -> ".join([*under_way[under_way.index(f"${name}") :], f"${name}"])
            raise _invalid(f"Names refer to each other in a circle: {circle}.")
        if len(under_way) >= _MAX_REFERENCES:
            raise _invalid(f"{under_way[0]} leads through more than {_MAX_REFERENCES} other names.")
        self._names[name] = None
        definition = definition or self._program.saved.definition_of(name)
        place = self.take(definition.steps)
        if found := type_of_definition(self._program, definition):
            # A structure takes both `.` and `->`, as does a variable that is reached by its address.
            place = Place(place.whole_address(), found, is_pointee=isinstance(underlying(found), Structure))
        if definition.bits:
            byte, bit = divmod(definition.bit_offset, 8)
            place = Place(place.address + byte, place.type, bits=definition.bits, bit_offset=bit, name=f"${name}")
        self._names[name] = place
        return place

    def typed(self, place: Place) -> Place:
        """Give a place the type of its symbol, or else that of the variable or the object that starts there."""
        if place.type:
            return place
        if place.symbol:
            return place._replace(type=type_of_symbol(self._program, place.symbol))
        variable = self._program.types.catalog.variable_at(checked(place.address))
        real = real_object(self._program, place.address, None)
        if variable and variable.address == place.address:
            return place._replace(type=variable.type, is_pointee=isinstance(underlying(variable.type), Structure))
        if real and real.address is not None:
            return Place(real.address, real.type, is_pointee=True, is_open=True)
        return place

    def real(self, place: Place) -> Place:
        """Return the whole object that a pointer has led into, if that is of another class than the pointer says."""
        if place.type and place.is_open and not place.is_exact and not place.bits:
            real = real_object(self._program, place.address, place.type)
            if real and real.address is not None:
                return place._replace(address=real.address, type=real.type)
        return place

    def _symbol(self, symbol: Symbol) -> Place:
        if symbol.address is not None:
            return Place(symbol.address, symbol=symbol)
        variable, field_names = split_variable(self._program, symbol)
        place, text = Place(variable.address, variable.type), f"{symbol.module}!{variable.name}"
        for name in field_names:
            place = self._typed_step(place, TypedStep(".", text, name))
            text += f".{name}"
        return place

    def _read(self, place: Place) -> Place:
        """Take a `[...]`, which keeps the type that a pointer points to."""
        address = self._read_pointer(checked(place.whole_address()))
        found = place.type
        if place.symbol:
            with suppress(MemscopeError):  # damaged debug information must not stand in the way of a cast
                found = self.typed(place).type
        if found and isinstance(plain := underlying(found), Pointer):
            return Place(address, plain.target, is_pointee=True, is_open=True)
        return Place(address)

    def _typed_step(self, place: Place, step: TypedStep) -> Place:
        checked(place.whole_address())
        if step.kind == "&":
            return (self.typed(place) if place.symbol else place)._replace(is_pointee=True)
        if step.kind == "cast":
            return self._cast(place, step)
        place = self.typed(place)
        if place.is_pointee and not place.address:
            raise _null(step.operand)
        if place.type is None:
            cause = why_untyped(self._program, place.address, place.symbol)
            way_out = f"Give it one with a cast, as in ((Player*){step.operand[:_SHOWN]})->health."
            if step.kind == "*":
                way_out = f"The pointer that lies there is [{step.operand[:_SHOWN]}]."
            raise _invalid(f"{quoted(step.operand, _SHOWN)} has no known type. {cause} {way_out}")
        if isinstance(plain := underlying(place.type), Pointer) and plain.is_reference:
            place = self._target(place, plain, step.operand)
        if step.kind == "index":
            return self._element(place, step)
        if step.kind == ".":
            return self._member(place, step)
        place = self._dereferenced(place, step)
        return place if step.kind == "*" else self._member(place, step)

    def _dereferenced(self, place: Place, step: TypedStep) -> Place:
        plain = _plain(place)
        if place.is_pointee and (step.kind == "*" or not isinstance(plain, Pointer | Array)):
            return place._replace(is_pointee=False)
        if isinstance(plain, Pointer):
            return self._target(place, plain, step.operand)
        if isinstance(plain, Array):
            return Place(place.address, plain.element, whole=place.whole or place)
        if isinstance(held := self._contents(place), Held) and held.pointer.address is not None:
            return self._dereferenced(Place(held.pointer.address, held.pointer.type), step)
        advice = f" Write {step.operand[:_SHOWN]}.{step.name}." if isinstance(plain, Structure) and step.name else ""
        raise _invalid(f"{_described(place, step)}, which is no pointer.{advice}")

    def _target(self, place: Place, pointer: Pointer, text: str) -> Place:
        if pointer.size == self._program.arch.pointer_size:
            address = self._read_pointer(place.address)
        else:
            address = int.from_bytes(self._program.read(place.address, pointer.size), "little")
        if not address:
            raise _null(text)
        return Place(address, pointer.target, is_open=True)

    def _element(self, place: Place, step: TypedStep) -> Place:
        plain, index = _plain(place), step.number
        if elements := self._own_elements(place, step):
            if not 0 <= index < elements.length:
                length = elements.length
                raise _invalid(f"{quoted(step.operand, _SHOWN)} has {length} elements, so there is no [{index}].")
            first = Place(elements.address, elements.type)
        elif place.is_pointee and place.type:
            first = place
        elif isinstance(plain, Pointer):
            first = self._target(place, plain, step.operand)
        elif isinstance(plain, Array):
            # In old C, an array of one at the end of an allocation stands for any number.
            count = None if plain.count == 1 and place.is_open else plain.count
            if index < 0 or (count and index >= count):
                bounds = f"from 0 to {count - 1}" if count else "from 0"
                raise _invalid(f"{_described(place, step)}, whose indices run {bounds}, so there is no [{index}].")
            first = Place(place.address, plain.element, whole=place.whole or place)
        elif isinstance(run := self._contents(place), Run) and run.start_field is not None:
            if not 0 <= index < run.length:
                raise _invalid(f"{quoted(step.operand, _SHOWN)} has {run.length} elements, so there is no [{index}].")
            start = pointer_to(run.element, self._program.arch.pointer_size)
            first = self._target(Place(run.start_field), start, step.operand)._replace(is_open=False)
        else:
            raise _invalid(f"{_described(place, step)}, which is neither an array nor a pointer.")
        if not index:
            return first._replace(is_pointee=False)
        if not (size := size_of(_plain(first))):
            raise _invalid(f"{_described(place, step)}, whose elements have no size. Cast it to another pointer.")
        return Place(first.address + index * size, first.type, whole=first.whole)

    def _own_elements(self, place: Place, step: TypedStep) -> Elements | None:
        """Return the elements of an object that says itself where they are, as a managed array does."""
        plain = _plain(place)
        is_reference = isinstance(plain, Pointer) and plain.view and not place.is_pointee
        if isinstance(plain, Pointer) and is_reference:
            place = self.real(self._target(place, plain, step.operand))
            plain = _plain(place)
        if isinstance(plain, Structure) and plain.elements:
            return plain.elements(ObjectReader(self._program), Object(plain, place.address), self._read_pointer)
        if is_reference:
            raise MemscopeError(Code.READ_ERROR, f"{quoted(step.operand, _SHOWN)} leads to no array or list.")
        return None

    def _contents(self, place: Place) -> Contents | None:
        return contents_of(ObjectReader(self._program), Object(_plain(place), place.address))

    def _member(self, place: Place, step: TypedStep) -> Place:
        """Return a field or a static member. The real class comes first, unless the user has chosen the type."""
        real = self.real(place._replace(is_exact=False))
        for holder in (place, real) if place.is_exact else (real, place):
            if isinstance(plain := _plain(holder), Structure):
                if step.name in fields_of(plain):
                    return self._field(holder, plain, step)
                if static := statics_of(plain).get(step.name):
                    return _static(static)
        plain = _plain(real)
        if isinstance(plain, Structure):
            return self._field(real, plain, step)  # which may yet be `Base::name`
        size_of(plain)  # raises for a type that is only declared
        advice = ""
        if isinstance(plain, Pointer) and step.kind == ".":
            advice = f" Write {step.operand[:_SHOWN]}->{step.name}."
        elif isinstance(plain, Pointer | Array):
            advice = f" Name an element, as in {step.operand[:_SHOWN]}[0]."
        if step.kind == "->":
            raise _invalid(f"{quoted(step.operand, _SHOWN)} points to {name_of(plain)}, which has no fields.{advice}")
        raise _invalid(f"{_described(place, step)}, which has no fields.{advice}")

    def _field(self, place: Place, structure: Structure, step: TypedStep) -> Place:
        try:
            field = field_named(structure, step.name)
        except MemscopeError as error:
            if error.error is not Code.NOT_FOUND:
                raise
            vtable = vtable_at(self._program, place.address) if place.is_open else None
            is_unknown = vtable and vtable.name != structure.name and not place.is_exact
            remark = (
                f" Its RTTI says {vtable.name}, which is not among the known types." if vtable and is_unknown else ""
            )
            raise _invalid(error.detail + remark) from None
        address, plain = field.address_in(place.address, self._program.read), underlying(field.type)
        if field.bits:
            return Place(address, field.type, bits=field.bits, bit_offset=field.bit_offset, name=field.name)
        if isinstance(plain, Pointer) and plain.is_reference:
            return self._target(Place(address), plain, f"{step.operand}{step.kind}{step.name}")
        is_open = place.is_open and isinstance(plain, Array | Structure)
        if is_open:
            is_open = all(other.offset <= field.offset for other in fields_of(structure).values())
        return Place(address, field.type, is_open=is_open, is_exact=True, whole=place.whole or place)

    def _cast(self, place: Place, step: TypedStep) -> Place:
        """Give an address a type. As in C, a cast of a field that is a pointer is about what it points to."""
        wanted = underlying(self._program.types.named(step.name))
        if not isinstance(wanted, Pointer):
            raise _invalid(f"{quoted(step.name)} is no pointer, so an address cannot be cast to it.")
        if place.symbol:
            place = self.typed(place)
        if place.type and not place.is_pointee:
            plain = _plain(place)
            if isinstance(plain, Pointer) and not place.symbol:
                place = self._target(place, plain, step.operand)
            elif isinstance(plain, Pointer | Scalar | Enum) and plain.size == wanted.size:
                cast, operand = f"({step.name})", step.operand[:_SHOWN]
                raise _invalid(
                    f"{_described(place, step)}, so the cast could mean two things. Write {cast}[{operand}] for the "
                    f"address that it holds, or {cast}&{operand} for its own."
                )
        address = place.address + self._shift(place, underlying(wanted.target), step)
        return Place(address, wanted.target, is_pointee=True, is_exact=True, is_open=True)

    def _shift(self, place: Place, wanted: Type, step: TypedStep) -> int:
        """Return how far a cast between a class and its base moves the address."""
        if not place.type or not place.address or not isinstance(wanted, Structure):
            return 0
        if not isinstance(given := _plain(place), Structure) or given.name == wanted.name:
            return 0
        for holder in (place, self.real(place._replace(is_exact=False))):
            if isinstance(plain := _plain(holder), Structure):
                parts = [(plain, 0), *bases_of(self._program, plain, holder.address)]
                if offsets := {offset for part, offset in parts if part.name == wanted.name}:
                    return holder.address + _only(offsets, plain, wanted) - place.address
        if offsets := {offset for base, offset in bases_of(self._program, wanted, None) if base.name == given.name}:
            return -_only(offsets, wanted, given)
        return 0


def _only(offsets: set[int], derived: Structure, base: Structure) -> int:
    if len(offsets) > 1:
        raise _invalid(f"{derived.name} has {len(offsets)} bases {base.name}. Cast to a class between the two first.")
    return min(offsets)


def _static(static: Static) -> Place:
    if (address := static.locate()) is not None:
        return Place(address, static.type)
    cause = "it was optimised away" if static.constant is None else f"it is the constant {static.constant}"
    raise _invalid(f"The static member {quoted(static.name)} has no address: {cause}.")


def _plain(place: Place) -> Type:
    assert place.type
    return underlying(place.type)


def _described(place: Place, step: TypedStep) -> str:
    assert place.type
    return f"{quoted(step.operand, _SHOWN)} is of the type {name_of(place.type)}"


def _null(text: str) -> MemscopeError:
    """Its code is that of a `[...]` that cannot be read: the expression is right, and may lead somewhere later."""
    return MemscopeError(Code.READ_ERROR, f"{quoted(text, _SHOWN)} is a null pointer, so the path ends there.")


def _invalid(detail: str) -> MemscopeError:
    return MemscopeError(Code.INVALID_ADDRESS, detail)
