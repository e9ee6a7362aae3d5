"""Gives each attachment its project."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, cast

from memscope_mcp.session.attachment import Attachment
from memscope_mcp.session.lease import Lease
from memscope_mcp.target.memory import RoutineLoader

if TYPE_CHECKING:
    from memscope_mcp.project.project import Project


def open_project(attachment: Attachment, folder_of: Callable[[str], Path], load_routine: RoutineLoader) -> None:
    """Make `$name` work in an attachment. The file is not read until it is needed.

    It is in the script folder of the program's own name. A label that is no part of that name tells apart the programs
    of one interpreter, and so has a file of its own, unless only the program has one.
    """
    from memscope_mcp.project.project import Project
    from memscope_mcp.project.store import FILE_NAME

    program = attachment.program
    own = folder_of(program.identity.process.name) / FILE_NAME
    path = folder_of(attachment.label) / FILE_NAME if attachment.has_own_label else own
    with suppress(OSError, ValueError):  # the first use says what is wrong with the path
        path = own if own.is_file() and not path.is_file() else path
    program.saved = project = Project(attachment, path, load_routine)
    program.types.follow(lambda: project.contents().types)


def project_of(lease: Lease) -> "Project":
    """Return the project of a lease's program."""
    return cast("Project", lease.program.saved)
