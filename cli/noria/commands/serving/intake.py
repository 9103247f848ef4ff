"""From a request's fields to the replies that the service will generate. Any fault in them shows here."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from noria.commands.run_options import LengthOptions
from noria.commands.serving import messages as chat
from noria.commands.serving.asks import MAX_CHOICES, Ask, BadRequest, SamplingFields, Tool
from noria.commands.serving.tool_chat import ToolChat
from noria.engine.conversation import Prompter
from noria.engine.drafting import Drafter, LookupOptions
from noria.engine.generation import Request, check_prompt
from noria.engine.sampling import SamplingOptions
from noria.engine.service import Listener, Served, Service
from noria.errors import NoriaError, UsageError
from noria.text.message import MessageParts
from noria.text.sandbox import TemplateRefusal
from noria.text.tool_calls import Schema, Tools
from noria.text.tool_formats import ToolFormat, find_format

if TYPE_CHECKING:
    from noria.text.constraint import Constraint, Guide

MOST_NOTICED_FIELDS = 32


@dataclass
class Order:
    """A request's replies, by prompt and then by choice."""

    ask: Ask
    replies: list[Served]
    tool_format: ToolFormat | None
    tools: Tools

    def parts(self) -> MessageParts:
        return MessageParts(self.tool_format, self.tools, None if self.ask.parallel_tool_calls else 1)


@dataclass
class Intake:
    """The command line's options are each request's defaults. One thread at a time may use it."""

    service: Service
    prompter: Prompter
    notify: Callable[[str], None]
    system: str | None
    sampling: SamplingOptions
    length: LengthOptions
    lookup: LookupOptions | None
    schema: Mapping[str, Any] | None
    logprobs: int | None = None

    def __post_init__(self) -> None:
        self._source = self.prompter.template.source if self.prompter.template else ""
        self._format = find_format(self._source)
        template = self.prompter.template
        self._tool_chat = ToolChat(template, self._format) if template and self._format else None
        self._program = self.service.engine.runtime.program
        self._noticed: set[str] = set()
        # A fault in the defaults is better told once, at the start, than to every request.
        self._replies(Ask.model_validate({}), [[0]], {}, False, lambda _: None, False)

    def take(self, ask: Ask, listener: Listener, *, raw: bool, streams: bool = False) -> Order:
        """With `raw`, a prompt is continued as it is; otherwise it is the user's message."""
        if (ask.messages is None) == (ask.prompt is None):
            raise BadRequest(None, "give either `prompt` or `messages`")
        self._notice(ask.unknown_fields)
        tools = self._tools(ask)
        prompts = self._prompts(ask, raw)
        if len(prompts) * ask.n > MAX_CHOICES:
            raise BadRequest("prompt", f"one request may ask for {MAX_CHOICES} replies at most")
        for prompt in prompts:
            check_prompt(prompt, self.prompter.context, self._program.n_logits)
        replies = self._replies(ask, prompts, tools, raw, listener, streams)
        return Order(ask, replies, self._format if tools else None, tools)

    def _notice(self, fields: list[str]) -> None:
        for name in (name[:64] for name in fields):
            if name not in self._noticed and len(self._noticed) < MOST_NOTICED_FIELDS:
                self._noticed.add(name)
                self.notify(f"ignoring the unknown field {name!r}")

    def _tools(self, ask: Ask) -> Tools:
        """Those that the reply may call."""
        tools = {tool.function.name: tool.function.parameters or {} for tool in ask.tools}
        if tools and ask.messages is None:
            raise BadRequest("tools", "they need `messages`")
        if tools and not self._format and ask.tool_choice != "none":
            raise BadRequest("tools", "the model's chat template has no format for tool calls that Noria knows")
        if isinstance(ask.tool_choice, Tool):
            if (name := ask.tool_choice.function.name) not in tools:
                raise BadRequest("tool_choice", f"{name!r} is not among the tools")
            return {name: tools[name]}
        if ask.tool_choice == "required" and not tools:
            raise BadRequest("tool_choice", "a call is required, but there are no tools")
        return {} if ask.tool_choice == "none" else tools

    def _prompts(self, ask: Ask, raw: bool) -> list[Sequence[int]]:
        if ask.messages is not None:
            return [self._chat([chat.template_message(m, index) for index, m in enumerate(ask.messages)], ask)]
        given: Any = ask.prompt
        if not given:
            raise BadRequest("prompt", "it is empty")
        prompts: list[Sequence[int]] = []
        for each in [given] if isinstance(given, str) or isinstance(given[0], int) else given[: MAX_CHOICES + 1]:
            if isinstance(each, str) and raw:
                self.prompter.refuse_huge(each)
                each = self.prompter.tokenizer.encode(each)
            elif isinstance(each, str):
                each = self._chat([{"role": "user", "content": each}], ask)
            prompts.append(each)
        return prompts

    def _chat(self, messages: list[dict[str, Any]], ask: Ask) -> list[int]:
        if self.system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system}, *messages]
        tools = [] if ask.tool_choice == "none" else [chat.template_tool(tool) for tool in ask.tools]
        calls = [message["tool_calls"] for message in messages if "tool_calls" in message]
        self.prompter.refuse_huge("".join(message["content"] for message in messages) + json.dumps([tools, calls]))
        if calls and not self._format:
            raise BadRequest("messages", "the model's chat template has no place for tool calls")
        if not self.prompter.template:
            return self.prompter.encode(messages)
        variables, effort = dict(ask.chat_template_kwargs), ask.reasoning_effort
        if not variables.get("add_generation_prompt", True):
            raise BadRequest("chat_template_kwargs.add_generation_prompt", "a reply always opens a new turn")
        reasoning = effort and ("off" if effort == "none" else "on")
        if effort and effort != "none":
            variables.setdefault("reasoning_effort", effort)
        if switches := [variables[name] for name in ("enable_thinking", "thinking") if name in variables]:
            reasoning = "on" if switches[0] else "off"
        template = self.prompter.template.varied(variables, reasoning)
        if self._tool_chat:
            messages = self._tool_chat.fitted(messages, tools)
        try:
            return template.encode(messages, tools or None)
        except TemplateRefusal as refusal:
            raise BadRequest("messages", f"the chat template refuses them: {refusal.cause}") from None

    def _replies(
        self,
        ask: Ask,
        prompts: list[Sequence[int]],
        tools: Tools,
        raw: bool,
        listener: Listener,
        streams: bool,
    ) -> list[Served]:
        limit = ask.max_tokens if ask.max_completion_tokens is None else ask.max_completion_tokens
        common = Request(
            (),
            self._sampling(ask),
            self.length.max_tokens if limit is None or limit < 0 else limit,
            self.length.stop if ask.stop is None else [ask.stop] if isinstance(ask.stop, str) else ask.stop,
            self.length.ignore_eos if ask.ignore_eos is None else ask.ignore_eos,
            self._logprobs(ask),
            priority=ask.priority,
            shown=self._shown if tools else (),
        )
        lookup = self.lookup if ask.pld is None else (self.lookup or LookupOptions()) if ask.pld else None
        replies = []
        for prompt in prompts:
            constraint = self._constraint(ask, prompt, tools, raw)
            for choice in range(ask.n):
                request = replace(common, prompt=prompt, sampling=common.sampling.varied(choice), constraint=constraint)
                drafter = Drafter(lookup, lambda _: None, bool(self._program.experts_ops)) if lookup else None
                replies.append(Served(self.service, request, drafter, listener, streams))
        return replies

    def _sampling(self, ask: Ask) -> SamplingOptions:
        sampling = self.sampling
        for name in SamplingFields.model_fields:
            if (value := getattr(ask, name)) is not None:
                change: dict[str, Any] = {name: tuple(value.items()) if name == "logit_bias" else value}
                try:
                    sampling = replace(sampling, **change)
                except UsageError as problem:
                    raise BadRequest(name, str(problem).removeprefix(name.replace("_", "-") + " ")) from None
        if outside := [token for token in ask.logit_bias or () if not 0 <= token < self._program.n_logits]:
            raise BadRequest("logit_bias", f"token {outside[0]} is outside the vocabulary of {self._program.n_logits}")
        return sampling

    def _logprobs(self, ask: Ask) -> int | None:
        if ask.top_logprobs and ask.logprobs is not True:
            raise BadRequest("top_logprobs", "it needs `logprobs` to be true")
        if isinstance(ask.logprobs, bool):
            return (ask.top_logprobs or 0) if ask.logprobs else None
        return self.logprobs if ask.logprobs is None else ask.logprobs

    @cached_property
    def _shown(self) -> list[str]:
        tags = self._format.tags if self._format else ""
        return [name for name in self.prompter.tokenizer.vocabulary.controls if name in tags]

    @cached_property
    def _guide(self) -> "Guide":
        from noria.text.constraint import Guide

        return Guide(self.prompter.tokenizer, self._program.n_logits, self._format.tags if self._format else "")

    def _schema(self, ask: Ask) -> Schema | None:
        if not (wanted := ask.response_format):
            return self.schema if ask.json_schema is None else ask.json_schema
        if wanted.type == "text":
            return None
        if wanted.json_schema:
            return wanted.json_schema.content
        if wanted.type == "json_schema" and wanted.bare_schema is None:
            raise BadRequest("response_format.json_schema", "field required")
        return wanted.bare_schema or {"type": "object"}

    def _constraint(self, ask: Ask, prompt: Sequence[int], tools: Tools, raw: bool) -> "Constraint | None":
        schema, must_call = self._schema(ask), bool(tools) and ask.tool_choice != "auto"
        is_strict = bool(tools) and any(tool.function.strict for tool in ask.tools)
        if schema is None and not must_call and not is_strict:
            return None
        from noria.text.constraint import Grammar
        from noria.text.tool_grammar import calls_grammar, text_grammar

        grammar, answer, calls = Grammar(self._guide), None, None
        if schema is not None and not must_call:
            answer = grammar.json(schema)
        if tools and self._format:
            in_words = not must_call and schema is None
            several = ask.parallel_tool_calls and not isinstance(ask.tool_choice, Tool)
            calls = calls_grammar(grammar, self._format, tools, several, in_words)
            answer = text_grammar(self._format) if in_words else answer
        try:
            return grammar.compile(prompt, "" if raw else self._source, answer, calls)
        except NoriaError as problem:
            field = "tools" if must_call or schema is None else "response_format" if ask.response_format else None
            raise BadRequest(field, str(problem)) from None
