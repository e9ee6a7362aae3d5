"""Walks the outline of declarations: namespaces, classes, enums and their statements."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, cast

from memscope_mcp.errors import quoted
from memscope_mcp.formats.declarations.abi import NUMBER_WORDS, Abi
from memscope_mcp.formats.declarations.attributes import take_attribute, take_attributes, unknown_macro
from memscope_mcp.formats.declarations.declarators import Declarator, read_declarator
from memscope_mcp.formats.declarations.methods import is_constructor, skip_method, skip_special_method
from memscope_mcp.formats.declarations.syntax import (
    Alias,
    Attributes,
    Constant,
    Declarations,
    Definition,
    Enumeration,
    Expression,
    Field,
    Function,
    Record,
    Reference,
    Written,
    within,
)
from memscope_mcp.formats.declarations.tokens import Cursor, Token, refusal, spelled

TAGS = ("struct", "class", "union", "enum")

_ACCESS = ("public", "protected", "private")
_STORAGE = ("typedef", "static", "const", "constexpr", "virtual", "friend")
_ONLY_CPP = {"::", "__cppobj", "static_cast", "constexpr", "nullptr"}
_GHIDRA_FIELD = re.compile(r"field\d*_(0x[0-9a-f]{1,8})")
# Ghidra's headers give these a stand-in for C, which may have another size than the type has in Ghidra.
_STAND_INS = re.compile(r"undefined\d|GUID")


@dataclass
class _Specifiers:
    """What stands before a statement's declarators."""

    type: Written | None = None
    words: set[str] = field(default_factory=set)
    attributes: Attributes = field(default_factory=Attributes)


@dataclass
class _Place:
    scope: str
    record: Record | None = None
    is_public: bool = True


class Parser:
    """Serves one text. `check` raises to stop the work."""

    def __init__(self, abi: Abi, check: Callable[[], None] = lambda: None) -> None:
        self._check = check
        self._abi = abi
        self._found = Declarations()
        self._records: list[Record] = []
        self._only_declared: list[Record] = []  # within another, with a name and no field
        self._is_cpp = False

    def parse(self, tokens: Sequence[Token]) -> Declarations:
        counts = Counter(token.text for token in tokens)
        self._is_cpp = not _ONLY_CPP.isdisjoint(counts)
        self._read_block(Cursor(tokens, 1), _Place(""))
        self._is_cpp |= any(record.has_methods for record in self._records)
        for record in self._records:
            record.is_cpp = self._is_cpp
        if self._is_cpp:
            self._found.short_names.clear()
        for record in self._only_declared:
            if self._abi.is_windows and not self._is_cpp and counts[record.name.rpartition("::")[2]] == 1:
                cause = f"{record.name} takes room in C on Windows, but none in C++. Remove its name, or move it out."
                raise refusal(record.line, cause)
        return self._found

    def type_in(self, cursor: Cursor, scope: str) -> Written:
        """Take a type that has no variable's name, as in a cast."""
        line, specifiers = cursor.peek().line, self._read_specifiers(cursor, _Place(scope))
        if not specifiers.type:
            raise cursor.unexpected("a type")
        declarator = read_declarator(cursor, specifiers.type, specifiers.attributes, scope)
        if declarator.name or specifiers.attributes.alignments:
            raise refusal(line, "expected the name of a type alone.")
        return declarator.type

    # Statements

    def _read_block(self, cursor: Cursor, place: _Place) -> None:
        while cursor.text:
            self._check()
            word, line = cursor.text, cursor.peek().line
            if cursor.accept(";"):
                continue
            if word == "template" and cursor.peek(1).text == "<":
                raise refusal(line, "templates cannot be laid out. Write out one case, as in struct Array<int> {...}.")
            if word in _ACCESS and cursor.peek(1).text == ":":
                self._is_cpp, place.is_public = True, word == "public"
                cursor.index += 2
            elif cursor.accept("namespace"):
                self._is_cpp = True
                scope = place.scope if cursor.text == "{" else within(place.scope, cursor.name())
                self._read_block(cursor.group("{"), _Place(scope))
            elif word == "extern" and cursor.peek(1).kind == "literal":
                cursor.index += 2
                if cursor.text == "{":
                    self._read_block(cursor.group("{"), place)
            elif cursor.accept("static_assert", "_Static_assert", "C_ASSERT"):
                self._found.assertions.append(Expression(cursor.group().until(","), place.scope, line))
            elif cursor.accept("using"):
                self._read_using(cursor, place, line)
            else:
                self._read_declaration(cursor, place)

    def _read_using(self, cursor: Cursor, place: _Place, line: int) -> None:
        self._is_cpp = True
        if cursor.peek(1).text == "=":
            name = cursor.name()
            cursor.expect("=")
            self._define(Alias(within(place.scope, name), line, self.type_in(cursor, place.scope), Attributes()))
        else:
            cursor.until(";")
        cursor.expect(";")

    def _read_declaration(self, cursor: Cursor, place: _Place) -> None:
        specifiers = self._read_specifiers(cursor, place)
        base = specifiers.type
        if "friend" in specifiers.words or base is None or is_constructor(cursor, base, place.record):
            skip_special_method(cursor, base, specifiers.words, place.record)
            return
        if cursor.text in (";", "", "typedef", *TAGS):
            self._finish_without_declarator(cursor.expect(";"), base, specifiers, place)
            return
        while True:
            self._check()
            attributes = replace(specifiers.attributes, alignments=list(specifiers.attributes.alignments))
            declarator = read_declarator(cursor, base, attributes, place.scope)
            if "typedef" in specifiers.words:
                self._add_typedef(declarator, attributes, place)
            elif isinstance(declarator.type, Function):
                skip_method(cursor, declarator.name, specifiers.words, place.record)
                return
            elif place.record and "static" not in specifiers.words:
                self._read_field(cursor, declarator, attributes, place, place.record)
            else:
                self._read_variable(cursor, declarator, specifiers, place)
            if not cursor.accept(","):
                end = cursor.expect(";")
                # After a field, a comment gives that field's size.
                if isinstance(base, Record) and base.stated_size is None and not place.record:
                    base.stated_size = end.stated_size
                return

    def _finish_without_declarator(self, end: Token, base: Written, specifiers: _Specifiers, place: _Place) -> None:
        if isinstance(base, Record):
            if base.stated_size is None:
                base.stated_size = end.stated_size
            if place.record and not base.name:
                place.record.fields.append(Field("", base, base.line, specifiers.attributes))
                return
            if place.record:
                self._only_declared.append(base)
        elif isinstance(base, Reference) and not base.tag and "typedef" not in specifiers.words:
            raise refusal(end.line, f"{quoted(base.name)} needs a type before it, or a name after it.")
        if specifiers.attributes.packed or specifiers.attributes.alignments:
            raise refusal(end.line, "compilers ignore an attribute before the word struct. Put it after that word.")

    def _add_typedef(self, declarator: Declarator, attributes: Attributes, place: _Place) -> None:
        name, written = within(place.scope, declarator.name), declarator.type
        if not declarator.name:
            if isinstance(written, Reference) and written.name.split()[-1] in ("bool", "_Bool", "wchar_t"):
                return  # as in `typedef unsigned char bool`
            raise refusal(declarator.line, "this typedef has no name.")
        if attributes.packed:
            raise refusal(declarator.line, "compilers ignore packed on a typedef. Put it after the word struct.")
        if isinstance(written, Record | Enumeration) and not written.name and not attributes.alignments:
            written.name = name
            self._define(written)
        elif isinstance(written, Reference) and not written.tag and _STAND_INS.fullmatch(name):
            return
        elif not isinstance(written, Reference | Record | Enumeration) or written.name not in (name, declarator.name):
            self._define(Alias(name, declarator.line, written, attributes))
        elif attributes.alignments:
            raise refusal(
                declarator.line, "put this alignment after the word struct, or give the typedef its own name."
            )

    def _read_field(
        self, cursor: Cursor, declarator: Declarator, attributes: Attributes, place: _Place, record: Record
    ) -> None:
        name, line = declarator.name, declarator.line
        parts: dict[str, Expression] = {}
        while cursor.text in (":", "@") and cursor.text not in parts:
            mark = cursor.take().text
            stops = (",", ";", "=", "{", "__attribute__", "@" if mark == ":" else ":")
            parts[mark] = Expression(cursor.until(*stops), place.scope, line)
        take_attributes(cursor, attributes, place.scope)
        if not name and ":" not in parts:
            raise cursor.unexpected("a field's name")
        if cursor.text in ("=", "{"):
            _take_initializer(cursor)
            record.is_plain = False
        if not place.is_public:
            record.is_plain = False
        stated = cursor.peek().stated_offset
        if cursor.text == ";" and record.fields and record.fields[-1].line == line:
            stated = None  # it may speak of the line's first field
        if not parts and (numbered := _GHIDRA_FIELD.fullmatch(name)):
            stated = int(numbered[1], 16)
        attributes.packed |= attributes.unaligned and bool(attributes.alignments)
        record.fields.append(Field(name, declarator.type, line, attributes, parts.get(":"), parts.get("@"), stated))

    def _read_variable(self, cursor: Cursor, declarator: Declarator, specifiers: _Specifiers, place: _Place) -> None:
        if isinstance(specifiers.type, Record | Enumeration) and re.search("PACK|ALIGN|^__", declarator.name):
            raise unknown_macro(declarator.name, declarator.line)
        if not declarator.name:
            raise cursor.unexpected("a name")
        if cursor.text in ("=", "{"):
            value = Expression(_take_initializer(cursor), place.scope, declarator.line)
            if specifiers.words & {"const", "constexpr"}:
                name = within(place.scope, declarator.name)
                self._found.constants[name] = Constant(name, declarator.line, declarator.type, value)

    def _define(self, definition: Definition) -> None:
        types, name = self._found.types, definition.name
        earlier = types.setdefault(name, definition)
        if earlier is definition:
            return
        if isinstance(earlier, Alias) and isinstance(definition, Alias):
            if _without_lines(earlier.type) == _without_lines(definition.type):
                return
        elif (isinstance(earlier, Alias) or isinstance(definition, Alias)) and f"struct {name}" not in types:
            # C keeps tags apart from typedefs, as in `typedef struct node *node`.
            pair = (earlier, definition) if isinstance(earlier, Alias) else (definition, earlier)
            types[name], types[f"struct {name}"] = pair
            return
        raise refusal(definition.line, f"{quoted(name)} is already defined on line {earlier.line}.")

    # Types

    def _read_specifiers(self, cursor: Cursor, place: _Place) -> _Specifiers:
        found = _Specifiers()
        numbers: list[str] = []
        line = cursor.peek().line
        while True:
            token = cursor.peek()
            if take_attribute(cursor, found.attributes, place.scope):
                continue
            if isinstance(found.type, Record | Enumeration) and token.text == "typedef":
                break  # a `;` is missing
            if cursor.accept(*_STORAGE):
                found.words.add(token.text)
            elif token.text in NUMBER_WORDS and not found.type:
                numbers.append(cursor.take().text)
            elif token.text in ("bool", "_Bool", "wchar_t") and "typedef" in found.words:
                found.type = Reference(cursor.take().text, "", place.scope, line)
            elif token.text in ("_Atomic", "_Complex", "_BitInt", "decltype", "typeof", "__typeof__"):
                raise refusal(token.line, f"{token.text} cannot be laid out. Name a plain type of the same size.")
            elif found.type or numbers or token.text == "operator" or (token.kind != "name" and token.text != "::"):
                break
            elif token.text in TAGS:
                found.type = self._read_tagged(cursor, found.attributes, place)
            else:
                found.type = Reference(cursor.name(), "", place.scope, token.line)
        if numbers:
            found.type = Reference(" ".join(numbers), "", place.scope, line)
        return found

    def _read_tagged(self, cursor: Cursor, before: Attributes, place: _Place) -> Written:
        start = cursor.index
        tag, attributes = cursor.take(), Attributes()
        is_scoped = tag.text == "enum" and cursor.accept("class", "struct")
        self._is_cpp |= is_scoped or tag.text == "class"
        is_object = False
        while take_attribute(cursor, attributes, place.scope) or cursor.text == "__cppobj":
            is_object |= cursor.accept("__cppobj")
        name = "" if cursor.text in ("{", ":") else cursor.name()
        if cursor.peek(1).text in ("{", ":"):
            cursor.accept("final", "sealed")
        has_base = cursor.text == ":" and cursor.peek(1).kind != "number"
        if cursor.text != "{" and not has_base and not (is_scoped and cursor.text == ";"):
            if cursor.peek().kind == "name" and cursor.peek(1).text == "{":
                raise unknown_macro(name, tag.line)
            return Reference(name, tag.text, place.scope, tag.line)
        if any(token.text.endswith("declspec") for token in cursor.tokens[max(0, start - 7) : start]):
            attributes.alignments += before.alignments  # MSVC gives this to the type, and not to its variables
            before.alignments = []
        full_name = within(place.scope, name) if name else ""
        definition: Record | Enumeration
        if tag.text == "enum":
            definition = self._read_enum(cursor, Enumeration(full_name, tag.line, attributes, None), is_scoped, place)
        else:
            attributes.packed |= attributes.unaligned
            kind = cast(Literal["struct", "union", "class"], tag.text)
            definition = Record(full_name, kind, tag.line, attributes, is_plain=not is_object)
            self._read_record(cursor, definition, place)
        while cursor.text in ("__attribute__", "__attribute", "__packed"):
            take_attribute(cursor, attributes, place.scope)
        if name and (isinstance(definition, Record) or cursor.peek(-1).text in ("}", ")", "__packed")):
            self._define(definition)
        elif name:
            self._found.types.setdefault(full_name, definition)
        if name and place.record:
            self._found.short_names[name] = full_name
        return definition

    def _read_record(self, cursor: Cursor, record: Record, place: _Place) -> None:
        while cursor.accept("," if record.bases else ":"):
            self._is_cpp = True
            cursor.accept(*_ACCESS)
            if cursor.text == "virtual":
                cause = "a virtual base cannot be laid out. Place its fields with @, or use debug information."
                raise refusal(cursor.peek().line, cause)
            line = cursor.peek().line
            record.bases.append(Reference(cursor.name(), "", place.scope, line))
        record.pack = cursor.peek().pack
        record.stated_size = cursor.peek(-1).stated_size or cursor.peek().stated_size  # where IDA has it
        self._read_block(cursor.group("{"), _Place(record.name or place.scope, record, record.kind != "class"))
        if cursor.peek(-1).pack != record.pack:
            raise refusal(record.line, "#pragma pack changes within this structure, and compilers differ on that.")
        self._records.append(record)

    def _read_enum(self, cursor: Cursor, found: Enumeration, is_scoped: bool, place: _Place) -> Enumeration:
        if cursor.accept(":"):
            words = cursor.until("{", ";")
            found.base = Reference(spelled(words), "", place.scope, found.line)
        elif is_scoped:
            found.base = Reference("int", "", place.scope, found.line)
        if cursor.text != "{":
            if earlier := self._found.types.get(found.name):
                return earlier if isinstance(earlier, Enumeration) else found
            return found
        if isinstance(earlier := self._found.types.get(found.name), Enumeration) and not earlier.values:
            del self._found.types[found.name]  # it was only announced
        body = cursor.group("{")
        while body.text:
            self._check()
            line, name = body.peek().line, body.name()
            take_attributes(body, Attributes(), place.scope)
            if name in found.values:
                raise refusal(line, f"this enum already has {quoted(name)}.")
            found.values[name] = Expression(body.until(","), place.scope, line) if body.accept("=") else None
            if found.name:
                self._found.constants[within(found.name, name)] = found
            if not is_scoped:
                self._found.constants[within(place.scope, name)] = found
            if body.text:
                body.expect(",")
        return found


def _take_initializer(cursor: Cursor) -> Sequence[Token]:
    return cursor.until(",", ";") if cursor.accept("=") else cursor.group("{").tokens


def _without_lines(written: Written) -> str:
    return re.sub(r"line=\d+", "", repr(written))
