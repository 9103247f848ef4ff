"""Each family's logits against transformers', and what building a program refuses."""

import math

import gguf
import numpy as np
import pytest

from conformance.harness import Backend, assert_same_bits, chunked
from conformance.reference import Reference
from family_references import CASES, CHECKPOINTS, PATH, POSITIONS, TOKENS
from noria import models
from noria.engine.program import Attention, Route
from noria.engine.runtime import Span
from noria.errors import NoriaError, UsageError
from noria.files.gguf_reader import ModelFile
from test_convert import convert
from tiny_models import MOE_FAMILIES, ROPE_SCALINGS, Tensor, TinyModel

# Logits spread over about 2. Rounding keys and values to half precision moves them by a few thousandths.
TOLERANCE = 0.02
STEPS = chunked(TOKENS, [len(TOKENS) - 1, 1])


def build(path, **options):
    return models.build_program(ModelFile.open(path), **options)


def assert_matches_transformers(logits, case):
    with np.load(PATH) as references:
        np.testing.assert_allclose(logits, references[case][: len(logits)], rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(case, tmp_path):
    program = build(CASES[case].write_gguf(tmp_path / "model.gguf"))
    assert_matches_transformers(Backend().run(program, STEPS)[POSITIONS], case)


@pytest.mark.parametrize("case", CHECKPOINTS)
def test_converted_checkpoints_match_transformers(case, tmp_path):
    model, config = CHECKPOINTS[case]
    program = models.build_program(convert(model.write_folder(tmp_path / "checkpoint", config)))
    assert_matches_transformers(Backend().run(program, STEPS)[POSITIONS], case)


@pytest.mark.parametrize("case", CASES)
def test_the_conformance_reference_matches_transformers(case, tmp_path):
    reference = Reference(build(CASES[case].write_gguf(tmp_path / "model.gguf")))
    assert_matches_transformers(np.vstack([reference.step(step) for step in STEPS])[POSITIONS], case)


@pytest.mark.parametrize("family", ["qwen2", "granitemoe"])
def test_num_layers_runs_the_first_layers(family, tiny_gguf):
    program = build(tiny_gguf(family, layers=4), num_layers=2)
    assert_matches_transformers(Backend().run(program, STEPS)[POSITIONS], family)


@pytest.mark.parametrize("count", [0, 3])
def test_num_layers_out_of_range(count, tiny_gguf):
    with pytest.raises(UsageError, match=f"is {count}, but the model has 2 layers"):
        build(tiny_gguf("llama"), num_layers=count)


def test_shards_give_the_single_files_logits(tiny_gguf, tmp_path):
    options = {"rope": ROPE_SCALINGS["llama3"]}
    shard = TinyModel("mixtral", **options).write_gguf(tmp_path / "model.gguf", split_max_tensors=5)
    assert_same_bits(Backend().run(build(shard), STEPS), Backend().run(build(tiny_gguf("mixtral", **options)), STEPS))


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_lookahead_guesses_with_the_next_router_and_changes_nothing(family, tiny_gguf):
    path = tiny_gguf(family, "Q8_0", layers=3)
    program = build(path, lookahead=True)
    guesses = [op for op in program.ops if isinstance(op, Route) and op.output.name == "lookahead"]
    assert [(op.layer, op.router.name, op.norm.weight.name) for op in guesses] == [
        (layer, f"blk.{layer + 1}.ffn_gate_inp.weight", f"blk.{layer + 1}.ffn_norm.weight") for layer in range(2)
    ]
    assert [op.lookahead for op in program.experts_ops] == [guesses[0].output, guesses[0].output, None]
    assert_same_bits(Backend().run(program, STEPS), Backend().run(build(path), STEPS))


@pytest.mark.parametrize("family", ["llama", "qwen3moe"])
def test_the_last_layer_finishes_only_rows_that_want_logits(family, tiny_gguf):
    program = build(tiny_gguf(family, "Q8_0"))
    last_attention = max(index for index, op in enumerate(program.ops) if isinstance(op, Attention))
    assert all(op.output.outputs_only for op in program.ops[last_attention + 1 :])
    last_only = Backend().run(program, [[Span(TOKENS, 0, range(3), outputs=1)]])
    assert_same_bits(last_only, Backend().run(program, STEPS)[-1:])


def test_layers_share_their_buffers(tiny_gguf):
    assert len(build(tiny_gguf("llama", layers=6)).buffers) == len(build(tiny_gguf("llama")).buffers)


def test_a_program_prints_each_operation_and_weight(tiny_gguf):
    program = build(tiny_gguf("granitemoe", "Q8_0"))
    printed = str(program)
    assert len(printed.splitlines()) == len(program.buffers) + len(program.ops)
    assert all(weight.name in printed for weight in program.weights)
    assert "0 cpu hidden = embed(tokens, table=token_embd.weight<Q8_0 320x128>, scale=1.5)" in printed


def rope_of(path):
    op = next(op for op in build(path).ops if isinstance(op, Attention))
    return np.frombuffer(op.rope_frequencies.values, np.float32), op.rope_magnitude


@pytest.mark.parametrize(
    ("settings", "stretch", "magnitude"),
    [
        ({"scale_linear": 2.0}, 2, 1),
        ({"scaling.factor": 2.0}, 2, 1),
        ({"scaling.type": "none", "scaling.factor": 2.0, "scaling.finetuned": True}, 1, 1),
        ({"scaling.type": "linear", "scaling.factor": 0.0, "scaling.attn_factor": 1.5}, 1, 1.5),
        ({"scaling.type": "yarn", "scaling.factor": 2.0, "scaling.original_context_length": 10**9}, 1, 1.0693147),
    ],
)
def test_rope_settings_as_converters_write_them(settings, stretch, magnitude, tiny_gguf):
    found = rope_of(tiny_gguf("llama", metadata={f"llama.rope.{key}": value for key, value in settings.items()}))
    np.testing.assert_allclose(found[0], rope_of(tiny_gguf("llama"))[0] / stretch)
    assert found[1] == pytest.approx(magnitude)


def test_optional_settings_take_their_usual_values(tiny_gguf):
    keys = ["attention.key_length", "attention.value_length", "attention.head_count_kv", "rope.dimension_count"]
    bare = tiny_gguf("llama", kv_heads=4, metadata={f"llama.{key}": None for key in [*keys, "rope.freq_base"]})
    assert_same_bits(Backend().run(build(bare), STEPS), Backend().run(build(tiny_gguf("llama", kv_heads=4)), STEPS))


@pytest.mark.parametrize(
    ("family", "key", "value", "message"),
    [
        ("llama", "general.architecture", "mamba", "'mamba' is not one of .*llama"),
        ("llama", "general.architecture", 7, "architecture 7"),
        ("llama", "general.architecture", None, "no general.architecture"),
        ("llama", "llama.embedding_length", None, "no llama.embedding_length"),
        ("llama", "llama.embedding_length", 64, r"token_embd.weight has the shape \[128, 320\].*\[64, 320\]"),
        ("llama", "llama.feed_forward_length", 2**31 - 1, "blk.0.ffn_gate.weight has the shape"),
        ("llama", "llama.block_count", 2**40, "block_count is 1099511627776"),
        ("llama", "llama.block_count", 2**30, "blk.2.attn_q.weight is missing"),
        ("llama", "llama.block_count", 1, "does not use the tensor 'blk.1"),
        ("llama", "llama.context_length", -1, "context_length is -1"),
        ("llama", "llama.attention.head_count", 0, "head_count is 0"),
        ("llama", "llama.attention.head_count", "four", "head_count is 'four'"),
        ("llama", "llama.attention.head_count_kv", [2, 2], r"head_count_kv is \[2, 2\]"),
        ("llama", "llama.attention.head_count_kv", 3, "a divisor of the 4 query heads"),
        ("llama", "llama.attention.key_length", 520, "key_length is 520.* to 512"),
        ("llama", "llama.attention.value_length", 16, "value_length is 16"),
        ("llama", "llama.attention.layer_norm_rms_epsilon", math.nan, "epsilon is nan"),
        ("llama", "llama.attention.sliding_window", 64, "sliding_window is 64"),
        ("llama", "llama.rope.dimension_count", 31, "odd number"),
        ("llama", "llama.rope.dimension_count", 34, "dimension_count is 34"),
        ("llama", "llama.rope.freq_base", 1.0, "freq_base is 1.0"),
        ("llama", "llama.rope.scaling.type", "longrope", "'longrope'.*none, linear or yarn"),
        ("llama", "llama.rope.scaling.factor", -2.0, "factor is -2.0"),
        ("llama", "llama.rope.scaling.yarn_log_multiplier", 0.1, "rope setting .*yarn_log_multiplier"),
        ("qwen2", "qwen2.rope.dimension_sections", [4, 6, 6, 0], "rope setting .*dimension_sections"),
        ("mixtral", "llama.expert_used_count", 9, "expert_used_count is 9.* to 8"),
        ("qwen3moe", "qwen3moe.expert_count", 4, "ffn_gate_inp.weight has the shape"),
        ("qwen3moe", "qwen3moe.expert_gating_func", 2, "expert_gating_func is 2"),
        ("granite", "granite.logit_scale", 0.0, "logit_scale is 0.0"),
        ("granite", "granite.rope.scaling.finetuned", False, "without rotary positions"),
    ],
)
def test_bad_metadata_is_named(family, key, value, message, tiny_gguf):
    with pytest.raises(NoriaError, match=message):
        build(tiny_gguf(family, metadata={key: value}))


TERNARY = Tensor("TQ2_0", np.zeros((256, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType.TQ2_0][1]), np.uint8))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("blk.1.ffn_up.weight", None, "is missing"),
        ("token_embd.weight", None, "is missing"),
        ("blk.0.attn_q.weight", TERNARY, "type TQ2_0, which is not supported"),
        ("blk.0.attn_k.weight", np.zeros((128, 64)), r"shape \[64, 128\], but the metadata implies \[128, 64\]"),
        ("output.weight", np.zeros((319, 128)), r"shape \[128, 319\]"),
        ("output_norm.weight", Tensor.encode(np.ones(128), "F16"), "a vector must be F32"),
        ("rope_freqs.weight", np.zeros(16), "positive numbers"),
        ("blk.0.attn_q_norm.weight", np.ones(32), "does not use"),
        ("rope_factors_long.weight", np.ones(16), "does not use"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tensors_are_named(name, tensor, message, tiny_gguf):
    with pytest.raises(NoriaError, match=message) as error:
        build(tiny_gguf("llama", tensors={name: tensor}))
    assert name in str(error.value)
