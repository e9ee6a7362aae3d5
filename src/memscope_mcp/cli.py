"""The command line. Each command imports what it needs, so that the small ones start at once."""

import argparse
import gc
import io
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from memscope_mcp import __version__
from memscope_mcp.errors import MemscopeError
from memscope_mcp.paths import DataFolder
from memscope_mcp.settings import Settings


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a pipe on Windows would otherwise fail on most of Unicode
            stream.reconfigure(encoding="utf-8", errors="replace")
    options = build_parser().parse_args(argv)
    logging.basicConfig(format="memscope-mcp: %(message)s")
    # NumPy's linear algebra is never used, and would start a thread with its own buffers for every core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        return int(options.run(options) or 0)
    except MemscopeError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as with `| head`. Python would try the rest again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "memscope-mcp", description="Inspect a running program over MCP. With no command, it serves on stdio."
    )
    _add_server_flags(parser, "")
    parser.set_defaults(run=_serve)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    _add_server_flags(commands.add_parser("server", help="serve MCP on stdio"), "command_")
    demo = commands.add_parser("demo", help="inspect a child process through a real MCP client")
    demo.add_argument("--play", action="store_true", help="only run the demo's game, to practise on from your client")
    demo.set_defaults(run=_demo)
    commands.add_parser("version", help="print the version").set_defaults(run=lambda _: print(__version__))
    commands.add_parser("paths", help="print the data folders").set_defaults(run=_paths)
    commands.add_parser("list-plugins", help="list the bundled plugins").set_defaults(run=_list_plugins)
    install = commands.add_parser("install-plugin", help="activate a bundled plugin")
    install.add_argument("name", metavar="NAME")
    install.add_argument("--force", action="store_true", help="replace a file of that name")
    install.set_defaults(run=_install_plugin)
    doctor = commands.add_parser("doctor", help="check the set-up and the plugins, and print a client configuration")
    clients = ("claude-code", "claude-desktop", "codex", "cursor", "vscode")
    doctor.add_argument("--client", action="append", default=[], choices=clients, help="print its form (repeatable)")
    doctor.add_argument("--ssh", metavar="HOST", help="for a client elsewhere, which reaches this machine as HOST")
    _add_server_flags(doctor, "command_")
    doctor.set_defaults(run=_doctor)
    run = commands.add_parser("run", help="run a Lua file against a process or a dump, and print the result as JSON")
    _add_target_flags(run)
    run.add_argument("script", type=Path, metavar="SCRIPT")
    run.add_argument("--args", type=_json_object, default={}, metavar="JSON", help="an object, for the global args")
    run.add_argument("--timeout", type=float, metavar="SECONDS", help="180 by default")
    _add_server_flags(run, "command_")
    run.set_defaults(run=_run)
    stacks = commands.add_parser("stacks", help="print a process's or a dump's crash, deadlocks and threads' stacks")
    _add_target_flags(stacks)
    stacks.add_argument("--limit", type=int, metavar="N", help="the most frames of each thread; 200 by default")
    _add_server_flags(stacks, "command_")
    stacks.set_defaults(run=_stacks)
    return parser


def _add_target_flags(parser: argparse.ArgumentParser) -> None:
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--pid", type=int, metavar="N", help="the process's id")
    target.add_argument("--name", help="its name, or part of it")
    target.add_argument("--dump", metavar="FILE", help="a minidump or an ELF core instead")


def _json_object(text: str) -> dict[str, object]:
    from memscope_mcp.values.encode import from_json_text

    if not isinstance(value := from_json_text(text), dict):
        raise argparse.ArgumentTypeError("""expected a JSON object, such as '{"count": 3}'""")
    return value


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


def _settings(options: argparse.Namespace) -> Settings:
    return Settings(
        read_only=options.read_only or getattr(options, "command_read_only", False),
        allow=(*options.allow, *getattr(options, "command_allow", ())),
    )


def _serve(options: argparse.Namespace) -> None:
    from memscope_mcp.server.serve import serve

    serve(_settings(options), DataFolder.from_environment())


def _demo(options: argparse.Namespace) -> int:
    if options.play:
        from memscope_mcp.demo.game import play

        return play()
    from memscope_mcp.demo.tour import run_demo

    return run_demo()


def _doctor(options: argparse.Namespace) -> int:
    from memscope_mcp.commands.doctor import run_doctor

    return run_doctor(_settings(options), options.client, options.ssh)


def _run(options: argparse.Namespace) -> int:
    from memscope_mcp.commands.run import run_script

    return run_script(
        _settings(options), options.script, options.name, options.pid, options.dump, options.args, options.timeout
    )


def _stacks(options: argparse.Namespace) -> int:
    gc.disable()  # importing makes a great many objects and no garbage
    from memscope_mcp.commands.stacks import print_stacks

    gc.freeze()  # so that no collection visits them, even at the exit
    gc.enable()
    return print_stacks(_settings(options), options.name, options.pid, options.dump, options.limit)


def _list_plugins(_: argparse.Namespace) -> None:
    from memscope_mcp.plugins.bundled import SUMMARIES

    for name, summary in sorted(SUMMARIES.items()):
        print(f"{name}: {summary}")


def _install_plugin(options: argparse.Namespace) -> None:
    from memscope_mcp.plugins.bundled import install

    path = install(options.name, DataFolder.from_environment().plugins, force=options.force)
    print(f"installed {options.name} -> {path}")


def _paths(_: argparse.Namespace) -> None:
    for name, path in DataFolder.from_environment().named().items():
        print(f"{name}={path}")
