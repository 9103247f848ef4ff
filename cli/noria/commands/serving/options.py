"""The options of `noria batch` and `noria serve`."""

from dataclasses import dataclass

from noria.commands.declare import option
from noria.commands.options import MAX_CONTEXT
from noria.commands.values import file_name, size, unicode_text, whole

MAX_PARALLEL = 256
API_KEY_VARIABLE = "NORIA_API_KEY"


def _key(text: str) -> str:
    """An unset shell variable must not leave the server open."""
    if not text.strip():
        raise ValueError("the key is empty")
    return unicode_text(text)


@dataclass
class SharingOptions:
    """Many requests"""

    parallel: int = option("-np", "--parallel", parse=whole(1, MAX_PARALLEL), default=16, help="Requests in one step.")
    pool: int | None = option(
        "--pool",
        parse=whole(1, MAX_CONTEXT),
        help="Tokens of state for all requests and cached prefixes. Default: a window each, within half the spare "
        "memory.",
    )
    spill: str | None = option(
        "--spill", parse=file_name, metavar="DIR", help="Keep the prefixes that leave memory here, across restarts."
    )
    spill_size: int | None = option(
        "--spill-size", parse=size, metavar="SIZE", help="That folder's limit. Default: 8G."
    )


@dataclass
class ServerOptions:
    """Server"""

    host: str = option("--host", metavar="ADDRESS", default="127.0.0.1", help="Where to listen.")
    port: int = option("--port", parse=whole(0, 65535), default=8080, help="0 takes any free one.")
    alias: str | None = option("-a", "--alias", parse=unicode_text, metavar="NAME", help="The model's name in the API.")
    api_keys: tuple[str, ...] = option(
        "--api-key",
        parse=_key,
        metavar="KEY",
        repeatable=True,
        help=f"Demand this bearer token. Repeatable; {API_KEY_VARIABLE} adds one.",
    )
    origins: tuple[str, ...] = option(
        "--cors-origin", metavar="ORIGIN", repeatable=True, help="Let this site's pages call the API. Repeatable."
    )
    max_queue: int = option("--max-queue", parse=whole(0), default=256, help="Replies that may wait for their turn.")
    max_body: int | None = option("--max-body", parse=size, metavar="SIZE", help="A request's limit. Default: 16M.")
