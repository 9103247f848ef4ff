"""What a chat's next question is given beside the turns: passages of files, and turns that have left the window."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from noria.commands.session import Session
from noria.engine.conversation import PASSAGES, Conversation, bare

if TYPE_CHECKING:
    from noria.commands.consulting import Consultant

PREVIOUS_QUESTION = 0.3  # its weight in the search, for questions that only follow it up


class Memory:
    def __init__(self, session: Session, consultant: "Consultant | None", passage_tokens: int | None) -> None:
        self._session, self._consultant, self._passage_tokens = session, consultant, passage_tokens

    @property
    def paths(self) -> list[str]:
        return self._consultant.library.paths if self._consultant else []

    def search(self, paths: list[str]) -> None:
        """From now on. They are indexed at once, so that a fault in them leaves things as they were."""
        consultant = None
        if paths:
            from noria.commands.consulting import Consultant

            consultant = Consultant(list(dict.fromkeys(paths)), self._passage_tokens, self._session.console)
            with consultant.library.opened():
                pass
        self._consultant = consultant
        self._session.prompter = replace(self._session.prompter, preface="")

    def brief(self, conversation: Conversation, stateless: bool) -> list[dict[str, Any]] | None:
        """Add to the last message, and return the sources. Only the newest question keeps its passages."""
        session, turns = self._session, conversation.turns
        turns[:] = [list(map(bare, turn)) for turn in turns]
        if not self._consultant:
            return None
        prompter, message = replace(session.prompter, preface=""), turns[-1][0]
        alone = len(prompter.encode(conversation.messages(len(turns) - 1)))
        history = len(prompter.encode(conversation.messages(conversation.dropped))) - alone
        questions = {} if stateless or len(turns) < 2 else {turns[-2][0]["content"]: PREVIOUS_QUESTION}
        questions[message["content"]] = 1
        room = prompter.visible - session.reply_room - alone
        briefing = self._consultant.brief(questions, prompter.tokenizer, room, min(history, room // 3))
        # Whole files are the same for every question, so at the chat's head they are computed only once.
        session.prompter = replace(prompter, preface=briefing.text * briefing.is_whole)
        message[PASSAGES] = briefing.text * (not briefing.is_whole)
        return briefing.sources
