"""Surjo, FWKV and two-pass decoding, which have no public reference: plain forward passes from their formulas.

They read the checkpoint's own tensors, in double precision, and share nothing with Noria.
"""

import math
from functools import partial

import numpy as np

from families import VOCABULARY, Case

WIDTH, INNER, HEADS, KV_HEADS, HEAD_SIZE, EPSILON, THETA = 64, 96, 4, 2, 32, 1e-5, 1000.0


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def silu(x):
    return x * sigmoid(x)


def rms(x):
    return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + EPSILON)


def under(weights, prefix):
    return {name.removeprefix(prefix): w.astype(np.float64) for name, w in weights.items() if name.startswith(prefix)}


def prefixed(prefix, shapes):
    return {prefix + name: shape for name, shape in shapes.items()}


def rotate(x, neighbours):
    half = HEAD_SIZE // 2
    first, second = (np.s_[..., ::2], np.s_[..., 1::2]) if neighbours else (np.s_[..., :half], np.s_[..., half:])
    angles = np.arange(len(x))[:, None, None] * THETA ** (-np.arange(half) / half)
    out = np.empty_like(x)
    out[first] = x[first] * np.cos(angles) - x[second] * np.sin(angles)
    out[second] = x[first] * np.sin(angles) + x[second] * np.cos(angles)
    return out


def attention(w, x, exclusive=False, neighbours=False):
    q, k, v = ((x @ w[f"{part}_proj.weight"].T).reshape(len(x), -1, HEAD_SIZE) for part in "qkv")
    if "q_norm.weight" in w:
        q, k = rms(q) * w["q_norm.weight"], rms(k) * w["k_norm.weight"]
    k, v = (np.repeat(part, HEADS // KV_HEADS, axis=1) for part in (k, v))
    scores = np.einsum("thd,shd->hts", rotate(q, neighbours), rotate(k, neighbours)) / math.sqrt(HEAD_SIZE)
    shares = np.tril(np.exp(scores - scores.max(axis=-1, keepdims=True)))
    y = np.einsum("hts,shd->thd", shares / shares.sum(axis=-1, keepdims=True), v)
    if exclusive:
        y -= np.sum(y * v, axis=-1, keepdims=True) / np.maximum(np.sum(v * v, axis=-1, keepdims=True), 1e-6) * v
    return y.reshape(len(x), -1) @ w["o_proj.weight"].T


def block(weights, layer, h, mixer):
    w = under(weights, f"model.layers.{layer}.")
    h = h + mixer(under(w, "self_attn."), rms(h) * w["input_layernorm.weight"])
    u = rms(h) * w["post_attention_layernorm.weight"]
    return h + (silu(u @ w["mlp.gate_proj.weight"].T) * (u @ w["mlp.up_proj.weight"].T)) @ w["mlp.down_proj.weight"].T


def head(weights, h):
    return (rms(h) * weights["model.norm.weight"]) @ weights.get(
        "lm_head.weight", weights["model.embed_tokens.weight"]
    ).T


def decoder_shapes(mixers):
    shapes = {"model.embed_tokens.weight": (VOCABULARY, WIDTH), "model.norm.weight": (WIDTH,)}
    own = {f"{norm}_layernorm.weight": (WIDTH,) for norm in ("input", "post_attention")}
    own |= {
        "mlp.gate_proj.weight": (INNER, WIDTH),
        "mlp.up_proj.weight": (INNER, WIDTH),
        "mlp.down_proj.weight": (WIDTH, INNER),
    }
    for layer, mixer in enumerate(mixers):
        shapes |= prefixed(f"model.layers.{layer}.", own | prefixed("self_attn.", mixer))
    return shapes


ATTENTION_SHAPES = {f"{part}_proj.weight": (KV_HEADS * HEAD_SIZE, WIDTH) for part in "kv"}
ATTENTION_SHAPES |= {"q_proj.weight": (HEADS * HEAD_SIZE, WIDTH), "o_proj.weight": (WIDTH, HEADS * HEAD_SIZE)}
DECODER_CONFIG = {
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_SIZE,
    "rms_norm_eps": EPSILON,
    "rope_theta": THETA,
}

# ---- Surjo ----

KEY_HEADS, VALUE_HEADS, KEY_SIZE, VALUE_SIZE, TAPS, LOOPS = 2, 4, 16, 32, 3, 3
KEYS, VALUES = KEY_HEADS * KEY_SIZE, VALUE_HEADS * VALUE_SIZE
RECURS = [False, True, True, False, False]  # the prelude, three looped layers and the coda


def gdn2(w, x, silu_gate):
    def convolved(part):
        rows, taps = np.pad(x @ w[f"{part}_proj.weight"].T, ((TAPS - 1, 0), (0, 0))), w[f"{part}_conv1d.weight"][:, 0]
        return silu(sum(taps[:, j] * rows[j : j + len(x)] for j in range(TAPS)))

    def by_key_head(values):
        return np.repeat(values.reshape(len(x), KEY_HEADS, KEY_SIZE), VALUE_HEADS // KEY_HEADS, axis=1)

    q, k = (by_key_head(convolved(part)) for part in "qk")
    q, k = (part / np.sqrt(np.sum(part**2, axis=-1, keepdims=True) + 1e-6) for part in (q, k))
    steps = np.logaddexp(0, x @ w["f_proj.0.weight"].T @ w["f_proj.1.weight"].T + w["dt_bias"])
    alpha = by_key_head(np.exp(-np.repeat(np.exp(w["A_log"]), KEY_SIZE) * steps))
    erase = by_key_head(sigmoid(x @ w["b_proj.weight"].T))
    written = (sigmoid(x @ w["w_proj.weight"].T) * convolved("v")).reshape(len(x), VALUE_HEADS, VALUE_SIZE)
    out = np.empty_like(written)
    for j in range(VALUE_HEADS):
        state = np.zeros((KEY_SIZE, VALUE_SIZE))
        for t in range(len(x)):
            state = alpha[t, j][:, None] * state
            state = state + np.outer(k[t, j], written[t, j] - state.T @ (erase[t, j] * k[t, j]))
            out[t, j] = state.T @ q[t, j] / math.sqrt(KEY_SIZE)
    gate = x @ w["g_proj.0.weight"].T @ w["g_proj.1.weight"].T + w["g_proj.1.bias"]
    return ((rms(out) * w["o_norm.weight"]).reshape(len(x), -1) * (silu if silu_gate else sigmoid)(gate)) @ w[
        "o_proj.weight"
    ].T


def surjo(weights, tokens, passes=LOOPS, silu_gate=False, reinject=False, neighbours=False):
    mixers = partial(attention, exclusive=True, neighbours=neighbours), partial(gdn2, silu_gate=silu_gate)
    h = prelude = block(weights, 0, weights["model.embed_tokens.weight"][tokens].astype(np.float64), mixers[0])
    for index in range(passes):
        h = h + prelude if reinject and index else h
        for layer in 1, 2, 3:
            h = block(weights, layer, h, mixers[RECURS[layer]])
    return head(weights, block(weights, 4, h, mixers[0]))


GDN2_SHAPES = {
    **{f"{part}_proj.weight": (KEYS, WIDTH) for part in "qkb"},
    **{f"{part}_proj.weight": (VALUES, WIDTH) for part in "vw"},
    **{f"{part}_conv1d.weight": (VALUES if part == "v" else KEYS, 1, TAPS) for part in "qkv"},
    **{f"{part}_proj.0.weight": (VALUE_SIZE, WIDTH) for part in "fg"},
    "f_proj.1.weight": (KEYS, VALUE_SIZE),
    "g_proj.1.weight": (VALUES, VALUE_SIZE),
    "g_proj.1.bias": (VALUES,),
    "A_log": (KEY_HEADS,),
    "dt_bias": (KEYS,),
    "o_norm.weight": (VALUE_SIZE,),
    "o_proj.weight": (WIDTH, VALUES),
}
XSA_SHAPES = ATTENTION_SHAPES | {f"{part}_norm.weight": (HEAD_SIZE,) for part in "qk"}
SURJO = Case(
    DECODER_CONFIG
    | {"model_type": "surjo", "num_hidden_layers": len(RECURS), "tie_word_embeddings": False}
    | {"prelude_layers": 1, "recurrent_layers": 3, "coda_layers": 1, "num_groups": 1, "gdn_per_xsa": 2}
    | {"gdn_num_v_heads": VALUE_HEADS, "gdn_key_dim": KEY_SIZE, "gdn_value_dim": VALUE_SIZE}
    | {"gdn_conv_kernel_size": TAPS, "recurrent_passes": LOOPS}
    | {"layer_types": ["linear_attention" if recurs else "full_attention" for recurs in RECURS]},
    adjust=lambda name, values: 4 * values - 3 if name.endswith("A_log") else values,
    shapes=decoder_shapes(GDN2_SHAPES if recurs else XSA_SHAPES for recurs in RECURS)
    | {"lm_head.weight": (VOCABULARY, WIDTH)},
    forward=surjo,
    conversion={"force": True},
)

# ---- FWKV ----

NARROW, FWKV_LAYERS, FLOOR = 32, 3, 0.3


def fwkv(weights, tokens, norm_after_residual=False):
    def layer_norm(w, name, x):
        return rms(x - x.mean(axis=-1, keepdims=True)) * w[f"{name}.weight"] + w[f"{name}.bias"]

    def mix(w, u):
        k, v, r = (u @ w[f"mix.proj_{part}.weight"].T for part in "kvr")
        sums, decay = k * v, np.maximum(sigmoid(w["mix.w"]), FLOOR)
        for t in range(1, len(u)):
            sums[t] += decay * sums[t - 1]
        return (sigmoid(r) * sums) @ w["mix.proj_out.weight"].T

    def feed_forward(w, u):
        inner = u @ w["ffn.0.weight"].T
        return (inner * (1 + np.vectorize(math.erf)(inner / math.sqrt(2))) / 2) @ w["ffn.2.weight"].T

    weights = under(weights, "")
    table, projection = weights["embed.weight"], weights["widen.weight"]
    x = table[tokens] @ projection.T
    for layer in range(FWKV_LAYERS):
        w = under(weights, f"blocks.{layer}.")
        for part, norm in (mix, "norm1"), (feed_forward, "norm2"):
            x = layer_norm(w, norm, x + part(w, x)) if norm_after_residual else x + part(w, layer_norm(w, norm, x))
    return layer_norm(weights, "norm", x) @ projection @ table.T


def fwkv_shapes():
    own = {f"mix.proj_{part}.weight": (WIDTH, WIDTH) for part in ("k", "v", "r", "out")}
    own |= {"mix.w": (WIDTH,), "ffn.0.weight": (2 * WIDTH, WIDTH), "ffn.2.weight": (WIDTH, 2 * WIDTH)}
    own |= {f"norm{index}.{part}": (WIDTH,) for index in (1, 2) for part in ("weight", "bias")}
    shapes = {
        "embed.weight": (VOCABULARY, NARROW),
        "widen.weight": (WIDTH, NARROW),
        "norm.weight": (WIDTH,),
        "norm.bias": (WIDTH,),
    }
    return shapes | {f"blocks.{layer}.{name}": shape for layer in range(FWKV_LAYERS) for name, shape in own.items()}


FWKV = Case(
    {
        "model_type": "fwkv",
        "d_model": WIDTH,
        "d_emb": NARROW,
        "n_layers": FWKV_LAYERS,
        "ffn_mult": 2,
        "wkv_floor": FLOOR,
    },
    adjust=lambda name, values: 10 * values if name.endswith(".w") else values,
    shapes=fwkv_shapes(),
    forward=fwkv,
    conversion={"force": True},
)

# ---- Two passes ----

PASS_LAYERS, RANK = 3, 32


def two_pass(weights, tokens, passes=2, marked=True):
    """One pass without its mark is the base model. With it, it is what the second pass starts from."""
    h, firsts = weights["model.embed_tokens.weight"][tokens].astype(np.float64) + marked * weights["pass_embed"][0], []
    for layer in range(PASS_LAYERS):
        firsts.append(h := block(weights, layer, h, attention))
    if passes == 2:
        h = h + weights["pass_embed"][1]
        for layer, first in enumerate(firsts):
            w = under(weights, f"adapters.{layer}.")
            inner = silu(rms(h) @ w["from_second.weight"].T + rms(first) @ w["from_first.weight"].T)
            change = sigmoid(weights["layer_gates"][layer]) * (block(weights, layer, h, attention) - h)
            h = h + change + sigmoid(w["gate"]) * inner @ w["up.weight"].T
    return head(weights, h)


ADAPTER_SHAPES = {
    "from_first.weight": (RANK, WIDTH),
    "from_second.weight": (RANK, WIDTH),
    "up.weight": (WIDTH, RANK),
    "gate": (1,),
}
TWO_PASS = Case(
    DECODER_CONFIG
    | {"model_type": "two_pass", "num_hidden_layers": PASS_LAYERS, "adapter_rank": RANK, "tie_word_embeddings": True},
    adjust=lambda name, values: 4 * values if name.endswith(("gate", "gates")) else values,
    shapes=decoder_shapes([ATTENTION_SHAPES] * PASS_LAYERS)
    | {"pass_embed": (2, WIDTH), "layer_gates": (PASS_LAYERS,)}
    | {f"adapters.{layer}.{name}": shape for layer in range(PASS_LAYERS) for name, shape in ADAPTER_SHAPES.items()},
    forward=two_pass,
)

CASES = {"surjo": SURJO, "fwkv": FWKV, "two_pass": TWO_PASS}
