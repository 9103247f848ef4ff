"""DeepSeek V2 to V4, and GLM. Sizes are small enough that 300 tokens pass every window, pool and top-k."""

import numpy as np

from families import Case

EXPERTS = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "first_k_dense_replace": 1,
}
LATENT = EXPERTS | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}
GROUPS = {"n_group": 4, "topk_group": 2}
YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "beta_fast": 32, "beta_slow": 1}
V2 = LATENT | {"model_type": "deepseek_v2", "n_shared_experts": 2}
V4 = {
    "model_type": "deepseek_v4",
    "hidden_size": 64,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 4],
    "num_hash_layers": 2,
    "num_attention_heads": 4,
    "head_dim": 96,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 24,
    "index_n_heads": 12,
    "index_head_dim": 64,
    "index_topk": 8,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.5,
    "rope_scaling": YARN,
}


def adjust_v4(name, values):
    if name.endswith("tid2eid"):
        return np.random.RandomState(1).rand(len(values), V4["n_routed_experts"]).argsort()[:, : values.shape[1]]
    if name.endswith("scale"):
        return values + 1
    return values * 4 if name.endswith(("ape", "sink")) else values


CASES = {
    "deepseek2-lite": Case(
        V2 | {"q_lora_rank": None, "rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}}
    ),
    # llama.cpp judges every model's groups as V3's.
    "deepseek2-groups": Case(
        V2 | GROUPS | {"q_lora_rank": 32, "topk_method": "group_limited_greedy", "routed_scaling_factor": 2.0},
        llama_cpp=None,
    ),
    "deepseek3": Case(
        LATENT
        | GROUPS
        | {
            "model_type": "deepseek_v3",
            "q_lora_rank": 32,
            "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
        }
    ),
    "glm4moe-lite": Case(LATENT | {"model_type": "glm4_moe_lite", "q_lora_rank": 32, "v_head_dim": 64}),
    "glm4moe": Case(
        EXPERTS
        | {
            "model_type": "glm4_moe",
            "num_key_value_heads": 2,
            "head_dim": 32,
            "attention_bias": True,
            "use_qk_norm": True,
            "routed_scaling_factor": 2.5,
        }
    ),
    "deepseek4": Case(V4, adjust_v4),
}
