"""Every aligned pointer in some memory, sorted by where it leads."""

from collections.abc import Sequence

import numpy as np

from memscope_mcp.scanning.pointers.pile import Pile, Pointers
from memscope_mcp.scanning.pointers.space import Space
from memscope_mcp.scanning.storage import Array
from memscope_mcp.scanning.words import WritableWords
from memscope_mcp.target.spans import Span

BATCH = 1 << 16  # rows that are worked on at once, so that temporary arrays stay small
_MARK = 1  # slots are aligned, so until they are sorted this bit can say that the pointer leads to an object's start
_OBJECT_ALIGNMENT = 8  # the least that allocators give, in 32-bit programs too
_SELF_REACH_WORDS = 3  # an empty `std::list` or `std::map` points back at its own head, which is at most so far away
_WORDS_BEFORE_BUFFER, _BUFFER_SIZE = 2, 16  # in libstdc++, a string is a pointer, a length and a buffer for short text


class PointerMap:
    """Reads all of `words`. `roots` are the pointers in modules and `others` the rest, both by rising value.

    `object_starts` are the places at which an object probably starts, rising.
    """

    def __init__(self, words: WritableWords, space: Space, modules: Sequence[Span], stacks: Sequence[Span]) -> None:
        self.space = space
        self.word_size = words.size
        self.stack_edges = space.edges(stacks)
        self._module_edges = space.edges(modules)
        self._roots, self._others = Pile(space.dtype), Pile(space.dtype)
        words.map(self._collect)
        self.roots, self.others = self._roots.by_value(), self._others.by_value()
        self.object_starts = self._take_marks()

    def _collect(self, address: int, words: Array) -> None:
        """Add the pointers in one chunk of memory to the piles."""
        origin = self.space.places(np.array([address]))[0]
        for first in range(0, len(words), BATCH):
            indices, values = self.space.pointers_among(words[first : first + BATCH])
            indices += first
            slots = indices.astype(self.space.dtype) * self.word_size + origin
            module_runs = _runs_inside(self._module_edges, slots)
            slots |= self._lead_to_starts(Pointers(slots, values), words, indices)  # the mark
            found, done = Pointers(slots, values), 0
            for run in module_runs:
                self._others.add(found.chosen(slice(done, run.start)))
                self._roots.add(found.chosen(run))
                done = run.stop
            self._others.add(found.chosen(slice(done, None)))

    def _lead_to_starts(self, pointers: Pointers, words: Array, indices: Array) -> Array:
        """Return whether each pointer, which is the word at its index, shows where an object starts.

        It must be aligned. Stacks do not count: they are full of pointers to single fields. Nor do members that point
        into themselves.
        """
        slots, values = pointers
        is_start: Array = values & (_OBJECT_ALIGNMENT - 1) == 0
        is_start &= (values > slots) | (slots - values > _SELF_REACH_WORDS * self.word_size)
        for run in _runs_inside(self.stack_edges, slots):
            is_start[run] = False
        maybe_strings = np.flatnonzero(values - slots == _WORDS_BEFORE_BUFFER * self.word_size)
        if len(maybe_strings):
            strings = _short_strings(words, indices[maybe_strings])
            is_start[np.searchsorted(indices, strings)] = False
        return is_start

    def _take_marks(self) -> Array:
        """Clear the mark in every slot. Return the places that the marked pointers lead to, rising and each once."""
        starts = np.empty(len(self.roots.slots) + len(self.others.slots), self.space.dtype)
        count = 0
        for pointers in (self.roots, self.others):
            for first in range(0, len(pointers.slots), BATCH):
                slots, values = pointers.chosen(slice(first, first + BATCH))
                marks = slots & _MARK
                slots -= marks
                fresh = _distinct(values.compress(marks == _MARK))
                starts[count : count + len(fresh)] = fresh
                count += len(fresh)
        starts[:count].sort(kind="stable")  # which only merges the two rising runs
        return _distinct(starts[:count])


def _runs_inside(edges: Array, slots: Array) -> list[slice]:
    """Return the runs of these rising slots that lie in the spans with these edges."""
    cuts = np.searchsorted(slots, edges)
    return [slice(start, end) for start, end in cuts.reshape(-1, 2)[cuts[::2] < cuts[1::2]].tolist()]


def _short_strings(words: Array, indices: Array) -> Array:
    """Of words that point just past the next one, keep those where that is the length of the text which follows."""
    words_in_string = _WORDS_BEFORE_BUFFER + _BUFFER_SIZE // words.itemsize
    indices = indices[indices + words_in_string <= len(words)]
    lengths = words[indices + 1]
    is_short = (lengths >= 0) & (lengths < _BUFFER_SIZE)
    indices, lengths = indices[is_short], lengths[is_short]
    text = words.view(np.uint8)
    ends = (indices + _WORDS_BEFORE_BUFFER) * words.itemsize + lengths
    has_length = (text[ends] == 0) & ((lengths == 0) | (text[ends - 1] != 0))
    return indices[has_length]


def _distinct(values: Array) -> Array:
    """Return each of these rising values once. It works in place."""
    count = min(len(values), 1)
    for first in range(1, len(values), BATCH):
        batch = values[first : first + BATCH]
        predecessors = values[first - 1 : first - 1 + len(batch)]
        fresh = batch.compress(batch != predecessors)
        values[count : count + len(fresh)] = fresh
        count += len(fresh)
    return values[:count]
