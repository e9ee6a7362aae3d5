"""Scans for byte patterns, strings and pointers."""

import codecs
import re
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field, StrictInt, StrictStr

from memscope_mcp.address import hex_address
from memscope_mcp.errors import Code, MemscopeError, quoted
from memscope_mcp.functions.parts import Functions
from memscope_mcp.lua.declaration import Fails, lua_function
from memscope_mcp.lua.parameters import Data, Surplus, Value, to_address
from memscope_mcp.scanning.outcome import Outcome
from memscope_mcp.scanning.pattern import MAX_PATTERN_BYTES, Pattern
from memscope_mcp.scanning.request import MAX_MATCHES, BatchOptions, KeyedPatterns, OnePattern, Options, ScanOptions
from memscope_mcp.scanning.scanner import scan_error
from memscope_mcp.target.spans import USER_SPACE_END

_COMMON_CODECS = ("utf-8", "utf-16le", "utf-32", "shift_jis", "cp1251")
_DEFAULT_HITS = 100
_HITS_AS_TEXT = 10
# ISO 2022 switches between character sets with these. Within a longer text they lie elsewhere.
_SHIFTS_AT_THE_ENDS = re.compile(rb"\A(\x1b[ -/]+[0-~]|\x0e)+|(\x1b\(B|\x0f)\Z")


class _StringOptions(ScanOptions):
    encoding: Annotated[StrictStr, Field(min_length=1, max_length=64)] = "ascii"


class _PointerOptions(ScanOptions):
    alignment: Annotated[StrictInt, Field(ge=1, le=4096)] | None = None


class PatternScans(Functions):
    @lua_function(
        "AOBScan",
        fails=Fails.ERROR_TABLE,
        example='AOBScan("DB 02 00 00 ?? ?? C0 3F", {scope = {kind = "process"}})[1] --> player',
    )
    def pattern(self, pattern: Data, options: Data = None, *surplus: Surplus) -> dict[Any, Any]:
        """The addresses of a byte pattern such as "48 8B ?? 05". help("module_scan") has the options."""
        return self._hits(OnePattern.read({"pattern": pattern}).pattern, ScanOptions.read(options, "options"))

    @lua_function(
        "scanString",
        fails=Fails.ERROR_TABLE,
        example='local around = {kind = "range", start = player, end_exclusive = player + 0x80}\n'
        'scanString("Chief", {encoding = "utf-16le", scope = around})[1] --> player + 0x20',
    )
    def string(self, text: Value, options: Data = None, *surplus: Surplus) -> dict[Any, Any]:
        """The addresses of exact text, without a terminator or a byte order mark. options.encoding is "ascii" (the
        default) or any other codec, such as "utf-8", "utf-16le", "utf-32" (Linux's wchar_t), "utf-16be", "shift_jis" or
        "cp1251"."""
        given = _StringOptions.read(options, "options")
        _check_codec(given.encoding)
        data = _encoded(text, given.encoding) if isinstance(text, bytes) else b""
        if not 1 <= len(data) <= MAX_PATTERN_BYTES:
            detail = f"The text must be a string of 1 to {MAX_PATTERN_BYTES} bytes."
            raise MemscopeError(Code.INVALID_ARGUMENT, detail, field="text")
        return self._hits(Pattern.exact(data), given)

    @lua_function(
        "scanPointer",
        fails=Fails.ERROR_TABLE,
        example='scanPointer(player)[1] --> getAddress("game.exe!current_player")',
    )
    def pointer(self, target: Value, options: Data = None, *surplus: Surplus) -> dict[Any, Any]:
        """The addresses that hold a pointer to `target`, at multiples of options.alignment (by default a pointer's
        size)."""
        given = _PointerOptions.read(options, "options")
        try:
            with self.session.reading() as program:
                address = program.check_address(to_address(target, self.engine.interpreter))
        except MemscopeError as error:
            raise scan_error(error, Code.INVALID_ARGUMENT, field="target") from None
        if not 0 < address < USER_SPACE_END:
            raise MemscopeError(Code.INVALID_ARGUMENT, f"{hex_address(address)} is not in user space.", field="target")
        pattern = Pattern.exact(program.arch.pointer.pack(address))
        return self._hits(pattern, given, given.alignment or program.arch.pointer_size)

    @lua_function(
        "AOBScanMany",
        fails=Fails.ERROR_TABLE,
        example='local wanted = {{key = "health", pattern = "DB 02 00 00 00 00 C0 3F"}}\n'
        'AOBScanMany(wanted, {scope = {kind = "process"}})[1].match --> player',
    )
    def many(self, patterns: Data, options: Data = None, *surplus: Surplus) -> dict[Any, Any]:
        """Up to 32 patterns {key, pattern} in one pass. Rows {key, match, status}, or with mode = "count" rows {key,
        count, observation, status}."""
        keyed = {entry.key: entry.pattern for entry in KeyedPatterns.read({"patterns": patterns}).patterns}
        outcome = self._scan(list(keyed.values()), BatchOptions.read(options, "options").options("options.scope"))
        rows: list[dict[str, Any]] = [
            {"key": key, **outcome.summary(finding), "match": next(iter(finding.addresses), None)}
            for key, finding in zip(keyed, outcome.findings, strict=True)
        ]
        shared = {**outcome.shared_status(), "diagnostics": outcome.diagnostics()}
        return {**dict(enumerate(rows, 1)), "metadata": {"mode": outcome.options.mode, "shared": shared}}

    def _hits(self, pattern: Pattern, given: ScanOptions, alignment: int = 1) -> dict[Any, Any]:
        options = given.options("options.scope")
        if options.mode == "addresses":
            options = options._replace(max_matches=given.max_matches or _DEFAULT_HITS)
        outcome = self._scan([pattern], options, alignment)
        (finding,) = outcome.findings
        counted = outcome.summary(finding) if options.mode == "count" else {"returned_count": finding.count}
        metadata = {"mode": options.mode, **counted, "status": outcome.status(finding)}
        if first := finding.addresses[:_HITS_AS_TEXT]:
            # As module+offset, since a scan should not wait for symbols.
            metadata["at"] = list(map(self.session.last_modules()[0].describe, first))
        return {**dict(enumerate(finding.addresses, 1)), "metadata": {**metadata, "diagnostics": outcome.diagnostics()}}

    def _scan(self, patterns: Sequence[Pattern], options: Options, alignment: int = 1) -> Outcome:
        run = self.engine.run
        outcome = self.parts.scanner.scan(patterns, options, run.token, alignment=alignment)
        run.check()
        if note := outcome.notes().get("note"):
            run.note(note)
        if options.mode != "first" and any(finding.satisfied for finding in outcome.findings):
            remedy = "options.max_matches raises that" if options.max_matches < MAX_MATCHES else "narrow the scope"
            run.note(f"A scan stopped at its first {options.max_matches} hits; {remedy}.")
        return outcome


def _check_codec(name: str) -> None:
    """Raise `INVALID_ARGUMENT` unless this is the name of a codec for text."""
    try:
        codecs.lookup(name)
    except (LookupError, ValueError):
        detail = f"There is no codec {quoted(name)}. Python's names work, such as {', '.join(_COMMON_CODECS)}."
        raise MemscopeError(Code.INVALID_ARGUMENT, detail, field="options.encoding") from None
    try:
        "".encode(name)
    except (LookupError, UnicodeError):
        detail = f"{quoted(name)} is no codec for text, as {', '.join(_COMMON_CODECS)} are. For bytes, use AOBScan."
        raise MemscopeError(Code.INVALID_ARGUMENT, detail, field="options.encoding") from None


def _encoded(utf8: bytes, codec: str) -> bytes:
    """Return Lua's text in this codec, or raise `INVALID_ARGUMENT` with the character that the codec lacks."""
    try:
        byte_order_mark = "".encode(codec)
        data = utf8.decode().encode(codec).removeprefix(byte_order_mark)
        if codecs.lookup(codec).name.startswith("iso2022"):
            data = _SHIFTS_AT_THE_ENDS.sub(b"", data)
        if (utf8.decode() * 2).encode(codec).count(data) >= 2 or not data:
            return data
        detail = f"In {codec} the bytes of this text depend on what stands around it, so a scan would miss it."
    except UnicodeDecodeError:
        detail = "The text must be UTF-8, whatever options.encoding is. For other bytes, use AOBScan."
    except UnicodeEncodeError as error:
        detail = f"The text has {quoted(error.object[error.start])}, which is not {codec}; see options.encoding."
    except UnicodeError as error:
        detail = f"The text is not {codec} ({error}); see options.encoding."
    raise MemscopeError(Code.INVALID_ARGUMENT, detail, field="text")
