"""Tool calls in every format: reading them, in any pieces, and enforcing them on a random model."""

import json
import random

import jsonschema
import pytest

from noria.commands.serving.tool_chat import ToolChat, one_call_a_turn
from noria.engine.generation import Request
from noria.engine.sampling import SamplingOptions
from noria.text.constraint import Grammar, Guide
from noria.text.message import MessageParts
from noria.text.reasoning import ReasoningSplitter
from noria.text.sandbox import SandboxedTemplate
from noria.text.template import ChatTemplate
from noria.text.tool_calls import ToolCall
from noria.text.tool_formats import FORMATS, find_format
from noria.text.tool_grammar import calls_grammar, text_grammar
from tiny_generation import Model
from tiny_vocabulary import TOKENS, gguf_metadata

FORMS = {form.name: form for form in FORMATS}
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 0, "maximum": 9},
        "unit": {"enum": ["C", "F"]},
        "exact": {"type": ["boolean", "null"]},
        "spots": {"type": "array", "items": {"$ref": "#/$defs/spot"}, "maxItems": 2},
    },
    "required": ["days", "unit"],
    "additionalProperties": False,
    "$defs": {"spot": {"type": "object", "properties": {"x": {"type": "boolean"}}, "additionalProperties": False}},
}
TOOLS = {"weather": WEATHER, "now": {}}
CALL = ToolCall("weather", {"city": "1999", "days": 3})
ARGUMENTS = '{"city": "1999", "days": 3}'
DSML = (
    '<｜DSML｜invoke name="weather">\n<｜DSML｜parameter name="city" string="true">1999</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="days" string="false">3</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
)
SAMPLES = [
    ("Hermes", f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'),
    ("Hermes", f'<tool_call>{{"arguments": {json.dumps(ARGUMENTS)}, "name": "weather"}}'),
    (
        "Qwen 3.5",
        "<tool_call>\n<function=weather>\n<parameter=city>\n1999\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
        "</function>\n</tool_call>",
    ),
    *(
        (
            name,
            "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>1999</arg_value>\n"
            "<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n</tool_call>".replace("\n", gap),
        )
        for name in ("GLM 4.5", "GLM 4.7")
        for gap in ("\n", "")
    ),
    ("gpt-oss", f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}"),
    ("gpt-oss", f" to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}"),
    ("DeepSeek V4", f"<｜DSML｜tool_calls>\n{DSML}</｜DSML｜tool_calls>"),
    ("DeepSeek V3.2", f"<｜DSML｜function_calls>\n{DSML}</｜DSML｜function_calls>"),
    (
        "DeepSeek V3",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{ARGUMENTS}\n```"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "DeepSeek V3.1",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{ARGUMENTS}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "Kimi K2",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:12<|tool_call_argument_begin|>"
        f"{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>",
    ),
    ("Gemma 4", '<|tool_call>call:weather{city:<|"|>1999<|"|>,days:3}<tool_call|>'),
    ("Granite 3", f'<|tool_call|>[{{"name": "weather", "arguments": {ARGUMENTS}}}]'),
    ("Granite 3", f'<tool_call>[{{"name": "weather", "arguments": {ARGUMENTS}}}]'),
    ("Mistral Nemo", f'[TOOL_CALLS][{{"name": "weather", "arguments": {ARGUMENTS}, "id": "abcdefghi"}}]'),
    ("Mistral 3", f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}"),
    ("Mistral 3", f"[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{ARGUMENTS}"),
    ("Llama 3", f'{{"name": "weather", "parameters": {ARGUMENTS}}}'),
]


def sort_out(form, text, width=1 << 20):
    splitter, parts = ReasoningSplitter(), MessageParts(form, TOOLS)
    pushed = [parts.push(splitter.push(text[at : at + width])) for at in range(0, len(text), width)]
    pushed.append(parts.push(splitter.finish()))
    rest, calls = parts.finish()
    return "".join(reasoning for reasoning, _ in pushed), "".join(content for _, content in pushed) + rest, calls


@pytest.mark.parametrize(("name", "text"), SAMPLES)
def test_a_call_is_read_in_any_pieces_and_one_cut_short_stays_text(name, text):
    form = FORMS[name]
    words = "" if form.leads or name == "gpt-oss" else "One moment."
    for width in (1, 3, 1000):
        reply = f"<think>\nI could write {text}\n</think>\n\n{words}\n{text}"
        assert sort_out(form, reply, width) == (f"I could write {text}".strip(), words, [CALL])
    cut = text[: text.index("days") + 2]
    assert sort_out(form, cut, 2) == ("", cut, [])


@pytest.mark.parametrize(
    "text",
    [
        "  a < b\n",
        "<tool",
        '{"name": "Ann", "parameters": {}}',
        "x {y}",
        '<tool_call>{"name": "now", "arguments": {"a": 1e999}}',
        "<tool_call>{[",
        "",
    ],
)
def test_text_without_a_call_is_unchanged(text):
    for form in FORMATS:
        assert sort_out(form, text, 1) == ("", text, [])


TEMPLATES = {
    "Qwen-Qwen2.5-7B-Instruct": "Hermes",
    "Qwen-Qwen3-0.6B": "Hermes",
    "Qwen3-Coder": "Qwen 3.5",
    "Qwen3.5-4B": "Qwen 3.5",
    "Kimi-K2-Thinking": "Kimi K2",
    "deepseek-ai-DeepSeek-V3.2": "DeepSeek V3.2",
    "deepseek-ai-DeepSeek-V4": "DeepSeek V4",
    "google-gemma-4-31B-it": "Gemma 4",
    "meta-llama-Llama-3.1-8B-Instruct": "Llama 3",
    "mistralai-Mistral-Nemo-Instruct-2407": "Mistral Nemo",
    "openai-gpt-oss-120b": "gpt-oss",
}
AWKWARD = {"city": ' a "b": {c},\n</div> é\n', "days": 3, "exact": None, "spots": [{"x": True}, {}], "unit": "C"}


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_calls_that_a_public_template_writes_are_read_back(format_files, template):
    source = (format_files / "templates" / f"{template}.jinja").read_text()
    form = find_format(source)
    assert form.name == TEMPLATES[template]
    calls = [ToolCall("weather", AWKWARD), ToolCall("now", {})][: 1 if form.separator is None else 2]
    written = [{"id": "abcdefghi", "type": "function", "function": call._asdict()} for call in calls]
    messages = [{"role": "user", "content": "QUESTION"}, {"role": "assistant", "content": "", "tool_calls": written}]
    text = SandboxedTemplate(source).render({"messages": messages, "bos_token": "", "eos_token": ""})
    text = text.partition("QUESTION")[2]
    assert sort_out(form, text[text.index("{") :] if form.leads else text)[2] == calls


def test_a_turn_of_several_calls_is_split_for_templates_that_show_one():
    results = [{"role": "tool", "tool_call_id": name, "content": name} for name in "ba"]
    turn = {"role": "assistant", "content": "", "tool_calls": [{"id": "a"}, {"id": "b"}]}
    split = one_call_a_turn([turn, *results])
    assert [m.get("tool_calls") or m["content"] for m in split] == [[{"id": "a"}], "a", [{"id": "b"}], "b"]


@pytest.mark.parametrize(
    "calls",
    [
        "{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}",
        "{% for c in m.tool_calls %}{{ '' + c.function.arguments }}{% endfor %}",
        "{% for c in m.tool_calls %}{{ c.function.arguments }}{% endfor %}",
        "{% if m.content is none %}{% for c in m.tool_calls %}{{ c.function.arguments }}{% endfor %}{% endif %}",
        "",
    ],
)
def test_earlier_calls_reach_the_model_whatever_shape_its_template_expects(tiny_gguf, calls):
    source = "{% for m in messages %}{{ m.content or '' }}" + calls + "{% endfor %}"
    template = ChatTemplate(source, Model(tiny_gguf("llama", "Q8_0")).tokenizer)
    turn = {"role": "assistant", "content": "Wait.", "tool_calls": [{"id": "a", "function": CALL._asdict()}]}
    text = template.render(ToolChat(template, FORMS["Hermes"]).fitted([turn], []))
    assert text.startswith("Wait.") and text.count(ARGUMENTS) == 1


SPECIAL = """<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value> ｜DSML｜ <｜tool▁calls▁begin｜>
<｜tool▁sep｜> <|"|> <|tool_call> <tool_call|> <|channel|> <|message|> [TOOL_CALLS] <|tool_call|>""".split()  # noqa: SIM905


@pytest.fixture(scope="module", params=["tags as tokens", "tags as text"])
def model(request, tiny_gguf):
    metadata, size = gguf_metadata(352), len(TOKENS)
    if request.param == "tags as tokens":
        metadata["tokenizer.ggml.tokens"][size : size + len(SPECIAL)] = SPECIAL
        metadata["tokenizer.ggml.token_type"][size : size + len(SPECIAL)] = [3] * len(SPECIAL)
    return Model(tiny_gguf("llama", "Q8_0", vocabulary=352, context=2048, metadata=metadata), context=2048)


def compiled(model, form, after_text):
    grammar = Grammar(guide := Guide(model.tokenizer, 352, form.tags))
    calls = calls_grammar(grammar, form, TOOLS, True, after_text)
    return guide, grammar.compile([1], "", text_grammar(form) if after_text else None, calls)


def follows(model, constraint, text):
    """Whether the constraint lets the text through, and then an end token."""
    constraint, zeros = constraint.fresh(), bytes(4 * 352)
    data = text.encode()
    while data:
        allowed = [token for token, score in enumerate(constraint.mask(zeros)) if score == 0]
        pieces = {model.tokenizer.piece(token, show_control=True): token for token in allowed}
        if not (piece := max(filter(data.startswith, pieces), key=len, default=None)):
            return False
        constraint.take(pieces[piece])
        data = data[len(piece) :]
    return constraint.mask(zeros)[min(model.tokenizer.end_tokens)] == 0


@pytest.mark.parametrize("form", FORMATS, ids=FORMS)
def test_a_required_call_fits_its_schema_whatever_the_model_wants(model, form):
    guide, constraint = compiled(model, form, False)
    # Free text would go on for ever, so the model leans to few characters and to ending.
    leanings = tuple((token, 12.0) for token in {*b'<>/"\n]}|1a', *guide.special_token_ids})
    seen = []
    for seed in range(60):
        if sum(call.name == "weather" for call in seen) >= 4 and any(call.name == "now" for call in seen):
            break
        sampling = SamplingOptions(temperature=4, top_k=0, top_p=1, min_p=0, seed=seed, logit_bias=leanings)
        job = model.reply(Request([1], sampling, 500, constraint=constraint, shown=guide.named))[0]
        if job.finish_reason == "eos":
            _, content, calls = sort_out(form, job.reply.text, random.Random(seed).randint(1, 9))
            assert calls and not content, job.reply.text
            seen += calls
    assert {call.name for call in seen} == set(TOOLS)
    for name, arguments in seen:
        jsonschema.validate(arguments, TOOLS[name] or {"maxProperties": 0})


@pytest.mark.parametrize("name", FORMS)
def test_strict_tools_allow_words_or_a_valid_call_and_nothing_else(model, name):
    form = FORMS[name]
    text = next(text for each, text in SAMPLES if each == name and (name != "GLM 4.7" or "\n" not in text))
    text = text.replace(', "id": "abcdefghi"', "")
    grammar = Grammar(Guide(model.tokenizer, 352, form.tags))
    calls = calls_grammar(grammar, form, {"weather": WEATHER | {"required": ["days"]}}, True, True)
    constraint = grammar.compile([1], "", text_grammar(form), calls)
    assert follows(model, constraint, "Just words.")
    assert follows(model, constraint, ("" if form.leads else "One moment.\n") + text)
    assert not follows(model, constraint, text.replace("3", "33"))
    assert not follows(model, constraint, text.replace("weather", "wealth"))
