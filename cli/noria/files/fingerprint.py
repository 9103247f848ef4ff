"""A hash of every byte of a file, remembered for as long as the file stays untouched."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_128, xxh3_128_hexdigest

from noria.errors import NoriaError
from noria.files.cache import atomic_write, cache_folder

BLOCK_BYTES = 1 << 20


def fingerprint(path: Path, advance: Callable[[int], None] = lambda count: None) -> str:
    """`advance` is told of each block that has to be read."""
    with path.open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        # The change time is the kernel's own: it moves even where a tool puts the modification time back.
        stamp = f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} "
        record = cache_folder("fingerprints", xxh3_128_hexdigest(os.fsencode(path.resolve())))
        with suppress(OSError, UnicodeDecodeError):
            if known := re.fullmatch(re.escape(stamp) + "([0-9a-f]{32})", record.read_text()):
                return known[1]
        digest, block = xxh3_128(), memoryview(bytearray(BLOCK_BYTES))
        while count := file.readinto(block):
            digest.update(block[:count])
            advance(count)
    with suppress(NoriaError), atomic_write(record) as partial:  # without the record, it is only slower next time
        partial.write_text(stamp + digest.hexdigest())
    return digest.hexdigest()
