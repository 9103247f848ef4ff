"""Gemma 2 and 3: most layers have a window, and each block's result is normalised before it joins the stream."""

from noria.engine.program import Blend, Curve, Gate, RopeStyle, Split
from noria.models.blocks import Decoder
from noria.models.family import Family
from noria.models.heads import Alternation

BRANCH = "branch"
PERIODS = {"gemma2": 2, "gemma3": 6, "gemma4": 6}
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}


def add_branch(model: Decoder, norm: str, scale: float = 1.0) -> None:
    """hidden = scale * (hidden + norm(branch))"""
    branch, weighed = model.buffer(BRANCH, model.width), model.norm(model.name(norm), model.width)
    model.emit(Blend(input=branch, output=model.hidden, norm=weighed, scale=scale, keep=scale))


def capped_head(model: Decoder) -> None:
    logits = model.head()
    if cap := model.source.number("final_logit_softcapping", 0.0):
        model.emit(
            Blend(input=logits, output=logits, curve=Curve.TANH, slope=1 / cap, scale=cap, split=Split.VOCABULARY)
        )


def usual_scale(architecture: str, layers: int, width: int, heads: int, head_size: int) -> float:
    """Public files do not hold the scale of the scores, which is another one in the largest model."""
    return float((width / heads if layers == _LAYERS_OF_27B[architecture] else head_size) ** -0.5)


def build(model: Decoder) -> None:
    source, is_third = model.source, model.source.architecture == "gemma3"
    layers = Alternation(
        source, model.rope_style, PERIODS[source.architecture], own_rope=is_third, usual_window=0 if is_third else 4096
    )
    first = layers.heads(0)
    scale = usual_scale(source.architecture, source.count("block_count"), model.width, first.queries, first.size)
    scale, cap = source.number("attention.scale", scale), source.number("attn_logit_softcapping", 0.0)
    model.embed(scale=model.width**0.5)
    for layer in model.layers():
        model.attention(layers.heads(layer), head_norms=is_third, scale=scale, score_cap=cap, into=BRANCH)
        add_branch(model, "post_attention_norm")
        model.feed_forward(Gate.GELU, into=BRANCH)
        add_branch(model, "post_ffw_norm")
    capped_head(model)


SHARED_DEFAULTS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": True}
_DEFAULTS = SHARED_DEFAULTS | {"query_pre_attn_scalar": 256, "sliding_window": 4096}
_SECOND = _DEFAULTS | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_THIRD = _DEFAULTS | {"vocab_size": 262_208, "max_position_embeddings": 131_072, "rope_theta": 1e6}
GEMMA2 = Family("gemma2", build, RopeStyle.HALVES, {"gemma2": _SECOND}, converter="gemma3")
GEMMA3 = Family("gemma3", build, RopeStyle.HALVES, {"gemma3": _THIRD, "gemma3_text": _THIRD}, converter="gemma3")
