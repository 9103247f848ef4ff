"""The tiny models whose logits from transformers are committed. To remake them, with torch and transformers:

PYTHONPATH=cli python tests/family_references.py
"""

import tempfile
from pathlib import Path

import numpy as np

from families import record
from tiny_models import FAMILIES, ROPE_SCALINGS, TinyModel

PATH = Path(__file__).with_suffix(".npz")
TOKENS = np.random.RandomState(0).randint(0, 320, 150).tolist()
POSITIONS = [0, 5, 70, 149]

CASES = {family: TinyModel(family) for family in FAMILIES} | {
    "llama-tied-biases": TinyModel("llama", tied=True, biases=True),
    "llama-uneven-heads": TinyModel("llama", heads=9, kv_heads=3, head_size=24, width=144, layers=3),
    "llama-linear": TinyModel("llama", rope=ROPE_SCALINGS["linear"]),
    "llama-llama3": TinyModel("llama", rope=ROPE_SCALINGS["llama3"], rope_base=500_000.0),
    "llama-yarn": TinyModel("llama", rope=ROPE_SCALINGS["yarn"]),
    "qwen3-yarn": TinyModel(
        "qwen3", rope=ROPE_SCALINGS["yarn"] | {"original_max_position_embeddings": 2048}, context=8192
    ),
    "granitemoe-tied": TinyModel("granitemoe", tied=True, used_experts=3),
}

# Checkpoints, as a model and changes to its config.json. These reach Noria through the converter.
CHECKPOINTS = {name: (model, {}) for name, model in CASES.items()} | {
    "mistral": (TinyModel("llama"), {"model_type": "mistral", "sliding_window": None}),
    "qwen2-tuned-yarn": (
        TinyModel("qwen2", rope=ROPE_SCALINGS["yarn"] | {"beta_fast": 4.0, "beta_slow": 2.0, "attention_factor": 0.9}),
        {},
    ),
    "qwen3moe-raw-shares": (TinyModel("qwen3moe"), {"norm_topk_prob": False}),
}


def transformers_logits(model, config):
    with tempfile.TemporaryDirectory() as folder:
        return record.transformers_logits(model.write_folder(folder, config), TOKENS, POSITIONS)


if __name__ == "__main__":
    np.savez(PATH, **{name: transformers_logits(*checkpoint) for name, checkpoint in CHECKPOINTS.items()})
