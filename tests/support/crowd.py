"""Drives tests/programs/crowd.py, a real CPython with many threads."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support.cpython import core_module, exported_functions

PROGRAM = Path(__file__).parents[1] / "programs" / "crowd.py"


class Crowd:
    def __init__(self, python):
        self._python = python
        self.pid = int(python.stdout.readline())

    def work(self, *, stays_busy=False):
        """Has every thread work once, and returns a digest of their results."""
        print("busy" if stays_busy else "", file=self._python.stdin, flush=True)
        digest = self._python.stdout.readline()
        assert digest, "the program has ended"
        return digest


@contextmanager
def crowd(threads):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-P", PROGRAM, str(threads)], text=True, **pipes) as python:
        try:
            yield Crowd(python)
        finally:
            python.kill()


def object_functions():
    """CPython's functions for its common types, as addresses by name."""
    kinds = ("PyDict_", "PyList_", "PyLong_", "PyTuple_", "PyFloat_", "PyBytes_", "PyUnicode_")
    module = core_module()
    return [f"{module.name}!{name}" for name in exported_functions(module) if name.startswith(kinds)]
