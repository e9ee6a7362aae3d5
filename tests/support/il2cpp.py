"""Drives tests/programs/il2cpp, the stand-in for a Unity game's library."""

from tests.support.child import LIBRARY_SUFFIX, PROGRAMS, TARGET, Child, built_for

VERSIONS = (24, 27, 29, 31)
LIBRARY_NAME = f"GameAssembly{LIBRARY_SUFFIX}"


class Game(Child):
    """It has loaded the library, whose runtime waits for `start`."""

    def __init__(self, version, bits):
        super().__init__(built_for(bits, TARGET), bits=bits)
        self.library = built_for(bits, PROGRAMS / f"il2cpp_{version}").joinpath(LIBRARY_NAME)
        self.do("load", text=str(self.library))

    def start(self, folder):
        self.metadata_file = folder / "global-metadata.dat"
        self.player = self.play("start", self.place(bytes(self.metadata_file) + b"\0"))
        return self

    def play(self, command, number=0):
        return self.do("run", self.symbol(self.library, f"game_{command}"), number)

    def truth(self):
        """The offsets of fields by class, and the addresses of some methods as the class `code`."""
        classes = {}
        for line in self.peek(self.play("truth"), 8192).partition(b"\0")[0].decode().splitlines():
            owner, name, number = line.split()
            classes.setdefault(owner, {})[name] = int(number)
        return classes
