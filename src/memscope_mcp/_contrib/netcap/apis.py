"""The socket functions of each platform, and what a hook takes from each.

A payload is a plan's first copy and a peer's address its second. The values begin with the hook's count of drops, and
those taken afterwards with the time.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from memscope_mcp._contrib.netcap.packets import WINDOWS
from memscope_mcp.plugins.capture import Buffer, Choose, Clock, Drops, Gather, Load, Plan, Recall, Remember, Result

ADDRESS_SIZE = 28
COMPLETION = "GetQueuedCompletionStatus"
OVERLAPPED = ("WSASend", "WSARecv")
_ALL = 0x7FFFFFFF
_LONGEST_ADDRESS = 128
_REMEMBERED_BUFFERS = 31

DATA_HOOKS: tuple[str, ...]
LIFECYCLE_HOOKS: tuple[str, ...]
if WINDOWS:
    DATA_HOOKS = ("send", "recv", "WSASend", "WSARecv", "sendto", "recvfrom")
    DEFAULT_HOOKS: tuple[str, ...] = ("send", "recv")
    CONNECT_HOOKS, LIFECYCLE_HOOKS = ("connect", "closesocket"), ("accept", "bind")
else:
    DATA_HOOKS = ("send", "recv", "sendto", "recvfrom", "write", "read", "writev", "readv", "sendmsg", "recvmsg")
    DEFAULT_HOOKS = DATA_HOOKS
    CONNECT_HOOKS, LIFECYCLE_HOOKS = ("connect", "close"), ("accept", "accept4", "bind")


class Api(NamedTuple):
    direction: str
    plan: Plan
    flags: str | None = None  # the entry's argument that may hold MSG_PEEK


def libraries_of(name: str) -> tuple[str, ...]:
    if WINDOWS:
        return ("kernel32.dll",) if name == COMPLETION else ("ws2_32.dll",)
    return ("libpthread.so.0", "libpthread", "libc.so.6", "libc", "ld-musl-x86_64.so.1")  # an old glibc has the first


def apis(argument: Callable[[int], Any], limit: int) -> dict[str, Api]:
    """`limit` bounds each payload."""
    socket, second, third, fourth, fifth, sixth = map(argument, range(1, 7))
    offered, done = Buffer(second, third, limit), Buffer(second, Result(), limit)
    gathered = Gather(second, third, Result(), limit)
    message = (  # struct msghdr
        Gather(Load(second, 16, 8), Load(second, 24, 4), Result(), limit),
        Buffer(Load(second, 0, 8), Load(second, 8, 4), ADDRESS_SIZE),
    )
    # An overlapped call need not say how much it has moved, but its OVERLAPPED does.
    reported = Load(fourth, 0, 4)
    moved = Choose(Result(), 0, Choose(reported, reported, Load(sixth, 8, 4)))
    completed, finished = Choose(Result(), Load(second, 0, 4), 0), Load(fourth, 0, 8)
    named, accepted = (
        Plan(before=(Buffer(second, third, _LONGEST_ADDRESS),)),
        Plan(after=(Buffer(second, ADDRESS_SIZE, ADDRESS_SIZE),)),
    )
    table = {
        "send": Api("send", Plan(before=(offered,))),
        "recv": Api("recv", Plan(after=(done,)), "arg3"),
        "sendto": Api("send", Plan(before=(offered, Buffer(fifth, sixth, ADDRESS_SIZE)))),
        "recvfrom": Api("recv", Plan(after=(done, Buffer(fifth, Load(sixth, 0, 4), ADDRESS_SIZE))), "arg3"),
        "connect": Api("connect", named),
        "bind": Api("bind", named),
        "accept": Api("accept", accepted),
        "accept4": Api("accept", accepted),
        "closesocket": Api("close", Plan()),
        "close": Api("close", Plan(only_if_socket=socket)),
        "write": Api("send", Plan(after=(done,), only_if_socket=socket)),
        "read": Api("recv", Plan(after=(done,), only_if_socket=socket)),
        "writev": Api("send", Plan(after=(gathered,), only_if_socket=socket)),
        "readv": Api("recv", Plan(after=(gathered,), only_if_socket=socket)),
        "sendmsg": Api("send", Plan(after=message)),
        "recvmsg": Api("recv", Plan(after=message), "arg2"),
        "WSASend": Api("send", Plan((sixth,), (Gather(second, third, _ALL, limit),), (), (moved,))),
        "WSARecv": Api(
            "recv",
            Plan(
                (sixth, Remember(sixth, second, third), Load(fifth, 0, 4)),
                after=(Gather(second, third, moved, limit),),
                values_after=(moved,),
            ),
        ),
        COMPLETION: Api(
            "completion",
            Plan(
                after=(Gather(Recall(finished), _REMEMBERED_BUFFERS, completed, limit),),
                values_after=(completed, finished),
            ),
        ),
    }
    return {
        name: api._replace(
            plan=replace(api.plan, values=(Drops(), *api.plan.values), values_after=(Clock(), *api.plan.values_after))
        )
        for name, api in table.items()
    }
