"""DeepSeek V2 and V3, Kimi K2 and GLM-4.7 Flash: latent attention, and experts after a few dense layers."""

from collections.abc import Mapping
from typing import Any

from noria.engine.program import RopeStyle, Scoring
from noria.models.blocks import Decoder
from noria.models.family import Family
from noria.models.latent import LatentAttention
from noria.models.mixture import Routing, leading_dense_layers, mixture


def build(model: Decoder) -> None:
    attention, dense_layers = LatentAttention(model), leading_dense_layers(model)
    # Some files do not name their scoring. A selection bias came with the sigmoid.
    scorings = (Scoring.SOFTMAX, Scoring.SIGMOID)
    has_bias = model.source.has(f"blk.{dense_layers}.exp_probs_b.bias")
    routing = Routing(scorings[::-1] if has_bias else scorings, normalize=False)
    model.embed()
    for layer in model.layers():
        attention.add()
        if layer < dense_layers:
            model.feed_forward()
        else:
            mixture(model, routing)
    model.head()


_V2 = {"q_lora_rank": 1536, "n_shared_experts": 2, "scoring_func": "softmax", "topk_method": "greedy"}
_V3 = {
    "q_lora_rank": 1536,
    "first_k_dense_replace": 3,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
}
_GLM = {"q_lora_rank": 768, "routed_scaling_factor": 1.8, "norm_topk_prob": True, "rms_norm_eps": 1e-5}
MODEL_TYPES: dict[str, Mapping[str, Any]] = {
    "deepseek_v2": _V2,
    "deepseek_v3": _V3,
    "kimi_k2": _V3,
    "glm4_moe_lite": _GLM | {"first_k_dense_replace": 1},
}
DEEPSEEK2 = Family("deepseek2", build, RopeStyle.PAIRS, MODEL_TYPES, converter="deepseek2")
