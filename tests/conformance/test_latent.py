"""Latent attention, grouped products and hyper-connections against the reference."""

from dataclasses import replace

import numpy as np
import pytest

from conformance.harness import Backend, assert_close, assert_same_bits, chunked, first_rows
from conformance.latent_reference import LatentReference
from noria.engine.latent_ops import Entries, Grouped, Index, Latent, Store, Streams
from noria.engine.program import Buffer, FixedState
from noria.engine.runtime import Span
from noria.engine.synthetic import rope_frequencies
from noria.errors import NoriaError

TOKENS = 97


def noise(sketch, width, spread=1.0):
    return sketch.feed(sketch.random.normal(0, spread, (TOKENS, width)))


def steps_of(sketch, sizes):
    return chunked(sketch.random.integers(0, TOKENS, sum(sizes)).tolist(), sizes)


def check(backend, sketch, steps, tolerance=3e-3):
    """An entry that rounds to the other half moves a result by up to a thousandth."""
    reference = LatentReference(sketch.program())
    assert_close(backend.run(sketch.program(), steps), np.vstack([reference.step(step) for step in steps]), tolerance)


def add_store(sketch, size, ratio=1, pools=1, normed=None, stored=True):
    width = 2 * pools * size if ratio > 1 else size
    store = Store(
        input=noise(sketch, width),
        output=Buffer("entry", size),
        state=Entries.of("entries", size, ratio) if stored else None,
        fixed_state=FixedState("pool", 0, width, pools * ratio - 1) if ratio > 1 else None,
        gate_biases=sketch.bias(ratio * pools * size) if ratio > 1 else None,
        norm=sketch.norm(normed or size),
        rope_frequencies=rope_frequencies(16),
    )
    sketch.add(store)
    return store


def add_latent(sketch, heads, size, value_size, **options):
    output, queries = Buffer("mixed", heads * value_size), noise(sketch, heads * size)
    shape = {"heads": heads, "rope_frequencies": rope_frequencies(16), "scale": 2 * size**-0.5}
    sketch.add(Latent(input=queries, output=output, **shape, **options))


def add_plain_latent(sketch, heads, size):
    state = add_store(sketch, size, normed=size - 16).state
    add_latent(sketch, heads, size, size - 16, state=state, rope_magnitude=1.2)


def add_index(sketch, heads, wanted, size=32):
    state, weights = add_store(sketch, size, ratio=4, pools=2).state, noise(sketch, heads)
    queries, output = noise(sketch, heads * size), Buffer("chosen", wanted)
    return sketch.add(
        Index(input=queries, output=output, state=state, head_weights=weights, rope_frequencies=rope_frequencies(16))
    )


def add_compressed(sketch, heads, ratio, window, wanted=None, size=48):
    add_latent(
        sketch,
        heads,
        size,
        size,
        recent=add_store(sketch, size, stored=False).output,
        fixed_state=FixedState("window", 0, size, window - 1),
        state=add_store(sketch, size, ratio, 2 if ratio == 4 else 1).state if ratio else None,
        chosen=wanted and add_index(sketch, 12, wanted),
        sinks=sketch.exact(sketch.random.normal(2, 2, heads)),
        query_norm=sketch.norm(size),
    )


@pytest.mark.parametrize(("heads", "size"), [(1, 32), (5, 576), (20, 80), (67, 48)])
def test_a_latent_cache(backend, sketch, heads, size):
    add_plain_latent(sketch, heads, size)
    check(backend, sketch, steps_of(sketch, [18 if heads > 5 else 66, 1, 2] if backend.emulated else [1, 200, 1, 7]))


@pytest.mark.parametrize(("ratio", "pools"), [(4, 2), (4, 1), (7, 2), (128, 1)])
def test_pooled_entries(backend, sketch, ratio, pools):
    add_store(sketch, 32, ratio, pools)
    check(backend, sketch, steps_of(sketch, [3, 1, 1, 120, 2, 1, 140]), 1e-3)


@pytest.mark.parametrize(("ratio", "window", "wanted"), [(0, 1, None), (0, 20, None), (128, 9, None), (4, 9, 5)])
def test_a_window_with_entries(backend, sketch, ratio, window, wanted):
    add_compressed(sketch, 2 if backend.emulated else 34, ratio, window, wanted)
    check(
        backend,
        sketch,
        steps_of(sketch, [2, 126 if ratio == 128 else 40, 1, 3] if backend.emulated else [2, 250, 1, 30]),
    )


@pytest.mark.parametrize("heads", [3, 40])
def test_the_indexer_chooses_the_best_entries(backend, sketch, heads):
    """Three heads often all score nothing, and such ties go to the earlier entry."""
    add_index(sketch, heads, wanted=9)
    steps = steps_of(sketch, [70, 1, 4] if backend.emulated else [300, 1, 4])
    reference, found = LatentReference(sketch.program()), backend.run(sketch.program(), steps).view(np.int32)
    expected, margins = map(
        np.concatenate, zip(*[(reference.step(step), reference.margins) for step in steps], strict=True)
    )
    clear = (margins > 0.01) | (margins == 0)
    assert clear.mean() > 0.9
    np.testing.assert_array_equal(found[clear], expected[clear])


@pytest.mark.parametrize("kind", ["plain", "compressed"])
def test_steps_threads_and_neighbours_change_nothing(backend, sketch, kind):
    add_plain_latent(sketch, 3, 32) if kind == "plain" else add_compressed(sketch, 3, 4, 100, wanted=20)
    start = 40 if backend.gpu else 4100  # past a tile, an indexer's task and the shortest chunks
    tokens, pages = sketch.random.integers(0, TOKENS, start + 6).tolist(), range(1, start // 64 + 2)
    expected = backend.run(sketch.program(), chunked(tokens, [start, 6], pages), threads=1)
    steps = chunked(tokens, [start, 1, 2, 3] if backend.gpu else [700, 13, start - 713, 1, 2, 3], pages)
    steps[-1].append(Span([5, 6], 0, [0], 0))
    assert_same_bits(backend.run(sketch.program(), steps, threads=3), expected)


def test_a_long_context(sketch):
    add_plain_latent(sketch, 2, 32)
    [[prompt], last] = steps_of(sketch, [3500, 2])
    reference = LatentReference(sketch.program())
    reference.latent = lambda op, x: np.zeros((len(x), op.output.width))
    reference.step([prompt])
    del reference.latent
    assert_close(Backend().run(sketch.program(), [[prompt], last])[-2:], reference.step(last), 3e-3)


@pytest.mark.parametrize(
    ("type_name", "groups", "columns", "rest"), [("Q8_0", 5, 64, 32), ("F16", 37, 24, 0), ("Q4_K", 2, 256, 0)]
)
def test_grouped_products(backend, sketch, type_name, groups, columns, rest):
    fed = sketch.feed(np.hstack([sketch.lossless(21, columns + rest) for _ in range(groups)]))
    stack = sketch.matrix(type_name, columns, 20, groups)
    sketch.add(Grouped(input=fed, output=Buffer("result", groups * (20 + rest)), stack=stack, scale=0.5))
    for count in (1, 3, 21):
        check(backend, sketch, [first_rows(count)], backend.tolerance(count))


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("stage", ["copy", "spread", "collapse"])
def test_streams(backend, sketch, count, stage):
    width, n_mixes = 70, count * (count + 2)
    rule = {"count": count, "rounds": 3, "epsilon": 1e-3}
    if stage != "copy":
        rule |= {
            "mixes": noise(sketch, n_mixes, 3),
            "bases": sketch.bias(n_mixes),
            "scales": sketch.exact(np.array([0.5, 2, 1])),
        }
    single, streams = noise(sketch, width), noise(sketch, count * width)
    ends = {"input": streams, "output": single} if stage == "collapse" else {"input": single, "output": streams}
    sketch.add(Streams(collapse=stage == "collapse", **ends, **rule))
    check(backend, sketch, [first_rows(1), first_rows(18)], 1e-4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"heads": 5}, "heads"),
        ({"recent": None}, "window"),
        ({"state": Entries.of("unfilled", 48, 4)}, "nothing has filled"),
        ({"rope_frequencies": rope_frequencies(64)}, "rotates"),
        ({"fixed_state": FixedState("window", 0, 32, 8)}, "window"),
    ],
)
def test_an_impossible_latent_is_refused(sketch, change, cause):
    add_compressed(sketch, 3, 4, 9, wanted=5)
    sketch.ops[-1] = replace(sketch.ops[-1], **change)
    with pytest.raises(NoriaError, match=cause):
        Backend().run(sketch.program(), [first_rows(1)])
