"""FWKV: each channel keeps a decaying sum of keys times values. The embedding is factorised and tied."""

from dataclasses import replace

from noria.engine.program import Blend, Buffer, Curve, DecayingSum, Embed, FixedState, Matmul, RopeStyle, Split, Weight
from noria.models.blocks import TOKEN_TABLE, Decoder
from noria.models.family import Family


def build(model: Decoder) -> None:
    source, width = model.source, model.width
    model.epsilon = source.number("attention.layer_norm_epsilon")
    norms_after = source.choice("norm_after_residual", [False, True])
    gelu = Curve.EXACT_GELU if source.choice("exact_gelu", [True, False]) else Curve.GELU
    narrow, size, tokens = (
        source.count("token_length"),
        source.count("feed_forward_length"),
        source.shape(TOKEN_TABLE)[1],
    )
    floor = source.setting("decay_floor")
    if type(floor) is not float or not 0 <= floor <= 1:
        source.refuse("decay_floor", "a number from 0 to 1")

    def layer_norm(name: str, output: Buffer) -> Buffer:
        norm, bias = model.norm(name, width), source.vector(f"{name}.bias", width)
        return model.emit(Blend(input=model.hidden, output=output, norm=norm, centred=True, bias=bias))

    def project(rows: Buffer, name: str, output: Buffer, split: Split | None = None) -> Buffer:
        weight = source.matrix(name, rows.width, output.width)
        return model.emit(Matmul(input=rows, output=output, weights=(weight,), split=split))

    def mix(rows: Buffer) -> None:
        parts = dict.fromkeys(["time_mix_key", "time_mix_value", "time_mix_receptance"], width)
        kvr = model.emit(replace(model.matmul(rows, model.buffer("kvr", 3 * width), parts), split=Split.OUTPUTS))
        name = model.name("time_mix_decay.weight")
        decays = Weight.vector(name, (max(decay, floor) for decay in source.sigmoids(name, width)))
        state = FixedState(model.name("sums"), width, 2 * width)
        mixed = model.emit(
            DecayingSum(
                input=kvr, output=model.buffer("mixed", width), fixed_state=state, decays=decays, split=Split.OUTPUTS
            )
        )
        model.add_to_hidden(model.keep_outputs(mixed, Split.HEADS) if model.is_last_layer else mixed, "time_mix_output")

    def feed_forward(rows: Buffer) -> None:
        inner = project(rows, model.name("ffn_up.weight"), model.buffer("inner", size), Split.OUTPUTS)
        model.add_to_hidden(model.emit(Blend(input=inner, output=inner, curve=gelu, split=Split.OUTPUTS)), "ffn_down")

    table = source.matrix(TOKEN_TABLE, narrow, tokens)
    embedded = model.emit(Embed(output=model.buffer("narrow", narrow), table=table, split=Split.VOCABULARY))
    project(embedded, "token_embd_proj.weight", model.hidden)
    for _ in model.layers():
        for block, norm in (mix, "attn_norm"), (feed_forward, "ffn_norm"):
            block(model.hidden if norms_after else layer_norm(model.name(norm), model.buffer("normed", width)))
            if norms_after:
                layer_norm(model.name(norm), model.hidden)
    final = project(layer_norm("output_norm", model.hidden), "output_proj.weight", model.buffer("narrow", narrow))
    head = "output.weight" if source.has("output.weight") else TOKEN_TABLE
    project(final, head, model.buffer("logits", tokens), Split.VOCABULARY)


DEFAULTS = {"max_position_embeddings": 1024, "wkv_floor": 0.1, "tie_word_embeddings": True}
FWKV = Family("fwkv", build, RopeStyle.HALVES, {"fwkv": DEFAULTS}, converter="fwkv")
