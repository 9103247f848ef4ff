"""Multi-head latent attention. The cache holds one compressed vector for each position, which is never expanded:
each head's key matrix is applied to its query instead, and its value matrix to its result."""

import math
from dataclasses import replace

from noria.engine.binding import lib
from noria.engine.latent_ops import Entries, Grouped, Latent, Store
from noria.engine.program import Buffer, Split, Weight
from noria.models.blocks import Decoder
from noria.models.rope import read_rope
from noria.models.source import Source

HEADS = Split.LATENT_HEADS


def read_stack(source: Source, name: str, columns: int, rows: int, count: int, flat: bool = False) -> Weight:
    """Converters write it as a stack, or `flat` as one tall matrix."""
    if source.shape(name)[2] == 1 if source.has(name) else flat:
        return replace(source.matrix(name, columns, rows * count), rows=rows, experts=count)
    return source.matrix(name, columns, rows, count)


def low_rank_queries(model: Decoder) -> Buffer:
    """They are normalised by whatever reads them."""
    rank = model.source.count("attention.q_lora_rank")
    return model.project(model.buffer("low_queries", rank), "attn_norm", {"attn_q_a": rank}, None)


def raise_queries(model: Decoder, low: Buffer, part: str, target: Buffer, split: Split | None) -> Buffer:
    matmul = model.matmul(low, target, {part: target.width})
    return model.emit(replace(matmul, norm=model.norm(model.name("attn_q_a_norm"), low.width), split=split))


class LatentAttention:
    def __init__(self, model: Decoder) -> None:
        self._model, source = model, model.source
        self._heads = source.count("attention.head_count")
        self._rotated = source.count("rope.dimension_count")
        self._rank = source.count("attention.kv_lora_rank", most=lib.NORIA_MAX_LATENT_SIZE - self._rotated)
        # Files from before the key and value matrices were split give the heads' sizes under the usual keys.
        suffix = "_mla" if source.setting("attention.key_length_mla", 0) != 0 else ""
        self._key_size = source.count(f"attention.key_length{suffix}")
        self._value_size = source.count(f"attention.value_length{suffix}")
        if self._key_size <= self._rotated:
            source.refuse(f"attention.key_length{suffix}", f"above the {self._rotated} values that rotate")
        if source.setting("attention.temperature_scale", 0) != 0:
            source.refuse("attention.temperature_scale", "absent: scores that grow with the position are not supported")

        self._rope = read_rope(source, model.rope_style, self._rotated, model.context_length)
        self._scale = self._key_size**-0.5
        if source.setting(key := "rope.scaling.yarn_log_multiplier", 0) != 0:
            # YaRN's correction then goes into the scale of the whole score, not into the rotated part alone.
            self._scale *= (1 + source.number(key) * math.log(max(source.number("rope.scaling.factor", 1.0), 1))) ** 2
            self._rope = self._rope._replace(magnitude=source.number("rope.scaling.attn_factor", 1.0))

    def add(self) -> None:
        model, heads, size = self._model, self._heads, self._rank + self._rotated
        key_stack, value_stack = self._stacks()
        state = Entries.of(model.name("latent"), size)
        model.emit(
            Store(
                input=model.project(model.buffer("latent", size), "attn_norm", {"attn_kv_a_mqa": size}, None),
                output=model.buffer("entry", size),
                state=state,
                norm=model.norm(model.name("attn_kv_a_norm"), self._rank),
                rope_frequencies=self._rope.frequencies,
                rope_magnitude=self._rope.magnitude,
            )
        )
        queries = model.buffer("queries", heads * self._key_size)
        if model.source.setting("attention.q_lora_rank", 0) != 0:
            raise_queries(model, low_rank_queries(model), "attn_q_b", queries, HEADS)
        else:
            model.project(queries, "attn_norm", {"attn_q": queries.width}, HEADS)
        absorbed = model.buffer("absorbed", heads * size)
        mixed = model.emit(
            Latent(
                input=model.emit(Grouped(input=queries, output=absorbed, stack=key_stack, split=HEADS)),
                output=model.buffer("mixed", heads * self._rank),
                heads=heads,
                state=state,
                rope_frequencies=self._rope.frequencies,
                rope_magnitude=self._rope.magnitude,
                scale=self._scale,
                split=HEADS,
            )
        )
        if model.is_last_layer:
            mixed = model.keep_outputs(mixed, HEADS)
        attended = model.buffer("attended", heads * self._value_size)
        model.emit(Grouped(input=mixed, output=attended, stack=value_stack, split=HEADS))
        model.add_to_hidden(attended, "attn_output")

    def _stacks(self) -> tuple[Weight, Weight]:
        source, heads, rank = self._model.source, self._heads, self._rank
        plain, values = self._key_size - self._rotated, self._value_size
        joint_name, key_name, value_name = (self._model.name(f"attn_{part}_b.weight") for part in ("kv", "k", "v"))
        joint = read_stack(source, joint_name, rank, plain + values, heads) if source.has(joint_name) else None
        if not joint or source.has(key_name):
            return read_stack(source, key_name, plain, rank, heads), read_stack(source, value_name, rank, values, heads)
        row_bytes = joint.size // (heads * joint.rows)
        value_stack = replace(
            joint,
            rows=values,
            size=heads * values * row_bytes,
            offset=joint.offset + plain * row_bytes,
            expert_stride=joint.rows * row_bytes,
        )
        from noria.files.tensor_values import as_weight, read_values  # NumPy is slow to import

        keys = read_values(source.file, joint_name).reshape(heads, -1, rank)[:, :plain]
        return as_weight(
            joint_name, keys.swapaxes(1, 2), quantised=lib.noria_type_block_values(joint.type) > 1
        ), value_stack
