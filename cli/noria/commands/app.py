"""Picks the command, and builds a Typer application for that one alone, which keeps start-up short."""

import importlib
from typing import Any

import typer
from typer.core import TyperCommand

from noria.commands.declare import flatten
from noria.commands.flags import exact_arguments
from noria.commands.rank_options import command_first, on_ranks
from noria.errors import Cancelled, UsageError

# Each is the function of that name in the module of that name.
COMMANDS = {
    "batch": "Answer each line of a JSONL file, many at once.",
    "bench": "Measure prefill and decode speed.",
    "convert": "Turn a safetensors folder into a GGUF.",
    "info": "Show a model's metadata and memory plan, and this machine's back ends.",
    "perplexity": "Score a text.",
    "serve": "Serve an OpenAI-compatible HTTP API.",
    "tokenize": "Show a text's token ids.",
}
DEFAULT_COMMAND = "run"
HELP_FLAGS = ["-h", "--help"]


def _skip_validation(parameter: Any) -> None:
    """Typer imports Pydantic to check a value, even an absent one, and that would be a third of start-up.

    A group's options do without, since they have their own parsers.
    """
    process, grouped = parameter.process_value, getattr(parameter, "rich_help_panel", None)
    parameter.process_value = lambda ctx, value: (
        value if grouped or (value is None and not parameter.required) else process(ctx, value)
    )


class Command(TyperCommand):
    """Matches flags exactly, and prints grouped help without importing rich."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for parameter in self.get_params(ctx):
            _skip_validation(parameter)
        known = {
            flag: not getattr(parameter, "is_flag", False)
            for parameter in self.get_params(ctx)
            for flag in (*parameter.opts, *parameter.secondary_opts)
            if flag.startswith("-")
        }
        ctx.allow_extra_args = True
        if extra := super().parse_args(ctx, exact_arguments(args, known)):
            hint = "a command comes before the options" if extra[0] in COMMANDS else "a value with spaces needs quotes"
            raise UsageError(f"unexpected argument: {extra[0]!r} ({hint})")
        return []

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # Typer would make an exit of its own
            raise Cancelled("cancelled") from None

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        if self.name == DEFAULT_COMMAND:
            sections["Commands (noria COMMAND --help)"] = list(COMMANDS.items())
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                fallback = "Arguments" if parameter.param_type_name == "argument" else "Other"
                sections.setdefault(getattr(parameter, "rich_help_panel", None) or fallback, []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def dispatch(arguments: list[str]) -> None:
    name, program = DEFAULT_COMMAND, "noria"
    arguments = given = command_first(arguments)
    if arguments[:1] == ["help"]:
        arguments = [*arguments[1:], "--help"]
    if arguments and not arguments[0].startswith("-"):
        name, *arguments = arguments
        program = f"noria {name}"
        if name not in COMMANDS:
            raise UsageError(f"no such command: {name!r} (there are {', '.join(COMMANDS)}; a prompt goes after -p)")
    command = getattr(importlib.import_module(f"noria.commands.{name}"), name)
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.command(name, cls=Command)(flatten(on_ranks(name, command, given)))
    typer.main.get_command(app).main(arguments, program, help_option_names=HELP_FLAGS, max_content_width=120)
