"""safetensors to GGUF, against the tiny models' own GGUFs, which share no code with the converter."""

import json
import os
import resource
import shutil
import tracemalloc

import gguf
import numpy as np
import pytest
import safetensors.numpy
import tokenizers

import tiny_vocabulary
from conformance.harness import Backend, chunked
from family_references import CASES, PATH, POSITIONS, TOKENS
from noria.errors import NoriaError
from noria.files.convert import encode
from noria.files.convert.conversion import Conversion
from noria.files.gguf_reader import ModelFile, type_name
from noria.models import build_program
from noria.text.tokenizer import Tokenizer
from tiny_models import FAMILIES, MOE_FAMILIES, ROPE_SCALINGS, Notices, Tensor, TinyModel


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "checkpoint"


def convert(folder, quant="F32", notices=None):
    path = folder.with_suffix(".gguf")
    Conversion(folder, "tiny", quant).write(path, Notices() if notices is None else notices)
    return ModelFile.open(path)


def save_weights(folder, weights):
    safetensors.numpy.save_file(weights, folder / "model.safetensors")


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def tensor_of(file, name):
    info = file.tensors[name]
    return Tensor(type_name(info.type), np.frombuffer(file.read(info), np.uint8).reshape(*info.shape[:0:-1], -1))


def assert_is_model(file, model):
    expected = model.tensors()
    assert file.tensors.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_allclose(tensor_of(file, name).values(), tensor.values(), 1e-6, err_msg=name, strict=True)
    for key, value in model.metadata().items():
        if key != "general.name":
            assert file.metadata[key] == pytest.approx(value), key


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(folder, monkeypatch, family, tied):
    monkeypatch.setattr(encode, "PIECE_VALUES", 9000)  # several uneven pieces to a tensor
    model = TinyModel(family, tied=tied, biases=tied)
    assert_is_model(convert(model.write_folder(folder)), model)


@pytest.mark.parametrize(
    ("quant", "experts", "others", "head"),
    [
        *((type, type, type, type) for type in ("F32", "F16", "BF16", "Q8_0")),
        ("Q4_0", "Q4_0", "Q4_0", "Q8_0"),
        ("HYBRID-INT4", "Q4_0", "Q8_0", "Q8_0"),
    ],
)
def test_every_quant_equals_the_reference_quantiser(folder, quant, experts, others, head):
    model = TinyModel("granitemoe")
    file = convert(model.write_folder(folder), quant)
    assert gguf.LlamaFileType(file.metadata["general.file_type"]).name.endswith("_" + experts)
    for name, tensor in model.tensors().items():
        exact = "norm" in name or "gate_inp" in name
        type = "F32" if exact else head if name == "output.weight" else experts if "exps" in name else others
        found = tensor_of(file, name)
        assert (found.type, found.data.tobytes()) == (type, Tensor.encode(tensor.values(), type).data.tobytes()), name


@pytest.mark.parametrize("size", [1e-3, 1, 1e3])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_hybrid_fp4_is_as_exact_at_any_size_of_weights(folder, family, size):
    model = TinyModel(family, feed_forward=192)
    save_weights(model.write_folder(folder), {name: values * size for name, values in model.checkpoint().items()})
    file = convert(folder, "HYBRID-FP4")
    for name, tensor in model.tensors().items():
        found = tensor_of(file, name)
        if name.split(".")[-2].removesuffix("_exps") not in ("ffn_gate", "ffn_up", "ffn_down"):
            assert found.type == ("F32" if "norm" in name or "gate_inp" in name else "Q8_0")
            continue
        scales = tensor_of(file, name.replace("weight", "scale")).values()
        values = found.values() * (scales[:, None, None] if model.is_moe else scales) / size
        assert found.type == "NVFP4"
        assert np.linalg.norm(values - tensor.values()) < 0.09 * np.linalg.norm(tensor.values())


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_llama_cpp_reads_hybrid_fp4_as_noria_does(folder, family):
    llama_cpp = pytest.importorskip("llama_cpp")
    file = convert(TinyModel(family, feed_forward=192).write_folder(folder), "HYBRID-FP4")
    peer = llama_cpp.Llama(str(file.paths[0]), n_ctx=256, n_threads=1, logits_all=True, verbose=False)
    peer.eval(TOKENS[:20])
    logits = Backend().run(build_program(file), chunked(TOKENS, [20]))
    assert np.median(np.abs(peer.scores[:20] - logits)) < 0.03 * logits.std()


@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_gives_transformers_logits_from_a_conversion(folder, case):
    llama_cpp = pytest.importorskip("llama_cpp")
    edit_json(CASES[case].write_folder(folder) / "generation_config.json", top_k=5, top_p=0.5, eos_token_id=[1, 2])
    peer = llama_cpp.Llama(str(convert(folder).paths[0]), n_ctx=256, n_threads=1, logits_all=True, verbose=False)
    peer.eval(TOKENS)
    with np.load(PATH) as references:
        np.testing.assert_allclose(peer.scores[POSITIONS], references[case], rtol=0, atol=0.02)


def test_rows_that_are_not_whole_blocks_stay_f16(folder):
    file = convert(TinyModel(feed_forward=50).write_folder(folder), "Q8_0", notices := Notices())
    assert [tensor_of(file, f"blk.0.ffn_{part}.weight").type for part in ("up", "down")] == ["Q8_0", "F16"]
    assert "ffn_down" in notices[0]


@pytest.mark.parametrize("type", ["F16", "BF16"])
def test_half_precision_checkpoints(folder, type):
    model = TinyModel(type=type)
    header, data = {}, b""
    for name, values in model.checkpoint().items():
        dtype = type if values.ndim > 1 else "F32"
        start, data = len(data), data + Tensor.encode(values, dtype).data.tobytes()
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    (model.write_folder(folder) / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    assert_is_model(convert(folder), model)


def test_a_sharded_checkpoint(folder):
    model = TinyModel("mixtral")
    weights = model.checkpoint()
    (model.write_folder(folder) / "model.safetensors").rename(folder / "consolidated.safetensors")
    places = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(weights)}
    for shard in set(places.values()):
        safetensors.numpy.save_file({name: weights[name] for name in places if places[name] == shard}, folder / shard)
    edit_json(folder / "model.safetensors.index.json", weight_map=places)
    assert_is_model(convert(folder), model)
    (folder / "model-1.safetensors").unlink()
    with pytest.raises(NoriaError, match=r"model-1\.safetensors is missing"):
        convert(folder)


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_the_fused_experts_of_transformers_5(folder, family):
    model = TinyModel(family, experts=12)
    module, router = ("block_sparse_moe", "router") if family == "granitemoe" else ("mlp", "gate")
    weights = {name: values for name, values in model.checkpoint().items() if "mlp" not in name and "moe" not in name}
    for layer in range(model.layers):
        parts = ("gate_inp", "gate_exps", "up_exps", "down_exps")
        routes, gate, up, down = (model.tensors()[f"blk.{layer}.ffn_{part}.weight"].values() for part in parts)
        fused = {f"{router}.weight": routes, "experts.gate_up_proj": np.hstack([gate, up]), "experts.down_proj": down}
        weights |= {f"model.layers.{layer}.{module}.{name}": values for name, values in fused.items()}
    save_weights(model.write_folder(folder, {"num_experts": None, "num_local_experts": 12}), weights)
    assert_is_model(convert(folder), model)


@pytest.mark.parametrize("layout", ["rope_type", "type", "rope_parameters"])
@pytest.mark.parametrize("scaling", [None, *ROPE_SCALINGS])
def test_rope_in_every_config_layout(folder, scaling, layout):
    model = TinyModel(rope=ROPE_SCALINGS.get(scaling), rope_base=5e4)
    rope = dict(model.rope or {"rope_type": "default"})
    config = {"rope_scaling": rope}
    if layout == "type":
        rope["type"] = rope.pop("rope_type")
    elif layout == "rope_parameters":
        config = {"rope_scaling": None, "rope_theta": None, "rope_parameters": rope | {"rope_theta": 5e4}}
    assert_is_model(convert(model.write_folder(folder, config)), model)


def test_unusual_yarn_settings(folder):
    rope = ROPE_SCALINGS["yarn"] | {"attention_factor": 1.5, "beta_fast": 16, "beta_slow": 1}
    metadata = convert(TinyModel(rope=rope, context=128).write_folder(folder), notices=(notices := Notices())).metadata
    assert metadata["llama.rope.scaling.attn_factor"] * (1 + 0.1 * np.log(4)) == pytest.approx(1.5)
    assert (metadata["llama.rope.scaling.yarn_beta_fast"], metadata["llama.context_length"]) == (16, 512)
    assert len(notices) == 1


@pytest.mark.parametrize(
    ("family", "config", "key", "value"),
    [
        ("llama", {"model_type": "mistral", "sliding_window": 100}, "context_length", 100),
        ("llama", {"model_type": "mistral", "sliding_window": None}, "context_length", 512),
        ("qwen2", {"use_sliding_window": False, "sliding_window": 100}, "context_length", 512),
        ("qwen3moe", {"norm_topk_prob": False}, "expert_weights_norm", False),
        ("llama", {"head_dim": None}, "attention.key_length", 32),
    ],
)
def test_config_details(folder, family, config, key, value):
    assert convert(TinyModel(family).write_folder(folder, config)).metadata[f"{family}.{key}"] == value


def test_a_stored_copy_of_a_tied_embedding_is_dropped(folder):
    model = TinyModel(tied=True)
    weights = model.checkpoint() | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(16, np.float32)}
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
    save_weights(model.write_folder(folder), weights)
    assert_is_model(convert(folder), model)
    weights["lm_head.weight"][-1, -1] += 1
    save_weights(folder, weights)
    assert "output.weight" in convert(folder).tensors


def test_generation_defaults(folder):
    TinyModel().write_folder(folder)
    sampling = {"temperature": 0.5, "top_k": 20, "top_p": 1, "repetition_penalty": 1.25}
    edit_json(folder / "generation_config.json", eos_token_id=[10, tiny_vocabulary.EOS, 11, 12], **sampling)
    metadata = convert(folder).metadata
    assert [metadata[f"general.sampling.{key}"] for key in ("temp", "top_k", "top_p", "penalty_repeat")] == [
        *sampling.values()
    ]
    assert [metadata[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eot")] == [tiny_vocabulary.EOS, 10]
    assert Tokenizer.from_metadata(metadata).end_tokens >= {10, 11, 12, tiny_vocabulary.EOS}


def test_chat_templates_wherever_they_are_kept(folder):
    TinyModel().write_folder(folder)
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    metadata = convert(folder).metadata
    assert (metadata["tokenizer.chat_template"], metadata["tokenizer.chat_template.tool_use"]) == ("plain", "tools")
    (folder / "chat_template.jinja").write_text("own\nfile é", "utf-8-sig", newline="\r\n")
    assert convert(folder).metadata["tokenizer.chat_template"] == "own\nfile é"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(folder, encoding):
    model = TinyModel()
    (model.write_folder(folder) / "config.json").write_text(
        json.dumps(model.config(), indent=2), encoding, newline="\r\n"
    )
    assert_is_model(convert(folder), model)


TEXTS = ["the theory of the thing", " two  spaces\nand é 😀 12", "Hello world"]


def assert_same_ids(folder, encode_text):
    tokenizer = Tokenizer.from_metadata(convert(folder).metadata)
    assert [tokenizer.encode(text) for text in TEXTS] == [encode_text(text) for text in TEXTS]


@pytest.mark.parametrize("variant", ["plain", "digits", "bos", "no merges"])
def test_byte_level_vocabularies(folder, variant):
    tokenizer = tiny_vocabulary.hugging_face_tokenizer()
    if variant == "digits":
        steps = [tokenizers.pre_tokenizers.Digits(True), tokenizer.pre_tokenizer]
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
    elif variant == "bos":
        bos = [("<|endoftext|>", tiny_vocabulary.BOS)]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<|endoftext|> $A", special_tokens=bos)
    elif variant == "no merges":
        tokenizer.model = tokenizers.models.BPE(tokenizer.get_vocab(with_added_tokens=False), [])
    tokenizer.save(str(TinyModel().write_folder(folder) / "tokenizer.json"))
    assert_same_ids(folder, lambda text: tokenizer.encode(text).ids)
    assert convert(folder).metadata["tokenizer.ggml.pre"] == ("smollm" if variant == "digits" else "gpt-2")


@pytest.mark.parametrize("prefix", [True, False])
@pytest.mark.parametrize("form", ["tokenizer.model", "tokenizer.json"])
def test_sentencepiece_vocabularies(folder, form, prefix):
    import sentencepiece

    TinyModel().write_folder(folder, {"bos_token_id": 1, "eos_token_id": 2})
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "tokenizer_config.json", bos_token="<s>", eos_token={"content": "</s>"})
    with (folder / "tokenizer.model").open("wb") as stream:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the theory of the other thing and two worlds in spaces"]),
            model_writer=stream,
            model_type="bpe",
            vocab_size=310,
            byte_fallback=True,
            add_dummy_prefix=prefix,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    reference = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    if form == "tokenizer.json":
        ids = {reference.id_to_piece(token): token for token in range(len(reference))}
        cuts = ((piece[:at], piece[at:]) for piece in ids for at in range(1, len(piece)))
        merges = [(left, right) for left, right in cuts if left in ids and right in ids]
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first" if prefix else "never")
        tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
        tokenizer.save(str(folder / form))
        edit_json(folder / "tokenizer_config.json", add_bos_token=True)
    assert_same_ids(folder, lambda text: reference.encode(text, add_bos=True))
    assert convert(folder).metadata["tokenizer.ggml.token_type"][:4] == [2, 3, 3, 6]


def test_tokens_that_only_the_settings_add(folder):
    added = {"310": {"content": "<|new|>", "special": True}, "320": {"content": "<pad>", "special": True}}
    edit_json(TinyModel().write_folder(folder) / "tokenizer_config.json", added_tokens_decoder=added, pad_token="<pad>")
    metadata = convert(folder, notices=(notices := Notices())).metadata
    assert Tokenizer.from_metadata(metadata).encode("<|new|>") == [310]
    assert "tokenizer.ggml.padding_token_id" not in metadata
    assert "<pad>" in notices[0]


def assert_refused(folder, cause, quant="F16"):
    with pytest.raises(NoriaError, match=cause) as raised:
        convert(folder, quant)
    assert ".partial" not in str(raised.value)
    assert os.listdir(folder.parent) == [folder.name]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"factor": 2}}, "rope_type"),
        ({"rope_scaling": ROPE_SCALINGS["yarn"] | {"truncate": False}}, "truncate"),
        ({"rope_theta": float("nan")}, "rope_theta"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "128"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_hidden_layers": 1}, r"model\.layers\.1"),
        ({"num_hidden_layers": 3}, r"blk\.2.* is missing"),
        ({"num_key_value_heads": 4}, "attn_k"),
        ({"vocab_size": 400}, "embedding has 320 rows"),
        ({"vocab_size": 100}, "tokenizer has 302 tokens"),
        ({"eos_token_id": [1, 320]}, "outside the vocabulary"),
    ],
)
def test_a_bad_config_is_refused(folder, config, cause):
    assert_refused(TinyModel().write_folder(folder, config), cause)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("lm_head.weight", None, "lm_head"),
        ("model.layers.1.block_sparse_moe.experts.3.w2.weight", None, "expert 3"),
        ("model.layers.1.block_sparse_moe.experts.3.w2.weight", lambda values: values[1:], "differ in shape"),
        ("model.norm.weight", lambda values: values.astype(np.int8), "model.norm.weight is I8"),
        ("lm_head.weight", lambda values: np.where(values == values.max(), np.nan, values), "lm_head.weight .* NaN"),
        ("lm_head.weight", lambda values: values * 1e6, "too large for F16"),
        ("score.weight", lambda _: np.ones(4, np.float32), "score.weight"),
    ],
)
def test_bad_weights_are_refused(folder, name, change, cause):
    model = TinyModel("mixtral")
    weights = model.checkpoint()
    original = weights.pop(name, None)
    save_weights(model.write_folder(folder), weights | ({name: change(original)} if change else {}))
    assert_refused(folder, cause)


@pytest.mark.parametrize("damage", ["missing", "empty", "cut", "pointer"])
@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_damaged_file_is_named(folder, name, damage):
    path = TinyModel().write_folder(folder) / name
    if damage == "missing":
        path.unlink()
    elif damage == "pointer":
        path.write_text("version https://git-lfs.github.com/spec/v1\n")
    else:
        os.truncate(path, 0 if damage == "empty" else path.stat().st_size - 1)
    assert_refused(folder, name.removeprefix("model") + (".*Git LFS" if damage == "pointer" else ""))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "Whitespace"),
        ({"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}}, "WordLevel"),
    ],
)
def test_a_tokenizer_that_gguf_cannot_hold(folder, changes, cause):
    edit_json(TinyModel().write_folder(folder) / "tokenizer.json", **changes)
    assert_refused(folder, cause)


def test_a_disk_without_room_is_refused_at_once(folder, monkeypatch):
    usage = shutil.disk_usage(folder.parent)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert_refused(TinyModel().write_folder(folder), "the disk has")


def test_no_whole_tensor_is_ever_in_memory(folder, monkeypatch):
    monkeypatch.setattr(encode, "PIECE_VALUES", 4096)
    TinyModel(layers=1, feed_forward=8192).write_folder(folder)
    tracemalloc.start()
    try:
        convert(folder, "Q8_0")
        assert tracemalloc.get_traced_memory()[1] < 8192 * 128 * 4 / 2
    finally:
        tracemalloc.stop()


def test_the_command_writes_what_the_reference_reader_reads(noria, folder, tmp_path):
    result = noria("convert", TinyModel("qwen3").write_folder(folder), tmp_path / "out.gguf")
    assert (result.stdout, "Q8_0" in result.stderr) == ("", True)
    reader = gguf.GGUFReader(tmp_path / "out.gguf")
    assert reader.fields["general.name"].contents() == "checkpoint"
    assert {tensor.tensor_type.name for tensor in reader.tensors} == {"F32", "Q8_0"}


def test_the_command_refuses_wrong_usage(noria, folder, tmp_path):
    weights = TinyModel().write_folder(folder) / "model.safetensors"
    assert "hybrid-int4" in noria.error("convert", folder, tmp_path / "out.gguf", "--quant", "q3_k", code=2)
    assert "not replaced" in noria.error("convert", folder, weights, code=2)


def test_a_disk_that_fills_up_keeps_the_old_file(noria, folder, tmp_path):
    (output := tmp_path / "out.gguf").write_text("old")

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    assert "out.gguf" in noria.error("convert", TinyModel().write_folder(folder), output, preexec_fn=limit_file_size)
    assert (output.read_text(), sorted(os.listdir(tmp_path))) == ("old", ["checkpoint", "out.gguf"])
