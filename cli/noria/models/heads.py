"""The shape of a layer's attention, from the metadata."""

from typing import NamedTuple

from noria.engine.binding import lib
from noria.engine.program import RopeStyle
from noria.models.rope import Rope, read_rope, read_sliding_rope
from noria.models.source import Source


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int
    rope: Rope
    window: int = 0


def _head_size(source: Source, suffix: str = "") -> int:
    usual = _head_size(source) if suffix else source.count("embedding_length") // source.count("attention.head_count")
    size = source.count(f"attention.key_length{suffix}", usual, most=lib.NORIA_MAX_HEAD_SIZE)
    if source.count(f"attention.value_length{suffix}", size) != size:
        source.refuse(f"attention.value_length{suffix}", f"the key length, {size}")
    return size


def _key_heads(source: Source, layer: int | None) -> int:
    queries = source.count("attention.head_count")
    keys = source.count("attention.head_count_kv", queries, layer=layer)
    if queries % keys:
        source.refuse("attention.head_count_kv", f"a divisor of the {queries} query heads")
    return keys


def read_heads(source: Source, style: RopeStyle, layer: int | None = None, truncates_yarn: bool = True) -> Heads:
    size = _head_size(source)
    rope = read_rope(source, style, size, source.count("context_length"), truncates_yarn)
    return Heads(source.count("attention.head_count"), _key_heads(source, layer), size, rope)


class Alternation:
    """Layers with a sliding window among layers without. Unless the file says otherwise, every `period`-th has none."""

    def __init__(
        self,
        source: Source,
        style: RopeStyle,
        period: int,
        own_rope: bool,
        truncates_yarn: bool = True,
        usual_window: int | None = None,
    ) -> None:
        self._source, self._period = source, period
        self._whole = self._sliding = read_heads(source, style, 0, truncates_yarn)
        if own_rope:
            size = _head_size(source, "_swa")
            self._sliding = self._whole._replace(size=size, rope=read_sliding_rope(source, style, size))
        self._sliding = self._sliding._replace(window=source.count("attention.sliding_window", usual_window, least=0))

    def heads(self, layer: int) -> Heads:
        key = "attention.sliding_window_pattern"
        if isinstance(self._source.setting(key, self._period), list):
            slides = bool(self._source.of_layer(key, layer))
        else:
            slides = (layer + 1) % self._source.count(key, self._period) != 0
        kind = self._sliding if slides and self._sliding.window else self._whole
        return kind._replace(keys=_key_heads(self._source, layer))
