"""From what the user named to the path of a GGUF."""

import os
import re
from pathlib import Path

from noria.errors import NoriaError, UsageError
from noria.files.cache import cache_folder
from noria.files.quants import DEFAULT_QUANT, parse_quant
from noria.files.reporter import Reporter

DEFAULT_REPO = "HuggingFaceTB/SmolLM2-360M-Instruct"
# Under the one in its template, it declines plain questions of fact about half the time.
DEFAULT_MODELS_SYSTEM_MESSAGE = "You are a helpful assistant."
_REPO = (
    r"(?:https://(?:huggingface|hf)\.co/|hf\.co/)?(?P<repo>(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95})(?::(?P<tag>.{1,200}))?"
)


def locate_model(path: Path | None, repo: str | None, quant: str | None, offline: bool, reporter: Reporter) -> Path:
    """The GGUF for -m `path`, for -hf `repo`, or of the default model, downloaded and converted as needed."""
    if path is not None and repo is not None:
        raise UsageError("-m and -hf each name a model; give one of them")
    quant = None if quant is None else parse_quant(quant)
    if path is not None:
        return _local_model(path, quant, reporter)
    if repo is None:
        repo, quant = DEFAULT_REPO, quant or DEFAULT_QUANT
    return _hub_model(repo, quant, offline, reporter)


def _local_model(path: Path, quant: str | None, reporter: Reporter) -> Path:
    if not path.exists():
        is_repo_name = re.fullmatch(r"[\w-]+/[^/]+", str(path)) and not path.parent.exists() and path.suffix != ".gguf"
        raise NoriaError(
            f"{path}: no such file or folder" + ("; a model on the hub goes after -hf" if is_repo_name else "")
        )
    if path.is_dir():
        from noria.files.choose import gguf_models, listing
        from noria.files.prepared import converted

        names = os.listdir(path)
        models = gguf_models(names)
        if "config.json" in names and (not models or any(name.endswith(".safetensors") for name in names)):
            return converted(path, path.resolve().name, quant or DEFAULT_QUANT, reporter)
        if not models:
            raise NoriaError(f"{path} holds neither a GGUF nor a config.json with .safetensors files")
        if len(models) > 1:
            raise NoriaError(f"{path} holds several models; name one of {listing(models)}")
        path /= models[0]
    if quant:
        raise UsageError(f"--quant is for safetensors folders; {path} keeps the types that it has")
    return path


def _hub_model(name: str, quant: str | None, offline: bool, reporter: Reporter) -> Path:
    from noria.files.prepared import prepare_once

    if not (match := re.fullmatch(_REPO, name, re.ASCII)):
        raise UsageError(f"-hf takes OWNER/NAME or OWNER/NAME:QUANT, not {name!r}")
    repo, tag = match["repo"], match["tag"]
    if tag and quant and tag.upper() != quant:
        raise UsageError(f"-hf asks for {tag} and --quant for {quant}")

    def fetch() -> Path:
        from noria.files.hub import fetch_model

        return fetch_model(repo, tag, quant, offline, reporter)

    request = f"converted-{quant}" if quant else f"tag-{tag.upper()}" if tag else "default"
    record = cache_folder("hub", repo.replace("/", "--"), re.sub(r"[^\w.-]", "_", request, flags=re.ASCII) + ".json")
    return prepare_once(record, [repo, request], fetch, reporter)
