"""Chunks of text in a tantivy index, ranked by BM25 over their words, identifiers and definitions."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from noria.errors import needing_extra
from noria.retrieval.chunks import Chunk, defined_names

with needing_extra("context"):
    import tantivy
    from tantivy import Filter, Occur, Query, TextAnalyzerBuilder, Tokenizer

WRITER_BYTES = 64 << 20
MOST_HITS = 200
NEAR_WORDS = 16
MOST_QUESTION_CHARACTERS = 2000  # of each end of a long message

# Scripts without spaces go by single characters, whose pairs the question then looks for.
_WORD = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]|\p{Lu}+[\p{Ll}\p{M}]*|[\p{Ll}\p{M}]+|\p{N}+|[\p{Lo}\p{M}--\p{Han}]+"
_AFTER_AN_ACRONYM = re.compile(r"([A-Z])([A-Z][a-z]{2})")
_NAME = re.compile(r"\w+")
_LOOKS_LIKE_CODE = re.compile(r"_|[a-z][A-Z]|[A-Z]{2}[a-z]|[A-Za-z]\d|\d[A-Za-z]")
_SMALL_WORDS = """a about an and any are as at be by can could did do does explain for from give has have how i in is it
its me my of on or please s say should show tell that the their there these this to us was we were what when where which
who whom whose why will with would you your"""
_WEIGHTS = {"words": 1.0, "pair": 0.5, "names": 1.0, "defined": 0.5, "defined as code": 3.0, "title": 0.5, "near": 2.0}
_DEFINITION_KINDS = re.compile(r"\b(?:function|method|class|def|struct|macro|constant|type)\s+(?:\w+\.)*(\w+)", re.I)
_QUOTED_OR_CALLED = re.compile(r"`(?:\w+\.)*(\w+)|(\w+)\(|\w\.(\w+)")


class Place(NamedTuple):
    source: str
    number: int  # of the chunk within it


def _split(text: str) -> str:
    return _AFTER_AN_ACRONYM.sub(r"\1 \2", text)


def _schema() -> "tantivy.Schema":
    builder = tantivy.SchemaBuilder()
    builder.add_text_field("source", stored=True, tokenizer_name="raw", index_option="basic")
    builder.add_integer_field("number", stored=True, indexed=True)
    builder.add_integer_field("line", stored=True)
    builder.add_bytes_field("text", stored=True)
    builder.add_text_field("words", tokenizer_name="words")
    builder.add_text_field("title", tokenizer_name="words", index_option="freq")
    for name in ("names", "defined"):
        builder.add_text_field(name, tokenizer_name="names", index_option="freq")
    return builder.build()


class Writer:
    def __init__(self, writer: "tantivy.IndexWriter") -> None:
        self._writer = writer

    def remove(self, source: str) -> None:
        self._writer.delete_documents_by_term("source", source)

    def add(self, source: str, title: str, chunks: Iterable[Chunk]) -> int:
        """In place of what the source held. Returns the number of chunks."""
        self.remove(source)
        count, title = 0, _split(title)
        for line, text in chunks:
            document = tantivy.Document()
            document.add_text("source", source)
            document.add_integer("number", count)
            document.add_integer("line", line)
            document.add_bytes("text", text.encode())
            document.add_text("words", _split(text))
            document.add_text("title", title)
            document.add_text("names", text)
            document.add_text("defined", " ".join(defined_names(text)))
            self._writer.add_document(document)
            count += 1
        return count


class TextIndex:
    """In a folder, or else in memory."""

    def __init__(self, folder: Path | None = None) -> None:
        self._schema = _schema()
        self._index = tantivy.Index(self._schema, None if folder is None else str(folder))
        self._index.config_reader("manual")
        words = TextAnalyzerBuilder(Tokenizer.regex(_WORD)).filter(Filter.remove_long(64)).filter(Filter.lowercase())
        self._words = words.filter(Filter.ascii_fold()).filter(Filter.stemmer("english")).build()
        names = TextAnalyzerBuilder(Tokenizer.regex(r"\w+")).filter(Filter.remove_long(200)).filter(Filter.lowercase())
        self._index.register_tokenizer("words", self._words)
        self._index.register_tokenizer("names", names.build())
        self._small_words = frozenset(self._words.analyze(_SMALL_WORDS))

    @property
    def size(self) -> int:
        """In chunks."""
        return self._index.searcher().num_docs

    @contextmanager
    def writing(self) -> Iterator[Writer]:
        """Nothing changes unless the block succeeds."""
        writer = self._index.writer(WRITER_BYTES, 1)
        try:
            yield Writer(writer)
            writer.commit()
        finally:
            writer.wait_merging_threads()
        self._index.reload()

    def _clauses(self, question: str) -> dict[tuple[str, ...], float]:
        """The weight of each field and term, or pair of terms."""
        if len(question) > 2 * MOST_QUESTION_CHARACTERS:
            question = f"{question[:MOST_QUESTION_CHARACTERS]} {question[-MOST_QUESTION_CHARACTERS:]}"
        words, clauses = self._words.analyze(_split(question)), dict[tuple[str, ...], float]()
        for word in words:
            if word not in self._small_words:
                clauses |= {(field, word): _WEIGHTS[field] for field in ("words", "title")}
        pairs = (pair for pair in pairwise(words) if not self._small_words.issuperset(pair))
        weights: dict[tuple[str, ...], float] = {**clauses, **{("words", *pair): _WEIGHTS["pair"] for pair in pairs}}
        pointed = {*_DEFINITION_KINDS.findall(question), *map("".join, _QUOTED_OR_CALLED.findall(question))}
        for name in _NAME.findall(question):
            if _LOOKS_LIKE_CODE.search(name):
                weights["names", name.lower()] = _WEIGHTS["names"]
            if name in pointed or _LOOKS_LIKE_CODE.search(name):
                weights["defined", name.lower()] = _WEIGHTS["defined as code"]
            elif not self._small_words.issuperset(self._words.analyze(name)):
                weights.setdefault(("defined", name.lower()), _WEIGHTS["defined"])
        return weights

    def _rarity(self, field: str, term: str) -> float:
        searcher = self._index.searcher()
        return math.log(1 + searcher.num_docs / (searcher.doc_freq(field, term) + 0.5))

    def _query(self, field: str, *terms: str) -> Query:
        if len(terms) > 1:
            return Query.phrase_query(self._schema, field, list(terms))
        query = Query.term_query(self._schema, field, terms[0], "freq")
        # Most chunks define nothing, so BM25 would take any that does for a long one.
        return Query.const_score_query(query, self._rarity(field, terms[0])) if field == "defined" else query

    def _nearness(self, text: str, values: Mapping[str, float]) -> float:
        """The most that the question's words add up to within a sentence's length."""
        found = [(at, word) for at, word in enumerate(self._words.analyze(_split(text))) if word in values]
        windows = (
            {word for at, word in found[index : index + NEAR_WORDS] if at < start + NEAR_WORDS}
            for index, (start, _) in enumerate(found)
        )
        return max((math.fsum(values[word] for word in window) for window in windows), default=0.0)

    def _weights(self, questions: Mapping[str, float]) -> dict[tuple[str, ...], float]:
        weights: dict[tuple[str, ...], float] = defaultdict(float)
        for question, share in questions.items():
            for clause, weight in self._clauses(question).items():
                weights[clause] += share * weight
        return weights

    def _word_values(self, weights: Mapping[tuple[str, ...], float]) -> dict[str, float]:
        words = {key[1]: weight for key, weight in weights.items() if key[0] == "words" and len(key) == 2}
        return {word: _WEIGHTS["near"] * weight * self._rarity("words", word) for word, weight in words.items()}

    def closest_line(self, questions: Mapping[str, float], places: Iterable[Place]) -> tuple[Place, str]:
        """The first that holds most of the questions' words, without its comment marks. Empty if none holds any."""
        values = self._word_values(self._weights(questions))
        lines = [(place, line) for place in places if (chunk := self.chunk(place)) for line in chunk.text.split("\n")]
        place, line = max(lines, key=lambda pair: self._nearness(pair[1], values))
        return place, line.lstrip(" \t#/*").rstrip() if self._nearness(line, values) else ""

    def search(self, questions: Mapping[str, float]) -> list[tuple[float, Place]]:
        """The best chunks for some weighted questions, with their scores, best first."""
        values = self._word_values(weights := self._weights(questions))
        clauses = [(Occur.Should, Query.boost_query(self._query(*key), weight)) for key, weight in weights.items()]
        searcher, found = self._index.searcher(), []
        for score, address in searcher.search(Query.boolean_query(clauses), MOST_HITS, count=False).hits:
            document = searcher.doc(address)
            score += self._nearness(document["text"][0].decode(), values)
            found.append((score, Place(document["source"][0], document["number"][0])))
        return sorted(found, key=lambda hit: (-hit[0], hit[1]))

    def chunk(self, place: Place) -> Chunk | None:
        terms = (Query.term_query(self._schema, name, value, "basic") for name, value in place._asdict().items())
        searcher = self._index.searcher()
        for _, address in searcher.search(Query.boolean_query([(Occur.Must, term) for term in terms]), 1).hits:
            document = searcher.doc(address)
            return Chunk(document["line"][0], document["text"][0].decode())
        return None
