"""One animal's whole run: seeded steps, servers that are killed and replaced, and the checks at the end."""

import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from random import Random

from memscope_mcp.plugins import bundled
from zoo.animal import LATE_TIMER_SECONDS, Animal
from zoo.managed import use_plugin
from zoo.operations import Operations
from zoo.places import Places
from zoo.record import FatalHarmError, Record
from zoo.server import KilledError, RefusedError, Server
from zoo.species import Species

OPERATIONS: dict[str, Callable[[Operations], None]] = {
    "trace": Operations.trace,
    "hard trace": Operations.hard_trace,
    "brief trace": Operations.brief_trace,
    "call": Operations.call,
    "allocate": Operations.allocate,
    "watch": Operations.watch,
    "patch": Operations.patch,
    "freeze": Operations.freeze,
    "freeze and free": Operations.freeze_and_free,
    "stacks": Operations.stacks,
    "dump": Operations.dump,
}
STEPS_IN_A_ROUND = {
    "trace": 3,
    "hard trace": 1,
    "brief trace": 3,
    "call": 10,
    "allocate": 5,
    "watch": 2,
    "patch": 4,
    "freeze": 1,
    "freeze and free": 1,
    "stacks": 3,
    "dump": 1,
    "read-only dump": 1,
    "plugin": 1,
    "drum": 1,
    "kill": 1,
}
_FURTHER_TRIES = 10


def visit(
    species: Species,
    seed: int,
    rounds: int,
    kinds: Sequence[str] = tuple(STEPS_IN_A_ROUND),
    *,
    is_brief: bool = False,
    is_verbose: bool = False,
) -> Record:
    """Start an animal, put it through `rounds` rounds of the given kinds of step, and return what happened.

    A brief round has each kind once.
    """
    record, start = Record(species.name, seed), time.monotonic()
    kinds = [kind for kind in kinds if kind != "plugin" or species.plugin]
    with ExitStack() as cleanup:
        folder = Path(tempfile.mkdtemp(prefix="memscope-zoo-"))
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        animal = cleanup.enter_context(Animal(species, folder, record))
        try:
            Visit(animal, record, folder, cleanup, is_verbose).run(rounds, kinds, is_brief)
        except FatalHarmError as harm:
            record.add_harm(*harm.args)
    record.seconds = time.monotonic() - start
    return record


class Visit:
    def __init__(self, animal: Animal, record: Record, folder: Path, cleanup: ExitStack, is_verbose: bool) -> None:
        self._animal = animal
        self._record = record
        self._folder = folder
        self._cleanup = cleanup
        self._is_verbose = is_verbose
        self._steps_taken = 0
        self._chosen: list[str] = []  # if only some operations are wanted, `drum` and `kill` keep to them too
        self._server = self._attach_new_server()
        self._places = Places(self._server, animal.species)

    def run(self, rounds: int, kinds: Sequence[str], is_brief: bool) -> None:
        if not set(OPERATIONS) <= set(kinds):
            self._chosen = [kind for kind in kinds if kind in OPERATIONS]
        order = Random(f"{self._record.seed} {self._record.animal}")
        steps = [kind for kind in kinds for _ in range(1 if is_brief else STEPS_IN_A_ROUND[kind])]
        for _ in range(rounds):
            for kind in order.sample(steps, len(steps)):
                self._take_step(kind)
        for kind in kinds:
            if kind not in self._animal.species.refusable:
                self._insist_on(kind)
        self._record.step = "the end"
        self._server.finish()
        self._animal.finish()

    def _insist_on(self, kind: str) -> None:
        """An operation can miss by chance, as when a watched variable rests, but not every time."""
        for _ in range(_FURTHER_TRIES):
            if not self._record.done[kind]:
                self._take_step(kind)
        if not self._record.done[kind]:
            self._record.never_succeeded.append(kind)

    def _take_step(self, kind: str) -> None:
        self._steps_taken += 1
        self._record.step = f"step {self._steps_taken}, {kind}"
        if self._is_verbose:
            print(f"  {time.strftime('%X')} {self._record.step}", flush=True)
        # With a generator of its own, a step that timing has changed does not change the later ones.
        random = Random(f"{self._record.seed} {self._record.animal} {self._steps_taken}")
        operations = self._operations(self._server, random)
        others = {
            "read-only dump": self._dump_read_only,
            "plugin": self._use_plugin,
            "drum": self._drum,
            "kill": self._kill,
        }
        with operations.noting_refusal():
            (OPERATIONS | others)[kind](operations)
        self._animal.check_health()

    def _drum(self, operations: Operations) -> None:
        """Keep stopping the animal, for so long that a timeout which each stop starts afresh makes its timer late."""
        end = self._animal.clock.seconds + LATE_TIMER_SECONDS
        while self._animal.clock.seconds < end:
            for kind in self._chosen or ("call", "brief trace", "allocate", "patch"):
                with operations.noting_refusal():
                    OPERATIONS[kind](operations)
                time.sleep(0.005)
        self._record.done["drum"] += 1

    def _kill(self, operations: Operations) -> None:
        """Kill the server in the middle of some operation, and go on with a new one."""
        kind = operations.random.choice(self._chosen or [*OPERATIONS, "trace", "brief trace", "call"])
        self._record.step += f" during {kind}"
        self._kill_during(operations, lambda: OPERATIONS[kind](operations))
        self._server = self._attach_new_server()
        self._operations(self._server, operations.random).remove_foreign_hooks()

    def _dump_read_only(self, operations: Operations) -> None:
        """Have a second server, which may change nothing, save a dump. Then kill it while it saves another."""
        reader = self._operations(self._attach_new_server("--read-only"), operations.random)
        self._kill_during(reader, lambda: reader.dump("read-only dump"))

    def _use_plugin(self, operations: Operations) -> None:
        """Have a second server, which has the animal's plugin, work on its objects."""
        bundled.install(self._animal.species.plugin, self._folder / "plugin home" / "plugins", force=True)
        server = self._attach_new_server(home="plugin home")
        use_plugin(self._operations(server, operations.random))
        server.finish()

    def _kill_during(self, operations: Operations, operation: Callable[[], None]) -> None:
        """Run an operation once to learn how long it takes, and then again and again until its server is killed."""
        share_of_duration, start = operations.random.random(), time.monotonic()
        with operations.noting_refusal():
            operation()
        killer = threading.Timer(share_of_duration * (time.monotonic() - start), operations.server.kill)
        killer.start()
        with suppress(KilledError):
            while True:
                with operations.noting_refusal():
                    operation()
        operations.server.close()
        self._record.done["kill"] += 1

    def _operations(self, server: Server, random: Random) -> Operations:
        return Operations(server, self._animal, self._places, self._record, random, self._folder)

    def _attach_new_server(self, *flags: str, home: str = "home") -> Server:
        server = Server(self._folder / home, *flags, is_verbose=self._is_verbose)
        self._cleanup.callback(server.close)
        self._animal.await_start()
        try:
            server.lua("attach", self._animal.pid)
        except RefusedError as refusal:
            self._animal.await_progress()
            raise FatalHarmError("a server could not attach", str(refusal)) from None
        return server
