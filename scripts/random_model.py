#!/usr/bin/env python3
"""Write a GGUF of random weights in a real model's shape. It times an engine and says nothing of quality."""

import argparse
import functools
import json
import math
import mmap
import os
import shutil
import sys
from array import array
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, cast

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from tokenizers.pre_tokenizers import ByteLevel

from noria.engine.program import Weight
from noria.engine.random_blocks import SCALE_FIELDS, random_blocks
from noria.errors import NoriaError
from noria.files.gguf_reader import Metadata, ModelFile, TensorInfo
from noria.models import FAMILIES
from noria.models.blocks import TOKEN_TABLE, Decoder
from noria.models.source import Source

PIECE_BYTES = 8 << 20
# A mix is one type throughout but for the head, or llama.cpp's Q4_K_M.
MIXES = {name: Type[name] for name in SCALE_FIELDS} | {"Q4_K_M": Type.Q4_K}
# The embedding outweighs what the layers add, so activations stay finite and routing follows the token.
RESIDUAL_GAIN = 0.1
RESIDUAL_MATRICES = ("attn_output", "attn_output_b", "ffn_down", "ffn_down_exps", "ffn_down_shexp", "ssm_out")


@dataclass(frozen=True)
class Shape:
    """A file of `shapes/`. The family's own code says which tensors the metadata implies."""

    architecture: str
    metadata: Mapping[str, Any]  # GGUF's keys, without the architecture
    parameters: int  # as published
    optional: tuple[str, ...] = ()  # patterns of the optional tensors that the model has
    # By pattern, any of: `type`, a constant `value`, a `deviation`, or a `shape` that the metadata does not imply.
    tensors: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def with_keys(self, keys: Mapping[str, Any]) -> "Shape":
        """Fewer layers also shorten the lists that have an item for each."""
        layers, metadata = self.metadata["block_count"], {**self.metadata, **keys}
        for key, value in metadata.items():
            if isinstance(value, list) and len(value) == layers and key not in keys:
                metadata[key] = value[: metadata["block_count"]]
        return replace(self, metadata=metadata)


SHAPES = {
    path.stem: Shape(**json.loads(path.read_bytes())) for path in sorted(Path(__file__).parent.glob("shapes/*.json"))
}


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # slowest dimension first
    type: Type
    deviation: float  # for I32, the bound of its values
    value: float | None = None  # of every element, where they are not random

    @property
    def size(self) -> int:
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block_values * block_bytes


class Recorder(Source):
    """A file that has whatever its family asks for."""

    def __init__(self, shape: Shape, mix: str) -> None:
        metadata = {f"{shape.architecture}.{key}": value for key, value in shape.metadata.items()}
        super().__init__(ModelFile([Path(shape.architecture)], cast(Metadata, metadata), {}), shape.architecture)
        self._shape, self._mix = shape, mix
        self.tensors: dict[str, Tensor] = {}

    def _rules(self, name: str) -> dict[str, Any]:
        found = [rules for pattern, rules in self._shape.tensors.items() if fnmatch(name, pattern)]
        return {key: value for rules in found for key, value in rules.items()}

    def _matrix_type(self, name: str, columns: int) -> Type:
        kind, layers, part = MIXES[self._mix], self.count("block_count"), name.split(".")[-2]
        if name == "output.weight" or (name == TOKEN_TABLE and not self.has("output.weight")):
            kind = Type.Q8_0 if kind == Type.Q8_0 else Type.Q6_K
        elif self._mix == "Q4_K_M" and (part == "attn_v" or part.startswith("ffn_down")):
            # It spends more bits on these in the outer eighths of the layers, and in every third between.
            layer, eighth = int(name.split(".")[1]), layers // 8
            kind = Type.Q6_K if layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2 else kind
        choices = (kind, Type.Q5_0 if kind == Type.Q4_K else Type.Q8_0, Type.F16)
        return next(choice for choice in choices if columns % gguf.GGML_QUANT_SIZES[choice][0] == 0)

    def _add(self, tensor: Tensor) -> None:
        self.tensors[tensor.name] = tensor
        self.file.tensors[tensor.name] = TensorInfo(tensor.name, 0, 0, tensor.type, tensor.shape[::-1], tensor.size)

    def has(self, name: str) -> bool:
        return super().has(name) or any(fnmatch(name, pattern) for pattern in self._shape.optional)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.tensors and name == TOKEN_TABLE:
            return (self.count("embedding_length"), self.count("vocab_size"), 1, 1)
        if name not in self.tensors and "shape" in (rules := self._rules(name)):
            return (*rules["shape"], 1, 1, 1)[:4]
        return super().shape(name)

    def matrix(self, name: str, columns: int, rows: int, experts: int = 1) -> Weight:
        shape = (experts, rows, columns) if experts > 1 else (rows, columns) if rows > 1 else (columns,)
        if name.endswith(".bias"):
            tensor = Tensor(name, shape, Type.F32, 0.01)
        elif len(shape) == 1 and "gate_inp_shexp" not in name:
            tensor = Tensor(name, shape, Type.F32, 0, value=1.0)
        else:
            gain = RESIDUAL_GAIN if name.split(".")[-2] in RESIDUAL_MATRICES else 1
            kind = Type.F32 if "gate_inp" in name else self._matrix_type(name, columns)
            tensor = Tensor(name, shape, kind, 1 if name == TOKEN_TABLE else gain / math.sqrt(columns))
        rules = self._rules(name)
        value = rules.get("value", None if "deviation" in rules else tensor.value)
        kind = Type[rules.get("type", tensor.type.name)]
        self._add(Tensor(name, shape, kind, rules.get("deviation", tensor.deviation), value))
        return super().matrix(name, columns, rows, experts)

    def floats(self, name: str, columns: int, rows: int) -> "array[float]":
        self.matrix(name, columns, rows)
        self._add(replace(self.tensors[name], type=Type.F32))
        return array("f", [self.tensors[name].value or 0.0]) * (columns * rows)

    def as_vector(self, name: str, columns: int, rows: int) -> Weight:
        return self.matrix(name, columns, rows)

    def indexes(self, name: str, columns: int, rows: int, below: int) -> Weight:
        self._add(Tensor(name, (rows, columns), Type.I32, below))
        return Weight.vector(name, [0])


def model_tensors(shape: Shape, mix: str) -> list[Tensor]:
    family, recorder = FAMILIES[shape.architecture], Recorder(shape, mix)
    family.build(Decoder(recorder, family.rope_style, None, False))
    return list(recorder.tensors.values())


def add_metadata(out: gguf.GGUFWriter, shape: Shape, mix: str) -> None:
    out.add_name("random weights")
    if file_type := gguf.LlamaFileType.__members__.get(f"MOSTLY_{mix}"):
        out.add_file_type(file_type)
    for key, value in shape.metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        out.add_key_value(f"{shape.architecture}.{key}", value, kind)
    tokens = ["<end>", *sorted(ByteLevel.alphabet()), "ab"]
    tokens += [f"Ġw{index}" for index in range(len(tokens), shape.metadata["vocab_size"])]
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("qwen2")
    out.add_token_list(tokens)
    out.add_token_types([int(gguf.TokenType.CONTROL)] + [int(gguf.TokenType.NORMAL)] * (len(tokens) - 1))
    out.add_token_merges(["a b"])
    out.add_bos_token_id(0)
    out.add_eos_token_id(0)
    out.add_add_bos_token(False)


@functools.cache
def block_pool(kind: Type, deviation: float, value: float | None) -> NDArray[np.uint8]:
    """Two pieces' worth of random blocks, a row each. Copying from here is far faster than drawing afresh."""
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    count = 2 * PIECE_BYTES // block_bytes
    rng = np.random.default_rng([int(kind), round(1e9 * deviation)])
    if kind == Type.I32:  # neighbours differ, as a token's experts do
        return np.resize(rng.permutation(int(deviation)), (count, 1)).astype(np.int32).view(np.uint8)
    if block_values > 1:
        return random_blocks(kind.name, count * block_values, deviation, rng)
    values = rng.normal(0, deviation, (count, 1)) if value is None else np.full((count, 1), value)
    # Published weights were trained in BF16, whatever type holds them.
    trained = (values.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)
    return np.asarray(gguf.quants.quantize(trained, kind)).view(np.uint8)


def pieces(tensors: list[Tensor], offset: int) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    """The file's data, as offsets and the bytes that go there."""
    rng = np.random.default_rng(0)
    for tensor in tensors:
        pool = block_pool(tensor.type, tensor.deviation, tensor.value)
        half, block_bytes = len(pool) // 2, pool.shape[1]
        for done in range(0, tensor.size, half * block_bytes):
            yield offset + done, pool[rng.integers(half) :][:half].reshape(-1)[: tensor.size - done]
        offset += padded(tensor.size)


def padded(size: int) -> int:
    return int(gguf.GGUFWriter.ggml_pad(size, gguf.GGUF_DEFAULT_ALIGNMENT))


def write_header(path: Path, shape: Shape, mix: str, tensors: list[Tensor]) -> None:
    out = gguf.GGUFWriter(path, shape.architecture)
    add_metadata(out, shape, mix)
    for tensor in tensors:
        out.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.size, tensor.type)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    out.close()


def write_data(path: Path, tensors: list[Tensor], data_bytes: int) -> None:
    start = padded(path.stat().st_size)
    os.truncate(path, start + data_bytes)
    # Through a mapping, threads fill one file at once; write() would make them take turns.
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping.madvise(mmap.MADV_SEQUENTIAL)

        def copy(offset: int, data: NDArray[np.uint8]) -> None:
            np.copyto(np.frombuffer(mapping, np.uint8, len(data), offset), data)

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            for task in [threads.submit(copy, *piece) for piece in pieces(tensors, start)]:
                task.result()


def write_model(path: Path, shape: Shape, mix: str) -> None:
    tensors = model_tensors(shape, mix)
    data_bytes = sum(padded(tensor.size) for tensor in tensors)
    partial = path.with_name(f"{path.name}.partial")
    try:
        write_header(partial, shape, mix, tensors)
        if (free := shutil.disk_usage(partial).free) < data_bytes:
            raise OSError(f"{path} needs {data_bytes / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")
        write_data(partial, tensors, data_bytes)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def assignment(text: str) -> tuple[str, str]:
    name, value = text.split("=")
    return name, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("mix", choices=MIXES)
    parser.add_argument("path", type=Path)
    parser.add_argument("--layers", type=int, help="fewer layers than the real model has")
    repeated: dict[str, Any] = {"type": assignment, "action": "append", "default": []}
    parser.add_argument("--set", metavar="KEY=JSON", help="change a key, as in expert_count=32", **repeated)
    parser.add_argument("--type", metavar="PATTERN=TYPE", help="as in '*_exps.weight=IQ2_XXS'", **repeated)
    arguments = parser.parse_args()
    if arguments.layers is not None and arguments.layers < 1:
        parser.error("--layers must be at least 1")
    if unknown := {name for _, name in arguments.type} - {*SCALE_FIELDS, "F32", "F16", "BF16"}:
        parser.error(f"--type does not know {', '.join(unknown)}")
    try:
        keys = {key: json.loads(value) for key, value in arguments.set}
        shape = SHAPES[arguments.shape].with_keys(
            keys | ({"block_count": arguments.layers} if arguments.layers else {})
        )
        types = {pattern: {**shape.tensors.get(pattern, {}), "type": name} for pattern, name in arguments.type}
        write_model(arguments.path, replace(shape, tensors={**shape.tensors, **types}), arguments.mix)
    except (OSError, NoriaError, json.JSONDecodeError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
