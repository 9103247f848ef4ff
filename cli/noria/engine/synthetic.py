"""Seeded random weights of every type, and a small program over them, for checking a back end."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from numpy.typing import NDArray

from noria.engine.binding import lib
from noria.engine.program import (
    Q8_0,
    Attention,
    Blend,
    Buffer,
    Curve,
    DecayingSum,
    DeltaRule,
    Embed,
    Experts,
    FixedState,
    Gate,
    HeadColumns,
    Matmul,
    Norm,
    Op,
    Program,
    RopeStyle,
    Route,
    Select,
    State,
    Weight,
)
from noria.engine.random_blocks import SCALE_FIELDS, random_blocks

FLOAT_TYPES = ("F32", "F16", "BF16")
QUANT_TYPES = tuple(name for name in SCALE_FIELDS if lib.noria_type_supported(GGMLQuantizationType[name]))
TYPES = (*FLOAT_TYPES, *QUANT_TYPES)
ALIGNMENT = 32  # GGUF's default, and all that a back end may count on


def block_values(type_name: str) -> int:
    return int(GGML_QUANT_SIZES[GGMLQuantizationType[type_name]][0])


class RandomWeights:
    """Appends weights to a file of their own."""

    def __init__(self, path: Path, seed: int = 0) -> None:
        self.path = path
        self.random = np.random.default_rng(seed)
        path.write_bytes(b"")

    def exact(self, values: NDArray[Any], type_name: str = "F32") -> Weight:
        """A vector, a matrix or a stack of matrices with these values, rounded to a float type."""
        data = quants.quantize(values.astype(np.float32), GGMLQuantizationType[type_name])
        return self._append(type_name, data, *(*values.shape[::-1], 1, 1)[:3])

    def matrix(self, type_name: str, columns: int, rows: int, experts: int = 1, spread: float | None = None) -> Weight:
        """Random values, by default of a size that keeps a product as large as its input."""
        spread = spread or columns**-0.5
        if type_name in FLOAT_TYPES:
            return self.exact(self.random.normal(0, spread, (experts, rows, columns)), type_name)
        blocks = random_blocks(type_name, experts * rows * columns, spread, self.random)
        return self._append(type_name, blocks, columns, rows, experts)

    def bias(self, size: int) -> Weight:
        return self.exact(self.random.normal(0, 0.5, size))

    def norm(self, size: int, epsilon: float = 1e-5) -> Norm:
        return Norm(self.exact(self.random.uniform(0.5, 1.5, size)), epsilon)

    def _append(self, type_name: str, data: NDArray[Any], columns: int, rows: int, experts: int) -> Weight:
        with self.path.open("ab") as stream:
            stream.write(bytes(-stream.tell() % ALIGNMENT))
            offset = stream.tell()
            stream.write(data.tobytes())
        type_id = int(GGMLQuantizationType[type_name])
        return Weight(f"random.{offset}", type_id, columns, rows, experts, data.nbytes, file=0, offset=offset)


def rope_frequencies(rotated: int) -> Weight:
    return Weight.vector("rope_frequencies", (10_000 ** (-i / rotated) for i in range(0, rotated, 2)))


def probe_program(weights: RandomWeights, layer_types: Sequence[str], n_tokens: int = 67) -> Program:
    """A transformer's operations, in one layer for each type named.

    Experts come first in a layer, so that the first layer's routing sees the same input on every back end.
    """
    width, heads, kv_heads, head_size, n_experts, used = 256, 4, 2, 64, 4, 2
    hidden, attended, gated = (Buffer(name, width) for name in ("hidden", "attended", "gated"))
    qkv, routing = Buffer("qkv", (heads + 2 * kv_heads) * head_size), Buffer("routing", 2 * used)
    table = weights.matrix(layer_types[0], width, n_tokens)
    frequencies = rope_frequencies(head_size)

    def layer(index: int, type_name: str) -> list[Op]:
        def matrix(rows: int = width, experts: int = 1) -> Weight:
            return weights.matrix(type_name, width, rows, experts)

        router = weights.matrix("F32", width, n_experts)
        norm = weights.norm(width)
        parts = tuple(matrix(n * head_size) for n in (heads, kv_heads, kv_heads))
        return [
            Route(layer=index, input=hidden, output=routing, norm=norm, router=router, used=used, normalize=True),
            Experts(
                layer=index,
                input=hidden,
                output=hidden,
                norm=norm,
                routing=routing,
                gate=matrix(experts=n_experts),
                up=matrix(experts=n_experts),
                down=matrix(experts=n_experts),
                activation=Gate.SILU,
            ),
            Matmul(layer=index, input=hidden, output=qkv, norm=norm, weights=parts, biases=(weights.bias(width),)),
            Attention(
                layer=index,
                input=qkv,
                output=attended,
                state=State(f"kv.{index}", kv_heads, head_size),
                heads=heads,
                query_norm=weights.norm(head_size),
                key_norm=weights.norm(head_size),
                rope_frequencies=frequencies,
                rope_style=RopeStyle(index % 2),
                scale=head_size**-0.5,
            ),
            Matmul(layer=index, input=attended, output=hidden, weights=(matrix(),), accumulate=True),
            Matmul(layer=index, input=hidden, output=gated, norm=norm, weights=(matrix(), matrix()), gate=Gate.SILU),
            Matmul(layer=index, input=gated, output=hidden, weights=(matrix(),), scale=0.75, accumulate=True),
        ]

    last = len(layer_types) - 1
    selected, logits = Buffer("hidden", width, outputs_only=True), Buffer("logits", n_tokens, outputs_only=True)
    ops = [
        Embed(output=hidden, table=table, scale=width**0.5),
        *(op for index, type_name in enumerate(layer_types) for op in layer(index, type_name)),
        Select(layer=last, input=hidden, output=selected),
        Matmul(layer=last, input=selected, output=logits, norm=weights.norm(width), weights=(table,)),
    ]
    return Program([weights.path], ops)


def attention_probe(weights: RandomWeights, n_tokens: int = 24) -> Program:
    """The paths of attention that a plain layer does not take."""
    size, heads = 512, 2
    rows, attended = Buffer("rows", (2 * heads + 2) * size), Buffer("attended", heads * size)
    attention = Attention(
        input=rows,
        output=attended,
        state=State("kv", 1, size, Q8_0, Q8_0),
        heads=heads,
        rope_frequencies=rope_frequencies(size),
        rope_style=RopeStyle.HALVES,
        scale=2 * size**-0.5,
        window=5,
        sinks=weights.bias(heads),
        gated=True,
    )
    embed = Embed(output=rows, table=weights.matrix("F32", rows.width, n_tokens), scale=rows.width**0.5)
    select = Select(input=attended, output=Buffer("attended", attended.width, outputs_only=True))
    return Program([weights.path], [embed, attention, select])


def recurrent_probe(weights: RandomWeights, n_tokens: int = 24) -> Program:
    """The operations that recurrent models add."""
    size, n_taps = 48, 4
    rows, mixed, sums = Buffer("rows", 7 * size), Buffer("mixed", size), Buffer("sums", size // 3)
    names = ("queries", "keys", "values", "decays", "erases", "writes", "gates")
    parts: dict[str, Any] = {name: HeadColumns(index * size, 0) for index, name in enumerate(names)}
    parts |= {name: weights.bias(n_taps * size) for name in ("query_taps", "key_taps", "value_taps")}
    ops = [
        Embed(output=rows, table=weights.matrix("F32", rows.width, n_tokens, spread=1)),
        DeltaRule(
            input=rows,
            more_inputs=(),
            output=mixed,
            fixed_state=FixedState("matrices", size * size, 6 * size, n_taps - 1),
            key_heads=1,
            members=1,
            key_size=size,
            value_size=size,
            per_channel=True,
            rates=Weight.vector("rates", [-0.1] * size),
            decay_biases=weights.bias(size),
            norm=weights.norm(size),
            **parts,
        ),
        Blend(input=mixed, output=mixed, norm=weights.norm(size), centred=True, curve=Curve.EXACT_GELU, keep=1),
        DecayingSum(
            input=mixed,
            output=sums,
            fixed_state=FixedState("sums", sums.width, 2 * sums.width),
            decays=Weight.vector("decays", [0.9] * sums.width),
        ),
        Select(input=sums, output=Buffer("result", sums.width, outputs_only=True)),
    ]
    return Program([weights.path], ops)
