"""What Noria knows about one GGUF architecture."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from noria.engine.program import RopeStyle
from noria.models.blocks import Decoder


class Family(NamedTuple):
    architecture: str
    build: Callable[[Decoder], None]
    rope_style: RopeStyle  # checkpoints rotate halves, so for PAIRS a converter reorders the query and key rows
    model_types: tuple[str, ...]  # config.json's names for it
    config_keys: Mapping[str, str] = {}  # its own numbers: the key in config.json, and GGUF's after the architecture
