"""The file that holds a sequence's tokens, its pages and its checkpoints of fixed-size state.

    magic, version (u32), header size (u64) | header (JSON) | checksum | page, checksum ... | slot, checksum ...

Integers are little-endian and checksums are XXH3-64. Each checksum is seeded with the one before it,
so a page is valid only in its own place in its own file. Version 1 has no slots.
"""

import json
import os
import stat
import struct
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh3_64_intdigest

from noria.errors import NoriaError
from noria.files.cache import atomic_write

MAGIC, VERSION = b"NORIA-KV", 2
MAX_HEADER_BYTES = 1 << 28
_PREAMBLE, _CHECKSUM = struct.Struct("<8sIQ"), struct.Struct("<Q")


class StateMiss(NoriaError):
    """A saved state that cannot be used. The message is the reason."""


@dataclass(frozen=True)
class Header:
    identity: dict[str, str]  # everything that the pages' bytes depend on
    tokens: list[int]
    page_bytes: int
    n_pages: int
    slot_bytes: int = 0
    checkpoints: list[list[int]] = field(default_factory=list)  # each slot's settled positions and length
    window: list[int] = field(default_factory=list)  # the budget and the kept positions of one that slides
    places: list[int] = field(default_factory=list)  # under such a window, of each page in the sequence's table


def is_foreign(path: Path) -> bool:
    """Whether something is there that is no saved state, whole or cut short, and so must not be replaced."""
    if not path.is_file():
        return path.exists()
    with path.open("rb") as file:
        return not MAGIC.startswith(file.read(len(MAGIC)))


def write_state(path: Path, header: Header, blocks: Iterable[bytes | bytearray]) -> None:
    """`blocks` are the pages and then the slots."""
    if is_foreign(path):
        raise NoriaError(f"{path} is not a saved state, so it is left as it is")
    encoded = json.dumps(asdict(header), separators=(",", ":")).encode()
    with atomic_write(path, private=True) as partial, partial.open("wb") as file:
        checksum = xxh3_64_intdigest(encoded)
        file.write(_PREAMBLE.pack(MAGIC, VERSION, len(encoded)) + encoded + _CHECKSUM.pack(checksum))
        for block in blocks:
            checksum = xxh3_64_intdigest(block, checksum)
            file.write(block)
            file.write(_CHECKSUM.pack(checksum))


def open_state(path: Path) -> BinaryIO:
    if not stat.S_ISREG(path.stat().st_mode) or is_foreign(path):
        raise StateMiss("it is not a saved state, and will be left as it is")
    return path.open("rb")


class StateReader:
    def __init__(self, file: BinaryIO) -> None:
        self._file, size = file, os.fstat(file.fileno()).st_size
        _, version, header_bytes = _PREAMBLE.unpack(self._read(_PREAMBLE.size))
        if not 1 <= version <= VERSION:
            raise StateMiss(f"its format is version {version}, and this Noria reads up to version {VERSION}")
        if header_bytes > min(size, MAX_HEADER_BYTES):
            raise StateMiss("it is cut short")
        encoded = self._read(header_bytes)
        self._checksum = 0
        self._verify(encoded)
        try:
            self.header = header = Header(**json.loads(encoded))
        except (ValueError, TypeError, RecursionError):
            raise StateMiss("it is damaged") from None
        if [type(value) for value in vars(header).values()] != [dict, list, int, int, int, list, list, list]:
            raise StateMiss("it is damaged")
        if not all(isinstance(pair, list) and list(map(type, pair)) == [int, int] for pair in header.checkpoints):
            raise StateMiss("it is damaged")
        self._slots_at = file.tell() + header.n_pages * (header.page_bytes + _CHECKSUM.size)
        if size < self._slots_at + len(header.checkpoints) * (header.slot_bytes + _CHECKSUM.size):
            raise StateMiss("it is cut short")

    def _read(self, count: int) -> bytes:
        if len(data := self._file.read(count)) < count:
            raise StateMiss("it is cut short")
        return data

    def _verify(self, data: bytes | bytearray) -> None:
        self._checksum = xxh3_64_intdigest(data, self._checksum)
        if self._read(_CHECKSUM.size) != _CHECKSUM.pack(self._checksum):
            raise StateMiss("it is damaged")

    def pages(self, count: int) -> Iterator[bytearray]:
        """The first pages, each checked. One buffer serves them all."""
        page = bytearray(self.header.page_bytes)
        for _ in range(count):
            self._file.readinto(page)  # type: ignore[attr-defined]
            self._verify(page)
            yield page

    def slot(self, index: int) -> bytes:
        """Checked. Read the pages first."""
        self._file.seek(self._slots_at + index * (self.header.slot_bytes + _CHECKSUM.size) - _CHECKSUM.size)
        (self._checksum,) = _CHECKSUM.unpack(self._read(_CHECKSUM.size))
        self._verify(data := self._read(self.header.slot_bytes))
        return data
