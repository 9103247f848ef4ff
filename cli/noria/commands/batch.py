"""`noria batch`: a result for each line of a JSONL file."""

from typing import Annotated

import typer

from noria.commands.console import Console
from noria.commands.inputs import STDIN
from noria.commands.options import JsonOptions, ReportOptions
from noria.commands.run_options import ProbabilityOptions
from noria.commands.serving.starting import ServiceOptions, started
from noria.errors import UsageError


def batch(
    path: Annotated[str, typer.Argument(metavar="IN.jsonl", help="One request a line; - is stdin.")],
    options: ServiceOptions,
    probabilities: ProbabilityOptions,
    output: JsonOptions,
    report: ReportOptions,
) -> None:
    """Answer lines such as {"prompt": "..."} or {"messages": [...]}, and print a JSON result for each, in order.

    The prompt, length and sampling options are the defaults of lines that leave them out.
    """
    from noria.commands.serving.lines import Lines
    from noria.commands.serving.runner import Runner

    others = [options.prompting.system_file, options.prompting.template_file, options.schemas.schema_file]
    if [path, *others].count(STDIN) > 1:
        raise UsageError("the standard input can give only one of the requests, -jf, -sysf and --chat-template-file")
    console, lines = Console(report.quiet, report.verbose), Lines(path)
    with started(options, console) as intake:
        intake.logprobs = probabilities.logprobs
        runner = Runner(intake, lines, console, options.sharing.parallel)
        runner.run()
    runner.conclude()
