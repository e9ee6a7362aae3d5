"""Which PDB a module names, and the errors for one that is missing or damaged."""

from pathlib import Path, PureWindowsPath

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.formats.pe import CodeView, PeImage
from memscope_mcp.program.images import Images
from memscope_mcp.program.names.file_search import THEN_REFRESH
from memscope_mcp.target.process import Module


def code_view_of(images: Images, module: Module) -> CodeView | None:
    """Return the record in which a module names its PDB. MinGW's build id is such a record without a name."""
    dump = images.target.dump
    if not (record := CodeView.of(dump.code_views.get(module.base, b"")) if dump else None):
        with images.parsed(module) as image:
            record = image.code_view() if isinstance(image, PeImage) else None
    return record if record and PureWindowsPath(record.path).name else None


def missing_pdb(images: Images, module: Module, record: CodeView, wanted: str, problems: list[str]) -> MemscopeError:
    """Return the error for a module of which no PDB has what is `wanted`, such as "lines"."""
    causes = f": {'; '.join(problems)}" if problems else ""
    beside = "the dump" if images.target.dump else module.name
    hint = (
        f"Put the {PureWindowsPath(record.path).name} of this very build beside {beside}, or in MEMSCOPE_SYMBOL_PATH. "
        f"It has {wanted} if the compiler had /Zi, or clang -g -gcodeview. {THEN_REFRESH}"
    )
    return MemscopeError(Code.NOT_FOUND, f"No PDB with {wanted} was found for {module.name}{causes}.", hint=hint)


def damaged_pdb(module: Module, path: Path, error: MemscopeError) -> MemscopeError:
    detail = f"Cannot use the PDB of {module.name}, {path}: {error}."
    return MemscopeError(Code.INVALID_IMAGE, detail, hint=f"Copy or build that file again. {THEN_REFRESH}")
