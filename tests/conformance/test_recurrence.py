"""The recurrent operations against their formulas, and their slots of fixed state."""

from dataclasses import replace

import numpy as np
import pytest

from conformance.harness import Backend, assert_close, assert_same_bits, chunked, run_steps
from conformance.recurrences import decaying_sum, delta_rule
from noria.engine.program import LOOSE_ROWS, DeltaRule, HeadColumns
from noria.engine.runtime import Leg, Span
from noria.errors import NoriaError

TOLERANCE = 3e-4
FORMS = {
    "qwen": {"tiled": True, "silu_gate": True, "members": 3, "key_size": 32},
    "per_channel": {"per_channel": True, "value_size": 48, "n_taps": 2},
    "real_size": {"key_heads": 1, "key_size": 128, "value_size": 128, "silu_gate": True},
    "largest": {"key_heads": 1, "members": 1, "key_size": 256, "value_size": 256, "n_taps": 64},
    "no_convolution": {"per_channel": True, "members": 1, "key_size": 48, "value_size": 80, "n_taps": 1},
}


@pytest.fixture(params=[delta_rule, decaying_sum])
def recurrence(request, sketch):
    return request.param(sketch, 100, **({"key_heads": 1} if request.param is delta_rule else {}))


@pytest.mark.parametrize("form", FORMS)
def test_delta_rule(backend, sketch, form):
    sizes = [18, 1, 3] if backend.emulated else [70, 1, 1, 5, 17]
    program, results = delta_rule(sketch, sum(sizes), **FORMS[form])
    assert_close(backend.run(program, chunked(range(sum(sizes)), sizes)), results(range(sum(sizes))), TOLERANCE)


@pytest.mark.parametrize("width", [1, 75, 300])
def test_decaying_sum(backend, sketch, width):
    program, results = decaying_sum(sketch, 90, width)
    assert_close(backend.run(program, chunked(range(90), [60, 1, 4, 25])), results(range(90)), TOLERANCE)


def step(tokens, first, end, *legs, outputs=None):
    return Span(
        tokens[first:end], first, range(40), end - first if outputs is None else outputs, [Leg(*leg) for leg in legs]
    )


def test_a_slot_resumes_at_any_loose_position(backend, sketch, recurrence):
    program, _ = recurrence
    tokens, junk = list(range(100)), [7] * 100
    expected = backend.run(program, chunked(tokens, [80]))
    prompt = step(tokens, 0, 70, (35, 0, 0, 0, 3), (35, 0, 1, 3, 38))
    resumed = [
        step(tokens, at, at + 2, (2, slot, 2, settled, at + 1))
        for at, slot, settled in [(3, 0, 3), (35, 0, 3), (38, 1, 38), (51, 1, 38), (70, 1, 38)]
    ]
    # A rejected draft in place, and then a slot that takes over loose rows and settles nothing.
    rest = [
        step(junk, 72, 75, (3, 2, 2, 71, 71), outputs=0),
        step(tokens, 72, 73, (1, 2, 3, 71, 71)),
        step(tokens, 73, 80, (7, 3, 3, 71, 80)),
    ]
    spans = [prompt, *resumed, *rest]
    wanted = [expected[span.position :][: span.outputs] for span in spans]
    assert_same_bits(backend.run(program, [[span] for span in spans], threads=3), np.vstack(wanted))


def test_sequences_share_a_step_and_a_source(backend, sketch, recurrence):
    program, results = recurrence
    first, second = list(range(60)), [*range(20), *range(99, 59, -1)]
    steps = [[step(first, 0, 20, (20, 0, 0, 0, 10), outputs=0)]]
    for end in 22, 50:
        forks = [step(tokens, 20, end, (end - 20, 0, slot, 10, 21)) for slot, tokens in enumerate([first, second], 1)]
        steps.append([span._replace(pages=[slot]) for slot, span in enumerate(forks)])
    expected = [results(tokens)[20:end] for end in (22, 50) for tokens in (first, second)]
    assert_close(backend.run(program, steps), np.vstack(expected), TOLERANCE)


def test_legs_cross_tiles(backend, sketch):
    program, _ = decaying_sum(sketch, 100) if backend.gpu else delta_rule(sketch, 100)
    tile = 2048 if backend.gpu else 512
    tokens = sketch.random.integers(100, size=tile + 60).tolist()
    expected = backend.run(program, chunked(tokens, [tile - 100, 160]))
    for settled in tile - 12, tile, tile + 7:
        steps = [
            [step(tokens, 0, tile + 40, (tile + 20, 0, 0, 0, settled), (20, 0, 1, settled, tile + 30))],
            [step(tokens, tile + 10, tile + 60, (50, 0, 2, settled, tile + 60))],
        ]
        assert_same_bits(backend.run(program, steps), np.vstack([expected[: tile + 40], expected[tile + 10 :]]))


def test_a_saved_slot_resumes_and_holds_nothing_that_was_taken_back(backend, sketch, recurrence):
    program, _ = recurrence
    tokens, saved = list(range(60)), []
    later = [step(tokens, 30, 60, (30, 5, 6, 20, 60))]
    for history in tokens, tokens[:30] + [9] * 30:
        with backend.open(program, [later, [prompt := step(history, 0, 45, (45, 0, 0, 0, 20))]]) as runtime:
            runtime.step([prompt])
            saved.append(runtime.read_slot(0, 20, 30))
    assert saved[0] == saved[1]
    with backend.open(program, [later]) as runtime:
        runtime.write_slot(5, saved[0])
        assert_same_bits(run_steps(runtime, [later]), backend.run(program, chunked(tokens, [60]))[30:])


@pytest.mark.parametrize(
    ("legs", "problem"),
    [
        ([(39, 0, 1, 40, 70)], "do not cover"),
        ([(41, 0, 1, 40, 80)], "within one sequence"),
        ([(40, 0, 64, 40, 80)], "slot 64 is outside"),
        ([(40, -1, 0, 40, 80)], "slot -1 is outside"),
        ([(40, 0, 1, 41, 80)], "loose rows"),
        ([(40, 0, 1, 39 - LOOSE_ROWS, 80)], "loose rows"),
        ([(40, 0, 1, 40, 79 - LOOSE_ROWS)], "loose rows"),
        ([(10, 0, 1, 40, 50), (30, 1, 2, 50, 80)], "short leg"),
    ],
)
def test_impossible_legs_are_refused(sketch, legs, problem):
    program, _ = decaying_sum(sketch, 100)
    with pytest.raises(NoriaError, match=problem):
        Backend().run(program, [[step(range(100), 40, 80, *legs)]])


@pytest.mark.parametrize(("slots", "problem"), [((2, 1), "would write slot 1"), ((1, 2), "while another writes")])
def test_sequences_cannot_clash_in_a_slot(sketch, slots, problem):
    program, _ = decaying_sum(sketch, 100)
    with pytest.raises(NoriaError, match=problem):
        Backend().run(
            program, [[Span([1], 5, [0], 1, [Leg(1, 0, 1, 5, 6)]), Span([1], 5, [1], 1, [Leg(1, *slots, 5, 6)])]]
        )


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"key_size": 24}, "multiple of 16"),
        ({"members": 3}, "fixed state of"),
        ({"keys": HeadColumns(120, 16)}, "reads columns"),
        ({"values": HeadColumns(0, 2**31 - 1)}, "reads columns"),
        ({"per_channel": True}, "reads columns"),
        ({"fixed_state": None}, "lacks its fixed state"),
    ],
)
def test_impossible_rules_are_refused(sketch, change, problem):
    program, _ = delta_rule(sketch, 4)
    ops = [replace(op, **change) if isinstance(op, DeltaRule) else op for op in program.ops]
    with pytest.raises(NoriaError, match=problem):
        Backend().run(replace(program, ops=ops), chunked([0], [1]))
