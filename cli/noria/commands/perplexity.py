"""`noria perplexity`"""

import json
import math
import time

from noria.commands.console import Console
from noria.commands.inputs import read_text
from noria.commands.options import (
    BudgetOptions,
    ContextOptions,
    JsonOptions,
    MachineOptions,
    ModelOptions,
    ProfileOptions,
    ReportOptions,
    StreamingOptions,
    TextOptions,
    VocabularyOptions,
)
from noria.errors import NoriaError, UsageError

DEFAULT_WINDOW = 512
LARGEST_EXPONENT = 709  # of a double


def perplexity(
    text: TextOptions,
    window: ContextOptions,
    rolling: BudgetOptions,
    model: ModelOptions,
    vocabulary: VocabularyOptions,
    machine: MachineOptions,
    streaming: StreamingOptions,
    output: JsonOptions,
    report: ReportOptions,
    profile: ProfileOptions,
) -> None:
    """Score a text, without a chat template.

    The text is cut into windows of -c tokens, and every token after a window's first is scored.
    With --kv-budget the text is scored in one piece, through the rolling window.
    """
    from noria.commands import opening
    from noria.commands.interrupts import cancel_on_interrupt
    from noria.commands.reports import counted, profile_table, streaming_summary
    from noria.engine.generation import check_tokens
    from noria.engine.scoring import SCORED_ROWS, Scoring, passages, windows

    if window.context == 1:
        raise UsageError("-c must be at least 2: a window's first token is not scored")
    console, content = Console(report.quiet, report.verbose), text.read(read_text)
    file = opening.open_file(model, console)
    context = DEFAULT_WINDOW if window.context is None and not rolling.budget else window.context
    blueprint = opening.plan(
        file,
        machine,
        streaming,
        console,
        context=context,
        outputs=SCORED_ROWS,
        **vars(rolling),
        profile=profile.profile,
    )

    def cut_text() -> list[list[int]]:
        tokenizer = opening.build_tokenizer(file, vocabulary, console)
        if len(tokens := tokenizer.encode(content)) < 2:
            raise NoriaError(f"scoring needs at least 2 tokens, and the text has {len(tokens)}")
        check_tokens(tokens, blueprint.program.n_logits)
        return list(windows(tokens, blueprint.plan.context, tokenizer.bos if tokenizer.vocabulary.adds_bos else None))

    engine, parts = opening.load(blueprint, console, cut_text)
    scheduler, sequence = engine.scheduler, engine.new_sequence()
    engine.keep(1 if rolling.keep is None else rolling.keep, sequence)
    count, total, start = sum(len(part) - 1 for part in parts), 0.0, time.perf_counter()
    jobs = [passage for part in parts for passage in passages(part, engine.window)]
    rows = sum(len(tokens) - 1 for tokens, _ in jobs)
    with (
        cancel_on_interrupt(engine.runtime.control),
        console.bar("scoring", "tok", lambda: (scheduler.progress(), rows)),
    ):
        for tokens, given in jobs:
            scheduler.run(scoring := Scoring(sequence, tokens, given))
            total += scoring.total
    opening.show_notices(engine.runtime, console)
    if -total / count > LARGEST_EXPONENT:
        raise NoriaError(f"the perplexity is too large to print: its logarithm is {-total / count:.1f}")
    result = math.exp(-total / count)
    if output.json:
        console.print(json.dumps({"perplexity": result, "tokens": count}))
    else:
        console.print(f"perplexity {result:.4f} over {count} tokens")
    rate = count / (time.perf_counter() - start)
    console.status(f"{counted(len(parts), 'window')} of up to {engine.visible} tokens, {rate:.1f} t/s")
    if summary := streaming_summary(engine.runtime.stats()):
        console.detail(summary)
    if profile.profile:
        console.report(profile_table(engine.runtime.profile()))
