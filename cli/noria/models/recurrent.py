"""Blocks whose state has a fixed size: the gated delta rule, in the forms that Qwen and GDN-2 give it."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

from noria.engine.binding import lib
from noria.engine.program import F32, Buffer, DeltaRule, FixedState, HeadColumns, Matmul, Split, Weight
from noria.models.blocks import Decoder

MOST_TAPS = 64


def recurs(model: Decoder) -> bool:
    """Whether the current layer is recurrent, rather than one of attention."""
    source, key = model.source, "attention.recurrent_layers"
    flag = source.of_layer(key, model.layer, (model.layer + 1) % source.count("full_attention_interval", 4) != 0)
    if flag not in (False, True):
        source.refuse(key, "true or false for each layer")
    return bool(flag)


class DeltaNet:
    """A model's delta-rule layers. `tiled` is the order of the file's value heads, as in noria_delta_rule."""

    def __init__(self, model: Decoder, *, tiled: bool = False) -> None:
        self.model, self.source, self.tiled = model, model.source, tiled
        source, most = model.source, lib.NORIA_MAX_DELTA_SIZE
        self.key_heads, self.value_heads = source.count("ssm.group_count"), source.count("ssm.time_step_rank")
        if self.value_heads % self.key_heads:
            source.refuse("ssm.group_count", f"a divisor of the {self.value_heads} value heads")
        self.members = self.value_heads // self.key_heads
        self.key_size = source.count("ssm.state_size", most=most)
        self.value_width = source.count("ssm.inner_size", most=most * self.value_heads)
        if self.value_width % self.value_heads:
            source.refuse("ssm.inner_size", f"a multiple of the {self.value_heads} value heads")
        self.value_size, self.key_width = self.value_width // self.value_heads, self.key_heads * self.key_size
        self.qkv_width = 2 * self.key_width + self.value_width
        self.n_taps = source.count("ssm.conv_kernel", most=MOST_TAPS)
        # A layer that runs again shares its weights.
        self._taps, self._spread = cache(self._taps_by_head), cache(self._for_each_channel)

    def gated_delta(self) -> None:
        """Qwen's form: one decay and one strength for each value head, and a SiLU gate."""
        model, source, heads, width = self.model, self.source, self.value_heads, self.qkv_width
        if source.has(model.name("ssm_beta.weight")):
            scalars = [self._matrix("ssm_beta", heads), self._matrix("ssm_alpha", heads)]
        elif source.has(model.name("ssm_beta_alpha.weight")):
            scalars = self._slices(self._matrix("ssm_beta_alpha", 2 * heads), [heads, heads])
        else:
            scalars = [self._matrix("ssm_ba", 2 * heads)]

        sizes = [self.key_width, self.key_width, self.value_width, self.value_width]
        columns = self._qkv_columns() | {"gates": self._by_value_head(width + 2 * heads, self.value_size)}
        if source.has(model.name("ssm_in.weight")):  # early Qwen3-Next files go key head by key head
            width += self.value_width
            qkv, gates, stride = [self._matrix("ssm_in", width)], [], width // self.key_heads
            columns = {
                "queries": HeadColumns(0, stride),
                "keys": HeadColumns(self.key_size, stride),
                "values": HeadColumns(2 * self.key_size, stride, self.value_size),
                "gates": HeadColumns(stride - self.members * self.value_size, stride, self.value_size),
            }
        elif source.has(model.name("attn_qkv_gate.weight")):
            parts = self._slices(self._matrix("attn_qkv_gate", width + self.value_width), sizes)
            qkv, gates = parts[:3], parts[3:]
        else:
            qkv, gates = self._slices(self._matrix("attn_qkv", width), sizes[:3]), [self._matrix("attn_gate", sizes[3])]

        if len(scalars) == 2:
            strengths, decays = self._by_value_head(width, 1), self._by_value_head(width + heads, 1)
        else:  # each key head has its strengths, then its decays
            strengths, decays = (HeadColumns(width + at, 2 * self.members, 1) for at in (0, self.members))
        convolution = model.name("ssm_conv1d.weight")
        self._emit(
            [self._project("qkv", qkv), self._project("controls", [*scalars, *gates])],
            kept=width + 2 * heads,
            **columns,
            decays=decays,
            erases=strengths,
            writes=strengths,
            query_taps=self._taps(convolution, self.qkv_width, 0, self.key_heads, self.key_size),
            key_taps=self._taps(convolution, self.qkv_width, self.key_width, self.key_heads, self.key_size),
            value_taps=self._taps(convolution, self.qkv_width, 2 * self.key_width, heads, self.value_size),
            rates=source.vector(model.name("ssm_a"), heads),
            decay_biases=source.vector(model.name("ssm_dt.bias"), heads),
            silu_gate=True,
        )

    def channel_delta(self, *, silu_gate: bool) -> None:
        """GDN-2: each channel has its own decay, and its own gate for erasing or writing."""
        model, keys, values = self.model, self.key_width, self.value_width
        inputs = [
            self._project(
                "qkv", [self._matrix(f"attn_{x}", n) for x, n in zip("qkv", (keys, keys, values), strict=True)]
            ),
            self._project("controls", [self._matrix("ssm_erase", keys), self._matrix("ssm_write", values)]),
            self._low_rank("decays", "ssm_f", keys),
            self._low_rank("gates", "ssm_g", values),
        ]
        erases, decays = self.qkv_width, self.qkv_width + keys + values
        self._emit(
            inputs,
            kept=decays + keys,
            **self._qkv_columns(),
            erases=HeadColumns(erases, self.key_size),
            writes=self._by_value_head(erases + keys, self.value_size),
            decays=HeadColumns(decays, self.key_size),
            gates=self._by_value_head(decays + keys, self.value_size),
            query_taps=self._taps(model.name("ssm_conv1d_q.weight"), keys, 0, self.key_heads, self.key_size),
            key_taps=self._taps(model.name("ssm_conv1d_k.weight"), keys, 0, self.key_heads, self.key_size),
            value_taps=self._taps(model.name("ssm_conv1d_v.weight"), values, 0, self.value_heads, self.value_size),
            rates=self._spread(model.name("ssm_a")),
            decay_biases=self.source.vector(model.name("ssm_dt.bias"), keys),
            per_channel=True,
            silu_gate=silu_gate,
        )

    def _emit(self, inputs: Sequence[Buffer], kept: int, **arguments: Any) -> None:
        model = self.model
        mixed = model.emit(
            DeltaRule(
                input=inputs[0],
                more_inputs=tuple(inputs[1:]),
                output=model.buffer("attended", self.value_width),
                fixed_state=FixedState(model.name("matrices"), self.key_size * self.value_width, kept, self.n_taps - 1),
                key_heads=self.key_heads,
                members=self.members,
                key_size=self.key_size,
                value_size=self.value_size,
                tiled=self.tiled,
                norm=model.norm(model.name("ssm_norm"), self.value_size),
                split=Split.RECURRENT_HEADS,
                **arguments,
            )
        )
        model.add_to_hidden(model.keep_outputs(mixed, Split.HEADS) if model.is_last_layer else mixed, "ssm_out")

    def _by_value_head(self, first: int, size: int) -> HeadColumns:
        if self.tiled:
            return HeadColumns(first, size, self.key_heads * size)
        return HeadColumns(first, self.members * size, size)

    def _qkv_columns(self) -> dict[str, HeadColumns]:
        return {
            "queries": HeadColumns(0, self.key_size),
            "keys": HeadColumns(self.key_width, self.key_size),
            "values": self._by_value_head(2 * self.key_width, self.value_size),
        }

    def _matrix(self, name: str, rows: int) -> Weight:
        return self.source.matrix(self.model.name(f"{name}.weight"), self.model.width, rows)

    @staticmethod
    def _slices(weight: Weight, sizes: list[int]) -> list[Weight]:
        """Ranks cut each by itself."""
        return [weight.cut_rows(range(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]

    def _project(self, name: str, weights: list[Weight], split: Split | None = Split.RECURRENT_HEADS) -> Buffer:
        model = self.model
        output = model.buffer(name, sum(weight.rows for weight in weights))
        norm = model.norm(model.name("attn_norm"), model.width)
        return model.emit(Matmul(input=model.hidden, output=output, norm=norm, weights=tuple(weights), split=split))

    def _low_rank(self, name: str, stem: str, width: int) -> Buffer:
        narrow = self._project("low_rank", [self._matrix(f"{stem}_a", self.value_size)], split=None)
        widening = self.model.matmul(narrow, self.model.buffer(name, width), {f"{stem}_b": width})
        return self.model.emit(replace(widening, split=Split.RECURRENT_HEADS))

    def _taps_by_head(self, name: str, channels: int, first: int, heads: int, size: int) -> Weight:
        """Files hold each channel's taps together. The kernels want each tap's channels together."""
        count = self.n_taps
        stored, taps = self.source.floats(name, count, channels), array("f")
        for start in range(first * count, (first + heads * size) * count, size * count):
            for tap in range(count):
                taps += stored[start + tap : start + size * count : count]
        return Weight(f"{name}[{first}:]", F32, len(taps), 1, 1, 4 * len(taps), values=taps.tobytes())

    def _for_each_channel(self, name: str) -> Weight:
        values = self.source.values(name, self.key_heads)
        return Weight.vector(name, (value for value in values for _ in range(self.key_size)))
