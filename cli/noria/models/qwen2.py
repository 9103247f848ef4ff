"""Qwen2 and Qwen2.5."""

from noria.engine.program import RopeStyle
from noria.models.blocks import Decoder
from noria.models.family import Family


def build(model: Decoder) -> None:
    model.embed()
    for _ in model.layers():
        model.attention()
        model.feed_forward()
    model.head()


QWEN2 = Family("qwen2", build, RopeStyle.HALVES, {"qwen2": {}})
