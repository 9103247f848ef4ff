"""Text to token ids and back."""

from collections.abc import Iterable
from pathlib import Path

from noria.errors import NoriaError
from noria.files.gguf_reader import Metadata
from noria.text.sources import Notify, PlainEncoder, read_gguf, read_json
from noria.text.vocabulary import Vocabulary, occurring

GUARD = "\udb7f"
"""Set inside a special token's name to keep it text. It is half a surrogate pair, so no valid text holds it."""

_WHITESPACE = " \t\n\v\f\r"


def ignore(notice: str) -> None:
    """The `notify` of callers that want no notices."""


def check_text(text: str) -> None:
    """Refuse the lone surrogates that stand for undecodable bytes in arguments and come from bad JSON escapes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise NoriaError(f"the text is not valid UTF-8 at character {error.start + 1}") from None


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary, encode_plain: PlainEncoder, notify: Notify = ignore) -> None:
        self.vocabulary = vocabulary
        self.bos = vocabulary.roles.get("bos")
        self.end_tokens = vocabulary.end_tokens
        self.piece = vocabulary.piece
        self._encode_plain, self._notify = encode_plain, notify
        self._seen_letters: set[str] = set()

    @classmethod
    def from_metadata(cls, metadata: Metadata, notify: Notify = ignore) -> "Tokenizer":
        return cls(*read_gguf(metadata, notify), notify)

    @classmethod
    def from_json(cls, path: Path, metadata: Metadata, notify: Notify = ignore) -> "Tokenizer":
        return cls(*read_json(path, metadata), notify)

    def __len__(self) -> int:
        return len(self.vocabulary.tokens)

    def encode(self, text: str, *, bos: bool = True, parse_special: bool = True) -> list[int]:
        """With `bos`, the ids start with BOS if the model asks for that. User-defined tokens are always parsed."""
        check_text(text)
        return self.encode_guarded(text, bos=bos, parse_special=parse_special)

    def encode_guarded(self, text: str, *, bos: bool = True, parse_special: bool = True) -> list[int]:
        """As `encode`, for valid text that `guard` has marked in places."""
        stretches, specials = self._cut_at_specials(text, parse_special)
        prefix = " " if self.vocabulary.space_prefix else ""
        stretches = [prefix + stretch.replace(GUARD, "") if stretch else "" for stretch in stretches]
        self._report_unspellable(stretches)
        ids, *later = self._encode_plain(stretches)
        for special, following in zip(specials, later, strict=True):
            ids += [special, *following]
        opens_with_bos = specials[:1] == [self.bos] and not stretches[0].strip()
        if bos and self.vocabulary.adds_bos and self.bos is not None and not opens_with_bos:
            ids.insert(0, self.bos)
        return ids

    def encode_plain(self, text: str) -> list[int]:
        """For text in the middle of a reply: nothing is put before it, and no special token is looked for."""
        return self._encode_plain(["", text])[1]

    def guard(self, text: str) -> str:
        """Mark text so that it forms no turn marker, alone or joined to whatever follows it."""
        check_text(text)
        markers = self.vocabulary.markers
        for marker in occurring(markers, text):
            while len(marker) > 1 and marker in text:
                text = text.replace(marker, marker[0] + GUARD + marker[1:])
        end = len(text.rstrip())
        return text[:end] + GUARD + text[end:] if self.vocabulary.ends_inside_marker(text[:end]) else text

    def decode(self, ids: Iterable[int], *, show_control: bool = False) -> str:
        return b"".join(self.piece(token, show_control=show_control) for token in ids).decode(errors="replace")

    def _cut_at_specials(self, text: str, parse_special: bool) -> tuple[list[str], list[int]]:
        """The stretches of plain text, and the one token between each two. Longer names are cut out first."""
        vocabulary = self.vocabulary
        names = (name for name in vocabulary.specials if parse_special or name not in vocabulary.controls)
        parts: list[str | int] = [text]
        for name in occurring(names, text):
            token, uncut, parts = vocabulary.specials[name], parts, []
            for part in uncut:
                if isinstance(part, int) or name not in part:
                    parts.append(part)
                    continue
                for stretch in part.split(name):
                    parts += (stretch, token)
                parts.pop()
        stretches = [part for part in parts if isinstance(part, str)]
        specials = [part for part in parts if isinstance(part, int)]
        for index, token in enumerate(specials):
            if token in vocabulary.strips_before:
                stretches[index] = stretches[index].rstrip(_WHITESPACE)
            if token in vocabulary.strips_after:
                stretches[index + 1] = stretches[index + 1].lstrip(_WHITESPACE)
        return stretches, specials

    def _report_unspellable(self, stretches: list[str]) -> None:
        """Some vocabularies lack a few bytes, which merging would drop without a word."""
        letters = set().union(*stretches) - self._seen_letters
        self._seen_letters |= letters
        if lost := sorted(letter for letter in letters if not self.vocabulary.can_spell(letter)):
            names = ", ".join(f"U+{ord(letter):04X}" for letter in lost[:8]) + (" and more" if lost[8:] else "")
            self._notify(f"the model's vocabulary cannot spell {names}; the model does not see these characters")
