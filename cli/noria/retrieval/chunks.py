"""Cuts text into the chunks that are searched, at definitions and paragraphs where it can."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

SHORTEST, LONGEST = 200, 700  # characters

_KEYWORDS = "def|class|fn|func|function|struct|enum|union|interface|trait|type|module|object|record|sub|macro_rules!"
_MODIFIERS = r"(?:(?:export|default|pub(?:\(\w+\))?|async|static|public|private|abstract|final|unsafe|typedef) ){0,4}"
_DEFINITION = re.compile(
    r"^(?:"
    rf"[ \t]{{0,40}}{_MODIFIERS}(?:{_KEYWORDS}) (?:\([^()\n]{{1,80}}\) )?(\w+)(?=[ ]?[(:{{<=\[]| struct| extends|$)"
    r"|(?:#define |(?:export )?(?:const|let|var) )(\w+)"
    r"|(\w+)(?:: [^=\n]{1,80})? = "  # a global
    r"|(?:[A-Za-z_][\w:<>,]*[ *&]+){1,6}(?:\w+::)?(\w+)\([^;\n]*[,){]$"  # a C function
    r"|[ \t]{1,16}(?:public|private|protected) (?:[\w<>\[\],]+ ){1,4}(\w+)\("  # a Java method
    r")",
    re.MULTILINE,
)
_HEADING = re.compile(r"^#{1,6} \S", re.MULTILINE)
_BREAKS = ("\n\n", ".\n", "\n", ". ", "。", " ")  # best first


class Chunk(NamedTuple):
    first_line: int
    text: str

    @property
    def last_line(self) -> int:
        return self.first_line + self.text.removesuffix("\n").count("\n")


def defined_names(text: str) -> list[str]:
    return [match[match.lastindex or 0] for match in _DEFINITION.finditer(text)]


def _cut(text: str, start: int) -> int:
    low, high = start + SHORTEST, start + LONGEST
    if opening := _DEFINITION.search(text, low, high):
        return opening.start()
    if (heading := text.rfind("\n\n#", low, high)) >= 0 and _HEADING.match(text, heading + 2):
        return heading + 2
    return next((at + len(mark) for mark in _BREAKS if (at := text.rfind(mark, low, high)) >= 0), high)


def chunked(blocks: Iterable[str]) -> Iterator[Chunk]:
    """The chunks together are the whole text, however it comes in blocks."""
    text, start, line = "", 0, 1
    for block in blocks:
        text, start = text[start:] + block, 0
        while len(text) - start > LONGEST + 2:
            end = _cut(text, start)
            yield Chunk(line, text[start:end])
            line, start = line + text.count("\n", start, end), end
    if start < len(text):
        yield Chunk(line, text[start:])
