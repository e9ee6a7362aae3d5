"""The animals: how each is started, and what the operations need to know about it."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

SOURCES = Path(__file__).with_name("programs")
BUILT = Path(__file__).parents[1] / ".dev" / "zoo" / sys.platform


@dataclass(frozen=True)
class Species:
    name: str
    command: Sequence[str | Path]
    jobs: Sequence[str]
    """The names under which it reports its rounds of work."""
    modules: Sequence[str]
    """Parts of the names of the modules whose functions and data are used."""
    hard_functions: Sequence[str]
    """Patterns for findSymbols. Each names a function that it keeps calling, and that is hard to trace safely."""
    c_library: str | None = "libc.so.6"
    """The module with `labs` and `strlen`."""
    malloc_library: str = "libc.so.6"
    """The module with the `malloc` and `free` that it uses."""
    spare_integer: str = "libc.so.6!opterr"
    """A variable that it never reads once it is running."""
    refusable: Sequence[str] = ()
    """The kinds of operation that the manual says are refused in such a program."""
    plugin: str | None = None
    """The bundled plugin for its runtime."""


def _mono(collector: str) -> Species:
    return Species(
        f"mono-{collector}",
        (f"mono-{collector}", BUILT / "Mono.exe"),
        jobs=("heap", "malloc", "io", "threads", "timer"),
        modules=("mono", "libc.so"),
        hard_functions=("libc.so.6!malloc", "libc.so.6!sem_post", "libc.so.6!pthread_create"),
        plugin="mono",
    )


_ON_LINUX = (
    Species(
        "jvm",
        ("java", "-Xmx48m", "-XX:-UsePerfData", "-XX:-CreateCoredumpOnCrash", "-cp", BUILT, "Jvm"),
        jobs=("heap", "io", "threads", "timer"),
        modules=("libjvm", "libnio", "libc.so"),
        hard_functions=("libjvm.so!OptoRuntime::new_array_C", "libc.so.6!malloc"),
    ),
    Species(
        "node",
        ("node", "--max-old-space-size=128", SOURCES / "node.js"),
        jobs=("heap", "io", "threads", "timer"),
        modules=("node", "libc.so"),
        hard_functions=("v8::internal::Builtin_JsonStringify", "libc.so.6!malloc"),
    ),
    Species(
        "cpython",
        (sys.executable, "-u", SOURCES / "cpython.py"),
        jobs=("heap", "io", "threads", "timer"),
        modules=("python3", "libc.so"),
        hard_functions=("_PyEval_EvalFrameDefault", "libc.so.6!malloc", "libc.so.6!write"),
    ),
    Species(
        "redis",
        (sys.executable, SOURCES / "drive_redis.py"),
        jobs=("heap", "io", "fork", "timer"),
        modules=("redis", "jemalloc", "libc.so"),
        hard_functions=("processCommand", "zmalloc", "libc.so.6!fork", "libc.so.6!_setjmp"),
        malloc_library="libjemalloc.so.2",
    ),
    _mono("boehm"),
    _mono("sgen"),
    Species(
        "go-static",
        (BUILT / "go-static",),
        jobs=("heap", "io", "threads", "timer"),
        modules=("go-static",),
        hard_functions=("go-static!runtime.mallocgc", "go-static!main.sumTo"),
        c_library=None,
        malloc_library="go-static",
        spare_integer="go-static!main.spare",
        refusable=("trace", "hard trace", "brief trace", "call", "freeze and free"),
    ),
    Species(
        "go-cgo",
        (BUILT / "go-cgo",),
        jobs=("heap", "malloc", "io", "threads", "timer"),
        modules=("go-cgo", "libc.so"),
        hard_functions=("libc.so.6!malloc", "libc.so.6!free"),
    ),
    Species(
        "musl",
        (BUILT / "musl",),
        jobs=("heap", "write", "recv", "recvmmsg", "timer"),
        modules=("musl", "libc.so"),
        hard_functions=("libc.so!malloc", "libc.so!pthread_create", "libc.so!recvmmsg"),
        c_library="libc.so",
        malloc_library="libc.so",
        spare_integer="libc.so!opterr",
    ),
    Species(
        "dd",
        (sys.executable, SOURCES / "drive_dd.py"),
        jobs=("io",),
        modules=("dd", "libc.so"),
        hard_functions=("libc.so.6!read", "libc.so.6!write"),
    ),
)

_PYTHON_DLL = f"python3{sys.version_info.minor}.dll"
_ON_WINDOWS = (
    Species(
        "cpython",
        (sys.executable, "-u", SOURCES / "cpython.py"),
        jobs=("heap", "io", "threads", "timer"),
        modules=(_PYTHON_DLL, "ucrtbase", "kernelbase"),
        hard_functions=(f"{_PYTHON_DLL}!_PyEval_EvalFrameDefault", "ucrtbase.dll!malloc", "kernelbase.dll!WriteFile"),
        c_library="ntdll.dll",
        malloc_library="ucrtbase.dll",
        spare_integer=f"{_PYTHON_DLL}!Py_FrozenFlag",
    ),
    Species(
        "threads",
        (BUILT / "threads.exe",),
        jobs=("threads", "io", "timer"),
        modules=("threads.exe", "kernelbase", "ntdll"),
        hard_functions=("threads.exe!sum_on_the_heap", "ntdll.dll!RtlAllocateHeap", "ntdll.dll!RtlExitUserThread"),
        c_library="ntdll.dll",
        malloc_library="msvcrt.dll",
        spare_integer="threads.exe!spare",
    ),
)

SPECIES = {species.name: species for species in (_ON_WINDOWS if sys.platform == "win32" else _ON_LINUX)}
