"""Surjo: a prelude, layers that run several times, and a coda. They use GDN-2 or exclusive self-attention."""

from noria.engine.program import Blend, RopeStyle
from noria.models.blocks import Decoder
from noria.models.family import Family
from noria.models.recurrent import DeltaNet, recurs

MOST_PASSES = 64


def build(model: Decoder) -> None:
    source, n_layers = model.source, model.n_layers
    source.choice("norm_position", ["before"])
    source.choice("loop.state", ["per_pass"])
    source.choice("attention.exclusive_epsilon", ["1e-6"])
    if source.choice("rope.neighbours", [False, True]):
        model.rope_style = RopeStyle.PAIRS
    exclusive, silu_gate = (
        source.choice("attention.exclusive", [True, False]),
        source.choice("ssm.silu_gate", [False, True]),
    )
    reinjects = source.choice("loop.reinject", [False, True])
    loop_end = source.count("loop.end", most=source.count("block_count"))
    loop = range(loop_end - source.count("loop.layer_count", most=loop_end), loop_end)
    passes = model.choose_passes(source.count("loop.pass_count", most=MOST_PASSES))
    delta = DeltaNet(model)
    scale = source.number("attention.scale", model.heads.size**-0.5)

    def run(layers: range, ends: bool = False) -> None:
        for layer in range(layers.start, min(layers.stop, n_layers)):
            model.layer, model.is_last_layer = layer, ends and layer == n_layers - 1
            if recurs(model):
                delta.channel_delta(silu_gate=silu_gate)
            else:
                model.attention(head_norms=True, scale=scale, exclusive=exclusive)
            model.feed_forward()

    model.embed()
    run(range(loop.start))
    prelude = model.emit(Blend(input=model.hidden, output=model.buffer("prelude", model.width))) if reinjects else None
    for model.pass_index in range(passes):
        if prelude and model.pass_index:
            model.emit(Blend(input=prelude, output=model.hidden, keep=1))
        run(loop)
    model.pass_index = 0
    run(range(loop.stop, n_layers), ends=True)
    model.head()


SURJO = Family("surjo", build, RopeStyle.HALVES, {"surjo": {"rms_norm_eps": 1e-5}}, converter="surjo")
