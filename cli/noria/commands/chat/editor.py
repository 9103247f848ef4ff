"""The line editor of a chat on a terminal."""

import os
import sys
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.styles import Style

from noria.commands.chat.settings import SETTINGS
from noria.commands.chat.slash import COMMANDS
from noria.commands.console import Console
from noria.files.cache import cache_folder

LONGEST_REMEMBERED = 4096  # characters; a pasted document is not written to the history file
_LOCAL_MODES, _CONTROL_CHARACTERS = 3, 6  # places in termios's list
_STYLE = Style.from_dict(
    {
        "": "bold",
        "prompt": "ansigreen bold",
        "hint": "ansibrightblack nobold",
        "completion-menu": "bg:default fg:default nobold",
        "completion-menu.completion": "bg:default ansicyan",
        "completion-menu.completion.current": "reverse",
        "completion-menu.meta.completion": "bg:default ansibrightblack",
        "completion-menu.meta.completion.current": "bg:default fg:default",
    }
)


class _SlashCompleter(Completer):
    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        command, space, rest = document.text_before_cursor.partition(" ")
        if command in ("/read", "/context", "/save", "/load") and space:
            if complete_event.completion_requested:
                yield from PathCompleter(expanduser=True).get_completions(Document(rest), complete_event)
            return
        names, word = {f"/{name}": usage.help for name, usage in COMMANDS.items()}, command
        if space:
            names, word = SETTINGS if command == "/set" else {}, rest
        for name, meaning in names.items():
            if command and name.startswith(word):
                yield Completion(name, -len(word), display_meta=meaning)


class _PrivateHistory(FileHistory):
    def store_string(self, string: str) -> None:
        if len(string) <= LONGEST_REMEMBERED and not string.startswith(" "):
            with suppress(OSError):  # a full disk must not cost the message
                super().store_string(string)


def _history(console: Console) -> History:
    if not (name := os.environ.get("NORIA_HISTORY", str(cache_folder("history")))):
        return InMemoryHistory()
    try:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(name, os.O_RDWR | os.O_CREAT, 0o600))
    except OSError as problem:
        console.notice(f"input will not be remembered: cannot write {name}: {problem.strerror}")
        return InMemoryHistory()
    return _PrivateHistory(name)


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def _new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("tab", filter=Condition(lambda: not _is_command()))
    def _tab(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\t")

    @keys.add("c-c", filter=Condition(lambda: bool(get_app().current_buffer.text)))
    def _clear(event: KeyPressEvent) -> None:
        event.current_buffer.reset()

    return keys


def _is_command() -> bool:
    return get_app().current_buffer.text.startswith("/")


class Editor:
    """Draws on stderr, so that stdout may go to a file."""

    def __init__(self, console: Console) -> None:
        self._output = create_output(
            sys.stdout if console.out_is_terminal and not console.err_is_terminal else sys.stderr
        )
        if isinstance(self._output, Vt100_Output):
            self._output.enable_cpr = False  # nothing here needs the cursor's row, and some terminals never tell it
        self._session: PromptSession[str] = PromptSession(
            [("class:prompt", "> ")],
            placeholder=lambda: [] if get_app().is_done else [("class:hint", "Send a message (/help for commands)")],
            prompt_continuation="  ",
            history=_history(console),
            completer=_SlashCompleter(),
            complete_while_typing=Condition(_is_command),
            reserve_space_for_menu=len(COMMANDS) + 1,
            key_bindings=_keys(),
            enable_suspend=True,
            style=_STYLE,
            output=self._output,
        )

    def read(self) -> str:
        """Raises EOFError at Ctrl-D, and KeyboardInterrupt at Ctrl-C on an empty line."""
        return self._session.prompt()

    @contextmanager
    def holding_input(self) -> Iterator[None]:
        """Keep what is typed or pasted for the next prompt: unechoed, uncut, and with a paste still marked as one."""
        before, held = termios.tcgetattr(0), termios.tcgetattr(0)
        held[_LOCAL_MODES] &= ~(termios.ECHO | termios.ICANON)
        held[_CONTROL_CHARACTERS][termios.VMIN] = 1
        try:
            termios.tcsetattr(0, termios.TCSANOW, held)
            yield
        finally:
            with suppress(termios.error, OSError):  # the terminal may be gone
                termios.tcsetattr(0, termios.TCSANOW, before)
                self.mark_pastes(False)

    def mark_pastes(self, marked: bool) -> None:
        if os.environ.get("TERM") != "dumb":
            (self._output.enable_bracketed_paste if marked else self._output.disable_bracketed_paste)()
            self._output.flush()
