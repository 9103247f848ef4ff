"""Granite, dense or with experts: Llama with four multipliers."""

from noria.engine.program import RopeStyle
from noria.models.blocks import Decoder


def build(model: Decoder) -> None:
    source = model.source
    if not source.setting("rope.scaling.finetuned", True):
        source.refuse("rope.scaling.finetuned", "true: Granite without rotary positions is not supported")
    rope = model.rope(RopeStyle.PAIRS)
    model.residual_scale = source.number("residual_scale", 1.0)
    model.embed(scale=source.number("embedding_scale", 1.0))
    for _ in model.layers():
        model.attention(rope, scale=source.number("attention.scale", model.head_size**-0.5))
        if model.has_experts:
            model.experts()
        else:
            model.feed_forward()
    model.head(scale=1 / source.number("logit_scale"))
