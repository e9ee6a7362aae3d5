"""A Python process to hook. It prints its pid, then answers each line with the outcome of Python's own tests."""

import contextlib
import ctypes
import doctest
import hashlib
import importlib
import io
import os
import re
import sys
import unittest

DOCTESTS = [
    "difflib",
    "json",
    "statistics",
    "pickletools",
    "_pydecimal",
    "_threading_local",
    "http.cookies",
    "zipfile",
    "collections",
]
# Not every distribution ships these.
SUITES = [
    *(f"unittest.test.{name}" for name in ("test_assertions", "test_case", "test_suite", "testmock.testmagicmethods")),
    *(f"ctypes.test.test_{name}" for name in ("arrays", "callbacks", "functions", "structures", "python_api")),
    *(f"test.test_{name}" for name in ("dict", "list", "generators", "struct", "format", "weakset", "context")),
]


def outcome():
    suite = unittest.TestSuite(doctest.DocTestSuite(name) for name in DOCTESTS)
    for name in SUITES:
        with contextlib.suppress(ImportError):
            suite.addTest(unittest.defaultTestLoader.loadTestsFromModule(importlib.import_module(name)))
    output = io.StringIO()
    with contextlib.redirect_stdout(output):
        result = unittest.TextTestRunner(output, verbosity=2).run(suite)
    text = re.sub(r"in [\d.]+s|0x[0-9a-fA-F]+", "", output.getvalue())
    return f"{result.testsRun} {len(result.failures + result.errors)} {hashlib.sha256(text.encode()).hexdigest()}"


if sys.platform == "linux":
    ctypes.CDLL(None).prctl(0x59616D61, os.getppid(), 0, 0, 0)  # PR_SET_PTRACER
print(os.getpid(), flush=True)
for _ in sys.stdin:
    print(outcome(), flush=True)
