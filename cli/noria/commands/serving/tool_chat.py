"""Puts a chat with tools in the shape that a template shows in full. Templates differ, so each is tried once."""

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any

from noria.commands.serving.asks import BadRequest
from noria.text.sandbox import TemplateRefusal
from noria.text.template import ChatTemplate
from noria.text.tool_formats import Arguments, ToolFormat

Json = dict[str, Any]

_PROBE = "noria_probe"
_QUESTION = {"role": "user", "content": "Hello"}


def _arguments_text(call: Json) -> str:
    return json.dumps(call["function"]["arguments"], ensure_ascii=False)


def _as_given(turn: Json) -> list[Json]:
    return [turn]


def _arguments_as_text(turn: Json) -> list[Json]:
    calls = [
        call | {"function": call["function"] | {"arguments": _arguments_text(call)}} for call in turn["tool_calls"]
    ]
    return [turn | {"tool_calls": calls}]


def _apart_from_content(turn: Json) -> list[Json]:
    """DeepSeek's first templates show calls only where the content is null."""
    words = [{"role": "assistant", "content": turn["content"]}] if turn["content"] else []
    return words + _arguments_as_text(turn | {"content": None})


def one_call_a_turn(messages: list[Json]) -> list[Json]:
    """For templates that show only a message's first call: each call, then its result."""
    ordered, moved = [], set()
    for index, message in enumerate(messages):
        if len(calls := message.get("tool_calls", ())) < 2:
            ordered += [] if index in moved else [message]
            continue
        following = range(index + 1, min(index + 1 + len(calls), len(messages)))
        results = {messages[at].get("tool_call_id"): at for at in following if messages[at]["role"] == "tool"}
        for number, call in enumerate(calls):
            ordered.append(({"role": "assistant", "content": ""} if number else message) | {"tool_calls": [call]})
            if at := results.pop(call["id"], None):
                ordered.append(messages[at])
                moved.add(at)
    return ordered


class ToolChat:
    def __init__(self, template: ChatTemplate, form: ToolFormat) -> None:
        self._template, self._form = template, form

    def fitted(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        if self._form.separator is None:
            messages = one_call_a_turn(messages)
        if tools and not self._lists_tools:
            messages = self._with_tools_described(messages, tools)
        return [
            each for message in messages for each in (self._shape if "tool_calls" in message else _as_given)(message)
        ]

    def _shows_probe(self, messages: list[Json], name: str = "f") -> bool:
        function = {"name": name, "description": "", "parameters": {"type": "object", "properties": {}}}
        try:
            text = self._template.render(messages, [{"type": "function", "function": function}])
        except TemplateRefusal:
            return False
        return _PROBE in text and f"'{_PROBE}'" not in text  # that would be Python's spelling of an object

    @cached_property
    def _lists_tools(self) -> bool:
        return self._shows_probe([_QUESTION], _PROBE)

    def _with_tools_described(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        form, listed = self._form, "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = form.opening + form.call.replace("ARGUMENTS", form.pair or "ARGUMENTS") + form.closing
        text = f"You can call these functions:\n{listed}\n\nTo call one, write:\n{example}"
        if messages[0]["role"] != "system":
            return [{"role": "system", "content": text}, *messages]
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]

    @cached_property
    def _shape(self) -> Callable[[Json], list[Json]]:
        call = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"key": _PROBE}}}
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "content": "Done", "tool_call_id": call["id"]}
        shapes = (_as_given, _arguments_as_text, _apart_from_content)
        return next(
            (shape for shape in shapes if self._shows_probe([_QUESTION, *shape(turn), result])), self._as_content
        )

    def _as_content(self, turn: Json) -> list[Json]:
        """For templates that expect the calls as the model wrote them, as Granite 3's does."""
        form = self._form
        if form.arguments not in (Arguments.JSON, Arguments.WRAPPED):
            raise BadRequest("messages", "the model's chat template has no place for tool calls")
        calls = (
            form.call.replace("NAME", call["function"]["name"]).replace("ARGUMENTS", _arguments_text(call))
            for call in turn["tool_calls"]
        )
        written = form.opening + (form.separator or "").join(calls) + form.closing
        return [{"role": "assistant", "content": turn["content"] + written}]
