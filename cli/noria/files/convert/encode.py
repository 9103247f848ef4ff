"""A checkpoint's values in GGUF's types, a cache-sized piece at a time."""

import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from noria.engine.machine import default_threads
from noria.errors import NoriaError
from noria.files.convert.checkpoint import Stored

PIECE_VALUES = 2**18
MAX_THREADS = 8  # beyond this they only queue for Python's lock

_LARGEST_F16 = 65504
_LARGEST_VALUE = {"F16": _LARGEST_F16, "Q8_0": _LARGEST_F16 * 127, "Q4_0": _LARGEST_F16 * 8}


class Piece(NamedTuple):
    source: Stored
    type: str
    head_shape: tuple[int, int] | None  # of each head in the piece, if its halves are to be interleaved

    def encode(self) -> NDArray[Any]:
        values = self.source.read()
        self._check(float(max(values.max(), -values.min())))
        if self.head_shape:
            rows, columns = self.head_shape
            values = values.reshape(-1, 2, rows // 2, columns).swapaxes(1, 2)
        with np.errstate(all="ignore"):  # a block too small to invert its scale is stored as zeros
            # As one row, because the package makes a call for every 16 rows.
            return np.asarray(gguf.quants.quantize(values.reshape(1, -1), gguf.GGMLQuantizationType[self.type]))

    def _check(self, largest: float) -> None:
        tensor = f"{self.source.path}: {self.source.name}"
        if not math.isfinite(largest):
            raise NoriaError(f"{tensor} holds a NaN or an infinity")
        if largest > _LARGEST_VALUE.get(self.type, math.inf):
            raise NoriaError(f"{tensor} holds {largest:g}, which is too large for {self.type}; try --quant bf16")


def split(source: Stored, type: str, interleaved_head_size: int | None) -> list[Piece]:
    """Pieces of whole rows, or of whole heads."""
    head_shape = (interleaved_head_size, source.size // source.shape[0]) if interleaved_head_size else None
    unit = math.prod(head_shape) if head_shape else source.shape[-1]
    return [Piece(part, type, head_shape) for part in source.pieces(max(PIECE_VALUES // unit, 1) * unit)]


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
