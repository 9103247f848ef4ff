"""Turns generated tokens into text as they come."""

import codecs
from collections.abc import Iterable, Sequence

from noria.text.reasoning import Kind, Piece, ReasoningSplitter
from noria.text.stops import StopStrings
from noria.text.tokenizer import Tokenizer

_PROMPT_TAIL = 16  # tokens; enough to hold any tag that opens reasoning


class Reply:
    """Whole characters only, cut before the earliest stop string, and labelled as reasoning or answer."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int] = (), stops: Iterable[str] = (), shown: Iterable[str] = ()
    ) -> None:
        vocabulary = tokenizer.vocabulary
        self._tokenizer = tokenizer
        self._shown = {vocabulary.controls.get(name) for name in shown}  # control tokens that print their names
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = StopStrings(stops)
        # Control tokens print nothing, so a stop string that names one is matched by id.
        self._stop_tokens = {vocabulary.controls[stop] for stop in self._stops.stops if stop in vocabulary.controls}
        self._splitter = ReasoningSplitter(tokenizer.decode(prompt[-_PROMPT_TAIL:], show_control=True))
        # The space that SentencePiece puts after a special token is no part of the text.
        self._drops_space = vocabulary.space_prefix and bool(prompt) and prompt[-1] in vocabulary.specials.values()
        self._pieces: list[Piece] = []
        self.stopped = False

    def push(self, token: int) -> list[Piece]:
        """The text that this token makes certain."""
        if self.stopped or token in self._stop_tokens:
            self.stopped = True
            return []
        data = self._tokenizer.piece(token, show_control=token in self._shown)
        if self._drops_space:
            data, self._drops_space = data.removeprefix(b" "), False
        pieces = self._splitter.push(self._stops.push(self._utf8.decode(data)))
        self.stopped = self._stops.stopped
        self._pieces += pieces
        return pieces

    def finish(self) -> list[Piece]:
        """The text that was still held back. An unfinished character becomes U+FFFD."""
        text = self._stops.push(self._utf8.decode(b"", final=True)) + self._stops.finish()
        pieces = self._splitter.push(text) + self._splitter.finish()
        self._pieces += pieces
        return pieces

    @property
    def text(self) -> str:
        """Everything so far, with the reasoning and its tags."""
        return "".join(piece.text for piece in self._pieces)

    def message(self) -> dict[str, str]:
        """The reply as a turn of the chat's history."""
        answer, reasoning, tags = ("".join(p.text for p in self._pieces if p.kind is kind) for kind in Kind)
        message = {"role": "assistant", "content": answer.lstrip() if tags else answer}
        return message | {"reasoning_content": reasoning.strip()} if reasoning.strip() else message
