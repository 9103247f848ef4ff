"""DeepSeek V4: hyper-connections around compressed attention and experts, which the first layers pick by token."""

from noria.engine.program import RopeStyle, Scoring
from noria.models.blocks import Decoder
from noria.models.compressed import CompressedAttention
from noria.models.family import Family
from noria.models.hyper_connections import HyperConnections
from noria.models.latent import HEADS
from noria.models.mixture import Routing, mixture
from noria.models.source import Source


def _limit(source: Source, layer: int) -> float:
    limit = source.of_layer("swiglu_clamp_exp", layer)
    if type(limit) not in (int, float) or not 0 <= limit < 1e30:
        source.refuse("swiglu_clamp_exp", "numbers from 0 up")
    if source.of_layer("swiglu_clamp_shexp", layer, limit) != limit:
        source.refuse("swiglu_clamp_shexp", "the same as for the routed experts")
    return float(limit)


def build(model: Decoder) -> None:
    source, attention, streams = model.source, CompressedAttention(model), HyperConnections(model)
    routing = Routing((Scoring.SQRT_SOFTPLUS,), hashed_layers=source.count("hash_layer_count", 0, least=0))
    source.leave_unused(r"blk\.\d+\.exp_probs_b_vl\.bias")  # routes the tokens of images
    model.embed()
    streams.begin()
    for layer in model.layers():
        with streams.around("hc_attn"):
            mixed = attention.attend()
            if model.is_last_layer:
                streams.keep_outputs()
                mixed = model.keep_outputs(mixed, HEADS)
            attention.project(mixed, streams.update.name)
        with streams.around("hc_ffn"):
            mixture(model, routing, limit=_limit(source, layer), target=streams.update)
    streams.end()
    model.head()


DEFAULTS = {
    "head_dim": 512,
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "compress_rope_theta": 160_000.0,
    "hc_eps": 1e-6,
}
NUMBERS = {"compress_rope_theta": "attention.compress_rope_freq_base", "hc_eps": "hyper_connection.epsilon"}
DEEPSEEK4 = Family("deepseek4", build, RopeStyle.PAIRS, {"deepseek_v4": DEFAULTS}, NUMBERS, converter="deepseek4")
