"""Multipliers that a file keeps beside its matrices, as NVFP4 files do: `NAME.scale` goes with `NAME.weight`."""

from dataclasses import replace

from noria.engine.latent_ops import Grouped
from noria.engine.program import Embed, Experts, Matmul, Op, Weight
from noria.models.source import Source


def attach_scales(source: Source, ops: list[Op]) -> list[Op]:
    if not any(name.endswith("scale") for name in source.file.tensors):
        return ops
    return [_with_scales(source, op) for op in ops]


def _with_scales(source: Source, op: Op) -> Op:
    def factors(*weights: Weight) -> tuple[Weight | None, ...]:
        found = tuple(_scale_of(source, weight) for weight in weights)
        return found if any(found) else ()

    if isinstance(op, Embed) and (scale := _scale_of(source, op.table)):
        return replace(op, scale=op.scale * source.values(scale.name, 1)[0])
    if isinstance(op, Grouped) and (scale := _scale_of(source, replace(op.stack, experts=1))):
        return replace(op, scale=op.scale * source.values(scale.name, 1)[0])
    if isinstance(op, Matmul):
        return replace(op, factors=factors(*op.weights))
    if isinstance(op, Experts):
        return replace(op, factors=factors(op.gate, op.up, op.down))
    return op


def _scale_of(source: Source, weight: Weight) -> Weight | None:
    stem = weight.name.removesuffix("weight")
    if source.has(name := stem + "input_scale"):
        source.vector(name, weight.experts)  # serves engines that round activations to FP4
    if not source.has(name := stem + "scale"):
        return None
    source.positive_values(name, weight.experts)
    return source.vector(name, weight.experts)
