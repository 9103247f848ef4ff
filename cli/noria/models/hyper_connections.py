"""Hyper-connections: the residual is several streams, which are mixed afresh around every block."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from noria.engine.binding import lib
from noria.engine.latent_ops import Streams
from noria.engine.program import Buffer, Matmul, Norm
from noria.models.blocks import Decoder, ones

MAX_ROUNDS = 1000


class HyperConnections:
    """`model.hidden` is what a block reads. It writes `update`, and adds to nothing."""

    def __init__(self, model: Decoder) -> None:
        self._model, source = model, model.source
        self._count = source.count("hyper_connection.count", most=lib.NORIA_MAX_STREAMS)
        self._epsilon = source.number("hyper_connection.epsilon")
        self._rounds = source.count("hyper_connection.sinkhorn_iterations", most=MAX_ROUNDS)
        self._n_mixes = (2 + self._count) * self._count

    @property
    def update(self) -> Buffer:
        return self._model.buffer("update", self._model.width)

    def begin(self) -> None:
        """Every stream starts as `hidden`."""
        self._model.emit(Streams(input=self._model.hidden, output=self._streams, count=self._count))

    @contextmanager
    def around(self, name: str) -> Iterator[None]:
        op = self._collapse(self._model.name(name), self._n_mixes, n_scales=3)
        yield
        mixes = self._model.buffer("mixes", self._n_mixes)
        self._model.emit(replace(op, input=self.update, output=self._streams, mixes=mixes, collapse=False))

    def keep_outputs(self) -> None:
        """Inside a block, before the rows that want no logits stop."""
        self._model.select(self._streams)
        self._model.select(self._model.buffer("mixes", self._n_mixes))

    def end(self) -> None:
        self._collapse("output_hc", self._count, n_scales=1)

    @property
    def _streams(self) -> Buffer:
        return self._model.buffer("streams", self._count * self._model.width)

    def _collapse(self, name: str, n_mixes: int, n_scales: int) -> Streams:
        model, source, streams = self._model, self._model.source, self._streams
        mixer = source.matrix(f"{name}_fn.weight", streams.width, n_mixes)
        norm = Norm(ones(streams.width), model.epsilon)
        op = Streams(
            input=streams,
            output=model.hidden,
            count=self._count,
            collapse=True,
            mixes=model.emit(Matmul(input=streams, output=model.buffer("mixes", n_mixes), norm=norm, weights=(mixer,))),
            bases=source.vector(f"{name}_base.weight", n_mixes),
            scales=source.vector(f"{name}_scale.weight", n_scales),
            epsilon=self._epsilon,
            rounds=self._rounds,
        )
        model.emit(op)
        return op
