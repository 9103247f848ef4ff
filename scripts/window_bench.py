#!/usr/bin/env python3
"""Score a long text under --kv-budget: its speed and memory along the way, and its perplexity beside that of computing
each window afresh. The text is Python's language reference, unless -f names another."""

import argparse
import math
import time
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

from noria.engine.loading import Engine, draw_up
from noria.engine.machine import default_threads, resident_bytes
from noria.engine.plan import PlanRequest
from noria.engine.program import PAGE_POSITIONS
from noria.engine.runtime import Repack, Settings
from noria.engine.sampling import log_probabilities
from noria.engine.scoring import SCORED_ROWS, Scoring
from noria.engine.window import Window
from noria.files.gguf_reader import ModelFile
from noria.text.tokenizer import Tokenizer

PARTS, SINGLE_STEPS = 5, 128


def roll(engine: Engine, tokens: list[int]) -> list[float]:
    """The log-probability of each token after the first. Each part of the text ends with steps of one token."""
    sequence, logprobs = engine.new_sequence(), list[float]()

    def score(end: int, width: int) -> float:
        first, start = len(logprobs), time.perf_counter()
        while (at := len(logprobs)) < end:
            rows = min(width, end - at)
            logits = engine.runtime.step([span := sequence.prepare(tokens[at : at + rows], rows)])
            sequence.commit(span)
            logprobs.extend(log_probabilities(logits[n], logits.width, tokens[at + n + 1]).logprob for n in range(rows))
        return (end - first) / (time.perf_counter() - start)

    print("| Tokens so far | Scoring, t/s | One at a time, t/s | Resident, MiB |\n|---|---|---|---|")
    for part in range(1, PARTS + 1):
        end = (len(tokens) - 1) * part // PARTS
        wide, single = score(end - SINGLE_STEPS, SCORED_ROWS), score(end, 1)
        print(f"| {end:,} | {wide:,.0f} | {single:.0f} | {resident_bytes()[0] >> 20} |")
    sequence.roll_back(0)
    return logprobs


def compare(engine: Engine, window: Window, tokens: list[int], rolled: list[float], every: int) -> None:
    sequence, afresh, same = engine.new_sequence(), list[float](), list[float]()
    for start in range(window.budget, len(rolled) - PAGE_POSITIONS, every * PAGE_POSITIONS):
        seen = tokens[: window.kept] + tokens[window.kept + window.evicted(start) : start + PAGE_POSITIONS + 1]
        engine.scheduler.run(scoring := Scoring(sequence, seen, len(seen) - PAGE_POSITIONS))
        afresh += scoring.logprobs
        same += rolled[start : start + PAGE_POSITIONS]
    ours, theirs = math.exp(-fmean(same)), math.exp(-fmean(afresh))
    print(f"perplexity {math.exp(-fmean(rolled)):.3f} in all; on {len(same)} tokens {ours:.3f} rolling", end="")
    print(f" and {theirs:.3f} afresh ({ours / theirs - 1:+.2%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF of a family whose window slides")
    parser.add_argument("-f", "--file", type=Path)
    parser.add_argument("--tokens", type=int, default=50_000)
    parser.add_argument("--kv-budget", type=int, default=1024)
    parser.add_argument("--every", type=int, default=16, help="compute afresh for one page in this many")
    arguments = parser.parse_args()
    file = ModelFile.open(arguments.model)
    text = (
        arguments.file.read_text(encoding="utf-8")
        if arguments.file
        else "".join(topics[name] for name in sorted(topics))
    )
    tokens = Tokenizer.from_metadata(file.metadata).encode(text)[: arguments.tokens + 1]
    request = PlanRequest(budget=arguments.kv_budget, outputs=SCORED_ROWS)
    engine = Engine(draw_up(file, request, Settings(threads=default_threads(), repack=Repack.ON), "cpu", None, print))
    if not (engine.window and engine.window.slides) or len(tokens) < max(2 * arguments.kv_budget, 1024):
        parser.error("the model's window must slide, over a text of two windows and 1,024 tokens at least")
    compare(engine, engine.window, tokens, roll(engine, tokens), arguments.every)


if __name__ == "__main__":
    main()
