"""Minidumps and ELF cores as targets, on any host; and writing them."""

from pathlib import Path

from memscope_mcp.backends.dump import core, minidump
from memscope_mcp.backends.dump.file import DumpFile
from memscope_mcp.backends.dump.target import DumpTarget
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.formats import elf
from memscope_mcp.target import Target

_COMPRESSED = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zX", b"PK", b"\x04\x22\x4d\x18", b"7z", b"BZh", b"MSCF")


def open_dump(path: Path, search_path: tuple[Path, ...]) -> Target:
    """`search_path` has more folders in which the files that a core leaves out may be."""
    try:
        file = DumpFile(path)
    except (OSError, ValueError) as error:
        raise MemscopeError(Code.READ_FAILED, f"Cannot open {path}: {getattr(error, 'strerror', error)}.") from None
    target = DumpTarget(file, search_path)
    try:
        magic = file.read(0, 4)
        if magic not in (minidump.MAGIC, elf.MAGIC):
            cause = (
                "it is compressed; unpack it first"
                if magic.startswith(_COMPRESSED)
                else "it is no minidump or ELF core"
            )
            raise MemscopeError(Code.INVALID_FILE, "it is a dump of the kernel" if magic == b"PAGE" else cause)
        (minidump if magic == minidump.MAGIC else core).load(file, target)
        if (target.allowance or 0) < 0:
            raise MemscopeError(Code.INVALID_FILE, "its modules' headers are absurdly large")
        target.allowance = None
    except MemscopeError as error:
        target.close()
        code = Code.INVALID_FILE if error.error is Code.INVALID_IMAGE else error.error
        raise MemscopeError(code, f"Cannot open {path}: {error.detail.rstrip('.')}.") from None
    return target
