"""Routing and experts against the reference."""

from dataclasses import replace

import numpy as np
import pytest

from conformance.harness import assert_close, assert_same_bits, first_rows, row_errors, run_steps
from conformance.reference import Reference
from noria.engine.program import Buffer, Embed, Experts, Gate, Matmul, Route, Scoring, Select, Weight
from noria.engine.runtime import LoadMode, Span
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


def add_route(sketch, fed, router, used, norm=None, normalize=True, **rule):
    output = Buffer("routing", 2 * used)
    return sketch.add(Route(input=fed, output=output, norm=norm, router=router, used=used, normalize=normalize, **rule))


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


RULES = {
    "softmax-groups": {"groups": 8, "used_groups": 3, "normalize": False},
    "softmax-biases": {"bias": 1, "selection_bias": 0.02},
    "sigmoid": {"scoring": Scoring.SIGMOID, "normalize": False},
    "sigmoid-groups": {"scoring": Scoring.SIGMOID, "selection_bias": 1, "groups": 4, "used_groups": 2, "judged_by": 2},
    "sqrt-softplus": {"scoring": Scoring.SQRT_SOFTPLUS, "bias": 20, "selection_bias": 1},
    "router-bias": {"bias": 1},
}


@pytest.mark.parametrize("rule", RULES)
def test_rules_of_routing(backend, sketch, rule):
    count, options = 72, dict(RULES[rule])
    for name in options.keys() & {"bias", "selection_bias"}:
        options[name] = sketch.exact(sketch.random.normal(0, options[name], count))
    scores = sketch.random.permuted(np.tile(np.arange(count) / 16 - 3, (37, 1)), axis=1)
    add_route(sketch, sketch.feed(scores), sketch.exact(np.eye(count)), used=6, **options)
    for indexes, shares, expected_indexes, expected_shares, _ in routings(backend, sketch, [2, 37]):
        np.testing.assert_array_equal(indexes, expected_indexes)
        np.testing.assert_allclose(shares, expected_shares, rtol=1e-4, atol=1e-12)


@pytest.mark.parametrize("outputs_only", [False, True])
def test_a_table_routes_by_the_token(backend, sketch, outputs_only):
    listed = sketch.random.integers(0, 8, (30, 3), np.int32)  # some tokens name an expert twice
    table = Weight("table", 0, listed.size, 1, 1, listed.nbytes, values=listed.tobytes())
    fed = sketch.feed(sketch.random.integers(-32, 32, (30, 8)) / 16)
    if outputs_only:
        fed = sketch.add(Select(input=fed, output=Buffer("kept", 8, True)))
    router, output = sketch.exact(np.eye(8)), Buffer("routing", 6, outputs_only)
    sketch.add(Route(input=fed, output=output, router=router, used=3, normalize=True, table=table))
    step = [Span(range(29, 9, -1), 0, [0], 5), Span([3, 4, 7], 0, [1], 2)]
    indexes, shares = np.hsplit(backend.run(sketch.program(), [step]), 2)
    np.testing.assert_array_equal(indexes.view(np.int32), np.sort(listed[[14, 13, 12, 11, 10, 4, 7]]))
    np.testing.assert_allclose(shares, Reference(sketch.program()).step(step)[:, 3:], rtol=1e-4)


def add_vectors(sketch):
    """Gives the last operation's matrices biases and factors."""
    op = sketch.ops[-1]
    stacks = op.weights if isinstance(op, Matmul) else (op.gate, op.up, op.down)
    biases = tuple(sketch.bias(stack.experts * stack.rows) for stack in stacks)
    factors = tuple(sketch.exact(sketch.random.uniform(0.3, 3, stack.experts)) for stack in stacks)
    sketch.ops[-1] = replace(op, biases=biases, factors=factors)


@pytest.mark.parametrize("gate", [Gate.NONE, Gate.SILU, Gate.SHIFTED_SILU])
def test_a_matmul_with_factors_and_a_limit(backend, sketch, gate):
    weights = (sketch.matrix("Q8_0", 64, 40), sketch.matrix("Q8_0", 64, 40))
    output = Buffer("result", 40 if gate else 80)
    sketch.add(Matmul(input=sketch.feed(sketch.lossless(21, 64)), output=output, weights=weights, gate=gate, limit=1.5))
    add_vectors(sketch)
    check(backend, sketch, [1, 7, 21])


def test_a_matmul_weighed_by_a_routing(backend, sketch):
    fed = sketch.feed(sketch.lossless(21, 64))
    routing = add_route(sketch, fed, sketch.matrix("F32", 64, 1), 1, normalize=False, scoring=Scoring.SIGMOID)
    sketch.add(
        Matmul(input=fed, output=Buffer("result", 40), weights=(sketch.matrix("Q8_0", 64, 40),), routing=routing)
    )
    check(backend, sketch, [1, 7, 21])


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


@pytest.mark.parametrize("activation", [Gate.SILU, Gate.SHIFTED_SILU])
def test_each_expert_has_its_own_biases_and_factors(backend, sketch, activation):
    add_experts(sketch, 21, ["Q8_0"] * 3, 96, 64, count=6, used=3, activation=activation, limit=1.5)
    add_vectors(sketch)
    sketch.ops[-1] = replace(sketch.ops[-1], output=Buffer("fresh", 96), replace=True)
    check(backend, sketch, [1, 7, 21])


@pytest.mark.parametrize("load_mode", LoadMode)
def test_gates_and_ups_may_alternate_in_one_stack(backend, sketch, load_mode):
    add_experts(sketch, 21, ["Q8_0"] * 3, 256, 32, count=6, used=2)
    op, steps = sketch.ops[-1], [first_rows(count) for count in (1, 21)]
    expected = backend.run(sketch.program(), steps)
    halves = [np.fromfile(sketch.path, np.uint8, w.size, offset=w.offset).reshape(6, -1) for w in (op.gate, op.up)]
    both = sketch.matrix("Q8_0", 256, 64, 6)
    with sketch.path.open("r+b") as file:
        file.seek(both.offset)
        file.write(np.hstack(halves).tobytes())
    gate = replace(op.gate, offset=both.offset, expert_stride=both.size // 6)
    sketch.ops[-1] = replace(op, gate=gate, up=replace(gate, offset=both.offset + both.size // 12))
    assert_same_bits(backend.run(sketch.program(), steps, load_mode=load_mode), expected)
    streams = {"expert_cache_bytes": 1 << 17, "gpu_expert_cache_bytes": 1 << 18 if backend.gpu else 0}
    assert_same_bits(backend.run(sketch.program(), steps, **streams), expected)


def test_shares_of_the_experts_add_up_to_all_of_them(backend, sketch):
    add_experts(sketch, 21, ["Q8_0"] * 3, 64, 32, count=6, used=2)
    add_vectors(sketch)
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
