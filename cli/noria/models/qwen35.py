"""Qwen3.5 and Qwen3-Next: most layers use the gated delta rule, and the rest gated attention."""

from noria.engine.program import RopeStyle
from noria.models.blocks import Decoder
from noria.models.family import Family
from noria.models.mixture import mixture
from noria.models.recurrent import DeltaNet, recurs


def build(model: Decoder) -> None:
    model.source.setting("rope.dimension_sections", ())  # for images; in text all sections have the same position
    delta = DeltaNet(model, tiled=model.source.architecture != "qwen3next")
    _ = model.heads  # their settings count as used even where --num-layers leaves no attention
    model.embed()
    for _layer in model.layers():
        if recurs(model):
            delta.gated_delta()
        else:
            model.attention(head_norms=True, gated=True)
        if model.has_experts:
            mixture(model, norm="post_attention_norm")
        else:
            model.feed_forward(norm="post_attention_norm")
    model.head()


DEFAULTS = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}


def _family(architecture: str, *model_types: str) -> Family:
    return Family(architecture, build, RopeStyle.HALVES, dict.fromkeys(model_types, DEFAULTS), converter="qwen35")


QWEN35 = _family("qwen35", "qwen3_5", "qwen3_5_text")
QWEN35_MOE = _family("qwen35moe", "qwen3_5_moe", "qwen3_5_moe_text")
QWEN3_NEXT = _family("qwen3next", "qwen3_next")
