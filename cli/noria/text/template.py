"""Chat messages to token ids, through the model's own template."""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

from noria.errors import NoriaError
from noria.text.reasoning import STYLES, left_open
from noria.text.sandbox import SandboxedTemplate, TemplateRefusal
from noria.text.sources import Notify
from noria.text.tokenizer import GUARD, Tokenizer, check_text, ignore

Message = Mapping[str, Any]

_TOKEN_VARIABLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_ESCAPED_GUARD = ascii(GUARD).strip("'")


class ChatTemplate:
    """Renders the whole chat every time, since a template may rewrite earlier turns.

    Only the template can make turn markers: in a message or a tool they stay text.
    """

    def __init__(
        self,
        source: str | SandboxedTemplate,  # one that was started earlier compiles while the tokenizer is built
        tokenizer: Tokenizer,
        variables: Mapping[str, Any] | None = None,
        reasoning: str = "auto",
        notify: Notify = ignore,
    ) -> None:
        self.reasoning = reasoning
        self._tokenizer, self._notify = tokenizer, notify
        self._sandbox = SandboxedTemplate(source) if isinstance(source, str) else source
        tokens, roles = tokenizer.vocabulary.tokens, tokenizer.vocabulary.roles
        self._variables: dict[str, Any] = {"bos_token": "", "eos_token": "", "documents": None}
        self._variables |= {name: tokens[roles[role]] for role, name in _TOKEN_VARIABLES.items() if role in roles}
        self._variables |= variables or {}
        self._told: set[str] = set()  # shared with its variants

    @property
    def source(self) -> str:
        return self._sandbox.source

    def varied(self, variables: Mapping[str, Any], reasoning: str | None) -> "ChatTemplate":
        """For one request, whose variables stay text as its messages do."""
        other = copy.copy(self)
        other._variables, other.reasoning = self._variables | self._guard(variables), reasoning or self.reasoning
        return other

    def encode(self, messages: Sequence[Message], tools: Sequence[Any] | None = None) -> list[int]:
        """The prompt for the assistant's next turn, with one BOS if the model or the template asks for it."""
        return self._tokenizer.encode_guarded(self._guarded_prompt(messages, tools))

    def render(self, messages: Sequence[Message], tools: Sequence[Any] | None = None) -> str:
        return self._guarded_prompt(messages, tools).replace(GUARD, "")

    def _guarded_prompt(self, messages: Sequence[Message], tools: Sequence[Any] | None) -> str:
        variables = self._variables | {"add_generation_prompt": True}
        variables["tools"] = self._guard(variables.get("tools") if tools is None else tools)
        if self.reasoning != "auto":
            variables |= dict.fromkeys(_THINKING_SWITCHES, self.reasoning == "on")
        variables["messages"] = self._acceptable(self._guard(messages), variables)
        prompt = self._sandbox.render(variables)
        if self.reasoning == "off":
            prompt += self._skip_reasoning(prompt, variables)
        # A template that prints a whole object may have escaped the guards in it.
        if _ESCAPED_GUARD in prompt and _ESCAPED_GUARD not in repr((messages, tools)):
            prompt = prompt.replace(_ESCAPED_GUARD, GUARD)
        check_text(prompt.replace(GUARD, ""))
        return prompt

    def _guard(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._tokenizer.guard(value)
        if isinstance(value, Mapping):
            return {self._guard(key): self._guard(item) for key, item in value.items()}
        return [self._guard(item) for item in value] if isinstance(value, Sequence) else value

    def _acceptable(self, messages: list[Message], variables: dict[str, Any]) -> list[Message]:
        """The messages in a form of which the template refuses and drops none."""
        try:
            self._check_all_shown(messages, variables)
            return messages
        except TemplateRefusal:
            if not any(message.get("role") == "system" for message in messages):
                raise
        folded = _fold_system(messages)
        self._check_all_shown(folded, variables)
        if "folding" not in self._told:
            self._notify("the chat template has no place for the system message; it opens the user's message instead")
            self._told.add("folding")
        return folded

    def _check_all_shown(self, messages: list[Message], variables: dict[str, Any]) -> None:
        # Templates trim and escape, so stand-ins tell more surely than the real text whether a message is shown.
        stand_ins = {
            index: f"noria{index}shown"
            for index, message in enumerate(messages)
            if message.get("role") != "assistant" and isinstance(message.get("content"), str) and message["content"]
        }
        probe = [{**m, "content": stand_ins[at]} if at in stand_ins else m for at, m in enumerate(messages)]
        shown = set(re.findall(r"noria\d+shown", self._sandbox.render(variables | {"messages": probe}).lower()))
        for index, stand_in in stand_ins.items():
            if stand_in not in shown:
                raise TemplateRefusal(f"it leaves out message {index + 1}, of role {messages[index].get('role')!r}")

    def _skip_reasoning(self, prompt: str, variables: dict[str, Any]) -> str:
        """What closes the reasoning of a model whose template has no switch for it."""
        if style := left_open(prompt):
            return f"\n{style.closer}\n\n"
        style = next((style for style in STYLES if style.opener in self._sandbox.source), None)
        if style is None or prompt.rstrip().endswith(style.closer):
            return ""
        has_switch = self._sandbox.render(variables | dict.fromkeys(_THINKING_SWITCHES, True)) != prompt
        return "" if has_switch else style.skip


def _fold_system(messages: Sequence[Message]) -> list[Message]:
    """Put each system message at the head of the next user message."""
    folded: list[Message] = []
    waiting: list[Any] = []
    for message in messages:
        if message.get("role") == "system":
            waiting.append(message.get("content"))
        elif message.get("role") == "user" and waiting:
            folded.append({**message, "content": _paragraphs([*waiting, message.get("content")])})
            waiting = []
        else:
            folded.append(message)
    return [*folded, {"role": "user", "content": _paragraphs(waiting)}] if waiting else folded


def _paragraphs(contents: list[Any]) -> str:
    if not all(content is None or isinstance(content, str) for content in contents):
        raise NoriaError("the chat template has no system role, so system and user messages must be plain text")
    return "\n\n".join(filter(None, contents))
