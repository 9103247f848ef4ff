"""The values of --quant."""

from typing import NamedTuple

from noria.errors import UsageError


class Mix(NamedTuple):
    """The types of a model's matrices."""

    feed_forward: str  # experts too
    others: str
    head: str  # the embedding too, if they are one


QUANTS = {name: Mix(name, name, name) for name in ("F32", "F16", "BF16", "Q8_0")} | {
    "Q4_0": Mix("Q4_0", "Q4_0", "Q8_0"),
    "HYBRID-INT4": Mix("Q4_0", "Q8_0", "Q8_0"),
    "HYBRID-FP4": Mix("NVFP4", "Q8_0", "Q8_0"),
}
DEFAULT_QUANT = "Q8_0"
QUANT_CHOICES = ", ".join(QUANTS).lower()


def parse_quant(text: str) -> str:
    """A key of QUANTS."""
    if text.upper() not in QUANTS:
        raise UsageError(f"converting to {text!r} is not supported; the choices are {QUANT_CHOICES}")
    return text.upper()
