"""DeepSeek's way of describing experts, which GLM shares."""

import re
from collections.abc import Mapping
from typing import Any

from noria.files.convert.checkpoint import Stored, Tensor
from noria.files.convert.config import Config

_GATING = {"softmax": 1, "sigmoid": 2, "sqrtsoftplus": 4}
_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.")


class ExpertsConfig(Config):
    neutral_values: Mapping[str, list[Any]] = {
        **Config.neutral_values,
        "moe_layer_freq": [1],
        "rope_interleave": [True],
    }
    renames: Mapping[str, str] = {"mlp.gate.e_score_correction_bias": "exp_probs_b.bias"}

    def add_experts(self) -> None:
        settings = self.settings
        if (scoring := settings.optional("scoring_func", str, "sigmoid")) not in _GATING:
            settings.refuse("scoring_func")
        self.keys |= {
            "expert_count": settings.count("n_routed_experts"),
            "expert_used_count": settings.count("num_experts_per_tok"),
            "expert_shared_count": settings.count("n_shared_experts", 1),
            "expert_feed_forward_length": settings.count("moe_intermediate_size"),
            "expert_weights_scale": settings.positive("routed_scaling_factor", 1.0),
            "expert_weights_norm": settings.optional("norm_topk_prob", bool, False),
            "expert_gating_func": _GATING[scoring],
        }

    def add_groups_and_dense_layers(self) -> None:
        settings = self.settings
        method = settings.optional("topk_method", str, "noaux_tc")
        if method not in ("greedy", "group_limited_greedy", "noaux_tc"):
            settings.refuse("topk_method")
        if method != "greedy" and settings.count("n_group", 1) > 1:
            self.keys["expert_group_count"] = settings.count("n_group")
            self.keys["expert_group_used_count"] = settings.count("topk_group")
        kinds = settings.optional("mlp_layer_types", list, None)
        dense = self.leading("dense", "sparse") if kinds else settings.optional("first_k_dense_replace", int, 0)
        self.keys["leading_dense_block_count"] = min(max(dense, 0), self.layers)

    def leading(self, first: str, later: str) -> int:
        """How many layers are of the first kind, which must all come before the others."""
        kinds = self.settings.require("mlp_layer_types", list)[: self.layers]
        count = kinds.count(first)
        if kinds != [first] * count + [later] * (self.layers - count):
            self.settings.refuse("mlp_layer_types")
        return count

    def place(self, stored: Stored, checkpoint: Mapping[str, Stored]) -> Mapping[str, Tensor] | None:
        """The layers that predict further tokens are left out."""
        layer = _LAYER.match(stored.name)
        if layer and int(layer[1]) >= self.layers and f"{layer[0]}eh_proj.weight" in checkpoint:
            return {}
        return {} if stored.name.startswith("mtp.") else None
