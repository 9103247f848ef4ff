#!/usr/bin/env python3
"""Race `noria bench` against llama-bench-like commands, in alternating runs.

    scripts/race.py -m FILE -t 2 -p 512 -n 64 --peer 'llama-bench -rtr 0' --peer 'llama-bench -rtr 1'

Every command gets `-m FILE -t N -p LIST -n LIST -r N -o json`, and `-d N` where the depth is not 0. It must print a
JSON list of objects with `n_prompt`, `n_gen` and `samples_ts`. A run's first sample is dropped, since some peers warm
up on one token and would pay for touching their buffers. Each test is scored against the peer whose median is best.
With `--memory-rate`, scripts/memory_rate.c runs after each of our runs, and the table gives the share that we read.
"""

import argparse
import itertools
import json
import math
import os
import shlex
import statistics
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

CONFIDENCE = 0.95


class RaceError(Exception):
    pass


@dataclass(frozen=True)
class Trial:
    model: str
    n_prompt: int
    n_gen: int
    n_depth: int

    def __str__(self) -> str:
        name = f"pp{self.n_prompt}" if self.n_prompt else f"tg{self.n_gen}"
        return f"{name} @ d{self.n_depth}" if self.n_depth else name


@dataclass(frozen=True)
class Result:
    peer: str
    noria_ts: list[float]
    peer_ts: list[float]
    ratio: float
    low: float
    high: float
    confidence: float
    memory_shares: list[float]


class Speed(NamedTuple):
    tokens: float  # a second
    gigabytes: float  # the same; 0 from a peer


def median_interval(values: list[float]) -> tuple[float, float, float]:
    """The sign test's interval for the median, with its confidence: below 95% only for fewer than six values."""
    ordered, count = sorted(values), len(values)

    def confidence(skipped: int) -> float:
        return 1 - 2 * sum(math.comb(count, k) for k in range(skipped + 1)) / (1 << count)

    skipped = 0
    while confidence(skipped + 1) >= CONFIDENCE:
        skipped += 1
    return ordered[skipped], ordered[-1 - skipped], confidence(skipped)


def measure(command: str, trials: list[Trial], threads: int, repetitions: int) -> list[Speed]:
    """The rate of each trial, from one run. They share their model and depth."""
    prompts = ",".join(str(trial.n_prompt) for trial in trials if trial.n_prompt) or 0
    replies = ",".join(str(trial.n_gen) for trial in trials if trial.n_gen) or 0
    flags = {"-m": trials[0].model, "-t": threads, "-p": prompts, "-n": replies, "-r": repetitions + 1, "-o": "json"}
    if trials[0].n_depth:
        flags["-d"] = trials[0].n_depth
    arguments = shlex.split(command) + [str(item) for pair in flags.items() for item in pair]
    done = subprocess.run(arguments, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RaceError(f"{shlex.join(arguments)} exited with {done.returncode}:\n{done.stderr[-2000:]}")
    lines = done.stdout.splitlines()
    start = next((index for index, line in enumerate(lines) if line.startswith("[")), 0)  # some peers log to stdout
    try:
        rows, _ = json.JSONDecoder().raw_decode("\n".join(lines[start:]))
        speeds = {}
        for row in rows:
            rate = statistics.fmean(row["samples_ts"][1:])
            each_token = row.get("gb_per_second", 0) / statistics.harmonic_mean(row["samples_ts"])
            speeds[row["n_prompt"], row["n_gen"]] = Speed(rate, rate * each_token)
        return [speeds[trial.n_prompt, trial.n_gen] for trial in trials]
    except (ValueError, KeyError, TypeError):
        raise RaceError(f"{shlex.join(arguments)} did not print a result for each test:\n{done.stdout}") from None


def score(peers: list[str], ours: list[float], theirs: list[list[float]], memory_shares: list[float]) -> Result:
    peer, best = max(zip(peers, theirs, strict=True), key=lambda entry: statistics.median(entry[1]))
    ratios = [our / their for our, their in zip(ours, best, strict=True)]
    return Result(peer, ours, best, statistics.median(ratios), *median_interval(ratios), memory_shares)


def race(trials: list[Trial], options: argparse.Namespace) -> list[Result]:
    commands: list[str] = [options.noria, *options.peer]
    rates: list[list[list[float]]] = [[[] for _ in commands] for _ in trials]  # by trial, command and round
    shares: list[list[float]] = [[] for _ in trials]
    for round_index in range(options.rounds):
        # Every other round runs backwards, so that a steady drift favours nobody.
        for index in range(len(commands))[:: -1 if round_index % 2 else 1]:
            measured = measure(commands[index], trials, options.threads, options.repetitions)
            for by_command, speed in zip(rates, measured, strict=True):
                by_command[index].append(speed.tokens)
            if index == 0 and options.memory_rate:
                limit = float(subprocess.check_output([options.memory_rate, str(options.threads)]))
                for own, speed in zip(shares, measured, strict=True):
                    own.append(speed.gigabytes / limit)
        for trial, by_command in zip(trials, rates, strict=True):
            print(f"{trial} round {round_index + 1}:", *(f"{each[-1]:.2f}" for each in by_command), file=sys.stderr)
    return [score(options.peer, ours, theirs, own) for (ours, *theirs), own in zip(rates, shares, strict=True)]


def table_row(trial: Trial, result: Result) -> str:
    cells = [
        Path(trial.model).stem,
        str(trial),
        f"{statistics.median(result.noria_ts):.1f}",
        f"{statistics.median(result.peer_ts):.1f}",
        f"{result.ratio:.2f}",
        f"{result.low:.2f} to {result.high:.2f} ({result.confidence:.0%})",
        f"{statistics.median(result.memory_shares):.0%}" if result.memory_shares and trial.n_gen else "",
        result.peer,
    ]
    return f"| {' | '.join(cells)} |"


def counts(text: str) -> list[int]:
    return [int(item) for item in text.split(",")]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", "--model", action="append", required=True, help="a GGUF file; repeatable")
    parser.add_argument("--peer", action="append", required=True, help="a command with its settings; repeatable")
    parser.add_argument(
        "--noria", default=f"{shlex.quote(sys.executable)} -m noria bench --no-warmup", help="our command"
    )
    parser.add_argument("-t", "--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("-p", "--n-prompt", type=counts, default=[512], help="a comma list; 0 for none")
    parser.add_argument("-n", "--n-gen", type=counts, default=[64], help="a comma list; 0 for none")
    parser.add_argument("-d", "--n-depth", type=counts, default=[0], help="a comma list")
    parser.add_argument("-r", "--repetitions", type=int, default=1, help="timed, within each run (default: 1)")
    parser.add_argument("--rounds", type=int, default=6, help="pairs for each test (default: 6)")
    parser.add_argument("--memory-rate", metavar="PROGRAM", help="scripts/memory_rate.c, compiled")
    parser.add_argument("--json", action="store_true", help="print one object for each test, with every sample")
    options = parser.parse_args()
    if min(options.rounds, options.repetitions) < 1:
        parser.error("--rounds and --repetitions must be at least 1")
    if not any(options.n_prompt + options.n_gen):
        parser.error("-p and -n leave nothing to measure")
    return options


def main() -> None:
    options = parse_arguments()
    shapes = [(n, 0) for n in options.n_prompt if n] + [(0, n) for n in options.n_gen if n]
    if not options.json:
        print("| Model | Test | Noria t/s | Peer t/s | Ratio | Interval | Of memory | Best peer |\n" + "|---" * 8 + "|")
    for model, depth in itertools.product(options.model, options.n_depth):
        trials = [Trial(model, n_prompt, n_gen, depth) for n_prompt, n_gen in shapes]
        try:
            results = race(trials, options)
        except (RaceError, OSError) as problem:
            sys.exit(f"race: {problem}")
        for trial, result in zip(trials, results, strict=True):
            print(json.dumps(asdict(trial) | asdict(result)) if options.json else table_row(trial, result), flush=True)


if __name__ == "__main__":
    main()
