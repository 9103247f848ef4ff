"""A checkpoint's tokenizer and chat templates as GGUF metadata."""

import json
from pathlib import Path
from typing import Any

from noria.errors import NoriaError
from noria.files.convert.config import Config
from noria.files.convert.settings import Settings, read_file
from noria.files.convert.token_list import TokenList, read_token_list
from noria.text.vocabulary import TokenType

# transformers' name for a token with a role: GGUF's
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


def _content(token: Any) -> str | None:
    """A special token is written as its text, or as an object that holds it."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _add_declared_tokens(tokens: TokenList, folder: Path, settings: Settings) -> None:
    """Tokens that only the settings list, as they are when the vocabulary is a tokenizer.model."""
    added = Settings.read(folder / "added_tokens.json", missing_ok=True)
    for text in added.values:
        tokens.entries.setdefault(added.require(text, int), (text, TokenType.USER_DEFINED))
    declared = settings.section("added_tokens_decoder")
    for key in declared.values:
        token = declared.section(key)
        if not (key.isdecimal() and len(key) < 10):
            declared.fail(f"{key!r} in added_tokens_decoder is not a token id")
        kind = TokenType.CONTROL if token.optional("special", bool, False) else TokenType.USER_DEFINED
        if tokens.entries.get(int(key), ("", None))[1] not in (TokenType.CONTROL, TokenType.UNKNOWN):
            tokens.entries[int(key)] = token.require("content", str), kind


def _end_tokens(sources: list[Settings], size: int) -> list[int]:
    for source in sources:
        if "eos_token_id" in source:
            listed = source.values["eos_token_id"]
            ends = listed if isinstance(listed, list) else [listed]
            if not all(type(token) is int and 0 <= token < size for token in ends):
                source.fail(f"eos_token_id is {json.dumps(listed):.80}, outside the vocabulary of {size} tokens")
            return ends
    return []


def _role_metadata(tokens: TokenList, settings: Settings, config: Config, generation: Settings) -> dict[str, Any]:
    """The tokens that have a role. Those that were added to the vocabulary become control tokens."""
    size = config.vocabulary_size
    ids = {text: token for token, (text, _) in tokens.entries.items() if token < size}
    roles = {}
    for name, role in _ROLES.items():
        token = ids.get(_content(settings.values.get(f"{name}_token")) or "")
        if token is not None and tokens.entries[token][1] == TokenType.USER_DEFINED:
            tokens.entries[token] = tokens.entries[token][0], TokenType.CONTROL
        token = config.settings.values.get(f"{name}_token_id") if token is None else token
        if type(token) is int and 0 <= token < size:
            roles[role] = token
    ends = [roles["eos"]] if "eos" in roles else []
    ends = list(dict.fromkeys(ends + _end_tokens([generation, config.settings], size)))
    roles |= zip(("eos", "eot", "eom"), ends, strict=False)  # all the end tokens that llama.cpp has keys for
    metadata: dict[str, Any] = {f"{role}_token_id": token for role, token in roles.items()}
    metadata["add_bos_token"] = settings.optional("add_bos_token", bool, tokens.adds_bos) and "bos" in roles
    return metadata | ({"eos_token_ids": ends} if len(ends) > 1 else {})


def _chat_templates(folder: Path, settings: Settings) -> dict[str, str]:
    if (path := folder / "chat_template.jinja").exists():
        try:
            return {"tokenizer.chat_template": read_file(path).decode("utf-8-sig").replace("\r\n", "\n")}
        except UnicodeDecodeError as error:
            raise NoriaError(f"{path} is not UTF-8 text: {error}") from None
    if "chat_template" not in settings:
        settings = Settings.read(folder / "chat_template.json", missing_ok=True)
    if not isinstance(listed := settings.values.get("chat_template"), list):
        return {"tokenizer.chat_template": settings.require("chat_template", str)} if listed else {}
    named = [Settings(settings.path, item if isinstance(item, dict) else {}) for item in listed]
    return {
        f"tokenizer.chat_template.{item.require('name', str)}".removesuffix(".default"): item.require("template", str)
        for item in named
    }


def vocabulary_metadata(folder: Path, config: Config, generation: Settings) -> dict[str, Any]:
    """The tokenizer's keys, with one token for each row of the embedding."""
    settings = Settings.read(folder / "tokenizer_config.json", missing_ok=True)
    older = Settings.read(folder / "special_tokens_map.json", missing_ok=True)
    settings.values = older.values | settings.values
    tokens, size = read_token_list(folder, config.tiktoken_rule), config.vocabulary_size
    _add_declared_tokens(tokens, folder, settings)
    if beyond := [entry for token, entry in tokens.entries.items() if token >= size]:
        if any(kind == TokenType.NORMAL for _, kind in beyond):
            config.settings.fail(f"vocab_size is {size}, but the tokenizer has {max(tokens.entries) + 1} tokens")
        config.notices.append(
            f"{len(beyond)} added tokens, such as {beyond[0][0]!r}, have no embedding and are left out"
        )

    metadata = tokens.metadata | _role_metadata(tokens, settings, config, generation)
    rows = [tokens.entries.get(token) or (f"[PAD{token}]", TokenType.UNUSED) for token in range(size)]
    metadata |= {"tokens": [text for text, _ in rows], "token_type": [int(kind) for _, kind in rows]}
    if tokens.scores is not None:
        metadata["scores"] = [tokens.scores.get(token, 0.0) for token in range(size)]
        metadata["add_space_prefix"] = settings.optional("add_prefix_space", bool, metadata["add_space_prefix"])
    return {f"tokenizer.ggml.{key}": value for key, value in metadata.items()} | _chat_templates(folder, settings)
