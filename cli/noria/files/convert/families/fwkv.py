"""FWKV. Few of its checkpoints' names are published, so most tensors are told by their shapes."""

import re
from collections.abc import Mapping

from noria.files.convert.checkpoint import Stored, Tensor
from noria.files.convert.config import Config
from noria.files.convert.settings import Settings

_LAYER = re.compile(r"(?:\w+\.)?(?:layers|blocks|h)\.(\d{1,9})\.(.+)")
_MIX = re.compile(r"(?:\w+\.)?(?:proj_(k|v|r|out)\.weight|(w))")
_MIX_NAMES = {"k": "key", "v": "value", "r": "receptance", "out": "output", "w": "decay"}
_NORM = re.compile(r"((?:\w+\.)?\w*(?:norm|ln)\w*)\.(weight|bias)")


class Converter(Config):
    neutral_values = {}  # noqa: RUF012
    open_choices = ("norm_after_residual",)

    def read_settings(self, file: Settings) -> Settings:
        settings = super().read_settings(file)
        return Settings(file.path, settings.values | {"num_hidden_layers": settings.count("n_layers")})

    def add_keys(self) -> None:
        settings = self.settings
        self._width, self._narrow = settings.count("d_model"), settings.count("d_emb")
        self._inner = self._width * settings.count("ffn_mult", most=64)
        self.keys |= {
            "block_count": self.layers,
            "vocab_size": self.vocabulary_size,
            "context_length": settings.count("max_position_embeddings"),
            "embedding_length": self._width,
            "token_length": self._narrow,
            "feed_forward_length": self._inner,
            "decay_floor": settings.require("wkv_floor", float),
            # The rest is guessed.
            "attention.layer_norm_epsilon": 1e-5,
            "exact_gelu": True,
            "norm_after_residual": False,
        }

    def place(self, stored: Stored, checkpoint: Mapping[str, Stored]) -> Mapping[str, Tensor] | None:
        if match := _LAYER.fullmatch(stored.name):
            name = self._in_layer(match[2], stored.shape) if int(match[1]) < self.layers else None
            return {f"blk.{match[1]}.{name}": Tensor.whole(stored)} if name else None
        if stored.shape == (self.vocabulary_size, self._narrow):
            return {"output.weight" if "head" in stored.name else "token_embd.weight": Tensor.whole(stored)}
        if stored.shape == (self._width, self._narrow):
            transposed = Tensor.changed(stored, lambda values: values.T, stored.shape[::-1])
            return {"token_embd_proj.weight": Tensor.whole(stored), "output_proj.weight": transposed}
        if match := _NORM.fullmatch(stored.name):
            return {f"output_norm.{match[2]}": Tensor.whole(stored)}
        return None

    def _in_layer(self, name: str, shape: tuple[int, ...]) -> str | None:
        if match := _MIX.fullmatch(name):
            return f"time_mix_{_MIX_NAMES[match[1] or match[2]]}.weight"
        if match := _NORM.fullmatch(name):
            return f"{'ffn' if re.search('2|ffn|mlp|post', match[1]) else 'attn'}_norm.{match[2]}"
        if shape == (self._inner, self._width):
            return "ffn_up.weight"
        return "ffn_down.weight" if shape == (self._width, self._inner) else None
