"""What a model's tokens are: their spellings, their types, and which of them begin and end a text."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property

from noria.text.reasoning import STYLES


class TokenType(IntEnum):
    """GGUF's numbering."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


SPACE_MARK = "▁"
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]

# Byte-level BPE spells a printable Latin-1 byte as itself, and the others as U+0100 onwards.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_SPELLING_OF_BYTE = {byte: 0x100 + index for index, byte in enumerate(_UNPRINTABLE)}
_BYTE_OF_SPELLING = {chr(_SPELLING_OF_BYTE.get(byte, byte)): bytes([byte]) for byte in range(256)}

# Files often declare only one of a model's end tokens, so the rest are known by name.
_END_NAMES = (
    "<|endoftext|> <|end_of_text|> <|im_end|> <|eot_id|> <|eom_id|> <|end|> <|return|> <|call|> <|calls|> <|flush|> "
    "<end_of_turn> <end_of_utterance> <eos> <turn|> <|tool_response> </s> <EOT> [EOT] [EOS] <｜end▁of▁sentence｜> "
    "<|fim_pad|> <fim_pad> <|repo_name|> <reponame> <|file_sep|> [e~["
)
# With the first token in the vocabulary, the second does not end a reply: it closes a channel, or is an HTML tag.
_NOT_ENDS = (("<|return|>", "<|end|>"), ("<|flush|>", "<|end|>"), ("<|tool_response>", "</s>"))
# GLM has no end-of-turn token: it goes on to the next speaker's marker.
_GLM_SIGN, _GLM_ENDS = "[gMASK]", ("<|user|>", "<|observation|>")
# Some converters type turn markers as user-defined.
_TURN_MARKER = re.compile(r"<[|｜].+[|｜]>|<(start|end)_of_turn>|<\|turn>|<turn\|>|\[/?INST\]")


@dataclass
class Vocabulary:
    tokens: list[str]
    types: list[int]
    byte_level: bool  # tokens spell bytes; otherwise text, with SPACE_MARK for a space
    roles: dict[str, int] = field(default_factory=dict)  # "bos", "eos", "unknown" and "padding"
    declared_ends: frozenset[int] = frozenset()
    adds_bos: bool = False
    space_prefix: bool = False  # text gains a space at its start and after each special token
    strips_before: frozenset[int] = frozenset()  # special tokens that swallow the whitespace beside them
    strips_after: frozenset[int] = frozenset()

    @cached_property
    def ids(self) -> dict[str, int]:
        return dict(zip(self.tokens, range(len(self.tokens)), strict=True))

    @cached_property
    def specials(self) -> dict[str, int]:
        """The tokens that are matched whole, before any merging; longest first."""
        whole = {int(TokenType.UNKNOWN), int(TokenType.CONTROL), int(TokenType.USER_DEFINED)}
        found = [token for token, kind in enumerate(self.types) if kind in whole and self.tokens[token]]
        found += self._named_ends(self.ids).difference(found, [self.ids.get("</s>")])
        return {self.tokens[token]: token for token in sorted(found, key=lambda t: -len(self.tokens[t].encode()))}

    @cached_property
    def controls(self) -> dict[str, int]:
        """The special tokens that text cannot form unless it is parsed for them."""
        ends = self._named_ends(self.specials)
        return {
            text: token
            for text, token in self.specials.items()
            if self.types[token] != TokenType.USER_DEFINED or token in ends
        }

    @cached_property
    def markers(self) -> list[str]:
        """The special tokens that give a chat its structure, and that no message may form."""
        return [text for text in self.specials if text in self.controls or _TURN_MARKER.fullmatch(text)]

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        return self.declared_ends - self._false_ends() | self._named_ends(self.specials)

    def _false_ends(self) -> set[int]:
        return {self.ids[name] for sign, name in _NOT_ENDS if sign in self.ids and name in self.ids}

    def _named_ends(self, among: Mapping[str, int]) -> set[int]:
        names = [*_END_NAMES.split(), *(_GLM_ENDS if _GLM_SIGN in self.ids else ())]
        return {among[name] for name in names if name in among} - self._false_ends()

    def spell(self, text: str) -> str:
        """Text in the alphabet of the tokens."""
        if self.byte_level:
            return text.encode().decode("latin-1").translate(_SPELLING_OF_BYTE)
        return text.replace(" ", SPACE_MARK)

    def can_spell(self, letter: str) -> bool:
        if all(symbol in self.ids for symbol in self.spell(letter)):
            return True
        return not self.byte_level and all(BYTE_TOKENS[byte] in self.ids for byte in letter.encode())

    @cached_property
    def _marker_openings(self) -> tuple[str, ...]:
        return tuple({marker[:length] for marker in self.markers for length in range(1, len(marker))})

    def ends_inside_marker(self, text: str) -> bool:
        return text.endswith(self._marker_openings)

    def piece(self, token: int, *, show_control: bool = False) -> bytes:
        """The bytes that a token prints. The padding past the vocabulary prints U+FFFD."""
        if not 0 <= token < len(self.tokens) or self.types[token] == TokenType.UNUSED:
            return "\ufffd".encode()
        text = self.tokens[token]
        if text in self.controls and not show_control and not any(style.uses(text) for style in STYLES):
            return b""
        if text in self.specials:
            return (text if self.byte_level or text in self.controls else text.replace(SPACE_MARK, " ")).encode()
        if self.byte_level:
            return b"".join(_BYTE_OF_SPELLING.get(letter) or letter.encode() for letter in text)
        if text.startswith("<0x") and text in BYTE_TOKENS:
            return bytes([BYTE_TOKENS.index(text)])
        return text.replace(SPACE_MARK, " ").encode()


def occurring(needles: Iterable[str], text: str) -> list[str]:
    """The needles that occur in the text, in their order. Thousands of them may share a few openings."""
    needles = list(needles)
    openings = {opening for opening in {needle[:4] for needle in needles} if opening in text}
    return [needle for needle in needles if needle[:4] in openings and needle in text]
