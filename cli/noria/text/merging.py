"""Plain text to tokens, by byte-pair merges on the `tokenizers` library."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from itertools import compress, repeat
from typing import Any

import tokenizers

from noria.errors import NoriaError
from noria.text.vocabulary import BYTE_TOKENS, Vocabulary

Pair = tuple[str, str]
MergeSource = Callable[[Collection[str]], list[Pair]]
"""Gives the merges that form any of these tokens, best first."""

PART_CHARACTERS = 1 << 16
_SHORT_TOKEN = 12
# Every split rule cuts here, and looks no further: between two words, and after a lone line break before a letter.
_SEAM = re.compile(r"(?<=[a-z])(?= [a-z])|(?<=\S\n)(?=[^\W\d_])")


def listed_merges(merges: Sequence[str]) -> MergeSource:
    """Merges as a GGUF file ranks them: two tokens with a space between."""

    def select(tokens: Collection[str]) -> list[Pair]:
        # There may be half a million, so no Python code runs for each.
        joined = map(str.replace, merges, repeat(" "), repeat(""), repeat(1))
        halves = (merge.partition(" ") for merge in compress(merges, map(tokens.__contains__, joined)))
        return [(left, right) for left, _, right in halves if left in tokens and right in tokens]

    return select


def scored_merges(vocabulary: Vocabulary, scores: Sequence[float]) -> MergeSource:
    """SentencePiece joins whichever neighbours form the token with the best score."""

    def select(tokens: Collection[str]) -> list[Pair]:
        ids = vocabulary.ids
        # Equal scores go to the leftmost pair, which in a run of one letter is the one that has grown longest.
        ranked = sorted(tokens, key=lambda token: (-scores[ids[token]], -len(token), ids[token]))
        return [
            (left, right)
            for token in ranked
            for cut in range(len(token) - 1, 0, -1)
            if (left := token[:cut]) in tokens and (right := token[cut:]) in tokens
        ]

    return select


class Merger:
    """Encodes text that holds no special token.

    Building the library's model from a whole vocabulary takes up to a second, but merges can only ever form
    substrings of the text. So the first short texts each get a model of just those tokens, which gives the same
    ids, until that has cost as much as the whole model would.
    """

    def __init__(self, vocabulary: Vocabulary, merges: MergeSource, splitter: Any, whole_words: bool = False) -> None:
        self._vocabulary, self._merges, self._splitter, self._whole_words = vocabulary, merges, splitter, whole_words
        self._allowance = len(vocabulary.tokens)  # in letters of text
        self._whole_model: Any = None

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        model = self._model_for(texts)
        spell = str if self._vocabulary.byte_level else self._vocabulary.spell
        return [[token for part in self._parts(text) for token in model.encode(spell(part)).ids] for text in texts]

    def _parts(self, text: str) -> Iterator[str]:
        """The library needs 150 bytes for each one of text, so a long text is cut where no token can cross."""
        vocabulary, start, end = self._vocabulary, 0, 0
        while seam := _SEAM.search(text, end + PART_CHARACTERS):
            end = seam.start()
            if vocabulary.byte_level or vocabulary.spell(text[end - 1 : end + 1]) not in self._all_tokens:
                yield text[start:end]
                start = end
        yield text[start:]

    @cached_property
    def _all_tokens(self) -> str:
        return "\0".join(self._vocabulary.tokens)

    def _model_for(self, texts: Sequence[str]) -> Any:
        if self._whole_model is None:
            self._allowance -= sum(len(text.encode()) for text in texts) + len(self._vocabulary.tokens) // 8
            if self._allowance >= 0:
                return self._build(self._tokens_within(self._vocabulary.spell("".join(texts))))
            self._whole_model = self._build(dict(self._vocabulary.ids))
        return self._whole_model

    @cached_property
    def _long_tokens(self) -> list[str]:
        return [token for token in self._vocabulary.tokens if len(token) > _SHORT_TOKEN]

    def _tokens_within(self, text: str) -> dict[str, int]:
        ids = self._vocabulary.ids
        windows = {text[start : start + _SHORT_TOKEN] for start in range(len(text))}
        found = {*BYTE_TOKENS, *(token for token in self._long_tokens if token[:_SHORT_TOKEN] in windows)}
        for length in range(_SHORT_TOKEN, 0, -1):
            windows = {window[:length] for window in windows}
            found.update(filter(ids.__contains__, windows))
        return {token: ids[token] for token in found if token in ids}

    def _build(self, ids: dict[str, int]) -> Any:
        for control in self._vocabulary.controls:
            ids.pop(control, None)
        try:
            model = tokenizers.models.BPE(
                ids, self._merges(ids), byte_fallback=not self._vocabulary.byte_level, ignore_merges=self._whole_words
            )
        except Exception as error:  # the library raises nothing narrower
            raise NoriaError(f"the model's tokenizer is invalid: {error}") from error
        tokenizer = tokenizers.Tokenizer(model)
        if self._splitter is not None:
            tokenizer.pre_tokenizer = self._splitter
        return tokenizer
