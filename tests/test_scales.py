"""A matrix with a `.scale` tensor acts as the product of the two."""

import numpy as np
import pytest

from conformance.harness import Backend, chunked
from noria.errors import NoriaError
from noria.files.gguf_reader import ModelFile
from noria.models import build_program
from tiny_models import FAMILIES, TinyModel


def logits(path, **options):
    return Backend().run(build_program(ModelFile.open(path), **options), chunked(range(20), [19, 1]))


@pytest.mark.parametrize("layers", [None, 1])
@pytest.mark.parametrize("family", FAMILIES)
def test_scaled_matrices_give_the_same_logits(tiny_gguf, family, layers):
    random, tensors = np.random.default_rng(0), {}
    for name, tensor in TinyModel(family, biases=True).tensors().items():
        if tensor.data.ndim > 1 and "gate_inp" not in name:
            count = len(tensor.data) if "exps" in name else 1
            scales = 10 ** random.uniform(-4, -2, count)
            tensors[name] = tensor.values() / (scales[:, None, None] if "exps" in name else scales)
            tensors[name.replace("weight", "scale")] = scales
            tensors[name.replace("weight", "input_scale")] = np.full(count, 3.0)
    found = logits(tiny_gguf(family, biases=True, tensors=tensors), num_layers=layers)
    np.testing.assert_allclose(found, logits(tiny_gguf(family, biases=True), num_layers=layers), rtol=0, atol=0.02)


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("blk.0.attn_q.scale", [0.0], "positive"),
        ("blk.0.attn_q.scale", [1.0, 1.0], "shape"),
        ("blk.0.ffn_up_exps.scale", range(8), "positive"),
        ("blk.0.ffn_gate_inp.scale", [2.0], "does not use"),
    ],
)
def test_a_scale_that_cannot_be_honoured_is_named(tiny_gguf, name, values, cause):
    with pytest.raises(NoriaError, match=cause) as raised:
        logits(tiny_gguf("mixtral", tensors={name: np.array(values)}))
    assert name in str(raised.value)
