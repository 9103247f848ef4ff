"""A saved chat: plain JSON that any model, and any later Noria, can load."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from noria.errors import NoriaError
from noria.files.cache import atomic_write

FORMAT, VERSION = "noria-chat", 1
MAX_BYTES = 1 << 28
ROLES = ("system", "user", "assistant")
_TEXT_FIELDS = ("role", "content", "reasoning_content")


class SavedChat(NamedTuple):
    messages: list[dict[str, str]]
    dropped_turns: int = 0  # the oldest ones, which had left the window


def state_path(path: Path) -> Path:
    return path.with_name(path.name + ".state")


def _document(path: Path) -> Any:
    try:
        if not path.is_file():
            raise NoriaError(f"{path} is not a file" if path.exists() else f"{path}: no such file")
        if path.stat().st_size > MAX_BYTES:
            raise NoriaError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB")
        return json.loads(path.read_bytes())
    except OSError as problem:
        raise NoriaError(f"cannot read {path}: {problem.strerror}") from None
    except (ValueError, RecursionError) as problem:
        raise NoriaError(f"{path} is not a saved chat: {problem}") from None


def _joined(content: Any) -> Any:
    """Content that is a list of text parts, as the OpenAI format allows, as one text."""
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    return content


def _message(item: Any, where: str) -> dict[str, str]:
    if isinstance(item, dict):
        item = item | {"content": _joined(item.get("content"))}
    if not isinstance(item, dict) or item.get("role") not in ROLES or not isinstance(item.get("content"), str):
        raise NoriaError(f"{where} needs a role ({', '.join(ROLES)}) and text as its content")
    if item.get("tool_calls"):
        raise NoriaError(f"{where} holds tool calls, which a chat cannot use")
    message = {name: item[name] for name in _TEXT_FIELDS if isinstance(item.get(name), str)}
    try:
        "".join(message.values()).encode()
    except UnicodeEncodeError:
        raise NoriaError(f"{where} is not valid Unicode") from None
    return message


def read_chat(path: Path) -> SavedChat:
    """Also takes a bare list of messages, or any object with `messages`."""
    document = _document(path)
    if isinstance(document, list):
        document = {"messages": document}
    if not isinstance(document, dict) or not isinstance(document.get("messages"), list):
        raise NoriaError(f"{path} is not a saved chat: it has no list of messages")
    if document.get("format") == FORMAT and (version := document.get("version")) != VERSION:
        raise NoriaError(f"{path} is a saved chat of version {version!r:.20}, and this Noria reads version {VERSION}")
    if not isinstance(dropped := document.get("dropped_turns", 0), int) or dropped < 0:
        raise NoriaError(f"{path}: dropped_turns is not a count")
    messages = [_message(item, f"{path}: message {number}") for number, item in enumerate(document["messages"], 1)]
    return SavedChat(messages, dropped)


def _is_ours(path: Path) -> bool:
    try:
        document = _document(path)
    except NoriaError:
        return False
    return isinstance(document, dict) and document.get("format") == FORMAT


def write_chat(path: Path, chat: SavedChat) -> None:
    if path.is_file() and path.stat().st_size and not _is_ours(path):
        raise NoriaError(f"{path} exists and is not a saved chat, so it is left as it is")
    document = {"format": FORMAT, "version": VERSION, **chat._asdict()}
    with atomic_write(path, private=True) as partial:
        partial.write_text(json.dumps(document, ensure_ascii=False, indent=2) + "\n", encoding="utf-8")
