"""Programs of one recurrent operation, each with its results for a whole sequence, in double precision."""

import numpy as np

from noria.engine.program import Buffer, DecayingSum, DeltaRule, FixedState, HeadColumns, Norm


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def convolve(rows, taps):
    """Rows are [position, head, channel] and taps [head, age, channel]."""
    padded = np.concatenate([np.zeros((taps.shape[1] - 1, *rows.shape[1:])), rows])
    summed = sum(taps[:, tap] * padded[tap : tap + len(rows)] for tap in range(taps.shape[1]))
    return summed * sigmoid(summed)


def unit(x):
    return x / np.sqrt(np.sum(x**2, axis=-1, keepdims=True) + 1e-6)


def delta_rule(sketch, n_tokens, key_heads=2, members=2, key_size=16, value_size=16, n_taps=4, **flags):
    """Returns the program, and a function from tokens to its results."""
    random, heads, per_channel = sketch.random, key_heads * members, flags.get("per_channel", False)
    gated = (key_heads, key_size) if per_channel else (heads, 1)
    shapes = {"queries": (key_heads, key_size), "keys": (key_heads, key_size), "values": (heads, value_size)}
    shapes |= {"erases": gated, "writes": (heads, value_size if per_channel else 1), "decays": gated}
    shapes |= {"gates": (heads, value_size)}
    tables = {name: random.normal(size=(n_tokens, *shape)).astype(np.float32) for name, shape in shapes.items()}
    taps = {name: random.normal(size=(shapes[name][0], n_taps, shapes[name][1])) for name in list(shapes)[:3]}
    rates, biases = -np.exp(random.uniform(-5, 2, gated)), random.normal(size=gated)
    norm_weight = random.uniform(0.5, 1.5, value_size)
    key_of = np.arange(heads) % key_heads if flags.get("tiled") else np.arange(heads) // members

    columns, width = {}, 0
    for name, (count, size) in shapes.items():
        strides = (size, key_heads * size) if flags.get("tiled") else (members * size, size)
        columns[name] = HeadColumns(width, *((size, 0) if count == key_heads else strides))
        width += count * size
    rows = np.hstack([table.reshape(n_tokens, -1) for table in tables.values()])
    first, *more = map(sketch.feed, np.hsplit(rows, [columns["erases"].first, columns["decays"].first]))
    sketch.add(
        DeltaRule(
            input=first,
            more_inputs=tuple(more),
            output=Buffer("mixed", heads * value_size),
            fixed_state=FixedState("matrices", heads * key_size * value_size, columns["gates"].first, n_taps - 1),
            key_heads=key_heads,
            members=members,
            key_size=key_size,
            value_size=value_size,
            query_taps=sketch.exact(taps["queries"].ravel()),
            key_taps=sketch.exact(taps["keys"].ravel()),
            value_taps=sketch.exact(taps["values"].ravel()),
            rates=sketch.exact(rates.ravel()),
            decay_biases=sketch.exact(biases.ravel()),
            norm=Norm(sketch.exact(norm_weight), 1e-6),
            **columns,
            **flags,
        )
    )

    def results(tokens):
        x = {name: table[list(tokens)].astype(np.float64) for name, table in tables.items()}
        q, k, v = (convolve(x[name], values) for name, values in taps.items())
        q, k = unit(q)[:, key_of] / np.sqrt(key_size), unit(k)[:, key_of]
        own = key_of if per_channel else np.arange(heads)
        decays, erases = np.exp(rates * np.logaddexp(0, x["decays"] + biases))[:, own], sigmoid(x["erases"])[:, own]
        state, out = np.zeros((heads, key_size, value_size)), np.empty_like(v)
        for t in range(len(v)):
            state *= decays[t][..., None]
            change = sigmoid(x["writes"][t]) * v[t] - np.einsum("hkv,hk->hv", state, erases[t] * k[t])
            state += k[t][:, :, None] * change[:, None, :]
            out[t] = np.einsum("hkv,hk->hv", state, q[t])
        out *= norm_weight / np.sqrt(np.mean(out**2, axis=-1, keepdims=True) + 1e-6)
        return (out * sigmoid(x["gates"]) * (x["gates"] if flags.get("silu_gate") else 1)).reshape(len(v), -1)

    return sketch.program(), results


def decaying_sum(sketch, n_tokens, width=75):
    table, decays = sketch.random.normal(size=(n_tokens, 3 * width)), sketch.random.uniform(0.1, 1, width)
    state = FixedState("sums", width, 2 * width)
    sketch.add(
        DecayingSum(
            input=sketch.feed(table), output=Buffer("mixed", width), fixed_state=state, decays=sketch.exact(decays)
        )
    )

    def results(tokens):
        k, v, r = np.hsplit(table[list(tokens)], 3)
        ages = np.subtract.outer(np.arange(len(k)), np.arange(len(k)))[..., None]
        return sigmoid(r) * np.sum((ages >= 0) * decays ** np.abs(ages) * k * v, axis=1)

    return sketch.program(), results
