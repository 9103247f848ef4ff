"""Tiny seeded checkpoints of every family, for test_every_family.py.

Each other module here has `CASES`, and beside it the references that `python -m families.record MODULE` wrote.
"""

import importlib
import json
import math
import pkgutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import tiny_vocabulary
from noria.files.convert.conversion import Conversion
from tiny_models import Notices

VOCABULARY = 320
TOKENS = np.random.RandomState(0).randint(0, VOCABULARY, 300).tolist()
POSITIONS = [0, 5, 70, 149, 299]
COMMON_CONFIG = {
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 512,
    "bos_token_id": tiny_vocabulary.BOS,
    "eos_token_id": tiny_vocabulary.EOS,
    "pad_token_id": None,
}


@dataclass
class Case:
    config: dict  # config.json, over COMMON_CONFIG
    adjust: Callable = lambda name, values: values  # changes a seeded tensor of the checkpoint
    seed: int = 0
    # Logits spread over about 2. Rounding keys and values to half precision moves them by a few thousandths.
    tolerance: float = 0.02
    llama_cpp: float | None = 0.1  # the tolerance for its logits; None where it cannot run the model
    # For a family that transformers lacks: the checkpoint's shapes by name, and forward(weights, tokens) for logits.
    shapes: dict | None = None
    forward: Callable | None = None
    write: Callable | None = None  # write(weights, path) makes the GGUF, where no converter does
    conversion: dict = field(default_factory=dict)  # further arguments of Conversion
    name = references = None

    def __post_init__(self):
        self.config = COMMON_CONFIG | self.config

    def recorded(self, what):
        with np.load(self.references) as file:
            values = file[f"{self.name}/{what}"]
        return json.loads(values.item()) if values.dtype.kind == "S" else values

    def weights(self):
        shapes = self.shapes or self.recorded("shapes")
        tied = not any("lm_head" in name or name == "head.weight" for name in shapes)
        weights = {name: self.adjust(name, self._seeded(name, shape, tied)) for name, shape in shapes.items()}
        return {
            name: np.ascontiguousarray(values, np.float32 if values.dtype.kind == "f" else None)
            for name, values in weights.items()
        }

    def _seeded(self, name, shape, tied):
        """Every layer moves the state about as much as the embedding does, and logits spread over a few units."""
        random = np.random.RandomState([self.seed, zlib.crc32(name.encode())])
        if len(shape) <= 1 or name.endswith("bias"):
            return random.normal(1 if "norm" in name and not name.endswith("bias") else 0, 0.25, shape)
        if "embed" in name and not tied:
            return random.normal(0, 1, shape)
        gain = 2 if any(part in name for part in ("embed", "lm_head", "router", ".gate.")) else 1
        return random.normal(0, gain / math.sqrt(shape[-1]), shape)

    def logits(self):
        """The reference's, at POSITIONS."""
        return self.forward(self.weights(), TOKENS)[POSITIONS] if self.forward else self.recorded("transformers")

    def write_folder(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        save_file(self.weights(), folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(self.config))
        tiny_vocabulary.write_tokenizer(folder)
        return folder

    def write_gguf(self, folder, quant="F32"):
        path = folder / f"{self.name}-{quant}.gguf"
        if self.write:
            self.write(self.weights(), path)
        else:
            Conversion(self.write_folder(folder / self.name), self.name, quant, **self.conversion).write(
                path, Notices()
            )
        return path


def cases_of(module_name):
    module = importlib.import_module(f"{__name__}.{module_name}")
    for name, case in getattr(module, "CASES", {}).items():
        case.name, case.references = name, Path(module.__file__).with_suffix(".npz")
        yield case


def all_cases():
    return {case.name: case for module in pkgutil.iter_modules(__path__) for case in cases_of(module.name)}


def layout_of(file):
    return {name: list(tensor.shape) for name, tensor in file.tensors.items()}
