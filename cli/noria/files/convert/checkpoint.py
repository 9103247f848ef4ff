"""The tensors of a safetensors checkpoint, read a piece at a time."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
from numpy.typing import NDArray

from noria.errors import NoriaError
from noria.files.convert.settings import LFS_POINTER, Settings, refuse_lfs_pointer
from noria.files.convert.small_floats import BYTE_FLOATS, block_factors

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_STORAGE = _FLOATS | {"U8": "u1", "I32": "<i4", "I64": "<i8"} | dict.fromkeys(["I8", *BYTE_FLOATS], "u1")


class BlockScales(NamedTuple):
    """An FP8 matrix has a factor for each block of rows and columns."""

    table: "Stored"
    block: tuple[int, int]
    columns: int
    offset: int  # of the whole matrix


class Stored(NamedTuple):
    """A tensor, or a run of its rows."""

    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]  # slowest dimension first
    offset: int
    scales: BlockScales | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def part(self, first_value: int, shape: tuple[int, ...]) -> "Stored":
        return self._replace(shape=shape, offset=self.offset + first_value * np.dtype(_STORAGE[self.dtype]).itemsize)

    def pieces(self, values: int) -> list["Stored"]:
        """Flat pieces of that many values each, and one for the rest."""
        return [self.part(start, (min(values, self.size - start),)) for start in range(0, self.size, values)]

    def each(self) -> list["Stored"]:
        """The slices along the slowest dimension, such as a stack's experts."""
        return [self.part(index * self.size // self.shape[0], self.shape[1:]) for index in range(self.shape[0])]

    def expect(self, ranks: range = range(1, 4), dtypes: Iterable[str] = tuple(_FLOATS)) -> "Stored":
        if ("F32" if self.scales else self.dtype) not in dtypes:
            raise NoriaError(f"{self.path}: {self.name} is {self.dtype}, not one of {', '.join(dtypes)}")
        if len(self.shape) not in ranks or not self.size:
            raise NoriaError(f"{self.path}: {self.name} has the unexpected shape {list(self.shape)}")
        return self

    def expect_shape(self, *shape: int) -> "Stored":
        if self.expect().shape != shape:
            raise NoriaError(f"{self.path}: {self.name} has the shape {list(self.shape)}, not {list(shape)}")
        return self

    def read(self) -> NDArray[Any]:
        """Floats come as float32, and whole numbers as they are stored."""
        # Not safetensors' reader: NumPy has no bfloat16, and its mapping would keep the whole file resident.
        try:
            raw = np.fromfile(self.path, _STORAGE[self.dtype], self.size, offset=self.offset)
        except OSError as error:
            raise NoriaError(f"cannot read {self.path}: {error.strerror}") from None
        if raw.size != self.size:
            raise NoriaError(f"{self.path} was cut short while it was read")
        if self.dtype == "BF16":
            raw = np.left_shift(raw, 16, dtype=np.uint32).view(np.float32)
        if self.dtype in BYTE_FLOATS:
            raw = BYTE_FLOATS[self.dtype][raw]
        if self.scales:
            table, block, columns, start = self.scales
            raw *= block_factors(table.read(), block, columns, self.offset - start, self.size)
        return raw.astype(np.float32 if self.dtype in _FLOATS else raw.dtype, copy=False).reshape(self.shape)


class Computed(NamedTuple):
    """Values that are worked out when they are written. They are in memory whole, so keep each to one matrix."""

    origin: Stored  # for messages
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]

    @property
    def name(self) -> str:
        return self.origin.name

    @property
    def path(self) -> Path:
        return self.origin.path

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def part(self, first_value: int, shape: tuple[int, ...]) -> "Computed":
        return Computed(self.origin, shape, lambda: self.read().ravel()[first_value:][: math.prod(shape)])

    def pieces(self, _values: int) -> list["Computed"]:
        return [self]


class Tensor(NamedTuple):
    """A GGUF tensor, as parts of the checkpoint."""

    shape: tuple[int, ...]  # slowest dimension first
    parts: Sequence[Stored | Computed]  # their values, one after another
    type: str | None = None  # whatever --quant says; the parts of I32 and MXFP4 give their bytes ready-made

    @classmethod
    def whole(cls, stored: Stored, type: str | None = None) -> "Tensor":
        return cls(stored.expect().shape, [stored], type)

    @classmethod
    def changed(
        cls,
        stored: Stored,
        change: Callable[[NDArray[Any]], NDArray[Any]],
        shape: tuple[int, ...] | None = None,
        type: str | None = None,
    ) -> "Tensor":
        """`change` takes the values in their stored shape. `shape` is its result's, where that differs."""
        shape = shape or stored.shape
        if type != "I32":
            stored.expect()
        return cls(shape, [Computed(stored, shape, lambda: change(stored.read()))], type)


def weight_files(folder: Path, names: list[str]) -> list[str]:
    """Which of a checkpoint's files hold its weights. Only the index has to be in the folder already."""
    if SINGLE_FILE in names:
        return [SINGLE_FILE]
    if INDEX_FILE not in names:
        return sorted(name for name in names if name.endswith(".safetensors") and not name.startswith("."))
    index = Settings.read(folder / INDEX_FILE)
    listed = sorted({str(name) for name in index.require("weight_map", dict).values()})
    for name in listed:
        if name not in names:
            index.fail(f"the shard {name} is missing")
    return listed


def _read_header(path: Path) -> list[Stored]:
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
            refuse_lfs_pointer(path, start)
            with safetensors.safe_open(path, "np"):  # checks the header, the offsets and the file's length
                header_size = int.from_bytes(start[:8], "little")
            file.seek(8)
            header = json.loads(file.read(header_size))
    except safetensors.SafetensorError as error:
        raise NoriaError(f"{path} is cut short, damaged or not a safetensors file ({error})") from None
    except OSError as error:
        raise NoriaError(f"cannot read {path}: {error.strerror or error}") from None
    header.pop("__metadata__", None)
    return [
        Stored(name, path, entry["dtype"], tuple(entry["shape"]), 8 + header_size + entry["data_offsets"][0])
        for name, entry in header.items()
    ]


def join_scales(checkpoint: list[Stored], block: tuple[int, int]) -> list[Stored]:
    """Gives each FP8 matrix its scales, which then are no tensors of their own."""
    tensors = {stored.name: stored for stored in checkpoint}
    for stored in checkpoint:
        if stored.dtype != "F8_E4M3" or not stored.name.endswith(".weight"):
            continue
        rows, columns = stored.expect(range(2, 3), ["F8_E4M3"]).shape
        table = tensors.pop(f"{stored.name}_scale_inv", None) or tensors.pop(
            stored.name.removesuffix("weight") + "scale", None
        )
        if not table or table.expect(dtypes=[*_FLOATS, "F8_E8M0"]).shape != (
            -(-rows // block[0]),
            -(-columns // block[1]),
        ):
            raise NoriaError(f"{stored.path}: {stored.name} has no scale for each block of {block[0]} by {block[1]}")
        tensors[stored.name] = stored._replace(scales=BlockScales(table, block, columns, stored.offset))
    return list(tensors.values())


def read_checkpoint(folder: Path) -> list[Stored]:
    files = weight_files(folder, [path.name for path in folder.iterdir()])
    if not files:
        raise NoriaError(f"{folder} holds no .safetensors file (PyTorch's .bin and .pth files are not read)")
    tensors: dict[str, Stored] = {}
    for tensor in (tensor for name in files for tensor in _read_header(folder / name)):
        if (earlier := tensors.setdefault(tensor.name, tensor)) is not tensor:
            raise NoriaError(f"{folder}: {tensor.name} is in both {earlier.path.name} and {tensor.path.name}")
    return list(tensors.values())
