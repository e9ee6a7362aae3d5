"""The stoppable pattern matcher against Lua's own."""

import random

import pytest
from lupa.lua54 import LuaRuntime

from memscope_mcp.lua.state import Services, State
from memscope_mcp.settings import Settings

PIECES = [
    *("a", "b", "a", ".", "%a", "%d", "%S", "[ab]", "[^a]", "[a-c%]]", "[]]", "%.", "%(", " ", "\0", "\xe9", "]"),
    *("*", "*", "+", "-", "?", "(", "(", ")", ")", "()", "(a*)", "(.-)", "(%w+)", "^", "$", "%1", "%2", "%0"),
    *("%b()", "%baa", "%f[%a]", "%f[^a]", "%f", "%", "[", "%b("),
]
TRIAL = rb"""
return function(subject, pattern, init, replacement)
  local function shown(ok, ...)
    local parts = table.pack(...)
    for index = 1, parts.n do parts[index] = type(parts[index]) .. " " .. tostring(parts[index]) end
    return ok and table.concat(parts, "|") or "error"
  end
  local function all()
    local found = {}
    for a, b in string.gmatch(subject, pattern, init) do found[#found + 1] = shown(true, a, b) end
    return table.concat(found, ";")
  end
  return table.concat({
    shown(pcall(string.find, subject, pattern, init)),
    shown(pcall(string.match, subject, pattern, init)),
    shown(pcall(all)),
    shown(pcall(string.gsub, subject, pattern, replacement, init)),
    shown(pcall(string.gsub, subject, pattern, {a = "A", ab = false, [1] = 9, b = {}})),
    shown(pcall(string.gsub, subject, pattern, function(a, b) return b or a ~= "a" and "<" .. a .. ">" end)),
  }, "\n")
end
"""


@pytest.mark.parametrize("seed", range(10))
def test_agrees_with_lua(seed):
    native = LuaRuntime(encoding=None).execute(TRIAL)
    state = State(Settings(), Services(lambda: False, print, print, print), pattern_steps=0)
    (ours,), _ = state.execute(TRIAL, "trial")
    rng = random.Random(seed)
    matched = 0
    for _ in range(1500):
        subject = "".join(rng.choices("aaabb1 ().]\0\xe9^", k=rng.randrange(12))).encode("latin-1")
        pattern = "".join(rng.choices(PIECES, k=rng.randrange(6))).encode("latin-1")
        trial = (
            subject,
            pattern,
            rng.choice([None, None, 0, 2, -3, 20]),
            rng.choice([b"", b"<%0>", b"%1%%", b"%2", b"%"]),
        )
        expected = native(*trial)
        assert ours(*trial) == expected, trial
        matched += expected.startswith(b"number")
    assert matched > 200
