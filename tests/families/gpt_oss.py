"""gpt-oss, with gates that reach their clamp and sinks that take much of the weight."""

from families import Case

CONFIG = {
    "model_type": "gpt_oss",
    "num_hidden_layers": 3,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "sliding_window": 24,
    "rope_theta": 150_000.0,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def adjust(name, values):
    if name.endswith("sinks"):
        return 2 + 6 * values
    return values * (5 if name.endswith("gate_up_proj") else 0.06 if name.endswith("down_proj") else 1)


CASES = {
    # As published. llama.cpp rounds the ends of YaRN's ramp to whole pairs whatever the file says.
    "gpt-oss": Case(CONFIG | {"rope_scaling": YARN | {"truncate": False}}, adjust, llama_cpp=None),
    "gpt-oss-truncated-yarn": Case(CONFIG | {"rope_scaling": YARN, "num_hidden_layers": 2}, adjust),
}
