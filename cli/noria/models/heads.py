"""The shape of a layer's attention, from the metadata."""

from typing import NamedTuple

from noria.engine.binding import lib
from noria.engine.program import RopeStyle
from noria.models.rope import Rope, read_rope
from noria.models.source import Source


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int
    rope: Rope
    window: int = 0


def read_heads(source: Source, style: RopeStyle) -> Heads:
    queries = source.count("attention.head_count")
    keys = source.count("attention.head_count_kv", queries)
    if queries % keys:
        source.refuse("attention.head_count_kv", f"a divisor of the {queries} query heads")
    usual = source.count("embedding_length") // queries
    size = source.count("attention.key_length", usual, most=lib.NORIA_MAX_HEAD_SIZE)
    if source.count("attention.value_length", size) != size:
        source.refuse("attention.value_length", f"the key length, {size}")
    return Heads(queries, keys, size, read_rope(source, style, size, source.count("context_length")))
