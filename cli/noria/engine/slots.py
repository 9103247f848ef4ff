"""Who holds which slot of fixed-size state, and where a sequence can resume. The native library holds the bytes.

Positions cannot be cut out of a recurrent state. But a slot keeps its last few loose, and a step can leave the slot
that it read untouched. So a checkpoint or a fork is only another holder of a slot, and nothing is ever copied.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from noria.engine.pages import PagePool, PoolFull
from noria.engine.program import LOOSE_ROWS
from noria.engine.runtime import NARROW_ROWS, Leg

KEPT_CHECKPOINTS = 6
_UNSETTLED_ROWS = 3  # replaying so few costs less than writing the state after each
_QUESTION_ROWS = 256  # prompts tend to differ near their ends
_CHECKPOINT_ROWS = 1024  # of generated text between checkpoints


def fewest_slots(sequences: int) -> int:
    """Each step's source and target, and one checkpoint."""
    return 2 * sequences + 1


def most_slots(sequences: int) -> int:
    return 4 * sequences + KEPT_CHECKPOINTS - 1


class Checkpoint(NamedTuple):
    """A slot that can resume at any position from `settled` to `length`."""

    slot: int
    settled: int
    length: int


def reach(checkpoints: Iterable[Checkpoint], length: int) -> int:
    """The furthest position up to `length` at which a sequence could resume."""
    return max((min(length, c.length) for c in checkpoints if c.settled <= length), default=0)


class SlotPool(PagePool):
    """When it is full, and nothing cached is left to reclaim, sequences lose their older checkpoints."""

    def __init__(self, capacity: int, sequences: int) -> None:
        super().__init__(capacity, lambda _source, _target: None)
        self.chains: dict[SlotChain, None] = {}  # those that hold slots, in a fixed order
        self._spare = capacity - 2 * sequences  # beyond the sources and targets of a full step

    @property
    def has_spare(self) -> bool:
        """Whether the coming step can make one more checkpoint on its way."""
        return sum(len(chain.pending[1:]) for chain in self.chains) < self._spare

    def take(self) -> int:
        while True:
            try:
                return super().take()
            except PoolFull:
                richest = max(self.chains, key=lambda chain: len(chain.checkpoints), default=None)
                if richest is None or len(richest.checkpoints) < 2:
                    raise PoolFull(f"all {self.capacity} slots of recurrent state are in use") from None
                richest.drop_one()


class SlotChain:
    """One sequence's checkpoints, oldest first. The last is its current state."""

    def __init__(self, pool: SlotPool) -> None:
        self.pool = pool
        self.checkpoints: list[Checkpoint] = []
        self._keeps_current = True  # otherwise the next step replaces it
        self._wanted = 0  # where a roll-back fell short of; the next may aim there too
        self.pending: list[Checkpoint] = []  # the targets of the step that is prepared
        self._pending_is_kept = self._pending_is_prompt = False
        self._prompt_slot: int | None = None  # holds the last prompt's end, from which a template may rewrite a chat

    @property
    def _current(self) -> Checkpoint:
        return self.checkpoints[-1] if self.checkpoints else Checkpoint(0, 0, 0)

    def _may_append(self) -> bool:
        return not self._keeps_current and self.pool.holders[self._current.slot] == 1

    def prepare(self, count: int, outputs: int) -> list[Leg]:
        """The legs of a step over `count` more tokens. All but the first can be taken back, up to LOOSE_ROWS."""
        self._abandon()
        self.pool.chains[self] = None
        current = self._current
        end, is_prompt = current.length + count, outputs < count
        self._pending_is_prompt = is_prompt
        if not is_prompt and self._may_append() and end - current.settled <= _UNSETTLED_ROWS:
            self.pending = [Checkpoint(self.pool.share(current.slot), current.settled, end)]
            self._pending_is_kept = False
        else:
            least = current.settled if is_prompt else current.length + 1
            self.pending = [Checkpoint(self.pool.take(), max(least, end - LOOSE_ROWS), end)]
            self._pending_is_kept = is_prompt or current.length // _CHECKPOINT_ROWS < end // _CHECKPOINT_ROWS
            if is_prompt:
                with suppress(PoolFull):
                    self._add_stops([self._wanted, *[end - _QUESTION_ROWS] * bool(outputs)])
        sources = [current if self.checkpoints else current._replace(slot=self.pending[0].slot), *self.pending]
        return [
            Leg(target.length - source.length, source.slot, target.slot, source.settled, target.settled)
            for source, target in zip(sources, self.pending, strict=False)
        ]

    def _add_stops(self, lengths: list[int]) -> None:
        """Checkpoints inside the pending step, as far as there are slots for them."""
        previous, end = self._current, self.pending[-1].length
        for length in sorted(lengths):
            if previous.length + NARROW_ROWS < length < end - LOOSE_ROWS and self.pool.has_spare:
                previous = Checkpoint(self.pool.take(), max(previous.settled, length - LOOSE_ROWS), length)
                self.pending.insert(-1, previous)

    def commit(self) -> None:
        if not self._keeps_current:
            self.pool.give_back(self.checkpoints.pop().slot)
        self.checkpoints += self.pending
        if self._pending_is_prompt:
            self._prompt_slot = self._current.slot
        self.pending, self._keeps_current = [], self._pending_is_kept
        while len(self.checkpoints) > KEPT_CHECKPOINTS:
            self.drop_one()

    def _abandon(self) -> None:
        while self.pending:
            self.pool.give_back(self.pending.pop().slot)

    def drop_one(self) -> None:
        """Drop the earlier checkpoint that is least missed: gaps may grow with their distance from the end."""
        lengths = [0, *(checkpoint.length for checkpoint in self.checkpoints)]

        def loss(index: int) -> tuple[bool, bool, float]:
            before, own, after = lengths[index : index + 3]
            is_wanted = self.checkpoints[index].settled <= self._wanted <= own
            return (
                self.checkpoints[index].slot == self._prompt_slot,
                is_wanted,
                (after - before) / (lengths[-1] - own + _QUESTION_ROWS),
            )

        self.pool.give_back(self.checkpoints.pop(min(range(len(self.checkpoints) - 1), key=loss)).slot)

    def roll_back(self, length: int) -> int:
        """Go back to `length` positions, or as near below as a checkpoint allows. Returns where that is."""
        self._abandon()
        if not length:
            self.pool.chains.pop(self, None)
        if length >= self._current.length:
            return self._current.length
        kept, count = reach(self.checkpoints, length), len(self.checkpoints)
        while self.checkpoints and (not kept or self._current.settled > kept or self._earlier_reaches(kept)):
            self.pool.give_back(self.checkpoints.pop().slot)
            self._keeps_current = True
        if self.checkpoints:
            self.checkpoints[-1] = self._current._replace(length=kept)
        if len(self.checkpoints) < count:  # more than a rejected draft
            self._wanted, self._prompt_slot = length, self._current.slot
        return kept

    def _earlier_reaches(self, length: int) -> bool:
        return len(self.checkpoints) > 1 and self.checkpoints[-2].length >= length

    def adopt(self, checkpoints: Iterable[Checkpoint], length: int) -> int:
        """Resume from others' checkpoints of the same tokens, as near to `length` as they allow. Returns where."""
        usable = {c._replace(length=min(c.length, length)) for c in checkpoints if c.settled <= length}
        ordered = sorted(usable, key=lambda c: (c.length, c.settled))[-KEPT_CHECKPOINTS:]
        for checkpoint in ordered:
            self.pool.share(checkpoint.slot)
        self.roll_back(0)
        self.checkpoints, self._wanted, self.pool.chains[self] = ordered, length, None
        self._prompt_slot = self._current.slot
        return self._current.length

    def want_checkpoint(self, position: int) -> None:
        """Leave one there when a prompt passes it."""
        self._wanted = position

    @contextmanager
    def trial(self) -> Iterator["Trial"]:
        """For steps that leave the sequence as it is."""
        self._abandon()
        slot = self.pool.take()
        try:
            yield Trial(self._current, slot)
        finally:
            self.pool.give_back(slot)


class Trial:
    """Takes a copy of a checkpoint forward a token at a time."""

    def __init__(self, start: Checkpoint, slot: int) -> None:
        self._at, self._slot = start, slot

    def advance(self) -> list[Leg]:
        before, length = self._at, self._at.length + 1
        self._at = Checkpoint(self._slot, length, length)
        return [Leg(1, before.slot, self._slot, before.settled, length)]
