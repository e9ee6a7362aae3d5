"""Installs conda-forge's Windows CPython into a folder. Runs inside the virtual environment."""

import asyncio
import os
import sys

import rattler


async def install(folder: str) -> None:
    # 3.12 and later crash under Wine 8, in the platform module's use of WMI.
    records = await rattler.solve(["conda-forge"], ["python=3.11"], platforms=["win-64", "noarch"])
    await rattler.install(records, folder, platform=rattler.Platform("win-64"), show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1]))
    os._exit(0)  # rattler's own threads can crash an interpreter that is shutting down
