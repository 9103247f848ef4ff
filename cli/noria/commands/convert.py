"""`noria convert`"""

from pathlib import Path
from typing import Annotated

import typer

from noria.commands.console import Console
from noria.commands.options import ReportOptions
from noria.errors import NoriaError, UsageError
from noria.files.quants import DEFAULT_QUANT, QUANT_CHOICES, parse_quant


def convert(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Holds config.json, the tokenizer and the weights.")],
    output: Annotated[Path, typer.Argument(metavar="OUT.gguf", help="The file to write.")],
    report: ReportOptions,
    quant: Annotated[
        str, typer.Option("--quant", "--outtype", metavar="TYPE", help=f"One of {QUANT_CHOICES}.")
    ] = DEFAULT_QUANT.lower(),
    force: Annotated[
        bool, typer.Option("--force", help="Skip the perplexity check of a family with guessed details.")
    ] = False,
) -> None:
    """Turn a safetensors folder into a GGUF."""
    quant = parse_quant(quant)
    if not folder.is_dir():
        raise NoriaError(f"{folder} is not a folder")
    if output.is_file() and output.stat().st_size and output.suffix.lower() != ".gguf":
        raise UsageError(f"{output} exists and is not a .gguf file, so it is not replaced")

    from noria.engine.plan import show_size
    from noria.files.convert.conversion import Conversion

    console = Console(report.quiet, report.verbose)
    Conversion(folder, folder.resolve().name, quant, force).write(output, console)
    console.status(f"Wrote {output} ({quant}, {show_size(output.stat().st_size)})")
