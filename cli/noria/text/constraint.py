"""Holds a reply to a grammar, through llguidance, which says before each token which ones may follow."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np

from noria.errors import NoriaError, needing_extra
from noria.text.reasoning import STYLES, left_open
from noria.text.tokenizer import Tokenizer
from noria.text.vocabulary import TokenType

with needing_extra("serve"):
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

ANY_TEXT = "/(?s:.*)/"
# With free whitespace a model can pad for ever. With none, one that wants a new line closes the object instead.
_JSON_LAYOUT = {"whitespace_pattern": r"\n?[ \t]{1,40}|\n"}


class Constraint:
    """One reply's place in a grammar. An end token is allowed only where the grammar may end."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            lines = self._matcher.get_error().strip().splitlines()
            cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", lines[0])
            raise NoriaError(f"the output cannot be held to the schema: {cause[:300]}")

    def fresh(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy())

    def mask(self, logits: Any) -> Any:
        """A copy of a buffer of float32 logits, with the tokens that may not follow ruled out."""
        values, bits = np.frombuffer(logits, np.float32), np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.where(np.unpackbits(bits, count=len(values), bitorder="little"), values, np.float32(-np.inf))

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()


class Guide:
    """A vocabulary as llguidance sees it. Control tokens, and the special ones within `tags`, are never text."""

    def __init__(self, tokenizer: Tokenizer, n_logits: int, tags: str = "") -> None:
        vocabulary, self.tokenizer = tokenizer.vocabulary, tokenizer
        if not (ends := sorted(token for token in tokenizer.end_tokens if token < n_logits)):
            raise NoriaError("the output cannot be constrained, since the model has no end token")
        tags += "".join(style.opener + style.closer + "".join(style.headers) for style in STYLES)
        self.named = {
            name: token
            for name, token in vocabulary.specials.items()
            if token < n_logits and (name in vocabulary.controls or (name in tags and len(name.strip()) > 2))
        }
        unused = (token for token, kind in enumerate(vocabulary.types[:n_logits]) if kind == TokenType.UNUSED)
        # These four are what llguidance reads.
        self.special_token_ids = [*self.named.values(), *ends, *unused, *range(len(tokenizer), n_logits)]
        self.tokens = [tokenizer.piece(token, show_control=True) for token in range(n_logits)]
        self.eos_token_id, self.bos_token_id = ends[0], None
        self._special = frozenset(self.special_token_ids)
        self.native = LLTokenizer(TokenizerWrapper(self), eos_token=ends)

    def __call__(self, data: bytes) -> list[int]:
        """The tokens for text that the grammar leaves no choice about. They must spell exactly that."""
        tokens = self.tokenizer.encode_plain(text := data.decode())
        is_exact = b"".join(map(self.tokenizer.piece, tokens)) == data and self._special.isdisjoint(tokens)
        return tokens if is_exact else self.native.greedy_tokenize(text)


class Grammar:
    """Builds a grammar in llguidance's dialect of Lark. Each method returns an expression."""

    def __init__(self, guide: Guide) -> None:
        self._guide, self._rules, self._numbers = guide, list[str](), count()

    def name(self) -> str:
        return f"r{next(self._numbers)}"

    def rule(self, body: str, name: str = "") -> str:
        name = name or self.name()
        self._rules.append(f"{name}: {body}")
        return name.partition("[")[0]

    def _parts(self, text: str) -> list[str]:
        """Plain text at the even places, and a special token's name between each two."""
        names = [re.escape(name) for name in self._guide.named if name in text]
        return re.split(f"({'|'.join(names)})", text) if names else [text]

    def literal(self, text: str) -> str:
        parts = enumerate(self._parts(text))
        spelled = (f"<[{self._guide.named[part]}]>" if at % 2 else _quoted(part) for at, part in parts if part)
        return " ".join(spelled) or '""'

    def text_until(self, closer: str) -> str:
        """Any text, and then the closer."""
        lead, *rest = self._parts(closer)
        if not rest:
            return self.rule(f"{ANY_TEXT} {_quoted(lead)}", f"{self.name()}[lazy]")
        return f"{self.rule(f'{ANY_TEXT} {_quoted(lead)}', self.name().upper())} {self.literal(''.join(rest))}"

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule("%json " + json.dumps({**schema, "x-guidance": _JSON_LAYOUT}))

    def in_order(self, items: Sequence[tuple[str, bool]], separator: str) -> str:
        """Expressions, each with whether it is required, and a separator between those that are there."""
        rest, firsts = '""', ['""']
        for item, required in reversed(items):
            firsts = [f"{item} {rest}", *([] if required else firsts)]
            rest = self.rule(f"({self.literal(separator)} {item}){'' if required else '?'} {rest}")
        return self.rule(" | ".join(firsts))

    def compile(self, prompt: Sequence[int], template: str, answer: str | None, calls: str | None = None) -> Constraint:
        """An answer or tool calls, after whatever reasoning the prompt and the template leave room for."""
        tokenizer = self._guide.tokenizer
        tail = tokenizer.decode(prompt[-16:], show_control=True).rstrip()
        opened = left_open(tail)
        style = opened or next((style for style in STYLES if style.opener in template), None)
        start = '" "?' if tokenizer.vocabulary.space_prefix else ""
        if style and not tail.endswith((style.closer, style.skip)):
            then = self.literal(style.headers[0]) if style.headers else r"/\n{1,2}/?"
            thought = f"{self.text_until(style.closer)} {then}"
            start = thought if opened else f"{start} ({self.literal(style.opener)} {thought})?"
            if answer and style.headers:
                answer = f"{self.literal(style.headers[1])} {answer}"
        self.rule(f"{start} ({' | '.join(filter(None, (answer, calls)))})", "start")
        grammar = LLMatcher.grammar_from_lark("\n".join(self._rules))
        limits = LLParserLimits(verbose_errors=False)
        return Constraint(LLMatcher(self._guide.native, grammar, log_level=0, limits=limits))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
