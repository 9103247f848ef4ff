"""One-shot prompts and the small commands, through the real command line."""

import csv
import json
import math
import subprocess
import sys

import pytest

import tiny_vocabulary
from noria.commands.flags import REFUSED, exact_arguments
from noria.commands.values import size, split_list
from noria.engine import machine
from noria.engine.loading import draw_up
from noria.engine.plan import PlanRequest
from noria.engine.runtime import Repack, Settings
from noria.errors import UsageError
from noria.files.gguf_reader import ModelFile
from tiny_models import write_gguf

TEXT = "Hello world, the quick brown fox is in the garden and the dog is asleep. " * 3


@pytest.fixture
def model(tiny_gguf):
    return ["-m", tiny_gguf("llama", "Q8_0")]


@pytest.fixture
def reply(noria, model):
    def run(*arguments, **options):
        return json.loads(noria(*model, "--json", "-s", 1, "-n", 12, "--ignore-eos", *arguments, **options).stdout)

    return run


def test_stdout_holds_the_reply_alone(noria, model, reply):
    arguments = [*model, "-p", "Hello", "-s", 1, "-n", 12, "--ignore-eos"]
    streamed, whole = noria(*arguments, input=b""), noria(*arguments, "--no-stream", "-q", input=b"")
    result = reply("-p", "Hello")
    assert streamed.stdout == whole.stdout == result["text"].encode() + b"\n"
    assert b"t/s" in streamed.stderr and not whole.stderr
    assert (len(result["token_ids"]), result["finish_reason"]) == (12, "length")
    fixed = "prompt_tokens reused_tokens generated_tokens prefill_tps decode_tps drafted accepted expert_hits"
    assert set(result["stats"]) >= {*fixed.split(), "expert_misses", "bytes_read"}


def test_every_way_to_give_a_prompt_gives_one_reply(reply, tmp_path):
    text, file = "a \\n b\nc\n", tmp_path / "prompt.txt"
    file.write_bytes(b"\xef\xbb\xbf" + (text + "\n").replace("\n", "\r\n").encode())
    templated = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
    harmless = ["--jinja", "-fa", "on", "--no-display-prompt", "--no-warmup", "-ub", 8, "-tb", 1, "-cnv", "-st", "-fa"]
    results = [
        reply("--logprobs", 0, *arguments, input=text + "\n")["logprobs"]
        for arguments in (["-p", text, *harmless], ["-f", file], ["-f", "-"], [], ["--raw", "-p", templated])
    ]
    assert all(result == results[0] for result in results)


def test_old_line_ends_are_newlines_and_an_empty_file_is_no_prompt(noria, model, reply):
    assert (
        reply("--raw", "--logprobs", 0, input="a\rb\r")["logprobs"]
        == reply("--raw", "--logprobs", 0, "-p", "a\nb")["logprobs"]
    )
    assert "empty" in noria.error(*model, "-f", "/dev/null")


def test_the_standard_input_gives_one_text_only(noria, model, reply):
    assert "only one" in noria.error(*model, "-sysf", "-", input="rules", code=2)
    assert reply("-sysf", "-", "-p", "a", input="rules")["token_ids"] == reply("-sys", "rules", "-p", "a")["token_ids"]


def test_a_template_file_gets_the_system_message_and_the_variables(reply, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{% for m in messages %}{{ m.content }}{{ mark }}{% endfor %}\n")
    arguments = ["--chat-template-file", template, "--chat-template-kwargs", '{"mark": "|"}', "-sys", "a", "-p", "b"]
    assert reply(*arguments, "--logprobs", 0)["logprobs"] == reply("--raw", "-p", "a|b|", "--logprobs", 0)["logprobs"]


@pytest.mark.parametrize(("family", "type"), [("llama", "Q4_K"), ("qwen3moe", "Q8_0")])
def test_log_probabilities_are_the_same_bits_under_every_machine_option(noria, tiny_gguf, family, type):
    def logprobs(options):
        arguments = ["-m", tiny_gguf(family, type), "-p", TEXT, "-n", 20, "-s", 3, "--ignore-eos", "--logprobs", 5]
        return json.loads(noria(*arguments, *options.split()).stdout)["logprobs"]

    expected = logprobs("-t 1 --repack off")
    assert len(expected) == 20 and all(len(token["top"]) == 5 and token["logprob"] < 0 for token in expected)
    for options in ("-t 2 -b 1 --repack on", "-t 2 -b 7 --repack off --no-mmap", "-t 64 -b 33 --repack on -dio --pld"):
        assert logprobs(options) == expected
    assert logprobs("--stream-experts on --expert-cache 200K") == expected


def test_logprobs_are_the_models_own_whatever_the_sampler_does(reply):
    plain, steered = (reply("-p", "a", "--logprobs", 320, *more) for more in ([], ["--temp", 3, "-l", "97+100"]))
    first = steered["logprobs"][0]
    assert first["top"] == plain["logprobs"][0]["top"] and [97, first["logprob"]] in first["top"]
    assert sum(math.exp(logprob) for _, logprob in first["top"]) == pytest.approx(1)
    assert first["entropy"] == pytest.approx(-sum(math.exp(logprob) * logprob for _, logprob in first["top"]), 1e-4)


def test_stop_strings_and_end_tokens_end_a_reply(noria, model, reply):
    stopped = reply("-p", "aaa", "-l", "97+100", "-r", "x", "-r", "aaa")
    assert (stopped["text"], stopped["finish_reason"]) == ("", "stop")
    ended = json.loads(noria(*model, "-p", "a", "--json", "-l", f"{tiny_vocabulary.EOS}+100").stdout)
    assert (ended["text"], ended["finish_reason"]) == ("", "eos")


@pytest.mark.parametrize("length", [63, 64])
def test_a_full_window_stops_with_a_notice(noria, model, length):
    done = noria(*model, "--raw", "-c", 64, "-p", "x" * length, "--ignore-eos", "--json", "-q")
    result = json.loads(done.stdout)
    assert (len(result["token_ids"]), result["finish_reason"]) == (64 - length, "context")
    assert "64 tokens is full" in done.stderr


@pytest.mark.parametrize(("length", "words"), [(0, ["empty"]), (65, ["65", "64"]), (3_000_000, ["3000000", "64"])])
def test_a_prompt_that_cannot_run_is_a_clean_error(noria, model, length, words):
    message = noria.error(*model, "--raw", "-c", 64, "-f", "-", input="x" * length)
    assert all(word in message for word in words)


def test_a_model_of_a_million_positions_runs_without_a_window_being_named(noria, tiny_gguf):
    done = noria("-m", tiny_gguf("llama", context=1 << 20), "-p", "a", "-n", 3, "--ignore-eos", "--json")
    assert len(json.loads(done.stdout)["token_ids"]) == 3


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("-mli", "-mli"),
        ("-fit off", "-fit"),
        ("--kv-budget 64", "--kv-budget must be at least 192"),
        ("--keep 4", "--keep needs --kv-budget"),
        ("--kv-budget 256 --keep 129", "can keep 128 at most"),
        ("--context=", "--context"),
        ("-ctk q4_0", "-ctk"),
        ("--quant q9_9", "q9_9"),
        ("--tempp 1", "--temp?"),
        ("--top-p 2", "--top-p"),
        ("--raw --chat", "--raw"),
        ("-f x", "-f"),
        ("--prompt-cache=", "--prompt-cache"),
        ("two words", "quotes"),
    ],
)
def test_wrong_usage_is_refused_by_name(noria, model, arguments, named):
    assert named in noria.error(*model, "-p", "a", *arguments.split(), code=2)


def test_a_missing_command_is_refused_by_name(noria):
    assert "nonsense" in noria.error("nonsense", code=2)


def test_no_refused_flag_is_read_as_a_short_flag_with_its_value():
    for flag in REFUSED:
        with pytest.raises(UsageError, match=f"{flag} is not supported"):
            exact_arguments([flag, "1"], {"-m": True, "-f": True, "-s": True, "-n": True, "-t": True})


def test_a_value_may_look_like_a_flag():
    assert exact_arguments(["-p", "-mli", "--top_k=-1"], {"-p": True, "--top-k": True}) == [
        "-p",
        "-mli",
        "--top-k",
        "-1",
    ]


def test_sizes_and_lists():
    assert [size(text) for text in ("600M", "1.5g", "2KiB", "7")] == [600 << 20, 3 << 29, 2048, 7]
    assert split_list("1-3,0-32+16,1-8*4,x") == ["1", "2", "3", "0", "16", "32", "1", "4", "x"]
    with pytest.raises(ValueError, match="more than"):
        split_list("0-9*2")


def test_a_file_that_is_not_utf8_is_a_clean_error(noria, model):
    assert "byte 3" in noria.error(*model, input=b"caf\xe9")
    assert "UTF-16" in noria.error(*model, input="café".encode("utf-16"))


def test_help_and_version(noria):
    assert all(word in noria("--help").stdout for word in ("perplexity", "--pld-fixed-k", "--expert-cache"))
    assert "--repetitions" in noria("help", "bench").stdout
    assert noria("--version").stdout.startswith("noria 0.")


def test_a_reply_imports_nothing_heavy(model):
    command = [sys.executable, "-X", "importtime", "-m", "noria", *model, "-p", "a", "-n", "1"]
    lines = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in imported
    assert not imported & {"numpy", "pydantic", "rich", "jinja2", "tqdm", "gguf", "prompt_toolkit", "huggingface_hub"}


def test_tokenize_takes_the_text_unchanged_from_a_vocabulary_alone(noria, tmp_path):
    metadata = tiny_vocabulary.gguf_metadata(320) | {"tokenizer.ggml.add_bos_token": True}
    vocabulary = write_gguf(tmp_path / "vocabulary.gguf", metadata)

    def ids(*arguments):
        done = noria("tokenize", "-m", vocabulary, "-f", "-", "--json", *arguments, input=b"\0<|im_end|>\r\n")
        return json.loads(done.stdout)["ids"]

    assert ids() == [tiny_vocabulary.BOS, 0, tiny_vocabulary.EOS, 13, 10]
    assert ids("--no-bos", "--no-parse-special") == list(b"\0<|im_end|>\r\n")


def test_perplexity_scores_every_token_after_a_windows_first(noria, model, reply):
    def score(text, *arguments):
        return json.loads(noria("perplexity", *model, "-p", text, "--json", *arguments).stdout)

    logprobs = [token["logprob"] for token in reply("--raw", "-p", "x", "-l", "122+100", "--logprobs", 0)["logprobs"]]
    expected = pytest.approx(math.exp(-sum(logprobs) / 12), 1e-12)
    assert score("x" + "z" * 12) == {"perplexity": expected, "tokens": 12}
    assert score(("x" + "z" * 12) * 3, "-c", 13, "-b", 5) == {"perplexity": expected, "tokens": 36}
    assert "at least 2" in noria.error("perplexity", *model, "-p", "x")


def test_bench_measures_every_combination(noria, model):
    arguments = ["bench", *model, "-p", "8,16", "-n", 4, "-d", "0,70", "-r", 2]
    rows = json.loads(noria(*arguments, "-o", "json").stdout)
    shapes = [(row["n_prompt"], row["n_gen"], row["n_depth"]) for row in rows]
    assert shapes == [(p, n, depth) for depth in (0, 70) for p, n in ((8, 0), (16, 0), (0, 4))]
    assert all(len(row["samples_ts"]) == 2 and row["avg_ts"] == sum(row["samples_ts"]) / 2 for row in rows)
    assert len(list(csv.DictReader(noria(*arguments, "-o", "csv", "-b", "4,8").stdout.splitlines()))) == 12
    assert all(word in noria(*arguments).stdout for word in ("GB/s", "tg4 @ d70"))


@pytest.mark.parametrize(("free", "repack"), [(1 << 40, Repack.AUTO), (1 << 20, Repack.OFF)])
def test_weights_beyond_memory_are_not_copied(tiny_gguf, monkeypatch, free, repack):
    monkeypatch.setattr(machine, "available_memory", lambda *_: free)
    blueprint = draw_up(ModelFile.open(tiny_gguf("llama")), PlanRequest(), Settings(), "cpu", None, print)
    assert blueprint.settings.repack is repack


def test_info_shows_the_plan_and_the_program(noria, tiny_gguf):
    arguments = ["info", "-m", tiny_gguf("qwen3moe", "Q8_0"), "--expert-cache", "200K", "-c", 128, "--program"]
    facts = json.loads(noria(*arguments, "--json").stdout)
    assert (facts["plan"]["context"], facts["plan"]["stream_experts"]) == (128, True)
    assert facts["metadata"]["general.architecture"] == "qwen3moe" and facts["cpu_tier"] in facts["cpu_tiers"]
    assert all(word in noria(*arguments).stdout for word in ("Memory plan", "streamed", "attention"))


def test_info_prints_the_metadata_of_a_model_that_cannot_run(noria, tiny_gguf):
    done = noria.run("info", "-m", tiny_gguf("llama", metadata={"general.architecture": "unheard"}))
    assert done.returncode == 1 and "unheard" in done.stderr and "tiny llama" in done.stdout


def test_profile_and_verbose_go_to_stderr(noria, model):
    done = noria(*model, "-p", "a", "-n", 2, "--json", "--profile", "-v")
    assert json.loads(done.stdout) and all(word in done.stderr for word in ("attention", "host memory", "seed"))
