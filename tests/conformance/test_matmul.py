"""Embedding, selection and matrix products against the reference."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType

from conformance.harness import ONE_OF_EACH_KIND, assert_close, chunked, first_rows, run_steps
from conformance.reference import Reference
from noria.engine.binding import lib
from noria.engine.program import Buffer, Embed, Gate, Matmul, Select
from noria.engine.runtime import Span
from noria.engine.synthetic import FLOAT_TYPES, QUANT_TYPES, TYPES, block_values


def awkward_columns(type_name):
    """An odd number of blocks; for floats, no multiple of any vector width."""
    return 203 if type_name in FLOAT_TYPES else {32: 352, 64: 320, 256: 768}[block_values(type_name)]


def add_matmul(sketch, rows, weights, *, gate=Gate.NONE, accumulate=False, **options):
    width = weights[0].rows if gate else sum(weight.rows for weight in weights)
    output = sketch.feed(sketch.random.normal(size=(len(rows), width))) if accumulate else Buffer("product", width)
    fed = sketch.feed(rows)
    sketch.add(Matmul(input=fed, output=output, weights=tuple(weights), gate=gate, accumulate=accumulate, **options))


def check(backend, sketch, row_counts, slack=1):
    program, steps = sketch.program(), [first_rows(count) for count in row_counts]
    expected = Reference(program).step(first_rows(max(row_counts)))
    with backend.open(program, steps) as runtime:
        for count, step in zip(row_counts, steps, strict=True):
            assert_close(run_steps(runtime, [step]), expected[:count], slack * backend.tolerance(count))


def test_the_suite_covers_every_supported_type():
    assert {kind.name for kind in GGMLQuantizationType if lib.noria_type_supported(kind)} == set(TYPES)


@pytest.mark.parametrize("type_name", TYPES)
def test_embedding(backend, sketch, type_name):
    table = sketch.matrix(type_name, awkward_columns(type_name), 37)
    sketch.add(Embed(output=Buffer("embedded", table.columns), table=table, scale=12.5))
    program, [step] = sketch.program(), chunked([36, 0, 5, 5, *range(17, 33)], [20])
    assert_close(backend.run(program, [step]), Reference(program).step(step), 1e-5)


@pytest.mark.parametrize("type_name", TYPES)
def test_every_batch_size(backend, sketch, type_name):
    counts = [1, 2, 5, 16, 17, 67] if backend.emulated else [*range(1, 18), 31, 64, 67, 301]
    columns = awkward_columns(type_name)
    add_matmul(sketch, sketch.lossless(max(counts), columns), [sketch.matrix(type_name, columns, 83)])
    check(backend, sketch, counts)


@pytest.mark.parametrize("type_name", TYPES)
@pytest.mark.parametrize(("blocks", "rows"), [(1, 1), (1, 531), (2, 128), (35, 19)])
def test_extreme_shapes(backend, sketch, type_name, blocks, rows):
    columns = blocks * (block if (block := block_values(type_name)) > 32 else 32 if blocks < 35 else 96)
    columns -= 25 * (type_name in FLOAT_TYPES and blocks != 2)
    biases = (sketch.exact(np.full(1, 8.0)),) if rows == 1 else ()  # a lone value near 0 is no measure of error
    add_matmul(sketch, sketch.lossless(19, columns), [sketch.matrix(type_name, columns, rows)], biases=biases)
    check(backend, sketch, [1, 3, 19])


@pytest.mark.parametrize("type_name", TYPES)
@pytest.mark.parametrize("gate", [Gate.SILU, Gate.GELU], ids=["silu", "gelu"])
def test_norm_and_gate(backend, sketch, type_name, gate):
    columns = awkward_columns(type_name)
    norm = sketch.norm(columns, epsilon=0.25)
    weights = [sketch.matrix(type_name, columns, 75) for _ in range(2)]
    add_matmul(sketch, sketch.lossless(35, columns, norm), weights, norm=norm, gate=gate)
    check(backend, sketch, [1, 6, 35], slack=3)


@pytest.mark.parametrize("gate", [Gate.SILU, Gate.GELU], ids=["silu", "gelu"])
def test_gates_over_their_whole_range(backend, sketch, gate):
    inputs = np.concatenate([np.arange(-12, 12, 0.125), [0, -88, 89, -104, 200, -200, 3e4, -3e4]])
    gates, ups = sketch.exact(inputs[:, None] * np.eye(1, 32)), sketch.exact(np.eye(1, 32).repeat(len(inputs), axis=0))
    add_matmul(sketch, np.eye(1, 32).repeat(20, axis=0), [gates, ups], gate=gate)
    program, steps = sketch.program(), [first_rows(1), first_rows(20)]
    expected = Reference(program).step(steps[0]).repeat(21, axis=0)
    np.testing.assert_allclose(backend.run(program, steps), expected, rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize("type_name", ONE_OF_EACH_KIND)
@pytest.mark.parametrize("gate", [Gate.NONE, Gate.SILU], ids=["plain", "gated"])
@pytest.mark.parametrize("accumulate", [False, True], ids=["stored", "accumulated"])
def test_bias_scale_and_residual(backend, sketch, type_name, gate, accumulate):
    weights = [sketch.matrix(type_name, 256, 45) for _ in range(2)]
    biases = (sketch.bias(45), sketch.bias(45))
    add_matmul(sketch, sketch.lossless(21, 256), weights, biases=biases, gate=gate, scale=0.22, accumulate=accumulate)
    check(backend, sketch, [1, 4, 21], slack=3)


@pytest.mark.parametrize(
    "types",
    [("Q4_K", "Q4_K", "Q6_K"), ("Q5_0", "Q5_0", "Q8_0"), ("Q5_K", "Q4_0", "F16"), ("BF16", "F32", "Q6_K")],
    ids="+".join,
)
def test_parts_of_mixed_types(backend, sketch, types):
    norm = sketch.norm(512)
    weights = [sketch.matrix(type_name, 512, rows) for type_name, rows in zip(types, [70, 9, 33], strict=True)]
    biases = (sketch.bias(70), None, sketch.bias(33))
    add_matmul(sketch, sketch.lossless(26, 512, norm), weights, norm=norm, biases=biases)
    check(backend, sketch, [1, 7, 26])


@pytest.mark.parametrize("types", [("Q4_K", "Q6_K"), ("Q8_0", "Q5_K"), ("Q4_0", "F16")], ids="+".join)
def test_gate_of_mixed_types(backend, sketch, types):
    add_matmul(sketch, sketch.lossless(26, 256), [sketch.matrix(name, 256, 50) for name in types], gate=Gate.SILU)
    check(backend, sketch, [1, 7, 26], slack=3)


@pytest.mark.parametrize("type_name", QUANT_TYPES)
def test_rounding_of_ordinary_activations(backend, sketch, type_name):
    """Rounding to nearest costs about 0.7%; truncating costs twice that."""
    rows = sketch.random.normal(size=(40, 512))
    add_matmul(sketch, rows, [sketch.matrix(type_name, 512, 64)])
    program, steps = sketch.program(), [first_rows(9), first_rows(40)]
    reference = Reference(program)
    expected = np.vstack([reference.step(step) for step in steps])
    assert np.linalg.norm(backend.run(program, steps) - expected) < 0.008 * np.linalg.norm(expected)


@pytest.mark.parametrize("type_name", TYPES)
def test_zero_small_and_large_activations(backend, sketch, type_name):
    rows = sketch.lossless(20, 512)
    rows[0] = 0
    rows[1, :256] = 0
    rows[2, 32:64] = 0
    rows[3] = 127 / 32  # the largest sums that integer lanes must hold
    rows[4] = -127 / 32
    magnitudes = 2.0 ** np.resize([0, 0, 0, 0, 0, -6, 12], (20, 1))
    add_matmul(sketch, rows * magnitudes, [sketch.matrix(type_name, 512, 40)])
    program = sketch.program()
    for count in (7, 20):
        found, expected = backend.run(program, [first_rows(count)]), Reference(program).step(first_rows(count))
        assert not found[0].any()
        assert_close(found / magnitudes[:count], expected / magnitudes[:count], backend.tolerance(count))


@pytest.mark.parametrize("type_name", ONE_OF_EACH_KIND)
def test_only_rows_that_want_logits_are_kept(backend, sketch, type_name):
    """A head tied to the embedding, over outputs that lie far apart, together or nowhere."""
    table = sketch.matrix(type_name, 256, 50)
    sketch.add(Embed(output=Buffer("unused", 256), table=table))
    selected = sketch.add(Select(input=sketch.feed(sketch.lossless(50, 256)), output=Buffer("selected", 256, True)))
    sketch.add(Matmul(input=selected, output=Buffer("logits", 50, True), weights=(table,)))
    tokens = sketch.random.integers(0, 50, 700).tolist()
    steps = [
        [Span(tokens[:3], 0, [0], 1), Span(tokens, 0, range(1, 12), 0), Span(tokens[5:9], 0, [12], 2)],
        [Span(tokens[:9], 0, [0], 0)],
        [Span(tokens, 0, range(11), 1)],
        [Span(tokens[:530], 0, range(9), 40)],
    ]
    program = sketch.program()
    reference = Reference(program)
    assert_close(backend.run(program, steps), np.vstack([reference.step(s) for s in steps]), backend.tolerance(700))
