"""A plugin for a runtime that has one function, which it generates, and which calls a given one."""

from memscope_mcp.plugins import PluginBase
from memscope_mcp.plugins.runtime import FrameSource, NamedCode, NameSource

# By the size of a pointer: `sub rsp, 40; mov rax, N; call rax; add rsp, 40; ret`, and its call frame instructions
BEFORE = {8: "4883EC28 48B8", 4: "83EC1C B8"}
AFTER = {8: "FFD0 4883C428 C3", 4: "FFD0 83C41C C3"}
RULES = {8: "0C0708 9001 44 0E30", 4: "0C0404 8801 43 0E20"}


class Generated(NameSource, FrameSource):
    code = NamedCode("", 0, 0)
    fault = None

    def code_at(self, address):
        return self.code if 0 <= address - self.code.start < self.code.size else None

    def caller_of(self, frame):
        if not self.code_at(frame.instruction):
            return None
        if self.fault == "raises":
            raise KeyError(self.fault)
        if self.fault == "answers badly":
            return {"pc": 1}
        rules = bytes.fromhex(RULES[frame.arch.pointer_size])
        return frame.caller_by_dwarf(rules, frame.instruction - self.code.start)


class Jit(PluginBase):
    name = "jit"
    description = "A tiny runtime"
    instructions = "generate(callee) makes its function."

    def register(self, ctx):
        def generate(callee):
            size = ctx.session.pointer_size
            code = bytes.fromhex(BEFORE[size]) + callee.to_bytes(size, "little") + bytes.fromhex(AFTER[size])
            start = ctx.session.allocate(len(code), executable=True)
            ctx.session.write_bytes(start, code)
            self.source.code = NamedCode("First", start, len(code))
            return start

        def change(name, fault=None):
            self.source.code, self.source.fault = self.source.code._replace(name=name), fault

        return {"generate": generate, "change": change}

    def on_process_attached(self, session):
        self.source = Generated()
        session.add_names("jit", self.source)
        session.add_frames("jit", self.source)
