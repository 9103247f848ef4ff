"""gpt-oss: attention with sinks, every other layer within a window, and experts with biases and a clamped gate."""

from noria.engine.program import Gate, RopeStyle
from noria.models.blocks import Decoder
from noria.models.family import Family
from noria.models.heads import Alternation
from noria.models.mixture import mixture

GATE_LIMIT = 7.0
PERIOD = 2


def build(model: Decoder) -> None:
    layers = Alternation(model.source, model.rope_style, PERIOD, own_rope=False, truncates_yarn=False)
    model.embed()
    for layer in model.layers():
        model.attention(layers.heads(layer), sinks=True)
        mixture(model, activation=Gate.SHIFTED_SILU, limit=GATE_LIMIT, norm="post_attention_norm")
    model.head()


YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
DEFAULTS = {
    "head_dim": 64,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
    "rope_parameters": YARN,
}
GPT_OSS = Family("gpt-oss", build, RopeStyle.HALVES, {"gpt_oss": DEFAULTS}, converter="gpt_oss")
