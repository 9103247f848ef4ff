"""A Llama-like checkpoint with the tensors of a second pass, under names that Noria defines."""

import re
from collections.abc import Mapping

from noria.files.convert.checkpoint import Stored, Tensor
from noria.files.convert.config import Config
from noria.files.convert.families.decoder import LLAMA_NAMES

_ADAPTER = re.compile(r"adapters\.(\d{1,9})\.(?:(from_first|from_second|up)\.weight|gate)")


class Converter(Config):
    renames = LLAMA_NAMES

    def add_keys(self) -> None:
        self.add_shape()
        self.add_rope(self.rope_settings())
        self.keys |= {"adapter.rank": self.settings.count("adapter_rank"), "adapter.kind": "silu_bottleneck"}

    def place(self, stored: Stored, checkpoint: Mapping[str, Stored]) -> Mapping[str, Tensor] | None:
        if stored.name == "pass_embed":
            rows = stored.expect_shape(2, self.keys["embedding_length"]).each()
            return {f"pass_embd_{index}.weight": Tensor.whole(row) for index, row in enumerate(rows, 1)}
        if stored.name == "layer_gates":
            gates = stored.expect_shape(self.layers).pieces(1)
            return {f"blk.{layer}.pass_gate.weight": Tensor.whole(gate) for layer, gate in enumerate(gates)}
        if match := _ADAPTER.fullmatch(stored.name):
            tensor = Tensor.whole(stored if match[2] else stored.part(0, (stored.size,)))
            return {f"blk.{match[1]}.adapter_{match[2] or 'gate'}.weight": tensor}
        return None
