"""Sections and exports of a loaded PE image."""

from memscope_mcp.formats.image import Export, Image, Section, malformed, text_in
from memscope_mcp.formats.unwind import Pdata

MAGIC = b"MZ"
MACHINE_ARM64 = 0xAA64
_PE32_PLUS = 0x20B


class PeImage:
    def __init__(self, image: Image) -> None:
        self._image = image
        magic, header = image.record("<2s58xI", 0)
        signature, self.machine, self._section_count, optional_size = image.record("<4sHH12xH2x", header)
        if magic != MAGIC or signature != b"PE\0\0":
            raise malformed("the PE signature is missing")
        self._optional_header = header + 24
        self._section_table = self._optional_header + optional_size

    def sections(self) -> list[Section]:
        rows = self._image.table("<8sIII20x", self._section_table, self._section_count)
        return [
            Section(name.split(b"\0")[0].decode(errors="replace"), offset, max(virtual_size, file_size))
            for name, virtual_size, offset, file_size in rows
        ]

    def functions(self) -> Pdata:
        kind, directory_count, start, size = self._image.record("<H106xI24xII", self._optional_header)
        return Pdata(self._image, start, size if kind == _PE32_PLUS and directory_count > 3 else 0)

    def exports(self) -> list[Export]:
        """Every export; those known by ordinal alone have an empty name."""
        image = self._image
        kind, directory_count, start, size = image.record("<H106xIII", self._optional_header)
        if kind != _PE32_PLUS or not directory_count or not start:
            return []
        first_ordinal, count, name_count, offsets_at, names_at, indices_at = image.record("<16x6I", start)
        if max(count, name_count) > 1 << 20:
            raise malformed(f"the export table claims {max(count, name_count)} entries")
        directory = image.bytes_at(start, size)

        def text(offset: int) -> str:
            return text_in(directory, offset - start) if start <= offset < start + size else image.text_at(offset)

        names: dict[int, list[str]] = {}
        named = zip(image.table("<I", names_at, name_count), image.table("<H", indices_at, name_count), strict=True)
        for (name_at,), (index,) in named:
            names.setdefault(index, []).append(text(name_at))
        return [
            Export(name, offset, 0, text(offset) if start <= offset < start + size else None, first_ordinal + index)
            for index, (offset,) in enumerate(image.table("<I", offsets_at, count))
            if offset
            for name in names.get(index, [""])
        ]
