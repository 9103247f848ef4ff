import math
from array import array
from collections import Counter

import numpy as np
import pytest

from noria.engine.binding import ffi
from noria.engine.sampling import Sampler, SamplingOptions, log_probabilities, parse_logit_bias, top_logits
from noria.errors import NoriaError, UsageError

OFF = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "temperature": 1.0}


def pointer(logits):
    return ffi.from_buffer("float[]", np.ascontiguousarray(logits, np.float32))


def random_logits(size, deviation=3.0, seed=0):
    return np.random.default_rng(seed).normal(0, deviation, size).astype(np.float32)


def pick(logits, history=(), banned=(), **options):
    sampler = Sampler(SamplingOptions(**{"temperature": 0, "seed": 1} | options), len(logits), banned)
    return sampler.sample(pointer(logits), array("i", history))


def draws(logits, count, **options):
    """One at each position."""
    sampler, history, tokens = Sampler(SamplingOptions(**{"seed": 1} | options), len(logits)), array("i"), []
    logits = pointer(logits)
    for _ in range(count):
        tokens.append(sampler.sample(logits, history))
        history.append(0)
    return tokens


def softmax(values):
    weights = np.exp(values - values.max())
    return weights / weights.sum()


def distribution(logits, temperature, top_k, top_p, min_p):
    """The filters one after another, over a full sort."""
    logits = logits.astype(np.float64)
    kept = np.argsort(-logits, kind="stable")[: top_k or None]
    if top_p < 1:
        kept = kept[: np.searchsorted(np.cumsum(softmax(logits[kept])), top_p) + 1]
    kept = kept[np.exp(logits[kept] - logits.max()) >= min_p]
    chances = np.zeros(len(logits))
    chances[kept] = softmax(logits[kept] / temperature)
    return chances


@pytest.mark.parametrize("size", [5, 77, 1003])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 3},
        {"top_k": 5000, "min_p": 0.2},
        {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "temperature": 0.8},
        {"top_k": 60, "top_p": 0.7, "temperature": 50.0},
        {"top_p": 0.0},
        {"top_p": 0.6, "temperature": 50.0},
        {"top_p": 0.995, "temperature": 50.0},
        {"top_p": 0.99, "min_p": 0.01, "temperature": 50.0},
        {"min_p": 1.0},
    ],
    ids=str,
)
def test_draws_follow_the_filtered_distribution(size, options):
    logits, count = random_logits(size, seed=size), 4000
    logits[1] = -np.inf
    expected = distribution(logits, **OFF | options) * count
    seen = np.bincount(draws(logits, count, **OFF | options), minlength=size)
    assert not seen[expected == 0].any()
    assert seen[expected > 12].all()
    assert (np.abs(seen - expected) <= 4.5 * np.sqrt(expected) + 3).all()


@pytest.mark.parametrize("filters", [{"top_k": 4}, {"top_p": 0.04}])
def test_ties_go_to_the_lower_token(filters):
    assert set(draws(np.zeros(99), 200, **OFF | filters)) == {0, 1, 2, 3}
    assert pick([1, 5, 5]) == 1


def test_a_draw_depends_on_seed_and_position_alone():
    logits = random_logits(500, 1.0)
    tokens = draws(logits, 50, seed=7)
    assert [pick(logits, [3] * at, temperature=0.8, seed=7) for at in reversed(range(50))] == tokens[::-1]
    assert draws(logits, 50, seed=8)[:-1] not in (tokens[:-1], tokens[1:])
    assert draws(logits, 50, seed=-1) != draws(logits, 50, seed=-1)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("window", [-1, 0, 10])
def test_penalties_and_biases(seed, window):
    logits = random_logits(12, seed=seed) - seed % 2 * 9
    history = np.random.default_rng(seed).integers(0, 12, 25).tolist()
    expected = logits.copy()
    expected[3] += 2.5
    for token, count in Counter(history[-window:] if window > 0 else history if window else []).items():
        expected[token] = expected[token] * (1.5 if expected[token] <= 0 else 1 / 1.5) - 0.7 * count - 0.9
    options = {"repeat_penalty": 1.5, "frequency_penalty": 0.7, "presence_penalty": 0.9, "logit_bias": ((3, 2.5),)}
    before, order = logits.copy(), []
    for _ in logits:
        order.append(pick(logits, history, order, repeat_last_n=window, **options))
    assert order == np.argsort(-expected).tolist()
    assert (logits == before).all()


def test_no_repeat_ngram():
    logits = [4, 3, 2, 1]
    assert pick(logits, [2, 3, 0, 1, 3], no_repeat_ngram=3) == 0
    assert pick(logits, [2, 3, 0, 2, 3], no_repeat_ngram=3) == 1
    assert pick(logits, [0, 0], no_repeat_ngram=2) == 1
    assert pick(logits, [1, 0], no_repeat_ngram=1) == 2
    assert pick(logits, [0], no_repeat_ngram=5) == 0
    with pytest.raises(NoriaError, match="every token"):
        pick(logits, [0, 1, 2, 3], no_repeat_ngram=1)


def test_an_infinite_bias_forces_a_token_unless_it_is_banned():
    assert pick([9, 0], logit_bias=((1, math.inf),), temperature=1) == 1
    assert pick([9, 0], banned=[1], logit_bias=((1, math.inf),)) == 0


@pytest.mark.parametrize("at", [0, 39, 500, 1002])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("options", [{}, {"temperature": 0.8}, OFF], ids=str)
def test_a_logit_that_is_no_number_is_an_error(at, value, options):
    logits = random_logits(1003)
    logits[at] = value
    with pytest.raises(NoriaError, match="NaN"):
        pick(logits, **options)
    with pytest.raises(NoriaError, match="not finite"):
        log_probabilities(pointer(logits), 1003, 0)


@pytest.mark.parametrize(("size", "deviation"), [(1, 1), (33, 40), (150_001, 3)])
def test_log_probabilities(size, deviation):
    logits = random_logits(size, deviation)
    chances = softmax(logits.astype(np.float64))
    best = np.argsort(-logits)[:5].tolist()
    found = log_probabilities(pointer(logits), size, size - 1, top=5)
    assert found.logprob == pytest.approx(math.log(chances[-1]), abs=1e-6)
    assert found.entropy == pytest.approx(-(chances * np.log(chances)).sum(), abs=1e-5)
    assert found.top == [(token, pytest.approx(math.log(chances[token]), abs=1e-6)) for token in best]


@pytest.mark.parametrize("count", [0, 1, 2, 100, 999, 5000])
def test_top_logits_equal_a_stable_sort(count):
    for logits in (random_logits(999).round(), np.arange(999.0)):
        found = [token for token, _ in top_logits(pointer(logits), 999, count)]
        assert found == np.argsort(-logits, kind="stable")[:count].tolist()


def test_options_come_from_the_user_then_the_file_then_the_defaults():
    file = {"general.sampling.temp": 0.25, "general.sampling.top_k": 20, "general.sampling.penalty_repeat": 1.5}
    options = SamplingOptions.resolve(file, temperature=None, top_k=0)
    assert options == SamplingOptions(temperature=0.25, top_k=0, repeat_penalty=1.5, top_p=0.95)
    with pytest.raises(NoriaError, match=r"general\.sampling.*top-p"):
        SamplingOptions.resolve({"general.sampling.top_p": "high"})
    assert SamplingOptions.resolve({"general.sampling.top_p": "high"}, top_p=0.5).top_p == 0.5


@pytest.mark.parametrize(
    "options",
    [{"top_p": 1.5}, {"temperature": math.nan}, {"repeat_penalty": 0.0}, {"top_k": 2**40}, {"logit_bias": ((9, 1),)}],
    ids=str,
)
def test_bad_options_are_usage_errors(options):
    with pytest.raises(UsageError):
        pick([1, 2], **options)


def test_logit_bias_syntax():
    assert [parse_logit_bias(text) for text in ("15+1", "2-inf", "3-.5e1")] == [(15, 1), (2, -math.inf), (3, -5)]
    for text in ("15", "a+1", "-1+1", "1+nan"):
        with pytest.raises(UsageError, match="15043"):
            parse_logit_bias(text)
