"""A GGUF model's metadata and tensor table, from one file or from shards. The parsing is in native/gguf.c."""

import itertools
import os
import re
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from noria.engine.binding import call, ffi, lib, text
from noria.errors import NoriaError

Value = TypeVar("Value")
Default = TypeVar("Default")

_STRING = 8
_NUMBER_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")
_KIND_NAMES = {int: "integer", float: "number", bool: "boolean", str: "string"}

SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>(?!0{5})\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)


def type_name(type_id: int) -> str:
    """A tensor type's name, such as Q4_K."""
    name = lib.noria_type_name(type_id)
    return text(name) if name else f"unknown type {type_id}"


class TensorInfo(NamedTuple):
    name: str
    file: int  # an index into ModelFile.paths
    offset: int  # from the start of that file
    type: int
    shape: tuple[int, ...]  # fastest dimension first
    size: int  # in bytes; 0 where the type is unknown


def _name(name: Any) -> str:
    return str(ffi.unpack(name.data, name.size).decode(errors="replace"))


def _decode_strings(entry: Any) -> list[str]:
    joined = bytearray(entry.value.size)
    del joined[lib.noria_gguf_join_strings(ffi.addressof(entry), b"\0", ffi.from_buffer(joined)) :]
    if joined.count(0) == entry.count:
        return joined.decode(errors="replace").split("\0")[:-1]
    # Some string holds a NUL. No UTF-8 text holds 0xFF, so the same join works on the bytes.
    lib.noria_gguf_join_strings(ffi.addressof(entry), b"\xff", ffi.from_buffer(joined))
    if joined.count(0xFF) == entry.count:
        return [piece.decode(errors="replace") for piece in joined.split(b"\xff")[:-1]]
    raw, strings, end = ffi.unpack(entry.value.data, entry.value.size), [], 0
    for _ in range(entry.count):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(raw, end)[0]
        strings.append(raw[start:end].decode(errors="replace"))
    return strings


def _decode(entry: Any) -> Any:
    if entry.type == _STRING:
        values: list[Any] = _decode_strings(entry)
    else:
        layout = f"<{entry.count}{_NUMBER_FORMATS[entry.type]}"
        values = list(struct.unpack(layout, ffi.buffer(entry.value.data, entry.value.size)))
    return values if entry.is_array else values[0]


class Metadata(Mapping[str, Any]):
    """One file's metadata as plain values. Each look-up decodes afresh, so that no large array stays in memory."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle  # owns the entries' memory
        count = ffi.new("uint64_t *")
        self._entries: dict[str, Any] = {}
        for entry in lib.noria_gguf_entries(handle, count)[0 : count[0]]:
            if self._entries.setdefault(key := _name(entry.key), entry) is not entry:
                raise NoriaError(f"the file is damaged: it holds the key {key} twice")

    def __getitem__(self, key: str) -> Any:
        return _decode(self._entries[key])

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def array_length(self, key: str) -> int | None:
        """The length of an array, without decoding it. None if the key is missing or holds a single value."""
        entry = self._entries.get(key)
        return int(entry.count) if entry is not None and entry.is_array else None

    def require(self, key: str, kind: type[Value]) -> Value:
        """A single int, float, bool or str. Anything else under that key is an error that names it."""
        return self._checked(key, kind, is_array=False)[0]

    def optional(self, key: str, kind: type[Value], default: Default) -> Value | Default:
        return self.require(key, kind) if key in self else default

    def require_array(self, key: str, kind: type[Value]) -> list[Value]:
        return self._checked(key, kind, is_array=True)

    def _checked(self, key: str, kind: type[Value], is_array: bool) -> list[Value]:
        if key not in self:
            raise NoriaError(f"the model's metadata lacks {key}")
        if self._entries[key].is_array == is_array:
            values: list[Any] = self[key] if is_array else [self[key]]
            if values and kind is float and type(values[0]) is int:
                values = list(map(float, values))
            if not values or type(values[0]) is kind:
                return values
        wanted = f"an array of {_KIND_NAMES[kind]}s" if is_array else f"a single {_KIND_NAMES[kind]}"
        raise NoriaError(f"the model's {key} is not {wanted}")


class _Shard:
    """One file on disk. A model that is not split is its own only shard."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            handle = ffi.gc(call(lib.noria_gguf_open, os.fsencode(path)), lib.noria_gguf_close)
            self.metadata = Metadata(handle)
            self.index = self.metadata.optional("split.no", int, 0)
            self.count = max(self.metadata.optional("split.count", int, 1), 1)  # merging shards leaves a 0
            self.model_tensors = self.metadata.optional("split.tensors.count", int, None)
            count = ffi.new("uint64_t *")
            self.tensors = [
                TensorInfo(_name(info.name), 0, info.offset, info.type, tuple(info.shape[0 : info.rank]), info.size)
                for info in lib.noria_gguf_tensors(handle, count)[0 : count[0]]
            ]
            self._check_overlaps()
        except NoriaError as error:
            raise NoriaError(f"{path}: {error}") from None

    def _check_overlaps(self) -> None:
        in_order = sorted(self.tensors, key=lambda tensor: (tensor.offset, tensor.size))
        for first, second in itertools.pairwise(in_order):
            if first.offset + first.size > second.offset:
                raise NoriaError(f"the file is damaged: tensors {first.name} and {second.name} overlap")


def shard_names(name: str) -> list[str]:
    """The names of all shards of the model that has a file of this name, going by the name alone."""
    match = SHARD_NAME.fullmatch(name)
    if not match:
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05d}-of-{match['count']}{match['suffix']}" for number in numbers]


def _shard_paths(shard: _Shard) -> list[Path]:
    # Links are followed one at a time: a cache's last link leads to a blob that is named by its hash.
    path = shard.path
    while not SHARD_NAME.fullmatch(path.name) and path.is_symlink():
        path = path.parent / path.readlink()
    names = shard_names(path.name)
    if len(names) != shard.count or not 0 <= shard.index < len(names) or names[shard.index] != path.name:
        number, count = shard.index + 1, shard.count
        raise NoriaError(
            f"{shard.path} is shard {number} of {count}, so its name must end in -{number:05d}-of-{count:05d}.gguf"
        )
    return [path.with_name(name) for name in names]


def _open_shards(named: _Shard) -> list[_Shard]:
    shards: list[_Shard] = []
    for index, path in enumerate(_shard_paths(named)):
        if not os.path.exists(path):
            raise NoriaError(f"{path}: shard {index + 1} of {named.count} is missing")
        shard = named if index == named.index else _Shard(path)
        if (shard.index, shard.count) != (index, named.count):
            raise NoriaError(f"{path} is not shard {index + 1} of the {named.count} that {named.path.name} belongs to")
        first = shards[0] if shards else shard
        for key in ("split.tensors.count", "general.architecture", "general.name", "general.file_type"):
            if key in shard.metadata and key in first.metadata and shard.metadata[key] != first.metadata[key]:
                raise NoriaError(f"{path} and {first.path.name} are shards of different models: their {key} differs")
        shards.append(shard)
    found, declared = sum(len(shard.tensors) for shard in shards), shards[0].model_tensors
    if declared not in (None, found):
        counts = ", ".join(f"{shard.path.name} has {len(shard.tensors)}" for shard in shards)
        raise NoriaError(f"the shards come from different splits: the model has {declared} tensors, but {counts}")
    return shards


class ModelFile:
    """A model on disk. The metadata is that of the first shard."""

    def __init__(self, paths: list[Path], metadata: Metadata, tensors: dict[str, TensorInfo]) -> None:
        self.paths = paths
        self.metadata = metadata
        self.tensors = tensors

    @classmethod
    def open(cls, path: Path | str) -> "ModelFile":
        """Open a GGUF file, or all the shards of which it is one."""
        named = _Shard(Path(path))
        shards = _open_shards(named) if named.count > 1 else [named]
        tensors: dict[str, TensorInfo] = {}
        for index, shard in enumerate(shards):
            for tensor in shard.tensors:
                if earlier := tensors.get(tensor.name):
                    raise NoriaError(f"{shard.path}: tensor {tensor.name} is already in {shards[earlier.file].path}")
                tensors[tensor.name] = tensor._replace(file=index)
        return cls([shard.path for shard in shards], shards[0].metadata, tensors)

    def read(self, tensor: TensorInfo) -> bytes:
        """A tensor's bytes. Meant for small ones: the native library reads the weights itself."""
        path = self.paths[tensor.file]
        with path.open("rb") as file:
            file.seek(tensor.offset)
            data = file.read(tensor.size)
        if len(data) != tensor.size:
            raise NoriaError(f"{path}: the file was cut short after it was opened")
        return data
