"""Rotary position frequencies, with every kind of scaling folded in."""

import math
from typing import NamedTuple

from noria.engine.program import RopeStyle, Weight
from noria.models.source import Source

FACTORS = "rope_freqs.weight"
STILL = 1e30  # the factor of a pair that does not turn


class Rope(NamedTuple):
    style: RopeStyle
    frequencies: Weight
    magnitude: float


def _plain_frequencies(
    source: Source, head_size: int, suffix: str, base_key: str = ""
) -> tuple[list[float], int, float]:
    """With the number of values that they rotate, and their base."""
    size = source.count(f"rope.dimension_count{suffix}", head_size, most=head_size)
    if size % 2:
        source.fail(f"rope cannot rotate an odd number of values ({size})")
    base_key = base_key or f"rope.freq_base{suffix}"
    base = source.number(base_key, 10_000.0)
    if base <= 1:
        source.refuse(base_key, "above 1")
    return [base ** (-i / size) for i in range(0, size, 2)], size, base


def read_sliding_rope(source: Source, style: RopeStyle, head_size: int) -> Rope:
    """Of layers with a window that have settings of their own, and no scaling."""
    return Rope(style, Weight.vector("sliding_rope_frequencies", _plain_frequencies(source, head_size, "_swa")[0]), 1.0)


def read_rope(source: Source, style: RopeStyle, head_size: int, context_length: int, truncates: bool = True) -> Rope:
    """`truncates` is whether YaRN's ramp starts and ends at whole pairs, where the file does not say."""
    return _scaled(source, style, _plain_frequencies(source, head_size, ""), context_length, truncates, "linear")


def read_near_and_far(source: Source, head_size: int, context_length: int) -> tuple[Weight, Weight]:
    """DeepSeek V4's frequencies. Layers that see beyond their window have another base, and alone are scaled."""
    far = _plain_frequencies(source, head_size, "", "attention.compress_rope_freq_base")
    near = Weight.vector("near_rope_frequencies", _plain_frequencies(source, head_size, "")[0])
    return near, _scaled(source, RopeStyle.PAIRS, far, context_length, True, "yarn").frequencies


def _scaled(
    source: Source,
    style: RopeStyle,
    plain: tuple[list[float], int, float],
    context_length: int,
    truncates: bool,
    usual: str,
) -> Rope:
    frequencies, size, base = plain
    if source.has(FACTORS):
        factors = source.positive_values(FACTORS, size // 2)
        frequencies = [f / factor if factor < STILL else 0 for f, factor in zip(frequencies, factors, strict=True)]

    scaling = source.setting("rope.scaling.type", usual)
    stretch = source.number("rope.scaling.factor", source.number("rope.scale_linear", 1.0))
    magnitude = source.number("rope.scaling.attn_factor", 1.0)
    trained_length = source.count("rope.scaling.original_context_length", context_length)
    source.setting("rope.scaling.finetuned", False)  # describes the training; changes nothing
    if scaling == "linear":
        frequencies = [frequency / stretch for frequency in frequencies]
    elif scaling == "yarn":
        shares = _yarn_shares(source, size, base, trained_length, truncates)
        frequencies = [f * (1 - share + share / stretch) for f, share in zip(frequencies, shares, strict=True)]
        magnitude *= 1 + 0.1 * math.log(max(stretch, 1))
    elif scaling != "none":
        source.refuse("rope.scaling.type", "none, linear or yarn")
    return Rope(style, Weight.vector("rope_frequencies", frequencies), magnitude)


def _yarn_shares(source: Source, size: int, base: float, trained_length: int, truncates: bool) -> list[float]:
    """How far each pair is interpolated: not at all if it turned often in training, fully if hardly."""

    def pair_that_turns(times: float) -> float:
        return size / 2 * math.log(trained_length / (2 * math.pi * times), base)

    first = max(pair_that_turns(source.number("rope.scaling.yarn_beta_fast", 32.0)), 0)
    last = min(pair_that_turns(source.number("rope.scaling.yarn_beta_slow", 1.0)), size - 1)
    if source.setting("rope.scaling.yarn_truncate", truncates):
        first, last = math.floor(first), math.ceil(last)
    return [min(max((pair - first) / max(last - first, 0.001), 0), 1) for pair in range(size // 2)]
