"""The grammar of a turn's tool calls, for requests that demand a call or strict arguments."""

import re
from typing import Any

from noria.text.constraint import ANY_TEXT, Grammar
from noria.text.tool_calls import Schema, Tools, branches, is_text, listed_values, properties
from noria.text.tool_formats import BRACED_QUOTE, Arguments, ToolFormat

_DEEPEST_BRACES = 8  # a schema may refer to itself


def _required(schema: Schema, key: str) -> bool:
    return isinstance(schema.get("required"), list) and key in schema["required"]


class _Function:
    """The arguments of one function."""

    def __init__(self, grammar: Grammar, form: ToolFormat, schema: Schema) -> None:
        self._grammar, self._form, self._schema = grammar, form, schema
        self._built: dict[tuple[int, int], str] = {}

    def arguments(self) -> str:
        if self._form.arguments is Arguments.BRACED:
            return self._braced_object(self._schema, 0)
        if self._form.arguments is Arguments.TAGGED:
            pairs = properties(self._schema).items()
            return self._grammar.in_order([(self._pair(k, v), _required(self._schema, k)) for k, v in pairs], "")
        return self._grammar.json({"type": "object", "additionalProperties": False, **self._schema})

    def _json(self, schema: Schema) -> str:
        definitions = {key: self._schema[key] for key in ("$defs", "definitions") if key in self._schema}
        return self._grammar.json({**definitions, **schema})

    def _text(self, schema: Schema, closer: str) -> str:
        if values := listed_values(schema):
            return f"({' | '.join(self._grammar.literal(f'{value}{closer}') for value in values)})"
        return self._grammar.text_until(closer)

    def _pair(self, key: str, schema: Any) -> str:
        grammar, options = self._grammar, []
        alternatives = branches(schema, self._schema)
        if not self._form.typed_pair:  # free text can spell any other value too
            alternatives = [each for each in alternatives if is_text(each) and not listed_values(each)] or alternatives
        for branch in alternatives:
            form = self._form.pair if is_text(branch) else self._form.typed_pair or self._form.pair
            lead, _, closer = form.partition("VALUE")
            value = self._text(branch, closer) if is_text(branch) else f"{self._json(branch)} {grammar.literal(closer)}"
            options.append(f"{grammar.literal(lead.replace('KEY', key))} {value}")
        return grammar.rule(" | ".join(options))

    def _braced_object(self, schema: Schema, depth: int) -> str:
        grammar = self._grammar
        if depth and "properties" not in schema:
            pair = f'/[A-Za-z0-9_]+/ ":" {self._braced(schema.get("additionalProperties"), depth + 1)}'
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        pairs = [
            (f"{grammar.literal(key + ':')} {self._braced(value, depth + 1)}", _required(schema, key))
            for key, value in sorted(properties(schema).items())
        ]
        return f'"{{" {grammar.in_order(pairs, ",")} "}}"'

    def _braced(self, schema: Any, depth: int) -> str:
        if built := self._built.get((id(schema), depth)):
            return built
        grammar, options = self._grammar, []
        for branch in branches(schema, self._schema):
            kind = branch.get("type")
            is_open = not kind and not listed_values(branch)
            if is_text(branch) or is_open:
                options.append(f"{grammar.literal(BRACED_QUOTE)} {self._text(branch, BRACED_QUOTE)}")
            if (kind == "object" or is_open) and depth < _DEEPEST_BRACES:
                options.append(self._braced_object(branch, depth))
            if (kind == "array" or is_open) and depth < _DEEPEST_BRACES:
                item = self._braced(branch.get("items"), depth + 1)
                options.append(f'"[" ({item} ("," {item})*)? "]"')
            if not is_text(branch) and kind not in ("object", "array"):
                options.append(self._json({"type": ["number", "boolean", "null"]} if is_open else branch))
        self._built[id(schema), depth] = built = grammar.rule(" | ".join(options) or '"null"')
        return built


def calls_grammar(grammar: Grammar, form: ToolFormat, tools: Tools, several: bool, after_text: bool) -> str:
    lead, trail, after = re.split("NAME|ARGUMENTS", form.call)
    options = []
    for name, schema in tools.items():
        parts = trail.split("INDEX")
        head = " /[0-9]{1,4}/ ".join(map(grammar.literal, [name + parts[0], *parts[1:]]))
        options.append(f"{head} {_Function(grammar, form, schema).arguments()} {grammar.literal(after)}")
    call, start = grammar.rule(" | ".join(options)), grammar.literal(form.opening + lead)
    if after_text and not form.leads:
        trigger = form.triggers[0]
        start = f"{grammar.text_until(trigger)} {grammar.literal((form.opening + lead).removeprefix(trigger))}"
    more = f"({grammar.literal(form.separator + lead)} {call})*" if several and form.separator is not None else ""
    return grammar.rule(f"{start} {call} {more} {grammar.literal(form.closing)}")


def text_grammar(form: ToolFormat) -> str:
    """An answer in words, which is not taken for a call."""
    return r"/[^{\s](?s:.*)/" if form.leads else ANY_TEXT
