"""Parsers for the values of options. Each raises ValueError with what it expected."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

INT32_MAX = 2**31 - 1
MAX_LIST_ITEMS = 1000


def whole(least: int, most: int = INT32_MAX) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[+-]?[0-9]{1,30}", text) or not least <= int(text) <= most:
            raise ValueError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return parse


def real(least: float = -math.inf, most: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise ValueError(f"{text!r} is not a number")
        if not least <= value <= most:
            raise ValueError(f"{text} is below {least:g}" if value < least else f"{text} is above {most:g}")
        return value

    return parse


def choice(*names: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in names:
            raise ValueError(f"{text!r} is not one of {', '.join(names)}")
        return text.lower()

    return parse


def size(text: str) -> int:
    """Bytes, from a number and a unit in powers of 1024."""
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?) ?(?:([KMGT])i?)?B?", text, re.IGNORECASE)
    if not match:
        raise ValueError(f"{text!r} is not a size such as 600M or 20G")
    return int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))


def unicode_text(text: str) -> str:
    """Python passes on an argument's invalid bytes as lone surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError as problem:
        raise ValueError(f"the text is not valid UTF-8 at character {problem.start + 1}") from None
    return text


def file_name(text: str) -> str:
    """An unset shell variable gives an empty name, which Python's paths take for the current folder."""
    if not text:
        raise ValueError("the file name is empty")
    return text


def stop_string(text: str) -> str:
    if not text:
        raise ValueError("a stop string cannot be empty")
    return unicode_text(text)


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(unicode_text(text))
    except (json.JSONDecodeError, RecursionError) as problem:
        raise ValueError(f"not valid JSON: {problem}") from None
    if not isinstance(value, dict):
        raise ValueError('expected a JSON object such as {"name": "value"}')
    return value


def split_list(text: str) -> list[str]:
    """The items of a comma list, with llama-bench's ranges written out: 1-4, 0-64+16, 1-16*2."""
    items: list[str] = []
    for item in text.split(","):
        match = re.fullmatch(r"([0-9]+)-([0-9]+)(?:([+*])([0-9]+))?", item)
        if not match:
            items.append(item)
            continue
        value, last, step = int(match[1]), int(match[2]), int(match[4] or 1)
        if value > last:
            raise ValueError(f"the range {item} is empty")
        while value <= last:
            items.append(str(value))
            value = value * step if match[3] == "*" else value + step
            if len(items) > MAX_LIST_ITEMS:
                raise ValueError(f"the range {item} has more than {MAX_LIST_ITEMS} values")
    return items
