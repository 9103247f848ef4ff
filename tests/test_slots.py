"""Whatever sequences do with their slots, each step gives the bits of a cold run, and no slot is lost."""

import random
from collections import Counter

import pytest

from conformance.harness import Backend, Sketch, assert_same_bits, run_steps
from conformance.recurrences import delta_rule
from noria.engine.pages import PagedSequence, PagePool, PoolFull
from noria.engine.program import LOOSE_ROWS
from noria.engine.runtime import Span
from noria.engine.slots import KEPT_CHECKPOINTS, SlotChain, SlotPool, fewest_slots

N_TOKENS = 50


def sequence_on(slots):
    return PagedSequence(PagePool(1000, lambda *_: None), SlotChain(slots))


def feed(sequence, count, outputs=1):
    sequence.commit(sequence.prepare([0] * count, outputs))


@pytest.mark.parametrize(("seed", "spare"), [(0, 0), (1, 2), (2, 20)])
def test_steps_drafts_forks_and_failures(tmp_path, seed, spare):
    program, _ = delta_rule(Sketch(tmp_path / "weights"), N_TOKENS, key_heads=1)
    chance, slots = random.Random(seed), SlotPool(fewest_slots(3) + spare, 3)
    sequences = [sequence_on(slots) for _ in range(3)]
    room = [[Span([0] * 8000, 0, range(1000), 400)]]
    with Backend().open(program, room, max_slots=slots.capacity) as warm, Backend().open(program, room) as cold:
        for _ in range(250):
            sequence, other = chance.sample(sequences, 2)
            action = chance.choices(["decode", "draft", "prompt", "back", "fork"], [6, 3, 2, 1, 1])[0]
            if action == "back":
                sequence.roll_back(length := chance.randint(0, len(sequence.tokens)))
                assert len(sequence.tokens) <= length
            elif action == "fork":
                sequence.roll_back(0)
                kept = sequence.slots.adopt(other.slots.checkpoints, chance.randint(0, len(other.tokens)))
                sequence.tokens = other.tokens[:kept]
            else:
                count = {"decode": 1, "draft": chance.randint(2, LOOSE_ROWS + 1), "prompt": chance.randint(2, 350)}[
                    action
                ]
                tokens, before = chance.choices(range(N_TOKENS), k=count), list(sequence.tokens)
                span = sequence.prepare(tokens, 1 if action == "prompt" else count)
                expected = run_steps(cold, [[Span(before + tokens, 0, range(1000), span.outputs)]])
                assert_same_bits(run_steps(warm, [[span]]), expected)
                if chance.random() < 0.15:  # as after a cancel
                    continue
                sequence.commit(span)
                if action == "draft":
                    sequence.roll_back(length := len(before) + chance.randint(1, count))
                    assert len(sequence.tokens) == length
    for sequence in sequences:
        sequence.roll_back(len(sequence.tokens))
    held = Counter(checkpoint.slot for sequence in sequences for checkpoint in sequence.slots.checkpoints)
    assert held == +Counter(dict(enumerate(slots.holders)))
    for sequence in sequences:
        sequence.roll_back(0)
    assert slots.held == 0


@pytest.mark.parametrize("capacity", [fewest_slots(1), 20])
@pytest.mark.parametrize("rejected", [0, 3])
def test_the_end_of_the_last_prompt_outlives_a_long_reply(capacity, rejected):
    sequence = sequence_on(SlotPool(capacity, 1))
    for _ in range(12):
        feed(sequence, 300)
        end = len(sequence.tokens)
        for _ in range(2500):
            feed(sequence, 1 + rejected, outputs=1 + rejected)
            sequence.roll_back(len(sequence.tokens) - rejected)
        assert len(sequence.slots.checkpoints) <= KEPT_CHECKPOINTS
        sequence.roll_back(end - 5)
        assert len(sequence.tokens) == end - 5


def test_prompts_that_differ_in_one_place_soon_resume_there():
    sequence, reused = sequence_on(SlotPool(20, 1)), []
    for _ in range(10):
        sequence.roll_back(2500)
        reused.append(len(sequence.tokens))
        while (left := 4000 - len(sequence.tokens)) > 0:
            feed(sequence, min(left, 2048), outputs=left <= 2048)
    assert reused == [0, 2048, *[2500] * 8]
    sequence.roll_back(3900)
    assert len(sequence.tokens) > 3700


def test_checkpoints_inside_a_step_leave_every_sequence_its_target():
    slots = SlotPool(fewest_slots(4), 4)
    sequences = [sequence_on(slots) for _ in range(4)]
    for _ in range(3):
        spans = [sequence.prepare([0] * 1000, 1) for sequence in sequences]
        assert [len(span.legs) for span in spans] == [2, 1, 1, 1]
        for sequence, span in zip(sequences, spans, strict=True):
            sequence.commit(span)


def test_a_full_pool_is_an_error_that_loses_nothing():
    slots = SlotPool(2, 1)
    first, second = sequence_on(slots), sequence_on(slots)
    feed(first, 5), feed(second, 5)
    with pytest.raises(PoolFull, match="all 2 slots"):
        feed(first, 5)
    second.roll_back(0)
    feed(first, 5)
    assert len(first.tokens) == 10
