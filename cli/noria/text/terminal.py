"""Text that is safe to show on a terminal."""

# C0 controls and DEL become their pictures; C1 controls, which terminals also obey, have none.
_VISIBLE = (
    {code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\n\t"}
    | {0x7F: "\u2421"}
    | {code: f"\\x{code:02x}" for code in range(0x80, 0xA0)}
)


def printable(text: str) -> str:
    """Show control characters instead of letting them act. It works per character, so on any piece of a stream."""
    return text.translate(_VISIBLE)
