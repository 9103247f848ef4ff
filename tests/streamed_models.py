"""What the streaming tests share: a tiny model with uneven layers, and a run that takes every path."""

import numpy as np

from conformance.harness import Backend, chunked
from noria.engine.footprint import host_slot_bytes
from noria.files.gguf_reader import ModelFile
from noria.models import build_program
from tiny_models import TinyModel, random_tensor

LAYERS, EXPERTS, USED = 4, 8, 2
TOKENS = np.random.default_rng(0).integers(0, 256, 700).tolist()
# A prompt, single tokens, drafts on both sides of the narrow limit, and a second turn.
STEPS = chunked(TOKENS, [40, 1, 1, 1, 5, 1, 16, 17, 1, 1, 3, 1])
CPU = Backend()


def write_uneven_model(path, **writer_options):
    """Its experts have three sizes, and none of them starts or ends on a sector."""
    larger = {
        "blk.1.ffn_down_exps.weight": random_tensor("Q8_0", (EXPERTS, 128, 96), deviation=0.1),
        "blk.2.ffn_up_exps.weight": random_tensor("F16", (EXPERTS, 96, 128), deviation=0.1),
    }
    model = TinyModel("qwen3moe", "Q4_0", layers=LAYERS, experts=EXPERTS, used_experts=USED, context=1024)
    return model.write_gguf(path, tensors=larger, **writer_options)


def load(path, lookahead=True):
    return build_program(ModelFile.open(path), lookahead=lookahead)


def slots(program, count):
    """The settings for a cache with room for `count` of the largest experts."""
    return {"expert_cache_bytes": count * max(map(host_slot_bytes, program.experts_ops))}


def full_cache_bytes(program):
    return sum(host_slot_bytes(op) * op.gate.experts for op in program.experts_ops)
