"""Models from the Hugging Face hub, through its client and into its usual cache."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

from noria.errors import NoriaError, UsageError
from noria.files.choose import choose_model, gguf_models, listing
from noria.files.gguf_reader import ModelFile, shard_names
from noria.files.prepared import SETTINGS_FILES, converted
from noria.files.quants import DEFAULT_QUANT, QUANTS, parse_quant
from noria.files.reporter import Reporter

LISTING_TIMEOUT_SECONDS = 20
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)


class Unreachable(NoriaError):
    """The hub gave no usable answer."""


@contextmanager
def _hub_errors(repo: str, action: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise NoriaError(f"{repo} is gated: accept its terms on the hub, and set HF_TOKEN") from None
    except errors.RepositoryNotFoundError:
        raise NoriaError(f"the hub has no model {repo}; for a private one, set HF_TOKEN") from None
    except Exception as error:  # the client passes on those of its HTTP library, which differs between versions
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            raise NoriaError(f"cannot {action} into {constants.HF_HUB_CACHE}: {error.strerror}") from None
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise Unreachable(f"cannot {action} from {constants.ENDPOINT}: {reason}") from None


class RemoteRepo:
    """The newest revision. Every file comes from that one, even if the repository changes meanwhile."""

    def __init__(self, repo: str, reporter: Reporter) -> None:
        self._repo, self._reporter = repo, reporter
        with _hub_errors(repo, f"get {repo}"):
            info = huggingface_hub.model_info(repo, timeout=LISTING_TIMEOUT_SECONDS)
        self._revision = info.sha
        self.names: list[str] = [file.rfilename for file in info.siblings or []]

    def fetch(self, name: str) -> Path:
        cached = huggingface_hub.try_to_load_from_cache(self._repo, name, revision=self._revision)
        if takes_long := name not in SETTINGS_FILES and not isinstance(cached, str):
            self._reporter.status(f"Downloading {self._repo}/{name}")
        if constants.HF_HUB_DISABLE_PROGRESS_BARS is None:  # else the user has chosen
            (enable_progress_bars if takes_long and self._reporter.shows_bars else disable_progress_bars)()
        with _hub_errors(self._repo, f"download {self._repo}/{name}"):
            return Path(huggingface_hub.hf_hub_download(self._repo, name, revision=self._revision))


class DownloadedRepo:
    """The files that Noria or another program downloaded earlier."""

    def __init__(self, repo: str, problem: str) -> None:
        self._problem = problem
        snapshots = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots")
        with_weights = (
            folder
            for folder in snapshots.glob("*")
            if any(path.suffix in (".gguf", ".safetensors") for path in folder.rglob("*"))
        )
        if not (folder := max(with_weights, key=lambda folder: folder.stat().st_mtime, default=None)):
            raise NoriaError(problem)
        self._folder: Path = folder
        self.names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]

    def fetch(self, name: str) -> Path:
        if name not in self.names:
            raise NoriaError(f"{self._problem} ({name} is missing)")
        return self._folder / name


def _fetch_gguf(source: RemoteRepo | DownloadedRepo, name: str) -> Path:
    first, *_ = [source.fetch(shard) for shard in shard_names(name)]
    ModelFile.open(first)  # so that a bad file is not remembered as ready
    return first


def _fetch_checkpoint(source: RemoteRepo | DownloadedRepo, repo: str, quant: str, reporter: Reporter) -> Path:
    from noria.files.convert.checkpoint import weight_files
    from noria.files.convert.conversion import Conversion

    # The weights come last: a model that cannot be converted is refused before the long download,
    # and a folder that has them is complete.
    folder, name = source.fetch("config.json").parent, repo.rpartition("/")[2]
    for file in SETTINGS_FILES:
        if file in source.names:
            source.fetch(file)
    weights = weight_files(folder, [file for file in source.names if "/" not in file])
    if not all((folder / file).exists() for file in weights):
        Conversion(folder, name, quant)
    for file in weights:
        source.fetch(file)
    return converted(folder, name, quant, reporter)


def _open(repo: str, wanted: str, offline: bool, reporter: Reporter) -> tuple[RemoteRepo | DownloadedRepo, str | None]:
    """The repository, and why it shows only what is downloaded already, if so."""
    if offline or constants.HF_HUB_OFFLINE:
        problem = f"{wanted} is not downloaded, and {'--offline' if offline else 'HF_HUB_OFFLINE'} is set"
        return DownloadedRepo(repo, problem), problem
    try:
        return RemoteRepo(repo, reporter), None
    except Unreachable as error:
        downloaded = DownloadedRepo(repo, str(error))
        reporter.notice("the hub is out of reach; looking among earlier downloads")
        return downloaded, str(error)


def fetch_model(repo: str, tag: str | None, quant: str | None, offline: bool, reporter: Reporter) -> Path:
    """A repository's GGUF with that tag; or, failing that or given `quant`, a conversion of its safetensors."""
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # its advice would bury the message that counts
    source, limitation = _open(repo, f"{repo}:{tag}" if tag else repo, offline, reporter)
    models = gguf_models(source.names)
    if not quant and (name := choose_model(models, tag, repo)):
        return _fetch_gguf(source, name)
    has_weights = any(name.endswith(".safetensors") and "/" not in name for name in source.names)
    if has_weights and "config.json" in source.names and (not models or quant or (tag or "").upper() in QUANTS):
        return _fetch_checkpoint(source, repo, quant or parse_quant(tag or DEFAULT_QUANT), reporter)
    if limitation:
        raise NoriaError(limitation + (f"; downloaded are {listing(models)}" if models else ""))
    if not models:
        raise NoriaError(f"{repo} holds neither a GGUF nor a config.json with .safetensors files")
    if quant:
        raise UsageError(f"--quant is for safetensors, and {repo} holds GGUF files: use -hf {repo}:{quant}")
    raise NoriaError(f"{repo} has no {tag} file; it has {listing(models)}")
