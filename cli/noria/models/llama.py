"""Llama 1 to 3, Mistral, Mixtral and SmolLM."""

from noria.engine.program import RopeStyle
from noria.models.blocks import Decoder
from noria.models.family import Family
from noria.models.mixture import mixture


def build(model: Decoder) -> None:
    model.embed()
    for _ in model.layers():
        model.attention()
        if model.has_experts:
            mixture(model)
        else:
            model.feed_forward()
    model.head()


MODEL_TYPES: dict[str, dict[str, float]] = {
    "llama": {},
    "mistral": {"use_sliding_window": True, "sliding_window": 4096},
    "mixtral": {"use_sliding_window": True, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
}
LLAMA = Family("llama", build, RopeStyle.PAIRS, MODEL_TYPES)
