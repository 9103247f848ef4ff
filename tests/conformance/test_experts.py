"""Routing and experts against the reference."""

from dataclasses import replace

import numpy as np
import pytest

from conformance.harness import assert_close, first_rows, row_errors, run_steps
from conformance.reference import Reference
from noria.engine.program import Buffer, Embed, Experts, Gate, Route
from noria.engine.synthetic import FLOAT_TYPES, TYPES, block_values


def routings(backend, sketch, row_counts):
    """For each step: the indexes and shares found, the reference's, and its router logits."""
    program, route = sketch.program(), sketch.ops[-1]
    reference, steps = Reference(program), [first_rows(count) for count in row_counts]
    with backend.open(program, steps) as runtime:
        for step in steps:
            indexes, shares = np.hsplit(run_steps(runtime, [step]), 2)
            expected = np.hsplit(reference.step(step), 2)
            scores = reference.product(route.router, reference.normalize(route.norm, reference.buffers[route.input]))
            yield indexes.view(np.int32), shares, *expected, scores


def add_route(sketch, fed, router, used, norm=None, normalize=True):
    output = Buffer("routing", 2 * used)
    return sketch.add(Route(input=fed, output=output, norm=norm, router=router, used=used, normalize=normalize))


@pytest.mark.parametrize(
    ("type_name", "count", "used"),
    [("F32", 2, 1), ("F32", 8, 2), ("F32", 5, 5), ("F32", 61, 6), ("F32", 128, 8), ("F32", 515, 32)]
    + [(type_name, 32, 8) for type_name in ("F16", "BF16", "Q8_0", "Q4_K")],
)
@pytest.mark.parametrize("normalize", [False, True], ids=["raw", "normalized"])
def test_routing(backend, sketch, type_name, count, used, normalize):
    columns = 203 if type_name in FLOAT_TYPES else 256
    norm = sketch.norm(columns)
    fed = sketch.feed(sketch.lossless(37, columns, norm))
    add_route(sketch, fed, sketch.matrix(type_name, columns, count), used, norm, normalize)
    for indexes, shares, expected_indexes, expected_shares, scores in routings(backend, sketch, [1, 5, 37]):
        tolerance = backend.tolerance(len(scores))
        ranked = np.sort(scores, axis=1)
        clear = ranked[:, -used] - (ranked[:, -used - 1] if used < count else -np.inf) > tolerance
        assert clear.mean() > 0.5
        np.testing.assert_array_equal(indexes[clear], expected_indexes[clear])
        np.testing.assert_allclose(shares[clear], expected_shares[clear], rtol=tolerance)


@pytest.mark.parametrize("size", [1, 150], ids=["small", "overflowing"])
def test_ties_go_to_the_lower_index(backend, sketch, size):
    scores = size * sketch.random.integers(-3, 3, (20, 96))
    scores[0] = 0
    add_route(sketch, sketch.feed(scores), sketch.exact(np.eye(96)), used=6)
    for indexes, shares, expected_indexes, expected_shares, _ in routings(backend, sketch, [3, 20]):
        np.testing.assert_array_equal(indexes, expected_indexes)
        np.testing.assert_allclose(shares, expected_shares, rtol=1e-5)


def add_experts(sketch, rows, types, width, size, count, used, *, in_place=True, normed=True, skew=0, **options):
    """Routing comes from a table of well-separated scores, so that every back end picks the same experts."""
    scores = sketch.random.permuted(np.tile(np.arange(count) / 16, (rows, 1)), axis=1)
    scores[:, count // 2] += skew
    routing = add_route(sketch, sketch.feed(scores), sketch.exact(np.eye(count)), used)
    norm = sketch.norm(width) if normed else None
    # Where a norm restores their size, small inputs keep the residual from hiding the experts' errors.
    fed = sketch.feed(sketch.lossless(rows, width, norm) / (8 if normed else 1))
    sketch.add(
        Experts(
            input=fed,
            output=fed if in_place else sketch.feed(sketch.random.normal(0, 0.1, (rows, width))),
            norm=norm,
            routing=routing,
            gate=sketch.matrix(types[0], width, size, count),
            up=sketch.matrix(types[1], width, size, count),
            down=sketch.matrix(types[2], size, width, count),
            **{"activation": Gate.SILU} | options,
        )
    )


def check(backend, sketch, row_counts):
    """The gated values cannot be chosen to survive int8, so a row must match one of the ways to round them.
    What is left is the odd value that rounds the other way."""
    program, steps = sketch.program(), [first_rows(count) for count in row_counts]
    groups = [32, None] if backend.gpu else [256]
    candidates = [Reference(program, group).step(first_rows(max(row_counts))) for group in groups]
    with backend.open(program, steps) as runtime:
        for count, step in zip(row_counts, steps, strict=True):
            found = run_steps(runtime, [step])
            errors = np.min([row_errors(found, expected[:count]) for expected in candidates], axis=0)
            assert errors.max() < 0.03, f"rows {np.flatnonzero(errors >= 0.03).tolist()} of {count} are wrong"
            assert count < 5 or np.median(errors) < 4 * backend.tolerance(count)


@pytest.mark.parametrize("type_name", TYPES)
def test_experts_of_each_type(backend, sketch, type_name):
    width, size = {1: (75, 41), 32: (160, 96), 64: (192, 64), 256: (256, 256)}[block_values(type_name)]
    counts = [1, 5, 23] if backend.emulated else [1, 2, 5, 16, 17, 90]
    add_experts(sketch, max(counts), [type_name] * 3, width, size, count=5, used=2)
    check(backend, sketch, counts)


@pytest.mark.parametrize(
    ("types", "width", "size"),
    [(("Q4_K", "Q4_K", "Q6_K"), 256, 512), (("Q4_K", "Q5_K", "Q5_0"), 512, 96), (("Q8_0", "F16", "Q4_K"), 96, 256)],
    ids=["k-quants", "k-then-32", "mixed"],
)
def test_experts_of_mixed_types(backend, sketch, types, width, size):
    add_experts(sketch, 19, types, width, size, count=3, used=2)
    check(backend, sketch, [1, 6, 19])


@pytest.mark.parametrize(("count", "used"), [(1, 1), (4, 4), (128, 8), (259, 32)])
def test_few_and_many_experts(backend, sketch, count, used):
    add_experts(sketch, 21, ["Q8_0"] * 3, 64, 32, count, used)
    check(backend, sketch, [1, 7, 21])


def test_one_expert_takes_every_row_of_a_long_step(backend, sketch):
    rows = 150 if backend.emulated else 600
    add_experts(sketch, rows, ["Q4_0"] * 3, 64, 64, count=9, used=2, skew=1)
    check(backend, sketch, [rows])


def test_gelu_and_scale_into_another_buffer_without_a_norm(backend, sketch):
    options = {"in_place": False, "normed": False, "activation": Gate.GELU, "scale": 0.22}
    add_experts(sketch, 21, ["Q8_0"] * 3, 96, 64, count=6, used=3, **options)
    check(backend, sketch, [1, 7, 21])


def test_shares_of_the_experts_add_up_to_all_of_them(backend, sketch):
    add_experts(sketch, 21, ["Q8_0"] * 3, 64, 32, count=6, used=2)
    whole, steps = sketch.ops[-1], [first_rows(count) for count in (1, 7, 21)]
    expected, found = backend.run(sketch.program(), steps), 0
    for first, count in [(0, 1), (1, 3), (4, 2)]:
        stacks = {}
        for name in ("gate", "up", "down"):
            stack = getattr(whole, name)
            each = stack.size // stack.experts
            stacks[name] = replace(stack, offset=stack.offset + first * each, size=count * each, experts=count)
        sketch.ops[-1] = replace(whole, first_expert=first, replace=first > 0, summed=True, **stacks)
        found = found + backend.run(sketch.program(), steps)
    assert_close(found, expected, 1e-5)


def test_a_share_of_the_embedding_gives_zeros_for_earlier_tokens(backend, sketch):
    rows = sketch.random.integers(1, 9, (20, 40))
    sketch.add(Embed(output=sketch.feed(rows), table=sketch.exact(rows), first_token=5, summed=True))
    expected = np.vstack([np.zeros((5, 40)), rows[:15]])
    np.testing.assert_array_equal(backend.run(sketch.program(), [first_rows(20)]), expected)
