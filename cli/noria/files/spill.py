"""A folder of pages and checkpoints that left memory. Each is one file, named by the hash of its place.

    magic, version (u32), header size (u32), checksum of the data (u64) | header (JSON) | data

It is only a cache: a file that is damaged, or of another version or model, is ignored and makes way first.
"""

import fcntl
import hashlib
import json
import os
import re
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from noria.errors import NoriaError, describe

MAGIC, VERSION = b"NORIA-PG", 1
MAX_HEADER_BYTES = 1 << 12
_PREAMBLE = struct.Struct("<8sIIQ")
_NAME = re.compile(r"[0-9a-f]{32}\.noria-page")


class Place(NamedTuple):
    """Where some state belongs. The first page's parent is the model's own key."""

    parent: str
    tokens: tuple[int, ...]
    settled: int | None = None  # for a checkpoint, which ends where the tokens do

    @property
    def header(self) -> bytes:
        return json.dumps(self, separators=(",", ":")).encode()

    @property
    def key(self) -> str:
        return hashlib.blake2b(self.header, digest_size=16).hexdigest()


class SpillFolder:
    """One process uses a folder at a time. The caller decides what goes, to keep within `limit` through `has_room`."""

    def __init__(self, path: Path, limit: int, identity: str, notify: Callable[[str], None]) -> None:
        self.path, self.limit, self._notify = path, limit, notify
        self.root_key = Place(identity, ()).key
        self._told = False
        path.mkdir(0o700, parents=True, exist_ok=True)
        self._lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise NoriaError(f"another process is using the spill folder {path}") from None
        found = [(entry.name, entry.stat(follow_symlinks=False)) for entry in os.scandir(path)]
        found = sorted((item for item in found if _NAME.fullmatch(item[0])), key=lambda item: item[1].st_mtime_ns)
        self._sizes = {name.partition(".")[0]: status.st_size for name, status in found}
        self._unclaimed = dict.fromkeys(self._sizes)
        self.bytes = sum(self._sizes.values())

    def close(self) -> None:
        os.close(self._lock)

    def _file(self, key: str) -> Path:
        return self.path / f"{key}.noria-page"

    def places(self) -> list[Place]:
        """What the folder held at the start, least recently used first."""
        places = []
        for key in self._unclaimed:
            with suppress(OSError, ValueError, TypeError, struct.error), self._file(key).open("rb") as file:
                magic, version, size, _ = _PREAMBLE.unpack(file.read(_PREAMBLE.size))
                parent, tokens, settled = json.loads(file.read(min(size, MAX_HEADER_BYTES)))
                place = Place(parent, tuple(tokens), settled)
                if (magic, version, place.key) == (MAGIC, VERSION, key):
                    places.append(place)
        return places

    def claim(self, place: Place) -> None:
        del self._unclaimed[place.key]

    def has_room(self, size: int) -> bool:
        """For data of this size, once the files that nobody has claimed have made way."""
        wanted = size and size + _PREAMBLE.size + MAX_HEADER_BYTES
        while self.bytes + wanted > self.limit and self._unclaimed:
            self._unlink(next(iter(self._unclaimed)))
        return self.bytes + wanted <= self.limit

    def write(self, place: Place, data: bytes | bytearray) -> bool:
        key, header = place.key, place.header
        self._unlink(key)
        try:
            with open(self._file(key), "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(_PREAMBLE.pack(MAGIC, VERSION, len(header), xxh3_64_intdigest(data)) + header)
                file.write(data)
        except OSError as problem:
            self._unlink(key)
            if not self._told:
                self._notify(f"cannot spill to {self.path}, so prefixes are forgotten instead: {describe(problem)}")
            self._told = True
            return False
        self._sizes[key] = _PREAMBLE.size + len(header) + len(data)
        self.bytes += self._sizes[key]
        return True

    def read(self, place: Place, size: int) -> memoryview | None:
        """None if the file is gone or damaged."""
        with suppress(OSError, struct.error):
            content = memoryview(self._file(place.key).read_bytes())
            _, _, header_size, checksum = _PREAMBLE.unpack_from(content)
            data = content[_PREAMBLE.size + header_size :]
            if len(data) == size and xxh3_64_intdigest(data) == checksum:
                return data
        return None

    def touch(self, place: Place) -> None:
        with suppress(OSError):
            os.utime(self._file(place.key), ns=(time.time_ns(),) * 2)  # the system's own stamp is too coarse

    def remove(self, place: Place) -> None:
        self._unlink(place.key)

    def _unlink(self, key: str) -> None:
        with suppress(OSError):
            self._file(key).unlink()
        self._unclaimed.pop(key, None)
        self.bytes -= self._sizes.pop(key, 0)
