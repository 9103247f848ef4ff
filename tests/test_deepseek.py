"""DeepSeek and GLM as their checkpoints and GGUF files are published, beyond what every family must do."""

import base64
import functools
import json

import numpy as np
import pytest
from gguf.vocab import bytes_to_unicode

import tiny_vocabulary
from conformance.harness import assert_close, assert_same_bits, chunked, row_errors
from families import TOKENS, all_cases
from noria.errors import NoriaError
from noria.files.gguf_reader import ModelFile
from noria.models import build_program
from noria.text.tokenizer import Tokenizer
from ranked import on_ranks
from streamed_models import CPU
from test_convert import convert, edit_json, save_weights, tensor_of
from test_windowed_families import FP4, logits, rewritten
from tiny_models import Tensor

CASES = all_cases()


@pytest.fixture(scope="module")
def file_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek")
    return functools.cache(lambda name: ModelFile.open(CASES[name].write_gguf(folder)))


def unsplit(file, path, type="F32"):
    """As files were written before the key and value matrices were split."""
    keys = {"attention.key_length_mla": None, "attention.value_length_mla": None, "attention.head_count_kv": 4}
    tensors = {}
    for layer in range(3):
        names = [f"blk.{layer}.attn_{part}_b.weight" for part in ("k", "v")]
        key, value = (tensor_of(file, name).values() for name in names)
        joint = np.concatenate([key.swapaxes(1, 2), value], axis=1).reshape(-1, 64)
        tensors |= dict.fromkeys(names) | {f"blk.{layer}.attn_kv_b.weight": Tensor.encode(joint, type)}
    return rewritten(file, path, keys | {"attention.key_length": 48, "attention.value_length": 32}, tensors)


def test_older_files_keep_keys_and_values_in_one_matrix(file_of, tmp_path):
    file = file_of("deepseek2-lite")
    assert_same_bits(logits(unsplit(file, tmp_path / "exact.gguf")), logits(file))
    assert np.median(row_errors(logits(unsplit(file, tmp_path / "rounded.gguf", "Q8_0")), logits(file))) < 0.1


@pytest.fixture
def older_file(file_of, tmp_path):
    return unsplit(file_of("deepseek2-lite"), tmp_path / "older.gguf").paths[0]


@pytest.mark.parametrize("ranks", [2])
@on_ranks
def test_ranks_share_an_older_file(ranks, older_file):
    program, steps = build_program(ModelFile.open(older_file)), chunked(TOKENS, [20, 1])
    assert_close(ranks.run(program, steps), CPU.run(program, steps), 5e-3)


def test_flat_stacks_merged_experts_and_a_prediction_layer(file_of, tmp_path):
    file, tensors = file_of("deepseek3"), {}
    for name in file.tensors:
        values = tensor_of(file, name).values()
        if name.endswith(("k_b.weight", "v_b.weight")):
            tensors[name] = values.reshape(-1, values.shape[-1])
        if "gate_exps" in name:
            up = name.replace("gate", "up")
            merged = np.concatenate([values, tensor_of(file, up).values()], axis=1)
            tensors |= {name: None, up: None, name.replace("gate", "gate_up"): merged}
    tensors |= {"blk.3.attn_norm.weight": np.ones(64), "blk.3.nextn.eh_proj.weight": np.ones((64, 128))}
    keys = {"block_count": 4, "nextn_predict_layers": 1, "expert_gating_func": None}
    assert_same_bits(logits(rewritten(file, tmp_path / "other.gguf", keys, tensors)), logits(file))


def with_table(file, path, keys=None, tensors=None, table=None):
    """`rewritten` for V4, whose tables of experts are not floats."""
    names = [name for name in file.tensors if "tid2eid" in name]
    tables = {name: tensor_of(file, name) if table is None else Tensor("I32", table.view(np.uint8)) for name in names}
    return rewritten(file, path, keys, tables | (tensors or {}))


def test_v4_files_with_half_precision_biases_and_fewer_keys(file_of, tmp_path):
    file = file_of("deepseek4")
    halves = {name: Tensor.encode(tensor_of(file, name).values(), "F16") for name in file.tensors if "_ape" in name}
    keys = {"rope.scaling.type": None, "expert_gating_func": None, "attention.compress_ratios": [0, 4, 128, 4, 0]}
    found = logits(with_table(file, tmp_path / "other.gguf", keys | {"nextn_predict_layers": 1}, halves))
    assert np.median(row_errors(found, logits(file))) < 5e-3


@pytest.mark.parametrize(
    ("name", "key", "value", "cause"),
    [
        ("deepseek3", "attention.kv_lora_rank", 1024, "kv_lora_rank is 1024"),
        ("deepseek3", "attention.key_length_mla", 16, "key_length_mla is 16"),
        ("deepseek3", "attention.temperature_scale", 0.1, "temperature_scale"),
        ("deepseek3", "expert_gating_func", 4, "expert_gating_func is 4"),
        ("deepseek3", "expert_group_count", 3, "groups"),
        ("deepseek3", "expert_group_used_count", 5, "expert_group_used_count is 5"),
        ("deepseek4", "attention.compress_ratios", [0, 4], "one for each layer"),
        ("deepseek4", "attention.compress_ratios", [0, 4, 256, 4], "compress_ratios is 256"),
        ("deepseek4", "attention.output_group_count", 3, "a divisor"),
        ("deepseek4", "hyper_connection.count", 8, "count is 8"),
        ("deepseek4", "swiglu_clamp_shexp", 3.0, "swiglu_clamp_shexp"),
    ],
)
def test_bad_metadata_is_named(file_of, tmp_path, name, key, value, cause):
    with pytest.raises(NoriaError, match=cause):
        logits(with_table(file_of(name), tmp_path / "bad.gguf", {key: value}))


@pytest.mark.parametrize("expert", [-1, 8])
def test_a_table_must_name_experts_that_exist(file_of, tmp_path, expert):
    with pytest.raises(NoriaError, match=r"tid2eid.*0 to 7"):
        logits(with_table(file_of("deepseek4"), tmp_path / "bad.gguf", table=np.full((320, 2), expert, np.int32)))


def save_typed(folder, weights, types):
    """NumPy has no small floats, so their bytes are saved and then given their type's name."""
    save_weights(folder, weights)
    data = (folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    text = json.dumps({name: entry | {"dtype": types.get(name, entry["dtype"])} for name, entry in header.items()})
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text.encode() + data[end:])


def as_published(case, scale_suffix, block):
    """Random FP8 matrices and, for V4, MXFP4 experts; their types; and the floats that they stand for."""
    floats, random = case.weights(), np.random.default_rng(0)
    packed, types = dict(floats), {}
    for name, values in floats.items():
        if values.ndim != 2 or not name.endswith(".weight") or not any(part in name for part in ("attn.", "experts.")):
            continue
        scale = name.removesuffix("weight") + scale_suffix
        four_bits = scale_suffix == "scale" and ".experts." in name
        sizes = (1, 32) if four_bits else block
        exponents = random.integers(118, 122, -(-np.array(values.shape) // sizes), np.uint8)
        factors = np.kron(2.0 ** (exponents - 127.0), np.ones(sizes))[: len(values), : values.shape[1]]
        codes = random.integers(0, 16 if four_bits else 0x7F, values.shape, np.uint8)
        if four_bits:
            packed[name], types[name], floats[name] = codes[:, 0::2] | codes[:, 1::2] << 4, "I8", FP4[codes] * factors
        else:
            # Moved up by seven bits, an E4M3 number is a half of 1/256 its size.
            signs = random.integers(0, 2, values.shape, np.uint8)
            halves = (codes.astype(np.uint16) << 7 | signs.astype(np.uint16) << 15).view(np.float16)
            packed[name], types[name], floats[name] = codes | signs << 7, "F8_E4M3", 256.0 * halves * factors
        if scale_suffix == "scale":
            packed[scale], types[scale] = exponents, "F8_E8M0"
        else:
            packed[scale] = np.float32(2.0 ** (exponents - 127.0))
    return packed, types, {name: np.float32(v) if v.dtype.kind == "f" else v for name, v in floats.items()}


@pytest.mark.parametrize(("name", "suffix"), [("deepseek3", "weight_scale_inv"), ("deepseek4", "scale")])
def test_published_checkpoints_are_converted_without_loss(tmp_path, name, suffix):
    folder, block = CASES[name].write_folder(tmp_path / name), [24, 40]
    packed, types, floats = as_published(CASES[name], suffix, block)
    save_weights(folder, floats)
    file = convert(folder)
    expected = {name: tensor_of(file, name).values() for name in file.tensors if "tid2eid" not in name}

    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": block})
    save_typed(folder, packed, types)
    file = convert(folder)
    for tensor, values in expected.items():
        np.testing.assert_array_equal(tensor_of(file, tensor).values(), values, tensor)
    assert tensor_of(file, "blk.1.ffn_up_exps.weight").type == ("MXFP4" if name == "deepseek4" else "F32")

    for missing in [key for key in packed if key.endswith(f".{suffix}") and (".experts.1." in key or "o_" in key)][-2:]:
        save_typed(folder, {key: values for key, values in packed.items() if key != missing}, types)
        with pytest.raises(NoriaError, match="weight has no scale"):
            convert(folder)


def test_a_checkpoint_s_prediction_layer_is_left_out(file_of, tmp_path):
    case = CASES["glm4moe"]
    extra = {f"model.layers.3.{name}.weight": np.ones(64, np.float32) for name in ("eh_proj", "input_layernorm")}
    save_weights(case.write_folder(tmp_path / "glm"), case.weights() | extra)
    assert_same_bits(logits(convert(tmp_path / "glm")), logits(file_of("glm4moe")))


def test_kimi_s_vocabulary(file_of, tmp_path):
    folder, byte_of = CASES["deepseek3"].write_folder(tmp_path / "kimi"), {c: b for b, c in bytes_to_unicode().items()}
    (folder / "tokenizer.json").unlink()
    tokens = [base64.b64encode(bytes(map(byte_of.get, token))).decode() for token in tiny_vocabulary.NORMAL]
    (folder / "tiktoken.model").write_text("".join(f"{token} {id}\n" for id, token in enumerate(tokens)))
    added = {tiny_vocabulary.TOKENS.index(text): {"content": text, "special": True} for text in tiny_vocabulary.CONTROL}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    edit_json(folder / "config.json", model_type="kimi_k2")
    ours, usual = (Tokenizer.from_metadata(file.metadata) for file in (convert(folder), file_of("deepseek3")))
    text = "Hello world, the user is in to é"
    assert ours.encode(text) == usual.encode(text)
    assert len(ours.encode(text)) < len(text) / 2

    (folder / "tiktoken.model").write_text("not Base64\n")
    with pytest.raises(NoriaError, match=r"tiktoken\.model"):
        convert(folder)
