"""config.json and generation_config.json as GGUF metadata, in the layouts of transformers 4 and 5."""

import importlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from noria.engine.binding import lib
from noria.engine.program import RopeStyle
from noria.files.convert.checkpoint import Stored, Tensor
from noria.files.convert.settings import Settings
from noria.models import FAMILIES
from noria.models.family import Family
from noria.models.rope import FACTORS

MAX_LAYERS = 1024
MAX_VOCABULARY = 2**21

_FAMILY_OF = {model_type: family for family in FAMILIES.values() for model_type in family.model_types}


class Config:
    """A checkpoint's config.json. `metadata` holds its GGUF keys, and `notices` what the user should know.

    A family that needs more has a subclass called `Converter` in the module of `families` that it names.
    """

    # Keys that change the computation, with the values under which they do not.
    neutral_values: Mapping[str, list[Any]] = {
        "hidden_act": ["silu", "swish"],
        "partial_rotary_factor": [1],
        "decoder_sparse_step": [1],
        "mlp_only_layers": [[]],
        "truncate": [True],
    }
    # GGUF's name for a tensor or a module, where the gguf package has none or another. Neither has its layer's prefix.
    renames: Mapping[str, str] = {}
    vocabulary_keys: Mapping[str, Any] = {}  # whatever the tokenizer's files say
    # Guessed flags of the metadata, first guessed false. A family with any must show that it can predict English.
    open_choices: tuple[str, ...] = ()

    fp8_block: tuple[int, int] | None = None
    tiktoken_rule: str | None = None

    def __init__(self, file: Settings, family: Family) -> None:
        self.family, self.architecture = family, family.architecture
        self.settings = settings = self.read_settings(file)
        self.refuse_unsupported(settings)
        self.layers = settings.count("num_hidden_layers", most=MAX_LAYERS)
        self.vocabulary_size = settings.count("vocab_size", most=MAX_VOCABULARY)
        self.tied = settings.optional("tie_word_embeddings", bool, False)
        self.constants: dict[str, list[float]] = {}  # small tensors that are not in the checkpoint
        self.notices: list[str] = []
        self.keys: dict[str, Any] = {gguf: settings.positive(key) for key, gguf in family.config_keys.items()}
        self.add_keys()
        self.metadata = {f"{self.architecture}.{key}": value for key, value in self.keys.items()}

    def read_settings(self, file: Settings) -> Settings:
        """The text model's settings, over transformers' defaults."""
        self.fp8_block = _fp8_block(file.section("quantization_config"))
        if "quantization_config" in file and not self.fp8_block:
            method = file.section("quantization_config").optional("quant_method", str, "quantization_config")
            file.fail(f"the checkpoint is already quantised ({method}); convert the original or use a GGUF of it")
        defaults = self.family.model_types[file.require("model_type", str)]
        return Settings(file.path, {**defaults, **file.values, **file.section("text_config").values})

    def add_keys(self) -> None:
        self.add_shape()
        self.add_experts()
        self.add_rope(self.rope_settings())
        self._limit_to_window()

    def usual_name(self, name: str) -> str:
        """For a checkpoint whose layers or experts are not named as transformers' are."""
        return name

    def place(self, stored: Stored, checkpoint: Mapping[str, Stored]) -> Mapping[str, Tensor] | None:
        """The GGUF tensors that this one becomes, which may be none; None leaves it to the usual rules."""
        return None

    def revise(self, name: str, tensor: Tensor) -> Tensor:
        """The last word on each GGUF tensor."""
        return tensor

    def interleaved_head_size(self, name: str) -> int | None:
        """For a GGUF tensor whose heads must rotate neighbours, where the checkpoint's rotate halves."""
        rotates_pairs = self.family.rope_style is RopeStyle.PAIRS
        return self.head_size if rotates_pairs and name.split(".")[-2] in ("attn_q", "attn_k") else None

    def refuse_unsupported(self, settings: Settings) -> None:
        for key, values in self.neutral_values.items():
            if key in settings and settings.values[key] not in values:
                settings.refuse(key)

    def add_shape(self) -> None:
        settings = self.settings
        width, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
        self.head_size = settings.count("head_dim", width // heads, most=lib.NORIA_MAX_HEAD_SIZE)
        self.keys |= {
            "block_count": self.layers,
            "vocab_size": self.vocabulary_size,
            "context_length": settings.count("max_position_embeddings"),
            "embedding_length": width,
            "feed_forward_length": settings.count("intermediate_size"),
            "attention.head_count": heads,
            "attention.head_count_kv": settings.count("num_key_value_heads", heads),
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": settings.positive("rms_norm_eps", 1e-6),
        }

    def add_experts(self) -> None:
        settings = self.settings
        key = "num_experts" if "num_experts" in settings else "num_local_experts"
        if key not in settings:
            return
        self.keys["expert_count"] = settings.count(key)
        self.keys["expert_used_count"] = settings.count("num_experts_per_tok")
        if "moe_intermediate_size" in settings:
            self.keys["expert_feed_forward_length"] = settings.count("moe_intermediate_size")
        if not settings.optional("norm_topk_prob", bool, True):
            self.keys["expert_weights_norm"] = False
            self.notices.append("norm_topk_prob is false, which Noria honours and llama.cpp ignores")

    def rope_settings(self) -> Settings:
        return self.settings.section("rope_scaling" if self.settings.values.get("rope_scaling") else "rope_parameters")

    def add_rope(self, rope: Settings, rotated: int | None = None) -> None:
        """`rotated` counts the values that turn, where that is not the whole head."""
        self.refuse_unsupported(rope)
        base = rope.positive("rope_theta", self.settings.positive("rope_theta", 10_000.0))
        rotated = rotated or self.head_size
        self.keys |= {"rope.dimension_count": rotated, "rope.freq_base": base}
        kind = rope.optional("rope_type", str, rope.optional("type", str, None))
        if kind == "linear":
            self.keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.positive("factor")}
        elif kind == "yarn":
            self._add_yarn(rope)
        elif kind == "llama3":
            self.constants[FACTORS] = _llama3_factors(rope, base, rotated)
        elif kind not in (None, "default"):
            rope.fail(f"the rope type {kind!r} is not one of default, linear, yarn, llama3")
        elif kind is None and rope.values.keys() - {"rope_theta", "partial_rotary_factor"}:
            rope.fail("the rope settings have no rope_type")

    def _add_yarn(self, rope: Settings) -> None:
        context = self.keys["context_length"]
        trained = rope.count("original_max_position_embeddings", context)
        factor = rope.positive("factor", context / trained)
        self.keys |= {
            # Model cards tell users to add YaRN and leave max_position_embeddings as it is.
            "context_length": max(context, min(int(trained * factor), 2**31 - 1)),
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": factor,
            "rope.scaling.original_context_length": trained,
        }
        if "truncate" in rope:
            self.keys["rope.scaling.yarn_truncate"] = rope.require("truncate", bool)
        for key, usual in (("beta_fast", 32), ("beta_slow", 1)):
            if rope.optional(key, float, 0) not in (0, usual):
                self.keys[f"rope.scaling.yarn_{key}"] = rope.positive(key)
                self.notices.append(f"YaRN's {key} is not {usual}, which Noria honours and llama.cpp ignores")

        def magnitude(weight: float = 1.0) -> float:
            return 1 + 0.1 * weight * math.log(max(factor, 1))

        wanted = magnitude()
        if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
            wanted = magnitude(rope.positive("mscale")) / magnitude(rope.positive("mscale_all_dim"))
        wanted = rope.positive("attention_factor", wanted)
        if not math.isclose(wanted, magnitude()):
            self.keys["rope.scaling.attn_factor"] = wanted / magnitude()  # readers multiply by the usual one

    def add_windows(self, period: int) -> list[bool]:
        """Returns whether each layer has the window. The family takes `period` for granted."""
        settings = self.settings
        usual = [(layer + 1) % period != 0 for layer in range(self.layers)]
        if "layer_types" in settings:
            types = settings.require("layer_types", list)
            if len(types) != self.layers or any(kind not in ("sliding_attention", "full_attention") for kind in types):
                settings.refuse("layer_types")
            slides = [kind == "sliding_attention" for kind in types]
        else:
            slides = [
                (layer + 1) % settings.count("sliding_window_pattern", period) != 0 for layer in range(self.layers)
            ]
        self.keys["attention.sliding_window"] = settings.count("sliding_window")
        if slides != usual:
            self.keys["attention.sliding_window_pattern"] = slides
        return slides

    def _limit_to_window(self) -> None:
        """These architectures have no sliding window in GGUF. Up to its length, full attention is the same."""
        settings = self.settings
        if not settings.optional("use_sliding_window", bool, False) or "sliding_window" not in settings:
            return
        if (window := settings.count("sliding_window")) < self.keys["context_length"]:
            self.keys["context_length"] = window
            self.notices.append(f"sliding attention is not supported, so the context length is its window, {window}")


def read_config(folder: Path) -> Config:
    file = Settings.read(folder / "config.json")
    name = file.require("model_type", str)
    if name not in _FAMILY_OF:
        file.fail(f"the model_type {name!r} is not one of {', '.join(_FAMILY_OF)}")
    family, kind = _FAMILY_OF[name], Config
    if family.converter:
        kind = importlib.import_module(f"noria.files.convert.families.{family.converter}").Converter
    return kind(file, family)


def _fp8_block(quantization: Settings) -> tuple[int, int] | None:
    """The rows and columns that share a scale, in an FP8 checkpoint that has such blocks."""
    if quantization.values.get("quant_method") != "fp8" or "weight_block_size" not in quantization:
        return None
    sizes = quantization.require("weight_block_size", list)
    if len(sizes) != 2 or not all(type(size) is int and 1 <= size <= 4096 for size in sizes):
        quantization.refuse("weight_block_size")
    return sizes[0], sizes[1]


def _llama3_factors(rope: Settings, base: float, head_size: int) -> list[float]:
    """What each frequency is divided by: 1 if it turned often in training, `factor` if hardly."""
    factor, trained = rope.positive("factor"), rope.count("original_max_position_embeddings")
    few, many = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    factors = []
    for index in range(0, head_size, 2):
        turns = trained / (2 * math.pi * base ** (index / head_size))
        kept = 0 if turns <= few else 1 if turns >= many else (turns - few) / (many - few)
        factors.append(1 / (kept + (1 - kept) / factor))
    return factors


_SAMPLING_KEYS = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repetition_penalty": ("penalty_repeat", float),
}


def sampling_metadata(generation: Settings) -> dict[str, Any]:
    """The publisher's sampling defaults."""
    return {
        f"general.sampling.{name}": max(generation.require(key, kind), kind(0))  # some write -1 for "off"
        for key, (name, kind) in _SAMPLING_KEYS.items()
        if key in generation
    }
