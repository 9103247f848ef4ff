#!/usr/bin/env python3
"""Time the tokenizer of GGUF files, each in fresh processes, and the sampler on a large vocabulary."""

import argparse
import random
import statistics
import time
import timeit
from array import array
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from noria.engine.binding import ffi
from noria.engine.sampling import Sampler, SamplingOptions, log_probabilities
from noria.files.gguf_reader import ModelFile

SAMPLINGS = {
    "--temp 0": SamplingOptions(temperature=0),
    "the defaults": SamplingOptions(),
    "--repeat-penalty 1.1": SamplingOptions(repeat_penalty=1.1),
    "--top-k 0": SamplingOptions(top_k=0),
    "--top-k 0 --min-p 0": SamplingOptions(top_k=0, min_p=0),
    "--top-k 0 --min-p 0 --top-p 1": SamplingOptions(top_k=0, min_p=0, top_p=1),
}


def seconds_to_ids(path: Path, text: str) -> float:
    """From the open of the file, with the tokenizer's imports."""
    start = time.perf_counter()
    from noria.text.tokenizer import Tokenizer

    Tokenizer.from_metadata(ModelFile.open(path).metadata).encode(text)
    return time.perf_counter() - start


def in_fresh_process(work: Callable[[], float]) -> float:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(work).result()


def time_tokenizers(paths: list[Path], prose: str, runs: int) -> None:
    texts = [(prose * (size // len(prose) + 1))[:size] for size in (100, 10_000, 1_000_000)]
    print("| file | tokens | " + " | ".join(f"{len(text):,} characters" for text in texts) + " |")
    print("|---" * (2 + len(texts)) + "|")
    for path in paths:
        size = ModelFile.open(path).metadata.array_length("tokenizer.ggml.tokens")
        works = [partial(seconds_to_ids, path, text) for text in texts]
        medians = [statistics.median(in_fresh_process(work) for _ in range(runs)) for work in works]
        print(f"| {path.stem} | {size:,} | " + " | ".join(f"{seconds:.2f} s" for seconds in medians) + " |")


def time_sampler(size: int) -> None:
    generator = random.Random(0)
    logits = ffi.new("float[]", [generator.gauss(0, 3) for _ in range(size)])
    history = array("i", generator.choices(range(size), k=4096))
    calls: dict[str, Callable[[], Any]] = {
        name: partial(Sampler(options, size).sample, logits, history) for name, options in SAMPLINGS.items()
    }
    calls["--logprobs 5 adds"] = partial(log_probabilities, logits, size, 0, 5)
    print(f"| sampling | µs a token, of {size:,} |\n|---|---|")
    for name, call in calls.items():
        print(f"| {name} | {statistics.median(timeit.repeat(call, number=1, repeat=101)) * 1e6:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="*", help="GGUF files; a vocabulary alone will do")
    parser.add_argument("--text", type=Path, default=Path(__file__), help="cut or repeated to each size")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--logits", type=int, default=151_936)
    options = parser.parse_args()
    if options.models:
        time_tokenizers(options.models, options.text.read_text(encoding="utf-8"), options.runs)
        print()
    time_sampler(options.logits)


if __name__ == "__main__":
    main()
