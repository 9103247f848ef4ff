"""A mixture of experts, with whichever biases, groups and shared expert the file has."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from noria.engine.binding import lib
from noria.engine.program import Buffer, Experts, Gate, Norm, Route, Scoring, Split, Weight
from noria.models.blocks import Decoder

# GGUF's expert_gating_func. 3 is a softmax over the chosen alone, which is a normalised softmax.
_SCORINGS = {1: Scoring.SOFTMAX, 2: Scoring.SIGMOID, 3: Scoring.SOFTMAX, 4: Scoring.SQRT_SOFTPLUS}


@dataclass(frozen=True)
class Routing:
    """What a family's routers do where the metadata does not say."""

    scorings: tuple[Scoring, ...] = (Scoring.SOFTMAX,)  # the first is the default
    normalize: bool = True
    hashed_layers: int = 0  # the first layers, whose experts follow from the token


USUAL_ROUTING = Routing()


def mixture(
    model: Decoder,
    routing: Routing = USUAL_ROUTING,
    *,
    activation: Gate = Gate.SILU,
    limit: float = 0.0,
    norm: str = "ffn_norm",
    router_norm: Callable[[int], Norm] | None = None,
    target: Buffer | None = None,
) -> None:
    """Adds to `hidden`, or overwrites `target`. `router_norm` gives a layer's, where it is not the experts' own."""
    source, output = model.source, target or model.hidden

    def route(name: str, layer: int) -> Buffer:
        own_norm = router_norm(layer) if router_norm else model.norm(f"blk.{layer}.{norm}", model.width)
        return _route(model, routing, name, layer, own_norm)

    # The routed experts change `hidden`, so the shared one reads it first.
    has_shared = source.has(model.name("ffn_up_shexp.weight"))
    shared = _begin_shared(model, norm, activation, limit) if has_shared else None
    shared_gate = _shared_gate(model, norm) if has_shared else None
    following = model.layer + 1
    guesses = model.lookahead and following < model.n_layers and source.has(f"blk.{following}.ffn_gate_inp.weight")
    own = route("routing", model.layer)
    lookahead = route("lookahead", following) if guesses else None
    gate, up, down = _stacks(model)
    model.emit(
        Experts(
            input=model.hidden,
            output=output,
            norm=model.norm(model.name(norm), model.width),
            routing=own,
            lookahead=lookahead,
            gate=gate,
            up=up,
            down=down,
            biases=_biases(model, {"gate": gate, "up": up, "down": down}),
            activation=activation,
            limit=limit,
            scale=model.residual_scale * source.number("expert_weights_scale", 1.0),
            replace=output is not model.hidden,
            split=Split.EXPERTS,
        )
    )
    if shared:
        matmul = model.matmul(shared, output, {"ffn_down_shexp": model.width})
        model.emit(
            replace(matmul, scale=model.residual_scale, routing=shared_gate, accumulate=True, split=Split.INPUTS)
        )


def leading_dense_layers(model: Decoder) -> int:
    return model.source.count("leading_dense_block_count", 0, least=0)


def _expert_size(model: Decoder) -> int:
    """Mixtral and Granite give it as the feed-forward length; early Qwen3 files do not give it."""
    source, key = model.source, "expert_feed_forward_length"
    return source.count(key) if source.setting(key, 0) != 0 else source.shape(model.name("ffn_down_exps.weight"))[0]


def _stacks(model: Decoder) -> tuple[Weight, Weight, Weight]:
    source, count, size = model.source, model.source.count("expert_count"), _expert_size(model)
    if source.has(name := model.name("ffn_gate_up_exps.weight")):
        both = source.matrix(name, model.width, 2 * size, count)
        gate = replace(both, rows=size, size=both.size // 2, expert_stride=both.size // count)
        up = replace(gate, offset=gate.offset + gate.expert_stride // 2)
    else:
        gate, up = (
            source.matrix(model.name(f"ffn_{part}_exps.weight"), model.width, size, count) for part in ("gate", "up")
        )
    return gate, up, source.matrix(model.name("ffn_down_exps.weight"), size, model.width, count)


def _biases(model: Decoder, stacks: dict[str, Weight]) -> tuple[Weight | None, ...]:
    def bias(part: str, stack: Weight) -> Weight | None:
        if not model.source.has(name := model.name(f"ffn_{part}_exps.bias")):
            return None
        return model.source.as_vector(name, stack.rows, stack.experts)

    biases = tuple(bias(*item) for item in stacks.items())
    return biases if any(biases) else ()


def _begin_shared(model: Decoder, norm: str, activation: Gate, limit: float) -> Buffer:
    source, key = model.source, "expert_shared_feed_forward_length"
    size = (
        source.count(key)
        if source.setting(key, 0) != 0
        else source.count("expert_shared_count", 1) * _expert_size(model)
    )
    matmul = model.matmul(model.hidden, model.buffer("shared", size), {"ffn_gate_shexp": size, "ffn_up_shexp": size})
    own_norm = model.norm(model.name(norm), model.width)
    return model.emit(replace(matmul, norm=own_norm, gate=activation, limit=limit, split=Split.OUTPUTS))


def _shared_gate(model: Decoder, norm: str) -> Buffer | None:
    """Qwen weighs its shared expert by a sigmoid, which is a routing to that one expert."""
    if not model.source.has(name := model.name("ffn_gate_inp_shexp.weight")):
        return None
    route = Route(
        input=model.hidden,
        output=model.buffer("shared_gate", 2),
        norm=model.norm(model.name(norm), model.width),
        router=model.source.matrix(name, model.width, 1),
        used=1,
        scoring=Scoring.SIGMOID,
        normalize=False,
    )
    return model.emit(route)


def _route(model: Decoder, routing: Routing, target: str, layer: int, norm: Norm) -> Buffer:
    source, prefix = model.source, f"blk.{layer}."
    count = source.count("expert_count")
    used = source.count("expert_used_count", most=min(count, lib.NORIA_MAX_USED_EXPERTS))
    scoring = routing.scorings[0]
    if source.setting("expert_gating_func", 0) != 0:
        allowed = {code: kind for code, kind in _SCORINGS.items() if kind in routing.scorings}
        if source.count("expert_gating_func") not in allowed:
            source.refuse(
                "expert_gating_func", " or ".join(f"{n} ({kind.name.lower()})" for n, kind in allowed.items())
            )
        scoring = allowed[source.count("expert_gating_func")]

    def optional(name: str) -> Weight | None:
        return source.vector(prefix + name, count) if source.has(prefix + name) else None

    route = Route(
        input=model.hidden,
        output=model.buffer(target, 2 * used),
        norm=norm,
        router=source.matrix(prefix + "ffn_gate_inp.weight", model.width, count),
        bias=optional("ffn_gate_inp.bias"),
        selection_bias=optional("exp_probs_b.bias"),
        used=used,
        scoring=scoring,
        normalize=bool(source.setting("expert_weights_norm", routing.normalize)),
    )
    if layer < routing.hashed_layers:
        tokens = source.shape("token_embd.weight")[1]
        route = replace(route, table=source.indexes(prefix + "ffn_gate_tid2eid.weight", used, tokens, below=count))
    elif source.setting("expert_group_count", 0) not in (0, 1):
        groups = source.count("expert_group_count", most=lib.NORIA_MAX_EXPERT_GROUPS)
        # DeepSeek V2 judges a group by its best expert; V3, which brought the sigmoid, by its best two.
        judged_by = 1 if scoring is Scoring.SOFTMAX or groups == count else 2
        used_groups = source.count("expert_group_used_count", most=groups)
        route = replace(route, groups=groups, used_groups=used_groups, judged_by=judged_by)
    return model.emit(route)
