"""The blocks that families are written in. Each reads GGUF's usual tensor names and emits operations."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property

from noria.engine.program import (
    Attention,
    Buffer,
    Embed,
    Gate,
    Matmul,
    Norm,
    Op,
    Program,
    RopeStyle,
    Select,
    Split,
    State,
    Supply,
    Weight,
)
from noria.errors import UsageError
from noria.models.heads import Heads, read_heads
from noria.models.scales import attach_scales
from noria.models.source import Source

TOKEN_TABLE = "token_embd.weight"
SUPPLIED = {Supply.KEYS_AND_VALUES: ["attn_k", "attn_v"], Supply.KEYS: ["attn_k"], Supply.NOTHING: []}


@cache
def ones(size: int) -> Weight:
    return Weight.vector("ones", [1.0] * size)


class Decoder:
    """A decoder-only transformer in the making: blocks add to one residual stream, `hidden`."""

    def __init__(
        self, source: Source, rope_style: RopeStyle, num_layers: int | None, lookahead: bool, passes: int | None = None
    ) -> None:
        self.source = source
        self.width = source.count("embedding_length")
        self.context_length = source.count("context_length")
        self.rope_style = rope_style
        self.has_experts = source.setting("expert_count", 0) != 0
        self.residual_scale = 1.0

        self._file_layers = source.count("block_count")
        own_layers = self._file_layers - self._prediction_layers()
        if num_layers is not None and not 1 <= num_layers <= own_layers:
            raise UsageError(f"--num-layers is {num_layers}, but the model has {own_layers} layers")
        self.n_layers = num_layers or own_layers
        self.lookahead = lookahead
        self.layer = self.pass_index = 0
        self._asked_passes, self._most_passes = passes, 1
        self.is_last_layer = False  # no later block mixes rows
        self.outputs_only = self.compares_passes = False
        self._buffers: dict[tuple[str, int, bool], Buffer] = {}
        self._ops: list[Op] = []

    def _prediction_layers(self) -> int:
        """The last blocks may predict further tokens, and are not run. Some files name them without counting them."""
        source, key = self.source, "nextn_predict_layers"
        if source.setting(key, 0) == 0:
            return 0
        count = source.count(key, most=self._file_layers - 1)
        first = f"blk.{self._file_layers - count}."
        return count if source.has(first + "nextn.eh_proj.weight") or not source.has(first + "attn_norm.weight") else 0

    @cached_property
    def epsilon(self) -> float:
        return self.source.number("attention.layer_norm_rms_epsilon")

    def choose_passes(self, most: int) -> int:
        """For a family that goes over layers several times."""
        self._most_passes = most
        return min(self._asked_passes or most, most)

    @cached_property
    def heads(self) -> Heads:
        """The attention of a model whose layers are all alike."""
        source, window = self.source, "attention.sliding_window"
        if 0 < source.count(window, 0, least=0) < self.context_length:
            source.refuse(window, "absent or the whole context: this family has no windows")
        return read_heads(source, self.rope_style)

    def layers(self) -> Iterator[int]:
        """Blocks emitted in the loop's body belong to the layer that it yields."""
        for layer in range(self.n_layers):
            self.layer, self.is_last_layer = layer, layer == self.n_layers - 1
            yield layer

    def embed(self, scale: float = 1.0) -> None:
        table = self.vocabulary_matrix(TOKEN_TABLE)
        self.emit(Embed(output=self.hidden, table=table, scale=scale, split=Split.VOCABULARY))

    def attention(
        self,
        heads: Heads | None = None,
        *,
        head_norms: bool = False,
        value_norm: bool = False,
        scale: float | None = None,
        sinks: bool = False,
        gated: bool = False,
        exclusive: bool = False,
        keys_as_values: bool = False,
        shared: State | None = None,
        score_cap: float = 0.0,
        into: str | None = None,
    ) -> State:
        """Returns its state, which later layers can read as `shared` in place of keys and values of their own."""
        heads = heads or self.heads
        supply = Supply.NOTHING if shared else Supply.KEYS if keys_as_values else Supply.KEYS_AND_VALUES
        parts = {"attn_q": heads.queries * heads.size * (1 + gated)}
        parts |= dict.fromkeys(SUPPLIED[supply], heads.keys * heads.size)
        attention = Attention(
            input=self.project(self.buffer("qkv", sum(parts.values())), "attn_norm", parts, Split.HEADS),
            output=self.buffer("attended", heads.queries * heads.size),
            state=shared or State(self.name("kv"), heads.keys, heads.size),
            heads=heads.queries,
            supply=supply,
            query_norm=self.norm(self.name("attn_q_norm"), heads.size) if head_norms else None,
            key_norm=self.norm(self.name("attn_k_norm"), heads.size) if head_norms and not shared else None,
            value_norm=Norm(ones(heads.size), self.epsilon) if value_norm and not shared else None,
            rope_frequencies=heads.rope.frequencies,
            rope_style=heads.rope.style,
            rope_magnitude=heads.rope.magnitude,
            scale=scale or heads.size**-0.5,
            window=heads.window,
            sinks=self.source.vector(self.name("attn_sinks.weight"), heads.queries) if sinks else None,
            score_cap=score_cap,
            exclusive=exclusive,
            gated=gated,
            split=Split.HEADS,
        )
        attended = self.emit(attention)
        if self.is_last_layer:
            attended = self.keep_outputs(attended, Split.HEADS)
        self.add_to_hidden(attended, "attn_output", into)
        return attention.state

    def keep_outputs(self, buffer: Buffer, split: Split | None = None) -> Buffer:
        """Where nothing later mixes rows, those that want no logits can stop. Returns what is left of `buffer`."""
        if not self.outputs_only:
            self.select(self.hidden)
            buffer = self.select(buffer, split)
            self.outputs_only = True
        return buffer

    def feed_forward(self, gate: Gate = Gate.SILU, norm: str = "ffn_norm", into: str | None = None) -> None:
        size = self.source.count("feed_forward_length", layer=self.layer)
        parts = {"ffn_gate": size, "ffn_up": size}
        gated = self.project(self.buffer("gated", size), norm, parts, Split.OUTPUTS, gate)
        self.add_to_hidden(gated, "ffn_down", into)

    def head(self, scale: float = 1.0) -> Buffer:
        if not self.outputs_only:
            self.select(self.hidden)
            self.outputs_only = True
        weight = self.vocabulary_matrix("output.weight" if self.source.has("output.weight") else TOKEN_TABLE)
        return self.emit(
            Matmul(
                input=self.hidden,
                output=self.buffer("logits", weight.rows),
                norm=self.norm("output_norm", self.width),
                weights=(weight,),
                biases=self.biases({"output": weight.rows}),
                scale=scale,
                split=Split.VOCABULARY,
            )
        )

    def finish(self) -> Program:
        if (self._asked_passes or 1) > self._most_passes:
            raise UsageError(f"--passes is {self._asked_passes}, but the model makes at most {self._most_passes}")
        ops = attach_scales(self.source, self._ops)
        self.source.refuse_unused(dropped_layers=range(self.n_layers, self._file_layers))
        return Program(self.source.file.paths, ops, self.context_length, compares_passes=self.compares_passes)

    @property
    def hidden(self) -> Buffer:
        return self.buffer("hidden", self.width)

    def name(self, suffix: str) -> str:
        return f"blk.{self.layer}.{suffix}"

    def emit(self, op: Op) -> Buffer:
        self._ops.append(replace(op, layer=self.layer, pass_index=self.pass_index))
        return op.output

    def buffer(self, name: str, width: int, outputs_only: bool = False) -> Buffer:
        key = (name, width, outputs_only or self.outputs_only)
        return self._buffers.setdefault(key, Buffer(*key))

    def select(self, buffer: Buffer, split: Split | None = None) -> Buffer:
        output = self.buffer(buffer.name, buffer.width, outputs_only=True)
        return self.emit(Select(input=buffer, output=output, split=split))

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self.source.vector(f"{name}.weight", size), self.epsilon)

    def vocabulary_matrix(self, name: str) -> Weight:
        return self.source.matrix(name, self.width, self.source.shape(TOKEN_TABLE)[1])

    def biases(self, parts: dict[str, int]) -> tuple[Weight | None, ...]:
        names = {f"{name}.bias": rows for name, rows in parts.items()}
        biases = tuple(
            self.source.vector(name, rows) if self.source.has(name) else None for name, rows in names.items()
        )
        return biases if any(biases) else ()

    def matmul(self, source: Buffer, target: Buffer, parts: dict[str, int]) -> Matmul:
        parts = {self.name(part): rows for part, rows in parts.items()}
        weights = tuple(self.source.matrix(f"{name}.weight", source.width, rows) for name, rows in parts.items())
        return Matmul(input=source, output=target, weights=weights, biases=self.biases(parts))

    def project(
        self, target: Buffer, norm: str, parts: dict[str, int], split: Split | None, gate: Gate = Gate.NONE
    ) -> Buffer:
        matmul = self.matmul(self.hidden, target, parts)
        return self.emit(replace(matmul, norm=self.norm(self.name(norm), self.width), gate=gate, split=split))

    def add_to_hidden(self, source: Buffer, part: str, into: str | None = None) -> None:
        """Or else overwrite the buffer named `into`."""
        matmul = self.matmul(source, self.buffer(into, self.width) if into else self.hidden, {part: self.width})
        self.emit(replace(matmul, scale=self.residual_scale, accumulate=not into, split=Split.INPUTS))
