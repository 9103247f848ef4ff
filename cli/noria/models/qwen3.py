"""Qwen3, dense or with experts: each query and key head is normalised."""

from noria.engine.program import RopeStyle
from noria.models.blocks import Decoder
from noria.models.family import Family
from noria.models.mixture import mixture


def build(model: Decoder) -> None:
    model.embed()
    for _ in model.layers():
        model.attention(head_norms=True)
        if model.has_experts:
            mixture(model)
        else:
            model.feed_forward()
    model.head()


QWEN3 = Family("qwen3", build, RopeStyle.HALVES, {"qwen3": {"head_dim": 128}})
QWEN3_MOE = Family("qwen3moe", build, RopeStyle.HALVES, {"qwen3_moe": {"norm_topk_prob": False}})
