"""Cores that gdb wrote of a Mono program. Like the kernel's, they lack the assemblies."""

import random
import shutil
import subprocess
from contextlib import suppress
from io import BytesIO

from memscope_mcp.backends.dump.assemblies import build_id
from memscope_mcp.errors import MemscopeError
from memscope_mcp.formats.image import Image
from tests.support.marks import needs_x64
from tests.support.mono import MANAGED, Managed, server_with_mono

pytestmark = needs_x64

NAME = "readValue('mono!Farm.Sheep.Leader->name')"


def test_assemblies_come_from_files_of_the_same_build(tmp_path):
    program, core = tmp_path / "Herd.exe", tmp_path / "core"
    shutil.copy(MANAGED / "Herd.exe", program)
    with Managed(tmp_path / "Herd", "mono-boehm") as farm:
        farm.ask("leader")
        subprocess.run(["gdb", "-batch", "-readnever", "-p", str(farm.pid), "-ex", f"gcore {core}"], timeout=120)
    with server_with_mono(tmp_path / "home") as server:
        assert "Herd.exe" not in server.ok("attach", dump=str(core))["note"]
        assert server.lua(f"return {NAME}") == "sheep 7"
        data = program.read_bytes()
        program.write_bytes(data.replace(build_id(Image.of_file(BytesIO(data))).bytes_le, b"another build..."))
        assert str(program) in server.ok("attach", dump=str(core))["note"]
        assert "not in this dump" in server.lua_failure("INVALID_IMAGE", NAME)["detail"]


def test_a_damaged_assembly_is_refused():
    data, dice = (MANAGED / "Herd.exe").read_bytes(), random.Random(1)
    root = data.index(b"BSJB")
    for _ in range(500):
        damaged = bytearray(data)
        for _ in range(8):
            damaged[dice.choice([dice.randrange(0x280), root + dice.randrange(0x70)])] = dice.randrange(256)
        with suppress(MemscopeError):
            assert len(build_id(Image.of_file(BytesIO(damaged))).bytes) == 16
