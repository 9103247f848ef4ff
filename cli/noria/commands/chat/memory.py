"""What a chat's next question is given beside the turns: passages of files, and turns that have left the window."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from noria.commands.session import Session
from noria.engine.conversation import PASSAGES, Conversation, Message, bare
from noria.errors import NoriaError

if TYPE_CHECKING:
    from noria.commands.consulting import Consultant
    from noria.retrieval.briefing import Recall

PREVIOUS_QUESTION = 0.3  # its weight in the search, for questions that only follow it up
LEAST_RECALL = 256  # tokens, if the window has them: enough for any one chunk of prose
MARKUP_TOKENS = 8  # that a template adds to a message, or a few more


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
        session, turns, window = self._session, conversation.turns, self._session.engine.window
        turns[:] = [list(map(bare, turn)) for turn in turns]
        if not self._consultant and (stateless or not window):
            return None
        prompter, message = replace(session.prompter, preface=""), turns[-1][0]
        alone = len(prompter.encode(conversation.messages(len(turns) - 1)))
        length = len(prompter.encode(conversation.messages(conversation.dropped)))
        room, recalled = prompter.visible - session.reply_room - alone, ""
        if window and not stateless:
            sight = window.always_seen - session.reply_room // 2 - self._count(message)
            room = max(room - (length - alone), sight)
            if conversation.dropped or window.evicted(length + (room if self._consultant else session.reply_room)):
                limit = min(room // 2 if self._consultant else room, max(window.budget // 4, LEAST_RECALL))
                recalled = self._recalled(turns, limit, sight - (room if self._consultant else limit))
                room -= self._count({"content": recalled}) if recalled else 0
        message[PASSAGES] = recalled
        if not self._consultant:
            return None
        questions = {} if stateless or len(turns) < 2 else {turns[-2][0]["content"]: PREVIOUS_QUESTION}
        questions[message["content"]] = 1
        briefing = self._consultant.brief(questions, prompter.tokenizer, room, min(length - alone, room // 3))
        # Whole files are the same for every question, so at the chat's head they are computed only once.
        at_head = briefing.is_whole and not window
        session.prompter = replace(prompter, preface=briefing.text * at_head)
        message[PASSAGES] = recalled + briefing.text * (not at_head)
        return briefing.sources

    def _count(self, message: Message) -> int:
        return len(self._session.prompter.tokenizer.encode(message["content"])) + MARKUP_TOKENS

    @cached_property
    def _recall(self) -> "Recall | None":
        try:
            from noria.retrieval.briefing import Recall
        except NoriaError as missing:
            self._session.console.notice(f"turns that leave the window are not recalled; {missing}")
            return None
        return Recall()

    def _recalled(self, turns: list[list[Message]], limit: int, sight: int) -> str:
        """What matches the last message, from the turns before the `sight` tokens that precede it."""
        gone = len(turns) - 1
        while gone and (sight := sight - sum(map(self._count, turns[gone - 1]))) >= 0:
            gone -= 1
        if not gone or not self._recall:
            return ""
        self._recall.follow(turns[:gone])
        briefing = self._recall.briefing(turns[-1][0]["content"], self._session.prompter.tokenizer, limit)
        if numbers := list(dict.fromkeys(passage.name for passage in briefing.passages)):
            self._session.console.status(f"recalling from turn{'s' * (len(numbers) > 1)} {', '.join(numbers)}")
        return briefing.text
