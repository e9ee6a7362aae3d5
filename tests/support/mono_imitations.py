"""The libraries that tests/programs/managed/imitation.c becomes, and what is in them."""

from tests.support.child import WINDOWS

NEW, OLD = ("mono-2.0-bdwgc.dll", "mono.dll") if WINDOWS else ("libmonobdwgc-2.0.so", "libmono.so")
READ_PLAYER = 'readValue("*mono!Game.Player.Local")'
LIST = 'findTypes("mono!*")'
PLAYER = {
    "id": 7,
    "health": 731,
    "team": "Blue",
    "names": ["Ann", "Bob"],
    "ammo": [{"key": "bolt", "value": 4}, {"key": "arrow", "value": 9}],
}
