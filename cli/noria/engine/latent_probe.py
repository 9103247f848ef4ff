"""A small program over seeded weights with every operation that DeepSeek V4 adds, for checking a back end."""

from dataclasses import replace

from noria.engine.latent_ops import Entries, Grouped, Index, Latent, Store, Streams
from noria.engine.program import Buffer, Embed, Experts, FixedState, Gate, Op, Program, Route, Scoring, Select
from noria.engine.synthetic import RandomWeights, rope_frequencies


def latent_probe(weights: RandomWeights) -> Program:
    """Routing and indexing read tables, so that little rounding comes before their choices."""
    size, heads, ratio, n_streams = 32, 2, 4, 2
    n_tokens = width = n_streams * size  # the streams are the logits
    frequencies, ops = rope_frequencies(16), list[Op]()

    def emit(op: Op) -> Buffer:
        ops.append(op)
        return op.output

    def table(name: str, columns: int) -> Buffer:
        return emit(Embed(output=Buffer(name, columns), table=weights.matrix("F32", columns, n_tokens, spread=1)))

    entries, queries = Entries.of("entries", size, ratio), table("queries", heads * size)
    key = Store(
        input=table("keys", size), output=Buffer("key", size), norm=weights.norm(size), rope_frequencies=frequencies
    )
    pool, biases = FixedState("pool", 0, 4 * size, 2 * ratio - 1), weights.bias(2 * ratio * size)
    emit(replace(key, input=table("pooled", 4 * size), state=entries, fixed_state=pool, gate_biases=biases))
    index = Index(
        input=queries,
        output=Buffer("chosen", 2),
        state=entries,
        head_weights=table("head_weights", heads),
        rope_frequencies=frequencies,
    )
    latent = Latent(
        input=queries,
        output=Buffer("mixed", heads * size),
        heads=heads,
        state=entries,
        chosen=emit(index),
        recent=emit(key),
        fixed_state=FixedState("window", 0, size, 2),
        sinks=weights.bias(heads),
        rope_frequencies=frequencies,
        scale=size**-0.5,
    )
    update = emit(
        Grouped(
            input=emit(latent), output=Buffer("update", size), stack=weights.matrix("F32", size, size // heads, heads)
        )
    )
    route = Route(
        input=queries,
        output=Buffer("routing", 4),
        router=weights.matrix("F32", queries.width, 6),
        selection_bias=weights.bias(6),
        used=2,
        scoring=Scoring.SQRT_SOFTPLUS,
        normalize=True,
        groups=3,
        used_groups=2,
        judged_by=2,
    )
    gate, up, down = (weights.matrix("F32", size, size, 6) for _ in range(3))
    emit(
        Experts(
            input=update, output=update, routing=emit(route), gate=gate, up=up, down=down, activation=Gate.SILU, limit=1
        )
    )
    n_mixes = n_streams * (2 + n_streams)
    spread = Streams(
        input=update,
        output=table("streams", width),
        count=n_streams,
        mixes=table("mixes", n_mixes),
        bases=weights.bias(n_mixes),
        scales=weights.bias(3),
        rounds=3,
    )
    emit(Select(input=emit(spread), output=Buffer("logits", width, outputs_only=True)))
    return Program([weights.path], ops)
