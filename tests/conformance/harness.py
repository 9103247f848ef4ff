"""Back ends to test, and small programs that feed one operation chosen rows."""

from dataclasses import dataclass, replace

import numpy as np

from gpu_plugins import EMULATED, plugin_names, plugin_path
from noria.engine.program import PAGE_POSITIONS, Buffer, Embed, Place, Program, Select
from noria.engine.runtime import NARROW_ROWS, Repack, Runtime, Settings, Span, cpu_tiers
from noria.engine.synthetic import RandomWeights

ONE_OF_EACH_KIND = ["F16", "Q8_0", "Q4_K"]


@dataclass(frozen=True)
class Backend:
    tier: str | None = None
    repack: Repack = Repack.AUTO
    gpu: str | None = None

    def __str__(self):
        return self.gpu or f"{self.tier}-{'repacked' if self.repack == Repack.ON else 'mapped'}"

    @property
    def emulated(self):
        return self.gpu in EMULATED

    def open(self, program, steps, **overrides):
        """A runtime with just enough room for these steps, so that a write past a limit shows."""
        settings = Settings(
            threads=2,
            cpu_tier=self.tier,
            repack=self.repack,
            gpu_plugin=plugin_path(self.gpu) if self.gpu else None,
            max_rows=max(sum(len(span.tokens) for span in step) for step in steps),
            max_outputs=max(1, *(sum(span.outputs for span in step) for step in steps)),
            max_sequences=max(map(len, steps)),
            max_pages=max(max(len(span.pages), 1 + max(span.pages)) for step in steps for span in step),
        )
        return Runtime(program.placed(lambda _: Place.GPU) if self.gpu else program, replace(settings, **overrides))

    def run(self, program, steps, **overrides):
        """Every step's logits, one below the other."""
        with self.open(program, steps, **overrides) as runtime:
            return run_steps(runtime, steps)

    def tolerance(self, rows):
        """The error of float arithmetic alone. A GPU's wide steps may round operands to half precision."""
        return 4e-3 if self.gpu and rows > NARROW_ROWS else 1e-4


def all_backends():
    cpus = [Backend(tier, repack) for tier in cpu_tiers() for repack in (Repack.OFF, Repack.ON)]
    return cpus + [Backend(gpu=name) for name in plugin_names()]


def run_steps(runtime, steps):
    data = b"".join(bytes(runtime.step(step).buffer()) for step in steps)
    return np.frombuffer(data, np.float32).reshape(-1, runtime.program.n_logits)


def chunked(tokens, sizes, pages=None, position=0):
    """One sequence as steps of these sizes, with logits for every row."""
    pages = pages or range(-(-(position + sum(sizes)) // PAGE_POSITIONS))
    starts = np.cumsum([0, *sizes]).tolist()
    return [[Span(tokens[at : at + n], position + at, pages, n)] for at, n in zip(starts, sizes, strict=False)]


def first_rows(count):
    """A step over the first rows of a sketch's tables."""
    return chunked(range(count), [count])[0]


class Sketch(RandomWeights):
    """A program in the making, whose tokens pick rows from tables of activations."""

    def __init__(self, path):
        super().__init__(path)
        self.ops = []

    def feed(self, rows):
        return self.add(Embed(output=Buffer("fed", rows.shape[1]), table=self.exact(rows)))

    def add(self, op):
        self.ops.append(op)
        return op.output

    def program(self):
        last = self.ops[-1].output
        select = [] if last.outputs_only else [Select(input=last, output=Buffer("result", last.width, True))]
        return Program([self.path], [*self.ops, *select])

    def lossless(self, rows, columns, norm=None):
        """Activations that int8 holds exactly, after the norm, whether grouped by 32 or by 256.
        Any error is then the kernel's own, and tolerances can be tight."""
        padded = -(-columns // 256) * 256
        grid = self.random.integers(-127, 128, (rows, padded // 32, 32))
        peaks = self.random.integers(0, 32, (rows, padded // 32, 1))
        np.put_along_axis(grid, peaks, self.random.choice([-127, 127], peaks.shape), axis=2)
        steps = 2.0 ** self.random.integers(-7, -4, (rows, padded // 256, 1))
        values = (grid.reshape(rows, -1, 256) * steps).reshape(rows, -1)[:, :columns]
        if norm is None:
            return values
        return values / np.fromfile(self.path, np.float32, columns, offset=norm.weight.offset)


def row_errors(found, expected):
    """Each row's largest error, as a share of the row's typical value (or of 1e-3 of the batch's, if that is more)."""
    assert found.shape == expected.shape
    typical = np.sqrt(np.mean(expected**2, axis=1))
    return np.nan_to_num(np.abs(found - expected), nan=np.inf).max(axis=1) / np.maximum(typical, 1e-3 * typical.mean())


def assert_close(found, expected, tolerance):
    errors = row_errors(found, expected)
    row = errors.argmax()
    column = np.nan_to_num(np.abs(found[row] - expected[row]), nan=np.inf).argmax()
    assert errors[row] <= tolerance, (
        f"rows {np.flatnonzero(errors > tolerance)[:20].tolist()} of {len(found)} are wrong; the worst value is "
        f"[{row}, {column}]: {found[row, column]:.7g} for {expected[row, column]:.7g}"
    )


def assert_same_bits(found, expected):
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(found.view(np.uint32), expected.view(np.uint32))
