"""Reading the user's text files."""

from collections.abc import Iterator
from typing import BinaryIO

from noria.errors import NoriaError

STDIN = "-"
MAX_TEXT_BYTES = 1 << 28


def decode(data: bytes, name: str) -> str:
    if len(data) > MAX_TEXT_BYTES:
        raise NoriaError(f"{name} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")
    try:
        return data.decode()
    except UnicodeDecodeError as problem:
        hint = "; it looks like UTF-16, so save it as UTF-8" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else ""
        raise NoriaError(f"{name} is not valid UTF-8 at byte {problem.start}{hint}") from None


def open_bytes(path: str) -> BinaryIO:
    return open(0, "rb", closefd=False) if path == STDIN else open(path, "rb")


def read_exact(path: str) -> str:
    """A file's text, unchanged. `-` is stdin."""
    name = "the standard input" if path == STDIN else path
    try:
        with open_bytes(path) as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as problem:
        raise NoriaError(f"cannot read {name}: {problem.strerror}") from None
    return decode(data, name)


def as_typed(text: str) -> str:
    """Without what editors add: a byte-order mark, CRLF or CR line ends and one final newline."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n")


def read_text(path: str) -> str:
    return as_typed(read_exact(path))


def read_lines() -> Iterator[str]:
    """The lines of stdin, each as soon as it is there."""
    with open_bytes(STDIN) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_TEXT_BYTES + 1), b""), 1):
            yield from as_typed(decode(line, f"line {number} of the standard input")).split("\n")
