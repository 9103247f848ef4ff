"""A conversation on a session: asking, retrying, undoing, saving and loading."""

from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from noria.commands.chat.memory import Memory
from noria.commands.reports import counted
from noria.commands.session import Session
from noria.engine.conversation import Conversation, Message, bare
from noria.engine.generation import Generation, check_prompt
from noria.engine.sampling import TokenProbability
from noria.errors import NoriaError, describe
from noria.files.saved_chat import SavedChat, read_chat, state_path, write_chat

TRACED_TOKENS = 4096
TRACED_RIVALS = 4


class Dialogue:
    """A turn that fails, or is stopped before its first token, leaves the conversation as it was."""

    def __init__(self, session: Session, system: str | None, stateless: bool, memory: Memory) -> None:
        self.memory = memory
        self.session, self._console, self._stateless = session, session.console, stateless
        self.conversation = Conversation(system)
        self.attachments: list[tuple[str, str]] = []  # the name and text of each file for the next message
        self.trace: deque[TokenProbability] = deque(maxlen=TRACED_TOKENS)
        self.totals: Counter[str] = Counter()
        self.last: Generation | None = None
        self._unanswered: Message | None = None
        self._attempt = 0
        self._took_back = False  # whether the computed state may hold text that the conversation does not

    def count_tokens(self, text: str) -> int:
        """Raises if the text alone overfills the window."""
        engine, prompter = self.session.engine, self.session.prompter
        prompter.refuse_huge(text)
        if tokens := prompter.tokenizer.encode(text):
            check_prompt(tokens, engine.context, engine.runtime.program.n_logits)
        return len(tokens)

    def ask(self, text: str) -> None:
        several = len(self.attachments) > 1
        files = [f"{name}:\n{content}" if several else content for name, content in self.attachments]
        self.attachments, self._attempt = [], 0
        self._took_back |= self._unanswered is not None
        self._unanswered = {"role": "user", "content": "\n\n".join(filter(None, [*files, text]))}
        self._answer(self.conversation.copy(), self._unanswered)

    def retry(self) -> None:
        turns = self.conversation.turns
        if self._unanswered:
            self._answer(self.conversation.copy(), self._unanswered)
        elif turns and turns[-1][0]["role"] == "user":
            self._attempt += 1
            self._answer(self.conversation.copy(len(turns) - 1), turns[-1][0])
        else:
            raise NoriaError("there is no message to answer again")

    def undo(self) -> Message:
        """Take back the last turn, and return its first message."""
        if not (turns := self.conversation.turns):
            raise NoriaError("there is no turn to take back")
        self._replace(self.conversation.copy(len(turns) - 1))
        return turns[-1][0]

    def reset(self) -> None:
        self._replace(Conversation(self.conversation.system))
        self.attachments = []

    def set_system(self, text: str | None) -> None:
        self.conversation.system = text
        self.session.keep_head(text)
        self._took_back |= bool(self.session.sequence.tokens)

    def save(self, path: Path) -> None:
        write_chat(path, SavedChat(list(map(bare, self.conversation.messages())), self.conversation.dropped))
        try:
            self._erase_taken_back()
            if self.session.sequence.tokens or state_path(path).exists():
                self.session.snapshots.save(state_path(path), self.session.sequence)
        except (NoriaError, OSError) as problem:
            self._console.notice(f"the messages are saved, but will be computed again: {describe(problem)}")

    def load(self, path: Path) -> None:
        self._replace(Conversation.from_messages(*read_chat(path)))
        self.session.keep_head(self.conversation.system)
        self.session.restore_state(state_path(path))
        self._took_back |= bool(self.session.sequence.tokens)  # the messages may have been edited since
        if self.conversation.dropped and not self._stateless:
            self._tell_of_dropped(self.conversation)

    def update_prompt_cache(self) -> None:
        if self.session.prompt_cache is not None and self.session.writes_cache:
            self._erase_taken_back()
            self.session.update_prompt_cache()

    def _erase_taken_back(self) -> None:
        """A state spells out its text, so what the user took back must not reach the disk in one."""
        if self._took_back or self._unanswered:
            messages, next_prompt = self.conversation.messages(self.conversation.dropped), []
            with suppress(NoriaError):  # a template may refuse two user messages in a row
                next_prompt = self.session.prompter.encode([*messages, {"role": "user", "content": ""}])
            self.session.erase_all_but(next_prompt)
            self._took_back = False

    def _replace(self, conversation: Conversation) -> None:
        if not self._stateless:
            conversation.recall(self.session.prompter, self.session.reply_room)
        self.conversation, self._unanswered, self._attempt = conversation, None, 0
        self._took_back |= bool(self.session.sequence.tokens)
        self.trace.clear()

    def _fit(self, conversation: Conversation, reserve: int) -> list[int]:
        engine, before = self.session.engine, conversation.dropped
        prompt = conversation.fit(self.session.prompter, reserve)
        check_prompt(prompt, engine.context, engine.runtime.program.n_logits)
        if conversation.dropped > before:
            self._tell_of_dropped(conversation)
        return prompt

    def _tell_of_dropped(self, conversation: Conversation) -> None:
        if self.session.engine.visible < self.session.engine.context:
            return  # a rolling window passed them long ago, and said so
        self._console.notice(
            f"the window of {self.session.engine.visible} tokens is full, so the model no longer sees the oldest "
            f"{counted(conversation.dropped, 'turn')} (/save still keeps all)"
        )

    def _answer(self, conversation: Conversation, message: Message) -> None:
        session = self.session
        session.prompter.refuse_huge(message["content"])
        if self._stateless:
            conversation.dropped = len(conversation.turns)
        conversation.turns.append([bare(message)])
        sources = self.memory.brief(conversation, self._stateless)

        def shorten(needed: int) -> Sequence[int] | None:
            before = conversation.dropped
            prompt = self._fit(conversation, needed + self.session.reply_room)
            fits = len(prompt) + needed <= session.engine.context
            return prompt if fits and conversation.dropped > before else None

        prompt = self._fit(conversation, self.session.reply_room)
        self.last = generation = session.reply(
            prompt, shorten=shorten, traced=TRACED_RIVALS, attempt=self._attempt, sources=sources
        )
        if generation.finish_reason == "cancelled" and not generation.output:
            return
        raw = {"role": "assistant", "content": generation.reply.text}
        conversation.turns[-1].append(generation.reply.message() if session.prompter.template else raw)
        self.conversation, self._unanswered = conversation, None
        self.trace.clear()
        self.trace += generation.probabilities
        self.totals.update(
            prompt=len(prompt),
            reused=generation.reused,
            generated=len(generation.output),
            drafted=generation.drafted,
            accepted=generation.accepted,
        )

    @property
    def waits_for_answer(self) -> bool:
        turns = self.conversation.turns
        return bool(self._unanswered or (turns and turns[-1][-1]["role"] == "user"))
