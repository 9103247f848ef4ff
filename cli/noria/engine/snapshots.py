"""Saves a sequence's state and restores it, but only where the same bits would be computed again."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from noria.engine.binding import LIBRARY_FOLDER
from noria.engine.loading import Engine
from noria.engine.pages import PagedSequence, common_prefix, pages_for
from noria.engine.program import PAGE_POSITIONS, Route
from noria.engine.scheduler import Feed
from noria.files.fingerprint import fingerprint
from noria.files.reporter import Reporter
from noria.files.saved_state import Header, StateMiss, StateReader, open_state, write_state

_REASONS = {
    "build": "it was made by another build of Noria",
    "weights": "it was made from other weights",
    "program": "it was made with other model settings, such as --num-layers",
    "ranks": "it was made with another number of ranks",
    "backend": "it was made on another back end or CPU tier",
    "placement": "it was made with other layers on the GPU (-ngl, --cpu-moe)",
}


def _hash(text: str) -> str:
    return xxh3_128_hexdigest(text.encode())


class Snapshots:
    def __init__(self, engine: Engine, reporter: Reporter) -> None:
        self._engine, self._runtime, self._reporter = engine, engine.runtime, reporter

    def _fingerprint_weights(self) -> str:
        paths, done = self._engine.blueprint.file.paths, 0
        total = sum(path.stat().st_size for path in paths)

        def advance(count: int) -> None:
            nonlocal done
            done += count

        with self._reporter.bar("hashing the model, once", "B", lambda: (done, total)):
            return _hash(" ".join(fingerprint(path, advance) for path in paths))

    @cached_property
    def identity(self) -> dict[str, str]:
        """Threads, batch size, weight layout and streaming are absent, since they change no bit of a page."""
        gpu = self._engine.blueprint.plan.gpu_device
        libraries = [LIBRARY_FOLDER / "libnoria.so", *([gpu.plugin] if gpu else [])]
        places = [op.place.name for op in self._runtime.program.ops if not isinstance(op, Route)]
        return {
            "build": " ".join(xxh3_128_hexdigest(library.read_bytes()) for library in libraries),
            "weights": self._fingerprint_weights(),
            "program": _hash(str(self._engine.blueprint.program)),
            "ranks": str(self._engine.blueprint.shard.ranks),
            "backend": self._engine.backend + (f" {gpu.name}" if gpu else ""),
            "placement": _hash(" ".join(places)),
        }

    def save(self, path: Path, sequence: PagedSequence) -> None:
        count, page_bytes, written = pages_for(len(sequence.tokens)), self._runtime.page_bytes, 0
        header = Header(self.identity, sequence.tokens, page_bytes, count)

        def pages() -> Iterator[bytearray]:
            nonlocal written
            for page in sequence.pages[:count]:
                yield self._runtime.read_page(page)
                written += page_bytes

        with self._reporter.bar("saving", "B", lambda: (written, count * page_bytes)):
            write_state(path, header, pages())

    def wipe_past_the_end(self, sequence: PagedSequence) -> None:
        """The last page still holds the KV of tokens that were rolled back. Only the back end knows where."""
        start = len(sequence.tokens) - len(sequence.tokens) % PAGE_POSITIONS
        if tail := sequence.tokens[start:]:
            sequence.roll_back(start)
            self._runtime.write_page(sequence.prepare(tail, 0).pages[-1], bytes(self._runtime.page_bytes))
            self._engine.scheduler.run(Feed(sequence, tail, len(tail)))

    def _check(self, header: Header) -> None:
        for key, reason in _REASONS.items():
            if header.identity.get(key) != self.identity[key]:
                raise StateMiss(reason)
        if (header.page_bytes, header.n_pages) != (self._runtime.page_bytes, pages_for(len(header.tokens))):
            raise StateMiss("it is damaged")

    def restore(self, path: Path, sequence: PagedSequence, prompt: Sequence[int] | None = None) -> list[int]:
        """Replace the sequence by as much of the state as `prompt` shares, or the window holds, if that gains.

        Returns all the file's tokens. Raises StateMiss, or OSError if the file cannot be read.
        """
        with open_state(path) as file:
            reader = StateReader(file)
            self._check(reader.header)
            tokens = reader.header.tokens
            length = min(len(tokens) if prompt is None else common_prefix(tokens, prompt), self._engine.context)
            if common_prefix(sequence.tokens, tokens if prompt is None else prompt) >= length:
                return tokens
            sequence.roll_back(0)
            try:
                with self._reporter.bar("restoring", "tok", lambda: (len(sequence.tokens), length)):
                    for page in reader.pages(pages_for(length)):
                        start = len(sequence.tokens)
                        span = sequence.prepare(tokens[start : min(start + PAGE_POSITIONS, length)], 0)
                        self._runtime.write_page(span.pages[-1], page)
                        sequence.commit(span)
            except StateMiss:
                sequence.roll_back(0)
                raise
        return tokens
