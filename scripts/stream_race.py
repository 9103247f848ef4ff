#!/usr/bin/env python3
"""Race whole cold runs of a model that is larger than memory, in turns, against llama-cli-like commands.

    scripts/stream_race.py MODEL PROMPT --noria '' --noria '--memory 4G' --peer 'llama-cli --defer-experts'

The file is dropped from the page cache before each run. Each run prints one row.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from stream_bench import HUGE_PAGE, disk_rate

from noria.engine.machine import default_threads

GB = 1e9
COLUMNS = ["command", "whole s", "prefill t/s", "decode t/s", "read GB", "peak GiB", "left in page cache GiB"]


def drop_from_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cached_bytes(path: Path) -> int:
    return int(subprocess.check_output(["fincore", "--bytes", "--noheadings", "--output", "RES", path]))


def rates(output: str) -> list[float]:
    """Prefill and decode, from Noria's JSON or from llama.cpp's timing lines."""
    if line := re.search(r'(?m)^\{"text".*', output):
        stats = json.loads(line[0])["stats"]
        return [stats["prefill_tps"], stats["decode_tps"]]
    return [float(rate) for rate in re.findall(r"eval time =.* ([\d.]+) tokens per second", output)]


def run_cold(command: list[str], model: Path) -> list[float]:
    drop_from_page_cache(model)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        log.seek(0)
        output = log.read()
    if status or len(speeds := rates(output)) != 2:
        sys.exit(f"{shlex.join(command)} failed:\n{output[-2000:]}")
    return [seconds, *speeds, usage.ru_inblock * 512 / GB, usage.ru_maxrss / 2**20, cached_bytes(model) / 2**30]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("prompt", type=Path, help="a text file, used without a template")
    parser.add_argument("--noria", action="append", default=[], help="options for one of our runs; repeatable")
    parser.add_argument("--peer", action="append", default=[], help="a command with its settings; repeatable")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()

    shared = ["-m", options.model, "-f", options.prompt, "-n", options.tokens, "-t", default_threads()]
    shared += ["--ignore-eos", "--temp", 1, "--top-k", 40, "--seed", 1]  # greedy replies soon loop over a few experts
    ours = [sys.executable, "-m", "noria", "--raw", "--json"]
    commands = {f"noria {flags}": [*ours, *shlex.split(flags)] for flags in options.noria}
    commands |= {peer: shlex.split(peer) for peer in options.peer}
    print(f"| {' | '.join(COLUMNS)} |\n" + "|---" * len(COLUMNS) + "|")
    for _ in range(options.rounds):
        for name, command in commands.items():
            figures = run_cold([*command, *map(str, shared)], options.model)
            print(f"| {name} | {' | '.join(f'{figure:.2f}' for figure in figures)} |", flush=True)
    drop_from_page_cache(options.model)
    rate = sorted(disk_rate(options.model, HUGE_PAGE) for _ in range(5))[2]
    print(f"The disk reads {rate / GB:.1f} GB/s.")


if __name__ == "__main__":
    main()
