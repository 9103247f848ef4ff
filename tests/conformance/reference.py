"""noria.h's operations in plain NumPy, in double precision, with `gguf.quants` as the dequantiser."""

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

from noria.engine.program import PAGE_POSITIONS, Gate, RopeStyle, Scoring, Supply

GATES = {
    Gate.SILU: lambda x: x * (1 + np.tanh(x / 2)) / 2,
    Gate.GELU: lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
    Gate.SHIFTED_SILU: lambda x: x * (1 + np.tanh(1.702 * x / 2)) / 2,
}


def apply_gate(kind, limit, gate, up):
    if limit:
        gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
    return GATES[kind](gate) * (up + (kind == Gate.SHIFTED_SILU))


def softmax(scores):
    exponentials = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


SCORINGS = {
    Scoring.SOFTMAX: softmax,
    Scoring.SIGMOID: lambda x: (1 + np.tanh(x / 2)) / 2,
    Scoring.SQRT_SOFTPLUS: lambda x: np.sqrt(np.logaddexp(x, 0)),
}


def round_to_int8(values, group):
    blocks = values.reshape(len(values), -1, group)
    steps = np.maximum(np.abs(blocks).max(axis=-1, keepdims=True), 1e-30) / 127
    return (np.rint(blocks / steps) * steps).reshape(values.shape)


class Reference:
    """Runs a program as Runtime does. With `int8_group`, activations that meet quantised weights are
    rounded to int8 in groups of that many values, or of the weights' block if that is smaller."""

    def __init__(self, program, int8_group=None):
        self.program, self.int8_group = program, int8_group
        self.values = {weight: self.dequantize(weight) for weight in program.weights}
        self.pages = {}

    def dequantize(self, weight):
        if weight.values is None:
            data = np.fromfile(self.program.files[weight.file], np.uint8, weight.size, offset=weight.offset)
        else:
            data = np.frombuffer(weight.values, np.uint8)
        values = quants.dequantize(data.reshape(weight.experts * weight.rows, -1), GGMLQuantizationType(weight.type))
        return values.astype(np.float64).reshape(weight.experts, weight.rows, weight.columns)

    def step(self, spans):
        self.spans, self.buffers = spans, {}
        for op in self.program.ops:
            self.buffers[op.output] = getattr(self, op.kind)(op, self.buffers.get(op.input))
        return self.buffers[self.program.ops[-1].output]

    def vector(self, weight):
        return self.values[weight][0, 0]

    def normalize(self, norm, x):
        if norm is None:
            return x
        return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + norm.epsilon) * self.vector(norm.weight)

    def product(self, weight, x, expert=0):
        block = GGML_QUANT_SIZES[GGMLQuantizationType(weight.type)][0]
        if self.int8_group and block > 1 and len(x):
            x = round_to_int8(x, min(block, self.int8_group))
        return x @ self.values[weight][expert].T

    def projection(self, op, part, weight, x, expert=0):
        """A product with its factor and its bias."""
        factor, bias = ((*vectors, None, None, None)[part] for vectors in (op.factors, op.biases))
        y = self.product(weight, x, expert) * (self.vector(factor)[expert] if factor else 1)
        return y + (self.vector(bias).reshape(-1, weight.rows)[expert] if bias else 0)

    def embed(self, op, _):
        return op.scale * self.values[op.table][0, [token for span in self.spans for token in span.tokens]]

    def select(self, _, x):
        return x[[row >= len(span.tokens) - span.outputs for span in self.spans for row in range(len(span.tokens))]]

    def matmul(self, op, x):
        x = self.normalize(op.norm, x)
        parts = [self.projection(op, part, weight, x) for part, weight in enumerate(op.weights)]
        result = apply_gate(op.gate, op.limit, *parts) if op.gate else np.hstack(parts)
        if op.routing:
            result = result * self.buffers[op.routing][:, 1:]
        return op.scale * result + (self.buffers[op.output] if op.accumulate else 0)

    def rotate(self, op, heads, positions):
        angles = positions[:, None, None] * self.vector(op.rope_frequencies)
        n = angles.shape[-1]
        pairs = op.rope_style == RopeStyle.PAIRS
        first, second = (slice(0, 2 * n, 2), slice(1, 2 * n, 2)) if pairs else (slice(0, n), slice(n, 2 * n))
        turned = (heads[..., first] + 1j * heads[..., second]) * np.exp(1j * angles) * op.rope_magnitude
        result = heads.copy()
        result[..., first], result[..., second] = turned.real, turned.imag
        return result

    def attention(self, op, x):
        counts = [span.outputs if op.input.outputs_only else len(span.tokens) for span in self.spans]
        pairs = zip(self.spans, np.split(x, np.cumsum(counts)[:-1]), strict=True)
        return np.vstack([np.zeros((0, op.output.width)), *(self.attend(op, *pair) for pair in pairs if len(pair[1]))])

    def store(self, op, pages, positions, keys, values):
        keys, values = (
            self.rotate(op, self.normalize(op.key_norm, keys), positions),
            self.normalize(op.value_norm, values),
        )
        for side, (heads, type) in enumerate([(keys, op.state.type), (values, op.state.value_type)]):
            type = GGMLQuantizationType(type)
            for position, head in zip(positions, quants.dequantize(quants.quantize(heads, type), type), strict=True):
                pages[position // PAGE_POSITIONS][position % PAGE_POSITIONS, side] = head

    def attend(self, op, span, x):
        kv_heads, size = op.state.heads, op.state.head_size
        positions = span.position + np.arange(len(span.tokens))[-len(x) :]
        queries, supplied = np.split(x.reshape(len(x), -1, size), [op.heads * (1 + op.gated)], axis=1)
        queries, gates = (queries[:, ::2], queries[:, 1::2]) if op.gated else (queries, np.inf)
        queries, window = self.normalize(op.query_norm, queries), span.window
        evicted = np.array([window.evicted(position) if window else 0 for position in positions])[:, None]
        is_kept = np.arange(positions[-1] + 1) < (window.kept if window else 0)

        empty = np.zeros((PAGE_POSITIONS, 2, kv_heads, size))
        pages = [self.pages.setdefault((op.state, page), empty.copy()) for page in span.pages]
        if op.supply != Supply.NOTHING:
            self.store(op, pages, positions, supplied[:, :kv_heads], supplied[:, -kv_heads:])
        history = np.concatenate(pages)[: positions[-1] + 1]
        keys, values = np.repeat(history, op.heads // kv_heads, axis=2).transpose(1, 2, 0, 3)

        def scores_from(positions):
            return op.scale * self.rotate(op, queries, positions).swapaxes(0, 1) @ keys.swapaxes(1, 2)

        scores = (
            np.where(is_kept, scores_from(positions - evicted[:, 0]), scores_from(positions))
            if window
            else scores_from(positions)
        )
        if op.score_cap:
            scores = op.score_cap * np.tanh(scores / op.score_cap)
        distances = positions[:, None] - np.arange(len(history)) - is_kept * evicted
        is_evicted = ~is_kept & (np.arange(len(history)) < is_kept.sum() + evicted)
        scores[:, is_evicted | (distances < 0) | (distances >= (op.window or np.inf))] = -np.inf
        sinks = np.broadcast_to(self.vector(op.sinks)[:, None, None] if op.sinks else -np.inf, (op.heads, len(x), 1))
        result = (softmax(np.concatenate([scores, sinks], axis=-1))[..., :-1] @ values).swapaxes(0, 1)
        if op.exclusive:
            own = np.repeat(supplied[:, kv_heads:], op.heads // kv_heads, axis=1)
            result -= own * (result * own).sum(-1, keepdims=True) / np.maximum((own**2).sum(-1, keepdims=True), 1e-6)
        return (result / (1 + np.exp(-gates))).reshape(len(x), -1)

    def route(self, op, x):
        """Indexes are held as numbers here, where a back end holds their int32 bits."""
        logits = self.product(op.router, self.normalize(op.norm, x)) + (self.vector(op.bias) if op.bias else 0)
        scores = SCORINGS[op.scoring](logits)
        merits = scores + (self.vector(op.selection_bias) if op.selection_bias else 0)
        groups = merits.reshape(len(x), op.groups, -1)
        standing = np.argsort(-np.sort(groups)[..., -op.judged_by :].sum(axis=-1), kind="stable").argsort()
        merits = np.where(standing[..., None] < op.used_groups, groups, -np.inf).reshape(merits.shape)
        chosen = np.argsort(-merits, axis=1, kind="stable")[:, : op.used]
        if op.table:
            tokens = np.array([token for span in self.spans for token in span.tokens])
            table = np.frombuffer(op.table.values, np.int32).reshape(-1, op.used)
            chosen = table[self.select(op, tokens) if op.input.outputs_only else tokens]
        chosen = np.sort(chosen, axis=1)
        shares = np.take_along_axis(scores, chosen, axis=1)
        return np.hstack([chosen, shares / shares.sum(axis=1, keepdims=True) if op.normalize else shares])

    def experts(self, op, x):
        x = self.normalize(op.norm, x)
        chosen, shares = np.hsplit(self.buffers[op.routing], 2)
        result = np.zeros((len(x), op.output.width)) if op.replace else self.buffers[op.output].copy()
        for expert in np.unique(chosen).astype(int):
            rows, slots = np.nonzero(chosen == expert)
            gate, up = (self.projection(op, *part, x[rows], expert) for part in enumerate([op.gate, op.up]))
            down = self.projection(op, 2, op.down, apply_gate(op.activation, op.limit, gate, up), expert)
            np.add.at(result, rows, op.scale * shares[rows, slots, None] * down)
        return result
