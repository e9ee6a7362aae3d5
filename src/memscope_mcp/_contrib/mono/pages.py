"""Many small reads of what does not change, with one read of the target for each page."""

from memscope_mcp.plugins.runtime import TargetView, cached

MAX_NAME = 1 << 14  # most names are short, but an obfuscator's may be very long


class Pages:
    """Without `keep`, each read goes to the target."""

    def __init__(self, view: TargetView, *, keep: bool = True) -> None:
        self._view = view
        self._read_some = cached(view.read_some) if keep else view.read_some

    def read(self, address: int, size: int) -> bytes:
        data = self._read_some(address, size)
        return data if len(data) == size else self._view.read(address, size)

    def text(self, address: int) -> str:
        text, terminator, _ = self._read_some(address, 128).partition(b"\0")
        return text.decode(errors="replace") if terminator else self._view.text(address, MAX_NAME)
