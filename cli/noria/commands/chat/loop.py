"""Reads messages and commands, from a terminal or a pipe, until the user leaves."""

import os
from contextlib import suppress

from noria.commands.chat.dialogue import Dialogue
from noria.commands.chat.slash import Commands, Quit, parse_command
from noria.commands.chat.views import model_line
from noria.commands.inputs import read_lines
from noria.errors import Cancelled, NoriaError, describe


class Chat:
    def __init__(self, dialogue: Dialogue, single_turn: bool) -> None:
        self._dialogue, self._single_turn = dialogue, single_turn
        self._session, self._console = dialogue.session, dialogue.session.console
        self._commands = Commands(self._dialogue)
        self._failures = 0

    def run(self, first_message: str | None) -> None:
        with suppress(Quit):
            (self._from_terminal if os.isatty(0) else self._from_pipe)(first_message)
        self._dialogue.update_prompt_cache()
        if self._failures and not os.isatty(0):
            raise NoriaError(f"{self._failures} of the input's lines failed, as told above")

    def _take(self, text: str, is_message: bool = False) -> None:
        """Act on one entry. Raises Cancelled if Ctrl-C stopped its reply."""
        dialogue, last = self._dialogue, self._dialogue.last
        try:
            if not is_message and (command := parse_command(text)):
                self._commands.run(*command)
            elif text.strip() or dialogue.attachments:
                dialogue.ask(text)
        except (NoriaError, OSError) as problem:
            self._failures += 1
            self._console.error(describe(problem))
        if dialogue.last and dialogue.last is not last:
            if dialogue.last.finish_reason == "cancelled":
                raise Cancelled("cancelled")
            if self._single_turn:
                raise Quit

    def _from_pipe(self, first_message: str | None) -> None:
        if first_message is not None:
            self._take(first_message, is_message=True)
        for line in read_lines():
            self._take(line)
        self._take("")  # a file that was read for a message that never came

    def _from_terminal(self, first_message: str | None) -> None:
        from noria.commands.chat.editor import Editor

        console, editor = self._console, Editor(self._console)
        console.status(model_line(self._session))
        with editor.holding_input():
            while True:
                given, first_message = first_message, None
                try:
                    console.status("")
                    with self._session.engine.runtime.using_idle_time():
                        text = editor.read() if given is None else given
                    editor.mark_pastes(True)
                    self._take(text, is_message=given is not None)
                except EOFError:
                    return
                except Cancelled:
                    if self._dialogue.waits_for_answer:
                        console.status("The message was not answered and is left out; /retry sends it again.")
                except KeyboardInterrupt:
                    console.status("Ctrl-D or /quit leaves the chat.")
