"""Qwen3.5, dense and with experts, and Qwen3-Next."""

from families import Case

COMMON = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-6,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "tie_word_embeddings": False,
}
ROPE = {"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.25}
SECTIONS = {"rope_parameters": ROPE | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}}
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}


def adjust(name, values):
    """Norms are stored less one, and heads remember for anything from a few tokens to hundreds."""
    if name.endswith("A_log"):
        return 6 * values - 3
    return values - 1 if "norm" in name and "linear_attn" not in name else values


# It ends in a recurrent layer, and three value heads share a key head.
DENSE = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_value_heads": 6,
    "tie_word_embeddings": True,
}
CASES = {
    "qwen35": Case({"model_type": "qwen3_5_text", **COMMON, **SECTIONS, **DENSE}, adjust),
    "qwen35moe": Case({"model_type": "qwen3_5_moe_text", **COMMON, **SECTIONS, **EXPERTS}, adjust),
    "qwen3next": Case({"model_type": "qwen3_next", **COMMON, "rope_parameters": ROPE, **EXPERTS}, adjust),
}
