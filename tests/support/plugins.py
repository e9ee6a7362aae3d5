import textwrap

FAREWELL = """
def on_process_detaching(self, session, process_alive):
    from memscope_mcp.paths import MEMSCOPE_HOME
    (MEMSCOPE_HOME / "farewell").write_text(str(process_alive))
"""


def write_plugin(home, file, register="return {}", *, name=None, members="", top="", instructions=""):
    """A plugin whose `register` has the given body."""
    source = f"""\
from memscope_mcp.plugins import PluginBase
{textwrap.dedent(top)}

class Plugin(PluginBase):
    name = {name or file!r}
    description = "A test"
    instructions = {instructions!r}

    def register(self, ctx):
{textwrap.indent(textwrap.dedent(register), " " * 8)}
{textwrap.indent(textwrap.dedent(members), " " * 4)}
"""
    return write_file(home / "plugins" / f"{file}.py", source)


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
    return path
