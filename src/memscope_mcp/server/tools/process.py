"""The tools `processes`, `attach` and `modules`."""

from pathlib import Path
from typing import Any

from pydantic import Field

from memscope_mcp.address import hex_address
from memscope_mcp.arguments import Arguments, Boolean, Integer
from memscope_mcp.changes.journal import Journal, note_on_other_servers
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.modules import keyed_by_name
from memscope_mcp.program.program import Program
from memscope_mcp.program.runtimes import advice_on, runtime_of
from memscope_mcp.project.projects import project_of
from memscope_mcp.server.reply import Paged, Reply, truncation, with_note
from memscope_mcp.server.tools.tool import Call, Tool
from memscope_mcp.session.lease import Lease
from memscope_mcp.target.process import Module

_KEY_MODULES = 10


class ProcessesArguments(Arguments):
    filter: str | None = Field(None, description="Part of the name, in any case")
    pid: Integer | None = Field(None, description="Exact process id")
    parent: Integer | None = Field(None, description="Exact parent id")
    service: str | None = Field(None, description="Name of a Windows service that the process hosts")
    limit: Integer = Field(100, description="Most rows")
    offset: Integer = Field(0, description="Matching rows to skip")


def _processes(call: Call, given: ProcessesArguments) -> Paged:
    directory = call.app.session.processes
    hosts = directory.hosting(given.service) if given.service else None
    matching = [
        process
        for process in directory.matching(given.filter)
        if given.pid in (None, process.pid)
        and given.parent in (None, process.parent_pid)
        and (hosts is None or process.pid in hosts)
    ]
    offset = max(given.offset, 0)
    rows = directory.rows(matching[offset:][: max(given.limit, 0)])

    def build(shown: int) -> Reply:
        cut = truncation("processes", shown, len(rows), f"Call again with offset={offset + shown}.")
        return {"success": True, "processes": rows[:shown], "count": shown, "total": len(matching), **cut}

    return Paged(len(rows), build)


class AttachArguments(Arguments):
    process_name: str | None = Field(None, description="A name or part of one; with pid, only a label")
    pid: Integer | None = Field(None, description="Process id")
    dump: str | None = Field(None, description="Path of a minidump or an ELF core, to read instead of a process")


def _attach(call: Call, given: AttachArguments) -> Reply:
    is_process, is_dump = bool(given.process_name or given.pid), bool(given.dump)
    if is_process == is_dump:
        raise MemscopeError(Code.INVALID_ARGUMENT, "Give process_name or pid, or else dump.")
    lease = call.app.attach_dump(given.dump) if given.dump else call.app.session.attach(given.process_name, given.pid)
    snapshot = lease.program.modules
    modules = sorted(snapshot.ordered_by_base, key=lambda module: -module.size)
    key_modules = modules[:_KEY_MODULES]
    if snapshot.program and snapshot.program not in key_modules:
        key_modules[-1] = snapshot.program
    folder = call.app.scripts.folder(lease.attachment.label)
    reply = {
        "success": True,
        "pid": lease.program.pid,
        "process": lease.attachment.label,
        "bits": lease.program.arch.bits,
        "total_modules": len(modules),
        "key_modules": {name: _extent(module) for name, module in keyed_by_name(key_modules).items()},
        "saved_scripts": call.app.scripts.rows(folder),
        "scripts_dir": str(folder),
        "log_file": str(call.app.log.path),
    }
    reply = _with_project(reply, lease, folder)
    if runtime := runtime_of(snapshot):
        reply = with_note({**reply, "runtime": runtime}, advice_on(runtime, call.app.registry.extensions))
    if opened := lease.program.dump:
        return _with_crash(with_note({**reply, "dump": str(opened.path)}, *opened.notes), lease.program)
    return _with_changes(reply, lease.attachment.journal)


def _with_project(reply: Reply, lease: Lease, scripts: Path) -> Reply:
    from memscope_mcp.project.account import account_of

    account, note = account_of(project_of(lease), scripts)
    return with_note({**reply, "project": account}, note) if account else reply


def _with_crash(reply: Reply, program: Program) -> Reply:
    from memscope_mcp.stacks.crashes.preview import preview_crash

    preview = preview_crash(program, with_frames=True)
    return with_note({**reply, "crash": preview.fields()} if preview.crash else reply, *preview.notes(program))


def _with_changes(reply: Reply, journal: Journal) -> Reply:
    count, elsewhere = len(journal.changes()) + journal.dropped, journal.elsewhere()
    if count:
        note = f"{count} earlier changes to this process were not undone; see listChanges() and undoChanges() in lua."
        reply = with_note({**reply, "changes": count}, note)
    if elsewhere:
        reply = with_note({**reply, "changes_elsewhere": sum(elsewhere.values())}, note_on_other_servers(elsewhere))
    return reply


class ModulesArguments(Arguments):
    filter: str | None = Field(None, description="Part of the name, in any case")
    limit: Integer = Field(30, description="Most rows")
    refresh: Boolean = Field(False, description="Looks for debug files again; ends running scans and their cursors")
    offset: Integer = Field(0, description="Matching rows to skip")


def _modules(call: Call, given: ModulesArguments) -> Paged:
    session = call.app.session
    if given.refresh:
        session.refresh()
    modules, alive = session.last_modules()
    offset = max(given.offset, 0)
    matching = modules.matching(given.filter)[offset:]
    rows = [{"name": module.name, **_extent(module), "path": module.path} for module in matching[: max(given.limit, 0)]]

    def build(shown: int) -> Reply:
        cut = truncation("modules", shown, len(rows), f"Call again with offset={offset + shown}.")
        reply = {"success": True, "modules": rows[:shown], "total": len(modules.ordered_by_base), **cut}
        return with_note(reply, None if alive else "The target has exited; these were its modules.")

    return Paged(len(rows), build)


def _extent(module: Module) -> dict[str, Any]:
    return {"base": hex_address(module.base), "size": module.size}


PROCESSES = Tool(
    "processes",
    "List running processes with pid, parent, path and command line. Needs no attachment. All filters must hold.",
    ProcessesArguments,
    _processes,
)
ATTACH = Tool(
    "attach",
    "Make a process the target of the other tools, by name or by pid; it keeps running. Or open a crash dump, "
    "and get its crash with the top frames. Replaces the previous target, unless the attach fails. Returns the "
    "program, its largest libraries, and its saved scripts, names and patches.",
    AttachArguments,
    _attach,
    read_only=False,
    idempotent=False,
)
MODULES = Tool(
    "modules",
    "List the target's modules (executable and libraries) by address, as they are now.",
    ModulesArguments,
    _modules,
)
