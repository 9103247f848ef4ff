"""Saves a sequence's state and restores it, but only where the same bits would be computed again."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, starmap
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from noria.engine.binding import LIBRARY_FOLDER
from noria.engine.loading import Engine
from noria.engine.pages import PagedSequence, common_prefix, pages_for
from noria.engine.program import LOOSE_ROWS, PAGE_POSITIONS, Route
from noria.engine.scheduler import Feed
from noria.engine.slots import Checkpoint, SlotChain, reach
from noria.files.fingerprint import fingerprint
from noria.files.reporter import Reporter
from noria.files.saved_state import Header, StateMiss, StateReader, open_state, write_state

SAVED_CHECKPOINTS = 4  # the end, the last prompt's end, and two earlier places
_REASONS = {
    "build": "it was made by another build of Noria",
    "weights": "it was made from other weights",
    "program": "it was made with other model settings, such as --num-layers, --passes or -ctk",
    "ranks": "it was made with another number of ranks",
    "backend": "it was made on another back end or CPU tier",
    "placement": "it was made with other layers on the GPU (-ngl, --cpu-moe)",
}


def _hash(text: str) -> str:
    return xxh3_128_hexdigest(text.encode())


def _shape(sequence: PagedSequence) -> list[int]:
    return [sequence.window.budget, sequence.window.kept] if sequence.window else []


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
        runtime, written, places = self._runtime, 0, sequence.places_in_use()
        pages = [sequence.pages[place] for place in places]
        checkpoints = sequence.slots.checkpoints[-SAVED_CHECKPOINTS:] if sequence.slots else []
        extents = [[checkpoint.settled, checkpoint.length] for checkpoint in checkpoints]
        header = Header(
            self.identity,
            sequence.tokens,
            runtime.page_bytes,
            len(pages),
            runtime.slot_bytes,
            extents,
            _shape(sequence),
            places if sequence.window else [],
        )
        total = len(pages) * header.page_bytes + len(checkpoints) * header.slot_bytes

        def blocks() -> Iterator[bytearray]:
            nonlocal written
            for block in chain(map(runtime.read_page, pages), starmap(runtime.read_slot, checkpoints)):
                yield block
                written += len(block)

        with self._reporter.bar("saving", "B", lambda: (written, total)):
            write_state(path, header, blocks())

    def wipe_past_the_end(self, sequence: PagedSequence) -> None:
        """The last page still holds the KV of tokens that were rolled back. Only the back end knows where."""
        tokens = list(sequence.tokens)
        if self._runtime.page_bytes and (partial := len(tokens) % PAGE_POSITIONS):
            sequence.roll_back(len(tokens) - partial)
            tail = tokens[len(sequence.tokens) :]
            sequence.reserve(len(tail))
            self._runtime.write_page(sequence.pages[-1], bytes(self._runtime.page_bytes))
            self._engine.scheduler.run(Feed(sequence, tail, len(tail)))

    def _check(self, header: Header, sequence: PagedSequence) -> None:
        for key, reason in _REASONS.items():
            if header.identity.get(key) != self.identity[key]:
                raise StateMiss(reason)
        if header.window != _shape(sequence):
            raise StateMiss("it was made with another --kv-budget, or another number of kept tokens")
        places = range(pages_for(len(header.tokens)))
        if (header.page_bytes, header.n_pages) != (
            self._runtime.page_bytes,
            len(header.places if header.window else places),
        ):
            raise StateMiss("it is damaged")
        if header.places != [place for place in places if header.window and place in header.places]:
            raise StateMiss("it is damaged")
        extents = header.checkpoints
        if header.slot_bytes != self._runtime.slot_bytes or (extents and not header.slot_bytes):
            raise StateMiss("it is damaged")
        if not all(
            0 <= settled <= length <= min(settled + LOOSE_ROWS, len(header.tokens)) for settled, length in extents
        ):
            raise StateMiss("it is damaged")

    def restore(self, path: Path, sequence: PagedSequence, prompt: Sequence[int] | None = None) -> list[int]:
        """Replace the sequence by as much of the state as `prompt` shares, or the window holds, if that gains.

        Returns the file's tokens, or those that it can resume from if `prompt` shares more.
        Raises StateMiss, or OSError if the file cannot be read.
        """
        with open_state(path) as file:
            reader = StateReader(file)
            self._check(reader.header, sequence)
            tokens = reader.header.tokens
            room = self._engine.context if sequence.window else self._engine.visible
            length = shared = min(len(tokens) if prompt is None else common_prefix(tokens, prompt), room)
            stored = [Checkpoint(index, *extent) for index, extent in enumerate(reader.header.checkpoints)]
            if sequence.slots or sequence.window:
                shared = min(shared, len(prompt) - 1) if prompt else shared
                window, held = sequence.window, set(reader.header.places)
                length = window.resumable(held, shared) if window else reach(stored, shared)
            if common_prefix(sequence.tokens, tokens if prompt is None else prompt) < length:
                sequence.roll_back(0)
                try:
                    self._read_pages(reader, sequence, length)
                    if sequence.slots:
                        usable = [checkpoint for checkpoint in stored if checkpoint.settled <= length]
                        self._read_slots(reader, sequence.slots, usable, length)
                except BaseException:
                    sequence.roll_back(0)
                    raise
        if sequence.slots and length < shared:
            sequence.slots.want_checkpoint(shared)
        return tokens[:length] if length < shared else tokens

    def _read_pages(self, reader: StateReader, sequence: PagedSequence, length: int) -> None:
        header = reader.header
        places = [place for place in header.places or range(header.n_pages) if place < pages_for(length)]
        with self._reporter.bar("restoring", "tok", lambda: (len(sequence.tokens), length)):
            for place, page in zip(places, reader.pages(len(places)), strict=True):
                self._runtime.write_page(sequence.take_page(place), page)
                sequence.tokens += header.tokens[len(sequence.tokens) : min((place + 1) * PAGE_POSITIONS, length)]

    def _read_slots(self, reader: StateReader, slots: SlotChain, stored: list[Checkpoint], length: int) -> None:
        """A stored checkpoint's slot is its place in the file. The latest are read, as far as a step leaves room."""
        loaded: list[Checkpoint] = []
        try:
            for checkpoint in sorted(stored, key=lambda checkpoint: checkpoint.length)[1 - slots.pool.capacity :]:
                loaded.append(checkpoint._replace(slot=slots.pool.take()))
                self._runtime.write_slot(loaded[-1].slot, reader.slot(checkpoint.slot))
            slots.adopt(loaded, length)
        finally:
            for checkpoint in loaded:
                slots.pool.give_back(checkpoint.slot)
