"""Gathers a watchpoint's hits by where the thread went on."""

import threading

from memscope_mcp.target import MAX_WATCHED_INSTRUCTIONS, Access


class AccessTally:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._by_place: dict[tuple[int, int], Access] = {}
        self._dropped = 0
        self._lock = threading.Lock()

    def add(self, access: Access, *, is_call: bool = False) -> None:
        """Calls through the watched bytes all go on at one place, so their return addresses tell them apart."""
        place = (access.registers["rip"], access.stack_top if is_call else 0)
        with self._lock:
            if before := self._by_place.get(place):
                newest = access if access.moment >= before.moment else before
                self._by_place[place] = newest._replace(total=before.total + access.total)
            elif len(self._by_place) < MAX_WATCHED_INSTRUCTIONS:
                self._by_place[place] = access
            else:
                self._dropped += access.total

    def drop(self, count: int) -> None:
        with self._lock:
            self._dropped += count

    def take(self) -> tuple[list[Access], int]:
        with self._lock:
            taken = list(self._by_place.values()), self._dropped
            self._by_place, self._dropped = {}, 0
        return taken
