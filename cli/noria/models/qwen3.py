"""Qwen3, dense or with experts: each query and key head is normalised."""

from noria.engine.program import RopeStyle
from noria.models.blocks import Decoder


def build(model: Decoder) -> None:
    rope = model.rope(RopeStyle.HALVES)
    model.embed()
    for _ in model.layers():
        model.attention(rope, head_norms=True)
        if model.has_experts:
            model.experts()
        else:
            model.feed_forward()
    model.head()
