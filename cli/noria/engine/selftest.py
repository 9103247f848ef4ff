"""Compares a GPU with the CPU. Runs as a process of its own, so that a crash or a hang is only a failed test."""

import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from noria.engine.latent_probe import latent_probe
from noria.engine.program import Buffer, Embed, Matmul, Place, Program, Select
from noria.engine.runtime import Runtime, Settings, Span
from noria.engine.synthetic import TYPES, RandomWeights, attention_probe, probe_program, recurrent_probe
from noria.errors import NoriaError

# Back ends round activations differently, which moves these logits by a few percent. A wrong kernel moves them by tens.
TOLERANCE = 0.1
PAGES = [1, 0]
LAYER_TYPES = ("Q4_K", "F16")  # every kernel runs on these; the other types differ only in how they unpack
LAYER_STEPS = (62, 1, 1, 1, 5)  # a prefill, decodes that replay a graph and cross into a new page, then a draft
PRODUCT_STEPS = (17, 1, 2)


def _product_program(weights: RandomWeights, type_name: str) -> Program:
    table = weights.matrix(type_name, 512, 24)
    rows, selected = Buffer("rows", table.columns), Buffer("selected", table.columns, outputs_only=True)
    logits = Buffer("logits", table.rows, outputs_only=True)
    ops = [
        Embed(output=rows, table=table),
        Select(input=rows, output=selected),
        Matmul(input=selected, output=logits, weights=(weights.matrix(type_name, table.columns, table.rows),)),
    ]
    return Program([weights.path], ops)


def _logits(program: Program, settings: Settings, steps: Sequence[int]) -> NDArray[np.float32]:
    rows, position = [], 0
    with Runtime(program, settings) as runtime:
        for count in steps:
            tokens = [at % program.n_logits for at in range(position, position + count)]
            rows.append(bytes(runtime.step([Span(tokens, position, PAGES, count)]).buffer()))
            position += count
    return np.frombuffer(b"".join(rows), np.float32).reshape(position, -1)


def check(plugin: Path, index: int) -> None:
    """Raise NoriaError unless the device agrees with the CPU on every operation and type."""
    cpu = Settings(max_rows=max(LAYER_STEPS), max_outputs=max(LAYER_STEPS), max_pages=len(PAGES))
    gpu = replace(cpu, gpu_plugin=plugin, gpu_index=index)

    def compare(type_name: str, program: Program, steps: Sequence[int]) -> None:
        expected, found = _logits(program, cpu, steps), _logits(program.placed(lambda _: Place.GPU), gpu, steps)
        errors = np.sort(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1))
        # Rounding can tip a close choice of experts, so one row of a layer may be off. Each kernel serves several.
        error = errors[-2] if program.experts_ops and np.isfinite(errors[-1]) else errors[-1]
        if not error <= TOLERANCE:
            raise NoriaError(f"with {type_name} weights its results differ from the CPU's by {error:.0%}")

    with tempfile.TemporaryDirectory() as folder:
        for name in TYPES:
            compare(name, _product_program(RandomWeights(Path(folder) / name), name), PRODUCT_STEPS)
        for name in LAYER_TYPES:
            compare(name, probe_program(RandomWeights(Path(folder) / f"{name}-layer"), [name]), LAYER_STEPS)
        compare("F32", attention_probe(RandomWeights(Path(folder) / "attention")), PRODUCT_STEPS)
        compare("F32", recurrent_probe(RandomWeights(Path(folder) / "recurrent")), PRODUCT_STEPS)
        compare("F32", latent_probe(RandomWeights(Path(folder) / "latent")), PRODUCT_STEPS)


if __name__ == "__main__":
    try:
        check(Path(sys.argv[1]), int(sys.argv[2]))
    except NoriaError as failure:
        sys.exit(str(failure))
