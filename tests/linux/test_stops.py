"""A stop must not show in the system call that a thread was in."""

import errno
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from typing import NamedTuple

import pytest

from memscope_mcp import __version__
from memscope_mcp.backends.linux import procfs
from memscope_mcp.backends.linux.tracer.client import Tracer
from tests.support.child import MIB, PROGRAMS, built_for
from tests.support.client import Server
from tests.support.marks import both_widths, needs_x64, only_32_bits
from tests.support.raw import RawServer
from tests.support.started import started, wait_until

pytestmark = needs_x64

DATA = (bytes(range(251)) * 4200)[:MIB]
PART = MIB // 8
STOPS = {
    "registers": "assert(getRegisters(getThreads()[1].tid))",
    "trace": "stopEvents(traceFunction('one_call!add'))",
    "watch": "stopEvents(watchMemory('one_call!watched', 8))",
    "call": "assert(call('one_call!add', 1, 2) == 13)",
    "alloc": "assert(free(alloc(8)))",
}
NO_CHANGE = "patchBytes('one_call!watched', '00')"
EVERY_STOP = {64: " ".join(STOPS.values()), 32: f"{STOPS['registers']} {NO_CHANGE} {STOPS['alloc']} {NO_CHANGE}"}


class Report(NamedTuple):
    result: int
    milliseconds: int
    is_intact: int


class OneCall:
    """tests/programs/linux/one_call.c, asleep in its call. `peer` is the other end of its descriptor."""

    def __init__(self, stack, name, milliseconds=0, *options, bits=64):
        if name in ("write", "writev"):
            ours, theirs = os.pipe()
        else:
            pair = socket.socketpair(type=socket.SOCK_DGRAM if name.endswith("mmsg") else socket.SOCK_STREAM)
            ours, theirs = (end.detach() for end in pair)
        self.peer = stack.enter_context(os.fdopen(ours, "rb" if name.startswith("write") else "r+b", 0))
        if name.startswith("recv"):
            self.peer.write(DATA[:PART])
        command = [built_for(bits, PROGRAMS / "one_call"), name, str(theirs), str(milliseconds), *options]
        self.process = stack.enter_context(started(*command, pass_fds=[theirs]))
        self.pid, self._name = self.process.pid, name
        os.close(theirs)
        assert self.process.stdout.readline() == b"ready\n"
        wait_until(lambda: procfs.stat(self.pid).state == "S")

    def has_reported(self):
        return bool(select.select([self.process.stdout], [], [], 0)[0])

    def report(self):
        return Report(*map(int, self.process.stdout.readline().split()))

    def complete_transfer(self):
        assert not self.has_reported(), self.report()
        if self._name.startswith("recv"):
            for start in range(PART, MIB, PART):
                assert self.peer.write(DATA[start : start + PART]) == PART
        else:
            received = b""
            while len(received) < MIB:
                received += self.peer.read(MIB)
            assert received == DATA
        report = self.report()
        assert (report.result, report.is_intact) == (MIB, True)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def is_traced(pid):
    return bool(procfs.status_number(pid, "TracerPid"))


@both_widths
@pytest.mark.parametrize(
    "name",
    ["write", "writev", "send", "sendmsg", "sendmmsg", "sendfile", "recv", "recv_low_water", "recvmsg", "recvmmsg"],
)
def test_a_blocked_transfer_is_not_cut_short(shared_server, stack, name, bits):
    check_blocked_transfer(shared_server, OneCall(stack, name, bits=bits), bits)


@only_32_bits
@pytest.mark.parametrize(
    ("name", "way"),
    [
        *((name, "socketcall") for name in ("send", "sendmsg", "sendmmsg", "recv", "recvmsg", "recvmmsg")),
        ("writev", "int80"),
        ("recvmmsg", "time64"),
    ],
)
def test_nor_one_that_is_made_in_another_way(shared_server, stack, name, way, bits):
    check_blocked_transfer(shared_server, OneCall(stack, name, 0, way, bits=bits), bits)


def check_blocked_transfer(server, call, bits):
    server.ok("attach", pid=call.pid)
    server.lua(EVERY_STOP[bits])
    call.complete_transfer()
    wait_until(lambda: not is_traced(call.pid))


@pytest.mark.parametrize("name", ["write", "recv", "recvmmsg"])
def test_nor_by_a_read_only_dump_from_a_server_that_then_ends(tmp_path, stack, name):
    call = OneCall(stack, name)
    with Server(tmp_path, "--read-only") as server:
        server.ok("attach", pid=call.pid)
        server.lua(f"saveDump([[{tmp_path / 'core'}]])")
    call.complete_transfer()


def test_nor_by_a_server_that_is_killed_while_it_stops_the_thread(tmp_path, stack):
    call = OneCall(stack, "write")
    with RawServer(tmp_path) as raw:
        raw.call("attach", pid=call.pid)
        raw.start("lua", script=f"while true do {STOPS['trace']} {STOPS['alloc']} end")
        wait_until(lambda: procfs.stat(call.pid).state == "t")
        tracer = procfs.status_number(call.pid, "TracerPid")
        raw.process.kill()
    call.complete_transfer()
    wait_until(lambda: procfs.process(tracer) is None)


@pytest.mark.parametrize("name", ["epoll_wait", "timed_read"])
@both_widths
def test_a_dump_of_a_thread_in_a_timed_wait(tmp_path, shared_server, stack, name, bits):
    call = OneCall(stack, name, 60_000, bits=bits)
    shared_server.ok("attach", pid=call.pid)
    shared_server.lua(f"saveDump([[{tmp_path / 'core'}]])")
    call.peer.write(b"d")
    assert call.report().result == 1


def test_a_watch_leaves_a_sleeping_thread_alone(shared_server, stack):
    call = OneCall(stack, "write")
    switches = procfs.status_number(call.pid, "voluntary_ctxt_switches")
    shared_server.ok("attach", pid=call.pid)
    shared_server.lua(STOPS["watch"])
    assert procfs.status_number(call.pid, "voluntary_ctxt_switches") == switches


@both_widths
def test_the_programs_own_signals_act_on_a_continued_transfer_as_they_would_have(shared_server, stack, bits):
    call = OneCall(stack, "write", 0, "handler", bits=bits)
    shared_server.ok("attach", pid=call.pid)
    shared_server.lua(STOPS["alloc"])
    first = call.peer.read(MIB)
    wait_until(lambda: select.select([call.peer], [], [], 0)[0] and procfs.stat(call.pid).state == "S")
    os.kill(call.pid, signal.SIGWINCH)  # it is ignored, though not before it has reached the tracer
    shared_server.lua(STOPS["alloc"])
    assert not call.has_reported()
    os.kill(call.pid, signal.SIGUSR1)
    report = call.report()
    assert (first + call.peer.read(MIB), report.is_intact) == (DATA[: report.result], True)


@both_widths
@pytest.mark.parametrize("frame", ["plain", "siginfo"])
def test_the_place_to_which_a_signal_handler_will_return_is_known(session, stack, frame, bits):
    call = OneCall(stack, "write", 0, "int80", "handler", "stay", frame, bits=bits)
    after_the_call = int(procfs.read_file(call.pid, "syscall").split()[-1], 16)
    os.kill(call.pid, signal.SIGUSR1)
    assert call.process.stdout.readline() == b"handling\n"
    with session.attach(None, call.pid).attachment.writer.stop_threads() as (thread,):
        found = [thread.goes_on_within(range(at, at + 1)) for at in (after_the_call, after_the_call + 1)]
    assert found == [True, False]


@both_widths
def test_a_transfer_that_ends_early_by_itself_keeps_its_count(shared_server, stack, bits):
    call = OneCall(stack, "recv", bits=bits)
    shared_server.ok("attach", pid=call.pid)
    shared_server.lua(STOPS["alloc"])
    call.peer.write(DATA[PART : PART + 5])
    call.peer.close()
    assert call.report()[::2] == (PART + 5, True)


@both_widths
def test_a_wait_for_several_completions_gets_them_all(shared_server, stack, bits):
    call = OneCall(stack, "recv_events", bits=bits)
    shared_server.ok("attach", pid=call.pid)
    shared_server.lua(EVERY_STOP[bits])
    call.peer.close()
    assert call.report()[::2] == (-212, True)


WRITER = "import sys\nblock = bytes(4 << 20)\nfor _ in range(COUNT): sys.stdout.buffer.write(block)"


@pytest.mark.parametrize("program", ["dd", "python"])
def test_calls_and_allocations_do_not_shorten_running_transfers(shared_server, program):
    count, sizes = {"dd": (40, []), "python": (100, [])}[program]
    command = {
        "dd": ("dd", "if=/dev/urandom", "bs=4M", f"count={count}", "status=none"),
        "python": (sys.executable, "-uc", WRITER.replace("COUNT", str(count))),
    }[program]
    with started(*command, stdin=subprocess.DEVNULL) as process:
        sizes.append(len(process.stdout.read(1)))
        shared_server.ok("attach", pid=process.pid)
        for _ in range(count - 2):
            reader = threading.Thread(target=lambda: sizes.append(read_size(process.stdout, 4 * MIB)))
            reader.start()
            shared_server.lua("assert(free(alloc(8))) assert(call('libc.so.6!abs', -3) == 3)")
            reader.join()
        assert sum(sizes) + read_size(process.stdout, 1 << 40) == count * 4 * MIB


def read_size(pipe, most):
    size = 0
    while size < most and (data := pipe.read(min(most - size, MIB))):
        size += len(data)
    return size


WAITS = {  # with their results
    ("epoll_wait",): 0,
    ("inlined_epoll_wait",): 0,
    ("sigtimedwait",): -errno.EAGAIN,
    ("timed_read",): -errno.EAGAIN,
    ("io_getevents",): 0,
    ("semtimedop",): -errno.EAGAIN,
    ("poll", "sandbox"): 0,
    ("nanosleep", "sandbox"): 0,
    ("futex", "sandbox"): -errno.ETIMEDOUT,
}
WAITS_OF_I386 = {
    ("timed_recv", "socketcall"): -errno.EAGAIN,
    ("sigtimedwait", "time64", "int80"): -errno.EAGAIN,
    ("futex", "time64", "sandbox"): -errno.ETIMEDOUT,
}


def start_every_wait(stack, milliseconds):
    """The calls with their results. Those of both widths wait at the same time, which saves the test's."""
    kinds = ((64, WAITS), (32, WAITS | WAITS_OF_I386))
    return {
        OneCall(stack, name, milliseconds, *options, bits=bits): result
        for bits, waits in kinds
        for (name, *options), result in waits.items()
    }


def test_stops_do_not_keep_a_timeout_from_passing(shared_server, stack):
    calls = start_every_wait(stack, 1500)
    give_up = time.monotonic() + 30
    while waiting := [call for call in calls if not call.has_reported()]:
        assert time.monotonic() < give_up
        for call in waiting:
            shared_server.ok("attach", pid=call.pid)
            shared_server.lua(NO_CHANGE)
    reports = [call.report() for call in calls]
    assert [(report.result, report.is_intact) for report in reports] == [(result, True) for result in calls.values()]
    assert min(report.milliseconds for report in reports) >= 1499


def test_the_time_before_a_stop_counts_towards_the_timeout(shared_server, stack):
    calls = list(start_every_wait(stack, 5000))
    time.sleep(3)
    for call in calls:
        shared_server.ok("attach", pid=call.pid)
        shared_server.lua(NO_CHANGE)
    assert not is_traced(calls[0].pid)  # so a debugger can attach to a program that waits in epoll_wait
    assert all(4999 <= call.report().milliseconds < 7900 for call in calls)  # started afresh, they take over 8 s


@pytest.mark.parametrize(("name", "result"), [("epoll_wait", 1), ("inlined_epoll_wait", 1), ("timed_read", 4)])
def test_what_arrives_during_a_long_stop_is_not_taken_for_a_timeout(session, stack, name, result):
    attachment = session.attach(None, OneCall(stack, name, 60_000).pid).attachment
    attachment.allocations.allocate(1)  # which starts the tracer
    call = OneCall(stack, name, 1000)
    with session.attach(None, call.pid).attachment.writer.stop_threads():
        call.peer.write(b"data")
        time.sleep(1.1)
    assert call.report()[::2] == (result, True)


def test_calls_do_not_hold_back_nodes_timers(shared_server):
    script = "const start = Date.now(); console.log(); setTimeout(() => console.log(Date.now() - start), 2000)"
    with started("node", "-e", f"{script}; process.stdin.resume()") as node:
        node.stdout.readline()
        shared_server.ok("attach", pid=node.pid)
        give_up = time.monotonic() + 20
        while not select.select([node.stdout], [], [], 0.2)[0]:
            assert time.monotonic() < give_up
            shared_server.lua("assert(call('libc.so.6!abs', -3) == 3) stopEvents(traceFunction('libc.so.6!getppid'))")
        assert int(node.stdout.readline()) >= 1999


def test_another_server_can_work_on_a_thread_whose_transfer_is_being_finished(tmp_path, shared_server, stack):
    call = OneCall(stack, "write")
    with Server(tmp_path, "--read-only") as first:
        first.ok("attach", pid=call.pid)
        first.lua(f"saveDump([[{tmp_path / 'core'}]])")
    shared_server.ok("attach", pid=call.pid)
    shared_server.lua(EVERY_STOP[64])
    call.complete_transfer()


def test_a_tracer_admits_no_guest_that_could_not_debug_it(shared_server, stack):
    call = OneCall(stack, "write")
    shared_server.ok("attach", pid=call.pid)
    shared_server.lua(STOPS["alloc"])
    tracer = procfs.status_number(call.pid, "TracerPid")
    shared_server.fails("NOT_ALLOWED", "attach", pid=tracer)
    for path, flags in ((f"/proc/{tracer}/mem", os.O_PATH), ("/proc/self/mem", os.O_RDONLY)):
        with socket.socket(socket.AF_UNIX) as visitor:
            visitor.settimeout(30)
            visitor.connect(f"\0memscope-mcp {__version__} tracer {tracer}")
            socket.send_fds(visitor, [b"!"], [proof := os.open(path, flags)])
            os.close(proof)
            assert visitor.recv(1) == b""


def test_a_tracer_that_was_prepared_is_the_one_that_is_used(child):
    def children():
        return set(procfs.read_file("thread-self", "children").split())

    tracer, before = Tracer(), children()
    tracer.prepare()
    tracer.prepare()
    assert len(children() - before) == 1 and not procfs.status_number(child.pid, "TracerPid")
    with tracer.holding([child.pid]):
        assert procfs.status_number(child.pid, "TracerPid") == tracer.pid
    tracer.prepare()
    assert children() == before


def test_a_tracer_that_was_killed_is_replaced(session, child):
    attachment = session.attach(None, child.pid).attachment
    with attachment.writer.stop_threads():
        os.kill(procfs.status_number(child.pid, "TracerPid"), signal.SIGKILL)
    assert child.peek(attachment.allocations.allocate(1), 1) == b"\0"


@both_widths
def test_many_stops_among_busy_transfers_signals_and_new_threads(shared_server, bits):
    rounds, call = {64: (150, "call('libc.so.6!abs', 1)"), 32: (50, "")}[bits]
    stops = f"patchBytes('libc.so.6!_libc_intl_domainname', '6C') free(alloc(8)) {call} sleep(i % 4)"
    with started(built_for(bits, PROGRAMS / "busy_transfers")) as program:
        assert program.stdout.readline() == b"ready\n"
        shared_server.ok("attach", pid=program.pid)
        reply = shared_server.call("lua", script=f"allowUnsafeCodeExecution() for i = 1, {rounds} do {stops} end")
        assert int(program.communicate(timeout=30)[0]) > 0
    assert reply["success"] and "warnings" not in reply, reply
