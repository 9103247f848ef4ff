"""Llama 1 to 3, Mistral, Mixtral and SmolLM."""

from noria.engine.program import RopeStyle
from noria.models.blocks import Decoder


def build(model: Decoder) -> None:
    rope = model.rope(RopeStyle.PAIRS)
    model.embed()
    for _ in model.layers():
        model.attention(rope)
        if model.has_experts:
            model.experts()
        else:
            model.feed_forward()
    model.head()
