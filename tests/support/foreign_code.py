"""The Windows CPython DLL or libc in a child, with objdump's view of it."""

import json

from tests.support.child import PROGRAMS, WINDOWS, built_for


class ForeignCode:
    def __init__(self, server, child):
        listing = json.loads(built_for(child.bits, PROGRAMS / "listing.json").read_text())
        self.name, self.objdump_seconds = listing["module"], listing["seconds"]
        self.functions, self.references = listing["functions"], listing["references"]
        if WINDOWS:
            child.load_from_python("vcruntime140.dll", "zlib.dll", self.name)
        server.ok("attach", pid=child.pid)
        self.base = server.lua(f"return getModuleBase('{self.name}')")
        self.prelude = f"local base, only = {self.base}, {{'{self.name}'}}\n"
