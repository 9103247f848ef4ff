"""Sorts a streamed reply into the parts of an assistant's message: reasoning, content and tool calls."""

from collections.abc import Iterable

from noria.text.reasoning import Kind, Piece
from noria.text.stops import scan
from noria.text.tool_calls import CallReader, ToolCall, Tools
from noria.text.tool_formats import ToolFormat


class _Trimmed:
    """Holds whitespace back until it is clear that text follows."""

    def __init__(self) -> None:
        self.begun, self.held = False, ""

    def push(self, text: str, drop_leading: bool) -> str:
        text = self.held + text
        shown = text.rstrip()
        self.held = text[len(shown) :]
        if shown and not self.begun:
            self.begun = True
            return shown.lstrip() if drop_leading else shown
        return shown


class MessageParts:
    """The parts are the same however the reply is cut into pieces. Calls are read once the reply has ended."""

    def __init__(
        self, form: ToolFormat | None = None, tools: Tools | None = None, most_calls: int | None = None
    ) -> None:
        self._form, self._tools, self._most_calls = form, tools or {}, most_calls
        self._reasoning, self._content = _Trimmed(), _Trimmed()
        self._saw_marker = False
        self._undecided = ""  # what may turn out to be a trigger
        self._calls: list[str] | None = None

    def push(self, pieces: Iterable[Piece]) -> tuple[str, str]:
        """The reasoning and the content that are now certain."""
        reasoning = content = ""
        for text, kind in pieces:
            if self._calls is not None:
                self._calls.append(text)
            elif kind is Kind.MARKER:
                self._saw_marker = True
            elif kind is Kind.REASONING:
                reasoning += self._reasoning.push(text, True)
            else:
                content += self._content.push(self._before_calls(text), self._saw_marker)
        return reasoning, content

    def _before_calls(self, text: str) -> str:
        if not self._form or (self._form.leads and self._content.begun):
            return text
        text = self._undecided + text
        before, trigger, rest = scan(text, self._form.triggers)
        if self._form.leads and before.strip():
            return text
        self._undecided = "" if trigger else rest
        if trigger:
            self._calls = [trigger, rest]
        return before

    def finish(self) -> tuple[str, list[ToolCall]]:
        """The rest of the content, and the calls."""
        calls, rest = list[ToolCall](), self._undecided
        if self._form and self._calls:
            calls, rest = CallReader(self._form, self._tools).read("".join(self._calls))
        content = self._content.push(rest, self._saw_marker or bool(calls))
        is_padding = bool(calls) or (self._saw_marker and not self._content.begun)
        return content + ("" if is_padding else self._content.held), calls[: self._most_calls]
