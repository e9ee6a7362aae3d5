"""The commands of `dev.py`. Each takes the platform to keep to, if any, and arguments to pass on."""

import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Thread
from typing import NamedTuple

from devtools import animals, native, peers, programs, wine
from devtools.release import check_installs, check_typescript_client
from devtools.steps import ROOT, system_program

_LAST_OUTPUT_SECONDS = 30
_RUNS_BESIDE_THE_FIRST = 2
# The native run is the longest, so these parts of it wait for the places of the Wine runs. They use no Wine prefix.
_LATER_PARTS = {"the zoo": ["tests/test_zoo.py"], "stacks and types": ["tests/stacks", "tests/types"]}


class Platform(NamedTuple):
    title: str
    system: str
    python: list[str]
    environment: Mapping[str, str]
    pinning: Sequence[str] = ()  # a command that keeps it, and Wine's own processes, to one core


def demo(only: str | None, arguments: list[str]) -> int:
    """start a child process and inspect it through a real MCP client"""
    (platform,) = _platforms(only or "native")
    return _stream(platform, "-m", "memscope_mcp", "demo", *arguments)


def test(only: str | None, arguments: list[str]) -> int:
    """run the tests natively and under Wine; other arguments go to pytest"""
    platforms = _platforms(only, "test")
    is_whole = set(arguments) <= {"-q", "-v", "-x"}
    _prepare_tests(platforms, with_wine_targets=only != "wine" and wine.available())
    if is_whole and platforms[-1].system != sys.platform:
        platforms += _halves(platforms.pop())
    (first, first_arguments), *others = [(platform, arguments) for platform in platforms]
    if is_whole and first.system == sys.platform and others:
        for title, paths in _LATER_PARTS.items():
            first_arguments = [*first_arguments, *(f"--ignore={path}" for path in paths)]
            others.append((first._replace(title=f"{first.title}, {title}"), [*arguments, *paths]))
    with ThreadPoolExecutor(_RUNS_BESIDE_THE_FIRST) as pool:
        runs = [(other, pool.submit(_captured, other, "-m", "pytest", *words)) for other, words in others]
        print(f"Tests: {first.title}", flush=True)
        failed = _stream(first, "-m", "pytest", *first_arguments)
        for platform, run in runs:
            print(f"\nTests: {platform.title}", flush=True)
            sys.stdout.buffer.write(run.result().stdout)
            failed = failed or run.result().returncode
    return failed


def lint(_only: str | None, _arguments: list[str]) -> int:
    """run ruff, mypy for both platforms, and import-linter"""
    native.prepare("tools")
    checks = [
        ("ruff", "check"),
        ("ruff", "format", "--check"),
        # With one cache, each platform's run would outdate the other's.
        ("mypy", "--platform", "linux", "--cache-dir", ".mypy_cache/linux"),
        ("mypy", "--platform", "win32", "--cache-dir", ".mypy_cache/win32", "--exclude", "backends/linux"),
        ("lint-imports", "--no-logo"),
    ]

    def check(words: tuple[str, ...]) -> "subprocess.CompletedProcess[bytes]":
        program, *rest = words
        return subprocess.run([native.BIN / program, *rest], cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(check, checks))
    sys.stdout.buffer.write(b"".join(result.stdout for result in results))
    return int(any(result.returncode for result in results))


def docs(_only: str | None, _arguments: list[str]) -> int:
    """write the Lua reference and the list of tools from their declarations, and add to the record of the interface"""
    native.prepare()
    modules = ("devtools.reference", "devtools.interface", "devtools.tool_list")
    return max(subprocess.run([native.PYTHON, "-m", module], cwd=ROOT).returncode for module in modules)


def bench(only: str | None, arguments: list[str]) -> int:
    """measure speed and memory beside the peers; a whole run, or SUITE... with --publish, rewrites its rows in docs/"""
    suites = [argument for argument in arguments if argument != "--publish"]
    if only and suites != arguments:
        sys.exit("The table has both platforms, so --publish cannot go with --only.")
    platforms = _platforms(only, "test")
    for platform in platforms:
        programs.build(platform.system, list_afresh=not suites or "code" in suites)
        peers.prepare(platform.system)
        print(f"\nBenchmarks: {platform.title}", flush=True)
        if failed := _stream(platform, "-m", "benchmarks", *suites):
            return failed
    if len(platforms) == 1 or (suites and suites == arguments):
        return 0
    return _stream(platforms[0], "-m", "benchmarks.publish", *(["--keep-others"] if suites else []))


def zoo(only: str | None, arguments: list[str]) -> int:
    """work on real programs under load, and report any harm; takes ANIMAL..., --seed, --rounds, --step, --verbose"""
    failed = 0
    for platform in _platforms(only):
        animals.prepare(platform.system)
        print(f"\nZoo: {platform.title}", flush=True)
        failed = _stream(platform, "-m", "zoo", *arguments) or failed
    return failed


def release(_only: str | None, pythons: list[str]) -> int:
    """install the commit with pip, pipx and uvx for each given Python, and try the TypeScript SDK as a client"""
    native.prepare()
    check_installs(pythons or [sys.executable])
    return check_typescript_client()


def _platforms(only: str | None, *groups: str) -> list[Platform]:
    platforms = []
    if only != "wine":
        native.prepare(*groups)
        platforms.append(Platform(sys.platform, sys.platform, [str(native.PYTHON)], os.environ))
    if only != "native" and wine.available():
        wine.prepare()
        platforms.append(Platform("Windows CPython under Wine", "win32", wine.python(), wine.environment()))
    elif only == "wine":
        sys.exit("The Windows build runs under Wine only on x86-64 Linux.")
    elif not only and sys.platform != "win32":
        print("Skipping the Windows build: Wine needs an x86-64 processor.")
    return platforms


def _prepare_tests(platforms: list[Platform], *, with_wine_targets: bool) -> None:
    """Build and install what the tests need. Linux's own tests attach to programs under Wine too."""
    with ThreadPoolExecutor(1) as background:
        prefixes = []
        if with_wine_targets:
            wine.prepare()  # which installs all that the other prefixes need, so that they can be made meanwhile
            wanted = (wine.LINUX_TESTS_PREFIX, wine.SECOND_PREFIX)
            prefixes = [background.submit(wine.prepare_prefix, prefix) for prefix in wanted]
            programs.build("win32")
        for platform in platforms:
            programs.build(platform.system)
            animals.prepare(platform.system)
        if sys.platform == "linux":
            system_program(("tshark",), "tshark")
            system_program(("gcore",), "gdb")
        for prefix in prefixes:
            prefix.result()


def _halves(whole: Platform) -> list[Platform]:
    """Give each of two Wine runs a prefix and a core.

    A program waits for its prefix's server at nearly every system call, which takes far longer from another core.
    """
    wine.prepare_prefix(wine.SECOND_PREFIX)
    cores = sorted(os.sched_getaffinity(0))
    return [
        whole._replace(
            title=f"{whole.title}, half {half}",
            environment={**wine.environment(prefix), "MEMSCOPE_TEST_HALF": str(half)},
            pinning=("taskset", "--cpu-list", str(core)),
        )
        for half, prefix, core in ((1, wine.PREFIX, cores[0]), (2, wine.SECOND_PREFIX, cores[-1]))
    ]


def _start(platform: Platform, *arguments: str) -> "subprocess.Popen[bytes]":
    if platform.system != sys.platform:
        wine.wake(platform.environment, platform.pinning)
    # Pipes for all three streams: Wine gives a Windows program no usable handle for a file or a terminal.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    environment = {**platform.environment, "PYTHONUNBUFFERED": "1"}
    command = [*platform.pinning, *platform.python, *arguments]
    return subprocess.Popen(command, cwd=ROOT, env=environment, bufsize=0, **pipes)


def _run(platform: Platform, arguments: Sequence[str], take: Callable[[bytes], object]) -> int:
    """Ends with the process, since under Wine a child that it left behind can hold its output open for ever."""

    def pass_on() -> None:
        while process.stdout and (data := process.stdout.read(65536)):
            take(data)

    process = _start(platform, *arguments)
    if process.stdin:
        process.stdin.close()
    (reader := Thread(target=pass_on, daemon=True)).start()
    process.wait()
    reader.join(_LAST_OUTPUT_SECONDS)
    return process.returncode


def _captured(platform: Platform, *arguments: str) -> "subprocess.CompletedProcess[bytes]":
    parts: list[bytes] = []
    return subprocess.CompletedProcess(arguments, _run(platform, arguments, parts.append), b"".join(parts))


def _stream(platform: Platform, *arguments: str) -> int:
    def show(data: bytes) -> None:
        sys.stdout.buffer.write(data)
        sys.stdout.flush()

    return _run(platform, arguments, show)
