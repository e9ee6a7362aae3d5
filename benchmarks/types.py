"""The types of CPython, from its DWARF or its PDB, beside gdb."""

import statistics
import subprocess
from pathlib import Path

from elftools.elf.elffile import ELFFile

from benchmarks.peers import gdb
from benchmarks.report import Report, at_most, duration, expect, interleaved, lead, number, seconds
from benchmarks.stacks import python_with
from tests.support.child import MIB, WINDOWS, Child
from tests.support.client import Server
from tests.support.cpython import core_module, has_debug_information
from tests.support.usage import usage

ROUNDS, STRUCTURES = 5, 10_000
FIRST = "PyTypeObject"
LATER = ("PyCodeObject", "PyThreadState", "PyDictObject", "PyFunctionObject", "PyConfig", "PySetObject", "PyGenObject")
_TYPE_SECTIONS = (".debug_info", ".debug_abbrev", ".debug_str")
_FEW_FILES, _TYPES_IN_A_FILE = 10, 400
_BY_HAND = """local data, rows = readRaw(start, 8 * count), {}
    for i = 1, count do
      local flags, version = string.unpack("<i4i4", data, 8 * i - 7)
      rows[i] = {cf_flags = flags, cf_feature_version = version}
    end"""
_SUM = "local sum = 0 for _, row in ipairs(rows) do sum = sum + row.cf_flags end return {#rows, sum}"


def measure(report: Report, home: Path) -> None:
    report.section("Types")
    if has_debug_information():
        with python_with(1) as python:
            _measure_cpython(report, home, python.pid)
    if not WINDOWS:  # where there is no compiler
        _measure_growth(report, home)


def _measure_cpython(report: Report, home: Path, pid: int) -> None:
    module = core_module()
    names = (FIRST, *LATER)
    expected = gdb.sizes_of(module, names) if gdb.INSTALLED else {}

    def ours(server: Server, name: str) -> None:
        found = server.lua(f'return getType("{module.name}!{name}")')
        expect((found["size"], len(found["fields"]) > 3), (expected.get(name, found["size"]), True))

    def memory_growth() -> float:
        with Server(home) as server:
            server.ok("attach", pid=pid)
            server.ok("scan", pattern="48 8B", limit=1)  # or else the scanner would load NumPy meanwhile
            server.lua("return 1")
            before = usage(server.pid())
            for name in names:
                ours(server, name)
            return usage(server.pid()).peak_mebibytes - before.mebibytes

    first_times, later_times, gdbs_times = [], [], []
    for _ in range(ROUNDS):
        with Server(home) as server:
            attaching = seconds(lambda: server.ok("attach", pid=pid))
            server.lua("return 1")
            first_times.append(attaching + seconds(lambda: ours(server, FIRST)))
            later_times += [seconds(lambda name=name: ours(server, name)) for name in LATER]
        if gdb.INSTALLED:
            gdbs_times.append(seconds(lambda: expect("tp_name" in gdb.print_type(module, FIRST), True)))
    for title, times, target in (
        ("CPython's first type, with attaching", first_times, 1),
        ("Each later type of CPython", later_times, 100),
    ):
        time = statistics.median(times)
        peers = [lead("gdb", statistics.median(gdbs_times) / time, target)] if gdb.INSTALLED else []
        report.row(title, duration(time), *peers)
    growth = memory_growth()
    ratios = [] if WINDOWS else [at_most(growth * MIB / _bytes_of_types(module), 3, "× their bytes")]
    report.row("The server's memory for these types", f"{number(growth)} MiB", *ratios)
    _measure_array(report, home, pid, module.name)


def _measure_array(report: Report, home: Path, pid: int, module: str) -> None:
    """Any bytes that stay the same will do for an array, so these are the first of the module."""
    head = f'local start, count = getModuleBase("{module}"), {STRUCTURES}'
    typed = f'local rows = readValue(start, "{module}!PyCompilerFlags", count)'
    with Server(home) as server:
        server.ok("attach", pid=pid)
        expected = server.lua(f"{head} {_BY_HAND} {_SUM}")

        def reading(body: str) -> None:
            expect(server.lua(f"{head} {body} {_SUM}"), expected)

        reading(typed)
        ours, by_hand = interleaved(3 * ROUNDS, lambda: reading(typed), lambda: reading(_BY_HAND))
    report.row("10,000 structures into Lua", duration(ours), at_most(ours / by_hand, None, "× string.unpack's time"))


def _bytes_of_types(module: Path) -> int:
    with module.open("rb") as file:
        return sum(section.data_size for section in ELFFile(file).iter_sections() if section.name in _TYPE_SECTIONS)


def _measure_growth(report: Report, home: Path) -> None:
    """Each round takes a new server, which has read nothing but has imported all that it needs."""
    objects = [_compiled_file(home, index) for index in range(10 * _FEW_FILES)]
    sizes = {"warm": 1, "few": _FEW_FILES, "many": 10 * _FEW_FILES}
    times: dict[str, list[float]] = {name: [] for name in sizes}
    with Child() as child:
        for name, files in sizes.items():
            subprocess.run(["gcc", "-shared", *objects[:files], "-o", home / f"{name}.so"], check=True)
            child.do("load", text=str(home / f"{name}.so"))
        for _ in range(ROUNDS):
            with Server(home) as server:
                server.ok("attach", pid=child.pid)
                for name, files in sizes.items():
                    script = f'return getType("{name}.so!Record_{files - 1}_7").size'
                    times[name].append(seconds(lambda script=script: expect(server.lua(script), 32)))
    tenth, whole = statistics.median(times["few"]), statistics.median(times["many"])
    report.row("10 × the debug information (40,000 types)", duration(whole), at_most(whole / tenth, 12, "× the time"))


def _compiled_file(home: Path, file: int) -> Path:
    lines = []
    for index in range(_TYPES_IN_A_FILE):
        name = f"Record_{file}_{index}"
        lines.append(f"struct {name} {{ int id; float speed; char text[16]; struct {name} *next; }} *last_{name};")
    output = home / f"types{file}.o"
    subprocess.run(["gcc", "-g", "-fPIC", "-c", "-xc", "-", "-o", output], input="\n".join(lines).encode(), check=True)
    return output
