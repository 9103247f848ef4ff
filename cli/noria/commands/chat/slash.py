"""The slash commands. What they show goes to stderr, since stdout carries the replies alone."""

import difflib
import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from noria.commands.chat.dialogue import Dialogue
from noria.commands.chat.settings import Settings
from noria.commands.chat.views import stats_table, trace_table
from noria.commands.console import table
from noria.commands.inputs import read_text
from noria.commands.reports import counted
from noria.commands.values import whole
from noria.errors import NoriaError, UsageError

DEFAULT_TRACE = 20
EXCERPT_CHARACTERS = 70
ALIASES = {"exit": "quit", "bye": "quit", "clear": "reset", "regen": "retry", "?": "help"}
KEYS = {
    "Enter": "Send the message.",
    "Alt-Enter": "Start a new line. Pasted lines stay one message.",
    "Up, Down, Ctrl-R": "Recall or search earlier input.",
    "Tab": "Complete a command, a setting or a file name.",
    "Ctrl-C": "Stop the reply, or clear the line.",
    "Ctrl-D": "Leave.",
}


class Usage(NamedTuple):
    argument: str
    help: str


# Each is the method of that name.
COMMANDS = {
    "help": Usage("", "List the commands and keys."),
    "retry": Usage("", "Answer the last message again."),
    "undo": Usage("", "Take back the last message and its reply."),
    "reset": Usage("", "Start afresh, with the same system message."),
    "system": Usage("[TEXT|none]", "Show, set or remove the system message."),
    "read": Usage("FILE", "Put a text file at the head of the next message."),
    "context": Usage("[PATH|none]", "List, add or drop the files and folders that questions search."),
    "set": Usage("[NAME [VALUE]]", "Show or change a setting, as in /set temp 0.2."),
    "save": Usage("[FILE]", "Save the chat as JSON, with its computed state."),
    "load": Usage("[FILE]", "Replace the chat by a saved one."),
    "stats": Usage("", "Show context use, reuse, cache hits and memory."),
    "trace": Usage("[N]", "List the last tokens with probability and entropy."),
    "quit": Usage("", "Leave."),
}


class Quit(Exception):
    """The user asked to leave."""


def parse_command(text: str) -> tuple[str, str] | None:
    """A command's name and argument. None for a message, which may open with a path or be a pasted script."""
    if not (match := re.fullmatch(r"/([A-Za-z]+|\?)(?:\s+(.*))?", text.rstrip(), re.DOTALL)):
        return None
    name = ALIASES.get(match[1].lower(), match[1].lower())
    return (name, match[2] or "") if "\n" not in match[0] or name == "system" else None


def _path(text: str) -> Path:
    """A name as it stands, or as a terminal quotes a file that is dropped on it."""
    if not os.path.exists(text):
        with suppress(ValueError):
            (text,) = shlex.split(text)
    if "\0" in text:
        raise UsageError("a file name cannot hold a NUL")
    return Path(os.path.expanduser(text))


def _excerpt(text: str) -> str:
    line = " ".join(text[: 8 * EXCERPT_CHARACTERS].split())
    return line if len(line) <= EXCERPT_CHARACTERS else line[: EXCERPT_CHARACTERS - 1] + "…"


class Commands:
    def __init__(self, dialogue: Dialogue) -> None:
        self._dialogue, self._console = dialogue, dialogue.session.console
        self._settings = Settings(dialogue.session)
        self._chat_file: Path | None = None

    def run(self, name: str, argument: str) -> None:
        if name not in COMMANDS:
            similar = difflib.get_close_matches(name, COMMANDS, n=1)
            hint = f"did you mean /{similar[0]}?" if similar else "/help lists them; a space before it sends it as text"
            raise UsageError(f"no such command: /{name} ({hint})")
        action: Callable[..., None] = getattr(self, name)
        if COMMANDS[name].argument:
            action(argument)
        elif argument:
            raise UsageError(f"/{name} takes no argument")
        else:
            action()

    def help(self) -> None:
        commands = [[f"/{name} {usage.argument}", usage.help] for name, usage in COMMANDS.items()]
        self._console.report(table([*commands, ["", ""], *map(list, KEYS.items())], "<<"))

    def retry(self) -> None:
        self._dialogue.retry()

    def undo(self) -> None:
        if self._dialogue.attachments:
            self._console.status(f"Took back {self._dialogue.attachments.pop()[0]}")
        else:
            self._console.status(f"Took back: {_excerpt(self._dialogue.undo()['content'])}")

    def reset(self) -> None:
        self._dialogue.reset()
        self._chat_file = None  # or a bare /save would replace the chat that was just left
        self._console.status("The chat starts afresh.")

    def system(self, text: str) -> None:
        conversation = self._dialogue.conversation
        if not text:
            self._console.report(conversation.system or "There is no system message.")
            return
        self._dialogue.count_tokens(text)
        self._dialogue.set_system(None if text == "none" else text)
        self._console.status(f"The system message is {'removed' if conversation.system is None else 'set'}.")

    def read(self, name: str) -> None:
        if not name:
            raise UsageError("/read needs a file's name")
        path = _path(name)
        if not (text := read_text(os.path.abspath(path))):
            raise NoriaError(f"{path} is empty")
        tokens = counted(self._dialogue.count_tokens(text), "token")
        self._dialogue.attachments.append((path.name, text))
        self._console.status(f"{path.name} ({tokens}) goes with your next message; Enter sends it alone.")

    def context(self, name: str) -> None:
        memory = self._dialogue.memory
        if name:
            memory.search([] if name == "none" else [*memory.paths, str(_path(name))])
        show = self._console.status if name else self._console.report
        show(f"Each question searches {', '.join(memory.paths)}" if memory.paths else "No files are searched.")

    def set(self, text: str) -> None:
        name, *value = re.split(r"\s*=\s*|\s+", text, maxsplit=1)
        if value:
            self._settings.change(name, value[0])
        show = self._console.status if value else self._console.report
        show(table(self._settings.rows(name or None), "<<"))

    def _file(self, name: str) -> Path:
        if not (path := _path(name) if name else self._chat_file):
            raise UsageError("name the file, such as chat.json")
        return path

    def save(self, name: str) -> None:
        self._dialogue.save(path := self._file(name))
        self._chat_file = path
        self._console.status(f"Saved {counted(len(self._dialogue.conversation.turns), 'turn')} to {path}")

    def load(self, name: str) -> None:
        path, before = self._file(name), self._dialogue.conversation
        try:
            self._dialogue.load(path)
        finally:  # restoring its state may be interrupted, and /save must not then write it over the earlier chat
            if self._dialogue.conversation is not before:
                self._chat_file = path
        turns = self._dialogue.conversation.turns
        self._console.status(f"Loaded {counted(len(turns), 'turn')} from {path}")
        for message in turns[-1][-2:] if turns else ():
            self._console.status(f"  {message['role']}: {_excerpt(message['content'])}")
        if self._dialogue.waits_for_answer:
            self._console.status("The last message has no reply; /retry asks for one.")

    def stats(self) -> None:
        self._console.report(stats_table(self._dialogue))

    def trace(self, count: str) -> None:
        if not self._dialogue.trace:
            raise NoriaError("there is no reply to trace")
        try:
            self._console.report(trace_table(self._dialogue, whole(1)(count) if count else DEFAULT_TRACE))
        except ValueError as problem:
            raise UsageError(f"/trace: {problem}") from None

    def quit(self) -> None:
        raise Quit
