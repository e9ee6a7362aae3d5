import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import takewhile

INSTALLED = sys.platform == "linux" and bool(shutil.which("scanmem"))


def scan_int32(pid: int, start: int, size: int, *steps: str | Callable[[], object]) -> tuple[float, list[int]]:
    """Runs its commands and our own steps in order, on one region. Gives the time, and the addresses that are left.

    It tests every offset, and has no option to test only the aligned ones.
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["scanmem", "--pid", str(pid)], text=True, errors="replace", **pipes) as process:
        print("option scan_data_type int32\nlregions\nversion", file=process.stdin, flush=True)
        region = re.compile(rf"\[ *(\d+)\] +{start:x}, +{size} bytes")
        listed = takewhile(lambda line: "> version" not in line, process.stdout)
        (number,) = region.findall("".join(listed))
        print(f"dregion !{number}", file=process.stdin, flush=True)
        started = time.perf_counter()
        for step in steps:
            if callable(step):
                step()
            else:
                print(step, file=process.stdin, flush=True)
                next(line for line in process.stdout if "we currently have" in line)
        seconds = time.perf_counter() - started
        listing, _ = process.communicate("list\nexit\n")
    return seconds, [int(address, 16) for address in re.findall(r"\[ *\d+\] +([0-9a-f]+),", listing)]
