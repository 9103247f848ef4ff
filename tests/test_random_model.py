"""The benchmarks' random-weight models are sound stand-ins."""

import math
import runpy

import gguf
import numpy as np
import pytest

from conformance.harness import Backend, chunked
from gpu_plugins import ROOT
from noria.engine.random_blocks import SCALE_FIELDS, random_blocks
from noria.files.gguf_reader import ModelFile
from noria.models import build_program

SCRIPT = runpy.run_path(str(ROOT / "scripts/random_model.py"))


@pytest.mark.parametrize("name", SCRIPT["SHAPES"])
def test_shapes_have_the_real_number_of_parameters(name):
    shape = SCRIPT["SHAPES"][name]
    count = sum(math.prod(tensor.shape) for tensor in SCRIPT["model_tensors"](shape, "Q4_0"))
    assert count == pytest.approx(shape.parameters, rel=0.005)  # most are published to three digits


@pytest.mark.parametrize(
    ("name", "mix"), [("llama-2-7b", "Q4_0"), ("qwen3-30b-a3b", "Q4_K_M"), ("qwen3-30b-a3b", "Q8_0")]
)
def test_logits_have_unit_spread_and_follow_the_token(tmp_path, name, mix):
    sizes = dict.fromkeys(["embedding_length", "feed_forward_length", "expert_feed_forward_length"], 256)
    heads = {"attention.head_count": 4, "attention.head_count_kv": 2}
    shape = SCRIPT["SHAPES"][name].with_keys({"block_count": 2, "vocab_size": 300} | sizes | heads)
    SCRIPT["write_model"](tmp_path / "random.gguf", shape, mix)
    logits = Backend().run(build_program(ModelFile.open(tmp_path / "random.gguf")), chunked(range(64), [64]))
    assert 0.7 < logits.std() < 1.4
    assert len(set(logits.argmax(axis=1))) > 40


@pytest.mark.parametrize("type_name", SCALE_FIELDS)
def test_random_blocks_are_centred_and_have_the_spread_asked_for(type_name):
    blocks = random_blocks(type_name, 2**16, 0.05, np.random.default_rng(1))
    values = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[type_name])
    assert abs(values.mean()) < 0.002
    assert values.std() == pytest.approx(0.05, rel=0.2)
