"""A checkpoint's values in GGUF's types, a cache-sized piece at a time."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from noria.engine.binding import call, ffi, lib
from noria.engine.machine import default_threads
from noria.errors import NoriaError
from noria.files.convert.checkpoint import Computed, Stored

PIECE_VALUES = 2**18
MAX_THREADS = 8  # beyond this they only queue for Python's lock

_LARGEST_F16 = 65504
_LARGEST_VALUE = {
    "F16": _LARGEST_F16,
    "BF16": 3.38e38,
    "Q8_0": _LARGEST_F16 * 127,
    "Q4_0": _LARGEST_F16 * 8,
    "NVFP4": 448 * 6,
}
_READY_MADE = {"I32": np.int32, "MXFP4": np.uint8}
_SAMPLES, _SAMPLE_VALUES = 64, 1024


def block_layout(type: str) -> tuple[int, int]:
    """The values and the bytes in a block."""
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]
    return values, size


def encode(values: NDArray[np.float32], type: str) -> NDArray[Any]:
    if type in ("F32", "F16"):
        return np.ascontiguousarray(values, np.float32 if type == "F32" else np.float16)
    kind, (block_values, block_bytes) = gguf.GGMLQuantizationType[type], block_layout(type)
    row = values.ravel()
    blocks = np.empty(row.size // block_values * block_bytes, np.uint8)
    call(lib.noria_encode, kind, ffi.from_buffer("float[]", row), row.size, ffi.from_buffer("uint8_t[]", blocks))
    return blocks


def fp4_scale(parts: Sequence[Stored | Computed]) -> float:
    """The power of two that a tensor is divided by. E4M3 scales are coarse below 1/64, where most weights' would lie.

    Values that spread over about 0.5 are well above that, and leave room for outliers a thousand times as large.
    """
    samples = []
    for at in np.linspace(0, len(parts), _SAMPLES, endpoint=False):
        part = parts[int(at)]
        start = int(at % 1 * part.size)
        samples.append(part.part(start, (min(_SAMPLE_VALUES, part.size - start),)).read())
    spread = math.sqrt(np.square(np.concatenate(samples), dtype=np.float64).mean())
    return 2.0 ** round(math.log2(spread / 0.5)) if 1e-6 < spread < 1e6 else 1.0


class Piece(NamedTuple):
    source: Stored | Computed
    type: str
    scale: float  # what the values are divided by
    head_shape: tuple[int, int] | None  # of each head in the piece, if its halves are to be interleaved

    def encode(self) -> NDArray[Any]:
        values = self.source.read()
        if self.type in _READY_MADE:
            return np.ascontiguousarray(values, _READY_MADE[self.type])
        self._check(float(max(values.max(), -values.min())))
        if self.head_shape:
            rows, columns = self.head_shape
            values = values.reshape(-1, 2, rows // 2, columns).swapaxes(1, 2)
        return encode(values if self.scale == 1 else values / np.float32(self.scale), self.type)

    def _check(self, largest: float) -> None:
        tensor = f"{self.source.path}: {self.source.name}"
        if not math.isfinite(largest):
            raise NoriaError(f"{tensor} holds a NaN or an infinity")
        if largest > _LARGEST_VALUE.get(self.type, math.inf) * self.scale:
            raise NoriaError(f"{tensor} holds {largest:g}, which is too large for {self.type}; try --quant bf16")


def split(source: Stored | Computed, type: str, scale: float, interleaved_head_size: int | None) -> list[Piece]:
    """Pieces of whole rows, or of whole heads."""
    head_shape = (interleaved_head_size, source.size // source.shape[0]) if interleaved_head_size else None
    unit = math.prod(head_shape) if head_shape else source.shape[-1]
    return [Piece(part, type, scale, head_shape) for part in source.pieces(max(PIECE_VALUES // unit, 1) * unit)]


def encode_in_order(pieces: Iterator[Piece]) -> Iterator[NDArray[Any]]:
    """Encode on several threads, with only a few pieces in memory."""
    threads = min(default_threads(), MAX_THREADS)
    pending: deque[Future[NDArray[Any]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for piece in pieces:
            pending.append(pool.submit(piece.encode))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
