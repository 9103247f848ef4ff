"""The options that start several ranks, which every command that plans a model takes."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from noria.commands.declare import declarations, option
from noria.commands.values import whole
from noria.errors import UsageError
from noria.parallel.seat import DEFAULT_PORT, MAX_RANKS, find_seat

PLANNING_COMMANDS = ("run", "batch", "serve", "bench", "perplexity", "info")


@dataclass
class RankOptions:
    """Ranks"""

    tp_size: int | None = option("--tp-size", parse=whole(1, MAX_RANKS), help="Share the model among N processes.")
    nnodes: int = option("--nnodes", parse=whole(1, MAX_RANKS), default=1, help="Hosts that those are spread over.")
    node_rank: int = option("--node-rank", parse=whole(0), default=0, help="This host's number; 0 reads and prints.")
    master_addr: str | None = option("--master-addr", metavar="HOST", help="The address of host 0.")
    master_port: int = option("--master-port", parse=whole(1, 65535), default=DEFAULT_PORT, help="A port of host 0.")


def command_first(arguments: list[str]) -> list[str]:
    """These options may come before the command's name, as a launcher's do."""
    flags = {flag for declaration in declarations(RankOptions).values() for flag in declaration.flags}
    at = 0
    while at < len(arguments) and arguments[at].partition("=")[0].replace("_", "-") in flags:
        at += 1 if "=" in arguments[at] else 2
    if at < len(arguments) and not arguments[at].startswith("-"):
        return [arguments[at], *arguments[:at], *arguments[at + 1 :]]
    return arguments


def on_ranks(name: str, command: Callable[..., None], arguments: list[str]) -> Callable[..., None]:
    """The command as this process runs it: alone, as rank 0, or as one that follows."""

    def ranked(ranks: RankOptions, **groups: Any) -> None:
        seat = find_seat()
        if ranks.tp_size is None and ranks != RankOptions():
            raise UsageError("--nnodes, --node-rank, --master-addr and --master-port need --tp-size")
        if seat and ranks.tp_size not in (None, seat.size):
            raise UsageError(f"--tp-size is {ranks.tp_size}, but the launcher has started {seat.size} ranks")
        if not seat and ranks in (RankOptions(), RankOptions(tp_size=1)):
            return command(**groups)

        from noria.commands.ranked import preview, run_rank
        from noria.parallel.launch import seats_on_this_host

        seats = [seat] if seat else seats_on_this_host(*vars(ranks).values())
        if seats[0].size == 1:
            return command(**groups)
        return preview(seats, command, groups) if name == "info" else run_rank(seats, arguments, command, groups)

    def on_rank_0(**groups: Any) -> None:
        if not ((seat := find_seat()) and seat.rank):
            command(**groups)

    parameters = list(inspect.signature(command).parameters.values())
    wrapper: Any = on_rank_0
    if name in PLANNING_COMMANDS:
        wrapper = ranked
        parameters.append(inspect.Parameter("ranks", inspect.Parameter.KEYWORD_ONLY, annotation=RankOptions))
    wrapper.__signature__, wrapper.__doc__ = inspect.Signature(parameters), command.__doc__
    return wrapper  # type: ignore[no-any-return]
