"""The step that uses the mono plugin, while the animal's collector runs."""

import time

from zoo.operations import Operations
from zoo.record import FatalHarmError

_FIELD = "mono!Mascot.Current"


def use_plugin(operations: Operations) -> None:
    """Find and read objects that keep being replaced and moved, and freeze a field of whichever is the present one."""
    server, value = operations.server, operations.random.randrange(1000, 2000)
    if server.lua("findInstances", "mono!Mascot")["count"] < 1:
        raise FatalHarmError("a live object was not found", _FIELD)
    server.lua("freezeValue", f"{_FIELD}->mood", value)
    frozen = set()
    for _ in range(300):  # each object lives so briefly that a read seldom finds it frozen
        mascot = server.lua("readValue", f"*{_FIELD}")
        if mascot["name"] != str(mascot["number"]):
            raise FatalHarmError("an object was read torn", str(mascot))
        if mascot["mood"] == value:
            frozen.add(mascot["number"])
        if len(frozen) > 1:  # the freeze has gone on to another object
            operations.record.done["plugin"] += 1
            break
        time.sleep(0.01)
    server.lua("unfreezeValue")
