"""Gemma 4: Gemma 3 with normalised values and, by size, experts beside the feed-forward block, an embedding for each
layer, and last layers that attend to the keys and values of earlier ones."""

from noria.engine.program import Blend, Buffer, Curve, Embed, Gate, Matmul, Norm, RopeStyle, Split, State, Weight
from noria.models.blocks import TOKEN_TABLE, Decoder
from noria.models.family import Family
from noria.models.gemma3 import BRANCH, PERIODS, SHARED_DEFAULTS, add_branch, capped_head
from noria.models.heads import Alternation
from noria.models.mixture import mixture


def build(model: Decoder) -> None:
    source, n_layers = model.source, model.source.count("block_count")
    layers = Alternation(source, model.rope_style, PERIODS["gemma4"], own_rope=True)
    own_layers = n_layers - source.count("attention.shared_kv_layers", 0, least=0, most=n_layers - 1)
    input_size = source.count("embedding_length_per_layer_input", 0, least=0)
    model.embed(scale=model.width**0.5)
    inputs = _embed_for_layers(model, input_size, n_layers) if input_size else None
    states: dict[int, State] = {}  # the latest with each window
    for layer in model.layers():
        heads, shared = layers.heads(layer), None
        model.is_last_layer |= layer == own_layers - 1  # later ones only read what other rows have stored
        if layer >= own_layers:
            shared = states.get(heads.window)
            if not shared or shared.heads != heads.keys:
                source.fail(f"layer {layer} has no earlier layer of its kind to share keys and values with")
            source.leave_unused(rf"blk\.{layer}\.attn_(k|v|k_norm)\.weight")
        alike = not source.has(model.name("attn_v.weight"))
        states[heads.window] = model.attention(
            heads, head_norms=True, value_norm=True, scale=1.0, keys_as_values=alike, shared=shared, into=BRANCH
        )
        add_branch(model, "post_attention_norm")
        model.feed_forward(Gate.GELU, into=BRANCH)
        if model.has_experts:
            _add_experts(model)
        [scale] = source.values(name, 1) if source.has(name := model.name("layer_output_scale.weight")) else [1.0]
        add_branch(model, "post_ffw_norm", 1.0 if inputs else scale)
        if inputs:
            inputs = model.select(inputs) if model.outputs_only != inputs.outputs_only else inputs
            _gate_layer_input(model, inputs, input_size)
            add_branch(model, "post_norm", scale)
    capped_head(model)


def _add_experts(model: Decoder) -> None:
    def router_norm(layer: int) -> Norm:
        values = model.source.values(name := f"blk.{layer}.ffn_gate_inp.scale", model.width)
        return Norm(Weight.vector(name, (value * model.width**-0.5 for value in values)), model.epsilon)

    branch, mixed = model.buffer(BRANCH, model.width), model.buffer("mixed", model.width)
    model.emit(Blend(input=branch, output=branch, norm=model.norm(model.name("post_ffw_norm_1"), model.width)))
    mixture(model, activation=Gate.GELU, norm="pre_ffw_norm_2", router_norm=router_norm, target=mixed)
    model.emit(Blend(input=mixed, output=branch, norm=model.norm(model.name("post_ffw_norm_2"), model.width), keep=1.0))


def _embed_for_layers(model: Decoder, size: int, n_layers: int) -> Buffer:
    """Every layer's input, side by side: the scaled sum of a row of a table and a projection of the embedding."""
    source, width = model.source, size * n_layers
    inputs, projected = model.buffer("layer_inputs", width), model.buffer("projected", width)
    table = source.matrix("per_layer_token_embd.weight", width, source.shape(TOKEN_TABLE)[1])
    projection = source.matrix("per_layer_model_proj.weight", model.width, width)
    model.emit(Embed(output=inputs, table=table, scale=(size / 2) ** 0.5, split=Split.VOCABULARY))
    model.emit(Matmul(input=model.hidden, output=projected, weights=(projection,), scale=model.width**-0.5))
    norm = model.norm("per_layer_proj_norm", size)
    return model.emit(Blend(input=projected, output=inputs, norm=norm, scale=0.5**0.5, keep=1.0))


def _gate_layer_input(model: Decoder, inputs: Buffer, size: int) -> None:
    gate = model.emit(model.matmul(model.hidden, model.buffer("layer_gate", size), {"inp_gate": size}))
    model.emit(Blend(input=gate, output=gate, curve=Curve.GELU, factors=inputs, first_factor=model.layer * size))
    model.emit(model.matmul(gate, model.buffer(BRANCH, model.width), {"proj": model.width}))


DEFAULTS = SHARED_DEFAULTS | {"sliding_window": 512, "global_head_dim": 512, "hidden_size_per_layer_input": 256}
GEMMA4 = Family("gemma4", build, RopeStyle.HALVES, {"gemma4": DEFAULTS, "gemma4_text": DEFAULTS}, converter="gemma4")
