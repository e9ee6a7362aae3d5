"""One hook's own code, compiled from its plan."""

from collections.abc import Sequence
from typing import NamedTuple

from memscope_mcp.tracing import ledger, ring, tally
from memscope_mcp.tracing.plan import (
    Argument,
    Behind,
    Buffer,
    Choose,
    Clock,
    CopiedFrom,
    Copy,
    Drops,
    Gather,
    Key,
    LastError,
    Load,
    Plan,
    Recall,
    Remember,
    Result,
    Source,
    StackCopy,
    String,
)
from memscope_mcp.tracing.records import COPY, ENTRY, RETURN, Return
from memscope_mcp.tracing.sockets import SocketFacts
from memscope_mcp.tracing.stubs import conditions, counting, frame, sandbox, sockets, stacks, windows

# A hook's data, at the symbol `state`
RING, COUNTERS, TAG, FULL = 0, 8, 16, 20
_ROUTINES = (
    "claim",
    "copy",
    "load",
    "measure",
    "vector_length",
    "gather",
    "remember",
    "recall",
    "find_caller",
    "intercept_if_covered",
    "intercept",
    "proceed",
    "clock",
    "system_call",
    "ask_thread_id",
    *sockets.ROUTINES,
    *conditions.ROUTINES,
    *counting.ROUTINES,
    *stacks.ROUTINES,
)
_SOL_SOCKET, _SO_TYPE = 1, 3

# Below the frame, and below the return address of the call to `on_return`
_OWN_STAMP, _CURSOR, _OWN_RING = (f"[rbp-{frame.SIZE + offset}]" for offset in (16, 24, 32))
_SCRATCH = 32


class Options(NamedTuple):
    """What a hook does beside its plan."""

    intercepts: bool
    any_caller: bool  # also where no unwind data covers the caller, and on Windows with more of the stack
    is_timed: bool
    makes_system_calls: bool
    guard: int | None  # the routine of the guard whose place it takes


def source(plan: Plan, routines: dict[str, int], thread_id: str, clock: str, options: Options) -> str:
    """Return the source of a hook. It ends at the label `original`, where the moved instructions belong.

    `thread_id` and `clock` are source too.
    """
    kept = dict(zip(plan.kept_arguments, frame.KEPT, strict=False))
    if len(kept) < len(plan.kept_arguments):
        raise ValueError(f"at most {len(frame.KEPT)} arguments can be used after a call")
    entry_size, return_size = ENTRY.size + 8 * len(plan.values), RETURN.size + 8 * len(plan.values_after)
    keeping = (f"{_evaluate(argument, {})}\nmov [rbp{offset}], rax" for argument, offset in kept.items())
    newline = "\n"
    after_a_test = f"""
        mov rdi, {_OWN_RING}
        mov rdi, [rdi+{ring.CALLERS}]
        mov rsi, [rbx+32]
        call [intercept_if_covered]
    """
    interception = f"""
        {newline.join(keeping)}
        mov rax, {_OWN_STAMP}
        mov [rbp{frame.STAMP}], rax
        lea rax, [on_return]
        mov [rbp{frame.ON_RETURN}], rax
        lea rax, [original]
        mov [rbp{frame.ORIGINAL}], rax
        mov qword [rbp{frame.STACK_SPENT}], {1 << 30 if options.any_caller else windows.USUAL_STACK_SHARE}
        {"call [intercept]" if options.any_caller else after_a_test}
    """
    guard = f"mov rax, {options.guard}\ncall rax" if options.guard else ""
    ticks = clock if options.is_timed else "xor eax, eax\nxor edx, edx"
    clear_withheld = f"mov byte [rbp{frame.WITHHELD}], 0" if options.makes_system_calls else ""
    note_withheld = f"mov cl, [rbp{frame.WITHHELD}]\nor [rbx+8], cl" if options.makes_system_calls else ""
    drop_if_withheld = f"cmp byte [rbp{frame.WITHHELD}], 0\njne drop" if options.makes_system_calls else ""
    return f"""
    enter:
        {frame.OPEN}
        sub rsp, {_SCRATCH + 16 * len(plan.before)}
        {guard}
        {_find_ring(options, in_child="in_child", if_closed="go_on")}
        {clear_withheld}
        {_socket_test(plan.only_if_socket) if plan.only_if_socket else ""}
        {sockets.count_closing(plan, _on_entry)}
        {conditions.tests(plan.where, _on_entry)}
        cmp byte [state+{FULL}], 0
        jne drop
        {_count(plan.count_by, drop_if_withheld) if plan.count_by else ""}
        {_claim(plan.before, {}, entry_size, ring.BLOCKS_FOR_ENTRIES, "drop")}
        mov eax, [state+{TAG}]
        mov [rbx+12], eax
        {thread_id}
        mov [rbx+16], eax
        {ticks}
        mov [rbx+24], eax
        mov [rbx+28], edx
        call [find_caller]
        mov [rbx+32], rax
        mov [rbx+40], rdx
        {_store(plan.values, {}, ENTRY.size)}
        {_fill(plan.before, entry_size)}
        {interception if options.intercepts else f"mov eax, {Return.LEFT_ALONE}"}
        mov [rbx+20], eax
        {note_withheld}
        mov rcx, {_OWN_STAMP}
        mov [rbx], rcx
        cmp eax, {Return.INTERCEPTED}
        jne go_on
        jmp [proceed]

    on_return:
        sub rsp, {_SCRATCH + 16 * len(plan.after) + 8}
        {_find_ring(options, in_child="returned", if_closed="returned")}
        {clear_withheld}
        {_claim(plan.after, kept, return_size, ring.BLOCKS, "returned")}
        mov dword [rbx+12], 0
        mov rax, [rbp{frame.STAMP}]
        mov [rbx+16], rax
        mov rax, [rbp{frame.SAVED["rax"]}]
        mov [rbx+24], rax
        movq [rbx+32], xmm0
        {_store(plan.values_after, kept, RETURN.size)}
        {_fill(plan.after, return_size)}
        {note_withheld}
        mov rcx, {_OWN_STAMP}
        mov [rbx], rcx
    returned:
        add rsp, {_SCRATCH + 16 * len(plan.after) + 8}
        ret

        align 8
        {newline.join(f"{name}:{newline}dq {routines[name]}" for name in _ROUTINES if name in routines)}
        {conditions.wanted_texts(plan.where)}
        {_reject(drop_if_withheld) if plan.where else ""}
    in_child:
        mov rax, [state+{COUNTERS}]
        cmp byte [rax+{ledger.COUNTS_CHILDREN}], 0
        je go_on
        lock inc qword [rax+{ledger.IN_CHILDREN}]
        jmp go_on
    drop:
        mov rax, [state+{COUNTERS}]
        lock inc qword [rax+{ledger.DROPPED}]
    go_on:
        {frame.RESTORE}
        leave
    original:
    """


def _find_ring(options: Options, in_child: str, if_closed: str) -> str:
    """Return code that puts the ring's control in rbx, or jumps to `in_child` in a child that `fork` has made.

    A hook whose ring is closed goes to the second, before it can use a permit that was meant for later hooks.
    """
    closed_test = f"cmp qword [rbx+{ring.HEAD}], 0\njl {if_closed}" if options.makes_system_calls else ""
    return f"""
        mov rbx, [state+{RING}]
        mov {_OWN_RING}, rbx
        mov rax, [rbx+{ring.OWNER_MARK}]
        cmp byte [rax], 0
        je {in_child}
        {closed_test}
    """


def _socket_test(descriptor: Argument) -> str:
    return f"""
        {_evaluate(descriptor, {})}
        mov edi, eax
        mov esi, {_SOL_SOCKET}
        mov edx, {_SO_TYPE}
        lea r10, {_OWN_STAMP}
        lea r8, {_CURSOR}
        mov dword [r8], 4
        mov eax, {sandbox.SYS_GETSOCKOPT}
        call [system_call]
        cmp byte [rbp{frame.WITHHELD}], 0
        jne drop
        test eax, eax
        jnz go_on
    """


def _reject(drop_if_withheld: str) -> str:
    """Return the code for a call that fails a condition. One that a sandbox has kept from being tested is dropped."""
    return f"""
    reject:
        {drop_if_withheld}
        mov rax, [state+{COUNTERS}]
        lock inc qword [rax+{ledger.REJECTED}]
        jmp go_on
    """


def _count(key: Key, drop_if_withheld: str) -> str:
    """Return code that counts the call by its hook's tag and its key, and skips the recording."""
    return f"""
        {counting.take_key(key, _on_entry)}
        {drop_if_withheld}
        mov eax, [state+{TAG}]
        push rax
        add ecx, {tally.TAG_SIZE}
        mov rsi, rsp
        mov rdi, [state+{COUNTERS}]
        mov rdi, [rdi+{ledger.TALLY}]
        call [count]
        test eax, eax
        jz drop
        jmp go_on
    """


def _store(values: Sequence[Source], kept: dict[Argument, int], offset: int) -> str:
    lines = []
    for at, value in enumerate(values):
        lines.append(stacks.take_copy(value) if isinstance(value, StackCopy) else _evaluate(value, kept))
        lines.append(f"mov [rbx+{offset + 8 * at}], rax")
    return "\n".join(lines)


def _evaluate_all(kept: dict[Argument, int], **values: Source) -> str:
    """Return code that puts each value into the register that names it."""
    pushes = (f"{_evaluate(value, kept)}\npush rax" for value in values.values())
    return "\n".join([*pushes, *(f"pop {register}" for register in reversed(values))])


def _on_entry(value: Source) -> str:
    return _evaluate(value, {})


def _evaluate(value: Source, kept: dict[Argument, int]) -> str:
    """Return code that puts a value into rax."""
    match value:
        case Argument() if value in kept:
            return f"mov rax, [rbp{kept[value]}]"
        case Argument(int(offset)):
            return f"lea rsi, [rbp+{16 + offset}]\nmov ecx, 8\ncall [load]"
        case Argument(str(register)):
            return f"mov rax, [rbp{frame.SAVED[register]}]" if register in frame.SAVED else f"movq rax, {register}"
        case Result():
            return f"mov rax, [rbp{frame.SAVED['rax']}]"
        case Load(base, offset, size):
            return f"{_evaluate(base, kept)}\nlea rsi, [rax{offset:+}]\nmov ecx, {size}\ncall [load]"
        case Behind(base):
            return f"{_evaluate(base, kept)}\n{conditions.follow(value)}"
        case CopiedFrom(index):
            pointer, _, _ = _slots(index)
            return f"mov rax, {pointer}"
        case Clock():
            return "call [clock]\nshl rdx, 32\nor rax, rdx"
        case Drops():
            return f"mov rax, [state+{COUNTERS}]\nmov rax, [rax+{ledger.DROPPED}]"
        case LastError():
            return sockets.last_error(value)
        case Choose(condition, if_set, if_zero):
            return f"{_evaluate_all(kept, rcx=condition, rax=if_set, rdx=if_zero)}\ntest ecx, ecx\ncmove rax, rdx"
        case Remember(key, vector, count):
            return f"{_evaluate_all(kept, r8=key, rsi=vector, r9=count)}\ncall [remember]"
        case Recall(key):
            return f"{_evaluate_all(kept, r8=key)}\ncall [recall]"
    return f"mov rax, {value}"


def _slots(index: int) -> tuple[str, str, str]:
    """Return the places where a copy's pointer, its length and its length after cutting wait for the record."""
    start = frame.SIZE + _SCRATCH + 16 * index
    return f"[rbp-{start + 8}]", f"[rbp-{start + 12}]", f"[rbp-{start + 16}]"


def _claim(copies: Sequence[Copy], kept: dict[Argument, int], fixed_size: int, blocks: int, refused: str) -> str:
    """Return code that measures the copies, takes a record for them from the ring in rbx, and leaves that in rbx."""
    lines, sums = [], [f"mov r10d, {fixed_size + COPY.size * len(copies)}"]
    for index, copy in enumerate(copies):
        pointer, length, cut = _slots(index)
        lines += [_evaluate(copy.pointer, kept), f"mov {pointer}, rax"]
        if isinstance(copy, Buffer):
            lines.append(_evaluate(copy.length, kept))
        elif isinstance(copy, String):
            lines += ["mov rsi, rax", f"mov ecx, {copy.limit}", f"mov edx, {copy.unit}", "call [measure]"]
        else:
            lines += [
                _evaluate_all(kept, rcx=copy.count, rdx=copy.length),
                f"mov rsi, {pointer}",
                "call [vector_length]",
            ]
        lines += [f"mov {length}, eax", "xor ecx, ecx", "test eax, eax", "cmovs eax, ecx"]
        lines += [f"mov ecx, {copy.limit}", "cmp eax, ecx", "cmova eax, ecx", f"mov {cut}, eax"]
        sums += [f"add r10d, {cut}", "add r10d, 7", "and r10d, -8"]
    claim = f"""
        mov edx, {blocks}
        call [claim]
        test rdi, rdi
        jz {refused}
        mov rbx, rdi
        mov {_OWN_STAMP}, rax
        mov [rbx+8], r10d
    """
    return "\n".join([*lines, *sums, claim])


def _fill(copies: Sequence[Copy], offset: int) -> str:
    lines = [f"lea rdi, [rbx+{offset}]"] if copies else []
    for index, copy in enumerate(copies):
        pointer, length, cut = _slots(index)
        call = f"call [{'gather' if isinstance(copy, Gather) else 'copy'}]"
        lines.append(f"""
            mov {_CURSOR}, rdi
            mov eax, {length}
            mov [rdi], eax
            add rdi, {COPY.size}
            mov rsi, {pointer}
            mov ecx, {cut}
            {sockets.fill(copy) if isinstance(copy, SocketFacts) else call}
            mov rdi, {_CURSOR}
            mov [rdi+4], eax
            mov eax, {cut}
            lea rdi, [rdi+rax+{COPY.size + 7}]
            and rdi, -8
        """)
    return "\n".join(lines)
