"""The readers of Mono's code on a real program, whose memory they see damaged."""

import random
from contextlib import suppress

from memscope_mcp._contrib.mono.code_names import CodeNames
from memscope_mcp._contrib.mono.frames import MonoFrames
from memscope_mcp._contrib.mono.runtime import MonoRuntime
from memscope_mcp.errors import MemscopeError
from memscope_mcp.program.view import TargetView
from memscope_mcp.stacks.unwinder import unwind
from tests.support.marks import needs_x64
from tests.support.mono import Fight


class DamagingView(TargetView):
    chance = 0.0
    dice = random.Random(20)

    def read(self, address, size):
        return self._damaged(super().read(address, size))

    def read_some(self, address, size):
        return self._damaged(super().read_some(address, size))

    def _damaged(self, data):
        data = bytearray(data)
        while data and self.dice.random() < self.chance:
            data[self.dice.randrange(len(data))] = self.dice.choice((0, 0xFF, self.dice.randrange(256)))
        return bytes(data)


@needs_x64
def test_damage_gives_only_the_servers_own_errors(session):
    with Fight() as child:
        program = session.attach(None, child.pid).program
        view = DamagingView(program)
        runtime, (copy,) = MonoRuntime(view), program.copy_threads([child.pid])
        names = CodeNames(runtime)
        program.frame_sources["mono"] = MonoFrames(view, names.compiled)
        stack = unwind(program, copy)
        assert stack.complete
        for view.chance in (0.02, 0.1, 0.3) * 6:
            if view.chance < 0.1:
                names = CodeNames(runtime)  # so that its searches meet damage too
                program.frame_sources["mono"] = MonoFrames(view, names.compiled)
            unwind(program, copy)  # this source is not guarded, so other errors come through
            for frame in stack.frames:
                with suppress(MemscopeError):
                    names.code_at(frame.instruction)
            with suppress(MemscopeError):
                names.address_of("Game.Player::Heal(int)")
