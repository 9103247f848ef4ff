"""What a question is told beforehand: whole files, their best passages, or earlier turns of the chat."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from noria.retrieval.chunks import chunked
from noria.retrieval.index import TextIndex
from noria.retrieval.library import Library
from noria.retrieval.passages import Passage, fitted, joined, with_neighbours
from noria.text.tokenizer import Tokenizer

MOST_CHARACTERS_IN_A_TOKEN = 8  # on average, in any text worth counting
SLACK_TOKENS = 4  # tokens may merge differently next to the question
# Scores this near the best differ mostly by the text around the match, so the closest line decides among them.
RIVAL_SHARE, MOST_RIVALS = 0.8, 16
RECALLED_SHARE = 0.5  # of the best score; a turn that matches less only distracts

WHOLE, EXCERPTS, RECALLED = (
    "Here are some files.",
    "Here are excerpts from some files.",
    "Earlier in this conversation:",
)


class Briefing(NamedTuple):
    passages: list[Passage]
    heading: str
    closest: str = ""  # the line that matches best
    has_match: bool = True

    @property
    def is_whole(self) -> bool:
        return self.heading == WHOLE

    @property
    def text(self) -> str:
        """Goes right before the question."""
        if not self.passages:
            return ""
        if self.heading == RECALLED:
            return "\n\n".join([RECALLED, *(passage.text.strip() for passage in self.passages), "Now:\n"])
        parts = (f"[{p.name}, lines {p.first_line}-{p.last_line}]\n{p.text.rstrip()}" for p in self.passages)
        # Among look-alikes, a small model tends to take whichever stands nearest to the question.
        again = [f'The line that matches best is: "{self.closest}"'] if self.closest else []
        return "\n\n".join([self.heading, *parts, *again, "Question: "])

    @property
    def sources(self) -> list[dict[str, Any]]:
        return [{"path": p.name, "first_line": p.first_line, "last_line": p.last_line} for p in self.passages]

    def tokens(self, tokenizer: Tokenizer) -> int:
        return len(tokenizer.encode(self.text, bos=False, parse_special=False)) + SLACK_TOKENS


def from_files(
    library: Library, questions: Mapping[str, float], tokenizer: Tokenizer, room: int, limit: int
) -> Briefing:
    """Everything if that takes at most `room` tokens, or else the best `limit` tokens of it."""
    with library.opened() as shelf:
        if shelf.size <= room * MOST_CHARACTERS_IN_A_TOKEN:
            chunks = {place: chunk for place in shelf.from_the_start() if (chunk := shelf.index.chunk(place))}
            if (whole := Briefing(joined(chunks, shelf.names), WHOLE)).tokens(tokenizer) <= room:
                return whole
        hits = [(score, place) for score, place in shelf.index.search(questions) if place.source in shelf.names]
        places, closest = list(islice(shelf.from_the_start(), 0 if hits else max(limit, 0))), ""
        if hits:
            rivals = [place for score, place in hits[:MOST_RIVALS] if score >= RIVAL_SHARE * hits[0][0]]
            best, closest = shelf.index.closest_line(questions, rivals)
            places = with_neighbours([best, *(place for _, place in hits if place != best)])
        briefing = partial(Briefing, heading=EXCERPTS, closest=closest, has_match=bool(hits))
        return briefing(fitted(shelf.index, places, shelf.names, lambda p: briefing(p).tokens(tokenizer), limit))


class Recall:
    """The turns that have left the window, in an index that stays in memory."""

    def __init__(self) -> None:
        self._index = TextIndex()
        self._turns: list[str] = []

    def follow(self, turns: Sequence[Sequence[Mapping[str, str]]]) -> None:
        """Hold exactly these, the oldest turns of the chat."""
        texts = ["\n".join(f"{m['role'].capitalize()}: {m['content']}" for m in turn) for turn in turns]
        if texts == self._turns:
            return
        with self._index.writing() as writer:
            for number in range(len(texts), len(self._turns)):
                writer.remove(str(number))
            for number, text in enumerate(texts):
                if self._turns[number : number + 1] != [text]:
                    writer.add(str(number), "", chunked([text]))
        self._turns = texts

    def briefing(self, question: str, tokenizer: Tokenizer, limit: int) -> Briefing:
        hits = self._index.search({question: 1.0})
        places = with_neighbours([place for score, place in hits if score >= RECALLED_SHARE * hits[0][0]])
        names = {str(number): str(number + 1) for number in range(len(self._turns))}
        passages = fitted(self._index, places, names, lambda p: Briefing(p, RECALLED).tokens(tokenizer), limit)
        return Briefing(passages, RECALLED)
