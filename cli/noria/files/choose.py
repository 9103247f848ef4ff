"""Picking one model among the GGUF files of a folder or a repository."""

import re
from collections.abc import Iterable

from noria.errors import NoriaError
from noria.files.gguf_reader import SHARD_NAME, shard_names

PREFERRED_QUANTS = ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q5_K_S", "Q5_0", "Q6_K", "Q8_0", "BF16", "F16", "F32")
_NOT_A_MODEL = re.compile(r"(^|/)\.|mmproj", re.IGNORECASE)  # hidden files, and image encoders


def gguf_models(names: Iterable[str]) -> list[str]:
    """One file name for each model: its first shard's, or the whole file's where both are there."""
    models: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (len(name), name)):
        if name.lower().endswith(".gguf") and not _NOT_A_MODEL.search(name):
            shard = SHARD_NAME.fullmatch(name)
            models.setdefault(shard["stem"] + shard["suffix"] if shard else name, shard_names(name)[0])
    return sorted(models.values())


def listing(models: list[str]) -> str:
    return ", ".join(models[:30]) + (", ..." if len(models) > 30 else "")


def _with_tag(models: list[str], tag: str) -> list[str]:
    # An underscore continues a tag, so Q4_K does not match Q4_K_M.
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?![a-z0-9_])", re.IGNORECASE)
    return [name for name in models if name == tag] or [name for name in models if pattern.search(name)]


def choose_model(models: list[str], tag: str | None, repo: str) -> str | None:
    """The model that a quant tag or a file name selects. Without one, the most usual quant."""
    if tag:
        matches = _with_tag(models, tag)
    else:
        matches = next(filter(None, (_with_tag(models, quant) for quant in PREFERRED_QUANTS)), models)
    if len(matches) > 1:
        raise NoriaError(f"{repo} has several such models; name one as {repo}:FILE from {listing(matches)}")
    return matches[0] if matches else None
