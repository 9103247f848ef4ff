"""One rank's share of a program, by the `split` that the blocks give each operation.

Cuts fall on whole quant blocks and whole heads, so they may be uneven.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from noria.engine.binding import lib
from noria.engine.latent_ops import Grouped, Latent
from noria.engine.program import (
    Attention,
    Blend,
    Buffer,
    DecayingSum,
    DeltaRule,
    Embed,
    Experts,
    FixedState,
    Matmul,
    Op,
    Program,
    Select,
    Split,
    State,
    Weight,
)
from noria.errors import UsageError
from noria.models.recurrent_sharding import DeltaShare, heads_in_a_group

ROW_UNIT = 32  # kernels work on groups of rows


class Share(NamedTuple):
    """A rank's part of a block whose results are summed over the ranks."""

    span: range
    # Where there are more ranks than parts, a spare rank repeats one and adds nothing. It would only wait otherwise.
    counts: bool = True


class Shard(NamedTuple):
    rank: int = 0
    ranks: int = 1

    def of(self, total: int, unit: int = 1) -> Share:
        """Of `total` items, in whole units. The last unit may be short."""
        n_units = -(-total // unit)
        first, end = (-(-rank * n_units // self.ranks) for rank in (self.rank, self.rank + 1))
        return Share(range(min(first, end - 1) * unit, min(end * unit, total)), counts=first < end)

    def of_heads(self, heads: int, group: int, unit: int) -> Share:
        """Of the query heads, in whole units: whole groups that share a KV head, or else a part of one group."""
        n_groups = heads // group
        if n_groups >= self.ranks or group % unit:
            return self.of(heads, math.lcm(group, unit))
        own_group = self.rank * n_groups // self.ranks
        sharers = Shard(own_group, n_groups).of(self.ranks).span
        span, counts = Shard(self.rank - sharers.start, len(sharers)).of(group, unit)
        return Share(range(own_group * group + span.start, own_group * group + span.stop), counts)


WHOLE = Shard()


def _block(weight: Weight) -> int:
    return int(lib.noria_type_block_values(weight.type))


def _cut_columns(weight: Weight, span: range) -> Weight:
    row_bytes = weight.size // weight.rows
    start, stop = (row_bytes * column // weight.columns for column in (span.start, span.stop))
    return replace(
        weight,
        columns=len(span),
        size=weight.rows * (stop - start),
        offset=weight.offset + start,
        row_stride=row_bytes if weight.rows > 1 and len(span) < weight.columns else 0,
        values=weight.values and weight.values[start:stop],
    )


def _cut_experts(stack: Weight, span: range) -> Weight:
    size = stack.size // stack.experts
    offset = stack.offset + span.start * (stack.expert_stride or size)
    values = stack.values and stack.values[span.start * size : span.stop * size]
    return replace(stack, experts=len(span), size=len(span) * size, offset=offset, values=values)


def _times(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


class _Cutter:
    def __init__(self, shard: Shard, n_tokens: int) -> None:
        if n_tokens < shard.ranks:
            raise UsageError(f"a vocabulary of {n_tokens} cannot be shared among {shard.ranks} ranks")
        self._shard = shard
        self._tokens = shard.of(n_tokens, ROW_UNIT if n_tokens >= ROW_UNIT * shard.ranks else 1).span
        # Cached, so that a tied table and a buffer that every layer uses each stay one object.
        self._cut_rows, self._cut_columns = cache(Weight.cut_rows), cache(_cut_columns)
        self._narrowed: Callable[[Buffer | None, int], Buffer] = cache(
            lambda buffer, width: replace(buffer, width=width)
        )
        self._fewer_heads: Callable[[State, int], State] = cache(lambda state, heads: replace(state, heads=heads))
        self._heads_of: dict[State, Share] = {}  # the query heads of all that use each
        self._inner = Share(range(0))  # of the values between a block's first matrices and its last
        self._heads = self._kv_heads = range(0)
        self._sum_is_open = False  # routed experts have left their sum over the ranks to the shared one
        self._groups, self._all_groups = range(0), 0  # of a latent attention's heads
        self._delta_shares: dict[FixedState, DeltaShare] = {}

    def cut(self, op: Op, later: Sequence[Op]) -> Op:
        match op:
            case Embed(split=Split.VOCABULARY):
                table = self._cut_rows(op.table, self._tokens)
                return replace(op, table=table, first_token=self._tokens.start, summed=True)
            case Matmul(split=Split.VOCABULARY):
                return self._keep_rows(op, [self._tokens])
            case Blend(split=Split.VOCABULARY):
                logits = self._narrowed(op.output, len(self._tokens))
                return replace(op, input=logits, output=logits)
            case Matmul(split=Split.HEADS):
                return self._keep_rows(op, self._choose_heads(later)[: len(op.weights)])
            case Attention(split=Split.HEADS):
                return self._attention(op)
            case Op(split=Split.LATENT_HEADS):
                return self._latent_heads(op, later)
            case Matmul(split=Split.RECURRENT_HEADS):
                return self._keep_rows(op, self._choose_value_heads(later).rows_of(op))
            case DeltaRule(split=Split.RECURRENT_HEADS):
                return self._delta_shares[op.fixed_state].cut(self._narrowed, self._cut_columns)
            case DecayingSum(split=Split.OUTPUTS):
                return self._decaying_sum(op)
            case Select(split=Split.HEADS) | Blend(split=Split.OUTPUTS):
                return replace(op, input=self._inner_buffer(op.input), output=self._inner_buffer(op.output))
            case Matmul(split=Split.OUTPUTS):
                self._inner = self._shard.of(op.weights[0].rows, math.lcm(ROW_UNIT, self._closing_block(later)))
                return self._keep_rows(op, [self._inner.span] * len(op.weights))
            case Matmul(split=Split.INPUTS):
                return self._keep_columns(op)
            case Experts(split=Split.EXPERTS):
                return self._experts(op, later)
        return op

    @staticmethod
    def _closing_block(later: Sequence[Op]) -> int:
        return next(_block(op.weights[0]) for op in later if isinstance(op, Matmul) and op.split is Split.INPUTS)

    def _inner_buffer(self, buffer: Buffer | None) -> Buffer:
        return self._narrowed(buffer, len(self._inner.span))

    def _choose_heads(self, later: Sequence[Op]) -> list[range]:
        """The rows of the query, key and value matrices."""
        attention = next(op for op in later if isinstance(op, Attention))
        state = attention.state
        size, group = state.head_size, attention.heads // state.heads
        if state not in self._heads_of:
            users = [at for at, op in enumerate(later) if isinstance(op, Attention) and op.state is state]
            unit = math.lcm(size, *(self._closing_block(later[at:]) for at in users)) // size
            self._heads_of[state] = self._shard.of_heads(attention.heads, group, unit)
        self._heads, counts = self._heads_of[state]
        self._kv_heads = range(self._heads.start // group, -(-self._heads.stop // group))
        self._inner = Share(_times(self._heads, size), counts)
        return [_times(self._heads, size * (1 + attention.gated)), *[_times(self._kv_heads, size)] * 2]

    def _choose_value_heads(self, later: Sequence[Op]) -> DeltaShare:
        rule = next(op for op in later if isinstance(op, DeltaRule))
        if rule.fixed_state not in self._delta_shares:
            unit = math.lcm(rule.value_size, self._closing_block(later)) // rule.value_size
            heads, counts = self._shard.of_heads(rule.key_heads * rule.members, heads_in_a_group(rule), unit)
            self._inner = Share(_times(heads, rule.value_size), counts)
            self._delta_shares[rule.fixed_state] = DeltaShare(rule, heads)
        return self._delta_shares[rule.fixed_state]

    def _latent_heads(self, op: Op, later: Sequence[Op]) -> Op:
        """Every rank keeps the whole cache, and whole groups of the last grouped product."""

        def part(total: int) -> range:
            return _times(self._groups, total // self._all_groups)

        if isinstance(op, Matmul):
            block = takewhile(lambda op: op.split is not Split.INPUTS, later)
            stack = [op.stack for op in block if isinstance(op, Grouped)][-1]
            unit = math.lcm(stack.rows, self._closing_block(later)) // stack.rows
            (self._groups, counts), self._all_groups = self._shard.of(stack.experts, unit), stack.experts
            self._inner = Share(part(stack.experts * stack.rows), counts)
            return self._keep_rows(op, [part(op.output.width)])
        assert op.input
        own_input, own_output = (self._narrowed(end, len(part(end.width))) for end in (op.input, op.output))
        op = replace(op, input=own_input, output=own_output)
        if isinstance(op, Latent):
            return replace(op, heads=len(part(op.heads)), sinks=op.sinks and _cut_columns(op.sinks, part(op.heads)))
        return replace(op, stack=_cut_experts(op.stack, self._groups)) if isinstance(op, Grouped) else op

    def _decaying_sum(self, op: DecayingSum) -> DecayingSum:
        width = len(self._inner.span)
        return replace(
            op,
            input=self._narrowed(op.input, 3 * width),
            output=self._inner_buffer(op.output),
            fixed_state=replace(op.fixed_state, values=width, row_values=2 * width),
            decays=_cut_columns(op.decays, self._inner.span),
        )

    def _keep_rows(self, op: Matmul, spans: list[range]) -> Matmul:
        return replace(
            op,
            weights=tuple(map(self._cut_rows, op.weights, spans)),
            biases=tuple(bias and _cut_columns(bias, span) for bias, span in zip(op.biases, spans, strict=False)),
            output=self._narrowed(op.output, len(spans[0]) if op.gate else sum(map(len, spans))),
        )

    def _attention(self, op: Attention) -> Attention:
        assert op.input
        queries = op.heads * op.state.head_size * (1 + op.gated)
        supplied = (op.input.width - queries) // op.state.heads
        heads, kv_heads = len(self._heads), len(self._kv_heads)
        return replace(
            op,
            input=self._narrowed(op.input, queries // op.heads * heads + supplied * kv_heads),
            output=self._inner_buffer(op.output),
            state=self._fewer_heads(op.state, kv_heads),
            heads=heads,
            sinks=op.sinks and _cut_columns(op.sinks, self._heads),
        )

    def _keep_columns(self, op: Matmul) -> Matmul:
        """Rank 0 alone carries the residual and the bias into the sum."""
        is_first = self._shard.rank == 0
        continues, self._sum_is_open = self._sum_is_open, False
        return replace(
            op,
            input=self._inner_buffer(op.input),
            weights=(self._cut_columns(op.weights[0], self._inner.span),),
            biases=op.biases if is_first else (),
            accumulate=op.accumulate and (is_first or continues),
            scale=op.scale * self._inner.counts,
            summed=True,
        )

    def _experts(self, op: Experts, later: Sequence[Op]) -> Experts:
        self._sum_is_open = later[0].split is Split.INPUTS and later[0].output is op.output
        span, counts = self._shard.of(op.gate.experts)
        return replace(
            op,
            gate=_cut_experts(op.gate, span),
            up=_cut_experts(op.up, span),
            down=_cut_experts(op.down, span),
            first_expert=span.start,
            replace=op.replace or self._shard.rank > 0,
            scale=op.scale * counts,
            summed=not self._sum_is_open,
        )


def shard_program(program: Program, shard: Shard) -> Program:
    if shard.ranks == 1:
        return program
    cutter = _Cutter(shard, program.n_logits)
    ops = [cutter.cut(op, program.ops[index + 1 :]) for index, op in enumerate(program.ops)]
    return replace(program, ops=ops, vocabulary=program.n_logits)
