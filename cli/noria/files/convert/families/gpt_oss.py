"""gpt-oss. Its experts' gate and up rows alternate, and come as MXFP4 or else as transposed floats."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from numpy.typing import NDArray

from noria.errors import NoriaError
from noria.files.convert.checkpoint import Computed, Stored, Tensor
from noria.files.convert.config import Config
from noria.files.convert.settings import Settings
from noria.files.convert.small_floats import MXFP4_BLOCK, mxfp4_blocks
from noria.models.gpt_oss import GATE_LIMIT, PERIOD

_EXPERTS = re.compile(r"model\.layers\.(\d{1,9})\.mlp\.experts\.(gate_up|down)_proj(|_bias|_blocks|_scales)")
_ROWS = {"gate_up": {"gate": slice(0, None, 2), "up": slice(1, None, 2)}, "down": {"down": slice(None)}}


class Converter(Config):
    neutral_values: Mapping[str, list[Any]] = {
        "swiglu_limit": [GATE_LIMIT],
        "swiglu_alpha": [1.702],
        "partial_rotary_factor": [1],
    }
    renames: Mapping[str, str] = {
        "self_attn.sinks": "attn_sinks.weight",
        "post_attention_layernorm": "post_attention_norm",
        "mlp.router": "ffn_gate_inp",
    }

    def read_settings(self, file: Settings) -> Settings:
        if file.section("quantization_config").values.get("quant_method") == "mxfp4":
            file = Settings(file.path, file.values | {"quantization_config": None})
        return super().read_settings(file)

    def add_keys(self) -> None:
        self.add_shape()
        self.add_experts()
        self.keys["expert_feed_forward_length"] = self.keys["feed_forward_length"]
        self.add_rope(self.rope_settings())
        if self.keys.get("rope.scaling.type") == "yarn":
            self.keys.setdefault("rope.scaling.yarn_truncate", True)
        self.add_windows(PERIOD)

    def place(self, stored: Stored, checkpoint: Mapping[str, Stored]) -> Mapping[str, Tensor] | None:
        if not (match := _EXPERTS.fullmatch(stored.name)):
            return None
        layer, matrices, form = match.groups()
        if form == "_scales":
            return {}
        placed = {}
        for part, rows in _ROWS[matrices].items():
            name = f"blk.{layer}.ffn_{part}_exps"
            if form == "_bias":
                placed[f"{name}.bias"] = _biases(stored.expect(range(2, 3)), rows)
            elif form == "_blocks":
                placed[f"{name}.weight"] = _mxfp4(stored, checkpoint.get(stored.name.replace(form, "_scales")), rows)
            else:
                placed[f"{name}.weight"] = _floats(stored.expect(range(3, 4)), rows)
        return placed


def _biases(stored: Stored, rows: slice) -> Tensor:
    return Tensor.changed(stored, lambda values: values[:, rows], (stored.shape[0], len(range(stored.shape[1])[rows])))


def _floats(stack: Stored, rows: slice) -> Tensor:
    def read(expert: Stored) -> NDArray[Any]:
        return expert.read().T[rows]

    shape = (len(range(stack.shape[2])[rows]), stack.shape[1])
    return Tensor((stack.shape[0], *shape), [Computed(expert, shape, partial(read, expert)) for expert in stack.each()])


def _mxfp4(blocks: Stored, scales: Stored | None, rows: slice) -> Tensor:
    def read(pairs: Stored, exponents: Stored) -> NDArray[Any]:
        return mxfp4_blocks(pairs.read()[rows], exponents.read()[rows])

    blocks.expect(range(4, 5), ["U8"])
    if not scales or (*scales.expect(dtypes=["U8"]).shape, MXFP4_BLOCK // 2) != blocks.shape:
        raise NoriaError(f"{blocks.path}: {blocks.name} has no scales of its shape")
    shape = (len(range(blocks.shape[1])[rows]), blocks.shape[2] * MXFP4_BLOCK)
    experts = zip(blocks.each(), scales.each(), strict=True)
    return Tensor((blocks.shape[0], *shape), [Computed(e[0], shape, partial(read, *e)) for e in experts], "MXFP4")
