"""Qwen3.5 and Qwen3-Next, in the layouts that llama.cpp reads."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noria.files.convert.checkpoint import Stored, Tensor
from noria.files.convert.config import Config
from noria.files.convert.families.decoder import recurrent_flags
from noria.files.convert.settings import Settings

Values = NDArray[Any]

_RECURRENT = re.compile(r"model\.layers\.(\d{1,9})\.linear_attn\.(.+)")


class Converter(Config):
    neutral_values = {key: values for key, values in Config.neutral_values.items() if key != "partial_rotary_factor"}  # noqa: RUF012
    renames = {  # noqa: RUF012
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.in_proj_ba": "ssm_ba",
        "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
        "mlp.shared_expert.up_proj": "ffn_up_shexp",
        "mlp.shared_expert.down_proj": "ffn_down_shexp",
    }

    def read_settings(self, file: Settings) -> Settings:
        settings = super().read_settings(file)
        if "intermediate_size" not in settings:
            settings.values["intermediate_size"] = settings.values.get("moe_intermediate_size")
        if self.architecture == "qwen35moe":
            settings.values.pop("norm_topk_prob", None)  # its router always normalises
        return settings

    def add_keys(self) -> None:
        settings, rope = self.settings, self.rope_settings()
        self.add_shape()
        self.add_experts()
        share = rope.positive("partial_rotary_factor", settings.positive("partial_rotary_factor"))
        plain_rope = Settings(rope.path, {key: value for key, value in rope.values.items() if "mrope" not in key})
        self.add_rope(plain_rope, rotated := int(self.head_size * min(share, 1)))
        self._key_heads, self._heads = settings.count("linear_num_key_heads"), settings.count("linear_num_value_heads")
        self._key_size, self._value_size = (
            settings.count("linear_key_head_dim"),
            settings.count("linear_value_head_dim"),
        )
        if self._heads % self._key_heads:
            settings.fail("linear_num_key_heads must divide linear_num_value_heads")
        self.keys |= {
            "ssm.conv_kernel": settings.count("linear_conv_kernel_dim"),
            "ssm.state_size": self._key_size,
            "ssm.group_count": self._key_heads,
            "ssm.time_step_rank": self._heads,
            "ssm.inner_size": self._heads * self._value_size,
            "full_attention_interval": settings.count("full_attention_interval", 4),
        }
        if "layer_types" in settings:
            self.keys["attention.recurrent_layers"] = recurrent_flags(settings, self.layers)
        if "expert_count" in self.keys:
            self.keys["expert_shared_feed_forward_length"] = settings.count("shared_expert_intermediate_size")
        if self.architecture != "qwen3next":
            sections = rope.optional("mrope_section", list, [(rotated // 2 + 2 - axis) // 3 for axis in range(3)])
            if not all(type(size) is int and 0 <= size <= rotated for size in sections):
                rope.refuse("mrope_section")
            self.keys["rope.dimension_sections"] = [*sections, 0, 0, 0, 0][:4]

    def place(self, stored: Stored, checkpoint: Mapping[str, Stored]) -> Mapping[str, Tensor] | None:
        if stored.name.startswith(("mtp.", "model.mtp.")):  # predicts further tokens, and is not run
            return {}
        if match := re.fullmatch(r"model\.layers\.(\d{1,9})\.mlp\.shared_expert_gate\.weight", stored.name):
            return {f"blk.{match[1]}.ffn_gate_inp_shexp.weight": Tensor((stored.expect().size,), [stored])}
        if (match := _RECURRENT.fullmatch(stored.name)) and (placed := self._place_recurrent(match[2], stored)):
            return {f"blk.{match[1]}.{name}": tensor for name, tensor in placed.items()}
        return None

    def revise(self, name: str, tensor: Tensor) -> Tensor:
        """Checkpoints store a norm's weights less one, but for the recurrent layers' own."""
        if (
            name.endswith("norm.weight")
            and not name.endswith("ssm_norm.weight")
            and isinstance(tensor.parts[0], Stored)
        ):
            return Tensor.changed(tensor.parts[0], lambda values: values + 1)
        return tensor

    def _place_recurrent(self, name: str, stored: Stored) -> dict[str, Tensor] | None:
        width, heads, size = self.keys["embedding_length"], self._heads, self._value_size
        keys, values, taps = 2 * self._key_heads * self._key_size, heads * size, self.keys["ssm.conv_kernel"]

        def changed(change: Callable[[Values], Values], *shape: int) -> Tensor:
            return Tensor.changed(stored.expect_shape(*shape), change)

        match name:
            case "in_proj_qkvz.weight":
                return self._ungrouped(stored.expect_shape(keys + 2 * values, width))
            case "in_proj_qkv.weight":
                return {"attn_qkv.weight": changed(lambda x: x[self._order(size, keys)], keys + values, width)}
            case "in_proj_z.weight":
                return {"attn_gate.weight": changed(lambda x: x[self._order(size)], values, width)}
            case "in_proj_b.weight":
                return {"ssm_beta.weight": changed(lambda x: x[self._order(1)], heads, width)}
            case "in_proj_a.weight":
                return {"ssm_alpha.weight": changed(lambda x: x[self._order(1)], heads, width)}
            case "A_log":
                return {"ssm_a": changed(lambda x: -np.exp(x[self._order(1)]), heads)}
            case "dt_bias":
                return {"ssm_dt.bias": changed(lambda x: x[self._order(1)], heads)}
            case "out_proj.weight":
                return {"ssm_out.weight": changed(lambda x: x[:, self._order(size)], width, values)}
            case "conv1d.weight":
                tensor = changed(lambda x: x[self._order(size, keys)], keys + values, 1, taps)
                return {"ssm_conv1d.weight": tensor._replace(shape=(keys + values, taps), type="F32")}
        return None

    def _order(self, size: int, skipped: int = 0) -> Values:
        """Checkpoints keep a key head's value heads together. Qwen3.5's GGUFs take one of each key head in turn."""
        rows = np.arange(self._heads * size).reshape(self._key_heads, -1, size)
        rows = rows if self.architecture == "qwen3next" else rows.swapaxes(0, 1)
        return np.concatenate([np.arange(skipped), skipped + rows.ravel()])

    def _ungrouped(self, stored: Stored) -> dict[str, Tensor]:
        """Qwen3-Next stores queries, keys, values and gates key head by key head."""
        (rows, width), members = stored.expect().shape, self._heads // self._key_heads
        sizes = [self._key_size] * 2 + [members * self._value_size] * 2
        q, k, v, z = (
            [stored.part((first + sum(sizes[:index])) * width, (size, width)) for first in range(0, rows, sum(sizes))]
            for index, size in enumerate(sizes)
        )
        values = self._heads * self._value_size
        return {
            "attn_qkv.weight": Tensor((rows - values, width), q + k + v),
            "attn_gate.weight": Tensor((values, width), z),
        }
