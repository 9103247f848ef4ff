"""A model file as a family reads it: checked settings and tensors, with a record of what was used."""

import math
import re
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

from noria.engine.binding import lib
from noria.engine.program import F32, Weight
from noria.errors import NoriaError
from noria.files.gguf_reader import ModelFile, type_name

MAX_DIMENSION = 2**31 - 1

T = TypeVar("T")


class Source:
    """Keys are given without the architecture's prefix; shapes are given fastest dimension first."""

    def __init__(self, file: ModelFile, architecture: str) -> None:
        self.file, self.architecture = file, architecture
        self._keys_read: set[str] = set()
        self._weights: dict[str, Weight] = {}
        self._left_unused: set[str] = set()

    def fail(self, problem: str) -> NoReturn:
        raise NoriaError(f"{self.file.paths[0]}: {problem}")

    def refuse(self, key: str, expected: str) -> NoReturn:
        self.fail(f"{self.architecture}.{key} is {self.setting(key)!r:.60}, but must be {expected}")

    def setting(self, key: str, default: Any = None) -> Any:
        name = f"{self.architecture}.{key}"
        self._keys_read.add(name)
        value = self.file.metadata.get(name, default)
        if value is None:
            self.fail(f"the metadata has no {name}")
        return value

    def of_layer(self, key: str, layer: int | None, default: Any = None) -> Any:
        """A setting that may be a list with an entry for each layer."""
        value = self.setting(key, default)
        if layer is None or not isinstance(value, list):
            return value
        if len(value) < self.count("block_count"):
            self.refuse(key, "one value, or one for each layer")
        return value[layer]

    def count(
        self, key: str, default: int | None = None, most: int = MAX_DIMENSION, least: int = 1, layer: int | None = None
    ) -> int:
        value = self.of_layer(key, layer, default)
        if type(value) is not int or not least <= value <= most:
            self.fail(f"{self.architecture}.{key} is {value!r:.60}, but must be a whole number from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """A positive number. Converters write 0 for an optional one that is not set."""
        value = self.setting(key, default)
        if value == 0 and default is not None:
            return default
        if type(value) not in (int, float) or not 1e-30 < value < 1e30:
            self.refuse(key, "a positive number")
        return float(value)

    def choice(self, key: str, options: Sequence[T]) -> T:
        """The first option is the default."""
        value: T = self.setting(key, options[0])
        if type(value) is not type(options[0]) or value not in options:
            self.refuse(key, " or ".join(map(repr, options)))
        return value

    def has(self, name: str) -> bool:
        return name in self.file.tensors

    def shape(self, name: str) -> tuple[int, ...]:
        if not self.has(name):
            self.fail(f"the tensor {name} is missing")
        return _padded(self.file.tensors[name].shape)

    def matrix(self, name: str, columns: int, rows: int, experts: int = 1) -> Weight:
        found, expected = self.shape(name), (columns, rows, experts, 1)
        tensor = self.file.tensors[name]
        if not lib.noria_type_supported(tensor.type):
            self.fail(f"the tensor {name} has the type {type_name(tensor.type)}, which is not supported")
        if found != expected:
            self.fail(f"the tensor {name} has the shape {_show(found)}, but the metadata implies {_show(expected)}")
        if not all(1 <= size <= MAX_DIMENSION for size in found):
            self.fail(f"the tensor {name} has the impossible shape {_show(found)}")
        weight = Weight(name, tensor.type, columns, rows, experts, tensor.size, tensor.file, tensor.offset)
        return self._weights.setdefault(name, weight)

    def vector(self, name: str, size: int) -> Weight:
        weight = self.matrix(name, size, 1)
        if weight.type != F32:
            self.fail(f"the tensor {name} has the type {type_name(weight.type)}, but a vector must be F32")
        return weight

    def values(self, name: str, size: int) -> list[float]:
        return self.floats(name, size, 1).tolist()

    def floats(self, name: str, columns: int, rows: int) -> "array[float]":
        if (kind := self.matrix(name, columns, rows).type) != F32:
            self.fail(f"the tensor {name} has the type {type_name(kind)}, but must be F32")
        return array("f", self.file.read(self.file.tensors[name]))

    def as_vector(self, name: str, columns: int, rows: int) -> Weight:
        """A small matrix of any type, row after row."""
        weight = self.matrix(name, columns, rows)
        if weight.type == F32:
            return replace(weight, columns=columns * rows, rows=1)
        from noria.files.tensor_values import as_weight, read_values  # NumPy is slow to import

        return as_weight(name, read_values(self.file, name).reshape(1, 1, -1), quantised=False)

    def sigmoids(self, name: str, size: int) -> list[float]:
        return [(1 + math.tanh(value / 2)) / 2 for value in self.values(name, size)]

    def positive_values(self, name: str, size: int) -> list[float]:
        values = self.values(name, size)
        if not all(0 < value < math.inf for value in values):
            self.fail(f"the tensor {name} must hold positive numbers")
        return values

    def indexes(self, name: str, columns: int, rows: int, below: int) -> Weight:
        """A table of I32, as one vector of those bits."""
        found, tensor = self.shape(name), self.file.tensors[name]
        if type_name(tensor.type) != "I32" or found != (columns, rows, 1, 1):
            self.fail(f"the tensor {name} must be I32, with the shape {[columns, rows]}")
        if max(array("I", self.file.read(tensor))) >= below:
            self.fail(f"the tensor {name} must hold numbers from 0 to {below - 1}")
        weight = Weight(name, F32, columns * rows, 1, 1, tensor.size, tensor.file, tensor.offset)
        return self._weights.setdefault(name, weight)

    def leave_unused(self, pattern: str) -> None:
        self._left_unused.update(filter(re.compile(pattern).fullmatch, self.file.tensors))

    def refuse_unused(self, dropped_layers: range) -> None:
        """Ignoring a tensor or a rope setting would give wrong answers without a sign."""
        for name in self.file.tensors:
            if name not in self._weights and name not in self._left_unused:
                layer = re.match(r"blk\.([0-9]{1,10})\.", name)
                if not (layer and int(layer[1]) in dropped_layers):
                    self.fail(f"the {self.architecture} family does not use the tensor {name!r}")
        for key in self.file.metadata:
            if key.startswith(f"{self.architecture}.rope.") and key not in self._keys_read:
                self.fail(f"the {self.architecture} family does not use the rope setting {key!r}")


def _padded(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape, 1, 1, 1, 1)[:4]


def _show(shape: tuple[int, ...]) -> str:
    return str(list(shape)) if len(shape) == 1 or shape[-1] != 1 else _show(shape[:-1])
