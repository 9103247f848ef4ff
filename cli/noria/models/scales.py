"""Multipliers that a file keeps beside its matrices, as NVFP4 files do: `NAME.scale` goes with `NAME.weight`.

No operation has a multiplier for each of its matrices, and none needs one. One of them goes into the norm before the
product. That leaves each other part off by a known factor, which the operation that reads it makes up for.
"""

from collections.abc import Iterator
from dataclasses import replace

from noria.engine.program import Attention, Buffer, Embed, Experts, Matmul, Norm, Op, Select, Weight
from noria.models.source import Source


def fold_scales(source: Source, ops: list[Op]) -> list[Op]:
    if not any(name.endswith("scale") for name in source.file.tensors):
        return ops
    return list(_Folding(source).fold(ops))


class _Folding:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._owed: dict[Buffer | None, list[float]] = {}  # what each part of a buffer is yet to be multiplied by

    def fold(self, ops: list[Op]) -> Iterator[Op]:
        for op in ops:
            if isinstance(op, Embed):
                op = replace(op, scale=op.scale * self._scale(op.table))
            elif isinstance(op, Matmul):
                op = self._matmul(op)
            elif isinstance(op, Attention):
                op = self._attention(op)
            elif isinstance(op, Experts):
                gate, up, down = map(self._scale, (op.gate, op.up, op.down))
                op = replace(op, norm=self._scaled_norm(op.norm, gate), scale=op.scale * down * up / gate)
            elif isinstance(op, Select) and op.input in self._owed:
                self._owed[op.output] = self._owed.pop(op.input)
            yield op

    def _scale(self, weight: Weight) -> float:
        source, stem = self._source, weight.name.removesuffix("weight")
        if source.has(name := stem + "input_scale"):
            source.vector(name, weight.experts)  # serves engines that round activations to FP4
        if not source.has(name := stem + "scale"):
            return 1.0
        first, *others = set(source.positive_values(name, weight.experts))
        if others:
            source.fail(f"the tensor {name} gives each expert a multiplier of its own, which is not supported")
        return first

    def _scaled(self, vector: Weight, factor: float) -> Weight:
        if factor == 1:
            return vector
        values = self._source.values(vector.name, vector.columns)
        return Weight.vector(f"{factor:g}*{vector.name}", (factor * value for value in values))

    def _scaled_norm(self, norm: Norm | None, factor: float) -> Norm:
        assert norm
        return replace(norm, weight=self._scaled(norm.weight, factor))

    def _matmul(self, op: Matmul) -> Matmul:
        [incoming] = self._owed.pop(op.input, [1.0])
        left = [incoming * self._scale(weight) for weight in op.weights]
        if len(left) == 1:
            op = replace(op, scale=op.scale * left[0])
        else:
            # A gate must be right before its activation. Values are kept right for the sake of the cache's range.
            common = left[0] if op.gate else left[-1]
            left = [scale / common for scale in left]
            op = replace(op, norm=self._scaled_norm(op.norm, common))
            self._owed[op.output] = left[1:] if op.gate else left[:-1]
        biases = (bias and self._scaled(bias, 1 / scale) for bias, scale in zip(op.biases, left, strict=False))
        return replace(op, biases=tuple(biases))

    def _attention(self, op: Attention) -> Attention:
        for name, owed in zip(("query_norm", "key_norm"), self._owed.pop(op.input), strict=True):
            norm = getattr(op, name)
            change = {name: replace(norm, epsilon=norm.epsilon / owed**2)} if norm else {"scale": op.scale * owed}
            op = replace(op, **change)
        return op
