"""Llama 1 to 3, Mistral, Mixtral and SmolLM."""

from noria.engine.program import RopeStyle
from noria.models.blocks import Decoder
from noria.models.family import Family


def build(model: Decoder) -> None:
    model.embed()
    for _ in model.layers():
        model.attention()
        if model.has_experts:
            model.experts()
        else:
            model.feed_forward()
    model.head()


LLAMA = Family("llama", build, RopeStyle.PAIRS, ("llama", "mistral", "mixtral"))
