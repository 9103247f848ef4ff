"""DeepSeek V4, under the publisher's tensor names or transformers'."""

import re
from collections.abc import Mapping
from typing import Any

from noria.errors import NoriaError
from noria.files.convert.checkpoint import Computed, Stored, Tensor
from noria.files.convert.families.deepseek_experts import ExpertsConfig
from noria.files.convert.settings import Settings
from noria.files.convert.small_floats import MXFP4_BLOCK, mxfp4_blocks

_RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
_COUNTS = {
    "q_lora_rank": ("attention.q_lora_rank", 1024),
    "sliding_window": ("attention.sliding_window", 128),
    "o_groups": ("attention.output_group_count", 8),
    "o_lora_rank": ("attention.output_lora_rank", 1024),
    "index_n_heads": ("attention.indexer.head_count", 64),
    "index_head_dim": ("attention.indexer.key_length", 128),
    "index_topk": ("attention.indexer.top_k", 512),
    "hc_mult": ("hyper_connection.count", 4),
    "hc_sinkhorn_iters": ("hyper_connection.sinkhorn_iterations", 20),
}

_PARTS = {"w1": "gate", "w3": "up", "w2": "down"}
# Each GGUF name, then the publisher's and transformers'.
_NAMES = [
    ("token_embd", "embed", "embed_tokens"),
    ("output", "head", "lm_head"),
    ("output_norm", "norm"),
    ("attn_norm", "attn_norm", "input_layernorm"),
    ("ffn_norm", "ffn_norm", "post_attention_layernorm"),
    ("attn_q_a", "attn.wq_a", "attn.q_a_proj"),
    ("attn_q_b", "attn.wq_b", "attn.q_b_proj"),
    ("attn_q_a_norm", "attn.q_norm", "attn.q_a_norm"),
    ("attn_kv", "attn.wkv", "attn.kv_proj"),
    ("attn_kv_a_norm", "attn.kv_norm", "attn.norm"),
    ("attn_output_a", "attn.wo_a", "attn.o_a_proj"),
    ("attn_output_b", "attn.wo_b", "attn.o_b_proj"),
    ("attn_sinks.weight", "attn.attn_sink", "attn.sinks"),
    ("indexer.attn_q_b", "attn.indexer.wq_b", "attn.compressor.indexer.q_b_proj"),
    ("indexer.proj", "attn.indexer.weights_proj", "attn.compressor.indexer.scorer.weights_proj"),
    ("exp_probs_b.bias", "mlp.gate.bias", "mlp.gate.e_score_correction_bias"),
    *(
        (f"ffn_{part}_shexp", f"mlp.shared_experts.{own}", f"mlp.shared_experts.{part}_proj")
        for own, part in _PARTS.items()
    ),
    *(
        (f"{gguf}_{part}.weight", f"{own}_{part}", theirs + part)
        for gguf, own, theirs in [
            ("output_hc", "hc_head", "hc_head.hc_"),
            ("hc_attn", "hc_attn", "attn_hc."),
            ("hc_ffn", "hc_ffn", "ffn_hc."),
        ]
        for part in ("fn", "base", "scale")
    ),
    *(
        (f"{gguf}_compressor_{parts[0]}", f"attn.{own}.{parts[1]}", f"attn.{theirs}.{parts[2]}")
        for gguf, own, theirs in [
            ("attn", "compressor", "compressor"),
            ("indexer", "indexer.compressor", "compressor.indexer"),
        ]
        for parts in [
            ("kv", "wkv", "kv_proj"),
            ("gate", "wgate", "gate_proj"),
            ("norm", "norm", "kv_norm"),
            ("ape.weight", "ape", "position_bias"),
        ]
    ),
]
_GATE = re.compile(r"model\.layers\.(\d{1,9})\.mlp\.gate\.(tid2eid|bias)")
_EXPERT = re.compile(r"model\.layers\.(\d{1,9})\.mlp\.experts\.(\d{1,9})\.(w[123])\.(?:weight|scale)")
_BYTES = ("I8", "U8")
_KEPT_EXACT = ("_fn.weight", "_ape.weight")


class Converter(ExpertsConfig):
    neutral_values: Mapping[str, list[Any]] = {
        "hidden_act": ["silu", "swish"],
        "num_key_value_heads": [1],
        "norm_topk_prob": [True],
    }
    renames: Mapping[str, str] = {name: names[0] for names in _NAMES for name in names[1:]}

    def read_settings(self, file: Settings) -> Settings:
        settings = super().read_settings(file)
        settings.values["intermediate_size"] = settings.count("moe_intermediate_size")
        settings.values["num_key_value_heads"] = settings.count("num_key_value_heads", 1)
        return settings

    def add_keys(self) -> None:
        settings = self.settings
        self.add_shape()
        self.add_experts()
        self.keys |= {gguf: settings.count(key, default) for key, (gguf, default) in _COUNTS.items()}
        listed = "mlp_layer_types" in settings
        hashed = self.leading("hash_moe", "moe") if listed else settings.optional("num_hash_layers", int, 3)
        self.keys |= {
            "hash_layer_count": min(max(hashed, 0), self.layers),
            "swiglu_clamp_exp": [settings.positive("swiglu_limit", 10.0)] * self.layers,
            "attention.compress_ratios": self._ratios(),
        }
        self._add_both_ropes()

    def _ratios(self) -> list[int]:
        settings = self.settings
        if "layer_types" not in settings:
            ratios = settings.require("compress_ratios", list)[: self.layers]
            if len(ratios) < self.layers or not all(
                type(ratio) is int and ratio in _RATIOS.values() for ratio in ratios
            ):
                settings.refuse("compress_ratios")
            return ratios
        if any(_RATIOS.get(kind) != rate for kind, rate in settings.section("compress_rates").values.items()):
            settings.refuse("compress_rates")
        kinds = settings.require("layer_types", list)[: self.layers]
        if len(kinds) < self.layers or not all(isinstance(kind, str) and kind in _RATIOS for kind in kinds):
            settings.refuse("layer_types")
        return [_RATIOS[kind] for kind in kinds]

    def _add_both_ropes(self) -> None:
        """GGUF's scaling is that of the compressed layers, and its base that of the others."""
        settings, rope = self.settings, self.rope_settings()
        near, far = (rope.section("main"), rope.section("compress")) if "main" in rope else (settings, rope)
        share = far.positive("partial_rotary_factor", settings.positive("partial_rotary_factor", 0.125))
        self.add_rope(far, settings.count("qk_rope_head_dim", max(int(self.head_size * min(share, 1)), 1)))
        if near is not settings:
            self.keys["attention.compress_rope_freq_base"] = self.keys["rope.freq_base"]
        self.keys["rope.freq_base"] = near.positive("rope_theta", 10_000.0)
        if far.positive("attention_factor", 1.0) != 1:
            far.refuse("attention_factor")
        self.keys.pop("rope.scaling.attn_factor", None)

    def usual_name(self, name: str) -> str:
        name = name.removeprefix("model.").replace(".self_attn.", ".attn.").replace(".ffn.", ".mlp.")
        return f"model.{name}" if name.startswith("layers.") else name

    def interleaved_head_size(self, name: str) -> None:
        """These checkpoints already rotate neighbours."""

    def place(self, stored: Stored, checkpoint: Mapping[str, Stored]) -> Mapping[str, Tensor] | None:
        match = _GATE.fullmatch(stored.name)
        if match and match[2] == "tid2eid":
            table = stored.expect(range(2, 3), ("I32", "I64"))
            return {f"blk.{match[1]}.ffn_gate_tid2eid.weight": Tensor(table.shape, [table], "I32")}
        if match and int(match[1]) < self.keys["hash_layer_count"]:
            return {}  # a selection bias, where the token selects
        if match := _EXPERT.fullmatch(stored.name):
            layer, expert, part = match.groups()
            stem = f"model.layers.{layer}.mlp.experts.{{}}.{part}"
            first = checkpoint.get(f"{stem.format(0)}.weight")
            if first and first.dtype in _BYTES and int(expert) < self.keys["expert_count"]:
                name = f"blk.{layer}.ffn_{_PARTS[part]}_exps.weight"
                return {name: self._four_bit_stack(first, stem, checkpoint)} if stored is first else {}
        return super().place(stored, checkpoint)

    def _four_bit_stack(self, first: Stored, stem: str, checkpoint: Mapping[str, Stored]) -> Tensor:
        """The published experts are MXFP4, and stay so."""
        rows, pairs = first.expect(range(2, 3), _BYTES).shape
        shape = (rows, 2 * pairs)

        def expert(index: int) -> Computed:
            name = stem.format(index)
            codes, scales = checkpoint.get(f"{name}.weight"), checkpoint.get(f"{name}.scale")
            if not codes or codes.expect(dtypes=_BYTES).shape != first.shape:
                raise NoriaError(f"{first.path}: {name}.weight is missing, or differs from {first.name} in shape")
            if not scales or scales.expect(dtypes=["F8_E8M0", "U8"]).shape != (rows, shape[1] / MXFP4_BLOCK):
                raise NoriaError(f"{codes.path}: {codes.name} has no scale for every {MXFP4_BLOCK} values")
            exponents = scales._replace(dtype="U8")
            return Computed(codes, shape, lambda: mxfp4_blocks(codes.read(), exponents.read()))

        count = self.keys["expert_count"]
        return Tensor((count, *shape), [expert(index) for index in range(count)], "MXFP4")

    def revise(self, name: str, tensor: Tensor) -> Tensor:
        """What steers the streams and the pools is small, and stays as exact as a router."""
        return tensor._replace(type="F32") if name.endswith(_KEPT_EXACT) else tensor
