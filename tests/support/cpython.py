"""Hooks the exported functions of a real CPython while it runs its own tests."""

import subprocess
import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

import pefile
from elftools.elf.elffile import ELFFile

from tests.support.child import WINDOWS

PROGRAM = Path(__file__).parents[1] / "programs" / "stdlib_tests.py"
_FIND = """for _, module in ipairs(getModules("python")) do
      if resolveExport(module.name, "Py_Initialize") and module.size > 1 << 20 then return module end
    end"""
_START = """ids = {}
    local refusals = {}
    for _, name in ipairs(names) do
      local id, problem = traceFunction(module .. "!" .. name)
      if id then ids[#ids + 1] = id else refusals[#refusals + 1] = problem.detail end
    end
    return refusals"""
_STOP = """local calls, called = 0, 0
    for _, id in ipairs(ids) do stopEvents(id) end
    for _, id in ipairs(ids) do
      local events = readEvents(id, 0)
      calls, called = calls + events.pending + events.dropped, called + math.min(events.pending + events.dropped, 1)
    end
    return {calls, called}"""


@dataclass
class Tally:
    tests: int
    functions: int = 0
    called: int = 0
    calls: int = 0
    refusals: list[str] = field(default_factory=list)


def core_module():
    """The file that has this interpreter's own code."""
    if WINDOWS:
        return Path(sys.base_prefix) / "python{}{}.dll".format(*sys.version_info)
    if sysconfig.get_config_var("Py_ENABLE_SHARED"):
        return Path(*sysconfig.get_config_vars("LIBDIR", "INSTSONAME"))
    return Path(sys.executable).resolve()


def has_debug_information():
    """Whether this is the version whose structures the manual names, and describes them itself."""
    if sys.version_info[:2] != (3, 11) or not core_module().exists():
        return False
    if WINDOWS:
        return core_module().with_suffix(".pdb").exists()
    with core_module().open("rb") as file:
        return ELFFile(file).get_section_by_name(".debug_info") is not None


def exported_functions(path):
    """By a reader that is not ours. Of several names for one address, one."""
    if WINDOWS:
        with pefile.PE(path, fast_load=True) as image:
            image.parse_data_directories([pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_EXPORT"]])
            exports = image.DIRECTORY_ENTRY_EXPORT.symbols
            code = (row for row in exports if image.get_section_by_rva(row.address).IMAGE_SCN_MEM_EXECUTE)
            return sorted({row.address: row.name.decode() for row in code}.values())
    with Path(path).open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
        code = (row for row in symbols if row["st_info"]["type"] == "STT_FUNC" and row["st_shndx"] != "SHN_UNDEF")
        return sorted({row["st_value"]: row.name for row in code}.values())


def hook_exports(server, choose_batches):
    """`choose_batches` takes all the names. Fails if the tests' output changes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-P", PROGRAM], text=True, **pipes) as python:

        def outcome():
            print(file=python.stdin, flush=True)
            return python.stdout.readline()

        try:
            server.ok("attach", pid=int(python.stdout.readline()))
            unhooked = outcome()
            module = server.ok("lua", script=_FIND)["results"]["return"]
            tally = Tally(int(unhooked.split()[0]))
            for names in choose_batches(exported_functions(module["path"])):
                given = f"local module, names = '{module['name']}', {{{', '.join(map(repr, names))}}} "
                tally.refusals += server.ok("lua", script=given + _START)["results"]["return"]
                assert outcome() == unhooked, names
                calls, called = server.lua(_STOP)
                tally.functions += len(names)
                tally.calls += calls
                tally.called += called
            return tally
        finally:
            python.kill()
