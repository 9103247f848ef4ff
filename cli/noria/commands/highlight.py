"""Colours for the Markdown in a reply. No character is hidden or held back, so a copy of the screen is the reply."""

import re
from collections.abc import Iterator

from noria.commands.console import BOLD, CYAN

_PARTS = re.compile(r"[`*#\n]|[^`*#\n]+")
_OPENING_CHARACTERS = 16  # enough of a line to tell a heading or a fence


class Highlighter:
    """Takes the text in pieces of any size."""

    def __init__(self) -> None:
        self._fenced = False
        self._start_line()

    def _start_line(self) -> None:
        self._opening, self._stars = "", 0
        self._code = self._bold = False

    def push(self, text: str) -> Iterator[tuple[str, str]]:
        """The text in parts, each with its style."""
        for part in _PARTS.findall(text):
            yield part, self._style(part)

    def _style(self, part: str) -> str:
        if part == "\n":
            self._fenced ^= bool(re.fullmatch(r"\s*```+[^`]*", self._opening))
            self._start_line()
            return ""
        self._opening = (self._opening + part)[:_OPENING_CHARACTERS]
        self._stars = self._stars + 1 if part == "*" else 0
        self._code ^= part == "`"
        if self._fenced or self._code or part == "`":
            return CYAN
        if part in "*#":
            self._bold ^= self._stars == 2
            return ""
        return BOLD if self._bold or re.match(r"#+ ", self._opening) else ""
