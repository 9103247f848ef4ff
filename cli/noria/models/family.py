"""What Noria knows about one GGUF architecture."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from noria.engine.program import RopeStyle
from noria.models.blocks import Decoder


class Family(NamedTuple):
    architecture: str
    build: Callable[[Decoder], None]
    rope_style: RopeStyle  # checkpoints rotate halves, so for PAIRS a converter reorders the query and key rows
    model_types: Mapping[str, Mapping[str, Any]]  # config.json's names for it, with transformers' defaults for each
    config_keys: Mapping[str, str] = {}  # its own numbers: the key in config.json, and GGUF's after the architecture
    converter: str | None = None  # a module of files/convert/families, where the usual rules do not suffice
