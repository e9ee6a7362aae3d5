"""`locals` in CPython, which MSVC has optimised."""

import sys

from tests.support.marks import needs_x64
from tests.types.test_locals import by_function, waiting

pytestmark = needs_x64
CODE = "import os, time; print(os.getpid(), flush=True); time.sleep(777)"
UNTIL_ASLEEP = """
while true do
  local frames = backtrace(%d, {locals = true}).frames
  for index, frame in ipairs(frames) do
    if index > 2 and frame.at:find("!pysleep") and frames[1].at:find("Wait") then return frames end
  end
end"""


def test_cpython_shows_what_it_was_asked_to_do(shared_server):
    with waiting(shared_server, sys._base_executable, "-S", "-c", CODE) as tid:
        found = by_function(shared_server.lua(UNTIL_ASLEEP % tid, timeout=100))
    assert found["time_sleep"]["timeout"] == 777 * 10**9
    assert found["time_sleep"]["self"]["error"] == "OPTIMIZED_OUT"  # its home slot is listed, and never written
    assert found["pysleep"]["relative_timeout"]["QuadPart"] == -777 * 10**7
    events = found["pysleep"]["events"]  # only the main thread enters its block
    assert (events["error"], len(events["holds"])) == ("VALUE_UNKNOWN", 2)
    assert found["PyRun_SimpleStringFlags"]["command"] == f"{CODE}\n"
