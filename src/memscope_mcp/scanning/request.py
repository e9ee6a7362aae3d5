"""What a caller may ask of a scan, checked before any target is touched."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from memscope_mcp.errors import Code, MemscopeError, quoted
from memscope_mcp.scanning.cursor import Cursors, Position
from memscope_mcp.scanning.pattern import Pattern, parse_pattern
from memscope_mcp.scanning.scope import Scope, parse_scope
from memscope_mcp.values.fields import Fields

MODES = ("addresses", "first", "count")
BATCH_MODES = ("first", "count")
MAX_PATTERNS, MAX_PAGE, MAX_MATCHES, MAX_TIMEOUT_MS = 32, 500, 100_000, 30_000
DEFAULT_PAGE, DEFAULT_MATCHES = 50, 5000
COMMON_KEYS = ("scope", "mode", "max_matches", "timeout_ms", "diagnostics")


class Options(NamedTuple):
    mode: str
    scope: Scope
    scope_path: str
    scope_given: bool
    max_matches: int
    timeout_ms: int
    diagnostics: bool


class ScanRequest(NamedTuple):
    options: Options
    position: Position  # a new scan's has the generation 0
    limit: int


class BatchRequest(NamedTuple):
    options: Options
    patterns: dict[str, Pattern]


def parse_scan(arguments: dict[str, Any], cursors: Cursors) -> ScanRequest:
    fields = Fields(arguments, "", Code.INVALID_ARGUMENT, ("pattern", "cursor", "limit", *COMMON_KEYS))
    if fields.get("cursor") is not None:
        fields.bar(("pattern", "scope", "mode", "max_matches"), "with a cursor, which carries the scan")
        options, limit = parse_options(fields, MODES), fields.integer("limit", DEFAULT_PAGE, 1, MAX_PAGE)
        position = cursors.read(fields.get("cursor"))
        options = options._replace(scope=position.scope, scope_given=True, max_matches=position.max_matches)
        return ScanRequest(options, position, limit)
    if fields.get("pattern") is None:
        raise fields.refusal("pattern", "is missing: give a pattern to start a scan, or a cursor to continue one")
    fields.bar(["cursor"], "with a pattern")
    pattern = pattern_field(fields, "pattern")
    options = parse_options(fields, MODES)
    if options.mode != "addresses":
        fields.bar(["limit"], f"in the mode {options.mode}")
    limit = fields.integer("limit", DEFAULT_PAGE, 1, MAX_PAGE)
    return ScanRequest(options, Position(pattern, options.scope, options.max_matches), limit)


def parse_batch(arguments: dict[str, Any]) -> BatchRequest:
    fields = Fields(arguments, "", Code.INVALID_ARGUMENT, ("patterns", *COMMON_KEYS))
    patterns = keyed_patterns(fields)
    return BatchRequest(parse_options(fields, BATCH_MODES), patterns)


def parse_options(fields: Fields, modes: Sequence[str]) -> Options:
    mode = fields.choice("mode", modes, modes[0], Code.INVALID_MODE)
    if mode == "first":
        fields.bar(["max_matches"], "in the mode first")
    return Options(
        mode,
        parse_scope(fields.get("scope"), fields.path("scope")),
        fields.path("scope"),
        scope_given=fields.get("scope") is not None,
        max_matches=1 if mode == "first" else fields.integer("max_matches", DEFAULT_MATCHES, 1, MAX_MATCHES),
        timeout_ms=fields.integer("timeout_ms", MAX_TIMEOUT_MS, 100, MAX_TIMEOUT_MS),
        diagnostics=fields.boolean("diagnostics"),
    )


def keyed_patterns(fields: Fields) -> dict[str, Pattern]:
    patterns: dict[str, Pattern] = {}
    for index, item in enumerate(fields.array("patterns", MAX_PATTERNS)):
        entry = Fields(item, f"patterns[{index}]", Code.INVALID_ARGUMENT, ("key", "pattern"))
        if (key := entry.text("key", entry.get("key"), 64)) in patterns:
            raise entry.refusal("key", f"repeats {quoted(key)}")
        patterns[key] = pattern_field(entry, "pattern")
    return patterns


def pattern_field(fields: Fields, key: str) -> Pattern:
    try:
        return parse_pattern(fields.get(key))
    except MemscopeError as error:
        raise error.recoded(error.error, field=fields.path(key)) from None
