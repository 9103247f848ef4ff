"""Qwen2 and Qwen2.5."""

from noria.engine.program import RopeStyle
from noria.models.blocks import Decoder


def build(model: Decoder) -> None:
    rope = model.rope(RopeStyle.HALVES)
    model.embed()
    for _ in model.layers():
        model.attention(rope)
        model.feed_forward()
    model.head()
