"""Downloads and conversions that are ready to run. Finding one again takes no network and no heavy import."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from noria.files.cache import atomic_write, cache_folder, locked
from noria.files.gguf_reader import shard_names
from noria.files.reporter import Reporter

# Raise this when conversion starts to write something different, so that users' caches follow.
CONVERTER_VERSION = 1
# The files beside the weights that a conversion reads.
SETTINGS_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tiktoken.model",
    "tokenizer_config.json",
)


def _describe(path: Path, source: object) -> dict[str, object]:
    sizes = [path.with_name(name).stat().st_size for name in shard_names(path.name)]
    return {"version": CONVERTER_VERSION, "source": source, "path": str(path), "sizes": sizes}


def _recall(record: Path, source: object) -> Path | None:
    with suppress(OSError, ValueError, KeyError, TypeError):  # a missing or damaged record is a miss
        saved = json.loads(record.read_bytes())
        if saved == _describe(path := Path(saved["path"]), source):
            return path
    return None


def prepare_once(record: Path, source: object, prepare: Callable[[], Path], reporter: Reporter) -> Path:
    """The GGUF that `prepare` made from an equal `source` (a JSON value), if it is still whole; else a new one."""
    if path := _recall(record, source):
        return path
    record.parent.mkdir(parents=True, exist_ok=True)
    with locked(record.with_suffix(".lock"), waiting=lambda: reporter.status("Waiting for another run's copy")):
        if path := _recall(record, source):
            return path
        record.unlink(missing_ok=True)
        path = prepare().absolute()
        with atomic_write(record) as partial:
            partial.write_text(json.dumps(_describe(path, source)))
        return path


def _fingerprint(folder: Path) -> dict[str, list[int]]:
    # The change time shows even a copy that kept the size and the modification time.
    read = (path for path in folder.iterdir() if path.name in SETTINGS_FILES or path.suffix == ".safetensors")
    statuses = {path.name: path.stat() for path in read}
    return {name: [status.st_size, status.st_mtime_ns, status.st_ctime_ns] for name, status in statuses.items()}


def converted(folder: Path, name: str, quant: str, reporter: Reporter) -> Path:
    """The folder's GGUF in the cache. A change to the folder replaces it."""
    import hashlib

    place = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:16]
    path = cache_folder("converted", place, f"{name[:50]}-{quant}.gguf")

    def convert() -> Path:
        from noria.files.convert.conversion import Conversion

        conversion = Conversion(folder, name, quant)
        reporter.status(f"Converting {name} to {path}")
        conversion.write(path, reporter)
        return path

    return prepare_once(path.with_suffix(".json"), _fingerprint(folder), convert, reporter)
