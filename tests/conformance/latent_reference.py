"""The operations of latent attention and hyper-connections, in the manner of reference.py."""

import numpy as np

from conformance.reference import Reference, softmax


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


class LatentReference(Reference):
    """A sequence is known by its first page."""

    def each_row(self):
        return [(span.pages[0], span.position + row) for span in self.spans for row in range(len(span.tokens))]

    def history(self, state, sequence):
        return self.pages.setdefault((state, sequence), {})

    def transform(self, op, norm, vectors, position):
        vectors = vectors.copy()
        if norm:
            vectors[..., : norm.weight.columns] = self.normalize(norm, vectors[..., : norm.weight.columns])
        return self.turn_end(op, vectors, position, getattr(op, "rope_magnitude", 1))

    def turn_end(self, op, vectors, position, magnitude):
        angles = position * self.vector(op.rope_frequencies)
        start, end = np.split(vectors, [-2 * len(angles)], axis=-1)
        turned = np.ascontiguousarray(end).view(complex) * np.exp(1j * angles) * magnitude
        return np.concatenate([start, turned.view(float)], axis=-1)

    def grouped(self, op, x):
        stack = op.stack
        groups = enumerate(np.hsplit(x, stack.experts))
        parts = [(op.scale * self.product(stack, g[:, : stack.columns], i), g[:, stack.columns :]) for i, g in groups]
        return np.hstack([part for pair in parts for part in pair])

    def pool(self, op, rows, last):
        size, ratio = op.output.width, op.state.ratio
        positions = range(max(last - op.fixed_state.tail, 0), last + 1)
        values, gates = np.hsplit(np.array([rows[position] for position in positions]), 2)
        gates = gates + self.vector(op.gate_biases).reshape(ratio, -1)[np.array(positions) % ratio]
        values, gates = (np.vstack([both[:-ratio, :size], both[-ratio:, -size:]]) for both in (values, gates))
        return (softmax(gates.T) * values.T).sum(axis=1)

    def store(self, op, x):
        ratio, result = op.state.ratio if op.state else 1, np.zeros((len(x), op.output.width))
        for row, (sequence, position) in enumerate(self.each_row()):
            if op.fixed_state:
                self.history(op.fixed_state, sequence)[position] = x[row]
            if (position + 1) % ratio == 0:
                entry = self.pool(op, self.history(op.fixed_state, sequence), position) if op.fixed_state else x[row]
                result[row] = self.transform(op, op.norm, entry, position + 1 - ratio)
                self.history(op.state, sequence)[position // ratio] = result[row].astype(np.float16)
        return result

    def visible(self, op, sequence, position):
        count = (position + 1) // op.state.ratio if op.state else 0
        return [self.history(op.state, sequence)[index] for index in range(count)]

    def index(self, op, x):
        """Indexes are held as numbers here. `margins` says how clear each row's choice was."""
        wanted, self.margins = op.output.width, np.full(len(x), np.inf)
        result = np.tile(np.arange(wanted), (len(x), 1))
        for row, (sequence, position) in enumerate(self.each_row()):
            if len(entries := self.visible(op, sequence, position)) > wanted:
                queries = self.transform(op, None, x[row].reshape(-1, op.state.head_size), position)
                merits = self.buffers[op.head_weights][row] @ np.maximum(queries @ np.array(entries, float).T, 0)
                order = np.argsort(-merits, kind="stable")
                result[row], self.margins[row] = (
                    np.sort(order[:wanted]),
                    merits[order[wanted - 1]] - merits[order[wanted]],
                )
        return result

    def latent(self, op, x):
        result, value_size = [], op.output.width // op.heads
        for row, (sequence, position) in enumerate(self.each_row()):
            keys = self.visible(op, sequence, position)
            if op.chosen:
                keys = [keys[index] for index in self.buffers[op.chosen][row][: len(keys)]]
            if op.recent:
                window = self.history(op.fixed_state, sequence)
                window[position] = self.buffers[op.recent][row]
                keys += [window[at] for at in range(max(position - op.fixed_state.tail, 0), position + 1)]
            keys = np.array(keys, float)
            scores = op.scale * self.transform(op, op.query_norm, x[row].reshape(op.heads, -1), position) @ keys.T
            sinks = self.vector(op.sinks) if op.sinks else np.full(op.heads, -np.inf)
            mixed = softmax(np.column_stack([scores, sinks]))[:, :-1] @ keys[:, :value_size]
            result.append(self.turn_end(op, mixed, -position, 1) if value_size == keys.shape[1] else mixed)
        return np.reshape(result, (len(x), -1))

    def streams(self, op, x):
        n = op.count
        if not op.mixes:
            return np.tile(x, n)
        scales = np.repeat(self.vector(op.scales), [n, n, n * n][: op.scales.columns])
        mixes = scales * self.buffers[op.mixes] + self.vector(op.bases)
        if op.collapse:
            return np.einsum("ri,riw->rw", sigmoid(mixes[:, :n]) + op.epsilon, x.reshape(len(x), n, -1))
        carried = softmax(mixes[:, 2 * n :].reshape(-1, n, n)) + op.epsilon
        for turn in range(2 * op.rounds - 1):
            carried /= carried.sum(axis=1 + turn % 2, keepdims=True) + op.epsilon
        kept = np.einsum("rij,riw->rjw", carried, self.buffers[op.output].reshape(len(x), n, -1))
        return (kept + 2 * sigmoid(mixes[:, n : 2 * n, None]) * x[:, None]).reshape(len(x), -1)
