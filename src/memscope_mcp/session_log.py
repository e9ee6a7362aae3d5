"""The JSON Lines file that records one run of the server."""

import json
import logging
import os
import threading
from contextlib import suppress
from datetime import date, datetime
from pathlib import Path
from typing import Any

from memscope_mcp.paths import make_private_folder, private_opener

logger = logging.getLogger(__name__)

_KEEP_DAYS = 730


class SessionLog:
    """A failure here is reported on stderr and never fails a call."""

    def __init__(self, folder: Path) -> None:
        # The name is announced before the file exists, so chance has to keep servers of the same second apart.
        self.path = folder / f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{os.urandom(3).hex()}.jsonl"
        self._lock = threading.Lock()
        self._pruned_on: date | None = None
        try:
            make_private_folder(folder)
        except OSError as error:
            logger.warning("Cannot create the log folder: %s", error)

    def append(self, record: dict[str, Any]) -> None:
        line = json.dumps(record, ensure_ascii=False, separators=(",", ":")).encode(errors="replace") + b"\n"
        try:
            with self._lock, open(self.path, "ab", opener=private_opener) as file:
                file.write(line)
        except OSError as error:
            logger.warning("Cannot write the session log: %s", error)

    def prune(self) -> None:
        today = date.today()
        if self._pruned_on == today:
            return
        self._pruned_on = today
        for path in self.path.parent.glob("????-??-??_??-??-??*.jsonl"):
            with suppress(ValueError, OSError):
                if (today - date.fromisoformat(path.name[:10])).days > _KEEP_DAYS:
                    path.unlink()
