"""Finds the objects of a class that a plugin's runtime knows."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import partial

import numpy as np

from memscope_mcp.analysis.instances import InstanceSearch, ObjectSet, holders
from memscope_mcp.cancel import Token
from memscope_mcp.errors import Code, MemscopeError, quoted, suggestion
from memscope_mcp.program.collectors import steadily
from memscope_mcp.program.instance_source import InstanceSource
from memscope_mcp.program.program import Program
from memscope_mcp.scanning.engine import Workers
from memscope_mcp.scanning.sets import Status
from memscope_mcp.scanning.storage import Array, Storage
from memscope_mcp.scanning.words import WritableWords
from memscope_mcp.target.spans import ALL_MEMORY, merged


class AddedInstanceSearch:
    def __init__(self, program: Program, workers: Workers, token: Token) -> None:
        self._program = program
        self._workers = workers
        self._token = token

    def run(self, name: str, storage: Storage, *, derived: bool) -> ObjectSet:
        """Return the objects of a plugin's class of this name, or else those of a C++ class."""
        sources = dict(self._program.instance_sources)
        label, mark, pattern = name.partition("!")
        if is_named := bool(mark) and label.casefold() in sources:
            sources = {label.casefold(): sources[label.casefold()]}
        pattern = (pattern if is_named else name).strip().removeprefix("{").removesuffix("}")
        failure = None
        for source in sources.values():
            try:
                classes = source.first_words(partial(_fits, pattern), derived=derived)
            except MemscopeError as error:
                failure = failure or error  # which must not stand in the way of a C++ class
                continue
            if classes is not None:
                found, status = steadily(self._program, partial(self._search, source, classes))
                return ObjectSet(f"objects of {name}", storage.keep(found), classes, {}, status)
        if is_named:
            raise failure or MemscopeError(
                Code.NOT_FOUND, f"{label} has no class {quoted(pattern)}.{self._nearest(sources, pattern)}"
            )
        try:
            return InstanceSearch(self._program, self._workers, self._token).run(name, storage, derived=derived)
        except MemscopeError as error:
            if error.error is not Code.NOT_FOUND:
                raise
            if not failure and (near := self._nearest(sources, pattern)):
                failure = MemscopeError(Code.NOT_FOUND, f"No loaded class is {quoted(pattern)}.{near}")
            raise failure or error from None

    def _nearest(self, labels: Iterable[str], name: str) -> str:
        """Offer names that are spelled much like this one. A source raises if its class is not loaded yet."""
        names: list[str] = []
        for label in labels:
            if types := self._program.types.catalog.added.get(label):
                types.types_named(name)
                names += types.names()
        return suggestion(name, names if "." in name else {each.rpartition(".")[2] for each in names})

    def _search(self, source: InstanceSource, classes: Mapping[int, str]) -> tuple[Array, Status]:
        """Return each object's address and first word, in one flat array."""
        if not classes:
            return np.empty(0, np.int64), Status()
        places = source.places()
        within = ALL_MEMORY if places is None else merged(places)
        words = WritableWords(self._program, self._workers, self._token, within=within)
        parts = words.map(partial(holders, np.array(sorted(classes), words.dtype)))
        hits = np.concatenate([np.empty(0, np.int64), *parts]).reshape(-1, 2)
        live = np.asarray(source.live(hits[:, 0]), np.int64)
        is_live = np.zeros(len(hits), bool)
        is_live[np.searchsorted(hits[:, 0], live)] = True
        status = words.status
        if self._program.dump and source.epoch() is None:
            status = Status("collecting").after(status)
        return hits[is_live].reshape(-1), status


def _fits(pattern: str, name: str) -> bool:
    """Return whether a class has the wanted name, which may lack its namespaces and outer classes."""
    if "*" not in pattern and "?" not in pattern:
        return name.endswith(pattern) and name[: -len(pattern)][-1:] in ("", ".", "/", "+")
    pattern = pattern.replace("[", "[[]")
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"*[./+]{pattern}")
