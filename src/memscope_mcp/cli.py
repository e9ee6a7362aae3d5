"""The command line. Each command imports what it needs, so that the small ones start at once."""

import argparse
import gc
import io
import logging
import os
import sys
from collections.abc import Sequence

from memscope_mcp import __version__
from memscope_mcp.errors import MemscopeError
from memscope_mcp.paths import DataFolder
from memscope_mcp.settings import Settings


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a pipe on Windows would otherwise fail on most of Unicode
            stream.reconfigure(encoding="utf-8", errors="replace")
    options = _parser().parse_args(argv)
    logging.basicConfig(format="memscope-mcp: %(message)s")
    # NumPy's linear algebra is never used, and would start a thread with its own buffers for every core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        return int(options.run(options) or 0)
    except MemscopeError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "memscope-mcp", description="Inspect a running x64 program over MCP. With no command, it serves on stdio."
    )
    _add_server_flags(parser, "")
    parser.set_defaults(run=_serve)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    _add_server_flags(commands.add_parser("server", help="serve MCP on stdio"), "command_")
    commands.add_parser("demo", help="inspect a child process through a real MCP client").set_defaults(run=_demo)
    commands.add_parser("version", help="print the version").set_defaults(run=lambda _: print(__version__))
    commands.add_parser("paths", help="print the data folders").set_defaults(run=_paths)
    return parser


def _add_server_flags(parser: argparse.ArgumentParser, prefix: str) -> None:
    """Flags may stand before or after the command. argparse would let the later overwrite the earlier."""
    parser.add_argument("--read-only", dest=f"{prefix}read_only", action="store_true", help="never change a target")
    parser.add_argument(
        "--allow",
        dest=f"{prefix}allow",
        action="append",
        default=[],
        metavar="GLOB",
        help="inspect only processes whose name matches (repeatable)",
    )
    parser.add_argument(
        "--legacy-json", dest=f"{prefix}legacy_json", action="store_true", help="reply with the JSON forms of 0.4.0"
    )


def _settings(options: argparse.Namespace) -> Settings:
    return Settings(
        read_only=options.read_only or getattr(options, "command_read_only", False),
        allow=(*options.allow, *getattr(options, "command_allow", ())),
        legacy_json=options.legacy_json or getattr(options, "command_legacy_json", False),
    )


def _serve(options: argparse.Namespace) -> None:
    settings = _settings(options)
    # Importing mcp makes a great many objects and no garbage.
    gc.disable()
    from memscope_mcp.server.serve import serve

    gc.freeze()
    gc.enable()
    serve(settings, DataFolder.from_environment())


def _demo(_: argparse.Namespace) -> int:
    from memscope_mcp.demo.tour import run_demo

    return run_demo()


def _paths(_: argparse.Namespace) -> None:
    folder = DataFolder.from_environment()
    print(f"MEMSCOPE_HOME={folder.home}\nLOGS_DIR={folder.logs}")
    print(f"SCRIPTS_DIR={folder.scripts}\nPLUGINS_DIR={folder.plugins}")
