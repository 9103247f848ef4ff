"""Finds strings in text that arrives in pieces."""

from collections.abc import Collection, Iterable


def scan(text: str, needles: Collection[str]) -> tuple[str, str | None, str]:
    """Cut text into what is before the earliest needle, that needle, and what is after it.

    Without a match the needle is None, and the last part is the tail that more text could still turn into one.
    """
    if found := [(start, -len(needle), needle) for needle in needles if (start := text.find(needle)) >= 0]:
        start, _, needle = min(found)
        return text[:start], needle, text[start + len(needle) :]
    start = min((_open_match(text, needle) for needle in needles), default=len(text))
    return text[:start], None, text[start:]


def _open_match(text: str, needle: str) -> int:
    start = text.find(needle[0], max(0, len(text) - len(needle) + 1))
    while start >= 0 and not needle.startswith(text[start:]):
        start = text.find(needle[0], start + 1)
    return start if start >= 0 else len(text)


class StopStrings:
    """Lets text through up to the earliest stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self.stops = {stop for stop in stops if stop}
        self.stopped = False
        self._held = ""

    def push(self, text: str) -> str:
        if self.stopped:
            return ""
        if not self.stops:
            return text
        clear, stop, rest = scan(self._held + text, self.stops)
        self.stopped = stop is not None
        self._held = "" if self.stopped else rest
        return clear

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held
