#!/usr/bin/env python3
"""Race `noria --pld` against the plain run, in alternating pairs, and check that the replies are equal.

    scripts/lookup_bench.py edit.txt prose.txt -- -m model.gguf --temp 0

What follows `--` goes to both runs. A ratio is the median of the pairs' ratios of decode speed.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any


def run(arguments: list[str]) -> dict[str, Any]:
    command = [sys.executable, "-m", "noria", "--json", *arguments]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise SystemExit(f"{shlex.join(command)} failed:\n{done.stderr}")
    result: dict[str, Any] = json.loads(done.stdout)
    return result | {"looped": "stuck in a loop" in done.stderr}


def race(prompt: Path, arguments: list[str], lookup: list[str], pairs: int) -> str:
    """One row of the table."""
    plain: list[dict[str, Any]] = []
    drafting: list[dict[str, Any]] = []
    for pair in range(pairs):
        sides = [(plain, []), (drafting, lookup)]
        for results, flags in reversed(sides) if pair % 2 else sides:
            results.append(run(["-f", str(prompt), *arguments, *flags]))
        if plain[-1]["token_ids"] != drafting[-1]["token_ids"]:
            raise SystemExit(f"lookup changed the reply to {prompt}")
    slow, fast = ([result["stats"]["decode_tps"] for result in results] for results in (plain, drafting))
    if not all(slow):
        raise SystemExit(f"the reply to {prompt} is too short to time")
    ratios = [ours / theirs for ours, theirs in zip(fast, slow, strict=True)]
    ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    accepted, drafted = (statistics.median(r["stats"][name] for r in drafting) for name in ("accepted", "drafted"))
    cells = [prompt.stem, str(len(plain[0]["token_ids"])), f"{accepted:.0f} of {drafted:.0f}"]
    cells += [f"{statistics.median(rates):.1f}" for rates in (slow, fast)]
    return "| " + " | ".join([*cells, "none: it loops" if drafting[0]["looped"] else ratio]) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", type=Path, nargs="+", help="text files, one message each")
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--tokens", default="300", help="the longest reply")
    parser.add_argument("--seed", default="1")
    parser.add_argument("--lookup", default="--pld", help="the flags of the drafting run")
    cut = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options = parser.parse_args(sys.argv[1:cut])
    arguments = ["-n", options.tokens, "-s", options.seed, *sys.argv[cut + 1 :]]

    print("| prompt | tokens | drafts accepted | plain t/s | lookup t/s | ratio |\n|---|---|---|---|---|---|")
    for prompt in options.prompts:
        print(race(prompt, arguments, shlex.split(options.lookup), options.pairs), flush=True)


if __name__ == "__main__":
    main()
