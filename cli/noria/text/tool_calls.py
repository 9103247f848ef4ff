"""Reads the tool calls in a reply."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from noria.text.tool_formats import BRACED_QUOTE, Arguments, ToolFormat

Schema = Mapping[str, Any]
Tools = Mapping[str, Schema]  # each function's parameters, by its name

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as some templates print them
_NAME = r"(?P<name>[\w.-]+)"


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text} could not be written as JSON again")
    return value


_JSON = json.JSONDecoder(parse_float=_finite, parse_constant=_finite, strict=False)


def resolved(schema: Any, root: Schema) -> Schema:
    """With a reference to one of the root's definitions followed."""
    reference = schema.get("$ref") if isinstance(schema, Mapping) else None
    if isinstance(reference, str) and (match := re.fullmatch(r"#/(\$defs|definitions)/([^/]+)", reference)):
        definitions = root.get(match[1])
        schema = definitions.get(match[2]) if isinstance(definitions, Mapping) else None
    return schema if isinstance(schema, Mapping) else {}


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives that a schema allows, each with at most one type."""
    schema = resolved(schema, root)
    listed = schema.get("anyOf") or schema.get("oneOf")
    alternatives = [resolved(each, root) for each in listed] if isinstance(listed, list) else [schema]
    return [
        branch
        for each in alternatives
        for branch in ([{**each, "type": t} for t in each["type"]] if isinstance(each.get("type"), list) else [each])
    ]


def listed_values(schema: Schema) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def is_text(branch: Schema) -> bool:
    values = listed_values(branch)
    return branch.get("type") == "string" or (bool(values) and all(isinstance(value, str) for value in values))


def properties(schema: Schema) -> Schema:
    found = schema.get("properties")
    return found if isinstance(found, Mapping) else {}


def _typed(text: str, alternatives: list[Schema]) -> Any:
    """A tagged value does not show whether it is a string, so the schema decides."""
    if all(map(is_text, alternatives)):
        return text
    try:
        value = _JSON.decode(_PYTHON_WORDS.get(text.strip(), text))
    except (ValueError, RecursionError):
        return text
    kinds = {type(None): ["null"], bool: ["boolean"], int: ["integer", "number"], float: ["number"]}
    kinds |= {list: ["array"], dict: ["object"]}
    fits = any(branch.get("type") in kinds.get(type(value), ()) for branch in alternatives)
    return value if fits or not any(map(is_text, alternatives)) else text


def _loose(literal: str) -> str:
    """A pattern that lets whitespace come and go."""
    return r"\s*".join(map(re.escape, re.split(r"\s+|(?<=>)(?=<)", literal))).replace("INDEX", r"\d+")


class CallReader:
    def __init__(self, form: ToolFormat, tools: Tools) -> None:
        self._form, self._tools = form, tools
        before, _, after = form.call.partition("ARGUMENTS")
        lead, _, trail = before.partition("NAME")
        if form.arguments is Arguments.WRAPPED:
            head, after = _loose(lead.partition("{")[0]) + r"\s*(?=\{)", after.removeprefix("}")
        else:
            head = form.head or rf"{_loose(lead)}\s*{_NAME}\s*{_loose(trail.strip())}\s*"
        self._head, self._tail = re.compile(head), re.compile(rf"\s*{_loose(after.strip())}")
        openings = [form.opening.replace(form.triggers[0], trigger) for trigger in form.triggers]
        between = [_loose(tag.strip()) for tag in (*openings, form.separator, form.closing) if tag and tag.strip()]
        self._between = re.compile("|".join([r"\s+", *between]))

    def read(self, text: str) -> tuple[list[ToolCall], str]:
        """The calls that `text` opens with, and whatever follows them. What cannot be read stays text."""
        calls: list[ToolCall] = []
        at = 0
        while True:
            while not (head := self._head.match(text, at)) and (gap := self._between.match(text, at)):
                at = gap.end()
            try:
                if not head:
                    break
                call, end = self._call(text, head)
            except (ValueError, RecursionError):
                break
            calls.append(call)
            at = tail.end() if (tail := self._tail.match(text, end)) else end
        return (calls, text[at:]) if calls else ([], text)

    def _call(self, text: str, head: re.Match[str]) -> tuple[ToolCall, int]:
        kind, name = self._form.arguments, head.groupdict().get("name")
        if kind is Arguments.TAGGED:
            arguments, end = self._tagged(text, head.end(), self._tools.get(name or "", {}))
        elif kind is Arguments.BRACED:
            arguments, end = self._braced(text, head.end())
        else:
            arguments, end = _JSON.raw_decode(text, head.end())
        if kind is Arguments.WRAPPED:
            name, arguments = arguments.get("name"), arguments.get("arguments", arguments.get("parameters", {}))
            arguments = _JSON.decode(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise ValueError("a call is a name and an object")
        if self._form.leads and name not in self._tools:
            raise ValueError("an answer in JSON")
        return ToolCall(name, arguments), end

    def _tagged(self, text: str, at: int, schema: Schema) -> tuple[Any, int]:
        form = self._form
        lead, middle, end = re.split("KEY|VALUE", form.pair)
        typed_middle = re.split("KEY|VALUE", form.typed_pair or form.pair)[1]
        # The line breaks next to a value belong to its tags.
        after, before = r"\n?" * middle.endswith("\n"), r"\n?" * end.startswith("\n")
        pair = re.compile(
            rf"\s*{_loose(lead)}(?P<key>[^\n<>]*?)(?:(?P<plain>{_loose(middle.strip())})|{_loose(typed_middle.strip())})"
            rf"{after}(?P<value>.*?){before}{_loose(end.strip())}(?=\s*{_loose(lead)}|{self._tail.pattern})",
            re.DOTALL,
        )
        arguments = {}
        while not self._tail.match(text, at):
            if not (match := pair.match(text, at)):
                raise ValueError("the call is cut short")
            alternatives = branches(properties(schema).get(key := match["key"]), schema)
            if form.typed_pair:
                alternatives = [{"type": "string"} if match["plain"] else {}]
            arguments[key], at = _typed(match["value"], alternatives), match.end()
        return arguments, at

    def _braced(self, text: str, at: int) -> tuple[Any, int]:
        converted = []
        for index, part in enumerate(text[at:].split(BRACED_QUOTE)):
            tail = None if index % 2 else self._tail.search(part)
            if index % 2:
                converted.append(json.dumps(part))
            else:
                part = part[: tail.start()] if tail else part
                bare = re.sub(r"(?<=[{,])\s*([^{}\[\],:]+?)\s*:", lambda key: json.dumps(key[1]) + ":", part)
                converted.append(re.sub(r"\bNone\b(?!\")", "null", bare))
            at += len(part)
            if tail:
                return _JSON.decode("".join(converted)), at
            at += len(BRACED_QUOTE)
        raise ValueError("the call is cut short")
