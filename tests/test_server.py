"""`noria serve` as a process, through the official client and through plain HTTP."""

import json
import random
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import jsonschema
import openai
import pydantic
import pytest

from noria.engine.generation import Request
from noria.engine.sampling import SamplingOptions
from ranked import needs_mpi
from served import Server, eventually, write_parrot
from tiny_generation import Model

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client, of text completions

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
LETTERS = dict.fromkeys(map(str, b"abcd"), 12)
WEATHER = {"type": "object", "properties": {"city": {"enum": ["Zürich", "Oslo"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "now"}},
]
SCRIPT = ["<think>", "\nLet me ", "see.\n", "</think>", "\n\nOne ", "moment.", "\n<tool_"]
SCRIPT += ['call>\n{"name": "weather", "argu', 'ments": {"city": "Zürich"}}\n', "</tool_call>"]
SCRIPT += ['\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>']


@pytest.fixture(scope="module")
def model(tiny_gguf):
    return tiny_gguf("llama", "Q8_0")


@pytest.fixture(scope="module")
def server(noria, model, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    with Server(noria, log, "-m", model, "-a", "tiny", "--pool", 768, "-np", 6, "--max-body", "1M") as server:
        yield server


@pytest.fixture(scope="module")
def parrot(noria, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parrot")
    path = write_parrot(folder / "parrot.gguf", SCRIPT, controls=["</tool_call>"])
    with Server(noria, folder / "log", "-m", path, "--temp", 0) as server:
        yield server


def chat(server, messages=HELLO, **fields):
    return server.client.chat.completions.create(model="any", messages=messages, **fields)


def events(text):
    *lines, done = [line.removeprefix("data: ") for line in text.split("\n\n") if line]
    assert done == "[DONE]"
    return [json.loads(line) for line in lines]


def test_a_chat_completion_is_the_command_lines_reply(server, noria, model):
    alone = json.loads(noria("-m", model, "-p", "Hello", "-n", 12, "-s", 7, "--temp", 1.5, "--logprobs", 2).stdout)
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]}]
    fields = {"seed": 7, "temperature": 1.5, "max_completion_tokens": 12, "logprobs": True, "top_logprobs": 2}
    whole = chat(server, parts, stop=None, **fields)
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason, whole.model) == (alone["text"], "length", "tiny")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (alone["stats"]["prompt_tokens"], 12)
    scores = [[each.logprob, *(top.logprob for top in each.top_logprobs)] for each in choice.logprobs.content]
    assert scores == [[each["logprob"], *(top[1] for top in each["top"])] for each in alone["logprobs"]]
    streamed = [chunk.choices[0] for chunk in chat(server, stream=True, **fields)]
    assert "".join(each.delta.content or "" for each in streamed) == alone["text"]
    assert [row for each in streamed if each.logprobs for row in each.logprobs.content] == choice.logprobs.content


def test_stops_choices_echo_and_cached_tokens(server):
    def complete(prompt="abc" * 50, **fields):
        fields = {"seed": 3, "max_tokens": 40, "logit_bias": LETTERS} | fields
        return server.client.completions.create(model="any", prompt=prompt, **fields)

    text = complete().choices[0].text
    for stop in (text[9:13], ["zz", text[9:13]]):
        (choice,) = (stopped := complete(stop=stop)).choices
        assert (choice.text, choice.finish_reason) == (text[: text.index(text[9:13])], "stop")
        assert stopped.usage.prompt_tokens_details.cached_tokens == 149
    several = complete([list(b"abc" * 50), list(b"xyz")], n=2)
    expected = [text, complete(seed=4).choices[0].text, complete("xyz").choices[0].text]
    assert [choice.text for choice in several.choices[:3]] == expected and len(set(expected)) == 3
    assert (several.usage.prompt_tokens, several.usage.completion_tokens) == (153, 160)
    assert "".join(chunk.choices[0].text for chunk in complete(stream=True, echo=True)) == "abc" * 50 + text
    scores = complete(logprobs=2).choices[0].logprobs
    assert ("".join(scores.tokens), scores.text_offset) == (text, list(range(40)))
    assert complete(max_tokens=0).choices[0].finish_reason == "length"
    drafted = complete(max_tokens=200, temperature=0, extra_body={"pld": True})
    assert drafted.choices[0].text == complete(max_tokens=200, temperature=0).choices[0].text
    assert drafted.timings["draft_n_accepted"]


def test_models_and_unknown_routes(server):
    assert [card.id for card in server.client.models.list()] == [server.client.models.retrieve("tiny").id] == ["tiny"]
    with pytest.raises(openai.NotFoundError):
        server.client.embeddings.create(model="tiny", input="x")
    assert server.call(CHAT).status == 405


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].type"),
        ({"stop": 5}, "stop"),
        ({"stop": ["a", ""]}, "stop[1]"),
        ({"max_completion_tokens": -5}, "max_completion_tokens"),
        ({"seed": 1.5}, "seed"),
        ({"top_p": 2}, "top_p"),
        ({"temperature": "warm"}, "temperature"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"n": 0}, "n"),
        ({"best_of": 3}, "best_of"),
        ({"tools": TOOLS}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, "response_format"),
    ],
)
def test_a_bad_field_is_named(server, fields, named):
    response = server.call(CHAT, {"messages": HELLO, "stream": True} | fields)
    error = json.loads(response.text)["error"]
    assert (response.status, error["param"]) == (400, named) and error["message"].startswith(named)


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"prompt": "\\ud800"}', b'{"n": NaN}'])
def test_a_body_that_is_no_json_object(server, body):
    assert server.call(TEXT, body).status == 400


def test_an_over_long_request_is_refused_before_any_stream_bytes(server):
    with pytest.raises(openai.BadRequestError, match=r"6\d\d tokens.* 512") as refusal:
        chat(server, [{"role": "user", "content": "x" * 600}], stream=True)
    assert refusal.value.code == "context_length_exceeded"


def test_a_body_past_the_limit_is_refused_with_or_without_a_length(server):
    assert server.call(TEXT, b"", {"Content-Length": str(1 << 40)}).status == 413
    assert server.call(TEXT, iter([b" " * (1 << 20), b"{}"])).status == 413


def test_a_request_that_fails_leaves_the_others_alone(server):
    doomed = {"prompt": "a", "ignore_eos": True, "no_repeat_ngram": 1, "stream": True}  # it runs out of tokens
    with closing(server.send(TEXT, {"prompt": "b", "ignore_eos": True})) as other:
        assert "rule out every token" in events(server.call(TEXT, doomed).text)[-1]["error"]["message"]
        assert json.loads(other.getresponse().read())["usage"]["total_tokens"] == 512
    assert server.call(TEXT, doomed | {"stream": False}).status == 500


def test_a_stream_with_usage_and_two_tool_calls(parrot):
    body = {"messages": HELLO, "tools": TOOLS, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = events(parrot.call(CHAT, body).text)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert deltas[0]["role"] == "assistant" and not any("role" in delta for delta in deltas[1:])
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["tool_calls"]
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], len(SCRIPT) + 1)
    assert len({chunk["id"] for chunk in (*chunks, last)}) == 1
    calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
    assert [(call["index"], call["function"]) for call in calls] == [
        (0, {"name": "weather", "arguments": '{"city": "Zürich"}'}),
        (1, {"name": "now", "arguments": "{}"}),
    ]
    assert calls[0]["id"] != calls[1]["id"]
    texts = ["".join(delta.get(name, "") for delta in deltas) for name in ("reasoning_content", "content")]
    assert texts == ["Let me see.", "One moment."]


def test_a_tool_exchange_through_the_client(parrot):
    with parrot.client.chat.completions.stream(model="any", messages=HELLO, tools=TOOLS) as stream:
        assert [call.function.name for call in stream.get_final_completion().choices[0].message.tool_calls] == [
            "weather",
            "now",
        ]
    first = chat(parrot, tools=TOOLS, parallel_tool_calls=False)
    message = first.choices[0].message
    assert (message.reasoning_content, message.content, len(message.tool_calls)) == ("Let me see.", "One moment.", 1)
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Sunny"}
    second = chat(parrot, [*HELLO, message.model_dump() | {"content": None}, result], tools=TOOLS)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
    assert second.usage.prompt_tokens > first.usage.prompt_tokens + len('{"city": "Zürich"}Sunny')
    unparsed = chat(parrot, tools=TOOLS, tool_choice="none").choices[0]
    assert unparsed.finish_reason == "stop" and "<tool_call>" in unparsed.message.content


def test_a_named_call_and_a_schema_bind_the_answer_but_not_the_reasoning(parrot):
    message = chat(parrot, tools=TOOLS, tool_choice=TOOLS[1]).choices[0].message
    assert (message.reasoning_content, message.content) == ("Let me see.", None)
    assert [call.function.name for call in message.tool_calls] == ["now"]
    schema = {"type": "json_schema", "json_schema": {"name": "w", "schema": WEATHER | {"additionalProperties": False}}}
    for effort, thought in ((None, "Let me see."), ("none", None)):
        message = chat(parrot, response_format=schema, reasoning_effort=effort).choices[0].message
        jsonschema.validate(json.loads(message.content), WEATHER)
        assert getattr(message, "reasoning_content", None) == thought


def test_structured_output_through_the_client(server):
    class Answer(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=8)
        ages: list[bool] = pydantic.Field(min_length=1, max_length=3)

    done = server.client.chat.completions.parse(model="any", messages=HELLO, response_format=Answer, n=6, seed=0)
    assert len({choice.message.parsed.name for choice in done.choices}) > 1


def test_mixed_requests_with_disconnects_equal_their_solo_runs(server, model):
    rng, solo = random.Random(0), Model(model, context=512)
    stems = [rng.choices(range(256), k=300) for _ in range(3)]
    bodies = [
        {"prompt": [*rng.choice(stems)[: rng.randrange(300)], number], "max_tokens": rng.choice([3, 40, 200])}
        | {"seed": number, "priority": rng.randrange(2), "pld": number % 3 == 0, "stream": number % 2 == 0}
        for number in range(80)
    ]

    def visit(body):
        with closing(server.send(TEXT, body | {"logit_bias": LETTERS})) as connection:
            if body["seed"] % 5 == 0:
                return body["stream"] and connection.getresponse().read(1) and None
            text = connection.getresponse().read().decode()
        return "".join(each["choices"][0]["text"] for each in (events(text) if body["stream"] else [json.loads(text)]))

    with ThreadPoolExecutor(12) as pool:
        texts = list(pool.map(visit, bodies))
    for body, text in zip(bodies, texts, strict=True):
        sampling = SamplingOptions(seed=body["seed"], logit_bias=tuple((token, 12) for token in b"abcd"))
        if body["seed"] % 5:
            assert text == solo.reply(Request(body["prompt"], sampling, body["max_tokens"]))[0].reply.text
    server.await_idle()
    assert server.health()["preemptions"]


def test_no_other_site_may_call_by_default(server):
    preflight = {"Origin": "https://example.com", "Access-Control-Request-Method": "POST"}
    for response in (
        server.call(TEXT, {"prompt": "a"}, {"Origin": "https://example.com", "Content-Type": "text/plain"}),
        server.call(TEXT, None, preflight, "OPTIONS"),
        server.call("/v1/models", None, {"Host": "example.com:8080"}),
    ):
        assert response.status == 403 and not response.getheader("Access-Control-Allow-Origin")
    assert server.call("/v1/models", None, {"Host": "localhost:8080"}).status == 200


def test_keys_origins_a_full_queue_clients_that_leave_and_ctrl_c(noria, tiny_gguf, tmp_path):
    model, site = tiny_gguf("llama", "Q8_0", context=1 << 20), {"Origin": "https://example.com"}
    options = ["-m", model, "-np", 1, "--max-queue", 1, "--api-key", "secret", "--cors-origin", site["Origin"]]
    endless = {"prompt": "a", "ignore_eos": True}
    with Server(noria, tmp_path / "log", *options, key="secret") as server:
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="wrong").models.list()
        assert json.loads(server.call("/health", None, {"Authorization": ""}).text) == {"status": "ok"}
        assert server.call("/v1/models", None, site).getheader("Access-Control-Allow-Origin") == site["Origin"]
        assert server.call("/v1/models", None, {"Origin": "https://example.org"}).status == 403

        # One is in a long prompt, and the other in the queue.
        with closing(server.send(TEXT, {"prompt": [1] * 500_000})), closing(server.send(TEXT, endless)):
            eventually(lambda: server.health()["waiting"])
            with pytest.raises(openai.RateLimitError):
                chat(server)
        server.await_idle()
        with closing(server.send(TEXT, endless | {"stream": True})) as connection:
            assert connection.getresponse().read(1)
        server.await_idle()

        with closing(server.send(TEXT, endless)) as connection:
            eventually(lambda: server.health()["running"])
            server.process.send_signal(signal.SIGINT)
            assert connection.getresponse().status == 503
        assert server.process.wait(60) == 130


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=needs_mpi)])
def test_prefixes_survive_a_restart(noria, model, tmp_path, ranks):
    runs = []
    for _ in range(2):
        with Server(noria, tmp_path / "log", "-m", model, "--spill", tmp_path / "spill", "--tp-size", ranks) as server:
            runs.append(server.client.completions.create(model="any", prompt="xyzzq" * 30, seed=1, max_tokens=9, n=2))
        assert server.process.returncode == 0
    assert runs[0].choices == runs[1].choices
    assert [run.usage.prompt_tokens_details.cached_tokens for run in runs] == [0, 149]


def test_a_busy_port_and_an_empty_key_are_clean_errors(noria, model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in noria.error("serve", "-m", model, "--port", taken.getsockname()[1])
    assert "empty" in noria.error("serve", "-m", model, "--api-key", "", code=2)
