"""Seeded random declarations, and a way to have a compiler judge how we lay them out."""

import random
import subprocess

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.formats.declarations.builder import Builder
from memscope_mcp.formats.declarations.parser import Parser
from memscope_mcp.formats.declarations.preprocessor import Preprocessor, predefined
from memscope_mcp.values.layout import fields_of
from memscope_mcp.values.model import Enum, underlying

INTEGERS = {"char": 8, "unsigned char": 8, "short": 16, "unsigned short int": 16, "int": 32, "unsigned": 32}
INTEGERS |= {"long": 32, "long long": 64, "unsigned long long": 64}
NUMBERS = [*INTEGERS, "float", "double", "long double", "wchar_t", "void *"]


def types_of(text, abi, program=None):
    """Return the types of a text by name. `program` has the others that it may use."""

    def outside(name):
        if program and name in program:
            return program[name]
        raise MemscopeError(Code.UNKNOWN_TYPE, f"there is no type {name}.")

    declarations = Parser(abi).parse(Preprocessor(predefined(abi), abi).run(text))
    builder = Builder(declarations, abi, outside)
    types = {name: builder.type_of(definition) for name, definition in declarations.types.items()}
    builder.verify(declarations.assertions)
    return types


class RandomDeclarations:
    """`common` keeps to what MinGW lays out as MSVC does."""

    def __init__(self, seed, *, cpp=False, common=False, msvc=False):
        self.random = random.Random(seed)
        self.prefix, self.cpp, self.common, self.msvc = f"T{seed}_", cpp, common, msvc
        self.usable, self.classes, self.enums, self.count = [], [], [], 0

    def text(self, count=6):
        return "\n".join(self.random.choice([self.record] * 5 + [self.enum, self.typedef])() for _ in range(count))

    def chance(self, share):
        return self.random.random() < share

    def name(self):
        self.count += 1
        return f"{self.prefix}{self.count}"

    def aligned(self, share):
        if self.common or not self.chance(share):
            return ""
        return f" __attribute__((aligned({self.random.choice([1, 2, 4, 8, 16, 32])})))"

    def packed(self, share):
        return " __attribute__((packed))" if not self.common and not self.cpp and self.chance(share) else ""

    def expression(self, depth=2):
        if not depth:
            return self.random.choice(["1", "7", "0x1F", "010", "3u", "-5", "~2", "'a'", "(unsigned char)300", "9L"])
        sign = self.random.choice(["+", "-", "*", "|", "&", "^", "<", "==", "&&"])
        tail = self.random.choice(["", "", " / 3", " % 7", " >> 1", " ? 4 : -9"])
        return f"(({self.expression(depth - 1)} {sign} {self.expression(depth - 1)}){tail})"

    def enum(self):
        name = self.name()
        base = f" : {self.random.choice(['int', 'long long'])}" if self.cpp and self.chance(0.5) else ""
        values = [f"{name}_{index}" + (f" = (int){self.expression()}" if index % 2 else "") for index in range(4)]
        if not (self.msvc or base) and self.chance(0.3):
            values.append(f"{name}_big = {self.random.choice(['0x80000000', '1LL << 40', '300', '-200'])}")
        self.usable.append(f"enum {name}")
        self.enums.append(f"enum {name}")
        return f"enum{'' if self.msvc else self.packed(0.3)} {name}{base} {{ {', '.join(values)} }};"

    def typedef(self):
        name, target = self.name(), self.some_type()
        self.usable.append(name)
        return f"typedef {target} {name}{self.random.choice(['', '[3]'])};"

    def some_type(self):
        if self.usable and self.chance(0.3):
            return self.random.choice(self.usable)
        return self.random.choice([name for name in NUMBERS if not self.common or name != "long double"])

    def fields(self, nesting, in_union):
        lines = []
        for _ in range(self.random.randint(1, 5)):
            if self.chance(0.3) and not (self.common and in_union):
                lines += [self.bit_field() for _ in range(self.random.randint(1, 4))]
            elif nesting < 2 and not self.cpp and self.chance(0.12):
                kind = self.random.choice(["struct", "union"])
                lines.append(f"{kind} {{ {self.fields(nesting + 1, kind == 'union')} }}{self.packed(0.1)};")
            else:
                form = self.random.choice(["{}"] * 6 + ["{}[3]", "{}[2][1 + 2]", "*{}[2]", "(*{})[5]"])
                declarator = form.format(f"f{self.name()}")
                lines.append(f"{self.some_type()} {declarator}{self.aligned(0.07)}{self.packed(0.05)};")
        lines.insert(self.random.randint(0, len(lines)), f"char f{self.name()};")
        return "\n  ".join(lines)

    def bit_field(self):
        kind, most = self.random.choice([*INTEGERS.items(), *((name, 8) for name in self.enums)])
        if kind in INTEGERS and self.chance(0.2):
            return f"{kind} : {self.random.choice([0, self.random.randint(1, most)])};"
        bits = self.random.randint(1, self.random.choice([5, most]))
        return f"{kind} f{self.name()} : {bits}{self.packed(0.05)};"

    def record(self):
        name, kind = self.name(), "union" if self.chance(0.15) else "struct"
        bases, body = "", self.fields(0, kind == "union")
        if self.cpp and kind == "struct":
            chosen = self.random.sample(self.classes, min(len(self.classes), self.random.choice([0, 1, 1, 2, 3])))
            bases = f" : {', '.join(chosen)}" if chosen else ""
            extras = ["", "", f"virtual void m{name}();", f"{name}();", f"~{name}();", "private:", "int get() const;"]
            extra = self.random.choice([*extras, "static int shared;", f"char f{self.name()} = 1;"])
            body = extra + ("" if self.chance(0.15) else body)
            self.classes.append(name)
        elif self.cpp:
            body = f"double f{self.name()}; char f{self.name()}[9];"
        text = f"{kind}{self.aligned(0.1)} {name}{bases} {{\n  {body}\n}}{self.packed(0.15)};"
        self.usable.append(f"{kind} {name}")
        if self.chance(0.25):
            return f"#pragma pack(push, {self.random.choice([1, 2, 4, 8, 16])})\n{text}\n#pragma pack(pop)"
        return text


def disagreements(texts, abi, compiler, folder, cpp=False):
    """Return what a compiler says against our sizes, offsets and values, and the bit-fields that it puts elsewhere."""
    lines, probes = [] if cpp else ["typedef __WCHAR_TYPE__ wchar_t;"], {}
    for text in texts:
        lines.append(text)
        for name, found in types_of(text, abi).items():
            plain = underlying(found)
            spelling = name if plain is not found else f"{getattr(plain, 'kind', 'enum')} {name}"
            facts = {f"sizeof({spelling})": found.size}
            if isinstance(found, Enum):
                facts |= found.values
            for field in fields_of(found).values() if hasattr(found, "body") else ():
                if field.bits and not cpp:
                    mark = f"<{field.name} in {name}>"
                    probes[mark] = (found.size, (1 << field.bits) - 1 << 8 * field.offset + field.bit_offset)
                    probe = f'{{"{mark}", {{.{field.name} = -1}}}}'
                    lines.append(f"struct {{ char mark[64]; {spelling} it; }} probe{len(probes)} = {probe};")
                elif not field.bits and field.name[0] == "f" and not has_repeated_base(found):
                    facts[f"__builtin_offsetof({spelling}, {field.name})"] = field.offset
            check = "static_assert" if cpp else "_Static_assert"
            lines += [f'{check}({fact} == {value}LL, "{fact} is not {value}");' for fact, value in facts.items()]
    source, built = folder / ("layouts.cpp" if cpp else "layouts.c"), folder / "layouts.o"
    source.write_text("\n".join(lines) + "\n")
    flags = ["-w", *(["-fno-access-control"] if cpp else []), "-c", source, "-o", built]
    run = subprocess.run([*compiler, *flags], capture_output=True, text=True, timeout=100)
    if run.returncode:
        return [line for line in run.stderr.splitlines() if "error" in line] or [run.stderr]
    data, wrong = built.read_bytes(), []
    for mark, (size, mask) in probes.items():
        start = data.index(mark.encode()) + 64
        if int.from_bytes(data[start : start + size], "little") != mask:
            wrong.append(mark)
    return wrong


def has_repeated_base(structure):
    """C++ cannot name a field of a base that a class has twice."""
    found = [structure]
    for each in found:
        found += [underlying(base.type) for base in each.body.bases]
    return len(set(found)) < len(found)
