"""The command on a pseudo-terminal, with Ctrl-C, and with streams that misbehave."""

import io
import os
import re
import signal
import subprocess
import sys
import termios
import time
from contextlib import ExitStack
from pathlib import Path

import pexpect
import pytest

import faulty_disk
import tiny_vocabulary
from noria.files.cache import cache_folder
from noria.files.saved_chat import read_chat

ONLY_Z = ["--ignore-eos", "-l", "122+100"]
WINDOW = 1 << 18  # a reply takes minutes to fill it
LONG_PROMPT = "x" * 200_000  # minutes of attention
UP, LEFT, ALT_ENTER = "\x1b[A", "\x1b[D", "\x1b\r"
PATIENCE = 30  # seconds; far less than the work that a test interrupts


def pasted(text):
    return "\x1b[200~" + text.replace("\n", "\r") + "\x1b[201~"


class Terminal(pexpect.spawn):
    def __init__(self, command, folder, environment):
        environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""} | environment
        super().__init__(
            command[0],
            command[1:],
            cwd=folder,
            env=environment,
            encoding="utf-8",
            timeout=PATIENCE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits SIG_IGN
        )
        self.folder, self.logfile_read, self.delaybeforesend = folder, io.StringIO(), None

    def ready(self):
        self.expect_exact("Send a message")

    def say(self, keys, answer="t/s"):
        self.send(keys + "\r")
        self.expect_exact(answer)
        self.ready()

    def end(self):
        """The exit code, and all that was shown."""
        self.expect(pexpect.EOF)
        return self.wait(), self.logfile_read.getvalue()

    def messages(self):
        """Saves the chat and leaves."""
        self.say("/save chat.json", "Saved")
        self.send("\x04")
        code, shown = self.end()
        assert code == 0 and "Traceback" not in shown
        return [message["content"] for message in read_chat(self.folder / "chat.json").messages]


@pytest.fixture
def model(tiny_gguf):
    return ["-m", tiny_gguf("llama", "Q8_0", context=WINDOW)]


@pytest.fixture
def terminal(noria, model, tmp_path):
    with ExitStack() as started:
        yield lambda *arguments, **environment: started.enter_context(
            Terminal(noria.command(*model, *arguments), tmp_path, environment)
        )


@pytest.fixture
def chat(terminal):
    def start(*arguments, **environment):
        (started := terminal(*arguments, **environment)).ready()
        return started

    return start


def test_editing_history_and_completion(chat, tmp_path):
    (tmp_path / "notes.txt").write_text("noted")
    first = chat("-n", 2, *ONLY_Z)
    first.say(f"oe{LEFT}n")
    first.say(f"mistake\x03two{ALT_ENTER}\tlines")
    first.say(" secret")
    first.send("/read not\t")
    first.expect_exact("es.txt")
    first.say("", "goes with")
    first.say("")
    assert first.messages()[::2] == ["one", "two\n\tlines", " secret", "noted"]
    assert cache_folder("history").stat().st_mode & 0o777 == 0o600
    assert "secret" not in cache_folder("history").read_text()
    second = chat("-n", 2, *ONLY_Z)
    second.send("\x12one")
    second.expect_exact("reverse-i-search")
    second.say("\r")
    second.say(UP)
    assert second.messages() == ["one", "zz", "one", "zz"]


def test_history_can_be_turned_off(chat):
    session = chat("-n", 1, NORIA_HISTORY="")
    session.say("one")
    assert session.messages()[0] == "one" and not cache_folder("history").exists()


@pytest.mark.parametrize("text", ["/exit\n" + "a\\\n/exit\n" * 100 + "end", "é word" * 3000], ids=["lines", "20 kB"])
def test_a_paste_is_one_message(chat, text):
    session = chat("-n", 1, *ONLY_Z, "--num-layers", 1)
    session.say(pasted(text))
    assert session.messages() == [text, "z"]


def test_what_is_pasted_during_a_reply_waits_whole_for_the_prompt(chat):
    session, text = chat(*ONLY_Z), "x" * 5000 + "\n/exit\nend"
    session.send("go\r")
    session.expect_exact("zzz")
    assert "\x1b[?2004h" in session.before.rpartition("\x1b[?2004l")[2]  # the terminal is asked to mark pastes
    session.send(pasted(text))
    session.kill(signal.SIGINT)
    session.expect_exact("interrupted")
    assert "x" not in session.before
    session.send("\r")
    session.expect_exact("zzz")
    session.sendintr()
    session.ready()
    assert session.messages()[::2] == ["go", text]


def test_ctrl_c_stops_a_reply_and_keeps_the_conversation(chat):
    session = chat(*ONLY_Z)
    session.send("one\r")
    session.expect_exact("zzz")
    session.sendintr()
    session.expect_exact("interrupted")
    session.ready()
    session.sendintr()
    session.expect_exact("/quit leaves")
    session.ready()
    session.say("/set n 2", "n-predict")
    session.say("two", "reused")
    one, partial, *rest = session.messages()
    assert (one, set(partial), rest) == ("one", {"z"}, ["two", "zz"])


def test_a_long_prefill_shows_a_bar_and_ctrl_c_withdraws_its_message(chat, tmp_path):
    (tmp_path / "long.txt").write_text(LONG_PROMPT)
    session = chat("-n", 2, *ONLY_Z)
    session.say("one")
    session.say("/read long.txt", "goes with")
    session.send("\r")
    session.expect(r"prompt: +\d+%")
    session.sendintr()
    session.expect_exact("/retry sends it again")
    session.ready()
    session.say("two")
    assert session.messages() == ["one", "zz", "two", "zz"]


def test_the_terminal_is_left_as_it_was_found(chat):
    session = chat()
    session.send("/quit\r")
    code, shown = session.end()
    modes = termios.ECHO | termios.ICANON
    assert code == 0 and termios.tcgetattr(session.child_fd)[3] & modes == modes
    assert shown.rfind("\x1b[?2004l") > shown.rfind("\x1b[?2004h")


def test_an_idle_chat_uses_no_processor(chat):
    session = chat("-n", 2)
    session.say("one")

    def ticks():
        return sum(map(int, Path(f"/proc/{session.pid}/stat").read_text().rpartition(")")[2].split()[11:13]))

    before = ticks()
    time.sleep(1)
    assert ticks() - before < os.sysconf("SC_CLK_TCK") / 4


def test_reasoning_is_dimmed_and_can_be_turned_off(chat, tmp_path):
    (tmp_path / "thinks.jinja").write_text(tiny_vocabulary.CHAT_TEMPLATE + "<think>")
    session = chat("-n", 1, *ONLY_Z, "--chat-template-file", "thinks.jinja", "--reasoning", "off")
    session.say("one")
    assert "\x1b[2mz" not in session.logfile_read.getvalue()
    session.say("/set reasoning auto", "reasoning  auto")
    session.say("two", "\x1b[2mz\x1b[0m")
    assert session.messages() == ["one", "z", "two", ""]


def test_escape_sequences_from_the_model_are_text_on_a_terminal_only(terminal, noria, model):
    arguments = ["-p", "a", "-n", 2, "-l", "27+100"]
    code, shown = terminal(*arguments, NO_COLOR="1").end()
    assert code == 0 and "␛␛" in shown and "\x1b" not in shown
    assert noria(*model, *arguments).stdout == "\x1b\x1b\n"


def test_a_file_gets_no_escape_codes_while_stderr_is_a_terminal(noria, model, tmp_path):
    command = ["sh", "-c", 'exec "$@" > out.txt', "sh", *noria.command(*model, "-n", 2, "-l", "96+100")]
    with Terminal(command, tmp_path, {}) as session:
        session.ready()
        session.say("one")
        session.messages()
    assert (tmp_path / "out.txt").read_text() == "``\n"


@pytest.mark.parametrize(("prompt", "sign"), [(LONG_PROMPT, r"prompt: +\d+%"), ("a", "zzz")], ids=["prefill", "decode"])
def test_ctrl_c_ends_a_one_shot_prompt(terminal, tmp_path, prompt, sign):
    (tmp_path / "prompt.txt").write_text(prompt)
    session = terminal("-f", "prompt.txt", *ONLY_Z)
    session.expect(sign)
    session.sendintr()
    code, shown = session.end()
    assert code == 130 and "Traceback" not in shown


@pytest.mark.parametrize("moment", ["load", "decode"])
def test_ctrl_c_ends_a_wait_for_the_disk(tiny_gguf, tmp_path, moment):
    stalling = f"""
import signal, threading, time, faulty_disk, noria.__main__
from noria.engine import loading
disk = faulty_disk.disk()
def report():
    while not (disk.stall and disk.in_flight):
        time.sleep(0.01)
    print("stalled", flush=True)
threading.Thread(target=report, daemon=True).start()
def stall(*_):
    disk.stall = 1
signal.signal(signal.SIGUSR1, stall)
if {moment == "load"}:
    load = loading.Runtime
    loading.Runtime = lambda *arguments: stall() or load(*arguments)
noria.__main__.main()"""
    arguments = [
        "-m",
        tiny_gguf("qwen3moe", "Q8_0", context=WINDOW),
        "-p",
        "a",
        "--expert-cache",
        "200K",
        "-c",
        WINDOW,
        *ONLY_Z,
    ]
    environment = faulty_disk.preloading() | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with Terminal([sys.executable, "-c", stalling, *map(str, arguments)], tmp_path, environment) as session:
        if moment == "decode":
            session.expect_exact("zzz")
            session.kill(signal.SIGUSR1)
        session.expect_exact("stalled")
        session.sendintr()
        code, shown = session.end()
    assert code == 130 and "Traceback" not in shown


def test_stdin_at_its_end_ends_the_run(noria, model):
    assert "empty" in noria.error(*model, code=2)
    assert noria(*model, "-i").stdout == ""


def test_a_prompt_does_not_wait_for_a_pipe_that_stays_open(noria, model):
    reader, writer = os.pipe()
    with open(reader), open(writer, "w"):
        assert noria(*model, "-p", "a", "-n", 2, *ONLY_Z, stdin=reader, timeout=PATIENCE).stdout == "zz\n"


@pytest.mark.parametrize("mode", [[], ["-i"]], ids=["one-shot", "chat"])
def test_a_reader_that_leaves_ends_the_run_quietly(noria, model, mode):
    pipeline = ["bash", "-c", 'set -o pipefail; "$@" | head -c 1', "bash", *noria.command(*model, *ONLY_Z, *mode)]
    done = subprocess.run(pipeline, input=b"a\nb\n", capture_output=True, timeout=PATIENCE)
    assert (done.returncode, done.stdout, done.stderr) == (1, b"z", b"")


@pytest.mark.parametrize("mode", [[], ["-i"]], ids=["one-shot", "chat"])
def test_a_full_disk_is_one_clean_error(noria, model, mode):
    with open("/dev/full", "w") as full:
        message = noria.error(*model, *ONLY_Z, *mode, input="a\nb\n", stdout=full)
    assert re.fullmatch(r"noria: error: .*No space left on device\n", message)
