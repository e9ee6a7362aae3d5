"""What declares a tool."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from memscope_mcp.app import App
from memscope_mcp.cancel import Token
from memscope_mcp.server.arguments import Argument
from memscope_mcp.server.reply import Paged, Reply
from memscope_mcp.session.lease import Lease


class Call(NamedTuple):
    app: App
    token: Token
    lease: Lease | None = None  # for a scan: the one that was current after all earlier calls


@dataclass(frozen=True)
class Strict:
    """A scan checks its own arguments, runs beside other calls, and also replies with structured content."""

    parse: Callable[[App, dict[str, Any]], Any]
    output_schema: dict[str, Any]


@dataclass(frozen=True)
class Tool:
    """`run` takes a `Call`, then the arguments by name, or the `request` that a strict tool has parsed."""

    name: str
    description: str
    arguments: Sequence[Argument]
    run: Callable[..., Reply | Paged]
    read_only: bool = True
    destructive: bool = False
    idempotent: bool = True
    runs_lua: bool = False
    strict: Strict | None = None
