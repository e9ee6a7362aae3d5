import ctypes
import os
import signal
import time

import pytest

from memscope_mcp.backends.linux import procfs
from memscope_mcp.backends.linux.maps import parse_maps
from memscope_mcp.backends.linux.tracer.client import Tracer
from memscope_mcp.backends.linux.tracer.messages import WAY_BACK, Errand
from tests.support.child import PAGE, PROGRAMS, Child
from tests.support.errors import error_of
from tests.support.marks import needs_x64
from tests.support.raw import RawServer
from tests.support.workloads import Workloads, events, failure

pytestmark = needs_x64


@pytest.fixture
def work(child):
    return Workloads(child)


def test_malloc_hooked_under_four_threads(server, work):
    work.run("start_four_allocators")
    script = """local sizes = 0
        for cycle = 1, 20 do
          local mallocs = traceFunction("libc.so.6!malloc", {args = {"uint64"}, ret = "ptr"})
          local frees = traceFunction("libc.so.6!free", {args = {"ptr"}, ret = "void"})
          assert(call("libc.so.6!malloc", 100) ~= 0)
          stopEvents(mallocs) stopEvents(frees)
          for _, row in ipairs(readEvents(mallocs).rows) do
            assert(row.result % 16 == 0 and row.result > 0 and row.args[1] <= 5000)
            sizes = sizes + 1
          end
        end
        return sizes"""
    assert server.lua(script) >= 20
    assert work.run("join_callers", 1)


def test_calls_while_the_only_thread_is_busy_in_malloc(server, work, child):
    stop = work["stop_callers"]
    child.send("run", work["allocate_until_stopped"])
    script = "for i = 1, 45 do call('libc.so.6!free', call('libc.so.6!malloc', 100 * i)) sleep(20) end"
    server.lua(f"{script} call({stop})")
    assert child.answer() == "1"


@pytest.mark.parametrize("command", ["nap", "poll"])
def test_calls_and_hooks_while_the_target_is_blocked(server, work, child, command):
    add = child.own_symbol("add_numbers")
    child.send(command, b=500)
    assert server.lua(f"stopEvents(traceFunction({add})) return call({add}, 1, 2) + call({add}, 3, 4)") == 10
    assert child.answer() == "1"


def test_a_hook_on_the_system_call_that_a_thread_sleeps_in(server, work, child):
    labels = work.code("""
        drive:
            mov edi, 0
            lea rsi, [data]
            mov edx, 1
        read:
            xor eax, eax
            syscall
            nop
            ret
    """)
    child.send("run", labels["drive"])
    while not procfs.read_file(child.pid, "syscall").endswith(f"{labels['read'] + 4:#x}\n".encode()):
        time.sleep(0.01)
    server.lua(f"traceFunction({labels['read']})")
    child.process.stdin.write(b"x")
    child.process.stdin.flush()
    assert (child.answer(), child.peek(labels["data"], 1)) == ("1", b"x")


def test_fork_while_hooked(server, work):
    unhooked = work.run("drive_fork_here", 1_000_000), work.run("drive_vfork")
    mix, fork_here = (server.lua(f"return traceFunction({work[name]})") for name in ("mix", "fork_here"))
    server.ok("lua", script="traceFunction('libc.so.6!fork') traceFunction('libc.so.6!vfork')")
    assert (work.run("drive_fork_here", 1_000_000), work.run("drive_vfork")) == unhooked
    assert [row["result"] > 0 for row in events(server, fork_here)] == [True]
    reply = server.lua(f"return readEvents({mix})")
    assert len(reply["rows"]) == 1  # that of the child which shares its memory
    assert (reply["dropped"], reply["in_children"]) == (1_000_000, 1_000_000)
    assert events(server, mix) == []


def test_a_daemons_calls_are_counted_until_the_trace_is_stopped(server, work, child):
    mix, identity = work["drive_mix"], work["identity"]
    trace = server.lua(f"createRingBuffer() hookFunction({identity}) return traceFunction({work['mix']})")
    work.run("become_a_daemon")
    assert child.process.wait() == 0
    server.fails("TARGET_EXITED", "read", address=0x10000, type_name="byte")
    work.run(mix, 70)
    work.run(identity, 1)
    assert server.lua(f"return {{readEvents({trace}).dropped, ringBufferStats().in_children}}") == [70, 1]
    server.lua(f"stopEvents({trace})")
    work.run(mix, 5)
    assert events(server, trace) == []


def test_a_child_can_be_attached_and_traced_itself(server, work, child):
    server.lua(f"traceFunction({work['mix']})")
    daemon = work.run("become_a_daemon")
    server.ok("attach", pid=daemon)
    trace = server.lua(f"unhookFunction({work['mix']}) return traceFunction({work['mix']})")
    work.run("drive_mix", 3)
    assert [row["tid"] for row in events(server, trace)] == [daemon] * 3


def test_rows_outlast_an_exec_and_the_reconnection_that_follows(shared_server, spawn, unique):
    child = spawn(unique)
    work = Workloads(child)
    shared_server.ok("attach", process_name=child.name)
    trace = shared_server.lua(f"return traceFunction({work['mix']})")
    assert work.run("drive_mix_and_end", 3) == child.pid
    assert shared_server.ok("read", address=child.map(), type_name="byte")["reconnected"] is True
    assert len(events(shared_server, trace)) == 1000


def test_sharing_the_ring_leaves_no_descriptor_and_a_detach_no_ring(server, work, child):
    def shared_bytes():
        mappings = parse_maps(procfs.read_file(child.pid, "maps"))
        return sum(row.end - row.start for row in mappings if b"memscope-ring" in row.path)

    before = procfs.numbered_entries(f"/proc/{child.pid}/fd")
    server.lua(f"traceFunction({work['mix']})")
    assert (procfs.numbered_entries(f"/proc/{child.pid}/fd"), shared_bytes() > 32 << 20) == (before, True)
    server.lua("detach()")
    assert shared_bytes() == 16 << 10


def test_memcpy_which_mempcpy_enters_past_its_start(server, work, child):
    start, drive = child.symbol("libc.so.6", "memcpy") - 128, work["drive_copies"]
    before, listing = child.peek(start, 256), "return disassemble('libc.so.6!memcpy', 3)"
    instructions = server.lua(listing)
    traces = [server.lua(f"return traceFunction('libc.so.6!{name}')") for name in ("memcpy", "mempcpy")]
    assert work.run(drive, 7) == 7
    for trace, size, advance in zip(traces, (3, 5), (0, 5), strict=True):
        own = [row for row in events(server, trace) if 0 < row["caller"] - drive < 400]
        assert [(row["args"][2], row["result"] - row["args"][0]) for row in own] == [(size, advance)] * 7
    assert server.lua(listing) == instructions
    server.lua("detach()")
    assert child.peek(start, 256) == before


def test_a_new_server_removes_both_jumps_of_a_killed_ones_hook_on_memcpy(tmp_path, server, child):
    start = child.symbol("libc.so.6", "memcpy") - 128
    before = child.peek(start, 256)
    with RawServer(tmp_path) as raw:
        raw.call("attach", pid=child.pid)
        assert raw.call("lua", script="return traceFunction('libc.so.6!memcpy')")["results"] == {"return": 1}
    assert failure(server, "traceFunction('libc.so.6!memcpy')")[0] == "ALREADY_HOOKED"
    assert (server.lua("return unhookFunction('libc.so.6!memcpy')"), child.peek(start, 256)) == (True, before)


def test_dlsym_still_knows_its_caller(server, work):
    server.ok("lua", script="trace = traceFunction('libc.so.6!dlsym', {args = {'int64', 'cstring'}})")
    assert work.run("drive_dlsym") == 1
    assert [-1, "malloc"] in [row["args"] for row in events(server, "trace")]


def test_a_function_that_ends_in_a_jump_to_dlsym(server, work):
    assert "dlsym" in server.ok("lua", script=f"traceFunction({work['find_next']})")["note"]
    assert work.run("drive_find_next") == 1


def test_a_call_does_not_shorten_a_long_write(server, work, child):
    identity = work["identity"]
    child.send("run", work["write_to_a_slow_pipe"], 1 << 20)
    while not procfs.read_file(child.pid, "syscall").startswith(b"1 "):
        time.sleep(0.01)
    assert server.lua(f"free(alloc(8)) return call({identity}, 7)") == 7
    assert int(child.answer(), 16) == 1 << 20


def test_a_thread_that_was_stopped_in_a_write_can_be_borrowed(server, work, child):
    labels = work.code("""
        write_much:
            mov eax, 1
            mov edi, 1
            lea rsi, [data]
            mov edx, 4096
            syscall
            jmp write_much
    """)
    child.send("run", labels["write_much"])  # until its pipe is full
    while procfs.stat(child.pid).state != "S" or not procfs.read_file(child.pid, "syscall").startswith(b"1 "):
        time.sleep(0.01)
    os.kill(child.pid, signal.SIGSTOP)
    os.waitpid(child.pid, os.WUNTRACED)
    assert server.lua("return free(alloc(8))") is True


def test_a_thread_that_ends_inside_a_hook_runs_its_destructors(server, work):
    server.lua(f"traceFunction({work['end_thread']})")
    assert work.run("drive_end_thread") == 1


def test_exceptions_with_an_unwinder_that_is_loaded_later_and_exports_nothing(server, child):
    server.lua(f"traceFunction({child.own_symbol('add_numbers')})")
    work = Workloads(child, PROGRAMS / "workloads-alone.so")
    server.lua(f"traceFunction({work['throw_if_odd']}) traceFunction({work['tail_to_throw']})")
    assert work.run("drive_throw_if_odd", 6) == 12_009_018


def test_a_thread_that_a_signal_interrupted_inside_the_patch(server, work, child):
    labels = work.code(
        "drive:\ncall function\ncmp byte [data], 0\nje drive\nmov eax, 1\nret\nfunction:\ndb 90f3909090c3"
    )
    work.run("start_slow_signals")
    child.send("run", labels["drive"])
    cycle = f"local id = traceFunction({labels['function']}) sleep(3) stopEvents(id) sleep(3)"
    server.lua(f"for i = 1, 40 do {cycle} end writeByte({labels['data']}, 1)")
    assert child.answer() == "1"


def test_patch_bytes_sees_a_thread_that_a_signal_interrupted_inside_them(server, work, child):
    labels = work.code(
        "drive:\ncall function\ncmp byte [data], 0\nje drive\nmov eax, 1\nret\nfunction:\ndb 90f3909090c3"
    )
    work.run("start_slow_signals")
    child.send("run", labels["drive"])
    # Entered in its middle, the new instruction is a run of breakpoints.
    cycle = " sleep(3) ".join(f"patchBytes({labels['function']}, '{code}')" for code in ("B8CCCCCCCC", "90F3909090"))
    server.lua(f"for i = 1, 15 do {cycle} sleep(3) end writeByte({labels['data']}, 1)")
    assert child.answer() == "1"


def test_a_static_program_has_entries_but_no_results_and_no_calls(shared_server):
    with Child(PROGRAMS / "static") as child:
        twice = int(child.answer(), 16)
        shared_server.ok("attach", pid=child.pid)
        assert failure(shared_server, f"callFunction({twice})")[0] == "UNSUPPORTED_TARGET"
        reply = shared_server.ok("lua", script=f"traceFunction({twice}, {{args = {{'int64'}}}})")
        assert "no results" in reply["note"]
        assert child.do("twice", b=21) == 42
        assert [(row["args"], row["tid"]) for row in events(shared_server, 1)] == [([21], child.pid)]


def test_a_target_that_is_stopped_or_debugged_is_refused(server, work, child):
    function = work["mix"]
    os.kill(child.pid, signal.SIGSTOP)
    os.waitpid(child.pid, os.WUNTRACED)
    assert "is stopped" in failure(server, f"callFunction({function})")[1]
    os.kill(child.pid, signal.SIGCONT)
    assert ctypes.CDLL(None).ptrace(0x4206, child.pid, None, None) == 0  # PTRACE_SEIZE
    assert "a debugger" in failure(server, f"traceFunction({function})")[1]


def test_a_stopped_target_is_refused_while_it_still_looks_as_if_it_ran(session, work, child, monkeypatch):
    attachment, function, stat = session.attach(None, child.pid).attachment, work["mix"], procfs.stat
    os.kill(child.pid, signal.SIGSTOP)
    os.waitpid(child.pid, os.WUNTRACED)
    monkeypatch.setattr(procfs, "stat", lambda tid: stat(tid)._replace(state="R"))
    assert "is stopped" in error_of(attachment.control.start_thread, function, attachment.libraries).detail


def test_a_termination_signal_restores_the_code(tmp_path, work, child):
    before = child.peek(work["mix"], 16)
    with RawServer(tmp_path) as raw:
        raw.call("attach", pid=child.pid)
        assert raw.call("lua", script=f"return traceFunction({work['mix']})")["results"] == {"return": 1}
        raw.process.terminate()
        assert raw.process.wait(30) == 0
    assert child.peek(work["mix"], 16) == before


@pytest.mark.parametrize("command", ["nap", "poll"])
def test_a_borrowed_thread_finds_its_own_way_back(work, child, command):
    """The errand kills the tracer."""
    labels = work.code(f"entry:\nsyscall\ninc qword [data]\nmov eax, 39\nsyscall\nend:\n{WAY_BACK}")
    child.send(command, b=300)
    tracer = Tracer()
    with tracer.holding([child.pid]):
        kill = {"rax": 62, "rdi": procfs.status_number(child.pid, "TracerPid"), "rsi": signal.SIGKILL}
        with pytest.raises(BrokenPipeError):
            tracer.run_errand(child.pid, Errand(labels["entry"], labels["end"], kill))
    assert (child.answer(), child.peek(labels["data"], 1)) == ("1", b"\1")


def test_a_write_that_the_system_refuses_takes_the_earlier_jumps_of_a_list_out_again(server, child):
    work = Workloads(child)
    first = work.code("first:\nmov eax, 7\nret")["first"]
    code = child.peek(first, 16)
    shared = server.lua(f"return executeCode('libc.so.6!mmap', 0, {PAGE}, 3, 0x21, -1, 0)")  # shared and anonymous
    child.poke(shared, code)
    child.protect(shared, "rx")
    server.lua_failure("WRITE_ERROR", f"traceFunction({{{first}, {shared}}})")
    assert (server.lua("return #listHooks()"), child.peek(first, 16), child.peek(shared, 16)) == (0, code, code)
    trace = server.lua(f"return traceFunction({{{first}}})")
    assert (work.run(first), [row["result"] for row in events(server, trace)]) == (7, [7])
