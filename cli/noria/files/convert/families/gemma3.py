"""Gemma 2 and 3. Their norms store the weight less one."""

import math
from collections.abc import Mapping
from typing import Any

from noria.files.convert.checkpoint import Stored, Tensor
from noria.files.convert.config import Config
from noria.files.convert.settings import Settings
from noria.models.gemma3 import PERIODS, usual_scale


class Gemma(Config):
    """What every generation shares."""

    neutral_values: Mapping[str, list[Any]] = {
        **Config.neutral_values,
        "hidden_act": ["gelu_pytorch_tanh"],
        "hidden_activation": ["gelu_pytorch_tanh"],
        "use_bidirectional_attention": [False, "vision"],
    }
    renames: Mapping[str, str] = {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    vocabulary_keys: Mapping[str, Any] = {"tokenizer.ggml.add_bos_token": True}

    def add_cap(self, key: str) -> None:
        if key in self.settings:
            self.keys[key] = self.settings.positive(key)

    def add_sliding_rope(self) -> None:
        rope = self.settings.section("rope_parameters").section("sliding_attention")
        self.refuse_unsupported(rope)
        if rope.optional("rope_type", str, "default") != "default":
            rope.refuse("rope_type")
        self.keys["rope.freq_base_swa"] = rope.positive(
            "rope_theta", self.settings.positive("rope_local_base_freq", 1e4)
        )

    def rope_settings(self) -> Settings:
        rope = super().rope_settings()
        return rope.section("full_attention") if "full_attention" in rope else rope


class Converter(Gemma):
    def add_keys(self) -> None:
        settings = self.settings
        self.add_shape()
        self.add_windows(PERIODS[self.architecture])
        self.add_rope(self.rope_settings())
        self.add_cap("final_logit_softcapping")
        if self.architecture == "gemma2":
            self.add_cap("attn_logit_softcapping")
        elif "attn_logit_softcapping" in settings:
            settings.refuse("attn_logit_softcapping")
        else:
            self.add_sliding_rope()
        width, heads = self.keys["embedding_length"], self.keys["attention.head_count"]
        scale = settings.positive("query_pre_attn_scalar") ** -0.5
        if not math.isclose(scale, usual_scale(self.architecture, self.layers, width, heads, self.head_size)):
            self.keys["attention.scale"] = scale
            self.notices.append("query_pre_attn_scalar is unusual, which Noria honours and llama.cpp ignores")

    def revise(self, name: str, tensor: Tensor) -> Tensor:
        stored = tensor.parts[0]
        if name.endswith("norm.weight") and isinstance(stored, Stored):
            return Tensor.changed(stored, lambda values: values + 1)
        return tensor
