"""Qwen3.5 and Qwen3-Next: the layouts of their files, and what chats and caches reuse of a recurrent state."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from conformance.harness import assert_close, assert_same_bits, chunked
from families import TOKENS, all_cases
from families.editing import rewrite
from noria.errors import NoriaError
from noria.files.convert.conversion import Conversion
from noria.files.gguf_reader import ModelFile
from noria.models import build_program
from ranked import on_ranks
from streamed_models import CPU, load
from tiny_models import Notices

CASES = all_cases()
STEPS = chunked(TOKENS, [40, 1])
PROMPT = "xyzzq" * 80  # a token a letter
LETTERS = [argument for letter in b"jkqvxz" for argument in ("-l", f"{letter}+100")]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recurrent")
    return {name: CASES[name].write_gguf(folder) for name in ("qwen35", "qwen3next", "fwkv")}


def merge_inputs(tensors):
    """As llama.cpp now converts dense models."""
    for layer in "blk.0.", "blk.2.":
        for merged, parts in (
            ("attn_qkv_gate", ["attn_qkv", "attn_gate"]),
            ("ssm_beta_alpha", ["ssm_beta", "ssm_alpha"]),
        ):
            tensors[f"{layer}{merged}.weight"] = np.vstack([tensors.pop(f"{layer}{part}.weight") for part in parts])


def group_inputs(tensors):
    """As it first converted Qwen3-Next: the checkpoint's matrix, unchanged."""
    weights = CASES["qwen3next"].weights()
    for layer in range(3):
        del tensors[f"blk.{layer}.attn_qkv.weight"], tensors[f"blk.{layer}.attn_gate.weight"]
        tensors[f"blk.{layer}.ssm_in.weight"] = weights[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"]


def add_prediction_layer(tensors):
    tensors["blk.3.nextn.eh_proj.weight"] = np.zeros((64, 128), np.float32)
    tensors["blk.3.attn_norm.weight"] = np.ones(64, np.float32)


@pytest.fixture(scope="module")
def other_layouts(files):
    predicting = {
        "block_count": 4,
        "nextn_predict_layers": 1,
        "attention.recurrent_layers": None,
        "full_attention_interval": 2,
    }
    changes = [
        ("qwen35", merge_inputs, {}),
        ("qwen3next", group_inputs, {}),
        ("qwen35", add_prediction_layer, predicting),
    ]
    return [
        (files[name], rewrite(files[name], files[name].with_stem(change.__name__), keys, change))
        for name, change, keys in changes
    ]


def test_every_layout_gives_the_same_bits(other_layouts):
    for usual, other in other_layouts:
        assert_same_bits(CPU.run(load(other), STEPS), CPU.run(load(usual), STEPS))


@pytest.mark.parametrize("ranks", [4])
@on_ranks
def test_ranks_share_every_layout_and_save_their_slots(ranks, other_layouts):
    for _, path in other_layouts:
        program = load(path)
        expected = ranks.run(program, STEPS)
        assert_close(expected, CPU.run(program, STEPS), 5e-3)
        with ranks.open(program, STEPS) as runtime:
            runtime.step(STEPS[0])
            page, slot = runtime.read_page(0), runtime.read_slot(0, 40, 40)
        with ranks.open(program, STEPS) as runtime:
            runtime.write_page(0, page), runtime.write_slot(0, slot)
            assert runtime.step(STEPS[1]).buffer() == expected[-1].tobytes()


def test_the_published_checkpoint_has_a_tower_and_a_prediction_layer(files, tmp_path):
    case = CASES["qwen35"]
    folder = case.write_folder(tmp_path / "whole")
    weights = {name.replace("model.", "model.language_model.", 1): w for name, w in case.weights().items()}
    extra = dict.fromkeys(["model.visual.pos_embed.weight", "mtp.fc.weight"], np.ones((4, 4), np.float32))
    save_file(weights | extra, folder / "model.safetensors")
    config = {"model_type": "qwen3_5", "text_config": case.config, "vision_config": {"depth": 2}}
    (folder / "config.json").write_text(json.dumps(config))
    Conversion(folder, "whole", "F32").write(tmp_path / "whole.gguf", Notices())
    assert_same_bits(CPU.run(load(tmp_path / "whole.gguf"), STEPS), CPU.run(load(files["qwen35"]), STEPS))


def test_the_first_layer_runs_alone(files):
    assert np.isfinite(CPU.run(build_program(ModelFile.open(files["qwen3next"]), num_layers=1), STEPS)).all()


@pytest.mark.parametrize(
    ("key", "value", "problem"),
    [
        ("ssm.group_count", 4, "a divisor of the 6 value heads"),
        ("ssm.conv_kernel", 3, "ssm_conv1d.weight has the shape"),
        ("ssm.conv_kernel", 65, "from 1 to 64"),
        ("ssm.state_size", 512, "from 1 to 256"),
        ("attention.recurrent_layers", [True], "one for each layer"),
        ("attention.recurrent_layers", ["a", "b", "c"], "true or false"),
    ],
)
def test_impossible_settings_are_named(files, tmp_path, key, value, problem):
    with pytest.raises(NoriaError, match=problem):
        load(rewrite(files["qwen35"], tmp_path / "changed.gguf", {key: value}))


def replies(noria, *arguments, **options):
    done = noria(*arguments, "-s", 1, "-n", 40, "--logprobs", 0, *LETTERS, **options)
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_a_chat_whose_template_rewrites_the_last_turn(noria, files, tmp_path):
    """As Qwen's does, it opens a thinking block that later turns lack. A saved chat resumes at the same place."""
    (tmp_path / "template").write_text(
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
        "{{ '<|im_start|>assistant\\n<think>\\n\\n</think>\\n\\n' }}"
    )
    chat = ["-m", files["qwen35"], "-i", "--chat-template-file", "template"]
    first, second = replies(noria, *chat, "--pld", input=f"{PROMPT[:150]}\n/save chat.json\ntwo", cwd=tmp_path)
    assert second["stats"]["reused_tokens"] == first["stats"]["prompt_tokens"] - 4
    for forget in False, True:
        for path in set(tmp_path.glob("chat*")) - {tmp_path / "chat.json"} if forget else ():
            path.unlink()
        [resumed] = replies(noria, *chat, input="/load chat.json\ntwo", cwd=tmp_path)
        assert resumed["logprobs"] == second["logprobs"]
        assert resumed["stats"]["reused_tokens"] == (0 if forget else second["stats"]["reused_tokens"])


@pytest.mark.parametrize("name", ["qwen35", "fwkv"])
def test_a_prompt_cache_resumes_from_its_nearest_checkpoint(noria, files, tmp_path, name):
    def run(prompt, *arguments):
        [reply] = replies(noria, "-m", files[name], "--raw", "-p", prompt, *arguments)
        return reply["logprobs"], reply["stats"]["reused_tokens"]

    cache = ["--prompt-cache", tmp_path / "state"]
    assert (run(PROMPT, *cache)[0], 399) == run(PROMPT, *cache)
    assert run(PROMPT[:300] + "#" * 50, *cache) == (run(PROMPT[:300] + "#" * 50)[0], 400 - 256)
    assert run(PROMPT[:300] + "%", *cache)[1] == 300


def test_a_damaged_slot_is_a_miss(noria, files, tmp_path):
    arguments = ["-m", files["qwen35"], "--raw", "-p", PROMPT, "-n", 1, "--json", "--prompt-cache", tmp_path / "state"]
    noria(*arguments)
    data = bytearray((tmp_path / "state").read_bytes())
    data[-100] ^= 1
    (tmp_path / "state").write_bytes(data)
    done = noria(*arguments)
    assert "damaged" in done.stderr
    assert json.loads(done.stdout)["stats"]["reused_tokens"] == 0
