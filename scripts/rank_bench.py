#!/usr/bin/env python3
"""Time N one-thread ranks against one process, in turns; then model hosts like this one on three networks.

The model is the slowest rank's share of the measured time, plus each message's latency and its time on the link.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from race import median_interval

from noria.engine.program import Program
from noria.files.gguf_reader import ModelFile
from noria.models import build_program
from noria.models.sharding import Shard, shard_program

NETWORKS = {1: 100e-6, 10: 30e-6, 100: 10e-6}  # Gbit/s, and the assumed seconds for one message
LINK_SHARE = 0.9  # that TCP delivers
SMALL_SUM_BYTES = 32 << 10  # as in native/ranks/shard.c


def measure(options: argparse.Namespace, ranks: int, threads: int) -> list[float]:
    """Prefill and decode, in tokens a second."""
    flags = ["-m", options.model, "--tp-size", ranks, "-t", threads, "-p", options.prompt, "-n", options.tokens]
    command = [sys.executable, "-m", "noria", "bench", *map(str, flags), "-r", "2", "--repack", "on", "-o", "json"]
    return [row["avg_ts"] for row in json.loads(subprocess.check_output(command))]


def largest_share(program: Program, ranks: int) -> float:
    shares = [shard_program(program, Shard(rank, ranks)) for rank in range(ranks)]
    return max(sum(w.size for w in share.weights) for share in shares) / sum(w.size for w in program.weights)


def network_seconds(program: Program, hosts: int, rows: int, gigabits: int) -> float:
    rate, latency = gigabits * 1e9 / 8 * LINK_SHARE, NETWORKS[gigabits]
    tree = (hosts - 1).bit_length() * latency  # a gather or a broadcast
    seconds = 3 * tree + latency + 4 * program.n_logits * (hosts - 1) / hosts / rate  # the order, the end, the logits
    for op in shard_program(program, Shard(0, hosts)).ops:
        if op.summed:
            size = 4 * op.output.width * (1 if op.output.outputs_only else rows)
            is_small = size * (hosts - 1) <= SMALL_SUM_BYTES
            seconds += tree + size * (hosts - 1) / rate if is_small else 2 * (tree + size * (hosts - 1) / hosts / rate)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--prompt", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()

    setups = [(1, 1), (options.ranks, 1), (1, options.ranks)]
    rates: dict[tuple[int, int], list[list[float]]] = {setup: [] for setup in setups}
    for index in range(options.rounds):
        for setup in setups[:: -1 if index % 2 else 1]:
            rates[setup].append(measure(options, *setup))
    print("| test | 1 thread | the ranks | the threads | ranks / 1 thread | ranks / threads |\n" + "|---" * 6 + "|")
    for test, name in enumerate([f"pp{options.prompt}", f"tg{options.tokens}"]):
        single, ranked, threaded = ([pair[test] for pair in rates[setup]] for setup in setups)
        cells = [f"{statistics.median(each):.1f}" for each in (single, ranked, threaded)]
        for other in (single, threaded):
            ratios = [ours / theirs for ours, theirs in zip(ranked, other, strict=True)]
            cells.append("{:.2f} ({:.2f} to {:.2f})".format(statistics.median(ratios), *median_interval(ratios)[:2]))
        print(f"| {name} | {' | '.join(cells)} |")

    program = build_program(ModelFile.open(options.model))
    host_rates = [statistics.median(each) for each in zip(*rates[setups[-1]], strict=True)]
    print("\nModelled prefill / decode:\n| hosts | largest share |", " | ".join(f"{g} Gbit/s" for g in NETWORKS), "|")
    print("|---" * (2 + len(NETWORKS)) + "|")
    for hosts in (2, 4, 8, 16):
        share, cells = largest_share(program, hosts), []
        for gigabits in NETWORKS:
            tests = zip((options.prompt, 1), host_rates, strict=True)
            speeds = [n / (n / rate * share + network_seconds(program, hosts, n, gigabits)) for n, rate in tests]
            cells.append("{:.0f} / {:.0f}".format(*speeds))
        print(f"| {hosts} | {share:.1%} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
