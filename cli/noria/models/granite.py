"""Granite, dense or with experts: Llama with four multipliers."""

from noria.engine.program import RopeStyle
from noria.models.blocks import Decoder
from noria.models.family import Family
from noria.models.mixture import mixture


def build(model: Decoder) -> None:
    source = model.source
    if not source.setting("rope.scaling.finetuned", True):
        source.refuse("rope.scaling.finetuned", "true: Granite without rotary positions is not supported")
    model.residual_scale = source.number("residual_scale", 1.0)
    model.embed(scale=source.number("embedding_scale", 1.0))
    for _ in model.layers():
        model.attention(scale=source.number("attention.scale", model.heads.size**-0.5))
        if model.has_experts:
            mixture(model)
        else:
            model.feed_forward()
    model.head(scale=1 / source.number("logit_scale"))


MULTIPLIERS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
DEFAULTS = dict.fromkeys(MULTIPLIERS, 1.0)
GRANITE = Family("granite", build, RopeStyle.PAIRS, {"granite": DEFAULTS}, MULTIPLIERS)
GRANITE_MOE = Family("granitemoe", build, RopeStyle.PAIRS, {"granitemoe": DEFAULTS}, MULTIPLIERS)
