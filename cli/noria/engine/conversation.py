"""A chat's messages, and the prompt that they make within a window."""

import bisect
from dataclasses import dataclass, field

from noria.engine.generation import PromptTooLong
from noria.engine.pages import common_prefix
from noria.text.template import ChatTemplate
from noria.text.tokenizer import Tokenizer, check_text

Message = dict[str, str]

PASSAGES = "passages"  # in a message, retrieved text that goes before its content and is never saved

PIECE_CHARACTERS = 1 << 18
# Dropping a turn costs a prefill of all that stays, so an overfull chat makes room for several turns.
SHARE_KEPT = 0.625
# Under a rolling window, old turns cost nothing until the chat is taken back past it and must be computed again.
LONGEST_CHAT = 16  # windows
SINK_TOKENS = 4


def bare(message: Message) -> Message:
    return {name: value for name, value in message.items() if name != PASSAGES}


@dataclass(frozen=True)
class Prompter:
    """Messages to token ids. Without a template they are one running text."""

    tokenizer: Tokenizer
    template: ChatTemplate | None
    context: int
    preface: str = ""  # goes before the first user message, whichever that is
    budget: int | None = None  # of a rolling window

    @property
    def visible(self) -> int:
        """The most tokens that the model sees at once."""
        return min(self.context, self.budget or self.context)

    @property
    def longest_chat(self) -> int:
        return min(self.context, LONGEST_CHAT * self.visible)

    def head_length(self, system: str | None) -> int:
        """The tokens that all prompts begin with, which a rolling window should keep."""
        chats = (Conversation(system, [[{"role": "user", "content": content}]]) for content in "0z")
        return max(common_prefix(*(self.encode(chat.messages()) for chat in chats)), SINK_TOKENS)

    def encode(self, messages: list[Message]) -> list[int]:
        first = next((message for message in messages if message["role"] == "user"), None)
        retrieved = [self.preface * (message is first) + message.get(PASSAGES, "") for message in messages]
        pairs = zip(retrieved, messages, strict=True)
        if self.template:
            return self.template.encode([bare(m) | {"content": before + m["content"]} for before, m in pairs])
        text = ""
        for before, message in pairs:
            if text and message["role"] != "assistant" and not text.endswith("\n"):
                text += "\n"
            check_text(message["content"])
            text += self.tokenizer.guard(before) + message["content"]
        return self.tokenizer.encode_guarded(text)

    def refuse_huge(self, text: str) -> None:
        """Stop tokenizing once a text is far past the window, however long it is."""
        count = 0
        for end in range(PIECE_CHARACTERS, len(text) - PIECE_CHARACTERS, PIECE_CHARACTERS):
            count += len(self.tokenizer.encode(text[end - PIECE_CHARACTERS : end]))
            if count > 2 * self.context + 64:
                raise PromptTooLong(f"about {count * len(text) // end}", self.context)


@dataclass
class Conversation:
    """Turns before `dropped` no longer reach the model, but are kept for saving."""

    system: str | None = None
    turns: list[list[Message]] = field(default_factory=list)
    dropped: int = 0

    @classmethod
    def from_messages(cls, messages: list[Message], dropped: int = 0) -> "Conversation":
        conversation = cls()
        for index, message in enumerate(messages):
            if index == 0 and message["role"] == "system":
                conversation.system = message["content"]
            elif message["role"] == "user" or not conversation.turns:
                conversation.turns.append([message])
            else:
                conversation.turns[-1].append(message)
        conversation.dropped = min(dropped, len(conversation.turns))
        return conversation

    def messages(self, first_turn: int = 0) -> list[Message]:
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        return system + [message for turn in self.turns[first_turn:] for message in turn]

    def copy(self, n_turns: int | None = None) -> "Conversation":
        """With only the first `n_turns` turns, if that is given."""
        turns = [list(turn) for turn in self.turns[:n_turns]]
        return Conversation(self.system, turns, min(self.dropped, len(turns)))

    def recall(self, prompter: Prompter, reserve: int) -> None:
        """Bring the dropped turns back if all of them fit again."""
        if self.dropped and self.turns and len(prompter.encode(self.messages())) <= prompter.longest_chat - reserve:
            self.dropped = 0

    def fit(self, prompter: Prompter, reserve: int) -> list[int]:
        """The prompt for the last turn, with old turns dropped as far as that leaves `reserve` tokens free."""
        encode, context, last = prompter.encode, prompter.longest_chat, len(self.turns) - 1
        prompt = encode(self.messages(self.dropped))
        if len(prompt) <= context - reserve or self.dropped == last:
            return prompt

        def first_within(limit: int) -> int:
            starts = range(self.dropped + 1, last)
            return starts.start + bisect.bisect_left(starts, True, key=lambda s: len(encode(self.messages(s))) <= limit)

        needed, roomy = first_within(context - reserve), first_within(min(int(context * SHARE_KEPT), prompter.visible))
        self.dropped = max(needed, min(roomy, last - 1))  # the previous turn goes only if it must
        return encode(self.messages(self.dropped))
