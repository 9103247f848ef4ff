"""Gemma 2, 3 and 4, the last in the three builds that were published."""

from families import Case

SHAPE = {
    "num_hidden_layers": 3,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "sliding_window": 24,
    "final_logit_softcapping": 6.0,
}
SLIDING, FULL = "sliding_attention", "full_attention"
FOURTH = SHAPE | {
    "model_type": "gemma4_text",
    "layer_types": [SLIDING, SLIDING, FULL],
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 0,
}
LARGE = FOURTH | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 64}
SMALL = FOURTH | {
    "num_hidden_layers": 6,
    "layer_types": [FULL, SLIDING, FULL, SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 320,
}


def less_one(name, values):
    return values - 1 if "norm" in name else values


def adjust_fourth(name, values):
    """Scores are not scaled, so the norms of queries and keys must keep them small."""
    if name.endswith(("layer_scalar", "per_expert_scale")):
        return 1 + values
    if name.endswith("router.scale"):
        return 8 * (1 + values)
    return values * (0.45 if name.endswith(("q_norm.weight", "k_norm.weight")) else 1)


CASES = {
    "gemma2": Case(
        SHAPE | {"model_type": "gemma2", "query_pre_attn_scalar": 32, "attn_logit_softcapping": 1.5}, less_one
    ),
    "gemma3": Case(
        SHAPE
        | {
            "model_type": "gemma3_text",
            "num_hidden_layers": 6,
            "query_pre_attn_scalar": 32,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "final_logit_softcapping": None,
        },
        less_one,
    ),
    "gemma3-unusual": Case(
        SHAPE
        | {
            "model_type": "gemma3_text",
            "query_pre_attn_scalar": 20,
            "sliding_window_pattern": 2,
            "rope_local_base_freq": 500.0,
        },
        less_one,
        llama_cpp=None,
    ),
    "gemma4": Case(LARGE, adjust_fourth),
    "gemma4-experts": Case(LARGE | EXPERTS, adjust_fourth),
    "gemma4-small": Case(SMALL, adjust_fourth),
}
