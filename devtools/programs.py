"""Compiles the programs that tests and benchmarks attach to."""

import hashlib
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from devtools import dwarf_libraries, il2cpp_libraries, listings, native, typed_libraries
from devtools.steps import DEV, ROOT, once, run, system_file, system_program

SOURCES = ROOT / "tests" / "programs"
_IS_X64 = platform.machine() in ("x86_64", "AMD64")


def compiler(system: str, name: str = "gcc", bits: int = 64) -> list[str | Path]:
    """`name` is gcc or g++."""
    if system == "linux" and bits == 32:
        for sign in ("/usr/include/asm", "/usr/lib32/libstdc++.so.6"):  # of its C part, and of its C++ part
            system_file(sign, "g++-multilib")
        return [*compiler(system, name), "-m32"]
    if system == "linux":
        return [system_program((name,), name, "libc6-dev")]
    processor = "x86_64" if bits == 64 else "i686"
    if sys.platform != "win32":
        package = f"{name}-mingw-w64-{processor.replace('_', '-')}-win32"
        return [system_program((f"{processor}-w64-mingw32-{name}",), package)]
    if found := shutil.which(name if bits == 64 else f"i686-w64-mingw32-{name}"):
        return [found]
    native.prepare("compiler")
    target = () if bits == 64 else ("-target", "x86-windows-gnu")
    return [native.PYTHON, "-m", "ziglang", "cc" if name == "gcc" else "c++", *target]


def build(system: str, *, list_afresh: bool = False) -> None:
    """`system` is a value of `sys.platform`. A benchmark needs objdump's time from the same run."""
    folder = DEV / "programs" / system
    if list_afresh:
        (folder / "listing.stamp").unlink(missing_ok=True)
    inputs = (Path(__file__), *sorted(SOURCES.rglob("*.[ch]*")))
    once(f"the test programs for {system}", folder / "stamp", inputs, lambda: _compile(system, folder))
    if _IS_X64:
        _list_foreign_code(system, folder)
        dwarf_libraries.build(system, folder, {bits: compiler(system, "g++", bits) for bits in (64, 32)})
        typed_libraries.build(system, folder, {bits: compiler(system, "g++", bits) for bits in (64, 32)})
        il2cpp_libraries.build(system, folder, {bits: compiler(system, "gcc", bits) for bits in (64, 32)})
    if _IS_X64 and system == "linux":
        _list_foreign_code(system, folder / "32", 32)


def _make(*command: str | Path) -> None:
    """Run a compiler, unless its output comes from the same command, sources and headers."""
    output = Path(command[command.index("-o") + 1])
    sources = [word for word in command if isinstance(word, Path) and word.is_relative_to(SOURCES)]
    contents = [path.read_bytes() for path in (*sources, *sorted(SOURCES.rglob("*.h")))]
    digest = hashlib.sha256(b"".join([repr(command).encode(), *contents])).hexdigest()
    stamp = output.parent / "stamps" / output.name
    if not (output.exists() and stamp.exists() and stamp.read_text() == digest):
        run(*command)
        stamp.parent.mkdir(exist_ok=True)
        stamp.write_text(digest)


def _list_foreign_code(system: str, folder: Path, bits: int = 64) -> None:
    if system == "linux":
        name = subprocess.check_output([*compiler(system, bits=bits), "-print-file-name=libc.so.6"], text=True).strip()
        objdump, module = system_program(("objdump",), "binutils"), Path(name).resolve()
    else:
        objdump = system_program(("x86_64-w64-mingw32-objdump", "objdump"), "binutils-mingw-w64-x86-64")
        home = Path(sys.base_prefix) if sys.platform == "win32" else DEV / "windows-python"
        module = max(home.glob("python3*.dll"), key=lambda path: path.stat().st_size)
    inputs, listing = (module, Path(listings.__file__)), folder / "listing.json"
    once(
        f"objdump's listing of the {bits}-bit {module.name}",
        folder / "listing.stamp",
        inputs,
        lambda: listings.write_listing(objdump, module, listing),
    )


def _compile_single_files(system: str, folder: Path, bits: int = 64, pattern: str = "*.c*") -> None:
    """Each file in the system's own folder is a program, or a library if its name ends in `_library`."""
    is_linux = system == "linux"
    linked = ("-fPIC", "-rdynamic", "-pthread", "-ldl") if is_linux else ("-static", "-lws2_32")
    for source in sorted((SOURCES / ("linux" if is_linux else "windows")).glob(pattern)):
        command = [*compiler(system, "gcc" if source.suffix == ".c" else "g++", bits), "-O2", "-Wall", source, *linked]
        if b"#include <gc.h>" in source.read_bytes():
            system_file("/usr/include/gc.h", "libgc-dev")
            command.append("-lgc")
        if source.stem.endswith("_library"):
            _make(*command, "-shared", "-o", folder / f"{source.stem}{'.so' if is_linux else '.dll'}")
        else:
            _make(*command, "-o", folder / f"{source.stem}{'' if is_linux else '.exe'}")


def _compile_for_both_widths(system: str, folder: Path, bits: int) -> None:
    """The target and its libraries. The 32-bit ones have the same names, in a folder of their own."""
    folder.mkdir(parents=True, exist_ok=True)
    cc = [*compiler(system, "gcc", bits), "-O2", "-Wall"]
    engine = [*compiler(system, "g++", bits), "-O2", "-Wall", "-shared", SOURCES / "engine.cpp"]
    builds = {"engine": (), "rebuilt": ("-DREBUILD",)}
    for_callers = (
        ("-o", folder / "callers.dll") if system == "win32" else ("-fPIC", "-Wl,-z,now", "-o", folder / "callers.so")
    )
    _make(*cc, "-shared", SOURCES / "callers.c", *for_callers)
    fields = ("-fPIC", "-o", folder / "fields.so") if system == "linux" else ("-static", "-o", folder / "fields.dll")
    _make(*compiler(system, "g++", bits), "-O1", "-g", "-Wall", "-shared", SOURCES / "fields.cpp", *fields)
    if system == "win32":
        for name, flags in builds.items():
            # Zig writes a PDB anyway. Without COFF symbols, it is the only source of names.
            with_pdb = () if "ziglang" in engine else (f"-Wl,--pdb={folder / name}.pdb", "-s")
            _make(*engine, *flags, *with_pdb, "-static", "-o", folder / f"{name}.dll")
        _make(*cc, "-g", SOURCES / "target.c", "-o", folder / "target.exe")
        _make(*cc, "-shared", SOURCES / "library.c", "-o", folder / "library.dll")
        if bits == 32:  # the 64-bit one is among the single files
            habits = SOURCES / "windows" / "habits_library.c"
            _make(*cc, "-shared", habits, "-static", "-lws2_32", "-o", folder / "habits_library.dll")
        return
    _make(*cc, "-g", SOURCES / "target.c", "-o", folder / "target", "-rdynamic", "-pthread", "-ldl")
    _make(*cc, "-shared", "-fPIC", SOURCES / "library.c", "-o", folder / "library.so")
    if bits == 32:
        for name in ("one_call", "busy_transfers"):
            _make(
                *cc,
                SOURCES / "linux" / f"{name}.c",
                "-no-pie",
                "-fno-pic",
                "-rdynamic",
                "-pthread",
                "-o",
                folder / name,
            )
    if _IS_X64:
        for name, flags in builds.items():
            _make(*engine, *flags, "-fPIC", "-o", folder / f"{name}.so")
        _make(*cc, SOURCES / "target.c", "-no-pie", "-fno-pic", "-o", folder / "fixed", "-pthread", "-ldl")


def _compile_for_names(system: str, folder: Path) -> None:
    """The 32-bit twins of the programs that have unusual symbols."""
    cc = [*compiler(system, "gcc", 32), "-O2", "-Wall"]
    if system == "win32":
        for name in ("incremental_library", "conventions_library"):
            _make(*cc, "-shared", SOURCES / "windows" / f"{name}.c", "-o", folder / f"{name}.dll")
        return
    for name in ("indirect_library", "indirect_user_library"):
        _make(*cc, "-shared", "-fPIC", SOURCES / "linux" / f"{name}.c", "-o", folder / f"{name}.so")
    _make(*cc, "-static", SOURCES / "static.c", "-o", folder / "static")


def _compile_crasher(system: str, folder: Path, bits: int) -> None:
    name, linked = ("crasher", ["-pthread"]) if system == "linux" else ("crasher.exe", ["-static"])
    _make(*compiler(system, "g++", bits), "-O2", "-g", "-Wall", SOURCES / "crasher.cpp", "-o", folder / name, *linked)


def _compile_containers(system: str, folder: Path, bits: int) -> None:
    suffix, linked = ("", []) if system == "linux" else (".exe", ["-static"])
    for name, flags in {"containers": [], "containers_like_msvc": ["-DLIKE_MSVC"]}.items():
        command = [*compiler(system, "g++", bits), "-g", "-std=c++17", *flags, SOURCES / "containers.cpp", *linked]
        _make(*command, "-o", folder / f"{name}{suffix}")


def _compile_for_locals(system: str, folder: Path, bits: int) -> None:
    suffix, linked = ("", []) if system == "linux" else (".exe", ["-static"])
    kinds = {"plain": ("-O0", "-gdwarf-5"), "fast": ("-O2", "-gdwarf-5" if bits == 64 else "-gdwarf-4")}
    for kind, flags in kinds.items():
        output = folder / f"locals_{kind}{suffix}"
        _make(*compiler(system, "g++", bits), *flags, "-Wall", SOURCES / "locals.cpp", "-o", output, *linked)


def _compile(system: str, folder: Path) -> None:
    _compile_for_both_widths(system, folder, 64)
    if not _IS_X64:
        return
    _compile_for_both_widths(system, folder / "32", 32)
    _compile_crasher(system, folder, 64)
    _compile_crasher(system, folder / "32", 32)
    _compile_containers(system, folder, 64)
    _compile_containers(system, folder / "32", 32)
    _compile_for_locals(system, folder, 64)
    _compile_for_locals(system, folder / "32", 32)
    _compile_single_files(system, folder)
    _compile_for_names(system, folder / "32")
    _compile_single_files(system, folder / "32", 32, "*_user.c*")
    workloads = [*compiler(system, "g++"), "-O2", "-Wall", "-shared", SOURCES / "workloads.cpp"]
    if system == "win32":
        _make(*workloads, "-static", "-o", folder / "workloads.dll", "-lws2_32")
        return
    cc = [*compiler(system), "-O2", "-Wall"]
    _make(*cc, "-static", SOURCES / "static.c", "-o", folder / "static")
    _make(*cc, "-static", "-s", SOURCES / "linux" / "lock_user.c", "-pthread", "-o", folder / "lock_user-static")
    _make(*workloads, "-fPIC", "-o", folder / "workloads.so")
    # With an unwinder of its own, as games often have
    _make(*workloads, "-fPIC", "-static-libgcc", "-static-libstdc++", "-o", folder / "workloads-alone.so")
