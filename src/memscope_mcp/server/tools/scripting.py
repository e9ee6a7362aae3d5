"""The tools `lua` and `scripts`."""

from typing import Annotated, Any

from pydantic import Field, WithJsonSchema

from memscope_mcp.arguments import FROM_JSON_TEXT, Arguments
from memscope_mcp.errors import Code, MemscopeError, quoted
from memscope_mcp.lua.engine import DEFAULT_TIMEOUT
from memscope_mcp.lua.saved import check_plain_name, description_of
from memscope_mcp.server.reply import Paged, Reply, truncation
from memscope_mcp.server.tools.tool import Call, Tool
from memscope_mcp.text_files import read_text_file


class LuaArguments(Arguments):
    script: str = Field(description="Lua source")
    timeout: float | None = Field(None, description=f"Seconds, default {DEFAULT_TIMEOUT:g}")


def _lua(call: Call, given: LuaArguments) -> Reply:
    return {"success": True, **call.app.engine.execute(given.script, call.token, timeout=given.timeout)}


class ScriptsArguments(Arguments):
    action: str = Field(description="list or run")
    name: str = Field("", description="The script to run")
    process: str = Field("", description="Whose scripts, if not the target's; * lists all. It never attaches")
    args: Annotated[dict[str, Any], FROM_JSON_TEXT, WithJsonSchema({"type": "object"})] | None = Field(
        None, description="Becomes the script's global args"
    )
    timeout: float | None = Field(None, description=f"Seconds, default {DEFAULT_TIMEOUT:g}")


def _scripts(call: Call, given: ScriptsArguments) -> Reply | Paged:
    match given.action.strip().lower():
        case "list":
            return _list(call, given.process.strip())
        case "run":
            return _run(call, given.name, given.process.strip(), given.args, given.timeout)
    raise MemscopeError(Code.INVALID_ACTION, f"action is list or run, not {quoted(given.action)}.")


def _list(call: Call, process: str) -> Reply | Paged:
    saved, session = call.app.scripts, call.app.session
    tail = {"scripts_dir": str(saved.root)}
    if process == "*":
        folders = saved.folders()
    elif process:
        folders = [saved.folder(check_plain_name("process", process))]
    elif session.current:
        folders = [saved.folder(session.label)]
    else:
        return {"scripts": [], "count": 0, **tail, "note": "Attach first, or give process; * lists all."}
    rows = [row for folder in folders for row in saved.rows(folder)]
    hint = "List one process at a time, or look in scripts_dir."
    return Paged(
        len(rows),
        lambda shown: {
            "scripts": rows[:shown],
            "count": shown,
            **tail,
            **truncation("scripts", shown, len(rows), hint),
        },
    )


def _run(call: Call, name: str, process: str, args: dict[str, Any] | None, timeout: float | None) -> Reply:
    if not name.strip():
        raise MemscopeError(Code.MISSING_PARAM, "run needs the script's name.")
    lease = call.app.session.current
    attached = lease.attachment.label if lease else None
    context = {
        "requested_process": process or None,
        "attached_process": attached,
        "attached_pid": lease.program.pid if lease else None,
        "detached_execution": bool(process) and not lease,
    }
    try:
        if not (namespace := check_plain_name("process", process) or attached):
            raise MemscopeError(Code.NOT_ATTACHED, "Attach first, or give process to choose the scripts' folder.")
        if attached and namespace.casefold() != attached.casefold():
            raise MemscopeError(Code.PROCESS_MISMATCH, f"The target is {quoted(attached)}, not {quoted(process)}.")
        path = call.app.scripts.find(namespace, check_plain_name("name", name.strip()))
        source = read_text_file(path)
    except MemscopeError as error:
        raise error.recoded(error.error, **context) from None
    context = {"script_name": name, "script_path": str(path), "script_description": description_of(source), **context}
    reply = call.app.engine.execute(source, call.token, name=path.name, args=args, timeout=timeout, context=context)
    return {"success": True, **reply}


LUA = Tool(
    "lua",
    "Run a Lua 5.4 script in the server, for loops, structures, chains of scans and all that the other tools lack, "
    "such as why a program hangs (backtraces()) or crashed (getCrash()). "
    'Start with `return help()`; help("values") gives a job with a recipe and help("scanValue") one function. '
    "The script's return value comes back in results.return and printed lines in output. Globals persist between "
    "calls. Functions return nil on failure, and the reply's warnings say why.",
    LuaArguments,
    _lua,
    read_only=False,
    destructive=True,
    idempotent=False,
    runs_lua=True,
)
SCRIPTS = Tool(
    "scripts",
    "List or run saved Lua scripts: the files NAME.lua in the scripts_dir that attach returns, each described by its "
    "first comment line. To save one, write that file with your own tools.",
    ScriptsArguments,
    _scripts,
    read_only=False,
    destructive=True,
    idempotent=False,
    runs_lua=True,
)
