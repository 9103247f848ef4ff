"""Text, sampling and lookup through the command line."""

import json

import pytest

import tiny_vocabulary
from noria.engine.generation import Request
from noria.engine.sampling import SamplingOptions
from tiny_generation import Model

FEW_LETTERS = ["-l", "97+12", "-l", "98+12", "-l", "99+12"]


@pytest.fixture(scope="module")
def reply(noria, tiny_gguf):
    def run(*arguments, metadata=None, **options):
        result = noria("-m", tiny_gguf(metadata=metadata), "-t", 1, "--json", *arguments, **options)
        return json.loads(result.stdout) | {"stderr": result.stderr}

    return run


def test_every_sampling_option_reaches_the_sampler(reply, tiny_gguf):
    given = {"temperature": 1.5, "top_k": 9, "top_p": 0.9, "min_p": 0.1, "repeat_penalty": 1.05, "repeat_last_n": 20}
    given |= {"frequency_penalty": 0.1, "presence_penalty": 0.2, "no_repeat_ngram": 2, "seed": 4}
    flags = [item for name, value in given.items() for item in ("--" + name.replace("_", "-"), value)]
    ids = reply("--raw", "-p", "abc", "-n", 150, "--ignore-eos", *flags, "--logit-bias", "97+4")["token_ids"]
    given["logit_bias"] = ((97, 4.0),)
    model = Model(tiny_gguf())

    def output(options):
        return model.reply(Request(list(b"abc"), SamplingOptions(**options), 150, ignore_eos=True))[0].output

    assert ids == output(given)
    for left_out in given:
        assert ids != output({name: value for name, value in given.items() if name != left_out}), left_out


def test_sampling_defaults_come_from_the_file(reply):
    arguments = ["-p", "abc", "-n", 20, "-s", 1]
    from_file = reply(*arguments, metadata={"general.sampling.top_k": 1})["token_ids"]
    assert from_file == reply(*arguments, "--temp", 0)["token_ids"] != reply(*arguments)["token_ids"]


def test_lookup_leaves_the_turns_of_a_chat_as_they_are(noria, tiny_gguf):
    def chat(*lookup):
        arguments = ["-m", tiny_gguf(), "-t", 1, "-i", "--logprobs", 1, "-n", 40, "-s", 1, "--temp", 3, *FEW_LETTERS]
        turns = list(map(json.loads, noria(*arguments, *lookup, input="abcabc\ncab\nbca\n").stdout.splitlines()))
        stats = [turn.pop("stats") for turn in turns]
        return (turns, [turn["reused_tokens"] for turn in stats]), sum(turn["accepted"] for turn in stats)

    plain, accepted = chat()
    assert (len(plain[0]), accepted) == (3, 0)
    assert chat("--pld")[0] == plain
    fixed, accepted = chat("--pld", "--pld-fixed-k", "--pld-k", 5, "--pld-ngram", 1, "--pld-min-hist", 0)
    assert fixed == plain
    assert accepted


def test_a_loop_is_named_once_and_is_not_drafted(reply):
    arguments = ["-p", "x", "-n", 200, "-l", "97+inf", "--pld"]
    guarded, unguarded = reply(*arguments), reply(*arguments, "--pld-no-guard", "--pld-fixed-k")
    assert guarded["text"] == unguarded["text"] == "a" * 200
    assert guarded["stderr"].count("stuck in a loop") == unguarded["stderr"].count("stuck in a loop") == 1
    assert guarded["stats"]["accepted"] < 5 < unguarded["stats"]["accepted"]
    assert "it looped" in unguarded["stderr"]


def test_a_megabyte_of_one_character_and_a_nul(noria, tiny_gguf):
    text = "q" * 10**6 + " " * 10**6 + "7" * 10**6 + "\0"
    ids = json.loads(noria("tokenize", "-m", tiny_gguf(), "-f", "-", "--json", input=text).stdout)["ids"]
    assert "".join(tiny_vocabulary.TOKENS[token] for token in ids) == text.replace(" ", "Ġ").replace("\0", "Ā")


def test_text_is_utf8_in_the_c_locale(noria, tiny_gguf):
    locale = {"LC_ALL": "C", "LANG": "C"}
    ids = json.loads(noria("tokenize", "-m", tiny_gguf(), "-p", "é🙂", "--json", env=locale).stdout)["ids"]
    assert bytes(ids) == "é🙂".encode()
    cut_short = noria("-m", tiny_gguf(), "-p", "é", "-n", 1, "-l", "240+inf", env=locale)
    assert cut_short.stdout == "\ufffd\n"


@pytest.mark.parametrize("arguments", [["-p", b"caf\xe9"], ["-p", "x", "-sys", b"\xff"], ["-p", "x", "-r", b"\xff"]])
def test_invalid_bytes_in_an_argument_are_a_clean_error(noria, tiny_gguf, arguments):
    assert "UTF-8" in noria.error("-m", tiny_gguf(), *arguments, code=2)


def test_raw_works_where_the_template_does_not(noria, reply, tiny_gguf):
    broken = {"tokenizer.chat_template": "{{ ''.__class__.__mro__ }}"}
    assert "--raw" in noria.error("-m", tiny_gguf(metadata=broken), "-p", "x")
    assert len(reply("--raw", "-p", "x", "-n", 2, "--ignore-eos", metadata=broken)["token_ids"]) == 2


def test_an_unknown_pre_tokenizer_and_a_missing_one(noria, reply, tiny_gguf):
    assert "'mystery'" in noria.error("-m", tiny_gguf(metadata={"tokenizer.ggml.pre": "mystery"}), "-p", "x")
    assert reply("-p", "x", "-n", 1, metadata={"tokenizer.ggml.pre": None})["stderr"].count("pre-tokenizer") == 1


def test_a_template_that_rewrites_earlier_turns_reuses_what_comes_before_them(noria, tiny_gguf):
    template = "{% for m in messages %}{{ m.content if m.role == 'user' else '#' }};{% endfor %}"
    arguments = ["-i", "--json", "-n", 3, "-l", "97+inf"]
    result = noria("-m", tiny_gguf(metadata={"tokenizer.chat_template": template}), *arguments, input="123\n45\n")
    second = json.loads(result.stdout.splitlines()[1])["stats"]
    assert (second["prompt_tokens"], second["reused_tokens"]) == (len("123;#;45;"), len("123;"))
