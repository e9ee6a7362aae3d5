"""Finds the piece of Mono's code that an address lies in, whether it was compiled just in time or ahead of it."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from memscope_mcp._contrib.managed.accessors import Accessors
from memscope_mcp._contrib.managed.formulas import Read
from memscope_mcp._contrib.managed.search import Search
from memscope_mcp._contrib.mono.ahead import AheadCode, AheadImage
from memscope_mcp._contrib.mono.code_tables import CodeTables, Record
from memscope_mcp._contrib.mono.unwind_info import UnwindList
from memscope_mcp.errors import MemscopeError
from memscope_mcp.plugins.runtime import Module, TargetView

_DOMAINS_SECONDS = 0.002  # for which their list counts. Making or unloading one takes longer
_CALL, _CALL_SIZE = b"\xe8", 5


class Piece(NamedTuple):
    """The code of one method or trampoline."""

    start: int
    size: int
    method: int = 0  # the address of its `MonoMethod`, unless it was compiled ahead
    trampoline: str = ""  # the name of one
    unwind_index: int = 0
    ahead: tuple[AheadImage, AheadCode] | None = None


class CompiledCode:
    """`domains` gives the addresses of those that exist at that moment. `module` is the runtime's own."""

    def __init__(
        self, view: TargetView, module: Module, accessors: Accessors, root: int, domains: Callable[[], Iterable[int]]
    ) -> None:
        self.tables = CodeTables(view, accessors, root)
        self._view, self._root, self._list_domains = view, root, domains
        self._domains, self._domains_good_until = [root], 0.0
        self._file_infos: dict[Module, int | None] = {}
        self._images: dict[tuple[Module, Record], Search[AheadImage]] = {}
        self._unwind_list = Search(view, lambda: UnwindList(view, module, self._samples()))

    def piece_at(self, address: int) -> Piece | None:
        if module := self._view.module_at(address):
            image = self._image_at(address, module)
            code = image.code_at(address) if image else None
            return Piece(code.start, code.size, ahead=(image, code)) if image and code else None
        record = self.record_at(address)
        return self.piece_of(record, self._view.read_some) if record else None

    def record_at(self, address: int) -> Record | None:
        return next(filter(None, (self.tables.record_at(domain, address) for domain in self.domains())), None)

    def piece_of(self, record: Record, read: Read) -> Piece:
        """A trampoline's description begins with the address of its code, its size and its name."""
        pointer = self._view.arch.pointer
        if read(record.owner, pointer.size) != pointer.pack(record.start):
            return Piece(record.start, record.size, record.owner, unwind_index=record.unwind_index)
        name = self._view.pointer(record.owner + 2 * pointer.size)
        return Piece(record.start, record.size, 0, self._view.text(name) if name else "unnamed", record.unwind_index)

    def domains(self) -> list[int]:
        if time.monotonic() >= self._domains_good_until:
            others = [each for each in self._list_domains() if each != self._root and self.tables.is_domain(each)]
            self._domains, self._domains_good_until = [self._root, *others], time.monotonic() + _DOMAINS_SECONDS
        return self._domains

    def ahead_images(self) -> Iterator[AheadImage]:
        """Yield those whose layout is known."""
        for record in self.tables.images():
            with suppress(MemscopeError):
                module = self._view.module_at(record.start)
                if image := module and self._image_at(record.start, module):
                    yield image

    def is_stub(self, address: int) -> bool:
        """Return whether an address is that of a jump between methods, or of the call that has one compiled."""
        if self._view.module_at(address):
            return any(address in image.links for image in self.ahead_images())
        code = self._view.read_code(address, _CALL_SIZE)
        target = address + _CALL_SIZE + int.from_bytes(code[1:], "little", signed=True)
        called = self.piece_at(target) if code.startswith(_CALL) else None
        return bool(called and called.start == target and called.trampoline.startswith("generic_trampoline"))

    def instructions(self, piece: Piece) -> bytes:
        """Return a piece's unwind information, which some trampolines lack."""
        if piece.ahead:
            image, code = piece.ahead
            return image.instructions(code)
        return self._unwind_list.result().instructions(piece.unwind_index)

    def _samples(self) -> Iterator[Record]:
        for chunk in self.tables.chunks(self._root):
            for record in self.tables.records_of(chunk, self._view.read_some):
                if (
                    not self._view.module_at(record.start)
                    and not self.piece_of(record, self._view.read_some).trampoline
                ):
                    yield record

    def _image_at(self, address: int, module: Module) -> AheadImage | None:
        if module not in self._file_infos:
            self._file_infos[module] = self._view.export(module, "mono_aot_file_info")
        if not (info := self._file_infos[module]) or not (record := self.tables.image_at(address)):
            return None
        if (module, record) not in self._images:
            self._images[module, record] = Search(self._view, lambda: AheadImage(self._view, info, record))
        return self._images[module, record].result()
