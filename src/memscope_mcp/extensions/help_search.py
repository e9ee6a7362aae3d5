"""Finds the pages of `help` that answer a question in plain words."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_ENDING = re.compile(r"(?<=...)(ing|ed|es|e|s)$")
_FILLERS = re.compile(
    r"\b(a|an|and|are|by|can|did|do|does|for|from|how|i|in|is|it|its|me|my|of|on|out|that|the|this|to|what|where"
    r"|which|who|why|with)\b"
)
# What people call the subjects of some topics, beyond the words of their headings.
_OTHER_WORDS = {
    "values": "health ammo money score counter infinite",
    "types": "struct member layout",
    "crash": "segfault core minidump exception abort",
    "hang": "stuck blocked",
    "patches": "nop instruction",
    "strings": "text used xref",
    "netcap": "network packet tcp udp loopback",
}
_IN_THE_BODY, _IN_THE_HEADING, _IN_THE_NAME = 1, 4, 5
_SHARE_OF_THE_BEST = 0.5


class Entry(NamedTuple):
    name: str
    heading: str  # the line that stands for it in a list
    body: str


def ranked(question: str, entries: Iterable[Entry]) -> list[Entry]:
    """Return the entries that fit best, the best first. Rare words count for more."""
    weights = {entry: _weights(entry) for entry in entries}
    scores = dict.fromkeys(weights, 0.0)
    for stem in sorted(_stems(question)):
        having = [entry for entry in weights if stem in weights[entry]]
        for entry in having:
            scores[entry] += math.log(1 + len(weights) / len(having)) * weights[entry][stem]
    least = max(scores.values(), default=0) * _SHARE_OF_THE_BEST
    return sorted((entry for entry, score in scores.items() if score > least), key=lambda entry: -scores[entry])


def _weights(entry: Entry) -> dict[str, int]:
    heading = f"{entry.heading} {_OTHER_WORDS.get(entry.name, '')}"
    parts = ((entry.body, _IN_THE_BODY), (heading, _IN_THE_HEADING), (entry.name, _IN_THE_NAME))
    return {stem: weight for text, weight in parts for stem in _stems(text)}


def _stems(text: str) -> set[str]:
    """Return the words that carry meaning, so that "freezing" and freezeValue both have the stem of "freeze"."""
    words = _FILLERS.sub("", " ".join(_WORD.findall(text)).casefold())
    return {_ENDING.sub("", word) for word in words.split()}
