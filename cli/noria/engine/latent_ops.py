"""The operations of latent attention and of hyper-connections. native/noria.h says what each one computes."""

from dataclasses import dataclass

from noria.engine.program import PAGE_POSITIONS, Buffer, Norm, Op, State, Weight


@dataclass(frozen=True, eq=False)
class Entries(State):
    """One vector of `head_size` for every `ratio` positions, which all heads share."""

    @classmethod
    def of(cls, name: str, size: int, ratio: int = 1) -> "Entries":
        return cls(name, 1, size, ratio=ratio)

    @property
    def page_bytes(self) -> int:
        return -(-PAGE_POSITIONS // self.ratio) * self.head_size * 2

    def __str__(self) -> str:
        return f"{self.name}<{self.head_size} for {self.ratio}>"


@dataclass(frozen=True, kw_only=True)
class Grouped(Op):
    kind = "grouped"
    stack: Weight
    scale: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Store(Op):
    kind = "store"
    state: Entries | None = None
    gate_biases: Weight | None = None
    norm: Norm | None = None
    rope_frequencies: Weight
    rope_magnitude: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Index(Op):
    kind = "index"
    state: Entries
    head_weights: Buffer
    rope_frequencies: Weight


@dataclass(frozen=True, kw_only=True)
class Latent(Op):
    kind = "latent"
    heads: int
    state: Entries | None = None
    chosen: Buffer | None = None
    recent: Buffer | None = None
    sinks: Weight | None = None
    query_norm: Norm | None = None
    rope_frequencies: Weight
    rope_magnitude: float = 1.0
    scale: float


@dataclass(frozen=True, kw_only=True)
class Streams(Op):
    kind = "streams"
    count: int
    collapse: bool = False
    mixes: Buffer | None = None
    bases: Weight | None = None
    scales: Weight | None = None
    epsilon: float = 1e-6
    rounds: int = 1
