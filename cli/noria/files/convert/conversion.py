"""A safetensors folder to a GGUF file, in bounded memory."""

import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

from noria.engine.program import RopeStyle
from noria.errors import NoriaError
from noria.files.cache import atomic_write
from noria.files.convert.checkpoint import read_checkpoint
from noria.files.convert.config import Config, sampling_metadata
from noria.files.convert.encode import Piece, encode_in_order, split
from noria.files.convert.layout import EMBEDDING, OUTPUT, Tensor, arrange
from noria.files.convert.settings import Settings
from noria.files.convert.vocabulary import vocabulary_metadata
from noria.files.gguf_reader import ModelFile
from noria.files.reporter import Reporter
from noria.models import build_program
from noria.models.rope import FACTORS

# llama.cpp reads each key in one type only. Its other whole numbers are unsigned.
_SIGNED_KEYS = ("general.sampling.top_k",)


def _block(type: str) -> tuple[int, int]:
    """The values and the bytes in a block."""
    values, size = gguf.GGML_QUANT_SIZES[GGMLQuantizationType[type]]
    return values, size


def _choose_types(tensors: dict[str, Tensor], quant: str, reporter: Reporter) -> dict[str, str]:
    head = OUTPUT if OUTPUT in tensors else EMBEDDING
    types = {}
    for name, tensor in tensors.items():
        if len(tensor.shape) == 1 or name.endswith("ffn_gate_inp.weight"):
            types[name] = "F32"  # small, and a rounded router picks other experts
        else:
            types[name] = "Q8_0" if quant == "Q4_0" and name == head else quant
    if ragged := [name for name, type in types.items() if tensors[name].shape[-1] % _block(type)[0]]:
        reporter.notice(
            f"{len(ragged)} tensors, such as {ragged[0]}, stay F16: their rows are not whole {quant} blocks"
        )
    return types | dict.fromkeys(ragged, "F16")


class Conversion:
    """Making one reads and checks everything but the weights, which need not be in the folder yet."""

    def __init__(self, folder: Path, name: str, quant: str) -> None:
        self._folder, self._quant = folder, quant
        self._config = config = Config(folder)
        generation = Settings.read(folder / "generation_config.json", missing_ok=True)
        self._metadata: dict[str, Any] = {
            "general.type": "model",
            "general.name": os.fsencode(name).decode(errors="replace"),
            "general.file_type": int(gguf.LlamaFileType["ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"]),
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
            **sampling_metadata(generation),
            **config.metadata,
            **vocabulary_metadata(folder, config, generation),
        }

    def write(self, path: Path, reporter: Reporter) -> None:
        tensors = arrange(read_checkpoint(self._folder), self._config)
        if EMBEDDING in tensors and (rows := tensors[EMBEDDING].shape[0]) != self._config.vocabulary_size:
            self._config.settings.fail(
                f"vocab_size is {self._config.vocabulary_size}, but the embedding has {rows} rows"
            )
        for notice in self._config.notices:
            reporter.notice(notice)
        types = _choose_types(tensors, self._quant, reporter)
        sizes = {
            name: math.prod(tensors[name].shape) // _block(type)[0] * _block(type)[1] for name, type in types.items()
        }
        with atomic_write(path) as partial:
            self._write_header(partial, tensors, types, sizes)
            total = partial.stat().st_size + sum(size + _padding(size) for size in sizes.values())
            if total > (free := shutil.disk_usage(partial).free):
                raise NoriaError(f"cannot write {path}: it needs {total >> 20} MiB, and the disk has {free >> 20} left")
            self._check_header(partial, total)
            self._write_weights(partial, self._pieces(tensors, types), list(sizes.values()), reporter)

    def _write_header(
        self, path: Path, tensors: dict[str, Tensor], types: dict[str, str], sizes: dict[str, int]
    ) -> None:
        """Write all that comes before the weights, the rope factors included."""
        writer = gguf.GGUFWriter(path, self._config.architecture)
        for key, value in self._metadata.items():
            unsigned = type(value) is int and key not in _SIGNED_KEYS
            writer.add_key_value(key, value, GGUFValueType.UINT32 if unsigned else GGUFValueType.get_type(value))
        factors = np.array(self._config.rope_factors, np.float32)
        if factors.size:
            writer.add_tensor_info(FACTORS, factors.shape, factors.dtype, factors.nbytes)
        for name, tensor in tensors.items():
            writer.add_tensor_info(name, tensor.shape, factors.dtype, sizes[name], GGMLQuantizationType[types[name]])
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        except UnicodeEncodeError as error:
            raise NoriaError(f"{self._folder}: the tokenizer's files hold invalid text ({error})") from None
        finally:
            writer.close()
        with path.open("ab") as file:
            file.write(bytes(_padding(file.tell())) + factors.tobytes() + bytes(_padding(factors.nbytes)))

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

    def _pieces(self, tensors: dict[str, Tensor], types: dict[str, str]) -> Iterator[Piece]:
        rotates_pairs = self._config.family.rope_style is RopeStyle.PAIRS
        for name, tensor in tensors.items():
            interleaved = rotates_pairs and name.split(".")[-2] in ("attn_q", "attn_k")
            for part in tensor.parts:
                yield from split(part, types[name], self._config.head_size if interleaved else None)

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
