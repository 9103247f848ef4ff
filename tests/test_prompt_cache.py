"""--prompt-cache: a hit gives a cold run's bits, and anything else is a miss with its reason."""

import json
import stat
import subprocess

import pytest

from noria.engine.runtime import cpu_tiers
from noria.files.saved_state import Header, StateMiss, StateReader, open_state, write_state

PROMPT = "xyzzq" * 30  # a token a letter, so three pages


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "prompt.state"


@pytest.fixture
def run(noria, tiny_gguf, cache):
    def run(*arguments, prompt=PROMPT, cached=True, seed=0, **options):
        arguments = ["--raw", "-p", prompt, "-n", 6, "-s", 1, "--ignore-eos", "--logprobs", 2, "-q", *arguments]
        model = tiny_gguf("llama", "Q8_0", seed=seed)
        done = noria("-m", model, *arguments, *["--prompt-cache", cache] * cached, **options)
        result = json.loads(done.stdout)
        return result["logprobs"], result["stats"]["reused_tokens"], done.stderr

    return run


@pytest.mark.parametrize(
    ("prompt", "reused"),
    [(PROMPT, 149), (PROMPT[:64], 63), (PROMPT + "#" * 50, 150), (PROMPT[:70] + "#" + PROMPT[71:], 70), ("#", 0)],
    ids=["again", "prefix", "extension", "one token changed", "unrelated"],
)
def test_a_cached_run_gives_the_bits_of_a_cold_one(run, prompt, reused):
    run("-t", 1, "--repack", "off")
    assert run("-b", 7, "--repack", "on", prompt=prompt) == (run(prompt=prompt, cached=False)[0], reused, "")


def test_the_file_is_private_and_written_only_when_it_gains(run, cache):
    run("-n", 0)
    written = cache.stat()
    assert stat.S_IMODE(written.st_mode) == 0o600
    assert [run()[1], run(prompt=PROMPT[:100])[1], run("--prompt-cache-ro", prompt=PROMPT + "##")[1]] == [149, 99, 150]
    assert cache.stat().st_ino == written.st_ino


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: flip(data, len(data) // 2), "damaged"),
        (lambda data: data[:8] + b"\x63" + data[9:], "version 99"),
    ],
)
def test_a_damaged_file_is_a_miss_and_is_replaced(run, cache, damage, reason):
    expected = run()[0]
    cache.write_bytes(damage(cache.read_bytes()))
    logprobs, reused, notice = run()
    assert (logprobs, reused) == (expected, 0) and reason in notice
    assert run() == (expected, 149, "")


def test_no_cut_and_no_flipped_bit_goes_unnoticed(cache):
    def read():
        with open_state(cache) as file:
            return [bytes(page) for page in StateReader(file).pages(2)]

    write_state(cache, Header({"weights": "w"}, [1, 2], 4, 2), [b"abcd", b"efgh"])
    assert read() == [b"abcd", b"efgh"]
    whole = cache.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], flip(whole, at)):
            cache.write_bytes(damaged)
            with pytest.raises(StateMiss):
                read()


def test_other_weights_or_settings_are_a_miss(run):
    misses = [([], {"seed": 1}, "other weights"), (["--num-layers", 1], {}, "settings")]
    misses += [([], {"env": {"NORIA_ISA": tier}}, "CPU tier") for tier in cpu_tiers()[1:2]]
    run(env={"NORIA_ISA": cpu_tiers()[0]})
    for arguments, options, reason in misses:
        _, reused, notice = run(*arguments, "--prompt-cache-ro", **options)
        assert reused == 0 and reason in notice


def test_weights_that_change_in_place_are_a_miss(run, tiny_gguf, tmp_path):
    model = tmp_path / "model.gguf"
    model.write_bytes(tiny_gguf("llama", "Q8_0").read_bytes())
    run("-m", model)
    model.write_bytes(flip(model.read_bytes(), model.stat().st_size - 1000))
    assert "other weights" in run("-m", model)[2]


def test_a_file_of_another_kind_is_left_alone(run, cache):
    cache.write_text("my notes")
    assert "not a saved state" in run()[2] and cache.read_text() == "my notes"


def test_two_writers_leave_one_whole_file(noria, run, tiny_gguf, cache):
    arguments = ["-m", tiny_gguf("llama", "Q8_0", seed=0), "--raw", "-n", 1, "--prompt-cache", cache, "-p"]
    writers = [subprocess.Popen(noria.command(*arguments, PROMPT + end), stdout=subprocess.DEVNULL) for end in "#%"]
    assert [writer.wait(60) for writer in writers] == [0, 0]
    assert run() == (run(cached=False)[0], 149, "")
    assert list(cache.parent.iterdir()) == [cache]
