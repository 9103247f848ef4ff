"""Reads a tokenizer from GGUF metadata or from a tokenizer.json."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tokenizers

from noria.errors import NoriaError
from noria.files.gguf_reader import Metadata
from noria.text.merging import Merger, listed_merges, scored_merges
from noria.text.split_rules import RULES, find_rule, word_splitter
from noria.text.vocabulary import TokenType, Vocabulary

Value = TypeVar("Value")
Notify = Callable[[str], None]
PlainEncoder = Callable[[Sequence[str]], list[list[int]]]
"""Encodes the stretches of one text that lie between its special tokens. The first is empty if a token leads."""

_KEY = "tokenizer.ggml."


def _declared_tokens(metadata: Metadata, size: int) -> tuple[dict[str, int], frozenset[int]]:
    """The tokens that have a role, and those that end a reply."""

    def checked(key: str, token: int) -> int:
        if not 0 <= token < size:
            raise NoriaError(f"the model's {key} is {token}, outside the vocabulary of {size} tokens")
        return token

    # SentencePiece's fixed places
    roles = {"unknown": 0, "bos": 1, "eos": 2} if metadata.get(_KEY + "model") == "llama" and size > 2 else {}
    for role in ("bos", "eos", "eot", "eom", "unknown", "padding"):
        if (key := f"{_KEY}{role}_token_id") in metadata:
            roles[role] = checked(key, metadata.require(key, int))
    ends = {roles[role] for role in ("eos", "eot", "eom") if role in roles}
    if (key := _KEY + "eos_token_ids") in metadata:
        ends.update(checked(key, token) for token in metadata.require_array(key, int))
    return roles, frozenset(ends)


def _adds_bos(metadata: Metadata) -> bool:
    model, name = metadata.get(_KEY + "model"), metadata.get(_KEY + "pre")
    usual = model == "llama" or any(rule.adds_bos and name in rule.names.split() for rule in RULES)
    # Gemma 4 needs one, and its first files said otherwise.
    return model == "gemma4" or metadata.optional(_KEY + "add_bos_token", bool, usual)


def _per_token(metadata: Metadata, name: str, default: Value, size: int) -> list[Value]:
    if _KEY + name not in metadata:
        return [default] * size
    values = metadata.require_array(_KEY + name, type(default))
    if len(values) < size:
        raise NoriaError(f"the model's {_KEY}{name} has {len(values)} entries for {size} tokens")
    return values[:size]


def read_gguf(metadata: Metadata, notify: Notify) -> tuple[Vocabulary, PlainEncoder]:
    if not (size := metadata.array_length(_KEY + "tokens")):
        raise NoriaError("the model file has no vocabulary; pass a tokenizer.json with --vocab")
    model = metadata.require(_KEY + "model", str)
    if model not in ("gpt2", "llama", "gemma4"):
        raise NoriaError(f"unsupported tokenizer {model!r} in {_KEY}model; pass the model's own with --vocab")
    tokens = metadata.require_array(_KEY + "tokens", str)
    types = _per_token(metadata, "token_type", int(TokenType.NORMAL), size)
    vocabulary = Vocabulary(tokens, types, model == "gpt2", *_declared_tokens(metadata, size), _adds_bos(metadata))

    if model == "llama":
        vocabulary.space_prefix = metadata.optional(_KEY + "add_space_prefix", bool, True)
        # GGUF has no key for this habit of Phi-3's markers.
        if "phi3" in str(metadata.get("general.name", "")).lower().replace("-", ""):
            plain = ("<unk>", "<s>", "<|endoftext|>")
            vocabulary.strips_after = frozenset(t for name, t in vocabulary.specials.items() if name not in plain)
        return vocabulary, Merger(
            vocabulary, scored_merges(vocabulary, _per_token(metadata, "scores", 0.0, size)), None
        )

    merges = listed_merges(metadata.require_array(_KEY + "merges", str))
    if model == "gemma4":
        lines = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\n+"), "isolated")
        return vocabulary, Merger(vocabulary, merges, lines)
    if not (name := metadata.optional(_KEY + "pre", str, "")):
        notify("the model file names no pre-tokenizer; using the default one, which may lower the quality")
    rule = find_rule(name or "default")
    return vocabulary, Merger(vocabulary, merges, word_splitter(rule), rule.whole_words)


def components(stage: Any) -> list[dict[str, Any]]:
    """A tokenizer.json stage and every stage nested in it."""
    if isinstance(stage, list):
        return [component for item in stage for component in components(item)]
    return [stage, *components(list(stage.values()))] if isinstance(stage, dict) else []


def load_json(path: Path) -> tuple[dict[str, Any], Vocabulary]:
    """A tokenizer.json, checked and parsed, and its tokens. Ids that it skips are unused and have no name."""
    try:
        description = json.loads(path.read_bytes())
        whole = tokenizers.Tokenizer.from_str(json.dumps(description))
    except OSError as error:
        raise NoriaError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:  # the library raises nothing narrower
        raise NoriaError(f"{path} is not a tokenizer.json: {error}") from error

    ids, added = whole.get_vocab(), whole.get_added_tokens_decoder()
    size = max(ids.values(), default=-1) + 1
    if not 0 < size <= 2 * len(ids) + 1024:
        raise NoriaError(f"{path} has {len(ids)} tokens with ids up to {size - 1}")
    tokens, types = [""] * size, [int(TokenType.UNUSED)] * size
    for text, token in ids.items():
        tokens[token], types[token] = text, TokenType.NORMAL
    for token, entry in added.items():
        types[token] = TokenType.CONTROL if entry.special else TokenType.USER_DEFINED

    stages = components([description.get("pre_tokenizer"), description.get("decoder")])
    vocabulary = Vocabulary(tokens, types, any(stage.get("type") == "ByteLevel" for stage in stages))
    vocabulary.strips_before = frozenset(token for token, entry in added.items() if entry.lstrip)
    vocabulary.strips_after = frozenset(token for token, entry in added.items() if entry.rstrip)
    return description, vocabulary


def read_json(path: Path, metadata: Metadata) -> tuple[Vocabulary, PlainEncoder]:
    """The file's own pipeline encodes. Which tokens begin and end a text still comes from the model."""
    description, vocabulary = load_json(path)
    tokens, ids, size = vocabulary.tokens, vocabulary.ids, len(vocabulary.tokens)
    vocabulary.adds_bos = _adds_bos(metadata)
    replaced = metadata.require_array(_KEY + "tokens", str) if metadata.array_length(_KEY + "tokens") else tokens
    roles, ends = _declared_tokens(metadata, len(replaced))
    vocabulary.roles = {role: same for role, old in roles.items() if (same := ids.get(replaced[old], old)) < size}
    vocabulary.declared_ends = frozenset(ids.get(replaced[old], old) for old in ends)

    description.update(added_tokens=[], post_processor=None, truncation=None, padding=None)
    opening = later = tokenizers.Tokenizer.from_str(json.dumps(description))
    stages = components(description.get("pre_tokenizer"))
    if first_only := [stage for stage in stages if stage.get("prepend_scheme") == "first"]:
        for stage in first_only:
            stage["prepend_scheme"] = "never"
        later = tokenizers.Tokenizer.from_str(json.dumps(description))
    return vocabulary, lambda texts: [(later if at else opening).encode(text).ids for at, text in enumerate(texts)]
