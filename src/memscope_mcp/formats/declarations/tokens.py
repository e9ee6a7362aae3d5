"""The words of a text of declarations, each with its line."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from memscope_mcp.errors import Code, MemscopeError, quoted

MAX_BRACKETS = 32
MAX_NAME = 4096
CLOSERS = {"(": ")", "[": "]", "{": "}"}

_PIECE = re.compile(
    r"""(?P<space>[^\S\n]+|\ufeff|\\[ \t]*\n)
    |(?P<newline>\n)
    |(?P<comment>//(?:\\\n|[^\n])*|/\*.*?(?:\*/|\Z))
    |(?P<directive>\#[ \t]*[a-z]+)
    |(?P<literal>[LuU]?"(?:\\.|[^"\\\n])*+"?|[LuU]?'(?:\\.|[^'\\\n]){1,8}')
    |(?P<name>(?:[A-Za-z_][\w.+-]{0,80}!(?=[A-Za-z_]))?(?:[^\W\d]|\$)[\w$]*(?:\#\d+)?|`[^`'\n]{1,200}')
    |(?P<number>\d(?:[\w.]|'(?=\w))*)
    |(?P<mark>::|<<|>>|<=|>=|==|!=|&&|\|\||->|.)""",
    re.VERBOSE | re.DOTALL,
)
# A number with words after it may be a value, as in `/* 0x80 if hidden */`, unless its form is that of an offset.
_OFFSET_COMMENT = re.compile(
    r"""(?://|/\*)\s*(?:\+|(?:offset|off)\b[:=]?\s*\+?)(0x[0-9a-f]{1,8})\b
    |(?://|/\*)\s*(0x[0-9a-f]{1,8})\s*(?:\*/|\(0x|$)
    |//\s*(0x[0-9a-f]{4,8})\b""",
    re.VERBOSE | re.IGNORECASE,
)
_SIZE_COMMENT = re.compile(r"(?://|/\*)\s*size(?:of)?\s*[:=]\s*(0x[0-9a-f]{1,8})\b", re.IGNORECASE)


class Token(NamedTuple):
    kind: str  # the name of a group of `_PIECE`, or `end`
    text: str
    line: int
    pack: int = 0  # what `#pragma pack` says here, if anything
    stated_offset: int | None = None  # by a comment that follows it, or for a `;` by one that begins its line
    stated_size: int | None = None  # by a comment that follows it


def refusal(line: int, cause: str, code: Code = Code.INVALID_DECLARATION) -> MemscopeError:
    return MemscopeError(code, f"Line {line}: {cause}", line=line)


def lines_of(text: str, check: Callable[[], None]) -> Iterator[list[Token]]:
    """Yield the tokens of each line that has any. A backslash or a comment may join lines."""
    line = 1
    tokens: list[Token] = []
    leading_offset = None
    for piece in _PIECE.finditer(text.replace("\r\n", "\n").replace("\r", "\n") + "\n"):
        check()
        kind, found = piece.lastgroup or "", piece[0]
        if kind == "newline":
            if tokens:
                yield tokens
            tokens, leading_offset = [], None
        elif kind == "comment":
            if found.startswith("/*") and not found[2:].endswith("*/"):
                raise refusal(line, "this comment is never closed.")
            if tokens:
                tokens[-1] = _with_comment(tokens[-1], found)
            else:
                leading_offset = _number_in(_OFFSET_COMMENT, found)
        elif found == ";":
            tokens.append(Token(kind, found, line, stated_offset=leading_offset))
            leading_offset = None
        elif kind != "space":
            is_call = kind == "name" and len(tokens) == 1 and piece.string.startswith("(", piece.end())
            is_macro = is_call and tokens[0].kind == "directive" and tokens[0].text.endswith("define")
            tokens.append(Token("macro with arguments" if is_macro else kind, found, line))
        line += found.count("\n")
    if tokens:
        yield tokens


def _with_comment(token: Token, comment: str) -> Token:
    if token.stated_offset is None:
        token = token._replace(stated_offset=_number_in(_OFFSET_COMMENT, comment))
    if token.stated_size is None:
        token = token._replace(stated_size=_number_in(_SIZE_COMMENT, comment))
    return token


def _number_in(form: re.Pattern[str], comment: str) -> int | None:
    found = form.match(comment)
    return int(found[found.lastindex or 0], 16) if found else None


def spelled(tokens: Sequence[Token]) -> str:
    """Return tokens as text, with a space only between two words."""
    text, after_word = "", False
    for token in tokens:
        is_word = token.kind in ("name", "number")
        text += f" {token.text}" if is_word and after_word else token.text
        after_word = is_word
    return text


def check_brackets(tokens: Sequence[Token]) -> None:
    """Refuse brackets that do not pair up, or that lie too deep."""
    opened: list[Token] = []
    for token in tokens:
        if token.text in CLOSERS:
            opened.append(token)
            if len(opened) > MAX_BRACKETS:
                raise refusal(token.line, f"brackets are nested more than {MAX_BRACKETS} deep.", Code.LIMIT_EXCEEDED)
        elif token.text in (")", "]", "}"):
            if not opened:
                raise refusal(token.line, f"this '{token.text}' closes nothing.")
            if CLOSERS[opened[-1].text] != token.text:
                raise refusal(token.line, f"'{token.text}' cannot close line {opened[-1].line}'s '{opened[-1].text}'.")
            opened.pop()
    if opened:
        raise refusal(opened[-1].line, f"this '{opened[-1].text}' is never closed.")


class Cursor:
    """A place among tokens whose brackets pair up."""

    def __init__(self, tokens: Sequence[Token], line: int) -> None:
        self.tokens = tokens
        self.index = 0
        self._end = Token("end", "", tokens[-1].line if tokens else line)

    def peek(self, ahead: int = 0) -> Token:
        index = self.index + ahead
        return self.tokens[index] if index < len(self.tokens) else self._end

    @property
    def text(self) -> str:
        return self.peek().text

    def take(self) -> Token:
        token = self.peek()
        if token.kind == "end":
            raise refusal(token.line, "the declaration ends too early. Is a ';' missing?")
        self.index += 1
        return token

    def accept(self, *texts: str) -> bool:
        found = self.text in texts
        self.index += found
        return found

    def expect(self, text: str) -> Token:
        if self.text != text:
            raise self.unexpected(f"'{text}'")
        return self.take()

    def unexpected(self, wanted: str) -> MemscopeError:
        if not self.index:
            return refusal(self.peek().line, f"expected {wanted}, but found {quoted(self.text)}.")
        last = self.tokens[self.index - 1]
        found = f", but found {quoted(self.text)}" if self.text else ""
        line = last.line if wanted == "';'" else self.peek().line
        return refusal(line, f"expected {wanted} after {quoted(last.text)}{found}.")

    def group(self, opener: str = "(") -> "Cursor":
        """Take a pair of brackets, and return what is between them."""
        line = self.expect(opener).line
        inner = self.until(CLOSERS[opener])
        self.take()
        return Cursor(inner, line)

    def until(self, *texts: str) -> Sequence[Token]:
        """Take all before the first of these that is outside brackets, or else all that is left."""
        start, depth = self.index, 0
        while (text := self.text) and (depth or text not in texts):
            depth += (text in CLOSERS) - (text in (")", "]", "}"))
            if depth < 0:
                break
            self.index += 1
        return self.tokens[start : self.index]

    def name(self) -> str:
        """Take a name with its scopes and its template arguments, such as `std::vector<int>::iterator`."""
        start = self.index
        self.accept("::")
        while True:
            if self.peek().kind == "name":
                self.take()
            elif self.text == "*":
                raise refusal(self.peek().line, "a pointer to a member has no certain size. Declare bytes instead.")
            elif self.text != "<" or self.index == start:  # a PDB has names such as `Outer::<unnamed_tag>`
                raise self.unexpected("a name")
            self._skip_arguments()
            if not self.accept("::"):
                break
        name = spelled(self.tokens[start : self.index])
        if len(name) > MAX_NAME:
            raise refusal(self.tokens[start].line, f"a name may have {MAX_NAME} characters.", Code.LIMIT_EXCEEDED)
        return name

    def _skip_arguments(self) -> None:
        depth = 0
        while self.text == "<" or depth > 0:
            if self.text in (";", "{", "}", ")", "]"):
                raise self.unexpected("'>'")
            if self.text in CLOSERS:
                self.group(self.text)
            else:
                depth += {"<": 1, ">": -1, ">>": -2}.get(self.take().text, 0)
