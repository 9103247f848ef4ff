"""Which columns a rank needs of a delta rule's inputs, whatever their layout."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

from noria.engine.program import Buffer, DeltaRule, HeadColumns, Matmul, Weight


def heads_in_a_group(rule: DeltaRule) -> int:
    """A rank takes whole groups of value heads or a part of one, and so has some members of some key heads."""
    return rule.key_heads if rule.tiled else rule.members


class DeltaShare:
    """Give it each matmul that makes an input of the rule, in order, and then cut the rule."""

    def __init__(self, rule: DeltaRule, value_heads: range) -> None:
        self.rule, self._value_heads, group = rule, value_heads, heads_in_a_group(rule)
        outer = range(value_heads.start // group, -(-value_heads.stop // group))
        first = value_heads.start % group
        inner = range(first, first + len(value_heads)) if len(outer) == 1 else range(group)
        self._keys, self._members = (inner, outer) if rule.tiled else (outer, inner)
        key_gates, value_gates = (rule.key_size, rule.value_size) if rule.per_channel else (1, 1)
        sizes = {"queries": rule.key_size, "keys": rule.key_size, "values": rule.value_size, "gates": rule.value_size}
        sizes |= {"decays": key_gates, "erases": key_gates, "writes": value_gates}
        self._needed = {name: self._span(getattr(rule, name), size) for name, size in sizes.items()}
        self._inputs = [rule.input, *rule.more_inputs]
        self._held: dict[Buffer, list[range]] = {}  # columns of all the inputs side by side

    def _span(self, at: HeadColumns, size: int) -> range:
        first, last = (at.first + self._keys[i] * at.key_stride + self._members[i] * at.member_stride for i in (0, -1))
        return range(first, last + size)

    def rows_of(self, matmul: Matmul) -> list[range]:
        """The rows to keep of each of its matrices."""
        before = sum(buffer.width for buffer in self._inputs[: self._inputs.index(matmul.output)])
        starts = accumulate((weight.rows for weight in matmul.weights), initial=before)
        held, rows = self._held.setdefault(matmul.output, []), []
        for start, weight in zip(starts, matmul.weights, strict=False):
            spans = [span for span in self._needed.values() if start <= span.start < start + weight.rows]
            held.append(range(min(span.start for span in spans), max(span.stop for span in spans)))
            rows.append(range(held[-1].start - start, held[-1].stop - start))
        return rows

    def _moved(self, column: int) -> int:
        return sum(len(range(span.start, min(span.stop, column))) for spans in self._held.values() for span in spans)

    def cut(
        self, narrowed: Callable[[Buffer, int], Buffer], cut_vector: Callable[[Weight, range], Weight]
    ) -> DeltaRule:
        rule, state = self.rule, self.rule.fixed_state

        def of_heads(vector: Weight, by_key_head: bool) -> Weight:
            heads = self._keys if by_key_head else self._value_heads
            size = vector.columns // (rule.key_heads * (1 if by_key_head else rule.members))
            return cut_vector(vector, range(heads.start * size, heads.stop * size))

        first, *more = (narrowed(buffer, sum(map(len, self._held[buffer]))) for buffer in self._inputs)
        width = len(self._value_heads) * rule.value_size
        return replace(
            rule,
            input=first,
            more_inputs=tuple(more),
            output=narrowed(rule.output, width),
            fixed_state=replace(state, values=width * rule.key_size, row_values=self._moved(state.row_values)),
            key_heads=len(self._keys),
            members=len(self._members),
            query_taps=of_heads(rule.query_taps, True),
            key_taps=of_heads(rule.key_taps, True),
            value_taps=of_heads(rule.value_taps, False),
            rates=of_heads(rule.rates, rule.per_channel),
            decay_biases=of_heads(rule.decay_biases, rule.per_channel),
            **{
                name: getattr(rule, name)._replace(first=self._moved(span.start)) for name, span in self._needed.items()
            },
        )
