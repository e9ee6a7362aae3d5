"""What the server tells a model before its first call."""

from memscope_mcp.app import App

_GENERAL = """\
memscope inspects a running x64 program on Windows or Linux. Use it only on programs that the user is entitled to inspect.

Find the process (processes), attach, then scan, read, dump (guesses the fields of unknown memory) and chain (follows pointers). Ask the user before a write that they did not request.

Addresses: 0x7FF6A0001000, game.exe+0x10, module!export, [[game.exe+0x10]+0x20]+4. Digits without 0x are decimal. Heap addresses change with each run; module+offset does not.

A scan covers only modules unless scope is {"kind":"process"}. A failure has success=false, an error code and its cause in detail. Heed note and truncated.
"""  # noqa: E501


def instructions(app: App) -> str:
    guard = "\nThis server is read-only.\n" if app.settings.read_only else ""
    return f"{_GENERAL}{guard}\nSession log: {app.log.path}"
