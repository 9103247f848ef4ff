"""Norms, curves and sums of whole rows, against their formulas."""

import math

import numpy as np
import pytest

from conformance.harness import assert_close, first_rows
from conformance.reference import GATES
from noria.engine.program import Blend, Buffer, Curve, Gate, Norm

CURVES = {
    Curve.STRAIGHT: lambda x: x,
    Curve.SILU: GATES[Gate.SILU],
    Curve.GELU: GATES[Gate.GELU],
    Curve.EXACT_GELU: lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    Curve.TANH: np.tanh,
}
TOLERANCE = 2e-5


@pytest.mark.parametrize("curve", Curve, ids=lambda curve: curve.name.lower())
def test_curves(backend, sketch, curve):
    rows = sketch.random.normal(size=(4, 1100)) * np.array([[0.03], [0.3], [3], [300]])
    fed = sketch.feed(rows)
    sketch.add(Blend(input=fed, output=fed, curve=curve, slope=0.5, scale=3.0))
    assert_close(backend.run(sketch.program(), [first_rows(4)]), 3 * CURVES[curve](rows / 2), TOLERANCE)


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize(("runs", "size"), [(1, 5), (3, 37), (1, 1500)])
def test_norm_bias_factors_and_kept_output(backend, sketch, runs, size, centred):
    width, random = runs * size, sketch.random
    rows, old, factors = (
        random.normal(2, 1, (19, runs, size)),
        random.normal(size=(19, width)),
        random.normal(size=(19, width + 9)),
    )
    weight, bias = random.uniform(0.5, 1.5, size), random.normal(size=width)
    sketch.add(
        Blend(
            input=sketch.feed(rows.reshape(19, -1)),
            output=sketch.feed(old),
            norm=Norm(sketch.exact(weight), 0.1),
            centred=centred,
            bias=sketch.exact(bias),
            keep=0.25,
            factors=sketch.feed(factors),
            first_factor=4,
        )
    )
    rows -= centred * rows.mean(axis=2, keepdims=True)
    normed = (weight * rows / np.sqrt(np.mean(rows**2, axis=2, keepdims=True) + 0.1)).reshape(19, -1)
    assert_close(
        backend.run(sketch.program(), [first_rows(19)]), old / 4 + (normed + bias) * factors[:, 4:-5], TOLERANCE
    )


def test_a_batch_skips_later_passes(backend, sketch):
    rows = sketch.random.normal(size=(3, 8))
    fed = sketch.feed(rows)
    for index in range(3):
        sketch.add(Blend(input=fed, output=fed, scale=2.0, pass_index=index))
    sketch.add(Blend(input=fed, output=Buffer("copy", 8)))
    with backend.open(sketch.program(), [first_rows(3)]) as runtime:
        for passes, factor in (0, 8), (1, 2), (2, 4), (3, 8):
            found = np.frombuffer(runtime.step(first_rows(3), passes).buffer(), np.float32)
            assert_close(found.reshape(3, 8), factor * rows, TOLERANCE)
