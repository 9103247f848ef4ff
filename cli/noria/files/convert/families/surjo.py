"""Surjo. Its checkpoints' names are not published: these are transformers' and flash-linear-attention's usual ones."""

import re
from collections.abc import Mapping

import numpy as np

from noria.files.convert.checkpoint import Stored, Tensor
from noria.files.convert.config import Config
from noria.files.convert.families.decoder import LLAMA_NAMES, recurrent_flags

_MIXER = re.compile(r"model\.layers\.(\d{1,9})\.(?:self_attn|linear_attn|attn|mixer)\.(.+)")
_SHARED = {f"{part}_proj.weight": f"attn_{part}.weight" for part in "qkv"}
_ATTENTION = _SHARED | {
    "o_proj.weight": "attn_output.weight",
    "q_norm.weight": "attn_q_norm.weight",
    "k_norm.weight": "attn_k_norm.weight",
}
_RECURRENT = _SHARED | {
    **{f"{part}_conv1d.weight": f"ssm_conv1d_{part}.weight" for part in "qkv"},
    "b_proj.weight": "ssm_erase.weight",
    "w_proj.weight": "ssm_write.weight",
    "f_proj.0.weight": "ssm_f_a.weight",
    "f_proj.1.weight": "ssm_f_b.weight",
    "g_proj.0.weight": "ssm_g_a.weight",
    "g_proj.1.weight": "ssm_g_b.weight",
    "g_proj.1.bias": "ssm_g_b.bias",
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "o_norm.weight": "ssm_norm.weight",
    "o_proj.weight": "ssm_out.weight",
}


class Converter(Config):
    neutral_values = {  # noqa: RUF012
        **Config.neutral_values,
        "attention_bias": [False],
        "attention_dropout": [0],
        "gdn_allow_neg_eigval": [False],
    }
    renames = LLAMA_NAMES
    open_choices = ("ssm.silu_gate", "loop.reinject", "rope.neighbours")

    def add_keys(self) -> None:
        settings = self.settings
        self.add_shape()
        self.add_rope(self.rope_settings())
        prelude, coda = (settings.require(key, int) for key in ("prelude_layers", "coda_layers"))
        looped, heads = settings.count("recurrent_layers"), settings.count("gdn_num_v_heads")
        if min(prelude, coda) < 0 or prelude + looped + coda != self.layers:
            settings.fail("prelude_layers, recurrent_layers and coda_layers must add up to num_hidden_layers")
        self._recurs = recurrent_flags(settings, self.layers)
        self.keys |= {
            "attention.recurrent_layers": self._recurs,
            "attention.exclusive": settings.optional("xsa_projection", bool, True),
            "loop.layer_count": looped,
            "loop.end": prelude + looped,
            "loop.pass_count": settings.count("recurrent_passes"),
            "ssm.conv_kernel": settings.count("gdn_conv_kernel_size"),
            "ssm.state_size": settings.count("gdn_key_dim"),
            "ssm.time_step_rank": heads,
            "ssm.inner_size": heads * settings.count("gdn_value_dim"),
            # The rest is guessed.
            "ssm.group_count": heads,
            "attention.scale": self.head_size**-0.5,
            "attention.exclusive_epsilon": "1e-6",
            "norm_position": "before",
            "loop.state": "per_pass",
            **dict.fromkeys(self.open_choices, False),
        }

    def place(self, stored: Stored, checkpoint: Mapping[str, Stored]) -> Mapping[str, Tensor] | None:
        if not (match := _MIXER.fullmatch(stored.name)) or int(match[1]) >= self.layers:
            return None
        if not (name := (_RECURRENT if self._recurs[int(match[1])] else _ATTENTION).get(match[2])):
            return None
        tensor = Tensor.whole(stored)
        if name == "ssm_a":
            self.metadata["surjo.ssm.group_count"] = stored.size  # config.json does not count the key heads
            tensor = Tensor.changed(stored, lambda values: -np.exp(values))
        elif "conv1d" in name:
            tensor = Tensor((stored.size // stored.shape[-1], stored.shape[-1]), [stored], "F32")
        return {f"blk.{match[1]}.{name}": tensor}
