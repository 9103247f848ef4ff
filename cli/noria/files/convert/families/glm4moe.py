"""GLM-4.5 and its successors."""

from collections.abc import Mapping
from typing import Any

from noria.files.convert.families.deepseek_experts import ExpertsConfig


class Converter(ExpertsConfig):
    neutral_values: Mapping[str, list[Any]] = {
        key: values for key, values in ExpertsConfig.neutral_values.items() if "rotary" not in key
    }

    def add_keys(self) -> None:
        self.add_shape()
        self.add_experts()
        self.add_groups_and_dense_layers()
        rope = self.rope_settings()
        share = rope.positive("partial_rotary_factor", self.settings.positive("partial_rotary_factor"))
        self.add_rope(rope, max(int(self.head_size * min(share, 1)), 1))
