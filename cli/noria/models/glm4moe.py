"""GLM-4.5 to 4.7: half of each head rotates, and DeepSeek V3's experts follow a few dense layers."""

from noria.engine.program import RopeStyle, Scoring
from noria.models.blocks import Decoder
from noria.models.family import Family
from noria.models.mixture import Routing, leading_dense_layers, mixture

ROUTING = Routing((Scoring.SIGMOID, Scoring.SOFTMAX), normalize=False)


def build(model: Decoder) -> None:
    model.source.setting("rope.dimension_sections", 0)  # for images: in text, all sections have one position
    dense_layers = leading_dense_layers(model)
    model.embed()
    for layer in model.layers():
        model.attention(head_norms=model.source.has(model.name("attn_q_norm.weight")))
        if layer < dense_layers:
            model.feed_forward(norm="post_attention_norm")
        else:
            mixture(model, ROUTING, norm="post_attention_norm")
    model.head()


DEFAULTS = {"partial_rotary_factor": 0.5, "first_k_dense_replace": 1, "norm_topk_prob": True, "rms_norm_eps": 1e-5}
GLM4_MOE = Family("glm4moe", build, RopeStyle.HALVES, {"glm4_moe": DEFAULTS}, converter="glm4moe")
