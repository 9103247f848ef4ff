"""Gemma 4. Its layers without a window have larger heads, which rotate only in part."""

import re
from collections.abc import Mapping

from noria.engine.binding import lib
from noria.files.convert.checkpoint import Stored, Tensor
from noria.files.convert.families.gemma3 import Gemma
from noria.files.convert.settings import Settings
from noria.models.gemma3 import PERIODS
from noria.models.rope import FACTORS, STILL

_EXPERT_SCALES = re.compile(r"model\.layers\.(\d{1,9})\.router\.per_expert_scale")
_USUAL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}


class Converter(Gemma):
    renames: Mapping[str, str] = {
        **Gemma.renames,
        "layer_scalar": "layer_output_scale.weight",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "experts.down_proj": "ffn_down_exps.weight",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
    }

    def add_keys(self) -> None:
        settings = self.settings
        self.add_shape()
        slides = [*self.add_windows(PERIODS["gemma4"])[:-1], False]  # as transformers has it, whatever the list says
        self._add_heads(slides)
        self.add_sliding_rope()
        self.add_cap("final_logit_softcapping")
        shared = settings.count_or_zero("num_kv_shared_layers")
        self.keys |= {
            "attention.sliding_window_pattern": slides,
            "attention.shared_kv_layers": shared,
            "embedding_length_per_layer_input": settings.count_or_zero("hidden_size_per_layer_input"),
        }
        if settings.optional("use_double_wide_mlp", bool, False):
            size = self.keys["feed_forward_length"]
            self.keys["feed_forward_length"] = [size * (1 + (n >= self.layers - shared)) for n in range(self.layers)]
        if settings.optional("enable_moe_block", bool, False):
            self.keys |= {
                "expert_count": settings.count("num_experts"),
                "expert_used_count": settings.count("top_k_experts"),
                "expert_feed_forward_length": settings.count("moe_intermediate_size"),
            }

    def _whole_layers(self, slides: list[bool]) -> Settings:
        """What the layers without a window have of their own."""
        settings = self.settings
        if "per_layer_config" not in settings:
            own = {"head_dim": settings.values["global_head_dim"]}
            if settings.optional("attention_k_eq_v", bool, False):
                own["num_key_value_heads"] = settings.values.get("num_global_key_value_heads")
            return Settings(settings.path, own)
        listed = {key.lstrip("0") or "0": own for key, own in settings.require("per_layer_config", dict).items()}
        last = Settings(settings.path, listed).section(str(self.layers - 1))
        alike = {str(layer): last.values for layer in range(self.layers) if not slides[layer] and last.values}
        if listed != alike or last.values.keys() - {"head_dim", "num_key_value_heads"}:
            settings.refuse("per_layer_config")
        return last

    def _add_heads(self, slides: list[bool]) -> None:
        whole, sliding_heads = self._whole_layers(slides), self.keys["attention.head_count_kv"]
        size = whole.count("head_dim", self.head_size, most=lib.NORIA_MAX_HEAD_SIZE)
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            self.keys |= {key: size, f"{key}_swa": self.head_size}
        if (heads := whole.count("num_key_value_heads", sliding_heads)) != sliding_heads:
            self.keys["attention.head_count_kv"] = [sliding_heads if sliding else heads for sliding in slides]

        rope = self.rope_settings() if "rope_parameters" in self.settings else Settings(whole.path, _USUAL_ROPE)
        if rope.values.get("rope_type") != "proportional":
            rope.refuse("rope_type")
        if rope.positive("factor", 1.0) != 1:
            rope.refuse("factor")
        self.keys["rope.freq_base"] = rope.positive("rope_theta")
        turning = int(size * rope.positive("partial_rotary_factor", 1.0) // 2)
        self.constants[FACTORS] = [1.0 if pair < turning else STILL for pair in range(size // 2)]

    def place(self, stored: Stored, checkpoint: Mapping[str, Stored]) -> Mapping[str, Tensor] | None:
        if match := _EXPERT_SCALES.fullmatch(stored.name):
            self.constants[f"blk.{match[1]}.ffn_down_exps.scale"] = stored.expect(range(1, 2)).read().tolist()
            return {}
        return None
