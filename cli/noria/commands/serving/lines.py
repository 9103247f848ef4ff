"""The lines of a batch file, read only as fast as they are answered."""

import codecs
import io
from collections.abc import Iterator

from noria.commands.inputs import MAX_TEXT_BYTES, STDIN, open_bytes
from noria.errors import NoriaError


class Lines:
    """Latin-1 carries the bytes through unchanged, so that one invalid line spoils no other."""

    def __init__(self, path: str) -> None:
        self.name = "the standard input" if path == STDIN else path
        try:
            self._file = io.TextIOWrapper(open_bytes(path), encoding="latin-1")
            self.count: int | None = None
            if self._file.seekable():
                start = self._file.tell()
                self.count = sum(1 for _ in self)
                self._file.seek(start)
        except OSError as problem:
            raise NoriaError(f"cannot read {self.name}: {problem.strerror}") from None

    def __iter__(self) -> Iterator[tuple[int, bytes]]:
        """Each line that is not blank, with its number."""
        for number, text in enumerate(iter(lambda: self._file.readline(MAX_TEXT_BYTES + 1), ""), 1):
            line = text.encode("latin-1")
            if number == 1 and line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise NoriaError(f"{self.name} looks like UTF-16, so save it as UTF-8")
            if len(line) > MAX_TEXT_BYTES:
                raise NoriaError(f"line {number} of {self.name} is longer than {MAX_TEXT_BYTES >> 20} MiB")
            if line := line.removeprefix(codecs.BOM_UTF8).strip():
                yield number, line
