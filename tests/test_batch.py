"""`noria batch`, and `--json-schema`."""

import json
import signal
import subprocess

import jsonschema
import pytest

from ranked import needs_mpi
from served import write_parrot

SCHEMA = {
    "type": "object",
    "properties": {
        "word": {"type": "string", "maxLength": 6},
        "count": {"type": "integer", "maximum": 9, "minimum": 0},
    },
    "required": ["word", "count"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def model(tiny_gguf):
    return tiny_gguf("llama", "Q8_0")


def jsonl(*lines):
    return "".join(json.dumps(line) + "\n" for line in lines)


def results(text):
    return [json.loads(line) for line in text.splitlines()]


def test_results_come_in_order_and_equal_the_command_lines(noria, model):
    common = ["-m", model, "-s", 5, "-n", 20, "--logprobs", 1, "-sys", "Be brief."]
    lines = [{"prompt": "Hello", "max_tokens": 200, "id": "long"}, {"url": "/", "body": {"prompt": "Hello", "n": 2}}]
    lines += [{"messages": [{"role": "user", "content": "Hello"}], "seed": 6.0, "temprature": 0}] * 40
    done = noria("batch", "-", "-np", 4, *common, input=jsonl(*lines))
    first, second, *rest = rows = results(done.stdout)
    assert [row["line"] for row in rows] == list(range(1, 43)) and first["id"] == "long"
    alone = json.loads(noria(*common, "-p", "Hello").stdout)
    assert second["choices"][0] | {"stats": 0} == alone | {"stats": 0}
    assert first["logprobs"][:20] == alone["logprobs"]
    assert all(row["logprobs"] == second["choices"][1]["logprobs"] != alone["logprobs"] for row in rest)
    assert done.stderr.count("temprature") == 1


def test_a_line_for_the_completions_url_is_continued_as_it_is(noria, model):
    common, line = ["-m", model, "-s", 5, "-n", 8, "--json"], {"url": "/v1/completions", "body": {"prompt": "Hello"}}
    (result,) = results(noria("batch", "-", *common[:-1], input=jsonl(line)).stdout)
    assert result["token_ids"] == json.loads(noria(*common, "--raw", "-p", "Hello").stdout)["token_ids"]


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_bad_lines_are_reported_while_the_rest_go_on(noria, model, tmp_path, end):
    good = '{"prompt": "café \u2028"}'.encode()
    lines = [b"\xef\xbb\xbf" + good, b"", b"  ", b"{", b"[1]", b'{"text": "a"}', b'{"prompt": "\xe9"}']
    lines += [b'{"prompt": "a", "top_p": 7, "id": 8}', b'{"prompt": "' + b"x" * 600 + b'"}', good]
    (path := tmp_path / "in.jsonl").write_bytes(end.join(lines))
    done = noria.run("batch", path, "-m", model, "-n", 4, "-s", 1)
    first, *bad, last = results(done.stdout)
    assert (first["line"], last["line"], first["token_ids"]) == (1, 10, last["token_ids"])
    causes = {4: "JSON", 5: "object", 6: "prompt", 7: "UTF-8", 8: "top_p", 9: "512"}
    assert [row["line"] for row in bad] == list(causes) and all(causes[row["line"]] in row["error"] for row in bad)
    assert bad[4]["id"] == 8 and done.returncode == 1 and "6 of 8 lines failed" in done.stderr


def test_files_that_cannot_be_read_and_one_that_is_empty(noria, model, tmp_path):
    path = tmp_path / "in.jsonl"
    assert "No such file" in noria.error("batch", path, "-m", model)
    path.write_text('{"prompt": "a"}\n', encoding="utf-16")
    assert "UTF-16" in noria.error("batch", path, "-m", model)
    assert not noria("batch", "-", "-m", model).stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_loses_no_result(noria, tiny_gguf, number):
    command = noria.command("batch", "-", "-m", tiny_gguf("llama", "Q8_0", context=1 << 20), "--ignore-eos", "-t", 1)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            lines = [{"prompt": "a", "max_tokens": 2000}, {"prompt": "b"}, {"prompt": "c", "max_tokens": 2}]
            process.stdin.write(jsonl(*lines))
            process.stdin.flush()
            assert json.loads(process.stdout.readline())["line"] == 1
            process.send_signal(number)
            unfinished, held = results(process.stdout.read())
            assert process.wait(60) == 130
        finally:
            process.kill()
    assert unfinished == {"line": 2, "error": "interrupted"} and len(held["token_ids"]) == 2


def test_a_reader_that_leaves_ends_the_run_quietly(noria, model):
    command = noria.command("batch", "-", "-m", model, "-n", 2, "-q")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        _, errors = process.communicate(b'{"prompt": "a"}\n' * 50, timeout=120)
    assert (process.returncode, errors) == (1, b"")


@needs_mpi
def test_a_batch_on_ranks_equals_its_solo_runs_there(noria, model):
    lines = jsonl(*({"prompt": "abc" * 30 + "x" * count, "max_tokens": 150} for count in range(6)))
    common = ["batch", "-", "-m", model, "--tp-size", 2, "-s", 1, "--ignore-eos", "--logprobs", 0]
    runs = [noria(*common, *options, input=lines).stdout for options in (["--pool", 512], ["-np", 1])]
    assert [row["logprobs"] for row in results(runs[0])] == [row["logprobs"] for row in results(runs[1])]


def test_a_template_that_lists_no_tools_gets_them_in_the_system_message(noria, tmp_path):
    tags = ["<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"]
    template = "{% for m in messages %}{{ m.content }}{% endfor %}{# " + "".join(tags) + " #}"
    model = write_parrot(tmp_path / "model.gguf", [*tags[:2], "now", tags[2], "{}", tags[3]], tags, template)
    line = {
        "messages": [{"role": "user", "content": "?"}],
        "tools": [{"type": "function", "function": {"name": "now"}}],
    }
    (row,) = results(noria("batch", "-", "-m", model, "--temp", 0, input=jsonl(line)).stdout)
    assert row["message"]["tool_calls"][0]["function"] == {"name": "now", "arguments": "{}"}
    assert row["stats"]["prompt_tokens"] > 50


def test_a_schema_binds_a_reply_with_or_without_drafts(noria, model, tmp_path):
    (path := tmp_path / "schema.json").write_text(json.dumps(SCHEMA), encoding="utf-8-sig")
    common = ["-m", model, "-s", 1, "--temp", 2]
    text = noria(*common, "-p", 'say {"word": "count": ', "-j", json.dumps(SCHEMA)).stdout
    jsonschema.validate(json.loads(text), SCHEMA)
    line = jsonl({"prompt": 'say {"word": "count": '})
    (row,) = results(noria("batch", "-", *common, "-jf", path, "--pld-fixed-k", input=line).stdout)
    assert row["text"] + "\n" == text and row["stats"]["accepted"]


def test_a_schema_that_cannot_be_enforced_is_a_clean_error(noria, model):
    assert "uniqueItems" in noria.error("-m", model, "-p", "a", "-j", '{"type": "array", "uniqueItems": true}')
    assert "ignore-eos" in noria.error("-m", model, "-p", "a", "-j", "{}", "--ignore-eos", code=2)
