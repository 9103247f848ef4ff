"""The model families, by GGUF architecture name."""

from noria.engine.program import Program
from noria.errors import NoriaError
from noria.files.gguf_reader import ModelFile
from noria.models import (
    deepseek2,
    deepseek4,
    fwkv,
    gemma3,
    gemma4,
    glm4moe,
    gpt_oss,
    granite,
    llama,
    qwen2,
    qwen3,
    qwen35,
    surjo,
    two_pass,
)
from noria.models.blocks import Decoder
from noria.models.family import Family
from noria.models.source import Source

FAMILIES: dict[str, Family] = {
    family.architecture: family
    for family in (
        gemma3.GEMMA2,
        gemma3.GEMMA3,
        gemma4.GEMMA4,
        gpt_oss.GPT_OSS,
        granite.GRANITE,
        granite.GRANITE_MOE,
        llama.LLAMA,
        qwen2.QWEN2,
        qwen3.QWEN3,
        qwen3.QWEN3_MOE,
        qwen35.QWEN35,
        qwen35.QWEN35_MOE,
        qwen35.QWEN3_NEXT,
        deepseek2.DEEPSEEK2,
        deepseek4.DEEPSEEK4,
        glm4moe.GLM4_MOE,
        surjo.SURJO,
        fwkv.FWKV,
        two_pass.TWO_PASS,
    )
}


def build_program(
    file: ModelFile, *, num_layers: int | None = None, lookahead: bool = False, passes: int | None = None
) -> Program:
    """The file's forward step, all on the CPU. `lookahead` adds the routing guesses that streaming prefetches by."""
    architecture = file.metadata.get("general.architecture")
    if architecture is None:
        raise NoriaError(f"{file.paths[0]}: the metadata has no general.architecture")
    if not isinstance(architecture, str) or architecture not in FAMILIES:
        supported = ", ".join(FAMILIES)
        raise NoriaError(f"{file.paths[0]}: the architecture {architecture!r:.60} is not one of {supported}")
    if not file.tensors:
        raise NoriaError(f"{file.paths[0]}: the file holds no weights")
    family = FAMILIES[architecture]
    model = Decoder(Source(file, architecture), family.rope_style, num_layers, lookahead, passes)
    family.build(model)
    return model.finish()
