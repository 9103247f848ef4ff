"""Rotary positions, paged state and attention against the reference."""

from dataclasses import replace

import numpy as np
import pytest

from conformance.harness import assert_close, assert_same_bits, chunked, run_steps
from conformance.reference import Reference
from noria.engine.program import F16, PAGE_POSITIONS, Q8_0, Attention, Buffer, RopeStyle, Select, State, Supply, Weight
from noria.engine.runtime import Span
from noria.engine.synthetic import rope_frequencies
from noria.engine.window import Window

# Keys and values are stored in half precision, and queries and probabilities may be rounded to it.
TOLERANCE = 0.015


def attention_program(
    sketch, n_tokens, heads, kv_heads, head_size, *, rotated=None, sharpness=2.0, types=(), **options
):
    """Scores vary enough that a few positions carry each head, so one wrong position shows."""
    supplied = kv_heads if options.get("supply") == Supply.KEYS else 2 * kv_heads
    rows = sketch.random.normal(size=(n_tokens, (heads * (1 + options.get("gated", 0)) + supplied) * head_size))
    sketch.add(
        Attention(
            input=sketch.feed(rows),
            output=Buffer("attended", heads * head_size),
            state=State("kv", kv_heads, head_size, *types),
            heads=heads,
            rope_frequencies=rope_frequencies(rotated or head_size),
            scale=sharpness * head_size**-0.5,
            **{"rope_style": RopeStyle.HALVES} | options,
        )
    )
    return sketch.program()


def check(backend, program, steps, tolerance=TOLERANCE, **settings):
    reference = Reference(program)
    assert_close(
        backend.run(program, steps, **settings), np.vstack([reference.step(step) for step in steps]), tolerance
    )


@pytest.mark.parametrize("head_size", [8, 16, 24, 40, 64, 80, 96, 128, 256, 320, 512])
@pytest.mark.parametrize("style", RopeStyle, ids=lambda style: style.name.lower())
def test_head_sizes(backend, sketch, head_size, style):
    program = attention_program(sketch, 72, 4, 2, head_size, rope_style=style)
    check(backend, program, chunked(range(72), [1, 1, 60, 1, 1, 1, 7]))


@pytest.mark.parametrize(
    ("group", "kv_heads"), [(1, 3), (2, 1), (3, 3), (4, 2), (5, 1), (7, 2), (8, 1), (12, 1), (16, 2)]
)
def test_query_groups(backend, sketch, group, kv_heads):
    program = attention_program(sketch, 76, group * kv_heads, kv_heads, 64)
    check(backend, program, chunked(range(76), [19, 51, 1, 5]))


@pytest.mark.parametrize(("head_size", "rotated"), [(64, 32), (80, 20), (128, 2), (96, 90)])
@pytest.mark.parametrize("style", RopeStyle, ids=lambda style: style.name.lower())
def test_partial_rotation_with_a_magnitude(backend, sketch, head_size, rotated, style):
    program = attention_program(sketch, 30, 2, 1, head_size, rotated=rotated, rope_style=style, rope_magnitude=1.2)
    check(backend, program, chunked(range(30), [25, 1, 4]))


@pytest.mark.parametrize("head_size", [24, 128])
@pytest.mark.parametrize("norms", [["query_norm"], ["key_norm"], ["query_norm", "key_norm"]], ids="+".join)
def test_head_norms(backend, sketch, head_size, norms):
    options = {name: sketch.norm(head_size, epsilon=0.3) for name in norms}
    check(backend, attention_program(sketch, 30, 4, 2, head_size, **options), chunked(range(30), [25, 1, 4]))


def test_long_context_on_scattered_pages(backend, sketch):
    program = attention_program(sketch, 700, 2, 1, 64)
    pages = sketch.random.permutation(40)[:11].tolist()
    check(backend, program, chunked(range(700), [601, 1, 38, 1, 16, 17, 26], pages))


def test_far_positions(backend, sketch):
    """One page, named over and over, stands for a long history."""
    program = attention_program(sketch, 64, 2, 1, 64, sharpness=4)
    history = [0] * 130
    steps = chunked(range(64), [64]) + chunked(range(25), [1, 20, 4], [*history, 1], len(history) * PAGE_POSITIONS)
    check(backend, program, steps, 3 * TOLERANCE)


@pytest.mark.parametrize("sharpness", [0.01, 60])
def test_flat_and_overflowing_scores(backend, sketch, sharpness):
    """Scores in the hundreds overflow exp unless the maximum is taken out first."""
    program = attention_program(sketch, 140, 2, 1, 64, sharpness=sharpness)
    check(backend, program, chunked(range(140), [135, 1, 4]), max(TOLERANCE, sharpness / 300))


def test_sequences_side_by_side(backend, sketch):
    program = attention_program(sketch, 100, 6, 2, 32)
    tables = [[9, 2, 5], [0, 7, 1], [3, 8, 4], [6, 11, 10]]
    positions, steps = [0] * len(tables), []
    for counts in (
        [70, 3, 0, 1],
        [1, 1, 1, 1],
        [0, 60, 2, 64],
        [1, 1, 1, 1],
        [5, 0, 1, 9],
        [1, 0, 0, 1],
        [60, 1, 1, 0],
    ):
        steps.append([])
        for sequence in sketch.random.permutation(np.flatnonzero(counts)):
            count, tokens = counts[sequence], sketch.random.integers(0, 100, counts[sequence]).tolist()
            steps[-1].append(Span(tokens, positions[sequence], tables[sequence], count))
            positions[sequence] += count
    check(backend, program, steps)


def test_many_sequences_decode_on_a_shared_page(backend, sketch):
    program = attention_program(sketch, 100, 4, 2, 64)
    decodes = [[Span([64 + n + at], 64 + at, [0, 1 + n]) for n in range(21)] for at in range(2)]
    check(backend, program, chunked(range(64), [64]) + decodes)


@pytest.mark.parametrize("window", [1, 5, 16, 64, 100, 270])
def test_windows(backend, sketch, window):
    program = attention_program(sketch, 560, 2, 1, 32, window=window)
    check(backend, program, chunked(range(560), [3, 1, 250, 1, 1, 1, 270, 1, 16, 16]))


def extras(sketch, name, heads, size):
    return {
        "sinks": {"sinks": Weight.vector("sinks", [-50, 90, *sketch.random.normal(3, 2, heads - 2)])},
        "cap": {"score_cap": 1.5},
        "gated": {"gated": True},
        "exclusive": {"exclusive": True},
        "gated and exclusive": {"gated": True, "exclusive": True},
        "value norm": {"value_norm": sketch.norm(size, epsilon=0.3)},
        "keys as values": {"supply": Supply.KEYS, "key_norm": sketch.norm(size), "value_norm": sketch.norm(size)},
    }[name]


EXTRAS = ["sinks", "cap", "gated", "exclusive", "gated and exclusive", "value norm", "keys as values"]


@pytest.mark.parametrize("size", [24, 288])
@pytest.mark.parametrize("name", EXTRAS)
def test_extras(backend, sketch, name, size):
    """From the second position on: at the first, exclusive attention leaves only rounding errors."""
    program = attention_program(sketch, 40, 4, 2, size, **extras(sketch, name, 4, size))
    check(backend, program, [[Span(range(30), 0, [0], 28)], *chunked(range(30, 40), [1, 1, 8], position=30)])


@pytest.mark.parametrize("name", EXTRAS)
def test_extras_in_a_window_give_one_answer(backend, sketch, name):
    program = attention_program(sketch, 300, 3, 1, 32, window=40, **extras(sketch, name, 3, 32))
    start = chunked(range(250), [250])
    expected = backend.run(program, start + chunked(range(250, 300), [1] * 50, position=250), threads=1)
    sizes = [16, 16, 16, 2] if backend.gpu else [3, 47]
    assert_same_bits(backend.run(program, start + chunked(range(250, 300), sizes, position=250), threads=3), expected)


@pytest.mark.parametrize("outputs_only", [False, True])
def test_a_later_operation_reads_the_state(backend, sketch, outputs_only):
    attention_program(sketch, 100, 4, 2, 64, window=50)
    first = sketch.ops[-1]
    queries = first.output
    if outputs_only:
        queries = sketch.add(Select(input=queries, output=Buffer("selected", queries.width, True)))
    sketch.add(replace(first, input=queries, output=replace(queries), supply=Supply.NOTHING, scale=0.4))
    steps = [[Span(range(70), 0, [0, 1], 20), Span(range(9), 0, [2], 2)], [Span([70], 70, [0, 1])]]
    steps += [[Span([9, 10], 9, [2], 0), Span(range(71, 75), 71, [0, 1], 3)]]
    check(backend, sketch.program(), steps, 2 * TOLERANCE)


@pytest.mark.parametrize("size", [32, 96, 128, 512])
@pytest.mark.parametrize("types", [(Q8_0, Q8_0), (Q8_0, F16), (F16, Q8_0)], ids=["both", "keys", "values"])
def test_bytes(backend, sketch, types, size):
    """A value that lies between two steps may round either way."""
    program = attention_program(sketch, 100, 4, 2, size, types=types, window=80)
    check(backend, program, chunked(range(100), [1, 1, 60, 1, 1, 1, 7, 27, 1]), 4 * TOLERANCE)


@pytest.mark.parametrize(("size", "kept", "own_window"), [(64, 64, 0), (32, 0, 0), (128, 128, 200), (512, 64, 30)])
def test_a_rolling_window(backend, sketch, size, kept, own_window):
    program = attention_program(sketch, 420, 2, 1, size, window=own_window)
    window = Window(256, slides=True, kept=kept)
    steps = [[span._replace(window=window)] for [span] in chunked(range(420), [250, 1, 9, 1, 150, 1, 8])]
    check(backend, program, steps, rolling=True, max_sequences=4)


def test_a_rolling_window_is_as_exact_after_millions_of_positions(backend, sketch):
    """Once the window holds only its own keys, a text scores alike wherever it lies."""
    program, window = attention_program(sketch, 256, 2, 1, 64), Window(192, slides=True)

    def last_rows(start):
        pages = [0, *[1] * (start // PAGE_POSITIONS - 1), 2, 3, 4]
        steps = [[Span(range(64), 0, [0], 0)], [Span(range(64), 64, [0, 1], 0)]]
        steps += [[Span(range(64, 256), start, pages, 60, window=window)]]
        return backend.run(program, steps, rolling=True, max_sequences=3, max_pages=5)

    assert_close(last_rows(1 << 24), last_rows(256), TOLERANCE)


@pytest.mark.parametrize("types", [(F16, F16), (Q8_0, Q8_0)], ids=["halves", "bytes"])
def test_what_a_page_held_before_does_not_matter(backend, sketch, types):
    program = attention_program(sketch, 70, 4, 2, 64, types=types, window=20)
    steps = chunked(range(70), [1, 3, 30, 31, 1, 4])
    with backend.open(program, steps) as runtime:
        for page in range(2):
            runtime.write_page(page, b"\xff" * runtime.page_bytes)  # NaN in every float format
        assert_same_bits(run_steps(runtime, steps), backend.run(program, steps))
