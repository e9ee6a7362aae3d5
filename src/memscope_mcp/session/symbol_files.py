"""Names that a module does not export, from files on this machine. Nothing is downloaded."""

import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from memscope_mcp.errors import MemscopeError
from memscope_mcp.formats import elf, pdb
from memscope_mcp.formats.elf import ElfImage
from memscope_mcp.formats.image import Export, Image, malformed
from memscope_mcp.formats.pe import CodeView, PeImage
from memscope_mcp.settings import Settings
from memscope_mcp.target import Module, Target

_DEBUG_FOLDER = Path("/usr/lib/debug")


def stored_symbols(target: Target, module: Module, image: PeImage | ElfImage, settings: Settings) -> list[Export]:
    """Raises `INVALID_IMAGE` if a file was found, but none could be used."""
    if isinstance(image, PeImage):
        return (
            _from_pdb(_pdb_places(target, module, record, settings), record, settings)
            if (record := image.code_view())
            else []
        )
    build_id = image.build_id().hex()
    for folder in (*settings.symbol_path, _DEBUG_FOLDER) if build_id else ():
        path = folder / ".build-id" / build_id[:2] / f"{build_id[2:]}.debug"
        with suppress(OSError, MemscopeError), path.open("rb") as file:
            if elf.build_id_of_file(stored := Image.of_file(file)).hex() == build_id:
                return image.symbols(stored)
    for opened in target.module_files(module):
        if image.was_loaded_from(stored := Image.of_file(opened)):
            return image.symbols(stored)
    raise malformed("its file is gone or has changed")


def _from_pdb(places: Iterator[Path], record: CodeView, settings: Settings) -> list[Export]:
    causes = []
    for path in dict.fromkeys(places):
        try:
            if path.is_file():
                settings.max_symbol_file.check(path.stat().st_size, "a file")
                return pdb.symbols_in(path, record)
        except (MemscopeError, OSError, ValueError) as error:
            causes.append(f"{path} was not used: {str(error).rstrip('.')}")
    if causes:
        raise malformed("; ".join(causes))
    return []


def _pdb_places(target: Target, module: Module, record: CodeView, settings: Settings) -> Iterator[Path]:
    """Never on a network share that only a module or a dump names."""
    name, own = PureWindowsPath(record.path).name, Path(module.path)
    is_here = own.is_absolute() and own.name != "" and not (target.dump and re.match(r"[\\/]{2}", module.path))
    for folder in (*[own.parent] * is_here, *([target.dump.path.parent] if target.dump else ()), *settings.symbol_path):
        yield folder / name
        yield folder / name / f"{uuid.UUID(bytes_le=record.guid).hex.upper()}{record.age:X}" / name  # a symbol store
    if is_here:
        yield own.with_suffix(".pdb")
    if re.match(r"[A-Za-z]:[\\/]", record.path):
        yield Path(record.path)
