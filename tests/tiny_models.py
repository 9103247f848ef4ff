"""Seeded tiny models of every family, as GGUF files and as Hugging Face folders with the same weights.

Nothing here uses Noria's converter, so each can check the other. Float weights come from NumPy's frozen
RandomState, because committed references depend on them.
"""

import json
import math
import zlib
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType

import tiny_vocabulary
from noria.engine import synthetic
from noria.engine.random_blocks import random_blocks

FLOAT_TYPES = list(synthetic.FLOAT_TYPES)
QUANT_TYPES = list(synthetic.QUANT_TYPES)
TYPES = FLOAT_TYPES + QUANT_TYPES

# family: (GGUF architecture, transformers' class)
_NAMES = {
    "llama": ("llama", "LlamaForCausalLM"),
    "mixtral": ("llama", "MixtralForCausalLM"),
    "qwen2": ("qwen2", "Qwen2ForCausalLM"),
    "qwen3": ("qwen3", "Qwen3ForCausalLM"),
    "qwen3moe": ("qwen3moe", "Qwen3MoeForCausalLM"),
    "granite": ("granite", "GraniteForCausalLM"),
    "granitemoe": ("granitemoe", "GraniteMoeForCausalLM"),
}
FAMILIES = list(_NAMES)
MOE_FAMILIES = ["mixtral", "qwen3moe", "granitemoe"]

# Values for TinyModel.rope, as in a config.json.
ROPE_SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "yarn": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
}


class Notices(list):
    """A reporter that only collects."""

    shows_bars = False
    notice = list.append

    def status(self, _):
        pass

    def bar(self, *_):
        return nullcontext()


class Tensor(NamedTuple):
    type: str
    data: np.ndarray  # the bytes of each row, slowest dimension first

    @classmethod
    def encode(cls, values, type="F32"):
        data = gguf.quants.quantize(np.asarray(values, np.float32), Type[type])
        return cls(type, np.ascontiguousarray(data).view(np.uint8))

    def values(self):
        return gguf.quants.dequantize(self.data, Type[self.type])


def random_tensor(type, shape, seed=0, deviation=1.0):
    """Values of about that deviation. A quantised tensor is random bytes with finite scales of both signs."""
    if type in FLOAT_TYPES:
        return Tensor.encode(np.random.RandomState(seed).normal(0, deviation, shape), type)
    blocks = random_blocks(type, math.prod(shape), deviation, np.random.default_rng(seed))
    return Tensor(type, blocks.reshape(*shape[:-1], -1))


def write_gguf(path, metadata, tensors=None, **writer_options):
    """Write plain values (or gguf.GGUFValue, to choose the type) and Tensors or arrays. None leaves a key out.

    Returns the path, or that of the first shard.
    """
    writer = gguf.GGUFWriter(path, "", **writer_options)
    writer.kv_data[0].clear()
    for key, value in metadata.items():
        if isinstance(value, gguf.GGUFValue):
            writer.add_key_value(key, value.value, value.type, value.sub_type)
        elif type(value) is int and value >= 0:
            writer.add_key_value(key, value, GGUFValueType.UINT32 if value < 2**32 else GGUFValueType.UINT64)
        elif value is not None:
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
    writer.data_alignment = metadata.get("general.alignment") or writer.data_alignment
    for name, tensor in (tensors or {}).items():
        if tensor is not None:
            tensor = tensor if isinstance(tensor, Tensor) else Tensor.encode(tensor)
            writer.add_tensor(name, tensor.data, raw_dtype=Type[tensor.type])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(path))[0]


@dataclass
class TinyModel:
    family: str = "llama"
    type: str = "F32"  # of the matrices; norms, biases and routers are F32
    layers: int = 2
    width: int | None = None  # 128, or one block
    heads: int = 4
    kv_heads: int = 2
    head_size: int | None = None  # width / heads, but 64 for Qwen3, whose heads need not add up to the width
    feed_forward: int | None = None  # of one expert too; 96, in whole blocks
    experts: int = 8
    used_experts: int = 2
    vocabulary: int = 320
    context: int = 512
    tied: bool = False
    biases: bool = False  # on all four attention matrices; qwen2 always has its three
    rope_base: float = 10000.0
    rope: dict | None = None
    seed: int = 0

    def __post_init__(self):
        block = synthetic.block_values(self.type)
        self.width = self.width or max(block, 128)
        self.feed_forward = self.feed_forward or -(-96 // block) * block
        self.head_size = self.head_size or (64 if self.family.startswith("qwen3") else self.width // self.heads)
        self.architecture = _NAMES[self.family][0]
        self.is_moe = self.family in MOE_FAMILIES

    def _shapes(self):
        width, inner = self.width, self.feed_forward
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        attention = {"q": (queries, width), "k": (keys, width), "v": (keys, width), "output": (width, queries)}
        block = {"attn_norm.weight": (width,)} | {f"attn_{part}.weight": shape for part, shape in attention.items()}
        biased = "qkv" if self.family == "qwen2" else attention if self.biases else ()
        block |= {f"attn_{part}.bias": attention[part][:1] for part in biased}
        if self.family.startswith("qwen3"):
            block |= {"attn_q_norm.weight": (self.head_size,), "attn_k_norm.weight": (self.head_size,)}
        block["ffn_norm.weight"] = (width,)
        feed_forward = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        if self.is_moe:
            block["ffn_gate_inp.weight"] = (self.experts, width)
            block |= {f"ffn_{part}_exps.weight": (self.experts, *shape) for part, shape in feed_forward.items()}
        else:
            block |= {f"ffn_{part}.weight": shape for part, shape in feed_forward.items()}
        shapes = {"token_embd.weight": (self.vocabulary, width), "output_norm.weight": (width,)}
        if not self.tied:
            shapes["output.weight"] = (self.vocabulary, width)
        return shapes | {f"blk.{i}.{name}": shape for i in range(self.layers) for name, shape in block.items()}

    def _tensor(self, name, shape):
        seed = [self.seed, zlib.crc32(name.encode())]
        if len(shape) == 1:
            return Tensor.encode(np.random.RandomState(seed).normal(1 if "norm" in name else 0, 0.25, shape))
        # Every layer moves the state about as much as the embedding does, and logits spread over a few units.
        gain = 2 if name.startswith(("output", "token_embd")) or "gate_inp" in name else 1
        deviation = 1 if name.startswith("token_embd") and not self.tied else gain / math.sqrt(shape[-1])
        return random_tensor("F32" if "gate_inp" in name else self.type, shape, seed, deviation)

    def _llama3_rope_factors(self):
        turns = self.rope["original_max_position_embeddings"] / (2 * np.pi)
        turns /= self.rope_base ** (np.arange(0, self.head_size, 2) / self.head_size)
        limits = [self.rope["low_freq_factor"], self.rope["high_freq_factor"]]
        return 1 / np.interp(turns, limits, [1 / self.rope["factor"], 1])

    def tensors(self):
        """By their GGUF names, in GGUF's layout."""
        tensors = {name: self._tensor(name, shape) for name, shape in self._shapes().items()}
        if self.rope and self.rope["rope_type"] == "llama3":
            tensors["rope_freqs.weight"] = Tensor.encode(self._llama3_rope_factors())
        return tensors

    def _settings(self):
        """(key in config.json, GGUF key after the architecture, value)"""
        yield "num_hidden_layers", "block_count", self.layers
        yield "max_position_embeddings", "context_length", self.context
        yield "hidden_size", "embedding_length", self.width
        yield "intermediate_size", "feed_forward_length", self.feed_forward * (3 if self.family == "qwen3moe" else 1)
        yield "num_attention_heads", "attention.head_count", self.heads
        yield "num_key_value_heads", "attention.head_count_kv", self.kv_heads
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            yield "head_dim", key, self.head_size
        yield "rms_norm_eps", "attention.layer_norm_rms_epsilon", 1e-5
        yield "rope_theta", "rope.freq_base", self.rope_base
        yield "vocab_size", "vocab_size", self.vocabulary
        if self.is_moe:
            yield "num_experts" if self.family == "qwen3moe" else "num_local_experts", "expert_count", self.experts
            yield "num_experts_per_tok", "expert_used_count", self.used_experts
        if self.family == "qwen3moe":
            yield "moe_intermediate_size", "expert_feed_forward_length", self.feed_forward
        if self.family.startswith("granite"):
            yield "attention_multiplier", "attention.scale", 0.25
            yield "embedding_multiplier", "embedding_scale", 1.5
            yield "residual_multiplier", "residual_scale", 0.75
            yield "logits_scaling", "logit_scale", 1.25

    def metadata(self):
        shape = {key: value for _, key, value in self._settings()}
        if self.rope and self.rope["rope_type"] != "llama3":
            shape["rope.scaling.type"] = self.rope["rope_type"]
            shape["rope.scaling.factor"] = self.rope["factor"]
            if self.rope["rope_type"] == "yarn":
                shape["rope.scaling.original_context_length"] = self.rope["original_max_position_embeddings"]
        general = {"general.architecture": self.architecture, "general.name": f"tiny {self.family}"}
        shape = {f"{self.architecture}.{key}": value for key, value in shape.items()}
        return general | shape | tiny_vocabulary.gguf_metadata(self.vocabulary)

    def write_gguf(self, path, metadata=None, tensors=None, **writer_options):
        """`metadata` and `tensors` add, replace or (with None) remove; `split_max_tensors=N` writes shards."""
        return write_gguf(path, self.metadata() | (metadata or {}), self.tensors() | (tensors or {}), **writer_options)

    def config(self):
        """config.json, as transformers 4 writes it."""
        config = {key: value for key, _, value in self._settings()} | {
            "architectures": [_NAMES[self.family][1]],
            "model_type": "qwen3_moe" if self.family == "qwen3moe" else self.family,
            "hidden_act": "silu",
            "tie_word_embeddings": self.tied,
            "attention_bias": self.biases,
            "rope_scaling": self.rope,
            "bos_token_id": tiny_vocabulary.BOS,
            "eos_token_id": tiny_vocabulary.EOS,
        }
        return config | ({"norm_topk_prob": True} if self.family == "qwen3moe" else {})

    def _expert_weights(self, router, gate, up, down):
        if self.family == "granitemoe":
            parts = {"router.layer": router, "input_linear": np.concatenate([gate, up], 1), "output_linear": down}
            return {f"block_sparse_moe.{name}.weight": values for name, values in parts.items()}
        mixtral = self.family == "mixtral"
        module = "block_sparse_moe" if mixtral else "mlp"
        names = ["w1", "w3", "w2"] if mixtral else ["gate_proj", "up_proj", "down_proj"]
        return {f"{module}.gate.weight": router} | {
            f"{module}.experts.{expert}.{name}.weight": stack[expert]
            for name, stack in zip(names, [gate, up, down], strict=True)
            for expert in range(self.experts)
        }

    def checkpoint(self):
        """The dequantised weights, by the names and in the layout of published checkpoints."""
        values = {name: tensor.values() for name, tensor in self.tensors().items()}
        outer = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
        inner = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
        inner |= {f"attn_{part}": f"self_attn.{part[0]}_proj" for part in ("q", "k", "v", "output")}
        inner |= {f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"}
        inner |= {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}
        weights = {f"{outer[name]}.weight": values[key] for name in outer if (key := f"{name}.weight") in values}
        for layer in range(self.layers):
            block = {}
            for name, kind in ((name, kind) for name in inner for kind in ("weight", "bias")):
                if (weight := values.get(f"blk.{layer}.{name}.{kind}")) is None:
                    continue
                if name in ("attn_q", "attn_k") and not self.family.startswith("qwen"):
                    # These GGUFs rotate neighbouring values; transformers rotates the two halves of a head.
                    rows = np.arange(len(weight)).reshape(-1, self.head_size)
                    weight = weight[np.hstack([rows[:, 0::2], rows[:, 1::2]]).ravel()]
                block[f"{inner[name]}.{kind}"] = weight
            if self.is_moe:
                parts = ("gate_inp", "gate_exps", "up_exps", "down_exps")
                block |= self._expert_weights(*(values[f"blk.{layer}.ffn_{part}.weight"] for part in parts))
            weights |= {f"model.layers.{layer}.{name}": np.ascontiguousarray(weight) for name, weight in block.items()}
        return weights

    def write_folder(self, folder, config=None):
        """A folder that transformers loads. `config` adds or replaces keys of config.json."""
        from safetensors.numpy import save_file

        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        save_file(self.checkpoint(), folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(self.config() | (config or {})))
        tiny_vocabulary.write_tokenizer(folder)
        return folder
