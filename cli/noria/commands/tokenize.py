"""`noria tokenize`"""

import json
from dataclasses import dataclass

from noria.commands.console import Console
from noria.commands.declare import switch
from noria.commands.inputs import read_exact
from noria.commands.options import JsonOptions, ModelOptions, ReportOptions, TextOptions, VocabularyOptions


@dataclass
class TokenizeOptions:
    """Tokens"""

    no_bos: bool = switch("--no-bos", help="Add no BOS token, even if the model asks for one.")
    no_parse_special: bool = switch("--no-parse-special", help="Treat the names of control tokens as plain text.")
    ids: bool = switch("--ids", help="Print only a list of the ids.")


def tokenize(
    text: TextOptions,
    options: TokenizeOptions,
    model: ModelOptions,
    vocabulary: VocabularyOptions,
    output: JsonOptions,
    report: ReportOptions,
) -> None:
    """Show the tokens of a text, which is taken unchanged. A vocabulary-only GGUF will do."""
    from noria.commands import opening

    console, content = Console(report.quiet, report.verbose), text.read(read_exact)
    tokenizer = opening.build_tokenizer(opening.open_file(model, console), vocabulary, console)
    ids = tokenizer.encode(content, bos=not options.no_bos, parse_special=not options.no_parse_special)
    if output.json or options.ids:
        console.print(json.dumps({"ids": ids} if output.json else ids))
        return
    pieces = {token: tokenizer.piece(token, show_control=True).decode(errors="backslashreplace") for token in set(ids)}
    console.write("".join(f"{token:7} {pieces[token]!r}\n" for token in ids))
    console.status(f"{len(ids)} tokens")
