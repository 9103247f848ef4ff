"""Tells a model's reasoning from its answer."""

from enum import Enum
from typing import NamedTuple

from noria.text.stops import scan


class Kind(Enum):
    ANSWER = "answer"
    REASONING = "reasoning"
    MARKER = "marker"  # the tags around reasoning


class Piece(NamedTuple):
    text: str
    kind: Kind


class Style(NamedTuple):
    opener: str
    closer: str
    skip: str  # ends a prompt so that the model answers at once
    headers: tuple[str, ...] = ()  # other tags that come before the answer

    def uses(self, token_name: str) -> bool:
        return any(token_name in tag for tag in (self.opener, self.closer, *self.headers))


_FINAL_CHANNEL = "<|channel|>final<|message|>"
_CONSTRAINED = [f"<|channel|>final <|constrain|>{name}<|message|>" for name in ("json", "JSON")]
_CHANNEL_HEADERS = ("<|start|>assistant", _FINAL_CHANNEL, *_CONSTRAINED)
STYLES = (
    Style("<think>", "</think>", "<think></think>"),
    Style("[THINK]", "[/THINK]", "[THINK][/THINK]"),
    Style("<seed:think>", "</seed:think>", "<seed:think></seed:think>"),
    Style("<|channel>thought", "<channel|>", "<|channel>thought\n<channel|>"),
    Style("<|channel|>analysis<|message|>", "<|end|>", _FINAL_CHANNEL, _CHANNEL_HEADERS),
    Style("<|channel|>commentary<|message|>", "<|end|>", _FINAL_CHANNEL),  # remarks on the way to the answer
)
_OPENERS = {style.opener: style for style in STYLES}
_LEADING_TAGS = [*_OPENERS, *(header for style in STYLES for header in style.headers)]


def left_open(prompt: str) -> Style | None:
    """The style of the reasoning block that the prompt ends by opening, if it does."""
    prompt = prompt.rstrip()
    return next((style for style in STYLES if prompt.endswith(style.opener)), None)


class ReasoningSplitter:
    """Labels streamed text. Reasoning comes first: once the answer has begun, a tag is just text."""

    def __init__(self, prompt: str = "") -> None:
        self._inside = left_open(prompt)
        self._answering = False
        self._held = ""

    def push(self, text: str) -> list[Piece]:
        if self._answering:
            return [Piece(text, Kind.ANSWER)] if text else []
        pieces = []
        text, self._held = self._held + text, ""
        while text and not self._answering:
            kind = self._kind()
            before, tag, rest = scan(text, [self._inside.closer] if self._inside else _LEADING_TAGS)
            if not self._inside and before.strip():
                self._answering = True
            elif tag is None:
                pieces.append(Piece(before, kind))
                text, self._held = "", rest
            else:
                pieces += (Piece(before, kind), Piece(tag, Kind.MARKER))
                text, self._inside = rest, _OPENERS.get(tag)
        return [piece for piece in (*pieces, Piece(text, Kind.ANSWER)) if piece.text]

    def finish(self) -> list[Piece]:
        held, self._held = self._held, ""
        return [Piece(held, self._kind())] if held else []

    def _kind(self) -> Kind:
        return Kind.REASONING if self._inside else Kind.ANSWER
