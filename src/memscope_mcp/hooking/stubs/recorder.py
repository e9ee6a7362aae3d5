"""One hook's own code, compiled from its plan."""

from collections.abc import Sequence

from memscope_mcp.hooking import ring
from memscope_mcp.hooking.plan import Argument, Buffer, Copy, Load, Plan, Result, Source
from memscope_mcp.hooking.records import COPY, ENTRY, RETURN
from memscope_mcp.hooking.stubs import frame

# A hook's data, at the symbol `state`
RING, DROPPED, TAG, FULL = 0, 8, 16, 20
ROUTINES = ("claim", "copy", "load", "measure", "find_caller", "intercept", "proceed")

# Below the frame, and below the return address of the call to `on_return`
_OWN_STAMP, _CURSOR = (f"[rbp-{frame.SIZE + offset}]" for offset in (16, 24))
_SCRATCH = 32


def source(plan: Plan, routines: dict[str, int], thread_id: str, *, intercepts: bool) -> str:
    """It ends at the label `original`, where the moved instructions belong. `thread_id` puts that in eax."""
    kept = dict(zip(plan.kept_arguments, frame.KEPT, strict=False))
    if len(kept) < len(plan.kept_arguments):
        raise ValueError(f"at most {len(frame.KEPT)} arguments can be used after a call")
    values = (
        f"{_evaluate(value, {})}\nmov [rbx+{ENTRY.size + 8 * index}], rax" for index, value in enumerate(plan.values)
    )
    keeping = (f"{_evaluate(argument, {})}\nmov [rbp{offset}], rax" for argument, offset in kept.items())
    newline = "\n"
    interception = f"""
        {newline.join(keeping)}
        mov rax, {_OWN_STAMP}
        mov [rbp{frame.STAMP}], rax
        lea rax, [on_return]
        mov [rbp{frame.ON_RETURN}], rax
        lea rax, [original]
        mov [rbp{frame.ORIGINAL}], rax
        call [intercept]
    """
    return f"""
    enter:
        {frame.OPEN}
        sub rsp, {_SCRATCH + 16 * len(plan.before)}
        cmp byte [state+{FULL}], 0
        jne drop
        {_claim(plan.before, {}, ENTRY.size + 8 * len(plan.values), ring.BLOCKS_FOR_ENTRIES, "drop")}
        mov eax, [state+{TAG}]
        mov [rbx+12], eax
        {thread_id}
        mov [rbx+16], eax
        rdtsc
        mov [rbx+24], eax
        mov [rbx+28], edx
        call [find_caller]
        mov [rbx+32], rax
        mov [rbx+40], rdx
        {newline.join(values)}
        {_fill(plan.before, ENTRY.size + 8 * len(plan.values))}
        {interception if intercepts else "xor eax, eax"}
        mov [rbx+20], eax
        mov rcx, {_OWN_STAMP}
        mov [rbx], rcx
        test eax, eax
        jz go_on
        jmp [proceed]

    on_return:
        sub rsp, {_SCRATCH + 16 * len(plan.after) + 8}
        {_claim(plan.after, kept, RETURN.size, ring.BLOCKS, "returned")}
        mov dword [rbx+12], 0
        mov rax, [rbp{frame.STAMP}]
        mov [rbx+16], rax
        mov rax, [rbp{frame.SAVED["rax"]}]
        mov [rbx+24], rax
        movq [rbx+32], xmm0
        {_fill(plan.after, RETURN.size)}
        mov rcx, {_OWN_STAMP}
        mov [rbx], rcx
    returned:
        add rsp, {_SCRATCH + 16 * len(plan.after) + 8}
        ret

        align 8
        {newline.join(f"{name}:{newline}dq {routines[name]}" for name in ROUTINES)}
    drop:
        lock inc qword [state+{DROPPED}]
    go_on:
        {frame.RESTORE}
        leave
    original:
    """


def _evaluate(value: Source, kept: dict[Argument, int]) -> str:
    """Into rax."""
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
    return f"mov rax, {value}"


def _slots(index: int) -> tuple[str, str, str]:
    """Where a copy's pointer, its length and its length after cutting wait for the record."""
    start = frame.SIZE + _SCRATCH + 16 * index
    return f"[rbp-{start + 8}]", f"[rbp-{start + 12}]", f"[rbp-{start + 16}]"


def _claim(copies: Sequence[Copy], kept: dict[Argument, int], fixed_size: int, blocks: int, refused: str) -> str:
    """Measures the copies and takes a record for them, into rbx."""
    lines, sums = [], [f"mov r10d, {fixed_size + COPY.size * len(copies)}"]
    for index, copy in enumerate(copies):
        pointer, length, cut = _slots(index)
        lines += [_evaluate(copy.pointer, kept), f"mov {pointer}, rax"]
        if isinstance(copy, Buffer):
            lines.append(_evaluate(copy.length, kept))
        else:
            lines += ["mov rsi, rax", f"mov ecx, {copy.limit}", f"mov edx, {copy.unit}", "call [measure]"]
        lines += [f"mov {length}, eax", "xor ecx, ecx", "test eax, eax", "cmovs eax, ecx"]
        lines += [f"mov ecx, {copy.limit}", "cmp eax, ecx", "cmova eax, ecx", f"mov {cut}, eax"]
        sums += [f"add r10d, {cut}", "add r10d, 7", "and r10d, -8"]
    claim = f"""
        mov rbx, [state+{RING}]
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
    for index in range(len(copies)):
        pointer, length, cut = _slots(index)
        lines.append(f"""
            mov {_CURSOR}, rdi
            mov eax, {length}
            mov [rdi], eax
            add rdi, {COPY.size}
            mov rsi, {pointer}
            mov ecx, {cut}
            call [copy]
            mov rdi, {_CURSOR}
            mov [rdi+4], eax
            mov eax, {cut}
            lea rdi, [rdi+rax+{COPY.size + 7}]
            and rdi, -8
        """)
    return "\n".join(lines)
