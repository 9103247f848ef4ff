"""The tokens of a tokenizer.json, a SentencePiece tokenizer.model or Kimi's tiktoken.model, and how they merge."""

import base64
from pathlib import Path
from typing import Any, NamedTuple

from noria.errors import NoriaError
from noria.files.convert.settings import read_file
from noria.text.sources import components, load_json
from noria.text.split_rules import identify_rule
from noria.text.vocabulary import BYTE_TOKENS, SPACE_MARK, TokenType

# Spaces are marked in any case. GGUF cannot ask for NFC, which leaves nearly all text as it is.
_HARMLESS_NORMALIZERS = ("Sequence", "NFC", "Prepend", "Replace")
_LONGEST_TOKEN = 4096


class TokenList(NamedTuple):
    entries: dict[int, tuple[str, int]]  # id: text and type
    scores: dict[int, float] | None  # SentencePiece's: the pair that makes the highest-scoring token merges first
    adds_bos: bool
    metadata: dict[str, Any]  # keys after `tokenizer.ggml.`


def _stages(description: dict[str, Any], *names: str) -> list[dict[str, Any]]:
    return [stage for stage in components([description.get(name) for name in names]) if "type" in stage]


def _adds_space_prefix(stage: dict[str, Any]) -> bool:
    if stage["type"] == "Metaspace":
        return stage.get("prepend_scheme") != "never" and stage.get("add_prefix_space") is not False
    return bool(stage["type"] == "Prepend")


def _read_json(path: Path) -> TokenList:
    read_file(path)  # explains a Git LFS pointer, which large tokenizers often are
    description, vocabulary = load_json(path)
    model = description["model"]
    if "merges" not in model or not (vocabulary.byte_level or model.get("byte_fallback")):
        raise NoriaError(f"{path}: this {model.get('type')} tokenizer is neither byte-level nor SentencePiece BPE")
    for stage in _stages(description, "normalizer"):
        if stage["type"] not in _HARMLESS_NORMALIZERS or stage.get("content", SPACE_MARK) != SPACE_MARK:
            raise NoriaError(f"{path}: GGUF cannot describe its {stage['type']} normalizer")
    pairs = enumerate(zip(vocabulary.tokens, vocabulary.types, strict=True))
    entries = {token: entry for token, entry in pairs if entry[1] != TokenType.UNUSED}
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    templates = (stage["single"] for stage in _stages(description, "post_processor") if stage.get("single"))
    adds_bos = any("SpecialToken" in template[0] for template in templates)
    if vocabulary.byte_level:
        # The gguf package writes no empty array; a blank merge never applies.
        metadata = {"model": "gpt2", "pre": identify_rule(description), "merges": merges or [" "]}
        return TokenList(entries, None, adds_bos, metadata)

    marks_spaces = any(stage["type"] == "Replace" for stage in _stages(description, "normalizer"))
    for stage in _stages(description, "pre_tokenizer"):
        # Gemma's splits at spaces, of which its normalizer has left none.
        is_idle = stage["type"] == "Split" and stage.get("pattern") == {"String": " "} and marks_spaces
        if stage["type"] not in ("Sequence", "Metaspace") and not is_idle:
            raise NoriaError(f"{path}: GGUF cannot describe SentencePiece with a {stage['type']} pre-tokenizer")
    ids, scores = vocabulary.ids, dict.fromkeys(entries, -float(len(merges)))
    for rank, merge in reversed(list(enumerate(merges))):
        scores[ids[merge.replace(" ", "", 1)]] = -float(rank)
    entries |= {ids[text]: (text, TokenType.BYTE) for text in BYTE_TOKENS if text in ids}
    if (unknown := model.get("unk_token")) in ids:
        entries[ids[unknown]] = unknown, TokenType.UNKNOWN
    prefix = any(map(_adds_space_prefix, _stages(description, "normalizer", "pre_tokenizer")))
    return TokenList(entries, scores, adds_bos, {"model": "llama", "pre": "default", "add_space_prefix": prefix})


def _read_sentencepiece(path: Path) -> TokenList:
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    try:
        model = sentencepiece_model_pb2.ModelProto.FromString(read_file(path))  # type: ignore[attr-defined]
    except DecodeError:
        raise NoriaError(f"{path} is not a SentencePiece model, and there is no tokenizer.json") from None
    if model.trainer_spec.model_type != model.trainer_spec.BPE:
        raise NoriaError(f"{path}: only SentencePiece's BPE models are supported")
    if model.normalizer_spec.precompiled_charsmap or model.normalizer_spec.remove_extra_whitespaces:
        raise NoriaError(f"{path}: GGUF cannot describe its {model.normalizer_spec.name} normalizer")
    # GGUF took its token types from SentencePiece. A user-defined token is matched before spaces are marked.
    entries = {
        token: (item.piece.replace(SPACE_MARK, " ") if item.type == TokenType.USER_DEFINED else item.piece, item.type)
        for token, item in enumerate(model.pieces)
    }
    scores = {token: item.score for token, item in enumerate(model.pieces)}
    metadata = {"model": "llama", "pre": "default", "add_space_prefix": model.normalizer_spec.add_dummy_prefix}
    return TokenList(entries, scores, True, metadata)


def _read_tiktoken(path: Path, rule: str) -> TokenList:
    """A line holds a token in Base64 and its id. Any two tokens merge into a third, the earlier its id the sooner."""
    from gguf.vocab import bytes_to_unicode

    spelling = bytes_to_unicode()
    try:
        lines = (line.split() for line in read_file(path).splitlines() if line)
        ids = {
            base64.b64decode(token, validate=True).decode("latin-1").translate(spelling): int(id) for token, id in lines
        }
    except ValueError:
        raise NoriaError(f"{path} is not a list of tokens in Base64 with their ids") from None
    if not ids or sorted(ids.values()) != list(range(len(ids))) or max(map(len, ids)) > _LONGEST_TOKEN:
        raise NoriaError(f"{path} must number its tokens from 0, and none may be longer than {_LONGEST_TOKEN} bytes")
    tokens = sorted(ids, key=ids.__getitem__)
    cuts = ((token[:at], token[at:]) for token in tokens for at in range(1, len(token)))
    merges = [f"{left} {right}" for left, right in cuts if left in ids and right in ids]
    entries: dict[int, tuple[str, int]] = {id: (token, TokenType.NORMAL) for id, token in enumerate(tokens)}
    return TokenList(entries, None, False, {"model": "gpt2", "pre": rule, "merges": merges or [" "]})


def read_token_list(folder: Path, tiktoken_rule: str | None) -> TokenList:
    """A tiktoken.model does not say how text is cut into words, so it needs a rule."""
    if (path := folder / "tokenizer.json").exists():
        return _read_json(path)
    if (path := folder / "tokenizer.model").exists():
        return _read_sentencepiece(path)
    if tiktoken_rule and (path := folder / "tiktoken.model").exists():
        return _read_tiktoken(path, tiktoken_rule)
    raise NoriaError(f"{folder} has neither a tokenizer.json nor a tokenizer.model")
