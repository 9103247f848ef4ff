"""One forward step as a list of coarse operations. native/noria.h says what each one computes."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, IntEnum, auto
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

from noria.engine.binding import lib, text

F32, F16, Q8_0 = 0, 1, 8
PAGE_POSITIONS: int = lib.NORIA_PAGE_POSITIONS
LOOSE_ROWS: int = lib.NORIA_LOOSE_ROWS

T = TypeVar("T")


class Place(IntEnum):
    CPU = lib.NORIA_ON_CPU
    GPU = lib.NORIA_ON_GPU


class Gate(IntEnum):
    NONE = lib.NORIA_NO_GATE
    SILU = lib.NORIA_SILU
    GELU = lib.NORIA_GELU
    SHIFTED_SILU = lib.NORIA_SHIFTED_SILU


class Scoring(IntEnum):
    SOFTMAX = lib.NORIA_SOFTMAX
    SIGMOID = lib.NORIA_SIGMOID
    SQRT_SOFTPLUS = lib.NORIA_SQRT_SOFTPLUS


class RopeStyle(IntEnum):
    PAIRS = lib.NORIA_ROPE_PAIRS
    HALVES = lib.NORIA_ROPE_HALVES


class Curve(IntEnum):
    STRAIGHT = lib.NORIA_STRAIGHT
    SILU = lib.NORIA_CURVE_SILU
    GELU = lib.NORIA_CURVE_GELU
    EXACT_GELU = lib.NORIA_CURVE_EXACT_GELU
    TANH = lib.NORIA_CURVE_TANH


class Supply(IntEnum):
    KEYS_AND_VALUES = lib.NORIA_KEYS_AND_VALUES
    KEYS = lib.NORIA_KEYS
    NOTHING = lib.NORIA_NOTHING


class Split(Enum):
    """How ranks share an operation. One without a split runs whole on each of them."""

    VOCABULARY = auto()
    HEADS = auto()
    OUTPUTS = auto()  # each rank makes some of the values that the next INPUTS operation reads
    INPUTS = auto()  # each rank reads the values that it made, and the results are summed
    EXPERTS = auto()
    RECURRENT_HEADS = auto()
    LATENT_HEADS = auto()


@dataclass(frozen=True, eq=False)
class Weight:
    """`experts` matrices of `rows` by `columns`: `size` bytes of a file, or `values`."""

    name: str
    type: int
    columns: int
    rows: int
    experts: int
    size: int
    file: int = lib.NORIA_NONE
    offset: int = 0
    values: bytes | None = None
    row_stride: int = 0  # in the file, for some columns of a wider matrix
    expert_stride: int = 0  # in the file, for some rows of each of a stack's matrices

    @staticmethod
    def vector(name: str, values: Iterable[float]) -> "Weight":
        packed = array("f", values)
        return Weight(name, F32, len(packed), 1, 1, 4 * len(packed), values=packed.tobytes())

    def cut_rows(self, span: range) -> "Weight":
        row_bytes = self.size // self.rows
        return replace(self, rows=len(span), size=len(span) * row_bytes, offset=self.offset + span.start * row_bytes)

    def __str__(self) -> str:
        shape = "x".join(str(n) for n in (self.experts, self.rows) if n > 1)
        return f"{self.name}<{text(lib.noria_type_name(self.type))} {shape}{'x' if shape else ''}{self.columns}>"


@dataclass(frozen=True, eq=False)
class Buffer:
    """`width` 32-bit values for each row of a step, or for each row that wants logits."""

    name: str
    width: int
    outputs_only: bool = False

    def __str__(self) -> str:
        return f"{self.name}@outputs" if self.outputs_only else self.name


@dataclass(frozen=True, eq=False)
class State:
    """One layer's paged keys and values."""

    name: str
    heads: int
    head_size: int
    type: int = F16
    value_type: int = F16
    ratio: int = 0  # of positions to entries, in a latent cache

    @property
    def page_bytes(self) -> int:
        block_bytes = sum(34 if type == Q8_0 else 64 for type in (self.type, self.value_type))
        return PAGE_POSITIONS * self.heads * self.head_size * block_bytes // 32

    def __str__(self) -> str:
        types = [text(lib.noria_type_name(type)) for type in (self.type, self.value_type)]
        return f"{self.name}<{'/'.join(types) + ' ' if set(types) != {'F16'} else ''}{self.heads}x{self.head_size}>"


@dataclass(frozen=True, eq=False)
class FixedState:
    """One operation's share of a slot."""

    name: str
    values: int
    row_values: int
    tail: int = 0

    @property
    def slot_bytes(self) -> int:
        return 4 * (self.values + (self.tail + LOOSE_ROWS) * self.row_values)

    def __str__(self) -> str:
        return f"{self.name}<{self.values}>"


class HeadColumns(NamedTuple):
    first: int
    key_stride: int
    member_stride: int = 0


@dataclass(frozen=True)
class Norm:
    weight: Weight
    epsilon: float

    def __str__(self) -> str:
        return f"rms({self.weight}, {self.epsilon:g})"


@dataclass(frozen=True, kw_only=True)
class Op:
    """Each subclass's own fields carry the names of its struct in noria.h."""

    kind: ClassVar[str]
    input: Buffer | None
    output: Buffer
    layer: int = 0  # the embedding belongs to the first layer, the head to the last
    place: Place = Place.CPU
    split: Split | None = None
    summed: bool = False
    fixed_state: FixedState | None = None
    pass_index: int = 0

    def arguments(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in Op.__dataclass_fields__}

    def uses(self, kind: type[T]) -> Iterator[T]:
        """The weights, buffers or states that this operation names."""
        for value in vars(self).values():
            for item in value if isinstance(value, tuple) else [value.weight if isinstance(value, Norm) else value]:
                if isinstance(item, kind):
                    yield item

    def __str__(self) -> str:
        defaults = {name: field.default for name, field in self.__dataclass_fields__.items()}
        shown = [f"{name}={_show(value)}" for name, value in self.arguments().items() if value != defaults[name]]
        text = f"{self.output} = {self.kind}({', '.join([str(self.input or 'tokens'), *shown])})"
        text += f", in {self.fixed_state}" * bool(self.fixed_state) + f", pass {self.pass_index + 1}" * bool(
            self.pass_index
        )
        return text + ", summed over the ranks" * self.summed


@dataclass(frozen=True, kw_only=True)
class Embed(Op):
    kind = "embed"
    input: None = None
    table: Weight
    scale: float = 1.0
    first_token: int = 0


@dataclass(frozen=True, kw_only=True)
class Matmul(Op):
    kind = "matmul"
    norm: Norm | None = None
    weights: tuple[Weight, ...]
    biases: tuple[Weight | None, ...] = ()
    factors: tuple[Weight | None, ...] = ()
    gate: Gate = Gate.NONE
    limit: float = 0.0
    scale: float = 1.0
    routing: Buffer | None = None
    accumulate: bool = False


@dataclass(frozen=True, kw_only=True)
class Attention(Op):
    kind = "attention"
    state: State
    heads: int
    supply: Supply = Supply.KEYS_AND_VALUES
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    rope_frequencies: Weight
    rope_style: RopeStyle
    rope_magnitude: float = 1.0
    scale: float
    window: int = 0
    sinks: Weight | None = None
    score_cap: float = 0.0
    exclusive: bool = False
    gated: bool = False


@dataclass(frozen=True, kw_only=True)
class Route(Op):
    kind = "route"
    norm: Norm | None = None
    router: Weight
    bias: Weight | None = None
    selection_bias: Weight | None = None
    used: int
    scoring: Scoring = Scoring.SOFTMAX
    normalize: bool
    groups: int = 1
    used_groups: int = 1
    judged_by: int = 1
    table: Weight | None = None


@dataclass(frozen=True, kw_only=True)
class Experts(Op):
    kind = "experts"
    norm: Norm | None = None
    routing: Buffer
    lookahead: Buffer | None = None
    gate: Weight
    up: Weight
    down: Weight
    biases: tuple[Weight | None, ...] = ()
    factors: tuple[Weight | None, ...] = ()
    activation: Gate
    limit: float = 0.0
    scale: float = 1.0
    first_expert: int = 0
    replace: bool = False

    @property
    def used(self) -> int:
        return self.routing.width // 2

    @property
    def expert_bytes(self) -> int:
        """The size of one expert's three matrices."""
        return (self.gate.size + self.up.size + self.down.size) // self.gate.experts


@dataclass(frozen=True, kw_only=True)
class Blend(Op):
    kind = "blend"
    norm: Norm | None = None
    centred: bool = False
    bias: Weight | None = None
    curve: Curve = Curve.STRAIGHT
    slope: float = 1.0
    scale: float = 1.0
    keep: float = 0.0
    factors: Buffer | None = None
    first_factor: int = 0


@dataclass(frozen=True, kw_only=True)
class DeltaRule(Op):
    kind = "delta_rule"
    input: Buffer
    fixed_state: FixedState
    more_inputs: tuple[Buffer, ...]
    key_heads: int
    members: int
    key_size: int
    value_size: int
    tiled: bool = False
    per_channel: bool = False
    silu_gate: bool = False
    queries: HeadColumns
    keys: HeadColumns
    values: HeadColumns
    decays: HeadColumns
    erases: HeadColumns
    writes: HeadColumns
    gates: HeadColumns
    query_taps: Weight
    key_taps: Weight
    value_taps: Weight
    rates: Weight
    decay_biases: Weight
    norm: Norm


@dataclass(frozen=True, kw_only=True)
class DecayingSum(Op):
    kind = "decaying_sum"
    fixed_state: FixedState
    decays: Weight


@dataclass(frozen=True, kw_only=True)
class Select(Op):
    kind = "select"


def _show(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_show, value))}]"
    if isinstance(value, IntEnum):
        return value.name.lower()
    return f"{value:g}" if isinstance(value, float) else str(value)


@dataclass(frozen=True)
class Program:
    """The last operation's output is the logits."""

    files: Sequence[Path]
    ops: Sequence[Op]
    context_length: int = 0  # the positions that the model was trained for
    vocabulary: int = 0  # of all ranks together, where this is one rank's share
    compares_passes: bool = False  # a reply's statistics say how its two passes differ

    def _all(self, kind: type[T]) -> list[T]:
        return list(dict.fromkeys(item for op in self.ops for item in op.uses(kind)))

    @cached_property
    def weights(self) -> list[Weight]:
        return self._all(Weight)

    @cached_property
    def buffers(self) -> list[Buffer]:
        return self._all(Buffer)

    @cached_property
    def states(self) -> list[State]:
        return self._all(State)

    @cached_property
    def fixed_states(self) -> list[FixedState]:
        return self._all(FixedState)

    @cached_property
    def passes(self) -> int:
        return 1 + max(op.pass_index for op in self.ops)

    @property
    def experts_ops(self) -> list[Experts]:
        return [op for op in self.ops if isinstance(op, Experts)]

    @property
    def n_logits(self) -> int:
        return self.vocabulary or self.ops[-1].output.width

    @property
    def n_layers(self) -> int:
        return self.ops[-1].layer + 1

    @property
    def page_bytes(self) -> int:
        return sum(state.page_bytes for state in self.states)

    def storing(self, key_type: int, value_type: int) -> "Program":
        """With these types in the states of its attention operations."""
        states = {op.state for op in self.ops if isinstance(op, Attention)}
        typed = {state: replace(state, type=key_type, value_type=value_type) for state in states}
        return replace(
            self, ops=[replace(op, state=typed[op.state]) if isinstance(op, Attention) else op for op in self.ops]
        )

    def placed(self, place_of: Callable[[Op], Place]) -> "Program":
        """All that use a state go where the first of them does."""
        homes: dict[State, Place] = {}

        def place(op: Op) -> Place:
            return homes.setdefault(op.state, place_of(op)) if isinstance(op, Attention) else place_of(op)

        return replace(self, ops=[replace(op, place=place(op)) for op in self.ops])

    def __str__(self) -> str:
        lines = [f"buffer {buffer}[{buffer.width}]" for buffer in self.buffers]
        lines += [f"{index:4} {op.place.name.lower()} {op}" for index, op in enumerate(self.ops)]
        return "\n".join(lines)
