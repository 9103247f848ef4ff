"""The index, the guesses, the cost model and the guards, against scripted texts and step times."""

import math
import random
from array import array
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from noria.engine.drafting import Drafter, LookupOptions
from noria.engine.drafting_cost import StepCost
from noria.engine.drafting_index import SuffixIndex

seeded = settings(derandomize=True, deadline=None, database=None)
SOURCE = list(range(100, 400))
FIXED = {"adaptive": False, "min_history": 0}


def indexed(tokens):
    index = SuffixIndex()
    for token in tokens:
        index.append(token)
    return index


def longest_suffix_within(text, earlier):
    return max(length for length in range(len(text) + 1) if text[len(text) - length :] in earlier)


@seeded
@given(st.text("abc", min_size=1, max_size=60), st.text("abcd", max_size=12))
def test_the_index_finds_the_longest_match(text, guessed):
    text, index = text.encode(), indexed(text.encode())
    match = index.longest_match()
    assert match.length == longest_suffix_within(text, text[:-1])
    if match.length:
        suffix = text[-match.length :]
        assert index.first_end(match) == text.find(suffix) + match.length
        assert suffix + bytes([index.follower(match)]) in text
        assert index.followers(match) == sum(suffix + bytes([token]) in text for token in b"abc")
    longer = text
    for token in guessed.encode():
        longer, match = longer + bytes([token]), index.extend(match, token)
        assert match.length == longest_suffix_within(longer, text[:-1])


def test_a_match_goes_on_as_it_last_did_and_a_cycle_repeats():
    assert bytes(islice(indexed(b"ab1 ab2 xb3 ab").continuation(), 3)) == b"2 x"
    assert bytes(islice(indexed(b"xabcab").continuation(), 8)) == b"cabcabca"
    assert not list(indexed(b"abc").continuation())


def test_a_long_loop_is_indexed_in_linear_time():
    assert indexed([1] * 100_000 + [2] + [1] * 100_000).longest_match().length == 100_000


def drafter_after(prompt, output=(), notices=None, has_experts=False, **options):
    drafter = Drafter(LookupOptions(**options), ([] if notices is None else notices).append, has_experts)
    drafter.start(array("i", list(prompt)))
    for token in output:
        drafter.take(token, [(token, 0.0)])
    return drafter


def play(drafter, output, cost):
    """The drafts that a reply gets, and its time in single steps."""
    drafts, seconds, done = [], 0.0, 0
    while done < len(output):
        drafts.append(draft := drafter.propose(len(output) - done - 1))
        seconds += cost(len(draft) + 1)
        drafter.observe(len(draft), cost(len(draft) + 1))
        for guess in [*draft, None]:
            drafter.take(token := output[done], [(token, 0.0)])
            done += 1
            if guess != token:
                break
    return drafts, seconds


def chatter(count):
    return random.Random(0).choices(range(60), k=count)


def test_fixed_drafts_keep_to_their_options():
    prompt = [*SOURCE, 100, 101]
    assert drafter_after(prompt, **FIXED).propose(99) == SOURCE[2:9]
    assert drafter_after(prompt, k=20, **FIXED).propose(99) == SOURCE[2:22]
    assert drafter_after(prompt, k=20, **FIXED).propose(3) == SOURCE[2:5]
    assert drafter_after(prompt, ngram=3, **FIXED).propose(99) == []
    assert drafter_after(prompt, [102], ngram=3, k=1, **FIXED).propose(99) == [103]


@pytest.mark.parametrize("limit", [0, 1, 2, 5, 15, 40])
def test_adaptive_drafts_keep_to_the_limit_and_to_k(limit):
    assert drafter_after(SOURCE, SOURCE[:80], k=11).propose(limit) == SOURCE[80 : 80 + min(limit, 11)]


@pytest.mark.parametrize("adaptive", [True, False])
def test_no_draft_comes_before_the_least_history(adaptive):
    prompt = [*SOURCE[:10], *SOURCE[:5]]
    assert drafter_after(prompt, adaptive=adaptive, min_history=16).propose(2) == []
    assert drafter_after(prompt, [105], adaptive=adaptive, min_history=16).propose(2) == [106, 107]


def test_a_draft_needs_enough_distinct_tokens():
    prompt = b"xy-------xy"
    assert drafter_after(prompt, **FIXED).propose(7) == []
    assert bytes(drafter_after(prompt, guard=False, **FIXED).propose(7)) == b"-------"
    assert bytes(drafter_after(prompt, guard_distinct=0, **FIXED).propose(7)) == b"-------"
    assert drafter_after(b"xyababab.xy", guard_distinct=3, **FIXED).propose(6) == []
    assert drafter_after(b"xyabcabc.xy", guard_distinct=3, **FIXED).propose(6)


def test_a_run_of_one_token_is_not_echoed():
    prompt = b"x-----abc x----"
    assert drafter_after(prompt, **FIXED).propose(7) == []
    for options in ({"guard": False}, {"guard_tail": 0}, {"guard_tail": 5}):
        assert bytes(drafter_after(prompt, **FIXED, **options).propose(4)) == b"-abc"


@pytest.mark.parametrize("guard", [True, False])
@pytest.mark.parametrize("period", [2, 7, 40])
def test_a_loop_is_reported_once_and_pauses_drafts_until_it_ends(period, guard):
    notices = []
    drafter = drafter_after(SOURCE, notices=notices, guard=guard)
    drafts, _ = play(drafter, (list(range(period)) * 200)[:400], lambda rows: 1)
    assert drafter.looped
    assert len(notices) == 1
    assert f"length {period};" in notices[0]
    assert any(drafts[-9:]) != guard
    assert any(play(drafter, SOURCE, lambda rows: 1)[0])
    drafter.start(array("i", SOURCE))
    assert not drafter.looped


def test_a_copy_is_no_loop_and_the_warning_can_be_turned_off():
    for options, output in [({}, SOURCE * 2), ({"loop_warn": 0}, [1, 2] * 200)]:
        drafter = drafter_after(SOURCE, **options)
        play(drafter, output, lambda rows: 1)
        assert not drafter.looped


@pytest.mark.parametrize(
    "change", [[1], [1, 200], [202], [1, 2, 200, 201]], ids=["replaced", "added", "dropped", "longer"]
)
def test_a_copy_is_taken_up_again_after_a_change(change):
    # Each token of the source was last followed by another one, so a short match would mislead.
    prompt = SOURCE + SOURCE[::-1]
    expected = 201 if change == [1] else change[-1] + 1
    assert drafter_after(prompt, [*SOURCE[:100], *change]).propose(2) == [expected, expected + 1]


def test_a_runner_up_is_drafted_where_the_model_keeps_favouring_it():
    drafter = drafter_after(SOURCE)
    for chosen in range(10, 16):
        drafter.take(1, [(1, 0.0)])
        drafter.take(chosen, [(7, 0.0), (chosen, -2.0)])
    drafter.take(1, [(1, 0.0)])
    assert drafter.propose(1) == [7]


def test_drafts_grow_where_rows_are_cheap_and_shrink_where_matches_mislead():
    def cost(rows):
        return 1 + rows / 20

    copying, _ = play(drafter_after(SOURCE), SOURCE, cost)
    assert max(map(len, copying)) == 31
    assert len(copying) < 20
    chattering, _ = play(drafter_after(SOURCE), chatter(300), cost)
    assert sum(map(len, chattering[-100:])) < 100


@pytest.mark.parametrize("has_experts", [True, False])
@pytest.mark.parametrize("output", [SOURCE, chatter(600)], ids=["copy", "chatter"])
def test_drafts_fall_to_nothing_where_they_do_not_pay(output, has_experts):
    drafts, seconds = play(drafter_after(SOURCE, has_experts=has_experts), output, lambda rows: 1.2 * rows - 0.2)
    assert sum(map(bool, drafts[-100:])) < 10
    assert seconds < 1.1 * len(output)


@pytest.mark.parametrize(
    "truth", [math.sqrt, lambda rows: rows, lambda rows: max(1, rows / 8)], ids=["experts", "linear", "tiles"]
)
def test_costs_are_learned_through_noise_stalls_and_a_change_of_pace(truth):
    generator, cost = random.Random(0), StepCost(32, has_experts=False)
    for step in range(400):
        # The machine slows down just as the steps get wider.
        rows = generator.choice(cost.widths[:4] if step < 200 else cost.widths)
        pace = (1 if step < 200 else 2) * (10 if step % 50 == 0 else 1) * generator.lognormvariate(0, 0.05)
        cost.record(rows, 0.01 * pace * truth(rows))
    assert cost.costs == pytest.approx(list(map(truth, cost.widths)), rel=0.15)
