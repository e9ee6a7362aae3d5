"""Code that the program or another tool replaces: before we patch it, meanwhile, or afterwards."""

import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from memscope_mcp.arch.relocate import jump
from tests.support.child import LIBRARY, LIBRARY_SUFFIX, PAGE, WINDOWS
from tests.support.client import Server
from tests.support.plugins import write_file
from tests.support.workloads import Workloads, events, failure

PAUSING = """
import time
from pathlib import Path
from memscope_mcp.plugins import PluginBase
from memscope_mcp.changes.writer import Writer

class Pausing(PluginBase):
    name = description = instructions = "pausing"

    def register(self, ctx):
        stop_threads, hold = Writer.stop_threads, Path(__file__).with_name("hold")

        def pause_first(writer):
            if hold.exists():
                hold.write_text("waiting")
            while hold.exists():
                time.sleep(0.01)
            return stop_threads(writer)

        Writer.stop_threads = pause_first
        return {}
"""


@pytest.fixture(scope="module")
def pausing_server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    write_file(home / "plugins" / "pausing.py", PAUSING)
    with Server(home) as server:
        yield server


class Swapper:
    """Loads a library, and later another with the same code in its place."""

    def __init__(self, server, work, folder):
        self._server, self._work, self._folder = server, work, folder
        self.name = f"first{LIBRARY_SUFFIX}"
        server.ok("attach", pid=work.child.pid)
        server.lua(f"stopEvents(traceFunction({work['mix']}))")  # so that nothing of ours takes the place later
        self._library = self._load(self.name, LIBRARY.read_bytes())
        server.ok("modules", refresh=True)
        self.function = server.lua(f"return getAddress('{self.name}!library_function')")
        self.code = self.code_now()

    def code_now(self):
        return self._work.child.peek(self.function, 16)

    def swap(self, name=f"second{LIBRARY_SUFFIX}", change=lambda image: image):
        assert self._work.run("unload", self._library.handle)
        self._library = self._load(name, change(LIBRARY.read_bytes()))
        assert self._library["library_function"] == self.function

    def swap_just_before_the_stop(self, script, **how):
        hold = self._server.home / "plugins" / "hold"
        hold.touch()
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(self._server.ok, "lua", script=script)
            try:
                while not hold.read_text():
                    assert not reply.done(), reply.result()
                    time.sleep(0.01)
                self.swap(**how)
            finally:
                hold.unlink()
            return reply.result()

    def _load(self, name, image):
        (self._folder / name).write_bytes(image)
        return Workloads(self._work.child, self._folder / name)


@pytest.fixture
def swapper(pausing_server, work, tmp_path):
    return Swapper(pausing_server, work, tmp_path)


def rebuilt(image):
    """With another time of linking, or another build id."""
    at = struct.unpack_from("<I", image, 60)[0] + 8 if WINDOWS else image.index(b"\3\0\0\0GNU\0") + 8
    return image[:at] + bytes([image[at] ^ 1]) + image[at + 1 :]


CHANGES = ["traceFunction(FUNCTION)", "patchBytes(FUNCTION, 'C3')"]


@pytest.mark.parametrize("call", CHANGES)
def test_another_library_comes_just_before_the_stop(swapper, call):
    reply = swapper.swap_just_before_the_stop(call.replace("FUNCTION", str(swapper.function)))
    assert swapper.code_now() == swapper.code
    assert "TARGET_CHANGED" in reply["warnings"]["reasons"][0]


@pytest.mark.parametrize("call", CHANGES)
@pytest.mark.parametrize("is_rebuild", [False, True])
def test_an_address_from_a_library_that_has_been_replaced(pausing_server, swapper, call, is_rebuild):
    swapper.swap(swapper.name, rebuilt) if is_rebuild else swapper.swap()
    code, cause = failure(pausing_server, call := call.replace("FUNCTION", str(swapper.function)))
    assert (code, swapper.name in cause, swapper.code_now()) == ("TARGET_CHANGED", True, swapper.code)
    assert pausing_server.lua(f"return {call}")


def test_another_library_comes_just_before_a_hook_is_removed(pausing_server, swapper):
    other = b"\x90" + swapper.code[1:]
    trace = pausing_server.lua(f"return traceFunction({swapper.function})")
    swapper.swap_just_before_the_stop(f"stopEvents({trace})", change=lambda image: image.replace(swapper.code, other))
    assert swapper.code_now() == other


@pytest.mark.parametrize("is_late", [False, True])
def test_an_undo_leaves_another_library_alone_that_has_the_patched_bytes(pausing_server, swapper, is_late):
    patched = b"\xc3" + swapper.code[1:]
    pausing_server.lua(f"patchBytes({swapper.function}, 'C3')")
    how, undo = {"change": lambda image: image.replace(swapper.code, patched)}, "return undoChanges()"
    if is_late:
        reply = swapper.swap_just_before_the_stop(undo, **how)
    else:
        swapper.swap(**how)
        pausing_server.ok("modules", refresh=True)
        reply = pausing_server.ok("lua", script=undo)
    assert swapper.code_now() == patched
    (conflict,) = reply["results"]["return"]["conflicts"]
    assert swapper.name in conflict["reason"]


# Another tool's patch on `function`, which adds 100 to the result
DETOURED = """
    align 16
    padding:
        db cccccccccc
    function:
        db {entry}
    rest:
        mov eax, 1
        ret
    detour:
        call rest
        add eax, 100
        ret
    pointer:
        dq 0
"""


def detoured(work, kind):
    """The address of `function` in the code above, and what puts the patch in."""
    labels = work.code(DETOURED.format(entry="90" * 16))
    function, detour = labels["function"], labels["detour"]
    work.child.protect(function & -PAGE, "rwx")
    work.child.poke(labels["pointer"], struct.pack("<Q", detour))
    far_jump = b"\xff\x25\0\0\0\0" + struct.pack("<Q", detour)
    at, code = {
        "near": (function, jump(function, detour)),
        "far": (function, far_jump),
        "through a pointer": (function, b"\xff\x25" + struct.pack("<i", labels["pointer"] - function - 6)),
        "hot": (labels["padding"], jump(labels["padding"], detour) + b"\xeb\xf9"),
        "far, further in": (function + 2, far_jump),
    }[kind]
    return function, lambda: work.child.poke(at, code)


@pytest.mark.parametrize("kind", ["near", "far", "through a pointer"])
def test_a_function_with_another_tools_jump_is_hooked_and_gets_it_back(server, work, child, kind):
    function, put_in = detoured(work, kind)
    put_in()
    theirs = child.peek(function, 16)
    trace = server.lua(f"return traceFunction({function})")
    assert work.run(function) == 101
    assert [row["result"] for row in events(server, trace)] == [101]
    server.lua(f"stopEvents({trace})")
    assert (child.peek(function, 16), work.run(function)) == (theirs, 101)


@pytest.mark.parametrize(("kind", "cause"), [("hot", "hot-patched"), ("far, further in", "another tool")])
def test_a_patch_that_ours_would_cut_in_two_is_refused(server, work, kind, cause):
    function, put_in = detoured(work, kind)
    put_in()
    code, detail = failure(server, f"traceFunction({function})")
    assert (code, cause in detail, work.run(function)) == ("UNSAFE_PATCH", True, 101), detail


@pytest.mark.parametrize("kind", ["near", "far", "hot"])
def test_unhooking_leaves_a_later_patch_alone(server, work, child, kind):
    function, put_in = detoured(work, kind)
    trace = server.lua(f"return traceFunction({function})")
    ours = child.peek(function - 5, 21)
    put_in()
    theirs = child.peek(function - 5, 21)
    server.lua(f"stopEvents({trace}) detach()")
    assert (child.peek(function - 5, 21), work.run(function)) == (theirs, 101)
    child.poke(function - 5, ours)  # as that tool does when it leaves
    assert work.run(function) == 1


def test_unhooking_does_not_bring_back_a_patch_that_was_taken_out(server, work, child):
    function, put_in = detoured(work, "near")
    put_in()
    trace = server.lua(f"return traceFunction({function})")
    child.poke(function, b"\x90" * 5)
    server.lua(f"stopEvents({trace})")
    assert work.run(function) == 1


def test_hook_code_that_a_tool_has_patched_is_not_used_again(server, work, child):
    """Some tools follow a function's jump, and patch where it leads."""
    hook = f"return hookFunction({work['identity']}).trampoline"
    entry = int(server.lua(f"createRingBuffer() {hook}"), 16)
    child.protect(entry & -PAGE, "rwx")
    child.poke(entry, b"\x31\xc0\xc3")  # xor eax, eax; ret
    server.lua(f"unhookFunction({work['identity']}) {hook}")
    assert work.run("identity", 5) == 5


def test_no_function_of_a_list_is_patched_if_a_library_goes_just_before_the_stop(pausing_server, swapper, work, child):
    code = child.peek(work["identity"], 16)
    reply = swapper.swap_just_before_the_stop(f"traceFunction({{{work['identity']}, {swapper.function}}})")
    assert "TARGET_CHANGED" in reply["warnings"]["reasons"][0]
    assert (child.peek(work["identity"], 16), swapper.code_now()) == (code, swapper.code)
    assert pausing_server.lua("return #listHooks()") == 0
