"""Variants of an F32 GGUF."""

import numpy as np

from noria.files.gguf_reader import ModelFile
from tiny_models import write_gguf


def rewrite(path, target, keys, change=lambda tensors: None):
    """`keys` lack the architecture, and None removes one. `change` edits the arrays by name."""
    file = ModelFile.open(path)
    architecture = file.metadata["general.architecture"]
    tensors = {
        name: np.frombuffer(file.read(info), np.float32).reshape(info.shape[::-1])
        for name, info in file.tensors.items()
    }
    change(tensors)
    return write_gguf(
        target, dict(file.metadata) | {f"{architecture}.{key}": value for key, value in keys.items()}, tensors
    )
