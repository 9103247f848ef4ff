"""Two-pass decoding: a Llama-like model goes over its layers again, with its own KV, layer gates and adapters.

Pass 2's layer i gives h + gate_i (block(h) - h) + adapter_i(h, a), where a is what that layer gave in pass 1.
The adapter is Noria's own: sigmoid(g) up silu(from_second rms(h) + from_first rms(a)).
"""

from dataclasses import replace

from noria.engine.program import Blend, Buffer, Curve, Norm, RopeStyle
from noria.models.blocks import Decoder, ones
from noria.models.family import Family


def build(model: Decoder) -> None:
    source, width = model.source, model.width
    source.choice("adapter.kind", ["silu_bottleneck"])
    rank, plain_rms = source.count("adapter.rank"), Norm(ones(width), model.epsilon)

    def block() -> None:
        model.attention()
        model.feed_forward()

    def gate(name: str) -> float:
        return source.sigmoids(model.name(name), 1)[0]

    def mark_pass(name: str) -> None:
        model.emit(Blend(input=model.hidden, output=model.hidden, bias=source.vector(name, width)))

    def narrow(name: str, output: Buffer, accumulate: bool) -> Buffer:
        return model.emit(
            replace(model.matmul(model.hidden, output, {name: rank}), norm=plain_rms, accumulate=accumulate)
        )

    model.embed()
    if model.choose_passes(2) == 1:
        source.leave_unused(r"pass_embd_[12]\.weight|blk\.\d+\.(pass_gate|adapter_\w+)\.(weight|scale)")
        for _ in model.layers():
            block()
        model.head()
        return

    model.compares_passes = True
    mark_pass("pass_embd_1.weight")
    adapters = []
    for layer in range(model.n_layers):
        model.layer = layer
        block()
        adapters.append(narrow("adapter_from_first", model.buffer(model.name("adapter"), rank), accumulate=False))
    model.layer, model.pass_index = 0, 1
    mark_pass("pass_embd_2.weight")
    for layer, adapter in enumerate(adapters):
        model.layer = layer
        narrow("adapter_from_second", adapter, accumulate=True)
        model.emit(Blend(input=adapter, output=adapter, curve=Curve.SILU, scale=gate("adapter_gate.weight")))
        before = model.emit(Blend(input=model.hidden, output=model.buffer("before", width)))
        block()
        share = gate("pass_gate.weight")
        model.emit(Blend(input=before, output=model.hidden, keep=share, scale=1 - share))
        model.emit(replace(model.matmul(adapter, model.hidden, {"adapter_up": width}), accumulate=True))
    model.pass_index = 0
    model.head()


TWO_PASS = Family("twopass", build, RopeStyle.HALVES, {"two_pass": {}}, converter="two_pass")
