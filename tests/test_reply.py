import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny_vocabulary
from noria.text.reasoning import Kind
from noria.text.reply import Reply
from noria.text.stops import StopStrings
from noria.text.terminal import printable
from text_samples import byte_vocabulary, open_tokenizer, trained_vocabulary

HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>"]
seeded = settings(derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return open_tokenizer(tmp_path_factory.mktemp("vocabulary"), byte_vocabulary([*HARMONY, "[THINK]", "[/THINK]"]))


def stream(tokenizer, tokens, prompt="", stops=()):
    reply = Reply(tokenizer, tokenizer.encode(prompt), stops)
    pieces = [piece for token in tokens for piece in reply.push(token)] + reply.finish()
    assert "".join(piece.text for piece in pieces) == reply.text
    return reply


def test_an_emoji_over_four_tokens_comes_whole_and_once(tokenizer):
    reply = Reply(tokenizer)
    assert [[piece.text for piece in reply.push(byte)] for byte in "🙂".encode()] == [[], [], [], ["🙂"]]
    assert reply.finish() == []


def test_a_cut_character_and_the_padding_are_replaced(tokenizer, tmp_path):
    assert stream(tokenizer, "a🙂".encode()[:-1]).text == "a\ufffd"
    assert stream(tokenizer, [97, len(tokenizer) + 5, 98]).text == "a\ufffdb"
    padded = open_tokenizer(tmp_path, tiny_vocabulary.gguf_metadata(320))
    assert stream(padded, [319]).text == "\ufffd"


@seeded
@given(tokens=st.lists(st.integers(0, 330)))
def test_streamed_text_equals_unstreamed(tokenizer, tokens):
    assert stream(tokenizer, tokens).text == tokenizer.decode(tokens)


@pytest.mark.parametrize(
    ("stops", "text", "stopped"),
    [
        (["o wo"], "Hell", True),  # across tokens
        (["ell"], "H", True),  # inside one
        (["ld!"], "Hello world", False),  # half matched at the end
        (["prompt"], "Hello world", False),
        (["rl", "wor"], "Hello ", True),
        ([""], "Hello world", False),
    ],
)
def test_stop_strings(tokenizer, stops, text, stopped):
    reply = stream(tokenizer, tokenizer.encode("Hello world"), "a prompt", stops)
    assert (reply.text, reply.stopped) == (text, stopped)


def test_a_stop_string_may_name_a_control_token(tokenizer):
    reply = stream(tokenizer, tokenizer.encode("a<|im_start|>b"), stops=["<|im_start|>"])
    assert (reply.text, reply.stopped) == ("a", True)


@seeded
@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_exactly_the_text_before_the_earliest_stop_gets_through(chunks, stops):
    expected = ""
    for chunk in chunks:
        expected += chunk
        if starts := [expected.find(stop) for stop in stops if stop in expected]:
            expected = expected[: min(starts)]
            break
    strings = StopStrings(stops)
    assert "".join(map(strings.push, chunks)) + strings.finish() == expected


@pytest.mark.parametrize("whole_tags", [True, False])
@pytest.mark.parametrize(
    ("prompt", "output", "reasoning", "answer"),
    [
        ("", "<think>\nhm\n</think>\n\nyes", "hm", "yes"),
        ("assistant\n<think>\n", "hm</think>yes", "hm", "yes"),
        ("<think>\n\n</think>\n\n", "yes", None, "yes"),
        ("", "\n<think>cut short </thi", "cut short </thi", ""),
        ("", "Use <think> and </think>.", None, "Use <think> and </think>."),
        ("", " <thin", None, " <thin"),
        ("", "[THINK]hm[/THINK]yes", "hm", "yes"),
        ("", "<|channel>thought\nhm<channel|>yes", "hm", "yes"),
        ("", "<|channel|>final <|constrain|>json<|message|>{}", None, "{}"),
        ("", "<|channel|>commentary<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>yes", "hm", "yes"),
        ("", "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>yes", "hm", "yes"),
    ],
)
def test_reasoning_is_told_from_the_answer(tokenizer, whole_tags, prompt, output, reasoning, answer):
    reply = stream(tokenizer, tokenizer.encode(output) if whole_tags else output.encode(), prompt)
    assert reply.text == output
    assert (reply.message().get("reasoning_content"), reply.message()["content"]) == (reasoning, answer)


def test_reasoning_is_labelled_as_it_streams(tokenizer):
    reply = Reply(tokenizer)
    kinds = [piece.kind for token in tokenizer.encode("<think>a</think>b") for piece in reply.push(token)]
    assert kinds == [Kind.MARKER, Kind.REASONING, Kind.MARKER, Kind.ANSWER]


def test_sentencepiece_keeps_a_leading_space_only_where_it_continues_text(tmp_path):
    tokenizer = open_tokenizer(tmp_path, trained_vocabulary("llama"))
    tokens = tokenizer.encode("Hello the", bos=False)
    assert stream(tokenizer, tokens, "x</s>").text == "Hello the"
    assert stream(tokenizer, tokens, "x").text == " Hello the"


def test_escape_sequences_are_shown_as_text():
    assert printable("\x1b]52;c;eA==\x07\x9b2J\rok") == "␛]52;c;eA==␇\\x9b2J␍ok"
    assert printable("a\tb\né🙂") == "a\tb\né🙂"
