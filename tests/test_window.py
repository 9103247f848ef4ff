"""--kv-budget and -ctk: what the model sees, in how much memory, and that reuse never changes it."""

import json
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from noria.engine.generation import Request
from noria.engine.pages import PagePool
from noria.engine.sampling import SamplingOptions
from noria.engine.scoring import passages
from noria.engine.sliding import GONE, SlidingSequence
from noria.engine.window import Window
from ranked import needs_mpi
from tiny_generation import Model

seeded = settings(derandomize=True, deadline=None, database=None)
windows = st.builds(Window, st.sampled_from([192, 256, 448]), st.booleans()).flatmap(
    lambda window: st.integers(0, 300).map(window.keeping)
)
TEXT = "".join(random.Random(0).choices("xyzq#", k=900))  # a token a letter
REPLY = ["-n", 8, "-s", 1, "--ignore-eos", "--logprobs", 2, "--kv-budget", 256]


@seeded
@given(windows, st.integers(2, 1500))
def test_each_token_is_predicted_once_from_its_own_window(window, length):
    tokens, window, predicted = list(range(length)), window._replace(slides=False), []
    for seen, given_count in passages(tokens, window):
        for end in range(given_count, len(seen)):
            assert seen[:end] == window.held_of(tokens[: seen[end]]).tolist()
            assert min(seen[end], window.budget // 2) <= end <= window.budget
        predicted += seen[given_count:]
    assert predicted == tokens[1:]


@seeded
@given(
    windows,
    st.booleans(),
    st.lists(st.tuples(st.integers(0, 700), st.integers(1, 900), st.integers(0, 600)), max_size=6),
)
def test_a_sliding_sequence_holds_what_it_needs_within_its_pool(window, revisits, turns):
    window, rows = window._replace(slides=True, revisits=revisits), 100
    sequence = SlidingSequence(PagePool(-(-window.positions(rows) // 64), None), window)

    def feed(tokens):
        for start in range(0, len(tokens), rows):
            span = sequence.prepare(tokens[start : start + rows], 0)
            assert GONE not in span.pages[: window.kept // 64] + span.pages[window.first_page(span.position) :]
            sequence.commit(span)

    for turn, (back, new, reply) in enumerate(turns):
        prompt = sequence.tokens[: max(len(sequence.tokens) - back, 0)] + [turn] * new
        reused = sequence.sync(prompt)
        feed(prompt[reused:] + [-1] * reply)
        assert sequence.pool.held == len(sequence.held)
        if revisits:
            length = max(reused, len(prompt) - window.budget)
            assert window.resumable(sequence.held, length) == length


def test_reuse_gives_a_cold_runs_bits_however_far_it_goes_back(tiny_gguf):
    warm, cold = (Model(tiny_gguf("llama", "Q8_0"), context=None, budget=256, revisits=True) for _ in range(2))
    text, reused = list(TEXT.encode()), []
    for prompt in [text[:700], text[:700], [*text[:690], 1], [*text[:690], 1, *text[:99]], [*text[:300], 2]]:
        request = Request(prompt, SamplingOptions(seed=1), 300 if not reused else 4, ignore_eos=True, logprobs=1)
        job = warm.reply(request, cold=False)[0]
        assert job.probabilities == cold.reply(request)[0].probabilities
        reused.append(job.reused)
    assert reused == [0, 699, 690, 691, 64]


@pytest.fixture
def reply(noria, tiny_gguf):
    def run(prompt, *arguments):
        done = noria("-m", tiny_gguf("llama", "Q8_0", layers=1), "-p", prompt, *REPLY, *arguments)
        return json.loads(done.stdout) | {"notices": done.stderr}

    return run


def test_only_the_kept_and_the_latest_tokens_count(reply):
    """With one layer, nothing of an evicted token lives on in later ones."""
    whole = reply(TEXT, "--raw", "--keep", 100)
    assert (whole["stats"]["prompt_tokens"], whole["stats"]["evicted_tokens"]) == (900, 704)
    assert "first 128 tokens and at most the latest 128" in whole["notices"]
    assert reply(TEXT[:128] + "z" * 704 + TEXT[832:], "--raw", "--keep", 100)["logprobs"] == whole["logprobs"]
    assert reply(TEXT[:127] + "." + TEXT[128:], "--raw", "--keep", 100)["logprobs"] != whole["logprobs"]
    cut = reply(TEXT[:128] + TEXT[832:], "--raw", "-n", 1, "--temp", 0)["logprobs"][0]["top"]
    assert [pair[1] for pair in cut] == pytest.approx([pair[1] for pair in whole["logprobs"][0]["top"]], abs=0.05)


def test_the_system_prompt_is_kept(reply):
    assert "first 128 tokens" in reply(TEXT, "-sys", TEXT[:90])["notices"]
    assert "keeps only 128 of the system prompt's" in reply("x", "-sys", TEXT[:200])["notices"]


def test_a_prompt_cache_under_a_budget(reply, tmp_path):
    cache = ["--raw", "--prompt-cache", tmp_path / "cache"]
    reply(TEXT, *cache, "-n", 300)
    warm = reply(TEXT[:850] + "..", *cache, "--prompt-cache-ro")
    assert (warm["stats"]["reused_tokens"], warm["logprobs"]) == (850, reply(TEXT[:850] + "..", "--raw")["logprobs"])
    assert "another --kv-budget" in reply(TEXT, *cache, "--keep", 128, "--prompt-cache-ro")["notices"]
    assert "other model settings" in reply(TEXT, *cache, "-ctk", "q8_0")["notices"]


def test_a_chat_goes_on_past_its_window_and_resumes_from_a_save(noria, tiny_gguf, tmp_path):
    def chat(*lines):
        done = noria("-m", tiny_gguf("llama", "Q8_0"), "-i", *REPLY, input="\n".join(lines))
        return [json.loads(line) for line in done.stdout.splitlines()], done.stderr

    turns = [TEXT[start : start + 150] for start in range(0, 750, 150)]
    results, _ = chat(*turns, f"/save {tmp_path / 'chat.json'}", "more", "/undo", "more")
    [resumed], _ = chat(f"/load {tmp_path / 'chat.json'}", "more")
    assert results[-1]["logprobs"] == results[-2]["logprobs"] == resumed["logprobs"]
    assert all(result["stats"]["reused_tokens"] > 750 for result in (*results[-2:], resumed))
    results, notices = chat(*[TEXT] * 6)
    assert notices.count("has outgrown --kv-budget") == 1
    assert max(result["stats"]["prompt_tokens"] for result in results) <= 16 * 256


@needs_mpi
def test_ranks_roll_alike(reply):
    one, two = (reply(TEXT, "--raw", "-ctv", "q8_0", *more)["logprobs"][0] for more in ([], ["--tp-size", 2]))
    assert two["entropy"] == pytest.approx(one["entropy"], abs=0.05)


def test_perplexity(noria, tiny_gguf):
    def score(*arguments):
        return json.loads(noria("perplexity", "-m", tiny_gguf("llama"), "-p", TEXT[:500], "--json", *arguments).stdout)

    whole = score()
    assert score("--kv-budget", 512) == whole
    rolled, small = score("--kv-budget", 192), score("-ctk", "q8_0", "-ctv", "q8_0")
    assert rolled["tokens"] == 499
    assert (
        0
        < abs(math.log(small["perplexity"] / whole["perplexity"]))
        < 0.005
        < abs(math.log(rolled["perplexity"] / whole["perplexity"]))
    )


def test_8_bit_pages_take_53_percent(noria, tiny_gguf):
    def state(*arguments):
        return json.loads(noria("info", "-m", tiny_gguf("llama"), "--json", *arguments).stdout)["plan"]["host"]["state"]

    assert state("-ctk", "q8_0", "-ctv", "q8_0") / state() == 34 / 64
