"""Choosing the next token, and what the model thought of it."""

import math
import os
import re
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from noria.engine.binding import call, ffi, lib
from noria.errors import NoriaError, UsageError

_FILE_DEFAULTS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
}
_LARGEST_INT, _LARGEST_FLOAT = 2**31 - 1, 1e30
_RANGES = {
    "temperature": (-_LARGEST_FLOAT, _LARGEST_FLOAT),
    "top_k": (-_LARGEST_INT, _LARGEST_INT),
    "top_p": (0.0, 1.0),
    "min_p": (0.0, 1.0),
    "repeat_penalty": (1 / _LARGEST_FLOAT, _LARGEST_FLOAT),
    "repeat_last_n": (-1, _LARGEST_INT),
    "frequency_penalty": (-_LARGEST_FLOAT, _LARGEST_FLOAT),
    "presence_penalty": (-_LARGEST_FLOAT, _LARGEST_FLOAT),
    "no_repeat_ngram": (0, _LARGEST_INT),
}
_RANDOM_SEEDS = (None, -1, 2**32 - 1)  # llama.cpp's spellings of "any"


@dataclass(frozen=True)
class SamplingOptions:
    """llama.cpp's options, with its defaults and its order: biases, penalties, top-k, top-p, min-p, temperature."""

    temperature: float = 0.8  # 0 or less is greedy
    top_k: int = 40  # 0 or less is off
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64  # the tokens that penalties see, the prompt's included; -1 for all
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    no_repeat_ngram: int = 0
    logit_bias: tuple[tuple[int, float], ...] = ()
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value, whole = getattr(self, name), isinstance(low, int)
            if not isinstance(value, int if whole else (int, float)) or not low <= value <= high:
                kind = "a whole number" if whole else "a number"
                raise UsageError(f"{name.replace('_', '-')} must be {kind} from {low} to {high}, not {value!r}")
        if any(math.isnan(bias) for _, bias in self.logit_bias):
            raise UsageError("a logit bias is not a number")

    def varied(self, number: int) -> "SamplingOptions":
        """For another reply to the same prompt: a fixed seed is raised by `number`."""
        return self if self.seed is None or self.seed in _RANDOM_SEEDS else replace(self, seed=self.seed + number)

    @classmethod
    def resolve(cls, metadata: Mapping[str, Any], **given: Any) -> "SamplingOptions":
        """Options that are given as None, or not at all, come from the model file, else from the defaults."""
        given = {name: value for name, value in given.items() if value is not None}
        keys = {name: f"general.sampling.{key}" for name, key in _FILE_DEFAULTS.items() if name not in given}
        from_file = {name: metadata[key] for name, key in keys.items() if key in metadata}
        try:
            cls(**from_file)
        except UsageError as error:
            raise NoriaError(f"the model file's general.sampling defaults are invalid: {error}") from None
        return cls(**from_file, **given)


def parse_logit_bias(text: str) -> tuple[int, float]:
    """Read `15043+1` or `15043-inf`."""
    match = re.fullmatch(r"([0-9]{1,10})([+-](?:inf|(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?))", text.lower())
    if not match:
        raise UsageError(f"a logit bias is a token id, a sign and a number, such as 15043+1 or 15043-inf, not {text!r}")
    return int(match[1]), float(match[2])


class Sampler:
    """Keeps no history: the choice depends on the logits, the tokens so far and the seed alone."""

    def __init__(self, options: SamplingOptions, n_logits: int, banned: Iterable[int] = ()) -> None:
        for token, _ in options.logit_bias:
            if not 0 <= token < n_logits:
                raise UsageError(f"a logit bias names token {token}, outside the vocabulary of {n_logits} tokens")
        bans = {token: -math.inf for token in banned if token < n_logits}
        biases = [*(bias for bias in options.logit_bias if bias[0] not in bans), *bans.items()]
        given = options.seed
        self.seed = int.from_bytes(os.urandom(4), "little") >> 1 if given is None or given in _RANDOM_SEEDS else given
        self._n_logits = n_logits
        self._biases = ffi.new("noria_score[]", biases)
        self._sampling = ffi.new("noria_sampling *", {name: getattr(options, name) for name in _RANGES})
        self._sampling.seed = self.seed % 2**64
        self._sampling.n_biases, self._sampling.biases = len(biases), self._biases
        self._scratch = ffi.new("noria_score[]", 2 * n_logits)
        self._token = ffi.new("int32_t *")

    def sample(self, logits: Any, history: "array[int]") -> int:
        """The token after `history`, which holds the prompt and the output so far. `logits` points to floats."""
        with ffi.from_buffer("int32_t[]", history) as tokens:
            call(
                lib.noria_sample,
                logits,
                self._n_logits,
                self._sampling,
                tokens,
                len(history),
                self._scratch,
                self._token,
            )
        return int(self._token[0])


class TokenProbability(NamedTuple):
    """The model's own view, before penalties and temperature. In nats."""

    id: int
    logprob: float
    entropy: float
    top: list[tuple[int, float]]


def top_logits(logits: Any, n_logits: int, count: int) -> list[tuple[int, float]]:
    """The likeliest tokens with their logits, best first."""
    best = ffi.new("noria_score[]", min(count, n_logits))
    lib.noria_top_logits(logits, n_logits, len(best), best)
    return [(score.token, score.value) for score in best]


def log_probabilities(logits: Any, n_logits: int, token: int, top: int = 0) -> TokenProbability:
    entropy = ffi.new("double *")
    partition = lib.noria_log_partition(logits, n_logits, entropy)
    if not math.isfinite(partition):
        raise NoriaError("the model's logits are not finite numbers; its weights may be damaged")
    best = [(other, logit - partition) for other, logit in top_logits(logits, n_logits, top)]
    return TokenProbability(token, logits[token] - partition, entropy[0], best)
