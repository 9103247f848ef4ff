"""The blocks that families are written in. Each reads GGUF's usual tensor names and emits operations."""

from collections.abc import Iterator
from dataclasses import replace

from noria.engine.binding import lib
from noria.engine.program import (
    Attention,
    Buffer,
    Embed,
    Experts,
    Gate,
    Matmul,
    Norm,
    Op,
    Program,
    RopeStyle,
    Route,
    Select,
    Split,
    State,
    Weight,
)
from noria.errors import UsageError
from noria.models.rope import read_rope
from noria.models.scales import fold_scales
from noria.models.source import Source

TOKEN_TABLE = "token_embd.weight"
SOFTMAX_GATING = 1


class Decoder:
    """A decoder-only transformer in the making: blocks add to one residual stream, `hidden`."""

    def __init__(self, source: Source, rope_style: RopeStyle, num_layers: int | None, lookahead: bool) -> None:
        self.source = source
        self.width = source.count("embedding_length")
        self.context_length = source.count("context_length")
        self.epsilon = source.number("attention.layer_norm_rms_epsilon")
        self.heads = source.count("attention.head_count")
        self.kv_heads = source.count("attention.head_count_kv", self.heads)
        if self.heads % self.kv_heads:
            source.refuse("attention.head_count_kv", f"a divisor of the {self.heads} query heads")
        self.head_size = source.count("attention.key_length", self.width // self.heads, most=lib.NORIA_MAX_HEAD_SIZE)
        if source.count("attention.value_length", self.head_size) != self.head_size:
            source.refuse("attention.value_length", f"the key length, {self.head_size}")
        if (
            source.setting("attention.sliding_window", 0) != 0
            and source.count("attention.sliding_window") < self.context_length
        ):
            source.refuse("attention.sliding_window", "absent or the whole context: this family has no windows")
        self.rope = read_rope(source, rope_style, self.head_size, self.context_length)
        self.has_experts = source.setting("expert_count", 0) != 0
        self.residual_scale = 1.0

        self._file_layers = source.count("block_count")
        if num_layers is not None and not 1 <= num_layers <= self._file_layers:
            raise UsageError(f"--num-layers is {num_layers}, but the model has {self._file_layers} layers")
        self._n_layers = num_layers or self._file_layers
        self._lookahead = lookahead
        self._layer = 0
        self._outputs_only = False
        self._buffers: dict[tuple[str, int, bool], Buffer] = {}
        self._ops: list[Op] = []

    def layers(self) -> Iterator[int]:
        """Blocks emitted in the loop's body belong to the layer that it yields."""
        for layer in range(self._n_layers):
            self._layer = layer
            yield layer

    def embed(self, scale: float = 1.0) -> None:
        table = self._vocabulary_matrix(TOKEN_TABLE)
        self._emit(Embed(output=self._hidden, table=table, scale=scale, split=Split.VOCABULARY))

    def attention(self, *, head_norms: bool = False, scale: float | None = None) -> None:
        query_width, kv_width = self.heads * self.head_size, self.kv_heads * self.head_size
        parts = {"attn_q": query_width, "attn_k": kv_width, "attn_v": kv_width}
        qkv = self._project(self._buffer("qkv", sum(parts.values())), "attn_norm", parts, Split.HEADS)
        attended = self._buffer("attended", query_width)
        self._emit(
            Attention(
                input=qkv,
                output=attended,
                state=State(self._name("kv"), self.kv_heads, self.head_size),
                heads=self.heads,
                query_norm=self._norm(self._name("attn_q_norm"), self.head_size) if head_norms else None,
                key_norm=self._norm(self._name("attn_k_norm"), self.head_size) if head_norms else None,
                rope_frequencies=self.rope.frequencies,
                rope_style=self.rope.style,
                rope_magnitude=self.rope.magnitude,
                scale=scale or self.head_size**-0.5,
                split=Split.HEADS,
            )
        )
        if self._is_last_layer:
            # Nothing later mixes rows, so those that want no logits can stop here.
            self._select(self._hidden)
            attended = self._select(attended, Split.HEADS)
            self._outputs_only = True
        self._add_to_hidden(attended, "attn_output")

    def feed_forward(self, gate: Gate = Gate.SILU) -> None:
        size = self.source.count("feed_forward_length")
        parts = {"ffn_gate": size, "ffn_up": size}
        gated = self._project(self._buffer("gated", size), "ffn_norm", parts, Split.OUTPUTS, gate)
        self._add_to_hidden(gated, "ffn_down")

    def experts(self, activation: Gate = Gate.SILU) -> None:
        count = self.source.count("expert_count")
        size = self._expert_size()
        if self.source.setting("expert_gating_func", SOFTMAX_GATING) != SOFTMAX_GATING:
            self.source.refuse("expert_gating_func", f"{SOFTMAX_GATING}, softmax")
        routing = self._route("routing", self._layer)
        lookahead = self._route("lookahead", self._layer + 1) if self._lookahead and not self._is_last_layer else None
        self._emit(
            Experts(
                input=self._hidden,
                output=self._hidden,
                norm=self._norm(self._name("ffn_norm"), self.width),
                routing=routing,
                lookahead=lookahead,
                gate=self.source.matrix(self._name("ffn_gate_exps.weight"), self.width, size, count),
                up=self.source.matrix(self._name("ffn_up_exps.weight"), self.width, size, count),
                down=self.source.matrix(self._name("ffn_down_exps.weight"), size, self.width, count),
                activation=activation,
                scale=self.residual_scale * self.source.number("expert_weights_scale", 1.0),
                split=Split.EXPERTS,
            )
        )

    def head(self, scale: float = 1.0) -> None:
        weight = self._vocabulary_matrix("output.weight" if self.source.has("output.weight") else TOKEN_TABLE)
        self._emit(
            Matmul(
                input=self._hidden,
                output=self._buffer("logits", weight.rows),
                norm=self._norm("output_norm", self.width),
                weights=(weight,),
                biases=self._biases({"output": weight.rows}),
                scale=scale,
                split=Split.VOCABULARY,
            )
        )

    def finish(self) -> Program:
        ops = fold_scales(self.source, self._ops)
        self.source.refuse_unused(dropped_layers=range(self._n_layers, self._file_layers))
        return Program(self.source.file.paths, ops, self.context_length)

    @property
    def _hidden(self) -> Buffer:
        return self._buffer("hidden", self.width)

    @property
    def _is_last_layer(self) -> bool:
        return self._layer == self._n_layers - 1

    def _name(self, suffix: str) -> str:
        return f"blk.{self._layer}.{suffix}"

    def _emit(self, op: Op) -> Buffer:
        self._ops.append(replace(op, layer=self._layer))
        return op.output

    def _buffer(self, name: str, width: int, outputs_only: bool = False) -> Buffer:
        key = (name, width, outputs_only or self._outputs_only)
        return self._buffers.setdefault(key, Buffer(*key))

    def _select(self, buffer: Buffer, split: Split | None = None) -> Buffer:
        output = self._buffer(buffer.name, buffer.width, outputs_only=True)
        return self._emit(Select(input=buffer, output=output, split=split))

    def _norm(self, name: str, size: int) -> Norm:
        return Norm(self.source.vector(f"{name}.weight", size), self.epsilon)

    def _vocabulary_matrix(self, name: str) -> Weight:
        return self.source.matrix(name, self.width, self.source.shape(TOKEN_TABLE)[1])

    def _biases(self, parts: dict[str, int]) -> tuple[Weight | None, ...]:
        names = {f"{name}.bias": rows for name, rows in parts.items()}
        biases = tuple(
            self.source.vector(name, rows) if self.source.has(name) else None for name, rows in names.items()
        )
        return biases if any(biases) else ()

    def _matmul(self, source: Buffer, target: Buffer, parts: dict[str, int]) -> Matmul:
        parts = {self._name(part): rows for part, rows in parts.items()}
        weights = tuple(self.source.matrix(f"{name}.weight", source.width, rows) for name, rows in parts.items())
        return Matmul(input=source, output=target, weights=weights, biases=self._biases(parts))

    def _project(
        self, target: Buffer, norm: str, parts: dict[str, int], split: Split, gate: Gate = Gate.NONE
    ) -> Buffer:
        matmul = self._matmul(self._hidden, target, parts)
        return self._emit(replace(matmul, norm=self._norm(self._name(norm), self.width), gate=gate, split=split))

    def _add_to_hidden(self, source: Buffer, part: str) -> None:
        matmul = self._matmul(source, self._hidden, {part: self.width})
        self._emit(replace(matmul, scale=self.residual_scale, accumulate=True, split=Split.INPUTS))

    def _expert_size(self) -> int:
        """Mixtral and Granite give it as the feed-forward length; early Qwen3 files do not give it."""
        return self.source.count("expert_feed_forward_length", self.source.shape(self._name("ffn_gate_exps.weight"))[1])

    def _route(self, target: str, layer: int) -> Buffer:
        count = self.source.count("expert_count")
        used = self.source.count("expert_used_count", most=min(count, lib.NORIA_MAX_USED_EXPERTS))
        return self._emit(
            Route(
                input=self._hidden,
                output=self._buffer(target, 2 * used),
                norm=self._norm(f"blk.{layer}.ffn_norm", self.width),
                router=self.source.matrix(f"blk.{layer}.ffn_gate_inp.weight", self.width, count),
                used=used,
                normalize=bool(self.source.setting("expert_weights_norm", True)),
            )
        )
