"""Tells which method a piece of code belongs to, and finds methods by their names."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import NamedTuple

from memscope_mcp._contrib.managed.formulas import Read
from memscope_mcp._contrib.mono.classes import Classes
from memscope_mcp._contrib.mono.code_tables import Record
from memscope_mcp._contrib.mono.compiled import CompiledCode, Piece
from memscope_mcp._contrib.mono.declared import DeclaredMethods
from memscope_mcp._contrib.mono.layout import MonoLayout
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.plugins.runtime import TargetView, cached

WRAPPER, TRAMPOLINE = "$wrapper", "$trampoline"
_METHOD_TOKEN = 0x06  # a token's high byte. Only methods that Mono has made up itself have none
_INSTANCE_WORDS = 8  # after a method's name, among which an instance of a generic method points at that method

Fits = Callable[[str], bool]


class Method(NamedTuple):
    owner: str
    name: str
    start: int = 0  # 0 if it is not compiled
    size: int = 0
    arguments: str = ""
    parameters: str = ""
    is_overloaded: bool = False
    has_body: bool = True
    suffix: str = ""
    origin: tuple[int, int] = (0, 0)  # its image, and its row there

    @property
    def label(self) -> str:
        """The name that is shown."""
        own = f"{self.name}{self.arguments}{self.parameters if self.is_overloaded else ''}{self.suffix}"
        return f"{self.owner}::{own}" if self.owner else own


class Methods:
    """It keeps what it has read of images, so it lasts only as long as `classes`."""

    def __init__(self, view: TargetView, layout: MonoLayout, classes: Classes, compiled: CompiledCode) -> None:
        self.classes = classes
        self._view, self._compiled = view, compiled
        self._name = layout.accessors.field("mono_method_get_name")
        self._class = layout.accessors.field("mono_method_get_class")
        self._token = layout.accessors.field("mono_method_get_token")
        self._declared: dict[int, DeclaredMethods] = {}
        self._by_chunk: dict[tuple[int, ...], list[tuple[Record, str]]] = {}

    def of_piece(self, piece: Piece) -> Method | None:
        """Return None for a wrapper or a generic instance that was compiled ahead, and that Mono has not listed."""
        if piece.trampoline:
            return Method("", piece.trampoline, piece.start, piece.size, suffix=TRAMPOLINE)
        if piece.ahead:
            image, code = piece.ahead
            if code.number <= self._declared_in(image.image).count:
                return self._of_row(image.image, code.number)._replace(start=piece.start, size=piece.size)
            record = self._compiled.record_at(piece.start)
            piece = piece._replace(method=record.owner if record else 0)
        return self._of_structure(piece.method)._replace(start=piece.start, size=piece.size) if piece.method else None

    def find(self, images: list[int], owner_fits: Fits, fits: Callable[[str, str], bool]) -> Iterator[Method]:
        """Yield the methods whose class `owner_fits` accepts, and `fits` with their name; the listed ones first."""
        compiled, just_in_time, starts = set(), set(), set()
        for method in self._listed(owner_fits):
            if fits(method.owner, method.name):
                compiled.add(method.origin)
                just_in_time.add((method.origin, method.owner))
                starts.add(method.start)
                yield method
        ahead = {image.image: image for image in self._compiled.ahead_images()}
        for image in images:
            for method in self._declared_methods(image, owner_fits, fits):
                code = ahead[image].code_of(method.origin[1]) if image in ahead else None
                if code and code.start not in starts and (method.origin, method.owner) not in just_in_time:
                    yield method._replace(start=code.start, size=code.size)
                elif method.origin not in compiled:
                    yield method

    def owners(self, images: list[int]) -> Iterator[str]:
        for image in images:
            yield from self._declared_in(image).owners.values()

    def _declared_methods(self, image: int, owner_fits: Fits, fits: Callable[[str, str], bool]) -> Iterator[Method]:
        declared = self._declared_in(image)
        for owner, owner_name in declared.owners.items():
            if owner_fits(owner_name):
                self._view.check()
                rows = [row for row, name in declared.names_in(owner).items() if fits(owner_name, name)]
                yield from (self._of_row(image, row) for row in rows)

    def _listed(self, owner_fits: Fits) -> Iterator[Method]:
        for record, owner in self._all_records():
            if owner_fits(owner):
                self._view.check()
                with _skipping_the_freed():
                    piece = self._compiled.piece_at(record.start)
                    if piece and piece.start == record.start and (method := self.of_piece(piece)):
                        yield method

    def _all_records(self) -> Iterator[tuple[Record, str]]:
        """Return each record with the name of its method's class. A chunk is read again only when it has changed."""
        compiled, earlier = self._compiled, self._by_chunk
        chunks = [chunk for domain in compiled.domains() for chunk in compiled.tables.chunks(domain)]
        read = cached(self._view.read_some)  # only now, so that its pages have all of those records
        self._by_chunk = {chunk: earlier.get(chunk) or list(self._read_chunk(chunk, read)) for chunk in chunks}
        return chain.from_iterable(self._by_chunk.values())

    def _read_chunk(self, chunk: tuple[int, ...], read: Read) -> Iterator[tuple[Record, str]]:
        self._view.check()
        for record in self._compiled.tables.records_of(chunk, read):
            with _skipping_the_freed():
                method = self._compiled.piece_of(record, read).method
                yield record, self.classes.at(self._class.at(read, method)).name if method else ""

    def _of_row(self, image: int, row: int) -> Method:
        declared = self._declared_in(image)
        name, arguments, parameters, is_overloaded, has_body = declared.method(row)
        owner = declared.owners[declared.owner_of(row)]
        return Method(owner, name, 0, 0, arguments, parameters, is_overloaded, has_body, origin=(image, row))

    def _of_structure(self, address: int) -> Method:
        """Return what a `MonoMethod` stands for. Its name must be the one that its image has for its token."""
        view = self._view
        data = view.read(address, max(self._name.end, self._class.end, self._token.end))
        owner, name = self.classes.at(self._class.within(data)), view.text(self._name.within(data))
        table, row = divmod(self._token.within(data), 1 << 24)
        if table != _METHOD_TOKEN:
            return Method(owner.name, name, suffix=WRAPPER)
        image = self.classes.origin(owner).image
        if not self._declared_in(image).count:  # the program has built this image as it ran
            return Method(owner.name, name)
        own, arguments, parameters, is_overloaded, _ = self._declared_in(image).method(row)
        if own != name:
            detail = f"Mono's method {owner.name}::{name} has the token of {own}. It is damaged, or was just freed."
            raise MemscopeError(Code.INVALID_IMAGE, detail)
        arguments = arguments and (self._arguments_of(address, data) or arguments)
        return Method(owner.name, name, 0, 0, arguments, parameters, is_overloaded, origin=(image, row))

    def _arguments_of(self, address: int, data: bytes) -> str | None:
        """An instance points at its generic method, and after that at its class's type arguments and at its own."""
        view, word = self._view, self._view.pointer_size
        after = view.read_some(address + self._name.end, (_INSTANCE_WORDS + 2) * word)
        pointers = [value for (value,) in view.arch.pointer.iter_unpack(after)]
        for generic, arguments in zip(pointers, pointers[2:], strict=False):
            other = view.read_some(generic, len(data))
            if generic != address and all(
                slot.within(other) == slot.within(data) for slot in (self._name, self._token)
            ):
                with suppress(MemscopeError):
                    return f"<{','.join(self.classes.arguments(arguments))}>"
        return None

    def _declared_in(self, image: int) -> DeclaredMethods:
        if image not in self._declared:
            self._declared[image] = DeclaredMethods(self.classes.metadata(image))
        return self._declared[image]


@contextmanager
def _skipping_the_freed() -> Iterator[None]:
    """A method may be freed while it is read, and an image that was compiled ahead may not be understood."""
    try:
        yield
    except MemscopeError as error:
        if error.error not in (Code.READ_ERROR, Code.INVALID_IMAGE, Code.UNSUPPORTED_TARGET):
            raise
