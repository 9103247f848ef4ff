"""Shapes that only a GPU's division of work tells apart."""

import numpy as np
import pytest

from conformance.harness import Backend, assert_close, assert_same_bits, first_rows, run_steps
from conformance.reference import Reference
from gpu_plugins import plugin_names
from noria.engine.program import Buffer, Gate, Matmul


@pytest.fixture(params=plugin_names())
def gpu(request):
    return Backend(gpu=request.param)


@pytest.mark.parametrize(
    ("type_name", "columns", "rows", "gate"),
    [("Q4_0", 28_672, 20, Gate.NONE), ("F32", 14_336, 9, Gate.SILU), ("Q8_0", 32, 9_000, Gate.SILU)],
    ids=["staged in panels", "of floats in panels", "in several rounds"],
)
def test_a_product_beyond_shared_memory(gpu, sketch, type_name, columns, rows, gate):
    norm = sketch.norm(columns)
    weights = tuple(sketch.matrix(type_name, columns, rows) for _ in range(2 if gate else 1))
    fed = sketch.feed(sketch.lossless(8, columns, norm))
    sketch.add(Matmul(input=fed, output=Buffer("product", rows), norm=norm, weights=weights, gate=gate))
    program, steps = sketch.program(), [first_rows(1), first_rows(8)]
    found = gpu.run(program, steps)
    assert_close(found[1:], Reference(program).step(steps[1]), 1e-3)
    assert_same_bits(found[:1], found[1:2])


def test_the_largest_logit_is_found_on_the_device(gpu, sketch):
    rows = sketch.random.integers(-40, 40, (4, 2_500)).astype(float)
    rows[1] = -np.inf
    rows[2, 1_700] = np.nan
    rows[3] = -np.abs(rows[3])
    sketch.feed(rows)
    program, step = sketch.program(), first_rows(4)
    with gpu.open(program, [step]) as runtime:
        assert runtime.step_greedy(step) == [rows[0].argmax(), 0, -1, rows[3].argmax()]
        np.testing.assert_array_equal(run_steps(runtime, [step]), rows)
