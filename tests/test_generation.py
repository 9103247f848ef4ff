"""A reply with drafts is the plain run's: its tokens, text, probabilities, state and next turn."""

import random
from dataclasses import replace

import pytest

from noria.engine.drafting import Drafter, LookupOptions
from noria.engine.generation import Request
from noria.engine.sampling import SamplingOptions
from streamed_models import load, slots, write_uneven_model
from tiny_generation import CONTEXT, Model
from tiny_vocabulary import EOS

PROMPT = list(b"abcabd abcab dcba abcd " * 2)
# A random model repeats itself only if it has few tokens to choose from.
FEW_LETTERS = tuple((letter, 12.0) for letter in b"abcd")
SAMPLINGS = {
    "greedy": SamplingOptions(temperature=0, logit_bias=FEW_LETTERS),
    "default": SamplingOptions(seed=1, logit_bias=FEW_LETTERS),
    "hot": SamplingOptions(temperature=2, top_k=0, top_p=1, min_p=0, seed=2, logit_bias=FEW_LETTERS),
    "penalties": SamplingOptions(
        seed=3, repeat_penalty=1.1, frequency_penalty=0.1, presence_penalty=0.5, repeat_last_n=9, logit_bias=FEW_LETTERS
    ),
    "no-repeats": SamplingOptions(temperature=0, no_repeat_ngram=5, logit_bias=FEW_LETTERS),
}
LOOKUPS = {
    "adaptive": LookupOptions(),
    "fixed": LookupOptions(adaptive=False),
    "unguarded": LookupOptions(k=31, ngram=1, min_history=0, adaptive=False, guard=False),
}


class Clairvoyant(Drafter):
    """Drafts what the model will say if nothing stops it, but for a share of wrong tokens."""

    def __init__(self, text, width=31, wrong=0.0):
        super().__init__(LookupOptions(), print)
        self._text, self._width, self._wrong, self._random = text, width, wrong, random.Random(0)

    def propose(self, limit):
        future = self._text[len(self._guesser.index.tokens) :][: min(limit, self._width)]
        return [token ^ (self._random.random() < self._wrong) for token in future]


@pytest.fixture(scope="module")
def dense(tiny_gguf):
    return Model(tiny_gguf("llama", "Q8_0"))


@pytest.fixture(scope="module", params=["dense", "experts", "streamed", "narrow"])
def model(request, dense, tiny_gguf, tmp_path_factory):
    if request.param == "streamed":
        path = write_uneven_model(tmp_path_factory.mktemp("streamed") / "model.gguf")
        return Model(path, expert_cache=slots(load(path), 12)["expert_cache_bytes"])
    if request.param == "narrow":
        return Model(tiny_gguf("llama", "Q8_0"), rows=3)
    return dense if request.param == "dense" else Model(tiny_gguf("granitemoe", "Q4_K"))


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_lookup_changes_nothing(model, sampling):
    request = Request(PROMPT, SAMPLINGS[sampling], 100, ignore_eos=True, logprobs=2)
    _, plain = model.reply(request)
    drafted = accepted = 0
    for name, options in LOOKUPS.items():
        job, seen = model.reply(request, Drafter(options, print))
        assert seen == plain, name
        drafted, accepted = drafted + job.drafted, accepted + job.accepted
    assert 0 < accepted <= drafted


@pytest.mark.parametrize("width", [1, 2, 7, 15, 16, 31])
def test_any_draft_changes_nothing(model, width):
    request = Request(PROMPT, SamplingOptions(seed=width, repeat_penalty=1.3), ignore_eos=True, logprobs=0)
    job, plain = model.reply(request)
    job, seen = model.reply(request, Clairvoyant(PROMPT + job.output, width, wrong=0.15))
    assert seen == plain
    assert 0 < job.accepted < job.drafted


def assert_ends_alike(model, request, endless, reason):
    """The drafts run on past the end of the reply. Then comes another turn."""
    runs = []
    for drafter in (None, Clairvoyant(PROMPT + endless + [1] * 32)):
        job, first = model.reply(request, drafter)
        assert job.finish_reason == reason
        assert drafter is None or job.accepted >= (len(job.output) - 2) * 0.9
        prompt = [*(PROMPT + job.output)[: CONTEXT - 12], *b"ab"]
        runs.append((first, model.reply(replace(request, prompt=prompt, max_tokens=8), drafter, cold=False)[1]))
    assert runs[0] == runs[1]


LETTERS = SamplingOptions(seed=5, repeat_penalty=1.2, logit_bias=tuple((letter, 12.0) for letter in range(65, 123)))


@pytest.mark.parametrize("place", [1, 2, 9, 32, 33, 34])
def test_an_end_token_in_a_draft(dense, place, monkeypatch):
    request = Request(PROMPT, LETTERS, logprobs=1)
    endless = dense.reply(request)[0].output
    monkeypatch.setattr(dense.tokenizer, "end_tokens", {endless[place]})
    assert_ends_alike(dense, request, endless, "eos")


@pytest.mark.parametrize("place", [0, 1, 9, 30, 31, 32, 33])
def test_a_stop_string_in_a_draft(dense, place):
    endless = dense.reply(Request(PROMPT, LETTERS))[0].output
    stop = dense.tokenizer.decode(endless[place : place + 3])
    assert_ends_alike(dense, Request(PROMPT, LETTERS, stops=[stop], logprobs=1), endless, "stop")


@pytest.mark.parametrize("limit", [0, 1, 2, 3, 18, 19, 33, 34, None])
def test_the_limit_or_the_last_slot_in_a_draft(dense, limit):
    endless = dense.reply(Request(PROMPT, LETTERS))[0].output
    assert len(PROMPT + endless) == CONTEXT
    request = Request(PROMPT, LETTERS, limit, logprobs=1)
    assert_ends_alike(dense, request, endless, "context" if limit is None else "length")


def test_one_drafter_serves_turns_that_grow_and_turns_that_are_rewritten(model):
    def chat(drafter):
        model.sequence.roll_back(0)
        prompt, turns = PROMPT, []
        for kept in (None, 30, None, 1, None):
            job, seen = model.reply(Request(prompt, SAMPLINGS["penalties"], 25), drafter, cold=False)
            turns.append(seen)
            prompt = [*(prompt + job.output)[:kept], EOS, *b"abcab"]
        return turns

    plain = chat(None)
    assert all(chat(Drafter(options, print)) == plain for options in LOOKUPS.values())


def test_a_prompt_that_is_shortened_in_mid_reply(dense):
    request = Request(PROMPT * 3, SAMPLINGS["default"], 60, shorten=lambda _: PROMPT)
    job, plain = dense.reply(request)
    assert len(job.output) == 60 > CONTEXT - len(request.prompt)
    assert dense.reply(request, Drafter(LOOKUPS["unguarded"], print))[1] == plain
