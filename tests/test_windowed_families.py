"""gpt-oss and Gemma as their checkpoints and GGUF files are published, beyond what every family must do."""

import gguf
import numpy as np
import pytest
import tokenizers

from conformance.harness import assert_same_bits, chunked
from families import TOKENS, all_cases
from noria.engine.program import Attention
from noria.errors import NoriaError
from noria.files.gguf_reader import ModelFile
from noria.models import build_program
from noria.text.tokenizer import Tokenizer
from streamed_models import CPU
from test_convert import convert, edit_json, save_weights, tensor_of
from tiny_models import Notices, write_gguf

CASES = all_cases()
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "checkpoint"


def logits(file, **options):
    return CPU.run(build_program(file, **options), chunked(TOKENS, [40, 1]))


def rewritten(file, path, keys=None, tensors=None):
    architecture = file.metadata["general.architecture"]
    metadata = {key: file.metadata[key] for key in file.metadata}
    metadata |= {f"{architecture}.{key}": value for key, value in (keys or {}).items()}
    return ModelFile.open(
        write_gguf(path, metadata, {name: tensor_of(file, name) for name in file.tensors} | (tensors or {}))
    )


def with_mxfp4_experts(weights):
    """Random blocks as OpenAI packs them, and the same checkpoint with the floats that they stand for."""
    packed, floats, random = dict(weights), dict(weights), np.random.default_rng(0)
    for name in [name for name in weights if name.endswith("_proj")]:
        experts, columns, rows = packed.pop(name).shape
        codes = random.integers(0, 16, (experts, rows, columns // 32, 32), np.uint8)
        exponents = random.integers(120, 124, codes.shape[:3], np.uint8)
        packed |= {f"{name}_blocks": codes[..., 0::2] | codes[..., 1::2] << 4, f"{name}_scales": exponents}
        values = np.ldexp(FP4[codes], exponents[..., None].astype(int) - 127)
        floats[name] = values.reshape(experts, rows, columns).swapaxes(1, 2).copy()
    return packed, floats


def test_mxfp4_experts_are_converted_without_loss(folder):
    packed, floats = with_mxfp4_experts(CASES["gpt-oss"].weights())
    save_weights(CASES["gpt-oss"].write_folder(folder), floats)
    file = convert(folder)
    expected = {name: tensor_of(file, name).values() for name in file.tensors if name.endswith("_exps.weight")}
    save_weights(folder, packed)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    file = convert(folder, "Q8_0")
    assert {file.tensors[name].type for name in expected} == {gguf.GGMLQuantizationType.MXFP4}
    for name, values in expected.items():
        np.testing.assert_array_equal(tensor_of(file, name).values(), values)
    assert np.isfinite(logits(file)).all()

    del packed["model.layers.1.mlp.experts.down_proj_scales"]
    save_weights(folder, packed)
    with pytest.raises(NoriaError, match="down_proj_blocks has no scales"):
        convert(folder)


@pytest.mark.parametrize(
    ("name", "old", "new", "tower"),
    [
        ("gemma3", "model.", "language_model.model.", "vision_tower.patches.weight"),
        ("gemma4-small", "model.", "model.language_model.", "model.audio_tower.conv.weight"),
    ],
)
def test_the_text_model_of_a_multimodal_checkpoint(name, old, new, tower, folder):
    case, notices = CASES[name], Notices()
    expected = logits(convert(case.write_folder(folder)))
    weights = {key.replace(old, new, 1): values for key, values in case.weights().items()}
    save_weights(folder, weights | {tower: np.ones((2, 2, 2, 2), np.float32)})
    (folder / "config.json").unlink()
    edit_json(
        folder / "config.json", model_type=case.config["model_type"].removesuffix("_text"), text_config=case.config
    )
    assert_same_bits(logits(convert(folder, notices=notices)), expected)
    assert "only the text model" in notices[0]


def test_gemma4_as_newer_transformers_describe_it(folder):
    expected = logits(convert(CASES["gemma4"].write_folder(folder)))
    own = {"2": {"head_dim": 64, "num_key_value_heads": 1}}
    ropes = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    }
    edit_json(
        folder / "config.json",
        per_layer_config=own,
        rope_parameters=ropes,
        global_head_dim=None,
        num_global_key_value_heads=None,
    )
    assert_same_bits(logits(convert(folder)), expected)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gpt-oss", {"swiglu_limit": 5.0}),
        ("gpt-oss", {"layer_types": ["sliding_attention"]}),
        ("gemma3", {"hidden_activation": "relu"}),
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma3", {"attn_logit_softcapping": 50.0}),
        ("gemma4", {"per_layer_config": {"0": {"head_dim": 64}}}),
    ],
    ids=str,
)
def test_unsupported_settings_are_named(name, change, folder):
    edit_json(CASES[name].write_folder(folder) / "config.json", **change)
    with pytest.raises(NoriaError, match=next(iter(change))):
        convert(folder)


def test_gemmas_tokenizer(folder):
    pieces = [
        "<pad>",
        "<eos>",
        "<bos>",
        "<unk>",
        *(f"<0x{n:02X}>" for n in range(256)),
        *"▁ab",
        "▁a",
        "ab",
        "▁ab",
        "▁▁",
    ]
    merges = [("▁", "a"), ("a", "b"), ("▁a", "b"), ("▁", "ab"), ("▁", "▁")]
    model = tokenizers.models.BPE(
        {piece: n for n, piece in enumerate(pieces)}, merges, unk_token="<unk>", byte_fallback=True
    )
    theirs = tokenizers.Tokenizer(model)
    theirs.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    theirs.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "merged_with_previous")
    theirs.add_special_tokens(pieces[:3])
    theirs.save(str(CASES["gemma3"].write_folder(folder) / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", bos_token="<bos>", eos_token="<eos>")
    text = "ab ab   ba\né a"
    assert Tokenizer.from_metadata(convert(folder).metadata).encode(text) == [2, *theirs.encode(text).ids]


def test_gpt_oss_files_that_do_not_say_how_yarn_rounds(folder, tmp_path):
    file = convert(CASES["gpt-oss"].write_folder(folder))
    older = rewritten(file, tmp_path / "older.gguf", {"rope.scaling.yarn_truncate": None})
    assert_same_bits(logits(older), logits(file))


def test_layers_that_share_keys_skip_the_rows_that_want_no_logits(folder, tmp_path):
    """Their files may hold the matrices that they do not use."""
    file = convert(CASES["gemma4-small"].write_folder(folder))
    spare = {f"blk.4.attn_{part}.weight": np.ones((64, 128)) for part in "kv"}
    padded = rewritten(file, tmp_path / "padded.gguf", tensors=spare)
    assert_same_bits(logits(padded), logits(file))
    program = build_program(padded)
    assert [op.input.outputs_only for op in program.ops if isinstance(op, Attention)] == [False] * 3 + [True] * 3
    assert len(program.states) == 3
    assert all(np.isfinite(logits(file, num_layers=layers)).all() for layers in (1, 3, 4))


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("gpt-oss", "attention.sliding_window", None, "no gpt-oss.attention.sliding_window"),
        ("gemma3", "attention.sliding_window_pattern", 0, "sliding_window_pattern is 0"),
        ("gemma4", "attention.sliding_window_pattern", [True], "one for each layer"),
        ("gemma4", "attention.head_count_kv", [2, 2, 3], "a divisor"),
        ("gemma4-small", "attention.shared_kv_layers", 6, "shared_kv_layers is 6"),
        ("gemma4-small", "attention.shared_kv_layers", 5, "layer 1 has no earlier layer of its kind"),
    ],
)
def test_bad_metadata_is_named(name, key, value, message, folder, tmp_path):
    file = convert(CASES[name].write_folder(folder))
    with pytest.raises(NoriaError, match=message):
        build_program(rewritten(file, tmp_path / "bad.gguf", {key: value}))
