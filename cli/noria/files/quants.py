"""The values of --quant."""

from noria.errors import UsageError

QUANTS = ("F32", "F16", "BF16", "Q8_0", "Q4_0")
DEFAULT_QUANT = "Q8_0"


def parse_quant(text: str) -> str:
    """The GGUF name of a type that conversion can write."""
    if text.upper() not in QUANTS:
        raise UsageError(f"converting to {text!r} is not supported; the choices are {', '.join(QUANTS).lower()}")
    return text.upper()
