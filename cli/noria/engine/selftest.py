"""Compares a GPU with the CPU. Runs as a process of its own, so that a crash or a hang is only a failed test."""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from noria.engine.program import Place, Program
from noria.engine.runtime import Runtime, Settings, Span
from noria.engine.synthetic import TYPES, RandomWeights, probe_program
from noria.errors import NoriaError

# Back ends round activations differently, which moves these logits by a few percent. A wrong kernel moves them by tens.
TOLERANCE = 0.1
PAGES = [1, 0]
STEP_ROWS = (62, 1, 1, 1, 5)  # a prefill, decodes that replay a graph and cross into a new page, then a draft


def _logits(program: Program, settings: Settings) -> NDArray[np.float32]:
    rows, position = [], 0
    with Runtime(program, settings) as runtime:
        for count in STEP_ROWS:
            tokens = [at % program.n_logits for at in range(position, position + count)]
            rows.append(bytes(runtime.step([Span(tokens, position, PAGES, count)]).buffer()))
            position += count
    return np.frombuffer(b"".join(rows), np.float32).reshape(position, -1)


def check(plugin: Path, index: int) -> None:
    """Raise NoriaError unless the device agrees with the CPU on every operation and type."""
    cpu = Settings(max_rows=max(STEP_ROWS), max_outputs=max(STEP_ROWS), max_pages=len(PAGES))
    with tempfile.TemporaryDirectory() as folder:
        for type_name in TYPES:
            program = probe_program(RandomWeights(Path(folder) / type_name), [type_name])
            expected = _logits(program, cpu)
            found = _logits(program.placed(lambda _: Place.GPU), replace(cpu, gpu_plugin=plugin, gpu_index=index))
            error = np.max(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1))
            if not error <= TOLERANCE:
                raise NoriaError(f"with {type_name} weights its results differ from the CPU's by {error:.0%}")


if __name__ == "__main__":
    try:
        check(Path(sys.argv[1]), int(sys.argv[2]))
    except NoriaError as failure:
        sys.exit(str(failure))
