"""The code that makes a sequence of calls and keeps their results."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from memscope_mcp.x64.assembler import assemble
from memscope_mcp.x64.conventions import Convention

MAX_CALLS = 64
MAX_ARGUMENTS = 255  # so that they need less than a page of stack
RESULT = struct.Struct("<Q8s")  # rax and xmm0
RESULTS_OFFSET = 16  # after the count of finished calls


class Floating(NamedTuple):
    bits: bytes  # a float's four or a double's eight


class EarlierResult(NamedTuple):
    position: int  # of the call, from 0


Argument: TypeAlias = int | Floating | EarlierResult | bytes  # bytes go by pointer, as they are


class Call(NamedTuple):
    address: int
    arguments: Sequence[Argument] = ()


def build(calls: Sequence[Call], convention: Convention) -> tuple[bytes, int]:
    """A block that runs wherever it is put, and the offset of its entry."""
    data = bytearray(RESULTS_OFFSET + RESULT.size * len(calls))
    stack_size = convention.home_size + -(-max(len(call.arguments) for call in calls) // 2) * 16
    lines = [f"sub rsp, {stack_size}"]
    for index, call in enumerate(calls):
        places = convention.places(isinstance(argument, Floating) for argument in call.arguments)
        for position, (argument, place) in enumerate(zip(call.arguments, places, strict=True)):
            lines.append(_into_rax(argument, data))
            if isinstance(place, int):
                lines.append(f"mov [rsp+{place}], rax")
            elif not isinstance(argument, Floating):
                lines.append(f"mov {place}, rax")
            else:
                lines.append(f"movq {place}, rax")
                if convention.home_size:  # where a variadic function looks for it
                    lines.append(f"mov {convention.integer_registers[position]}, rax")
        result = RESULTS_OFFSET + RESULT.size * index
        lines += [
            f"mov eax, {sum(str(place).startswith('xmm') for place in places)}",  # for System V's variadic functions
            f"mov r11, {call.address}",
            "call r11",
            f"mov [rbx+{result}], rax",
            f"movq [rbx+{result + 8}], xmm0",
            "inc qword [rbx]",
        ]
    data += bytes(-len(data) % 64)
    body = assemble("\n".join([*lines, f"add rsp, {stack_size}", "pop rbx", "ret"]), 0).code
    return bytes(data) + _prolog(len(data)) + body, len(data)


@lru_cache(64)
def _prolog(data_size: int) -> bytes:
    return assemble("push rbx\nlea rbx, [data]", data_size, {"data": 0}).code


def _into_rax(argument: Argument, data: bytearray) -> str:
    match argument:
        case EarlierResult(position):
            return f"mov rax, [rbx+{RESULTS_OFFSET + RESULT.size * position}]"
        case Floating(bits):
            return f"mov rax, {int.from_bytes(bits, 'little')}"
        case bytes():
            line = f"lea rax, [rbx+{len(data)}]"
            data += argument + bytes(-len(argument) % 16)
            return line
    return f"mov rax, {argument}"
