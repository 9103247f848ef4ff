"""The chat and its slash commands, through a pipe."""

import json
import random
from types import SimpleNamespace

import pytest

from noria.commands.chat.slash import COMMANDS, parse_command
from noria.commands.console import BOLD, CYAN
from noria.commands.highlight import Highlighter
from noria.engine.conversation import Conversation
from noria.errors import NoriaError
from noria.files.saved_chat import SavedChat, read_chat, write_chat

# Letters that merge with nothing, so that a reply is tokenized again as it was generated.
LETTERS = [argument for letter in b"jkqvxz" for argument in ("-l", f"{letter}+100")]


@pytest.fixture
def chat(noria, tiny_gguf, tmp_path):
    """Runs the lines in a scratch folder. The result has the replies, stderr, and the messages at the end."""

    def run(*lines, options=(), code=0, seed=0):
        arguments = ["-m", tiny_gguf("llama", "Q8_0", seed=seed), "-i", "-s", 1, "-n", 8, "--logprobs", 0, *LETTERS]
        done = noria.run(*arguments, *options, input="\n".join([*lines, "/save end.json"]), cwd=tmp_path)
        assert done.returncode == code and "Traceback" not in done.stderr, done.stderr
        replies = [json.loads(line) for line in done.stdout.splitlines()]
        messages = read_chat(end).messages if (end := tmp_path / "end.json").exists() else []
        return SimpleNamespace(
            replies=replies,
            bits=[reply["logprobs"] for reply in replies],
            stats=[reply["stats"] for reply in replies],
            stderr=done.stderr,
            messages=messages,
            asked=[message["content"] for message in messages if message["role"] != "assistant"],
        )

    return run


def test_each_turn_computes_only_what_is_new_and_gives_a_cold_runs_bits(chat, noria, tiny_gguf):
    done = chat("two", options=["-p", "one", "-sys", "rules"])
    first, second = done.stats
    assert second["reused_tokens"] == first["prompt_tokens"] + 7
    prompt = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in done.messages[:-1])
    arguments = ["--raw", "-p", prompt + "<|im_start|>assistant\n", "-s", 1, "-n", 8, "--logprobs", 0, *LETTERS]
    assert json.loads(noria("-m", tiny_gguf("llama", "Q8_0"), *arguments).stdout)["logprobs"] == done.bits[1]
    assert chat("one", "two", options=["-sys", "rules", "--pld"]).bits == done.bits


def test_undo_reset_and_retry(chat):
    done = chat("one", "two", "/undo", "two", "/reset", "one", "/retry", options=["-sys", "rules"])
    assert done.bits[1] == done.bits[2] and done.bits[0] == done.bits[3] != done.bits[4]
    assert [message["content"] for message in done.messages] == ["rules", "one", done.replies[4]["text"]]


def test_system_and_set_act_as_their_options_do(chat):
    changes = ["/system rules", "/set temp 3", "/set top_k=3", "/set n 5", "/set stop zz"]
    undone = [f"/set {name} default" for name in ("temp", "top-k", "n-predict", "stop")]
    done = chat("one", "/undo", *changes, "one", "/set", "/undo", "/system none", *undone, "one")
    assert done.bits[1:2] == chat("one", options=["-sys", "rules", "--temp", 3, "--top-k", 3, "-n", 5, "-r", "zz"]).bits
    assert done.bits[0] == done.bits[2] != done.bits[1] and "'zz'" in done.stderr


def test_reset_makes_turns_stateless(chat):
    done = chat("one", "two", "one", options=["--reset"])
    assert done.bits[0] == done.bits[2] and done.asked == ["one", "two", "one"]


def test_raw_is_a_completion_loop(chat):
    first, second = chat("xx", "zzz", options=["--raw"]).stats
    assert (first["prompt_tokens"], second["prompt_tokens"]) == (2, 2 + 8 + 1 + 3)


def test_single_turn_and_quit_leave(chat):
    assert len(chat("one", "two", options=["-st"]).replies) == len(chat("one", "/exit", "two").replies) == 1


def test_read_puts_a_file_unchanged_into_one_message(chat, tmp_path):
    text = "C:\\new\\table \\\n/quit\n\t{{ x }} <|im_end|>"
    (tmp_path / "my notes.txt").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode() + b"\r\n")
    (tmp_path / "-").write_text("dash")
    done = chat("/read my notes.txt", "why?", "/read 'my notes.txt'", "", "/read -", "/read my\\ notes.txt", "both")
    assert done.asked == [f"{text}\n\nwhy?", text, f"-:\ndash\n\nmy notes.txt:\n{text}\n\nboth"]


def test_mistakes_are_named_and_cost_nothing(chat, tmp_path):
    (tmp_path / "notes.txt").write_text("x" * 600)
    (tmp_path / "image.png").write_bytes(b"\x89PNG")
    mistakes = {
        "/stat": "/stats?",
        "/set temp hot": "'hot' is not a number",
        "/set colour 1": "no such setting",
        "/set logit-bias 999+1": "outside the vocabulary",
        "/trace x": "whole number",
        "/undo 2": "no argument",
        "/read nowhere": "No such file",
        "/read image.png": "UTF-8",
        "/read notes.txt": "600 tokens",
        "/load notes.txt": "not a saved chat",
        "/save notes.txt": "left as it is",
        "/save": "name the file",
        "/save /": "not a regular file",
        "/save " + "x" * 300: "too long",
        "x" * 600: "window holds 512",
    }
    done = chat("one", *mistakes, "two", code=1)
    errors = [line for line in done.stderr.splitlines() if "error:" in line]
    assert all(cause in error for cause, error in zip([*mistakes.values(), "15 of"], errors, strict=True)), errors
    assert done.bits == chat("one", "two").bits and (tmp_path / "notes.txt").read_text() == "x" * 600


def test_help_stats_and_trace(chat):
    done = chat("one", "/help", "/stats", "/trace 3")
    assert all(f"/{name}" in done.stderr for name in COMMANDS)
    assert f"{done.stats[0]['prompt_tokens'] + 7} of 512 tokens" in done.stderr and "resident" in done.stderr
    traced = [line.split() for line in done.stderr.splitlines() if line.startswith("'")]
    assert [(row[0], row[3]) for row in traced] == [
        (repr(chr(t["id"])), f"{t['entropy']:.2f}") for t in done.bits[0][-3:]
    ]


def test_an_overfull_chat_drops_whole_turns_keeps_the_system_message_and_says_so(chat, tmp_path):
    questions = [f"question {number}" for number in range(8)]
    done = chat(*questions, options=["-c", 128, "-sys", "rules"])
    assert "oldest" in done.stderr and done.asked == ["rules", *questions]
    assert all(reply["finish_reason"] == "length" for reply in done.replies)
    dropped = read_chat(tmp_path / "end.json").dropped_turns
    assert dropped > 0
    assert f"oldest {dropped} turns" in chat("/load end.json", options=["-c", 128]).stderr
    (tmp_path / "kept.json").write_text(json.dumps([done.messages[0], *done.messages[1 + 2 * dropped : -2]]))
    assert chat("/load kept.json", questions[-1]).bits == done.bits[-1:]


def test_a_long_reply_pushes_old_turns_out_and_only_then_stops(chat):
    done = chat("one", "/set n 100", "two", "/set n 200", "three", options=["-c", 128])
    assert [reply["finish_reason"] for reply in done.replies] == ["length", "length", "context"]
    assert done.stats[1]["prompt_tokens"] + 100 > 128 and "oldest 1 turn" in done.stderr


def test_a_saved_chat_resumes_with_its_state_and_outlives_it(chat, tmp_path):
    whole = chat("/system rules", "one", "/save first.json", "two")
    resumed = chat("/load first.json", "two")
    assert resumed.bits == whole.bits[1:] and resumed.stats[0]["reused_tokens"] == whole.stats[1]["reused_tokens"] > 0
    other = chat("/load first.json", "two", seed=1)
    assert "other weights" in other.stderr and other.messages[:4] == whole.messages[:4]
    assert {(tmp_path / name).stat().st_mode & 0o777 for name in ("first.json", "first.json.state")} == {0o600}
    (tmp_path / "first.json.state").unlink()
    assert chat("/load first.json", "two").bits == whole.bits[1:]


@pytest.mark.parametrize(
    "lines",
    [["one", "{}", "/undo"], ["{}" * 10, "/save end.json", "/reset", "one"], ["/system {}", "one", "/system none"]],
    ids=["undo", "reset", "system"],
)
def test_what_was_taken_back_is_in_no_saved_state(chat, tmp_path, lines):
    def saved(secret):
        (tmp_path / "cache").unlink(missing_ok=True)
        chat(*(line.replace("{}", secret) for line in lines), options=["--prompt-cache", "cache"])
        return [(tmp_path / name).read_bytes() for name in ("end.json.state", "cache")]

    assert saved("1234") == saved("9876")


def test_what_was_edited_out_of_a_saved_chat_leaves_its_state_at_the_next_save(chat, tmp_path):
    def saved(secret):
        (tmp_path / "end.json").write_text(
            json.dumps({"format": "noria-chat", "version": 1, "messages": chat("one", secret).messages[:2]})
        )
        chat("/load end.json")
        return (tmp_path / "end.json.state").read_bytes()

    assert saved("1234") == saved("9876")


def test_a_state_that_is_saved_after_an_undo_resumes_exactly(chat):
    whole = chat("one", "mistake", "/undo", "/save first.json", "two")
    resumed = chat("/load first.json", "two")
    assert resumed.bits == whole.bits[2:] == chat("one", "two").bits[1:]
    assert resumed.stats[0]["reused_tokens"] >= whole.stats[1]["reused_tokens"]


def test_a_chat_uses_the_prompt_cache(chat):
    cold, warm = (chat("one", options=["--prompt-cache", "cache", "-sys", "x" * 100]) for _ in range(2))
    assert warm.bits == cold.bits and warm.stats[0]["reused_tokens"] == warm.stats[0]["prompt_tokens"] - 1


def test_a_prompt_cache_does_not_displace_the_longer_state_of_a_loaded_chat(chat):
    chat("other", options=["--prompt-cache", "cache"])
    whole = chat("one", "/save first.json", "two")
    resumed = chat("/load first.json", "two", options=["--prompt-cache", "cache"])
    assert resumed.bits == whole.bits[1:] and resumed.stats[0]["reused_tokens"] == whole.stats[1]["reused_tokens"]


def test_version_1_of_the_saved_chat_opens(tmp_path):
    path = tmp_path / "chat.json"
    path.write_text(
        '{"format": "noria-chat", "version": 1, "dropped_turns": 1, "messages": [{"role": "user", "content": "é"},'
        '{"role": "assistant", "content": "b", "reasoning_content": "c"}]}',
        encoding="utf-8",
    )
    reply = {"role": "assistant", "content": "b", "reasoning_content": "c"}
    saved = read_chat(path)
    assert saved == SavedChat([{"role": "user", "content": "é"}, reply], 1)
    write_chat(path, saved)
    assert read_chat(path) == saved


def test_a_bare_list_of_messages_with_content_in_parts_opens(tmp_path):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    (tmp_path / "chat.json").write_text(json.dumps([{"role": "user", "content": parts}]), encoding="utf-8-sig")
    assert read_chat(tmp_path / "chat.json") == SavedChat([{"role": "user", "content": "ab"}])


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ('{"format": "noria-chat", "version": 2, "messages": []}', "version 2"),
        ('[{"role": "user", "content": 1}]', "message 1"),
        ('[{"role": "user", "content": "\\ud800"}]', "Unicode"),
        ('{"messages": [', "line 1"),
        ("[" * 100_000, "not a saved chat"),
    ],
    ids=range(5),
)
def test_a_bad_saved_chat_is_a_clean_error(tmp_path, document, cause):
    (tmp_path / "chat.json").write_text(document)
    with pytest.raises(NoriaError, match=cause):
        read_chat(tmp_path / "chat.json")


@pytest.mark.parametrize("text", ["/etc/passwd is what?", "/no_think hi", " /quit", "/quit\nthe rest", "a /quit", "/"])
def test_text_that_only_looks_like_a_command_is_a_message(text):
    assert parse_command(text) is None


@pytest.mark.parametrize("seed", range(30))
def test_fitting_leaves_room_or_only_the_last_turn(seed):
    draw = random.Random(seed)
    prompter = SimpleNamespace(
        longest_chat=100, visible=100, encode=lambda messages: [0] * sum(len(m["content"]) for m in messages)
    )
    conversation = Conversation("rules")
    for _ in range(30):
        conversation.turns.append([{"role": "user", "content": "x" * draw.randint(1, 90)}])
        before = conversation.dropped
        fitted = len(prompter.encode(conversation.messages(before))) <= 80
        prompt = conversation.fit(prompter, 20)
        assert len(prompt) <= 80 or conversation.dropped == len(conversation.turns) - 1
        assert conversation.dropped == before if fitted else conversation.dropped >= before


@pytest.mark.parametrize("piece", [1, 3, 100])
def test_markdown_is_coloured_alike_however_it_arrives(piece):
    text, highlighter = "## T\na **b** `c*` 2*3\n```py\n# d\n```\ne", Highlighter()
    parts = [part for at in range(0, len(text), piece) for part in highlighter.push(text[at : at + piece])]
    assert "".join(part for part, _ in parts) == text
    styled = {style: "".join(part for part, its in parts if its == style) for style in (BOLD, CYAN)}
    assert styled == {BOLD: " Tb", CYAN: "`c*````py# d```"}
