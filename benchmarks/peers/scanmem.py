import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable

INSTALLED = sys.platform == "linux" and bool(shutil.which("scanmem"))


def scan_int32(pid: int, *steps: str | Callable[[], object]) -> tuple[float, list[int]]:
    """Runs its commands and our own steps in order. Gives the time, and the aligned addresses that are left."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["scanmem", "--pid", str(pid)], text=True, errors="replace", **pipes) as process:
        print("option scan_data_type int32", file=process.stdin)
        started = time.perf_counter()
        for step in steps:
            if callable(step):
                step()
            else:
                print(step, file=process.stdin, flush=True)
                next(line for line in process.stdout if "we currently have" in line)
        seconds = time.perf_counter() - started
        listing, _ = process.communicate("list\nexit\n")
    found = (int(address, 16) for address in re.findall(r"\[ *\d+\] +([0-9a-f]+),", listing))
    return seconds, [address for address in found if address % 4 == 0]
