"""Follows the lines that begin with `#`: macros without arguments, conditions that are certain, and `#pragma pack`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from memscope_mcp.errors import Code, quoted
from memscope_mcp.formats.declarations.abi import Abi
from memscope_mcp.formats.declarations.expressions import Number, Piece, evaluate, literal
from memscope_mcp.formats.declarations.tokens import MAX_BRACKETS, Token, check_brackets, lines_of, refusal

MAX_TOKENS = 1_000_000

# A macro's tokens, or None for one that is known not to be defined.
Macros = Mapping[str, Sequence[Token] | None]

_WITH_ARGUMENTS = (Token("macro with arguments", "", 0),)
_HARMLESS_PRAGMAS = {"once", "warning", "region", "endregion", "comment", "message", "GCC", "clang", "mark"}
_PACKING_HEADERS = {f"pshpack{size}": ["push", str(size)] for size in (1, 2, 4, 8)} | {"poppack": ["pop"]}


@dataclass
class _Condition:
    line: int
    is_active: bool
    is_settled: bool  # no later branch can be taken


def predefined(abi: Abi) -> Macros:
    """Return the macros that tell the platform and the width."""
    is_wide, is_windows, is_gnu = abi.pointer_size == 8, abi.is_windows, not abi.is_msvc
    facts = {"__cplusplus": False, "__APPLE__": False, "__linux__": not is_windows, "_WIN32": is_windows}
    facts |= dict.fromkeys(["_WIN64", "_M_X64", "_M_AMD64"], is_windows and is_wide)
    facts |= {"_M_IX86": is_windows and not is_wide, "__LP64__": not is_windows and is_wide}
    facts |= {"__x86_64__": is_gnu and is_wide, "__i386__": is_gnu and not is_wide}
    facts |= {"__MINGW32__": is_gnu and is_windows, "__MINGW64__": is_gnu and is_windows and is_wide}
    return {name: [Token("number", "1", 0)] if holds else None for name, holds in facts.items()}


class Preprocessor:
    """Serves one text. `macros` then has its macros, with those that it was given. `check` raises to stop the work."""

    def __init__(self, macros: Macros, abi: Abi, check: Callable[[], None] = lambda: None) -> None:
        self._check = check
        self.macros = dict(macros)
        self._abi = abi
        self._conditions: list[_Condition] = []
        self._pack = 0
        self._pushed: list[tuple[str, int]] = []
        self._count = 0

    def run(self, text: str) -> list[Token]:
        lines, tokens = list(lines_of(text, self._check)), []
        for index, line in enumerate(lines):
            self._check()
            if line[0].kind == "directive":
                self._follow(line, lines[index + 1] if index + 1 < len(lines) else [])
            elif self._is_active():
                tokens += self._expanded(line, line[0].line)
        if self._conditions:
            raise refusal(self._conditions[-1].line, "this #if has no #endif.")
        check_brackets(tokens)
        return tokens

    def _is_active(self) -> bool:
        return not self._conditions or self._conditions[-1].is_active

    def _follow(self, tokens: list[Token], following: list[Token]) -> None:
        word, rest, line = _word_of(tokens), tokens[1:], tokens[0].line
        if word in ("if", "ifdef", "ifndef"):
            holds = self._is_active() and (_is_guard(tokens, following) or self._holds(word, rest, line))
            self._conditions.append(_Condition(line, holds, holds or not self._is_active()))
        elif word in ("elif", "else", "endif"):
            self._leave_branch(word, rest, line)
        elif not self._is_active():
            return
        elif word == "define" and rest:
            self.macros[rest[0].text] = rest[1:] if rest[0].kind == "name" else _WITH_ARGUMENTS
        elif word == "undef" and rest:
            self.macros[rest[0].text] = None
        elif word == "include":
            header = "".join(token.text for token in rest).strip('<>"').lower().removesuffix(".h")
            if header in _PACKING_HEADERS:
                self._set_pack(_PACKING_HEADERS[header], line)
        elif word == "pragma" and rest and rest[0].text == "pack":
            words = [token.text for token in self._expanded(rest[1:], line)]
            self._set_pack([word for word in words if word not in ("(", ")", ",", ";")], line)
        elif word != "pragma" or not rest or rest[0].text not in _HARMLESS_PRAGMAS:
            shown = quoted(" ".join(token.text for token in tokens[:2]))
            raise refusal(line, f"{shown} is not understood. Remove it, if it changes no layout.")

    def _leave_branch(self, word: str, rest: list[Token], line: int) -> None:
        if not self._conditions:
            raise refusal(line, f"this #{word} has no #if.")
        last = self._conditions[-1]
        if word == "endif":
            self._conditions.pop()
        else:
            last.is_active = not last.is_settled and (word == "else" or self._holds("if", rest, line))
            last.is_settled |= last.is_active

    def _holds(self, word: str, tokens: list[Token], line: int) -> bool:
        if word != "if":
            return self._is_defined(tokens[0].text if tokens else "", line) == (word == "ifdef")
        answered, rest = [], tokens[::-1]
        while rest:
            token = rest.pop()
            if token.text == "defined" and rest:
                taken = [rest.pop() for _ in range(min(len(rest), 3 if rest[-1].text == "(" else 1))]
                token = Token("number", str(int(self._is_defined(taken[len(taken) // 2].text, line))), line)
            answered.append(token)
        pieces: list[Piece] = []
        for token in self._expanded(answered, line):
            if token.kind == "name":
                pieces.append(Number(int(self._is_defined(token.text, line)), 64))
            else:
                pieces.append(token if token.kind == "mark" else literal(token, 64)._replace(bits=64))
        check_brackets([piece for piece in pieces if isinstance(piece, Token)])
        return bool(evaluate(pieces, line, 64).value)

    def _is_defined(self, name: str, line: int) -> bool:
        if name not in self.macros:
            cause = (
                f"whether the program was built with {quoted(name)} is not known. Put a #define or #undef of it first."
            )
            raise refusal(line, cause)
        return self.macros[name] is not None

    def _set_pack(self, words: list[str], line: int) -> None:
        size = words[-1] if words and words[-1] in ("1", "2", "4", "8", "16") else ""
        action, label, *extra = [*(words[:-1] if size else words), "", ""]
        if action not in ("", "push", "pop") or any(extra) or (label and not label.isidentifier()):
            raise refusal(line, "#pragma pack takes push or pop, and 1, 2, 4, 8 or 16.")
        if action == "push":
            self._pushed.append((label, self._pack))
        elif action == "pop":
            while self._pushed and label and self._pushed[-1][0] != label:
                self._pushed.pop()
            if not self._pushed:
                raise refusal(line, "this #pragma pack(pop) has no push, so the packing before it is not known.")
            self._pack = self._pushed.pop()[1]
        if size or not action:
            self._pack = int(size or 0)

    def _expanded(self, tokens: Sequence[Token], line: int, inside: tuple[str, ...] = ()) -> list[Token]:
        self._count += len(tokens)
        if self._count > MAX_TOKENS or len(inside) > MAX_BRACKETS:
            cause = f"there are more than {MAX_TOKENS:,} words, or macros are nested more than {MAX_BRACKETS} deep."
            raise refusal(line, cause, Code.LIMIT_EXCEEDED)
        found = []
        for token in tokens:
            self._check()
            macro, at = self.macros.get(token.text), line if inside else token.line
            if macro is _WITH_ARGUMENTS:
                raise refusal(at, f"{token.text} is a macro with arguments. Write out what it stands for.")
            if macro is None or token.text in inside:
                found.append(Token(token.kind, token.text, at, self._pack, token.stated_offset, token.stated_size))
            else:
                found += self._expanded(macro, at, (*inside, token.text))
        return found


def _word_of(line: list[Token]) -> str:
    return line[0].text.lstrip("# \t") if line[0].kind == "directive" else ""


def _is_guard(line: list[Token], following: list[Token]) -> bool:
    """Whether two lines only keep a header from being read twice."""
    if len(following) < 2 or _word_of(following) != "define":
        return False
    name = following[1].text
    if len(following) > 2 and not name.rstrip("_").endswith("_H"):
        return False
    rest = "".join(token.text for token in line[1:])
    return (_word_of(line), rest) in (("ifndef", name), ("if", f"!defined({name})"), ("if", f"!defined{name}"))
