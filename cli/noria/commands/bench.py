"""`noria bench`"""

import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from noria.commands.console import Console
from noria.commands.declare import declarations, option, switch
from noria.commands.options import (
    MAX_CONTEXT,
    MachineOptions,
    ModelOptions,
    ProfileOptions,
    ReportOptions,
    StreamingOptions,
)
from noria.commands.values import choice, whole
from noria.errors import UsageError

if TYPE_CHECKING:
    from noria.engine.benchmark import Trial

Row = dict[str, Any]


@dataclass
class TestOptions:
    """Tests"""

    n_prompt: int = option("-p", "--n-prompt", parse=whole(0, MAX_CONTEXT), default=512, help="Tokens to prefill.")
    n_gen: int = option("-n", "--n-gen", parse=whole(0, MAX_CONTEXT), default=128, help="Tokens to decode.")
    n_depth: int = option(
        "-d", "--n-depth", parse=whole(0, MAX_CONTEXT), default=0, help="Tokens in the context beforehand."
    )


@dataclass
class RunOptions:
    """Tests"""

    repetitions: int = option("-r", "--repetitions", parse=whole(1), default=3, help="Runs of each test.")
    no_warmup: bool = switch("--no-warmup", help="Skip the untimed run before each test.")
    output: str = option(
        "-o",
        "--output",
        parse=choice("md", "json", "jsonl", "csv"),
        metavar="FORMAT",
        default="md",
        help="md, json, jsonl or csv.",
    )
    json: bool = switch("--json", help="The same as -o json.")


def _trials(tests: list[TestOptions]) -> list["Trial"]:
    from noria.engine.benchmark import Trial

    trials = [Trial(test.n_prompt, 0, test.n_depth) for test in tests]
    trials += [Trial(0, test.n_gen, test.n_depth) for test in tests]
    if not (trials := [trial for trial in dict.fromkeys(trials) if trial.n_tokens]):
        raise UsageError("-p and -n are both 0, so there is nothing to measure")
    return sorted(trials, key=lambda trial: trial.n_depth)  # so that each depth extends the last one's context


def _measure(
    groups: tuple[ModelOptions, MachineOptions, StreamingOptions],
    trials: list["Trial"],
    runs: RunOptions,
    profile: bool,
    console: Console,
) -> Iterator[Row]:
    from noria.commands import opening
    from noria.commands.interrupts import cancel_on_interrupt
    from noria.commands.reports import profile_table, streaming_summary
    from noria.engine.benchmark import Benchmark
    from noria.engine.runtime import Repack

    model, machine, streaming = groups
    context = max(trial.n_depth + trial.n_tokens for trial in trials)
    file = opening.open_file(model, console)
    blueprint = opening.plan(file, machine, streaming, console, context=context, profile=profile)
    if blueprint.settings.repack is Repack.AUTO:  # the layout that a long run ends up with, and no packing in a test
        blueprint = replace(blueprint, settings=replace(blueprint.settings, repack=Repack.ON))
    engine, _ = opening.load(blueprint, console, lambda: None)
    with engine.runtime as runtime, cancel_on_interrupt(runtime.control):
        benchmark = Benchmark(engine.scheduler, engine.new_sequence())
        for trial in trials:
            benchmark.prepare(trial, warm_up=not runs.no_warmup)
            profile_before = runtime.profile()
            measured = benchmark.measure(trial, runs.repetitions)
            rates = [trial.n_tokens / seconds for seconds in measured.seconds]
            mean = sum(rates) / len(rates)
            opening.show_notices(runtime, console)
            yield {
                "model_filename": str(blueprint.file.paths[0]),
                "model_size": sum(weight.size for weight in blueprint.program.weights),
                "backend": engine.backend,
                "n_ranks": blueprint.shard.ranks,
                "n_threads": runtime.settings.threads,
                "n_batch": runtime.settings.max_rows,
                "test": str(trial),
                **vars(trial),
                "avg_ts": mean,
                "stddev_ts": math.sqrt(sum((rate - mean) ** 2 for rate in rates) / max(len(rates) - 1, 1)),
                "samples_ts": rates,
                "gb_per_second": measured.gigabytes_per_second,
                **vars(measured.stats),
            }
            if summary := streaming_summary(measured.stats):
                console.detail(summary)
            if profile:
                console.report(profile_table(runtime.profile(), profile_before))


def _varied(groups: list[Any]) -> list[str]:
    """The options that were given several values. Threads have a column anyway."""
    names = [name for name in declarations(groups[0]) if name != "threads"]
    return [name for name in names if len({getattr(group, name) for group in groups}) > 1]


def _print_table(rows: Iterator[Row], varied: list[str], console: Console) -> None:
    from noria.engine.plan import show_size

    widths = {"model": -24, "size": 10, "backend": -12, "threads": 7} | {name: max(len(name), 10) for name in varied}
    widths |= {"test": 15, "t/s": 18, "GB/s": 7}

    def line(cells: list[str]) -> str:
        padded = (c.rjust(w) if w > 0 else c.ljust(-w) for c, w in zip(cells, widths.values(), strict=True))
        return f"| {' | '.join(padded)} |"

    for index, row in enumerate(rows):
        if index == 0:
            console.print(line(list(widths)))
            console.print(line(["-" * (width - 1) + ":" if width > 0 else "-" * -width for width in widths.values()]))
        name = row["model_filename"].rpartition("/")[2].removesuffix(".gguf")
        cells = [name, show_size(row["model_size"]), row["backend"], str(row["n_threads"])]
        cells += [str(row[option]) for option in varied]
        cells += [row["test"], f"{row['avg_ts']:.2f} ± {row['stddev_ts']:.2f}", f"{row['gb_per_second']:.1f}"]
        console.print(line(cells))


def _print_csv(rows: Iterator[Row], console: Console) -> None:
    import csv

    writer = csv.writer(console, lineterminator="\n")
    for index, row in enumerate(rows):
        del row["samples_ts"]
        if index == 0:
            writer.writerow(row)
        writer.writerow(row.values())


def bench(
    tests: list[TestOptions],
    runs: RunOptions,
    models: list[ModelOptions],
    machines: list[MachineOptions],
    streamings: list[StreamingOptions],
    report: ReportOptions,
    profile: ProfileOptions,
) -> None:
    """Measure prefill (pp) and decode (tg) speed on random tokens, as llama-bench does.

    -p, -n, -d and the model, machine and streaming options take comma lists and ranges (1-4, 0-64+16, 1-16*2).
    Every combination is measured. With --repack auto, weights that fit are repacked before the timing starts.
    """
    console, trials = Console(report.quiet, report.verbose), _trials(tests)
    varied = _varied(machines) + _varied(streamings)
    rows = (
        row | {name: (vars(machine) | vars(streaming))[name] for name in varied}
        for model, machine, streaming in itertools.product(models, machines, streamings)
        for row in _measure((model, machine, streaming), trials, runs, profile.profile, console)
    )
    if runs.json or runs.output == "json":
        console.print(json.dumps(list(rows)))
    elif runs.output == "jsonl":
        for row in rows:
            console.print(json.dumps(row))
    elif runs.output == "csv":
        _print_csv(rows, console)
    else:
        _print_table(rows, varied, console)
