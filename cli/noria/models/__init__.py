"""The model families, by GGUF architecture name."""

from collections.abc import Callable

from noria.engine.program import Program
from noria.errors import NoriaError
from noria.files.gguf_reader import ModelFile
from noria.models import granite, llama, qwen2, qwen3
from noria.models.blocks import Decoder
from noria.models.source import Source

FAMILIES: dict[str, Callable[[Decoder], None]] = {
    "granite": granite.build,
    "granitemoe": granite.build,
    "llama": llama.build,
    "qwen2": qwen2.build,
    "qwen3": qwen3.build,
    "qwen3moe": qwen3.build,
}


def build_program(file: ModelFile, *, num_layers: int | None = None, lookahead: bool = False) -> Program:
    """The file's forward step, all on the CPU. `lookahead` adds the routing guesses that streaming prefetches by."""
    architecture = file.metadata.get("general.architecture")
    if architecture is None:
        raise NoriaError(f"{file.paths[0]}: the metadata has no general.architecture")
    if not isinstance(architecture, str) or architecture not in FAMILIES:
        supported = ", ".join(FAMILIES)
        raise NoriaError(f"{file.paths[0]}: the architecture {architecture!r:.60} is not one of {supported}")
    if not file.tensors:
        raise NoriaError(f"{file.paths[0]}: the file holds no weights")
    model = Decoder(Source(file, architecture), num_layers, lookahead)
    FAMILIES[architecture](model)
    return model.finish()
