"""A safetensors folder to a GGUF file, in bounded memory."""

import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType
from numpy.typing import NDArray

from noria.errors import NoriaError
from noria.files.cache import atomic_write
from noria.files.convert.checkpoint import Tensor, read_checkpoint
from noria.files.convert.config import read_config, sampling_metadata
from noria.files.convert.encode import Piece, block_layout, encode_in_order, fp4_scale, split
from noria.files.convert.layout import EMBEDDING, OUTPUT, arrange
from noria.files.convert.settings import Settings
from noria.files.convert.vocabulary import vocabulary_metadata
from noria.files.gguf_reader import ModelFile
from noria.files.quants import QUANTS, Mix
from noria.files.reporter import Reporter
from noria.models import build_program

# llama.cpp reads each key in one type only. Its other whole numbers are unsigned.
_SIGNED_KEYS = ("general.sampling.top_k",)


def _choose_types(tensors: dict[str, Tensor], mix: Mix, reporter: Reporter) -> dict[str, str]:
    head = OUTPUT if OUTPUT in tensors else EMBEDDING
    types, ragged = {}, []
    for name, tensor in tensors.items():
        if tensor.type:
            wanted = tensor.type
        elif len(tensor.shape) == 1 or name.endswith((".bias", "ffn_gate_inp.weight")):
            wanted = "F32"  # small, and a rounded router picks other experts
        else:
            wanted = mix.head if name == head else mix.feed_forward if ".ffn_" in name else mix.others
        types[name] = next(type for type in (wanted, "Q8_0", "F16") if tensor.shape[-1] % block_layout(type)[0] == 0)
        if types[name] != wanted:
            ragged.append(f"{name}, which is {types[name]} and not {wanted}")
    if ragged:
        reporter.notice(f"{len(ragged)} tensors have rows that are not whole blocks, such as {ragged[0]}")
    return types


class _Entry(NamedTuple):
    """A tensor as it will be written."""

    tensor: Tensor
    type: str
    scale: float

    @classmethod
    def plan(cls, tensor: Tensor, type: str) -> "_Entry":
        return cls(tensor, type, fp4_scale(tensor.parts) if type == "NVFP4" else 1.0)

    @property
    def size(self) -> int:
        block_values, block_bytes = block_layout(self.type)
        return math.prod(self.tensor.shape) // block_values * block_bytes


class Conversion:
    """Making one reads and checks everything but the weights, which need not be in the folder yet."""

    def __init__(self, folder: Path, name: str, quant: str, force: bool = False) -> None:
        self._folder, self._mix, self._force = folder, QUANTS[quant], force
        self._config = config = read_config(folder)
        generation = Settings.read(folder / "generation_config.json", missing_ok=True)
        self._metadata: dict[str, Any] = {
            "general.type": "model",
            "general.name": os.fsencode(name).decode(errors="replace"),
            "general.file_type": int(
                gguf.LlamaFileType["ALL_F32" if quant == "F32" else f"MOSTLY_{self._mix.feed_forward}"]
            ),
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
            **sampling_metadata(generation),
            **config.metadata,
            **vocabulary_metadata(folder, config, generation),
            **config.vocabulary_keys,
        }

    def write(self, path: Path, reporter: Reporter) -> None:
        tensors = arrange(read_checkpoint(self._folder), self._config)
        if EMBEDDING in tensors and (rows := tensors[EMBEDDING].shape[0]) != self._config.vocabulary_size:
            self._config.settings.fail(
                f"vocab_size is {self._config.vocabulary_size}, but the embedding has {rows} rows"
            )
        self._metadata |= self._config.metadata  # placing the tensors may have settled more of it
        for notice in self._config.notices:
            reporter.notice(notice)
        types = _choose_types(tensors, self._mix, reporter)
        entries = {name: _Entry.plan(tensors[name], type) for name, type in types.items()}
        sizes = [entry.size for entry in entries.values()]
        with atomic_write(path) as partial:
            self._write_header(partial, entries)
            total = partial.stat().st_size + sum(size + _padding(size) for size in sizes)
            if total > (free := shutil.disk_usage(partial).free):
                raise NoriaError(f"cannot write {path}: it needs {total >> 20} MiB, and the disk has {free >> 20} left")
            self._check_header(partial, total)
            self._write_weights(partial, self._pieces(entries), sizes, reporter)
            if self._config.open_choices and not self._force:
                self._settle_guesses(partial, entries, reporter)

    def _settle_guesses(self, path: Path, entries: dict[str, _Entry], reporter: Reporter) -> None:
        from noria.files.convert.plausibility import MOST_PERPLEXITY, best_choices

        architecture = self._config.architecture
        reporter.status(f"Trying what is guessed about {architecture} on a paragraph of English")
        choices, perplexity = best_choices(path, [f"{architecture}.{key}" for key in self._config.open_choices])
        if perplexity > MOST_PERPLEXITY:
            raise NoriaError(
                f"{self._folder}: the perplexity on a built-in paragraph is {perplexity:.4g}, above {MOST_PERPLEXITY}, "
                f"so what Noria guesses about {architecture} is likely wrong (noria convert --force converts it anyway)"
            )
        chosen = ", ".join(f"{key} = {str(value).lower()}" for key, value in choices.items())
        reporter.notice(f"details of {architecture} are guessed; the perplexity is {perplexity:.1f} with {chosen}")
        self._metadata |= choices
        with tempfile.NamedTemporaryFile(dir=path.parent) as header, path.open("r+b") as file:
            self._write_header(Path(header.name), entries)  # as long as before, since only flags differ
            shutil.copyfileobj(header, file)

    def _constants(self, entries: dict[str, _Entry]) -> dict[str, NDArray[np.float32]]:
        """The small tensors that are not in the checkpoint."""
        constants = dict(self._config.constants)
        for name, entry in entries.items():
            if entry.type == "NVFP4":
                key = name.removesuffix("weight") + "scale"
                own = constants.get(key, [1.0] * math.prod(entry.tensor.shape[:-2]))
                constants[key] = [entry.scale * value for value in own]
        return {name: np.array(values, np.float32) for name, values in constants.items()}

    def _write_header(self, path: Path, entries: dict[str, _Entry]) -> None:
        """Write all that comes before the checkpoint's weights."""
        writer = gguf.GGUFWriter(path, self._config.architecture)
        for key, value in self._metadata.items():
            unsigned = type(value) is int and key not in _SIGNED_KEYS
            writer.add_key_value(key, value, GGUFValueType.UINT32 if unsigned else GGUFValueType.get_type(value))
        constants = self._constants(entries)
        for name, values in constants.items():
            writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
        for name, entry in entries.items():
            kind = GGMLQuantizationType[entry.type]
            writer.add_tensor_info(name, entry.tensor.shape, np.dtype(np.float32), entry.size, kind)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        except UnicodeEncodeError as error:
            raise NoriaError(f"{self._folder}: the tokenizer's files hold invalid text ({error})") from None
        finally:
            writer.close()
        with path.open("ab") as file:
            for data in (b"", *(values.tobytes() for values in constants.values())):
                file.write(data + bytes(_padding(file.tell() + len(data))))

    def _check_header(self, path: Path, total_size: int) -> None:
        """Let the family check every name and shape before the long part, on a file that is a hole for a moment."""
        header_size = path.stat().st_size
        os.truncate(path, total_size)
        try:
            build_program(ModelFile.open(path))
        except NoriaError as error:
            problem = str(error).removeprefix(f"{path}: ")
            raise NoriaError(f"{self._folder}: the weights do not fit config.json: {problem}") from None
        os.truncate(path, header_size)

    def _pieces(self, entries: dict[str, _Entry]) -> Iterator[Piece]:
        for name, (tensor, type, scale) in entries.items():
            for part in tensor.parts:
                yield from split(part, type, scale, self._config.interleaved_head_size(name))

    def _write_weights(self, path: Path, pieces: Iterator[Piece], sizes: list[int], reporter: Reporter) -> None:
        done, total = 0, sum(sizes)
        encoded = encode_in_order(pieces)
        with path.open("ab") as file, reporter.bar("Converting", "B", lambda: (done, total)):
            for size in sizes:
                end = done + size
                while done < end:
                    done += file.write(next(encoded).data)
                file.write(bytes(_padding(size)))


def _padding(size: int) -> int:
    return int(-size % gguf.GGUF_DEFAULT_ALIGNMENT)
