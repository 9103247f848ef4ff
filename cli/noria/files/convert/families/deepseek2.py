"""DeepSeek V2 and V3, and the models that share their latent attention."""

import math
import re
from collections.abc import Mapping

from noria.errors import NoriaError
from noria.files.convert.checkpoint import Computed, Stored, Tensor
from noria.files.convert.families.deepseek_experts import ExpertsConfig

_KEYS_AND_VALUES = re.compile(r"model\.layers\.(\d{1,9})\.self_attn\.kv_b_proj\.weight")


class Converter(ExpertsConfig):
    tiktoken_rule = "kimi-k2"

    def add_keys(self) -> None:
        settings = self.settings
        self.add_shape()
        self.add_experts()
        self.add_groups_and_dense_layers()
        self._rank, rotated = settings.count("kv_lora_rank", 512), settings.count("qk_rope_head_dim", 64)
        self._plain, self._values = settings.count("qk_nope_head_dim", 128), settings.count("v_head_dim", 128)
        self.keys |= {
            "attention.head_count_kv": 1,
            "attention.kv_lora_rank": self._rank,
            "attention.q_lora_rank": settings.count("q_lora_rank") if "q_lora_rank" in settings else 0,
            "attention.key_length": self._rank + rotated,
            "attention.value_length": self._rank,
            "attention.key_length_mla": self._plain + rotated,
            "attention.value_length_mla": self._values,
        }
        rope = self.rope_settings()
        self.add_rope(rope, rotated)
        if self.keys.get("rope.scaling.type") == "yarn" and rope.values.get("mscale_all_dim"):
            # With this key, readers take the magnitude as it stands.
            self.keys["rope.scaling.yarn_log_multiplier"] = 0.1 * rope.positive("mscale_all_dim")
            usual = 1 + 0.1 * math.log(max(self.keys["rope.scaling.factor"], 1))
            if not math.isclose(magnitude := usual * self.keys.pop("rope.scaling.attn_factor", 1.0), 1):
                self.keys["rope.scaling.attn_factor"] = magnitude

    def interleaved_head_size(self, name: str) -> None:
        """These checkpoints already rotate neighbours."""

    def place(self, stored: Stored, checkpoint: Mapping[str, Stored]) -> Mapping[str, Tensor] | None:
        if (placed := super().place(stored, checkpoint)) is not None:
            return placed
        if not (match := _KEYS_AND_VALUES.fullmatch(stored.name)):
            return None
        heads, rank, plain, values = self.keys["attention.head_count"], self._rank, self._plain, self._values
        if stored.expect().shape != (heads * (plain + values), rank):
            raise NoriaError(f"{stored.path}: the shape of {stored.name} does not fit config.json")

        def transposed(keys: Stored) -> Computed:
            return Computed(keys, (rank, plain), lambda: keys.read().T)

        starts = range(0, stored.size, (plain + values) * rank)
        key_parts = [transposed(stored.part(start, (plain, rank))) for start in starts]
        value_parts = [stored.part(start + plain * rank, (values, rank)) for start in starts]
        return {
            f"blk.{match[1]}.attn_k_b.weight": Tensor((heads, rank, plain), key_parts),
            f"blk.{match[1]}.attn_v_b.weight": Tensor((heads, values, rank), value_parts),
        }
