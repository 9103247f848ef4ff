#!/usr/bin/env python3
"""Write a GGUF of random weights in a real model's shape. It times an engine and says nothing of quality."""

import argparse
import functools
import math
import mmap
import os
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from tokenizers.pre_tokenizers import ByteLevel

from noria.engine.random_blocks import SCALE_FIELDS, random_blocks

PIECE_BYTES = 8 << 20
# A mix is one type throughout but for the head, or llama.cpp's Q4_K_M.
MIXES = {name: Type[name] for name in SCALE_FIELDS} | {"Q4_K_M": Type.Q4_K}
# The embedding outweighs what the layers add, so activations stay finite and routing follows the token.
RESIDUAL_GAIN = 0.1


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    feed_forward: int
    vocabulary: int
    context: int
    rope_base: float
    head_size: int = 128
    experts: int = 0
    used_experts: int = 0


SHAPES = {
    "llama-2-7b": Shape("llama", 32, 4096, 32, 32, 11008, 32000, 4096, 1e4),
    "qwen3-30b-a3b": Shape("qwen3moe", 48, 2048, 32, 4, 768, 151936, 40960, 1e6, experts=128, used_experts=8),
}


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # slowest dimension first
    type: Type = Type.F32
    deviation: float | None = None  # None for a norm, which is all ones

    @property
    def size(self) -> int:
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block_values * block_bytes


def matrix(name: str, shape: tuple[int, ...], kind: Type, gain: float = 1.0) -> Tensor:
    return Tensor(name, shape, kind, gain / math.sqrt(shape[-1]))


def layer_tensors(shape: Shape, mix: str, layer: int) -> Iterator[Tensor]:
    kind, eighth = MIXES[mix], shape.layers // 8
    # Q4_K_M spends more bits on two matrices of the outer eighths of the layers, and of every third between.
    favoured = layer < eighth or layer >= 7 * shape.layers // 8 or (layer - eighth) % 3 == 2
    finer = Type.Q6_K if mix == "Q4_K_M" and favoured else kind
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    yield Tensor("attn_norm", (shape.width,))
    yield matrix("attn_q", (queries, shape.width), kind)
    yield matrix("attn_k", (keys, shape.width), kind)
    yield matrix("attn_v", (keys, shape.width), finer)
    yield matrix("attn_output", (shape.width, queries), kind, RESIDUAL_GAIN)
    yield Tensor("ffn_norm", (shape.width,))
    if shape.architecture == "qwen3moe":
        yield Tensor("attn_q_norm", (shape.head_size,))
        yield Tensor("attn_k_norm", (shape.head_size,))
    if shape.experts:
        yield matrix("ffn_gate_inp", (shape.experts, shape.width), Type.F32)
    suffix, stack = ("_exps", (shape.experts,)) if shape.experts else ("", ())
    yield matrix(f"ffn_gate{suffix}", (*stack, shape.feed_forward, shape.width), kind)
    yield matrix(f"ffn_up{suffix}", (*stack, shape.feed_forward, shape.width), kind)
    yield matrix(f"ffn_down{suffix}", (*stack, shape.width, shape.feed_forward), finer, RESIDUAL_GAIN)


def model_tensors(shape: Shape, mix: str) -> Iterator[Tensor]:
    yield Tensor("token_embd", (shape.vocabulary, shape.width), MIXES[mix], 1.0)
    for layer in range(shape.layers):
        for tensor in layer_tensors(shape, mix, layer):
            yield replace(tensor, name=f"blk.{layer}.{tensor.name}")
    yield Tensor("output_norm", (shape.width,))
    yield matrix("output", (shape.vocabulary, shape.width), Type.Q8_0 if mix == "Q8_0" else Type.Q6_K)


def add_metadata(out: gguf.GGUFWriter, shape: Shape, mix: str) -> None:
    out.add_name("random weights")
    if file_type := gguf.LlamaFileType.__members__.get(f"MOSTLY_{mix}"):
        out.add_file_type(file_type)
    out.add_block_count(shape.layers)
    out.add_context_length(shape.context)
    out.add_embedding_length(shape.width)
    out.add_feed_forward_length(shape.feed_forward)
    out.add_head_count(shape.heads)
    out.add_head_count_kv(shape.kv_heads)
    out.add_key_length(shape.head_size)
    out.add_value_length(shape.head_size)
    out.add_rope_freq_base(shape.rope_base)
    out.add_layer_norm_rms_eps(1e-6)
    if shape.experts:
        out.add_expert_count(shape.experts)
        out.add_expert_used_count(shape.used_experts)
        out.add_expert_feed_forward_length(shape.feed_forward)
    tokens = ["<end>", *sorted(ByteLevel.alphabet()), "ab"]
    tokens += [f"Ġw{index}" for index in range(len(tokens), shape.vocabulary)]
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("qwen2")
    out.add_token_list(tokens)
    out.add_token_types([int(gguf.TokenType.CONTROL)] + [int(gguf.TokenType.NORMAL)] * (len(tokens) - 1))
    out.add_token_merges(["a b"])
    out.add_bos_token_id(0)
    out.add_eos_token_id(0)
    out.add_add_bos_token(False)


@functools.cache
def block_pool(kind: Type, deviation: float | None) -> NDArray[np.uint8]:
    """Two pieces' worth of random blocks, a row each. Copying from here is far faster than drawing afresh."""
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    count = 2 * PIECE_BYTES // block_bytes
    rng = np.random.default_rng([int(kind), round(1e9 * (deviation or 0))])
    if deviation is None:
        return np.ones((count, 1), np.float32).view(np.uint8)
    if kind == Type.F32:
        return (rng.standard_normal((count, 1), np.float32) * np.float32(deviation)).view(np.uint8)
    return random_blocks(kind.name, count * block_values, deviation, rng)


def pieces(tensors: list[Tensor], offset: int) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    """The file's data, as offsets and the bytes that go there."""
    rng = np.random.default_rng(0)
    for tensor in tensors:
        pool = block_pool(tensor.type, tensor.deviation)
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
        out.add_tensor_info(f"{tensor.name}.weight", tensor.shape, np.dtype(np.float32), tensor.size, tensor.type)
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
    tensors = list(model_tensors(shape, mix))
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("mix", choices=MIXES)
    parser.add_argument("path", type=Path)
    parser.add_argument("--layers", type=int, help="fewer layers than the real model has")
    arguments = parser.parse_args()
    shape = SHAPES[arguments.shape]
    if arguments.layers is not None:
        if arguments.layers < 1:
            parser.error("--layers must be at least 1")
        shape = replace(shape, layers=arguments.layers)
    try:
        write_model(arguments.path, shape, arguments.mix)
    except OSError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
