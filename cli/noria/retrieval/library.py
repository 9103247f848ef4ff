"""The files that --context names, with an index that is kept in the cache and follows their changes."""

import json
import os
import re
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128_hexdigest

from noria.errors import NoriaError
from noria.files.cache import atomic_write, cache_folder, locked
from noria.files.reporter import Reporter
from noria.retrieval.chunks import chunked
from noria.retrieval.index import Place, TextIndex, Writer
from noria.retrieval.walking import FoundFile, Listing

VERSION = 1  # of the chunks, terms and manifest; another version's index is simply not found
UNCACHED_BYTES = 256 << 10  # so little is indexed sooner than read from a cache
MAX_FILE_BYTES = 1 << 30
UNUSED_SECONDS = 30 * 24 * 3600
BLOCK_CHARACTERS = 1 << 18
SNIFFED_BYTES = 8000  # git looks as far for a NUL

BINARY, NOT_UTF8, TOO_LARGE, UNREADABLE = "binary", "not UTF-8", "larger than 1 GiB", "unreadable"


class Entry(NamedTuple):
    stamp: str
    chunks: int
    skipped: str | None  # why


class _Skipped(Exception):
    pass


def _blocks(file: FoundFile) -> Iterator[str]:
    try:
        with open(file.path, encoding="utf-8-sig") as text:
            start = os.pread(text.fileno(), SNIFFED_BYTES, 0)
            if b"\0" in start:
                raise _Skipped(NOT_UTF8 if start.startswith((b"\xff\xfe", b"\xfe\xff")) else BINARY)
            if file.size > MAX_FILE_BYTES:
                raise _Skipped(TOO_LARGE)
            yield from iter(lambda: text.read(BLOCK_CHARACTERS), "")
    except UnicodeDecodeError:
        raise _Skipped(NOT_UTF8) from None
    except OSError:
        raise _Skipped(UNREADABLE) from None


def _source(path: str) -> str:
    return xxh3_128_hexdigest(os.fsencode(path))


def _prune(folder: Path) -> None:
    for other in folder.iterdir():
        with suppress(OSError):
            if re.fullmatch("[0-9a-f]{32}", other.name) and other.stat().st_mtime < time.time() - UNUSED_SECONDS:
                shutil.rmtree(other)


@dataclass
class Shelf:
    """The library as it is now."""

    index: TextIndex
    names: dict[str, str]  # of the sources that hold text, in their order
    chunks: dict[str, int]
    size: int  # in bytes

    def from_the_start(self) -> Iterator[Place]:
        return (Place(source, number) for source in self.names for number in range(self.chunks[source]))


class Library:
    def __init__(self, paths: Sequence[str], reporter: Reporter) -> None:
        self.paths, self._reporter = list(paths), reporter
        self._told = ""
        self._done = 0  # bytes indexed, for the progress bar

    @contextmanager
    def opened(self) -> Iterator[Shelf]:
        """Brings the index up to date, and holds it against other processes."""
        listing = Listing(cache_folder())
        for path in self.paths:
            listing.add(path)
        files = {_source(path): file for path, file in listing.files.items()}
        roots = sorted({os.path.realpath(path) for path in self.paths})
        folder = cache_folder("context", _source(json.dumps([VERSION, roots])))
        if sum(file.size for file in files.values()) <= UNCACHED_BYTES:
            shutil.rmtree(folder, ignore_errors=True)  # an index from when they were larger holds what was deleted
            yield self._shelf(index := TextIndex(), self._refreshed(index, {}, files), files, listing)
            return
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        with locked(folder.with_suffix(".lock"), waiting=lambda: self._reporter.status("waiting for the index")):
            try:
                index, entries = self._cached(folder, files)
            except (OSError, ValueError, TypeError, AttributeError):  # there is none yet, or it is damaged
                index, entries = self._rebuilt(folder, files)
            os.utime(folder)
            try:
                yield self._shelf(index, entries, files, listing)
            except ValueError as problem:  # damage that opening the index does not show
                shutil.rmtree(folder, ignore_errors=True)
                raise NoriaError(f"the index was damaged and is now removed, so ask again ({problem})") from None

    def _cached(self, folder: Path, files: dict[str, FoundFile]) -> tuple[TextIndex, dict[str, Entry]]:
        manifest, index = folder / "manifest.json", TextIndex(folder)
        known = {source: Entry(*entry) for source, entry in json.loads(manifest.read_bytes()).items()}
        if index.size < sum(entry.chunks for entry in known.values()):
            raise ValueError("the index lacks what its manifest lists")
        if (entries := self._refreshed(index, known, files)) != known:
            with atomic_write(manifest) as partial:
                partial.write_text(json.dumps(entries))
        return index, entries

    def _rebuilt(self, folder: Path, files: dict[str, FoundFile]) -> tuple[TextIndex, dict[str, Entry]]:
        shutil.rmtree(folder, ignore_errors=True)
        _prune(folder.parent)
        folder.mkdir(0o700)
        (folder / "manifest.json").write_text("{}")
        try:
            return self._cached(folder, files)
        except ValueError as problem:  # tantivy raises nothing narrower
            raise NoriaError(f"cannot write the index in {folder}: {problem}") from None

    def _refreshed(self, index: TextIndex, known: dict[str, Entry], files: dict[str, FoundFile]) -> dict[str, Entry]:
        entries = {s: known[s] for s, file in files.items() if s in known and known[s].stamp == file.stamp}
        if len(entries) == len(files) == len(known):
            return entries
        stale = {source: file for source, file in files.items() if source not in entries}
        self._done, total = 0, sum(file.size for file in stale.values())
        with self._reporter.bar("indexing", "B", lambda: (self._done, total)), index.writing() as writer:
            for source in known.keys() - files.keys():
                writer.remove(source)
            for source, file in stale.items():
                entries[source] = self._add(writer, source, file)
        return entries

    def _add(self, writer: Writer, source: str, file: FoundFile) -> Entry:
        def blocks() -> Iterator[str]:
            for block in _blocks(file):
                self._done += len(block)
                yield block

        done = self._done + file.size
        try:
            title = os.fsencode(" ".join(Path(file.path).parts[-2:])).decode(errors="replace")
            return Entry(file.stamp, writer.add(source, title, chunked(blocks())), None)
        except _Skipped as reason:
            writer.remove(source)
            return Entry(file.stamp, 0, str(reason))
        finally:
            self._done = done

    def _shelf(
        self, index: TextIndex, entries: dict[str, Entry], files: dict[str, FoundFile], listing: Listing
    ) -> Shelf:
        skipped = Counter({UNREADABLE: listing.unreadable, "linked from outside": listing.links_out})
        examples: dict[str, str] = {}
        for source, file in files.items():
            if reason := entries[source].skipped:
                if file.is_named:
                    hint = "; save it as UTF-8" if reason == NOT_UTF8 else ""
                    raise NoriaError(f"cannot use {file.name}: it is {reason}{hint}")
                skipped[reason] += 1
                examples.setdefault(reason, "" if reason == BINARY else f" (such as {file.name})")
        summary = ", ".join(f"{count} {reason}{examples.get(reason, '')}" for reason, count in (+skipped).items())
        if summary and summary != self._told:
            self._reporter.notice(f"files skipped: {summary}")
        self._told = summary
        texts = {source: file for source, file in files.items() if entries[source].chunks}
        if not texts:
            raise NoriaError(f"there is no text in {', '.join(self.paths)}")
        names = {source: file.name for source, file in texts.items()}
        return Shelf(index, names, {s: entries[s].chunks for s in texts}, sum(file.size for file in texts.values()))
